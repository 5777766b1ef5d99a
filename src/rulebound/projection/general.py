"""Models that the search cannot state, lowered to a `Program`."""

from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.projection.routes import Route


def general_route(model: NumericModel, options: Options) -> Route | None:
    return None
