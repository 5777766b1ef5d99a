"""`project`: one call from a model and predictions to a result."""

from typing import Any

from rulebound.projection.calls import project_with, uncompiled
from rulebound.projection.model import DisjunctiveModel
from rulebound.projection.options import OPTION_NAMES, Options
from rulebound.projection.results import ProjectionResult

_REPORTING = Options(on_failure="nan")


@uncompiled
def project(model: DisjunctiveModel, yhat: Any, **keywords: Any) -> ProjectionResult:
    """The nearest points to `yhat[..., n]` that obey the model, with a status for each.

    `keywords` are the model's parameters, shared or per sample, and any `Options`. A sample with no point gets NaN and
    says why in `status`, unless `on_failure="raise"`. The model is compiled on the first call and after each change.

    >>> model = DisjunctiveModel(1)
    >>> model.add((model.outputs[0] <= 0.25) | (model.outputs[0] >= 0.75))
    >>> project(model, [0.6]).y
    array([0.75])
    """
    options, parameters = split_keywords(keywords) if keywords else (_REPORTING, keywords)
    return project_with(model.projector(options), yhat, parameters)


def split_keywords(keywords: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    """The options among `keywords`, and the rest."""
    given = {name: value for name, value in keywords.items() if name in OPTION_NAMES}
    options = Options(**{"on_failure": "nan", **given}) if given else _REPORTING
    return options, {name: value for name, value in keywords.items() if name not in given}
