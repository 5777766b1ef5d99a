"""The options that `project`, the layer and `constrained_model` share."""

import dataclasses
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

from rulebound.errors import ModelError

REGULARISERS = ("y_regularization", "ycopy_regularization", "gamma_regularization", "anchor_regularization")
LEAST_SECONDS = 1e-6
_CHOICES = {
    "formulation": ("exact", "dnf", "cnf", "partial_dnf"),
    "norm": ("l2", "l1"),
    "on_failure": ("raise", "nan"),
}
_RANGES: dict[str, tuple[Any, float, float]] = {
    "leak": (numbers.Real, 0, 1),
    "max_nodes": (numbers.Integral | None, 1, math.inf),
    "max_seconds": (numbers.Real | None, LEAST_SECONDS, math.inf),
    "max_gap": (numbers.Real | None, 0, 1),
    "num_dnf_rules": (numbers.Integral | None, -1, math.inf),
    **dict.fromkeys(REGULARISERS, (numbers.Real, 0, math.inf)),
}


def _check_range(name: str, value: Any, kind: Any, least: float, most: float) -> None:
    if isinstance(value, kind) and (value is None or (least <= value <= most and value < math.inf)):
        return
    noun = "number" if issubclass(float, kind) else "whole number"
    limits = f"from {least} to {most}" if most < math.inf else f"{least} or more"
    raise ModelError(f"{name} must be a {noun}, {limits}, not {value!r}")


@dataclasses.dataclass(frozen=True)
class Options:
    """How to project.

    Attributes:
        formulation: "exact" for the set that the rules describe; "dnf" for its convex hull; "cnf" for the intersection
            of each rule's hull; "partial_dnf" for the DNF hull of some rules and CNF for the rest.
        norm: "l2" or "l1", of `(y − ŷ) / scale`.
        leak: the backward pass uses `(1 − leak)·J + leak·I` in place of the Jacobian J in the prediction.
        on_failure: "raise", or "nan" to give samples with no point NaN and a zero gradient.
        max_nodes: the exact search's limit, for each independent part of each sample.
        max_seconds: the time that each sample may take. With neither of these two, the limit is a few seconds' work.
        max_gap: a sample ends once its distance is proved to be within this share of the least.
        num_dnf_rules: how many rules, from the start of `rule_ordering`, "partial_dnf" expands together. None
            and -1 mean all.
        rule_ordering: names of rules. Those not listed follow in the order that they were added.
        y_regularization: a hull's objective gains this times `‖y‖²`,
        ycopy_regularization: this times `Σ‖v‖²` over the disjuncts' copies,
        gamma_regularization: this times `Σγ²` over their weights,
        anchor_regularization: and this times `Σ‖v − γ·m‖²`, where m is the middle of the box. For an output with
            one bound it is one `scale` inside that, and with none it is zero.
    """

    __module__ = "rulebound"

    formulation: str = "exact"
    norm: str = "l2"
    leak: float = 0.0
    on_failure: str = "raise"
    max_nodes: int | None = None
    num_dnf_rules: int | None = None
    rule_ordering: tuple[str, ...] | None = None
    y_regularization: float = 0.0
    ycopy_regularization: float = 0.0
    gamma_regularization: float = 0.0
    anchor_regularization: float = 0.0
    max_seconds: float | None = None
    max_gap: float | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ModelError(f"{name} must be one of {', '.join(map(repr, choices))}, not {getattr(self, name)!r}")
        for name, (kind, least, most) in _RANGES.items():
            _check_range(name, getattr(self, name), kind, least, most)
        if self.rule_ordering is not None:
            if isinstance(self.rule_ordering, str):
                raise ModelError(f'rule_ordering takes a list of names, as in ["{self.rule_ordering}"]')
            object.__setattr__(self, "rule_ordering", tuple(self.rule_ordering))
        self._refuse_what_has_no_effect()

    @property
    def expands_all(self) -> bool:
        """Whether the formulation is the DNF, under either name."""
        return self.formulation == "dnf" or (self.formulation == "partial_dnf" and self.num_dnf_rules in (None, -1))

    @property
    def searches(self) -> bool:
        """Whether the answer is the nearest point that obeys the rules. With L1, the DNF's vertices are such points."""
        return self.formulation == "exact" or (self.expands_all and self.norm == "l1")

    @property
    def regularises_copies(self) -> bool:
        return bool(self.ycopy_regularization or self.gamma_regularization or self.anchor_regularization)

    @property
    def has_default_limits(self) -> bool:
        """Either of `max_nodes` and `max_seconds` replaces all the default limits."""
        return self.max_nodes is None and self.max_seconds is None

    def to_plain(self) -> dict[str, Any]:
        """The keywords that give these options, as Python's own numbers and strings."""
        return json.loads(json.dumps(dataclasses.asdict(self), default=lambda number: number.item()))

    def _refuse_what_has_no_effect(self) -> None:
        is_partial, where = self.formulation == "partial_dnf", f'formulation="{self.formulation}", norm="{self.norm}"'
        for name in ("num_dnf_rules", "rule_ordering"):
            if not is_partial and getattr(self, name) is not None:
                raise ModelError(f'{name} applies only to formulation="partial_dnf", and would be ignored by {where}')
        for name in ("max_nodes", "max_seconds", "max_gap"):
            if getattr(self, name) is not None and not self.searches:
                raise ModelError(f"{name} applies only to the exact search, and would be ignored by {where}")
        for name in REGULARISERS:
            if getattr(self, name) and (self.formulation == "exact" or self.norm == "l1"):
                raise ModelError(f'{name} applies only to the hulls with norm="l2", not to {where}')

    def __repr__(self) -> str:
        changed = [field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in dict.fromkeys(["formulation", *changed]))


OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))
RESERVED_NAMES = frozenset({*OPTION_NAMES, "model", "yhat", "label"})


def parse_options(keywords: Mapping[str, Any]) -> Options:
    for name in keywords:
        if name not in OPTION_NAMES:
            raise ModelError(f'unknown option "{name}"; the options are {", ".join(OPTION_NAMES)}')
    return Options(**keywords)
