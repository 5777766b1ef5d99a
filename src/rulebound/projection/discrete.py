"""Models whose rules or whole numbers are too tightly coupled for the search alone."""

from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.projection.routes import Route


def discrete_route(model: NumericModel, options: Options) -> Route | None:
    return None
