"""Look at a model, at the problems that its formulations solve, and at how long they take."""

import dataclasses
import time
from typing import Any

import numpy as np

from rulebound.programs.status import Status
from rulebound.projection.calls import project_with
from rulebound.projection.function import split_keywords
from rulebound.projection.hulls.blocks import combined, format_count, group_rules
from rulebound.projection.model import DisjunctiveModel
from rulebound.projection.numeric import compile_model
from rulebound.projection.options import parse_options
from rulebound.projection.projector import Projector

_TIMING_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class FormulationSummary:
    """The size of a formulation as it is defined, before empty combinations and needless copies are dropped.

    Attributes:
        variables: the outputs, and for each combination a copy of them and a weight; with L1, also their distances.
        rows: the bounds and constraints, each combination's copy of them and of its own rows, and the rows that link
            the copies. A row with `abs` or `maximum` counts as one.
        combinations: of disjuncts, summed over the hulls. For "exact", those that the search chooses among.
    """

    formulation: str
    variables: int
    rows: int
    combinations: int

    def __repr__(self) -> str:
        counts = {
            name: format_count(getattr(self, name)).replace(",", "") for name in ("variables", "rows", "combinations")
        }
        return f"FormulationSummary(formulation={self.formulation!r}, {', '.join(map('='.join, counts.items()))})"


@dataclasses.dataclass(frozen=True)
class ProjectionBenchmark:
    """What `benchmark_projection` measured. `solve_seconds` is for the whole of `yhat`, and `status` is the worst."""

    label: str
    status: Status
    build_seconds: float
    solve_seconds: float
    summary: FormulationSummary
    y: Any

    def __str__(self) -> str:
        y = np.array2string(np.array(self.y.tolist()), precision=4, threshold=8, separator=", ", suppress_small=True)
        return (
            f"{self.label:20} status={self.status.name} build={self.build_seconds:.4f}s "
            f"solve={self.solve_seconds:.6f}s vars={format_count(self.summary.variables)} "
            f"cons={format_count(self.summary.rows)} y={' '.join(y.split())}"
        )


def print_model(model: DisjunctiveModel) -> None:
    """Print the outputs with their bounds, the parameters, the constraints and the rules."""
    print(model.numeric())


def print_projection_model(model: DisjunctiveModel, **options: Any) -> None:
    """Print the problem that a projection with these `Options` solves."""
    print(model.projector(parse_options(options), model.statement().objective is not None).problem)


def formulation_summary(model: DisjunctiveModel, **options: Any) -> FormulationSummary:
    """Count a formulation's variables, rows and combinations, without building it."""
    chosen, numeric = parse_options(options), model.numeric()
    size, always = numeric.num_columns, len(numeric.always.rows)
    if chosen.formulation == "exact":
        whole = numeric.everything
        return FormulationSummary("exact", size, len(list(whole.all_rows())), whole.dnf_size()[0])
    width, distance_rows = (2 * size, 2 * size) if chosen.norm == "l1" else (size, 0)
    blocks = [combined(numeric, names).dnf_size() for names in group_rules(numeric, chosen)]
    combinations = sum(count for count, _ in blocks)
    copies = combinations * (always + distance_rows + 1) + sum(rows for _, rows in blocks)
    rows = always + distance_rows + copies + len(blocks) * (width + 1)
    return FormulationSummary(chosen.formulation, width + combinations * (width + 1), rows, combinations)


def benchmark_projection(
    model: DisjunctiveModel, yhat: Any, *, label: str = "", **keywords: Any
) -> ProjectionBenchmark:
    """Time building and solving a projection, print one line, and return the figures. `keywords` are as for `project`.

    Loading or compiling the kernels is left out of both times.
    """
    options, parameters = split_keywords(keywords)
    project_with(model.projector(options), yhat, parameters)
    start = time.perf_counter()
    projector = Projector(compile_model(model.statement()), options)
    build = time.perf_counter() - start
    times: list[float] = []
    while len(times) < 2 or sum(times) < _TIMING_SECONDS:
        start = time.perf_counter()
        result = project_with(projector, yhat, parameters)
        times.append(time.perf_counter() - start)
    statuses = np.ravel(result.status.tolist() if hasattr(result.status, "tolist") else result.status).tolist()
    status = Status(max(statuses, key=_severity, default=Status.OPTIMAL))
    summary = formulation_summary(model, **dataclasses.asdict(options))
    measured = ProjectionBenchmark(label or options.formulation, status, build, min(times), summary, result.y)
    print(measured)
    return measured


def _severity(status: int) -> float:
    """The statuses' own order, except that LOCAL comes between OPTIMAL and FEASIBLE."""
    return (Status.OPTIMAL + Status.FEASIBLE) / 2 if status == Status.LOCAL else status
