"""A table as a sum of products."""

import functools

Cube = tuple[int, ...]  # For each input: 1 if it must be set, -1 if it must be clear, else 0.


def _between(lower: int, upper: int, inputs: int) -> tuple[list[Cube], int]:
    """Cubes that cover `lower` and stay within `upper`, and their table."""
    full = 2**2**inputs - 1
    if lower == 0:
        return [], 0
    if upper == full:
        return [(0,) * inputs], full
    half = 2 ** (inputs - 1)
    (lower_yes, lower_no), (upper_yes, upper_no) = divmod(lower, 2**half), divmod(upper, 2**half)
    no, no_table = _between(lower_no & ~upper_yes, upper_no, inputs - 1)
    yes, yes_table = _between(lower_yes & ~upper_no, upper_yes, inputs - 1)
    both, table = _between(lower_no & ~no_table | lower_yes & ~yes_table, upper_no & upper_yes, inputs - 1)
    cubes = [(*cube, value) for value, part in ((-1, no), (1, yes), (0, both)) for cube in part]
    return cubes, no_table | table | (yes_table | table) << half


@functools.lru_cache(maxsize=2**14)
def cover(table: int, inputs: int) -> list[Cube]:
    """An irredundant cover, by the method of Minato and Morreale."""
    table &= 2**2**inputs - 1
    return _between(table, table, inputs)[0]
