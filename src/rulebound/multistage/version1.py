"""The classes that the first release's pickles name, for `rulebound.migrate`."""

import dataclasses
import importlib
from typing import Any

import numpy as np

from rulebound.modeling.form import Origin
from rulebound.modeling.sizes import find_atom_sizes
from rulebound.multistage.model.form import StageForm
from rulebound.multistage.model.samplers import Choice
from rulebound.multistage.problem import Problem

# A policy's own attributes are the same as then. The model's classes are here for policies that hold their problem.
_MOVED = {
    **{name: f"model.{name}" for name in ("stage", "form", "samplers", "risk")},
    **{name: f"policies.{name}" for name in ("policy", "target_policy")},
    **{name: f"training.{name}" for name in ("estimators", "score_function", "logs")},
    "evaluation": "rollouts.evaluation",
}


class _FirstForm(StageForm):
    """Becomes a `StageForm`. The first had no sizes, and kept only its rules as they were written."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        written = [*old["rows"], *(rule.formula for rule in old["rules"])]
        domains, n = dict(zip(old["columns"], old["_domains"], strict=True)), len(old["steered"])
        rows = [row for formula in written for row in formula.rows()]
        typical = dict.fromkeys(old["parameters"] + old["columns"][:n], 0.0)
        old |= {"written": written, "atom_sizes": find_atom_sizes(domains, rows, old["cost"], typical, n)}
        self.__class__ = StageForm  # type: ignore[assignment]
        StageForm.__init__(self, **{field.name: old[field.name] for field in dataclasses.fields(StageForm)})


class _FirstProblem(Problem):
    """Becomes a `Problem`. The first had no cycles."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        self.__class__ = Problem  # type: ignore[assignment]
        vars(self).update(
            old, period=old["horizon"], cycle=None, _one_round=None, _is_sampled=False, _listed=old["forms"]
        )


class _FirstChoice(Choice):
    """Becomes a `Choice`. The first kept only the running sums of its probabilities."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        self.__class__ = Choice  # type: ignore[assignment]
        vars(self).update(old, probabilities=np.diff(old["_thresholds"], prepend=0, append=1).clip(0))


_CHANGED = {
    ("rulebound.multistage.form", "Origin"): Origin,
    ("rulebound.multistage.form", "StageForm"): _FirstForm,
    ("rulebound.multistage.problem", "Problem"): _FirstProblem,
    ("rulebound.multistage.samplers", "_Choice"): _FirstChoice,
}


def find_class(module: str, name: str) -> Any:
    """What stands today for a class of the first release, or None if that was not moved within this package."""
    if (module, name) in _CHANGED:
        return _CHANGED[module, name]
    package, _, file = module.rpartition(".")
    if package != "rulebound.multistage" or file not in _MOVED:
        return None
    return getattr(importlib.import_module(f"{package}.{_MOVED[file]}"), name, None)
