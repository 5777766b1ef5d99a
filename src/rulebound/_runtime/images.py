"""A `Struct` and all its arrays as words that hold no addresses, and the step that sets it up anywhere."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import step
from rulebound._runtime.structs import Struct

_LINE = simd.BYTES // 8  # In words.
_WORDS = np.zeros(0, np.int64)  # Only its dtype counts.
_LONG_GAP = 8  # So many zero words are left out of an image.


class Image(NamedTuple):
    """`words` are: the block's length; the number of pointers, and their places; and then stretches that are not
    zero, each as its place, its length and its words, up to one of length zero."""

    words: np.ndarray
    block_bytes: int


def _arrays(record: Any, kind: Any, start: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each array, with the place of its pointer."""
    for name, (field, position) in kind.fields.items():
        value = getattr(record, name)
        if isinstance(value, tuple) or is_dataclass(value):
            yield from _arrays(value, field, start + position)
        elif isinstance(value, np.ndarray):
            yield start + position, value


def write_image(struct: Struct) -> Image:
    """The record comes first in the block. Fields that share an array still do, and every array starts a cache line."""
    record, arrays = struct._memory.copy(), list(_arrays(struct.record, struct._numba_type_, 0))
    places: dict[tuple[int, int], int] = {}
    length = len(record)
    for pointer, array in arrays:
        if (key := (array.ctypes.data, array.nbytes)) not in places:
            places[key] = length + -length % _LINE
            length = places[key] + -(-array.nbytes // 8)
        record[pointer] = 8 * places[key]
    spans = np.array(sorted(key for key in places if key[1])).reshape(-1, 2)
    assert (spans.sum(axis=1)[:-1] <= spans[1:, 0]).all(), "arrays may be the same, but must not overlap"
    block = np.zeros(length + -length % _LINE, np.int64)
    block[: len(record)] = record
    for pointer, array in arrays:
        block.view(np.uint8)[record[pointer] :][: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
    filled = np.flatnonzero(block)
    gaps = np.flatnonzero(np.diff(filled) > _LONG_GAP)
    parts: list[Any] = [[len(block), len(arrays)], [pointer for pointer, _ in arrays]]
    for first, last in zip(filled[np.append(0, gaps + 1)], filled[np.append(gaps, -1)], strict=True):
        parts += [[first, last + 1 - first], block[first : last + 1]]
    return Image(np.concatenate([*parts, [0, 0]]).astype(np.int64), block.nbytes)


@step
def unpack(image_address: int, block_address: int) -> int:
    """Set up the block of an image at an address that is a multiple of 64."""
    image = simd.array_at(image_address, 2**40, _WORDS)
    block = simd.array_at(block_address, image[0], _WORDS)
    for k in range(len(block)):
        block[k] = 0
    at = 2 + image[1]
    while image[at + 1]:
        for k in range(image[at + 1]):
            block[image[at] + k] = image[at + 2 + k]
        at += 2 + image[at + 1]
    for k in range(image[1]):
        block[image[2 + k]] += block_address
    return 0
