"""A user's training set and options, checked and turned into arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rulebound._runtime.arguments import check_positive
from rulebound.errors import ModelError
from rulebound.logic.circuits.netlist import Interface
from rulebound.logic.encoding.columns import (
    check_ordered,
    describe_columns,
    encode_columns,
    find_feature,
    find_missing,
    is_frame,
)
from rulebound.logic.encoding.limits import limits_for_data
from rulebound.logic.inputs import finite_range, to_array

MAX_CLASSES = 256
_LEAST_SIDE = 8  # Smaller `[B, H, W]` samples are not taken for images.


class TrainingSet(NamedTuple):
    data: np.ndarray  # [samples, features]
    classes: np.ndarray  # Each sample's, as a place in `labels`.
    labels: np.ndarray  # Sorted.
    interface: Interface  # Without what the search decides.


def _read_labels(labels: Any) -> tuple[np.ndarray, np.ndarray]:
    values = to_array(labels, "labels") if isinstance(labels, Tensor) else np.asarray(labels)
    if isinstance(labels, list | tuple) and len(set(map(type, labels))) > 1 and values.dtype.kind in "US":
        values = np.array(labels, object)  # NumPy would turn numbers and NaN into text.
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.ndim != 1:
        raise ModelError(f"labels must hold one label for each sample, but have the shape {list(values.shape)}.")
    if (absent := find_missing(values)).any():
        raise ModelError(f"The label of sample {absent.argmax()} is missing. Leave such samples out.")
    try:
        distinct, classes = np.unique(values, return_inverse=True)
    except TypeError:  # They have no order of their own.
        _, firsts, classes = np.unique([repr(value) for value in values], return_index=True, return_inverse=True)
        distinct = values[firsts]
    if not 2 <= len(distinct) <= MAX_CLASSES:
        found = "only one class" if len(distinct) == 1 else f"{len(distinct):,} classes"
        remedy = " For regression, train a LogicNet." if len(distinct) > 1 else ""
        raise ModelError(f"fit takes 2 to {MAX_CLASSES} classes, but the labels have {found}.{remedy}")
    return distinct, classes


def _image_shape(sample: tuple[int, ...]) -> tuple[int, ...]:
    """(channels, height, width), or empty if samples of that shape are not images."""
    if len(sample) == 2 and min(sample) >= _LEAST_SIDE:
        return (1, *sample)
    return sample if len(sample) == 3 else ()


def read_training_set(x: Any, labels: Any) -> TrainingSet:
    distinct, classes = _read_labels(labels)
    data = x if is_frame(x) else to_array(x, "x")
    if len(data.shape) < 2 or data.shape[0] != len(classes) or 0 in data.shape:
        raise ModelError(
            f"x must be [samples, features] or images, for {len(classes)} labels, but has the shape {list(data.shape)}."
        )
    columns = describe_columns(x, classes) if is_frame(x) else ()
    data = encode_columns(columns, x) if columns else data
    image = _image_shape(data.shape[1:])
    data = data.reshape(len(data), -1)
    low, high = finite_range(data)
    are_numbers = distinct.dtype == np.int64 and np.array_equal(distinct, np.arange(len(distinct)))
    interface = Interface(
        features=data.shape[1],
        levels=0,
        image=image,
        limits=limits_for_data(data, low, high, is_table=bool(columns)),
        tau=1.0,
        bias=0.0,
        columns=columns,
        labels=None if are_numbers else distinct,
    )
    return TrainingSet(data, classes, distinct, interface)


def sample_weights(training: TrainingSet, class_weight: Any) -> np.ndarray:
    """Each sample's weight in the loss. Their mean is 1."""
    weights = np.ones(len(training.labels))
    if isinstance(class_weight, Mapping):
        places = {label: place for place, label in enumerate(training.labels.tolist())}
        for label, weight in class_weight.items():
            if label not in places:
                raise ModelError(f"class_weight names {label!r}, which is not among the labels {list(places)}.")
            weights[places[label]] = check_positive(weight, f"The weight of class {label!r}")
    elif isinstance(class_weight, str) and class_weight == "balanced":
        weights /= np.bincount(training.classes)
    elif class_weight is not None:
        raise ModelError(
            f'class_weight must be "balanced" or a dictionary from labels to weights, not {class_weight!r}.'
        )
    return weights[training.classes] / weights[training.classes].mean()


def feature_directions(training: TrainingSet, increasing: Any, decreasing: Any) -> np.ndarray:
    interface = training.interface
    directions = np.zeros(interface.features)
    for direction, keys in ((1, increasing), (-1, decreasing)):
        if keys is None:
            continue
        for key in [keys] if np.isscalar(keys) else keys:
            feature = find_feature(interface.columns, interface.features, key)
            check_ordered(interface.columns, feature)
            if directions[feature] == -direction:
                raise ModelError(f"Feature {key!r} is in both increasing and decreasing.")
            directions[feature] = direction
    if directions.any() and len(training.labels) > 2:
        raise ModelError(f"increasing and decreasing are for two classes, but the labels have {len(training.labels)}.")
    return directions
