"""Monotonicity and robustness."""

import dataclasses
import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rulebound._runtime.arguments import check_positive
from rulebound.errors import ModelError, SolverError
from rulebound.logic.circuit import Circuit, netlist_of
from rulebound.logic.circuits.netlist import Netlist
from rulebound.logic.encoding.columns import (
    NUMBER,
    ORDERED,
    check_ordered,
    decode,
    encode_unraised,
    find_feature,
    is_frame,
    is_named,
    plain,
)
from rulebound.logic.inputs import to_array
from rulebound.logic.proofs.clauses import NO, YES, CircuitClauses, OutOfTime
from rulebound.logic.proofs.ranges import FeatureBox, features_for, input_bits, is_discrete, valid_box

_BOTH = 0b1000  # The table of AND.


@dataclasses.dataclass(frozen=True)
class Proof:
    """The answer to a question about a circuit. It is true as a condition only if the property is proved."""

    __module__ = "rulebound.logic"

    holds: bool | None  # None if the time limit came first.
    counterexample: Any = None  # If it does not hold: input on which the circuit has been seen to break it.

    def __bool__(self) -> bool:
        return self.holds is True


def _start(max_seconds: float | None) -> CircuitClauses:
    return CircuitClauses(
        math.inf if max_seconds is None else time.monotonic() + check_positive(max_seconds, "max_seconds")
    )


def _beats(netlist: Netlist, votes: list[list[int]], winner: int, loser: int) -> tuple[list[int], int]:
    """Literals, and how many must be true for one class to be predicted rather than another."""
    if len(votes) == 1:
        if winner == 1:
            return votes[0], netlist.cutoff + 1
        return [-vote for vote in votes[0]], len(votes[0]) - netlist.cutoff
    lead = 1 if winner > loser else 0  # The first class wins a tie.
    return votes[winner] + [-vote for vote in votes[loser]], len(votes[loser]) + lead


def _classes(circuit: Circuit, samples: Any) -> list[int]:
    return circuit.predict_index(samples).reshape(-1).tolist()


def _confirmed(counterexample: Any, is_confirmed: bool) -> Proof:
    if not is_confirmed:
        raise SolverError(f"The circuit does not confirm the solver's counterexample {counterexample!r}. Report this.")
    return Proof(False, counterexample)


def _as_table(netlist: Netlist, samples: np.ndarray) -> Any:
    """Features `[samples, features]` in the form that the circuit was fitted on."""
    columns = netlist.interface.columns
    if not columns:
        return samples.reshape(-1, *netlist.interface.image or samples.shape[1:])
    rows = [[decode(column, value) for column, value in zip(columns, row, strict=True)] for row in samples.tolist()]
    try:
        import pandas
    except ImportError:
        return np.array(rows, object)
    return pandas.DataFrame(rows, columns=[column.name for column in columns])


def prove_monotone(
    circuit: Circuit, feature: Any, decreasing: bool = False, *, max_seconds: float | None = 300
) -> Proof:
    """Prove that raising one feature never takes a two-class circuit from the later label to the earlier one.

    The other features may have any values, also ones that never come together, or be missing where that is allowed.

    Args:
        circuit: with two classes, or one score.
        feature: a column's name, or a feature's place.
        decreasing: prove instead that it never goes from the earlier label to the later one.
        max_seconds: after this, `holds` is None.

    Returns:
        A counterexample is two samples that differ in that feature alone, which is larger in the second.
    """
    netlist, clauses = netlist_of(circuit), _start(max_seconds)
    interface, box = netlist.interface, valid_box(netlist, np.dtype(np.float64))
    if circuit.num_classes > 2:
        raise ModelError(f"Monotonicity is for two classes, but this circuit has {circuit.num_classes}.")
    feature = find_feature(interface.columns, interface.features, feature)
    check_ordered(interface.columns, feature)
    if interface.columns and (column := interface.columns[feature]).missing is not None:
        box.low[feature] = 1 if column.kind == ORDERED else column.least  # A missing value is not on the scale.
    first, second = (0, 1) if decreasing else (1, 0)  # The classes of a counterexample.
    try:
        lower = input_bits(clauses, netlist, box)
        reversal = _find_reversal(clauses, netlist, lower, feature, first)
    except OutOfTime:
        return Proof(None)
    if reversal is None:
        return Proof(True)
    near = np.zeros(interface.features) if interface.domains is None else interface.domains[:, :2].mean(1).round()
    pair, solution = reversal
    samples = np.stack([features_for(netlist, box, bits, solution, near) for bits in pair])
    table = _as_table(netlist, samples)
    return _confirmed(table, _classes(circuit, table) == [first, second])


def _find_reversal(
    clauses: CircuitClauses, netlist: Netlist, bits: list[int], feature: int, first: int
) -> tuple[list[list[int]], set[int]] | None:
    """The bits of two samples on either side of one threshold, of which the lower has class `first` and the upper not.

    If any two samples break monotonicity, then two such neighbours on the way from one to the other do.
    """
    own = np.flatnonzero(netlist.bit_features == feature)
    ascending = [bits[bit] for bit in own[np.argsort(netlist.thresholds[own])]]
    ladder = list(dict.fromkeys(literal for literal in ascending if literal not in (YES, NO)))
    for rung in range(len(ladder)):
        samples = []
        for passed in (rung, rung + 1):
            fixed = {literal: YES if place < passed else NO for place, literal in enumerate(ladder)}
            samples.append([fixed.get(bit, bit) for bit in bits])
        lower, upper = (clauses.votes(netlist, sample) for sample in samples)
        before, needed_before = _beats(netlist, lower, first, 1 - first)
        after, needed_after = _beats(netlist, upper, 1 - first, first)
        # Some vote must turn the wrong way. That none can is far easier to prove, and is so by construction in `fit`.
        turns = [
            clauses.gate(_BOTH, (old, new))
            for old, new in zip(before, _turned(upper, first), strict=True)
            if old != -new
        ]
        if clauses.solve((turns, 1)) is None:
            continue
        both = before + after, needed_before + needed_after  # Implied, but votes that do not turn cancel in it.
        solution = clauses.solve((before, needed_before), (after, needed_after), both)
        if solution is not None:
            return samples, solution
    return None


def _turned(upper: list[list[int]], first: int) -> list[int]:
    """For each literal that speaks for class `first` in the lower sample, that it does not in the upper one."""
    if len(upper) == 1:
        return [-vote if first else vote for vote in upper[0]]
    return [-vote for vote in upper[first]] + upper[1 - first]


def _radii(netlist: Netlist, radius: Any) -> np.ndarray:
    interface = netlist.interface
    radii = np.zeros(interface.features)
    if isinstance(radius, Mapping) or is_named(radius):
        places = [find_feature(interface.columns, interface.features, key) for key in dict(radius)]
        if interface.columns and is_discrete(netlist)[places].any():
            raise ModelError("A radius is for columns of numbers; flags and categories stay as they are.")
        radii[places] = to_array(list(dict(radius).values()), "radius")
    elif (given := to_array(radius, "radius")).size in (1, interface.features):
        radii[:] = given.reshape(-1)
    else:
        raise ModelError(
            f"radius must be one number, or one for each of {interface.features} features, not {given.size}."
        )
    if not (radii >= 0).all():
        raise ModelError(f"radius must be at least 0, not {radius!r}.")
    return radii


def _neighbourhood(netlist: Netlist, x: Any, centre: np.ndarray, radii: np.ndarray) -> FeatureBox:
    """The features of the samples around `x`, whose own features are `centre`."""
    valid, columns, ends = valid_box(netlist, centre.dtype), netlist.interface.columns, []
    exact = (encode_unraised(columns, x).reshape(-1) if columns else centre).astype(np.float64)
    for feature, column in enumerate(columns):
        if column.kind != NUMBER or (column.least is not None and centre[feature] < column.least):
            radii[feature] = 0
        elif column.least is not None:
            valid.low[feature] = column.least
    radii = np.where(is_discrete(netlist), np.floor(radii), radii)
    for side in (-1, 1):
        with np.errstate(invalid="ignore"):  # An infinite feature stays where it is.
            end = np.clip(exact + side * radii, valid.low, valid.high).astype(centre.dtype)
            end = np.where(abs(end - exact) > radii, np.nextafter(end, centre), end)  # It was rounded outwards.
        ends.append(end)
    return FeatureBox(np.fmin(ends[0], centre), np.fmax(ends[1], centre))


def _moved(netlist: Netlist, x: Any, centre: np.ndarray, features: np.ndarray) -> Any:
    """`x` with the features that differ from its own."""
    columns = netlist.interface.columns
    if columns and is_named(x):
        changes = {
            column.name: float(new) for column, old, new in zip(columns, centre, features, strict=True) if new != old
        }
        if isinstance(x, Mapping):
            moved = dict(x)
        elif is_frame(x):
            moved = x.copy()
        else:
            moved = x.astype(object)  # A series of integers could not hold the new values.
        for name in list(moved.keys()):
            if plain(name) in changes:
                moved[name] = changes[plain(name)]
        return moved
    if isinstance(x, torch.Tensor):
        return torch.from_numpy(features).reshape(x.shape).to(x.device)
    if columns and not (isinstance(x, np.ndarray) and x.dtype.kind in "biuf"):
        return np.where(features != centre, features, np.asarray(x, object))
    return features.reshape(np.shape(x))


def prove_robust(circuit: Circuit, x: Any, radius: Any, *, max_seconds: float | None = 300) -> Proof:
    """Prove that the prediction for one sample stays the same while each feature moves by up to `radius`, inclusive.

    Features may take any real value in their range, in the precision of `x`. Categories, flags and missing values stay
    as they are. In a circuit without an encoder, a radius of 1 lets a bit flip.

    Args:
        circuit: with any number of classes.
        x: one sample.
        radius: in the features' own units: a number, one for each feature, or a dictionary of some features' radii.
        max_seconds: after this, `holds` is None.

    Returns:
        A counterexample is a sample in the form of `x`, within the radius, that gets another prediction.
    """
    netlist, clauses = netlist_of(circuit), _start(max_seconds)
    if len(classes := _classes(circuit, x)) != 1:
        raise ModelError(f"prove_robust takes one sample, not {len(classes)}.")
    if isinstance(x, torch.Tensor) and x.dtype == torch.bfloat16:
        raise ModelError("prove_robust does not take bfloat16. Convert the sample with .float().")
    centre = circuit.encode(x).reshape(-1)
    centre = centre if centre.dtype.kind == "f" else centre.astype(np.float64)
    box = _neighbourhood(netlist, x, centre, _radii(netlist, radius))
    try:
        bits = input_bits(clauses, netlist, box)
        votes, counts = clauses.votes(netlist, bits), np.asarray(circuit.counts(centre))
        rivals = np.argsort(-counts, kind="stable").tolist() if len(votes) > 1 else [0, 1]
        for rival in rivals:  # The closest first.
            if rival == classes[0]:
                continue
            solution = clauses.solve(_beats(netlist, votes, rival, classes[0]))
            if solution is not None:
                moved = _moved(netlist, x, centre, features_for(netlist, box, bits, solution, centre))
                return _confirmed(moved, _classes(circuit, moved) != classes)
    except OutOfTime:
        return Proof(None)
    return Proof(True)
