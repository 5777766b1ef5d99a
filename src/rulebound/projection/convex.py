"""Linear models without rules that another solver takes faster than the search."""

from rulebound.projection.general import ProgramRoute
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.projection.routes import Route


def convex_route(model: NumericModel, options: Options) -> Route | None:
    return ProgramRoute(model, options) if model.is_plain and not model.rules and model.num_outputs > 50 else None
