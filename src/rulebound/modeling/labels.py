"""Tables and series are read by position, which would be a silent mistake where their labels say otherwise."""

from collections.abc import Iterable, Sequence
from typing import Any

from rulebound.errors import ModelError
from rulebound.modeling.text import shorten

Labels = tuple[str, ...]


def labels_in(value: Any, depth: int = 0) -> set[Labels]:
    """The columns of a table or the index of a series, or those of each one in lists that nest `depth` deep."""
    if hasattr(value, "columns"):
        return {tuple(map(str, value.columns))}
    if hasattr(value, "keys"):
        return {tuple(map(str, value.keys()))}
    if depth and isinstance(value, list | tuple):
        return {labels for item in value for labels in labels_in(item, depth - 1)}
    return set()


def check_order(found: Iterable[Labels], names: Sequence[str], what: str, *, may_mix: bool = False) -> None:
    """Labels must be all the `names` in order, or none of them. With `may_mix`, those that are names must fit."""
    for labels in found:
        places = {name: k for k, name in enumerate(names)}
        is_misplaced = any(places.get(label, k) != k for k, label in enumerate(labels))
        if is_misplaced or not (may_mix or labels == tuple(names) or places.keys().isdisjoint(labels)):
            raise ModelError(
                f"{what} has the columns {shorten(str(list(labels)))}, but the model declares "
                f"{shorten(str(list(names)))}; pass those columns, in that order"
            )
