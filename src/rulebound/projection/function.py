"""`project` and `solve`: one call from a model and its inputs to a result."""

import sys
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.projection.calls import is_traced, project_with, uncompiled
from rulebound.projection.model import DisjunctiveModel
from rulebound.projection.options import OPTION_NAMES, Options
from rulebound.projection.results import ProjectionResult
from rulebound.projection.single import project_one

_REPORTING, _OPTION_NAMES = Options(on_failure="nan"), frozenset(OPTION_NAMES)


def project(model: DisjunctiveModel, yhat: Any, **keywords: Any) -> ProjectionResult:
    """The nearest points to `yhat[..., n]` that obey the model, with a status for each.

    `keywords` are the model's parameters, shared or per sample, and any `Options`. A sample with no point gets NaN and
    says why in `status`, unless `on_failure="raise"`. The model is compiled on the first call and after each change.

    >>> model = DisjunctiveModel(1)
    >>> model.add((model.outputs[0] <= 0.25) | (model.outputs[0] >= 0.75))
    >>> project(model, [0.6]).y
    array([0.75])
    """
    if is_traced():  # As `uncompiled`, whose wrapper would take a tenth of a small sample's time.
        return sys.modules["torch"].compiler.disable(project)(model, yhat, **keywords)
    if not isinstance(model, DisjunctiveModel):
        raise ModelError(f"`project` takes a DisjunctiveModel and then a prediction, but got {type(model).__name__}")
    if _OPTION_NAMES.isdisjoint(keywords):
        projector = model.projector(None)
        one = project_one(projector, yhat, keywords) if type(yhat) is np.ndarray else None
        return one or project_with(projector, yhat, keywords)
    options, parameters = split_keywords(keywords)
    return project_with(model.projector(options), yhat, parameters)


@uncompiled
def solve(model: DisjunctiveModel, /, **keywords: Any) -> ProjectionResult:
    """The best points of a model that has an objective, with a status for each. `keywords` are as for `project`.

    The parameters' leading axes are the batch. The answer is in float32 if all their arrays are.

    >>> model = DisjunctiveModel(2)
    >>> model.set_bounds(lower=0)
    >>> model.add(model.outputs.sum() == 1)
    >>> model.minimize(model.parameter("c", 2) @ model.outputs)
    >>> solve(model, c=[3.0, 2.0]).y
    array([0., 1.])
    """
    options, parameters = split_keywords(keywords)
    projector = model.projector(options, has_objective=True)
    if any(hasattr(value, "detach") for value in parameters.values()):
        from rulebound.projection.tensors import Outline, no_prediction

        outline = Outline(model.num_outputs, projector.model.parameters.shapes)
        return project_with(projector, no_prediction(outline, parameters), parameters)
    projector.model.parameters.check_names(parameters)
    dtypes = [value.dtype for value in parameters.values() if isinstance(value, np.ndarray | np.generic)]
    is_single = 0 < max([dtype.itemsize for dtype in dtypes if dtype.kind == "f"], default=0) <= 4
    shape = (*projector.model.parameters.batch_of(parameters), model.num_outputs)
    return project_with(projector, np.zeros(shape, np.float32 if is_single else np.float64), parameters)


def split_keywords(keywords: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    """The options among `keywords`, and the rest."""
    given = {name: value for name, value in keywords.items() if name in OPTION_NAMES}
    options = Options(**{"on_failure": "nan", **given}) if given else _REPORTING
    return options, {name: value for name, value in keywords.items() if name not in given}
