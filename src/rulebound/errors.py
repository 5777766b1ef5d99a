"""The library's exceptions. A message gives the fact, where it happened and the remedy."""


class ModelError(ValueError):
    """A model, an argument or a file is wrong."""

    __module__ = "rulebound"


class SolverError(RuntimeError):
    """A solve ended without an answer."""

    __module__ = "rulebound"


class InfeasibleError(SolverError):
    """A solve proved that no point meets the constraints."""

    __module__ = "rulebound"
