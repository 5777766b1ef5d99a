"""A layer as an object file and its header."""

import dataclasses

import numpy as np

from rulebound._runtime.files import PathLike, check_writable, write_file
from rulebound._runtime.names import export_name
from rulebound._runtime.objects import write_object
from rulebound._runtime.structs import Flag, Struct
from rulebound._runtime.targets import find_target
from rulebound.errors import ModelError
from rulebound.modeling.check import new_lanes
from rulebound.modeling.precision import DOUBLE
from rulebound.modeling.recipe import write_recipe
from rulebound.modeling.screen import write_screen
from rulebound.modeling.text import shorten
from rulebound.programs.status import UNKNOWN
from rulebound.programs.table import TableBuilder
from rulebound.projection.audit import LAST_DIGITS, Audit
from rulebound.projection.dense import DenseFirst, open_limits
from rulebound.projection.export import sample
from rulebound.projection.export.header import write_header
from rulebound.projection.filters import Filter
from rulebound.projection.limits import counted_search
from rulebound.projection.numeric import NumericModel
from rulebound.projection.projector import Projector
from rulebound.projection.recovery import FOR_FLOAT64, MOST_FORGIVENESS, THINNER_MARGINS, CheckedSearch
from rulebound.solvers.dense.method import new_polytope
from rulebound.solvers.search.batch import UNLIMITED
from rulebound.solvers.search.rows import Tolerances

_ATTEMPT = np.dtype([(field.name, "f8") for field in dataclasses.fields(Tolerances)])
_STILL = "It can still be deployed through torch.export."


def export_object(projector: Projector, path: PathLike, name: str | None, triple: str | None) -> str:
    """See `DisjunctiveProjectionLayer.to_object`."""
    file = check_writable(path)
    if file.suffix.lower() == ".h":
        raise ModelError(f'the header would overwrite {file}; give the object file\'s path, as in "{file.stem}.o"')
    header, name, target = check_writable(file.with_suffix(".h")), export_name(name, path, "layer"), find_target(triple)
    record = Struct(_deployment(projector, _search_of(projector)))
    content, workspace_bytes = write_object(sample.project, record, target, name, "project", UNKNOWN)
    write_file(file, content)
    write_file(header, write_header(projector.model, name, target.triple, workspace_bytes).encode("ascii"))
    return name


def _search_of(projector: Projector) -> CheckedSearch:
    """The layer's own search, or one for its model if the layer has a quicker way."""
    route, model, options = projector.solver, projector.model, projector.options
    if not model.is_plain:
        raise ModelError(
            f"this layer cannot become an object file: the model has {_beyond_the_search(model)}, for which its "
            f"solvers need Python and libraries. An object file takes linear rows and rules on the outputs. {_STILL}"
        )
    if options.max_seconds is not None:
        raise ModelError("an object file has no clock, so it cannot keep to max_seconds; limit it with max_nodes")
    if isinstance(route, DenseFirst):
        return route.search
    if isinstance(route, CheckedSearch):
        return route
    if not options.searches and (model.rules or options.regularises_copies):
        raise ModelError(
            f'this layer cannot become an object file: its hull (formulation="{options.formulation}") is solved by an '
            f'interior-point method with libraries behind it. Use formulation="exact". {_STILL}'
        )
    return counted_search(model, options, Audit(model))


def _beyond_the_search(model: NumericModel) -> str:
    written = model.statement
    kinds = {"variables": written.variables, "soft constraints": written.soft, "nonlinear constraints": model.curved}
    found = [f"{kind} ({shorten(', '.join(names))})" for kind, names in kinds.items() if names]
    if written.objective is not None:
        found.append("an objective")
    return " and ".join(found)


def _deployment(projector: Projector, search: CheckedSearch) -> sample.Deployment:
    size, layout, checklist = projector.model.num_outputs, projector.model.parameters, search.audit.check.checklist
    changes = [{}, {"margin": 0.0}, {"forgiveness": MOST_FORGIVENESS}, *FOR_FLOAT64]
    margins = [{"margin": margin} for margin in THINNER_MARGINS if search.has_strict_rows]
    attempts = [dataclasses.astuple(Tolerances(**change)) for change in changes + margins]  # type: ignore[arg-type]
    functions = write_recipe({}, 0, [])[0] if layout.functions is None else layout.functions.recipe
    registers = functions.num_given + len(functions.operation)
    (lenient_sizes, lenient), (close_sizes, close) = search.audit.standards
    if isinstance(projector.solver, DenseFirst):
        first = projector.solver.new_filter()
    else:  # One that is never used, since all models share their code.
        polytope = new_polytope(TableBuilder().build(), [], np.ones(1))
        first = Filter(polytope, write_screen(checklist), np.ones(1), 0.0, 0.0, np.ones(1), np.ones(1))
    return sample.Deployment(
        worker=search.solver.new_worker(UNLIMITED, has_extras=True),
        attempts=np.array(attempts, _ATTEMPT),
        first_margin=len(changes),
        least_floor=search.solver.least_floor,
        shrink=1.0 + float(projector.options.y_regularization),
        has_filter=isinstance(projector.solver, DenseFirst),
        has_precise_search=search.solver.can_be_precise,
        has_fallback=search.fallback is not None,
        filter=first,
        functions=functions,
        registers=np.zeros((registers, 1)),
        precisions=np.full(registers, DOUBLE, np.int8),
        num_given=layout.num_given,
        limits=open_limits(layout),
        checklist=checklist._replace(has_functions=Flag.ON),
        lanes=new_lanes(checklist),
        sizes=np.array([lenient_sizes, close_sizes, np.zeros(size)]),
        shares=np.array([[0.0, lenient, lenient], [0.0, close, close], [LAST_DIGITS, 0.0, 0.0]]),
        prediction=np.zeros(size),
        features=np.zeros(layout.width),
        points=np.zeros((sample.NUM_POINTS, size)),
        no_rounding=np.zeros(0, np.float32),
        face=np.zeros((2, size), np.int32),
    )
