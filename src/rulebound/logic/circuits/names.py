"""The users' names in a circuit, its columns and its labels, as JSON."""

import json
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.logic.circuits.netlist import Interface
from rulebound.logic.encoding.columns import columns_from_json, plain

_TEXT_KINDS = "mMSU"  # Dtypes whose values NumPy writes as text and reads back.


def _label_values(labels: np.ndarray) -> list[Any]:
    if labels.dtype.kind in _TEXT_KINDS:
        return (labels.astype(np.int64) if labels.dtype.kind == "m" else labels.astype(str)).tolist()
    for label in labels:
        if plain(label) != label:
            raise ModelError(
                f"A circuit file cannot hold the label {label!r}. Use numbers or text, or pickle the circuit."
            )
    return [plain(label) for label in labels]


def names_to_bytes(interface: Interface) -> bytes:
    names: dict[str, Any] = {"columns": interface.columns} if interface.columns else {}
    if interface.labels is not None:
        names |= {"labels": _label_values(interface.labels), "label_dtype": interface.labels.dtype.str}
    return json.dumps(names).encode("ascii") if names else b""


def with_names(interface: Interface, data: bytes, classes: int, source: str) -> Interface:
    try:
        names = json.loads(data or "{}")
        columns = columns_from_json(names.get("columns", ()))
        labels = np.array(names["labels"], names["label_dtype"]) if "labels" in names else None
        if len(columns) in (0, interface.features) and (labels is None or labels.shape == (max(classes, 2),)):
            return interface._replace(columns=columns, labels=labels)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        pass
    raise ModelError(f"{source} is not a valid circuit: it has wrong columns or labels.")
