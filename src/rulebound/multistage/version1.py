"""The classes that the first release's pickles name, for `rulebound.migrate`."""

import importlib
from typing import Any

# A policy's own attributes are the same as then. The model's classes are here for policies that hold their problem.
_MOVED = {
    **{name: f"model.{name}" for name in ("stage", "form", "samplers", "risk")},
    **{name: f"policies.{name}" for name in ("policy", "target_policy")},
    **{name: f"training.{name}" for name in ("estimators", "score_function", "logs")},
    "evaluation": "rollouts.evaluation",
}


def find_class(module: str, name: str) -> Any:
    """What stands today for a class of the first release, or None if that was not moved within this package."""
    package, _, file = module.rpartition(".")
    if package != "rulebound.multistage" or file not in _MOVED:
        return None
    return getattr(importlib.import_module(f"{package}.{_MOVED[file]}"), name, None)
