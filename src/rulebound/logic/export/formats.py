"""Number formats for the exports' features: choosing faithful ones, and refusing those that change the model.

A format is *faithful* if it has a value on each side of every threshold, and one between any two of a feature's.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rulebound._runtime.arguments import check_count, check_positive
from rulebound.errors import ModelError
from rulebound.logic.circuits.netlist import Netlist
from rulebound.logic.encoding.thresholds import in_dtype

MAX_BITS = 64
_STEPS_PER_BIN = 256  # Rounding a real feature then takes under 0.4% of its narrowest bin across a threshold.
_FLOAT32_ULPS = 2.0**29  # Steps of float64 in one of float32.
_MAX_EXPONENT = 1000  # Of a power of two that is safely within float64's range.


@dataclasses.dataclass(frozen=True)
class NumberFormat:
    """A feature as hardware has it: an integer of `bits` bits, whose value is that integer over `divisor`."""

    __module__ = "rulebound.logic"

    bits: int
    signed: bool = False  # In two's complement.
    divisor: float = 1

    @property
    def least(self) -> int:
        return -(2 ** (self.bits - 1)) if self.signed else 0

    @property
    def most(self) -> int:
        return self.least + 2**self.bits - 1

    def floor(self, threshold: float) -> int:
        """The largest integer whose value does not exceed the threshold, clamped to just outside the range."""
        scaled, least = threshold * self.divisor, self.least
        most = least + (1 << self.bits) - 1
        guess = math.floor(min(max(scaled, least - 2), most + 2))
        if self.divisor == 1:
            return guess
        if guess / self.divisor > threshold:  # `scaled` was rounded, so the guess may be off by one.
            return guess - 1
        return guess + 1 if (guess + 1) / self.divisor <= threshold else guess

    def encode(self, value: float) -> int:
        """The nearest integer in range. A tie goes down, as a value on a threshold does."""
        scaled = value if self.divisor == 1 else value * self.divisor
        scaled = min(max(scaled, self.least), self.most)
        below = math.floor(scaled)
        return below + (scaled - below > 0.5)

    def __str__(self) -> str:
        form = f"{self.bits}-bit " + ("two's complement" if self.signed else "unsigned")
        return form if self.divisor == 1 else f"{form}, to be divided by {self.divisor!r}"


BYTE = NumberFormat(8)


def holding(least: int, most: int, divisor: float = 1) -> NumberFormat:
    """The narrowest format for a range of integers."""
    if least < 0:
        return NumberFormat(1 + max((~least).bit_length(), max(most, 0).bit_length()), True, divisor)
    return NumberFormat(max(most.bit_length(), 1), False, divisor)


def _features(netlist: Netlist) -> Iterator[tuple[int, list[float], list[float] | None]]:
    """Each feature with its distinct thresholds in order, and its domain if that is known."""
    interface, thresholds = netlist.interface, netlist.thresholds.tolist()
    starts = np.searchsorted(netlist.bit_features, np.arange(interface.features + 1)).tolist()
    domains = [None] * interface.features if interface.domains is None else interface.domains.tolist()
    for feature, domain in enumerate(domains):
        yield feature, sorted(set(thresholds[starts[feature] : starts[feature + 1]])), domain


def _feature_fault(form: NumberFormat, thresholds: list[float], domain: list[float] | None, is_unit: bool) -> str:
    if domain and domain[2] and (form.divisor / domain[2]).is_integer():
        low, high = domain[0] * form.divisor, domain[1] * form.divisor
        if form.least <= low and high <= form.most:
            return ""  # The feature is known to be such an integer.
    floors, least, most = [form.floor(threshold) for threshold in thresholds], form.least, form.most
    for index, floor in enumerate(floors):
        if not least <= floor < most:
            return f"its threshold {thresholds[index]:g} is out of reach"
        if index and floor == floors[index - 1]:
            return f"its thresholds {thresholds[index - 1]!r} and {thresholds[index]!r} merge"
    if thresholds and is_unit and form.divisor == 1 and form.bits > 1:
        return "its thresholds are for values in 0..1 (for pixels, give divisor=255)"
    return ""


def integer_fault(netlist: Netlist, form: NumberFormat) -> str:
    """Why a format for all features is not faithful, or an empty string."""
    is_unit = netlist.interface.limits.high < math.inf
    for feature, thresholds, domain in _features(netlist):
        if fault := _feature_fault(form, thresholds, domain, is_unit):
            return f"for feature {feature}, {fault}"
    return ""


def float_fault(netlist: Netlist, dtype: np.dtype) -> str:
    """As `integer_fault`."""
    order = np.lexsort((netlist.thresholds, netlist.bit_features))
    features, exact = netlist.bit_features[order], netlist.thresholds[order]
    rounded = in_dtype(exact, dtype)
    is_infinite = np.isinf(rounded)
    if is_infinite.any():
        bit = is_infinite.argmax()
        return f"for feature {features[bit]}, its threshold {exact[bit]:g} is out of reach"
    merges = (np.diff(features) == 0) & (np.diff(rounded) == 0) & (np.diff(exact) != 0)
    if merges.any():
        bit = merges.argmax()
        return f"for feature {features[bit]}, its thresholds {float(exact[bit])!r} and {float(exact[bit + 1])!r} merge"
    return ""


def float32_is_coarse(netlist: Netlist) -> bool:
    """Whether rounding to float32 could take features like those seen across a threshold, more than very rarely."""
    for _, thresholds, domain in _features(netlist):
        if not thresholds or not domain:
            continue
        spacing = math.ulp(max(-thresholds[0], thresholds[-1])) * _FLOAT32_ULPS
        if domain[2] == 1:
            needed = 0.5
        else:
            bins = [1 / domain[2]] if domain[2] else np.diff([domain[0], *thresholds, domain[1]]).tolist()
            needed = min((width for width in bins if width > 0), default=math.inf) / _STEPS_PER_BIN
        if spacing > needed:
            return True
    return False


def _fitting_format(thresholds: list[float], domain: list[float] | None) -> NumberFormat:
    """A faithful format of one feature's own. It may be wider than the limit."""
    if domain and domain[2]:
        divisor = int(domain[2]) if domain[2] >= 1 else domain[2]
        return holding(math.floor(domain[0] * divisor), math.ceil(domain[1] * divisor), divisor)
    if not thresholds:
        return NumberFormat(1)
    low, high = thresholds[0], thresholds[-1]
    spread = domain[1] - domain[0] if domain else abs(low)
    gap = float(np.diff(thresholds).min()) if len(thresholds) > 1 else spread or 1.0
    magnitude = math.frexp(max(abs(low), abs(high)))[1]
    # As fine as is useful, but no finer than 64 bits allow, and at least fine enough to part the thresholds.
    needed = -math.floor(math.log2(min(gap, 2.0**_MAX_EXPONENT)))
    exponent = max(needed, min(needed + _STEPS_PER_BIN.bit_length() - 1, MAX_BITS - 2 - magnitude))
    if magnitude + exponent >= MAX_BITS or exponent > _MAX_EXPONENT:
        return NumberFormat(MAX_BITS + 1)
    scale = 2**exponent
    return holding(math.floor(low * scale), math.floor(high * scale) + 1, scale)


def default_formats(netlist: Netlist) -> tuple[NumberFormat, ...]:
    """Bytes, if nothing is known of the features and bytes are faithful. Otherwise a format for each feature."""
    interface = netlist.interface
    if not interface.levels:
        return (NumberFormat(1),) * interface.features
    if interface.domains is None and not integer_fault(netlist, BYTE):
        return (BYTE,) * interface.features
    return tuple(_fitting_format(thresholds, domain) for _, thresholds, domain in _features(netlist))


def _advice(netlist: Netlist) -> str:
    """The remedy for a format that is not faithful: one that is, or none."""
    formats = default_formats(netlist)
    if max(form.bits for form in formats) > MAX_BITS:
        return f"No integers of {MAX_BITS} bits are faithful: scale or shift the features, and train again."
    used = [formats[feature] for feature in np.unique(netlist.bit_features)] or [BYTE]
    divisor = max(form.divisor for form in used)
    least = min(math.floor(form.least * (divisor / form.divisor)) for form in used)
    common = holding(least, max(math.ceil((form.most + 1) * (divisor / form.divisor)) - 1 for form in used), divisor)
    no_format = "no format, to get one for each feature."
    if common.bits > MAX_BITS or integer_fault(netlist, common):
        return f"Give {no_format}"
    return f"Give feature_bits={common.bits}, signed={common.signed}, divisor={divisor!r}, or {no_format}"


def choose_formats(netlist: Netlist, bits: Any, signed: Any, divisor: Any, trusted: bool) -> tuple[NumberFormat, ...]:
    """Each feature's format, from a user's options. With `trusted`, the features are known to be in the given one."""
    interface = netlist.interface
    if not interface.levels:
        if bits not in (None, 1) or signed or divisor not in (None, 1):
            raise ModelError("This circuit has no encoder, so its features are single bits. Leave out their format.")
    elif trusted or bits is not None or signed is not None or divisor is not None:
        form = NumberFormat(
            bits=BYTE.bits if bits is None else check_count(bits, "feature_bits", 1, MAX_BITS),
            signed=bool(signed),
            divisor=1 if divisor is None else check_positive(divisor, "divisor"),
        )
        if not trusted and (fault := integer_fault(netlist, form)):
            raise ModelError(
                f"Features that are {form} would change the model: {fault}. {_advice(netlist)} "
                "If the features really are such integers, pass assume_format=True."
            )
        return (form,) * interface.features
    formats = default_formats(netlist)
    if max(form.bits for form in formats) > MAX_BITS:
        raise ModelError(f"{_advice(netlist)} Or give feature_bits with assume_format=True.")
    return formats
