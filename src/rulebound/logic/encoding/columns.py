"""Data frames as numbers: one feature for each named column. Nothing here imports pandas."""

import collections
import datetime
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rulebound.errors import ModelError
from rulebound.logic.inputs import to_array

NUMBER, FLAG, ORDERED, TEXT = KINDS = "number", "flag", "ordered", "text"
_MAX_CATEGORIES = 127  # The commonest are kept.
_FEW_CATEGORIES = 32
_LEAST_COUNT = 5  # Of more than a few categories, rarer ones count as unknown.
_PRIOR_SAMPLES = 10  # A category's shares of the classes start from this many average samples.

Name = str | int


class Column(NamedTuple):
    """How a column becomes a feature."""

    name: Name
    kind: str
    categories: tuple[Any, ...] = ()  # For ORDERED and TEXT. The feature is a value's place among them.
    missing: float | None = None  # The feature for a missing value or an unknown category, if those are allowed.
    least: float | None = None  # For a number that may be missing: smaller ones are raised to this, above `missing`.


def plain(value: Any) -> Any:
    """A name or a category as something that JSON holds."""
    value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
    return value if value is None or type(value) in (str, int, float, bool) else str(value)


def is_frame(x: Any) -> bool:
    return hasattr(x, "columns")


def is_named(x: Any) -> bool:
    """Whether `x` is a data frame, or one sample as a series or a dictionary."""
    return is_frame(x) or isinstance(x, Mapping) or (hasattr(x, "index") and hasattr(x, "to_dict"))


def find_missing(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "O":
        return values != values
    # pandas' NA is neither equal nor unequal to itself.
    return np.array(
        [value is None or not isinstance(same := value == value, bool | np.bool_) or not same for value in values],
        np.bool_,
    )


def _named(x: Any) -> dict[Name, Any]:
    """Each column's values."""
    if not is_frame(x):
        # The None keeps NumPy from making an axis of a value that is a sequence.
        return {plain(name): np.array([value, None], object)[:1] for name, value in x.items()}
    names = [plain(name) for name in x.columns]
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise ModelError(f"There are {count} columns named {name!r}. Give each its own name.")
    return {key: x[name] for key, name in zip(names, x.columns, strict=True)}


def _is_numeric(values: np.ndarray) -> bool:
    return values.dtype.kind in "biuf" or all(isinstance(value, numbers.Number | np.bool_) for value in values)


def _is_time(value: Any) -> bool:
    return hasattr(value, "strftime") or isinstance(value, datetime.timedelta | np.datetime64 | np.timedelta64)


def _by_class(values: list[Any], categories: list[Any], targets: np.ndarray) -> list[Any]:
    """Categories along the first principal axis of their shares of the classes, so that thresholds part them well.

    After Coppersmith, Hong and Hosking, "Partitioning Nominal Attributes in Decision Trees" (1999).
    """
    places = {category: place for place, category in enumerate(categories)}
    counts = np.zeros((len(categories), targets.max() + 1))
    np.add.at(counts, (np.array([places.get(value, places[None]) for value in values]), targets), 1)
    sizes, prior = counts.sum(1, keepdims=True), counts.sum(0) / counts.sum()
    excess = (counts - sizes * prior) / (sizes + _PRIOR_SAMPLES)
    axis = np.linalg.svd(excess * np.sqrt(sizes), full_matrices=False)[2][0]
    return [categories[place] for place in np.argsort(excess @ axis * np.copysign(1, axis[-1]), kind="stable")]


def _describe_numbers(name: Name, present: np.ndarray, has_missing: bool) -> Column:
    """A missing value gets a feature below all others, with room for a threshold between."""
    is_flag = len(present) and all(isinstance(value, bool | np.bool_) for value in present)
    kind = FLAG if is_flag else NUMBER
    if not has_missing:
        return Column(name, kind)
    floats = present.astype(np.float64) if len(present) else np.zeros(1)
    least, is_whole = float(floats.min()), (floats == np.rint(floats)).all()
    gap = 1.0 if is_whole else float(np.ptp(floats)) / 4 or 1.0
    return Column(name, kind, missing=min(least - gap, float(np.nextafter(least, -np.inf))), least=least)


def _describe_text(name: Name, texts: list[Any], targets: np.ndarray | None) -> Column:
    """The category None stands for a missing value, and for a rare or unknown one."""
    counts = collections.Counter(text for text in texts if text is not None)
    least_count = _LEAST_COUNT if len(counts) > _FEW_CATEGORIES else 1
    common = [text for text, count in counts.most_common(_MAX_CATEGORIES) if count >= least_count]
    categories = [None, *sorted(common, key=str)]
    if targets is not None:
        categories = _by_class(texts, categories, targets)
    return Column(name, TEXT, tuple(categories), missing=categories.index(None))


def _describe(name: Name, series: Any, targets: np.ndarray | None) -> Column:
    values = np.asarray(series)
    if values.dtype.kind not in "biufOUS":
        raise ModelError(f"Column {name!r} holds {values.dtype}. Convert it to numbers or text.")
    absent = find_missing(values)
    present = values[~absent]
    if values.dtype.kind == "O" and any(map(_is_time, present)):
        raise ModelError(f"Column {name!r} holds dates or times. Convert it to numbers or text.")
    if _is_numeric(present):
        return _describe_numbers(name, present, has_missing=bool(absent.any()))
    if getattr(series.dtype, "ordered", False) is True:
        return Column(name, ORDERED, (None, *map(plain, series.dtype.categories)), missing=0)
    texts = [None if is_absent else plain(value) for value, is_absent in zip(values, absent, strict=True)]
    return _describe_text(name, texts, targets)


def describe_columns(frame: Any, targets: np.ndarray | None = None) -> tuple[Column, ...]:
    """The columns of a training set. With each sample's class number, categories are put in a useful order."""
    return tuple(_describe(name, series, targets) for name, series in _named(frame).items())


def _places(column: Column, values: np.ndarray) -> np.ndarray:
    places = {category: place for place, category in enumerate(column.categories)}
    keys = [value if type(value) is str else plain(value) for value in values]
    if all(category is None or type(category) is str for category in places):
        number = next((key for key in keys if isinstance(key, int | float) and key == key), None)
        if number is not None:
            raise ModelError(
                f"Column {column.name!r} held text in training, but now holds {number!r}, which is not text. "
                f"From a CSV file, read it with dtype={{{column.name!r}: str}}."
            )
    return np.array([places.get(key, column.missing) for key in keys], np.float64)


def _feature(column: Column, values: np.ndarray) -> np.ndarray:
    if column.categories:
        return _places(column, values)
    absent = find_missing(values)
    if column.missing is None and absent.any():
        raise ModelError(
            f"Column {column.name!r} is missing in sample {absent.argmax()}, and never was in training. Fill it in."
        )
    if not _is_numeric(values[~absent]):
        raise ModelError(f"Column {column.name!r} held numbers in training, but now holds other values.")
    if column.kind == FLAG and not np.isin(values[~absent].astype(np.float64), (0, 1)).all():
        raise ModelError(f"Column {column.name!r} held True and False in training, but now holds other numbers.")
    feature = np.full(len(values), column.missing or 0.0)
    feature[~absent] = np.maximum(values[~absent].astype(np.float64), -np.inf if column.least is None else column.least)
    return feature


def encode_columns(columns: Sequence[Column], x: Any) -> np.ndarray:
    """The features, `[samples, columns]` or for one sample `[columns]`.

    Named columns are matched by name, and others among them ignored. Anything else is in the columns' order: objects
    are the columns' values, and an array of numbers holds features already, but for NaN.
    """
    if is_named(x):
        found = _named(x)
        if lacking := [column.name for column in columns if column.name not in found]:
            raise ModelError(
                f"The input lacks the columns {', '.join(map(repr, lacking))}. It has {', '.join(map(repr, found))}."
            )
        features = np.column_stack([_feature(column, np.asarray(found[column.name])) for column in columns])
        return features if is_frame(x) else features[0]
    values = to_array(x, "x") if isinstance(x, Tensor) else np.asarray(x, None if hasattr(x, "dtype") else object)
    if values.ndim == 0 or values.shape[-1] != len(columns):
        raise ModelError(f"The input must have {len(columns)} columns, but has the shape {list(values.shape)}.")
    if values.dtype.kind in "biuf":
        missing = np.array([np.nan if column.missing is None else column.missing for column in columns])
        return np.where(np.isnan(values), missing, values) if np.isnan(values).any() else values
    rows = values.reshape(-1, len(columns))
    features = np.column_stack([_feature(column, part) for column, part in zip(columns, rows.T, strict=True)])
    return features.reshape(values.shape)


def encode_unraised(columns: Sequence[Column], x: Any) -> np.ndarray:
    """As `encode_columns`, but numbers below a column's `least` stay as they are."""
    return encode_columns([column._replace(least=None) for column in columns], x)


def decode(column: Column, feature: float) -> Any:
    """A value of the column that has this feature."""
    if column.categories:
        return column.categories[int(feature)]
    if column.least is not None and feature < column.least:
        return None if column.kind == FLAG else np.nan
    return bool(feature) if column.kind == FLAG else feature


def find_feature(columns: Sequence[Column], features: int, key: Any) -> int:
    """The place of a feature that is given by its column's name or by its place."""
    names = [column.name for column in columns]
    if plain(key) in names:
        return names.index(plain(key))
    if isinstance(key, numbers.Integral) and not isinstance(key, bool) and 0 <= int(key) < features:
        return int(key)
    named = f"one of {', '.join(map(repr, names))}, or " if names else ""
    raise ModelError(f"There is no feature {key!r}. Give {named}a number from 0 to {features - 1}.")


def check_ordered(columns: Sequence[Column], feature: int) -> None:
    if columns and columns[feature].kind == TEXT:
        raise ModelError(f"Column {columns[feature].name!r} has no order. Make it an ordered categorical, or numbers.")


def columns_from_json(rows: Any) -> tuple[Column, ...]:
    """The reverse of `json.dumps`. Raises `ValueError` or `TypeError` if the rows are not columns."""
    columns = tuple(
        Column(name, kind, tuple(categories), missing, least) for name, kind, categories, missing, least in rows
    )
    for name, kind, categories, missing, least in columns:
        is_plain = all(plain(value) is value for value in (name, *categories))
        are_numbers = all(number is None or np.isfinite(number) for number in (missing, least))
        if kind not in KINDS or not is_plain or not are_numbers or (categories and missing != categories.index(None)):
            raise ValueError(name)
    return columns
