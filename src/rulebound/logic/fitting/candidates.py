"""The input bits that the search may read: thresholds at round numbers, which take few LUTs to compare with."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rulebound.logic.encoding.domains import BYTE_DOMAIN
from rulebound.logic.encoding.thresholds import fit_thresholds, in_dtype
from rulebound.logic.export.formats import NumberFormat, holding
from rulebound.logic.sizes import MAX_INPUTS

_COARSE, _FINEST = 12, 127  # Thresholds for a feature: few, which can be rounder, and in narrow tables also many.
_ALL_FINE = 4096  # Fine thresholds of all features together.
_SAMPLES = 20_000  # Of a feature, from which its thresholds are chosen.
_MAX_BITS = 50  # With the half step that a threshold adds, a format's values are then exact in float64.
_RARE, _MOST_RARE = 0.02, 12  # A class with less than this share gets thresholds of its own; so many at most.
_HUGE = 1e300  # Beyond it, the ends of a format could overflow.
_MAX_EXPONENT = 900  # Of a format's divisor, likewise.
_FAR = 2.0**12  # A value that is this many times the other thresholds is taken for a fill value.
_PROBED_IMAGES, _PIXEL_ERROR = 100, 1e-3  # If so many images lie this near whole numbers, they were bytes.


class Candidates(NamedTuple):
    thresholds: np.ndarray  # [features, levels], ascending. A feature with fewer repeats its last.
    domains: np.ndarray  # [features, 3]
    codes: np.ndarray  # uint8 [features, samples]: how many of its thresholds each value exceeds.
    features: np.ndarray  # For each bit that varies. Neighbouring pixels' bits are close together.
    levels: np.ndarray  # Likewise: its place among the feature's thresholds,
    luts: np.ndarray  # and what its comparator takes.


class _Scale(NamedTuple):
    """One feature's format, and the bounds b of its bits `integer >= b`."""

    form: NumberFormat
    bounds: list[int]


def _roundest(low: int, high: int) -> int:
    """The number with the most trailing zeros that is above `low` and at most `high`."""
    if low < 0 <= high:
        return 0
    shift = (low ^ high).bit_length() - 1
    return high >> shift << shift


def _comparator_luts(form: NumberFormat, bound: int) -> int:
    """The first LUT reads six bits, and each later one five. One bit is a wire."""
    unsigned = bound - form.least
    return math.ceil((form.bits - (unsigned & -unsigned).bit_length()) / (MAX_INPUTS - 1))


def _windows(values: np.ndarray, counts: list[int]) -> np.ndarray:
    """`[windows, 2]`: pairs of values between which a threshold should lie, each around a quantile."""
    distinct, windows = np.unique(values), [np.empty((0, 2))]
    if len(distinct) < 2:
        return windows[0]
    for count in counts:
        cuts = np.unique(np.searchsorted(distinct, fit_thresholds(values, count), "right")) - 1
        room = np.diff(cuts, prepend=-1, append=len(distinct) - 1) - 1
        windows.append(np.column_stack([distinct[cuts - room[:-1] // 2], distinct[cuts + 1 + room[1:] // 2]]))
    return np.concatenate(windows).astype(np.float64)


def _class_windows(values: np.ndarray, rare: Sequence[np.ndarray]) -> np.ndarray:
    """Windows at both ends of each class that has a range mostly to itself, which no quantile need come near."""
    if not rare:
        return np.empty((0, 2))
    ordered, windows = np.sort(values), []
    for members in rare:
        first, stop = ordered.searchsorted(values[members].min()), ordered.searchsorted(values[members].max(), "right")
        if stop - first <= 2 * len(members):
            windows += [ordered[end - 1 : end + 1] for end in (first, stop) if 0 < end < len(ordered)]
    return np.array(windows, np.float64).reshape(-1, 2)


def _rare_classes(classes: np.ndarray) -> list[np.ndarray]:
    """The samples of each of the rarest."""
    counts = np.bincount(classes)
    rarest = np.argsort(counts, kind="stable")[:_MOST_RARE]
    return [np.flatnonzero(classes == group) for group in rarest if 0 < counts[group] < _RARE * len(classes)]


def _without_far_ends(windows: np.ndarray) -> np.ndarray:
    """The windows cut short where they reach out to a fill value such as 1e20, which would use up all the bits."""
    inner = np.maximum(np.maximum(windows[:, 0], -windows[:, 1]), 0)
    if not inner.any():
        return windows
    reach = 2 * inner[inner / _FAR**2 <= np.median(inner[inner > 0])].max()
    if abs(windows).max() / _FAR <= reach:
        return windows
    return np.clip(windows[inner < reach], -reach, reach)


def _real_format(windows: np.ndarray) -> NumberFormat:
    """Fixed point with some steps in every window. Values beyond the windows are clamped."""
    if not len(windows):
        return NumberFormat(1)
    windows = _without_far_ends(windows).clip(-_HUGE, _HUGE)
    finest = 2 - math.floor(math.log2((windows[:, 1] / 2 - windows[:, 0] / 2).min() or 2.0**-_MAX_EXPONENT) + 1)
    exponent = min(finest, _MAX_BITS - math.frexp(abs(windows).max())[1], _MAX_EXPONENT)
    return holding(math.floor(windows.min() * 2.0**exponent), math.ceil(windows.max() * 2.0**exponent), 2**exponent)


def _rounded_up(bounds: set[int], unit: int, most: int) -> set[int]:
    return {rounded for bound in bounds if (rounded := -(-bound // unit) * unit) <= most}


def _are_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool((values == np.rint(values)).all())


def _scale(column: np.ndarray, counts: list[int], form: NumberFormat | None, rare: Sequence[np.ndarray]) -> _Scale:
    """The roundest bound in each window. The format, unless it is given, is the narrowest that suits the values."""
    values = column.reshape(-1)
    stride = -(-len(values) // _SAMPLES) | 1
    own = _class_windows(values, rare)
    windows = np.vstack([_windows(values[::stride], counts), own])
    low, high = values.min().item(), values.max().item()
    if low < high and not len(windows):  # The few that differ were not among those looked at.
        windows = np.array([[low, high]], np.float64)
    if form is None:
        is_integer = max(-low, high) < 2**_MAX_BITS and _are_whole(values)
        form = holding(int(low), int(high)) if is_integer else _real_format(windows)
    ends = [(form.encode(lower), form.encode(upper)) for lower, upper in [*windows.tolist(), (low, high)]]
    bounds = {_roundest(lower, upper) for lower, upper in ends if lower < upper}
    unit, most = 2 ** max(form.bits - MAX_INPUTS, 0), ends[-1][1]  # Multiples of the unit take one LUT.
    # Synthesis spends many LUTs to shorten a comparator of three or more, so do without those if little is lost.
    short = _rounded_up(bounds, 2 ** max(form.bits - 2 * MAX_INPUTS + 1, 0), most)
    exact = {_roundest(lower, upper) for lower, upper in ends[-1 - len(own) : -1] if lower < upper}
    usual = (short if 2 * len(short) > len(bounds) else bounds) | _rounded_up(bounds, unit, most)
    return _Scale(form, sorted(usual | exact))


def _threshold(form: NumberFormat, bound: int, dtype: np.dtype) -> float:
    """Half a step below the bound. Where the data's dtype would round that up to it, the float before."""
    threshold = (bound - 0.5) / form.divisor
    rounded = in_dtype(np.array([threshold]), dtype)[0]
    return float(np.nextafter(rounded, -np.inf)) if float(rounded) >= bound / form.divisor else threshold


def _byte_format(data: np.ndarray, is_image: bool) -> NumberFormat | None:
    """The format of features that are bytes, or of pixels that were divided by 255."""
    if data.max() <= 1 and data.dtype.kind != "f":
        return None
    if data.dtype == np.uint8:
        return NumberFormat(8)
    if is_image and data.min() >= 0 and data.max() <= BYTE_DOMAIN[1]:
        divisor = 255 if data.max() <= 1 else 1
        scaled = data[:_PROBED_IMAGES].astype(np.float64) * divisor
        return NumberFormat(8, False, divisor) if abs(scaled - np.rint(scaled)).max() < _PIXEL_ERROR else None
    return None


def _in_tiles(image: tuple[int, ...]) -> np.ndarray:
    """The pixels along Morton's Z-order curve."""
    _, row, column = np.indices(image).reshape(3, -1)
    key = sum((2 * (row >> bit & 1) + (column >> bit & 1)) << 2 * bit for bit in range(max(image).bit_length()))
    return np.argsort(key, kind="stable")


def find_candidates(data: np.ndarray, image: tuple[int, ...], classes: np.ndarray) -> Candidates:
    """For finite `[samples, features]`. The pixels of one channel of an `image` share their thresholds."""
    data = data.view(np.uint8) if data.dtype.kind == "b" else data
    by_feature, form = np.ascontiguousarray(data.T), _byte_format(data, bool(image))
    parts = by_feature.reshape(image[0] if image else len(by_feature), -1, len(data))
    fine = min(_ALL_FINE // len(by_feature), _FINEST)
    counts = [_COARSE, fine] if fine > _COARSE else [_COARSE]
    rare = [] if image else _rare_classes(classes)
    scales = [_scale(part, counts, form, rare) for part in parts]

    width = max(1, *(len(scale.bounds) for scale in scales))
    thresholds, luts = np.zeros((len(parts), width)), np.full((len(parts), width), -1)
    codes, domains = np.zeros(parts.shape, np.uint8), np.empty((len(parts), 3))
    for index, (own, bounds) in enumerate(scales):
        domains[index] = own.least / own.divisor, own.most / own.divisor, own.divisor
        for level, bound in enumerate(bounds):
            threshold = _threshold(own, bound, data.dtype)
            thresholds[index, level:] = threshold
            luts[index, level] = _comparator_luts(own, own.floor(threshold) + 1)
            limit = in_dtype(thresholds[index, level : level + 1], data.dtype)[0]
            codes[index] += parts[index] > (limit if data.dtype.kind == "f" else int(limit))
    thresholds, luts, domains = (array.repeat(parts.shape[1], 0) for array in (thresholds, luts, domains))
    flat, steps = codes.reshape(len(by_feature), -1), np.arange(width)

    order = _in_tiles(image) if image else np.arange(len(flat))
    varies = (flat.min(1)[:, None] <= steps) & (steps < flat.max(1)[:, None])
    places, levels = np.nonzero(varies[order])
    features = order[places]
    return Candidates(thresholds, domains, codes=flat, features=features, levels=levels, luts=luts[features, levels])
