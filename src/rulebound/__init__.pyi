from . import logic, migrate, multistage, plots, problems
from .errors import InfeasibleError, ModelError, SolverError
from .modeling.connectives import all_of, any_of, at_least, at_most, exactly, iff, implies
from .modeling.expressions import Expression
from .modeling.functions import acos, asin, atan, cos, exp, log, maximum, minimum, norm, quad_form, sin, sqrt, tan, tanh
from .programs.status import Status
from .projection.failures import InvalidInputError
from .projection.function import project, solve
from .projection.inspection import benchmark_projection, formulation_summary, print_model, print_projection_model
from .projection.layer import ConstrainedModel, DisjunctiveProjectionLayer, constrained_model
from .projection.linear import LinearConstraint
from .projection.model import DisjunctiveModel
from .projection.optimization import OptimizationLayer
from .projection.options import Options
from .projection.results import ProjectionResult

__all__ = [
    "ConstrainedModel",
    "DisjunctiveModel",
    "DisjunctiveProjectionLayer",
    "Expression",
    "InfeasibleError",
    "InvalidInputError",
    "LinearConstraint",
    "ModelError",
    "OptimizationLayer",
    "Options",
    "ProjectionResult",
    "SolverError",
    "Status",
    "acos",
    "all_of",
    "any_of",
    "asin",
    "at_least",
    "at_most",
    "atan",
    "benchmark_projection",
    "constrained_model",
    "cos",
    "exactly",
    "exp",
    "formulation_summary",
    "iff",
    "implies",
    "log",
    "logic",
    "maximum",
    "migrate",
    "minimum",
    "multistage",
    "norm",
    "plots",
    "print_model",
    "print_projection_model",
    "problems",
    "project",
    "quad_form",
    "sin",
    "solve",
    "sqrt",
    "tan",
    "tanh",
]
