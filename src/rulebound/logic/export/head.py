"""The head in hardware: a compressor tree that counts each class's votes, and a tournament that picks the class.

Bits wait in *columns* by their weight. A counter on six pins turns six bits into three, at a LUT for each bit removed.
A carry chain does better: each of its places needs a LUT with five spare pins, so three places can add the count of
five bits, and a sixth as the carry, to a running sum. That removes five bits with three LUTs. After Kumm and Zipf,
"Efficient High Speed Compression Trees on Xilinx FPGAs" (2014).
"""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

from rulebound.logic.circuits.netlist import FALSE, TRUE
from rulebound.logic.export.design import NOT, Adder, Design
from rulebound.logic.sizes import MAX_INPUTS

_MAX_ADDITIONS = 8  # To one running sum. More would save under 3% of the LUTs, and lengthen the path.
_CHOOSE = 0b11001010  # The second input if the third is set, else the first.

Columns = list[list[int]]


class Head(NamedTuple):
    first_net: int
    counts: list[list[int]]  # Each class's nets, from the lowest bit up.
    prediction: list[int]


@functools.cache
def _counter(weights: tuple[int, ...]) -> tuple[int, ...]:
    """The tables of a weighted sum's binary digits."""
    sums = [sum(weight for pin, weight in enumerate(weights) if entry >> pin & 1) for entry in range(2 ** len(weights))]
    return tuple(
        sum((total >> digit & 1) << entry for entry, total in enumerate(sums)) for digit in range(sums[-1].bit_length())
    )


def _take(bits: list[int], count: int) -> list[int]:
    """From the end, which costs nothing however long the column is."""
    return [bits.pop() for _ in range(min(count, len(bits)))]


def _place(columns: Columns, column: int, number: Sequence[int]) -> None:
    for bits, net in zip(columns[column:], number, strict=False):  # A digit past the last column is always 0.
        bits.append(net)


def _running_sum(design: Design, bits: list[int], results: Columns, column: int) -> None:
    total = design.tables(_take(bits, MAX_INPUTS), _counter((1,) * MAX_INPUTS))
    for _ in range(_MAX_ADDITIONS):
        if len(bits) < MAX_INPUTS - 1:
            break
        carry, *counted = _take(bits, MAX_INPUTS)
        # The sum is one vector and the count three wires. Yosys then feeds the sum to the chain, and merges the count.
        count = [design.tables(counted, (table,), levels=0, merges=True)[0] for table in _counter((1,) * len(counted))]
        *total, overflow = design.adder(total, count, carry, 4)
        _place(results, column + 3, [overflow])
    _place(results, column, total)


def _compress(design: Design, columns: Columns) -> Columns:
    """One round, in which no cell waits for another column's."""
    results: Columns = [[] for _ in columns]
    has_tall_column = max(map(len, columns)) >= 2 * MAX_INPUTS - 1
    for column, bits in enumerate(columns):
        while len(bits) >= MAX_INPUTS:
            _running_sum(design, bits, results, column)
        is_lowest = all(len(lower) < 2 for lower in results[:column])  # The last adder's carry takes a third bit there.
        if not has_tall_column and len(bits) >= 3 and len(bits) + len(results[column]) > 2 + is_lowest:
            above = columns[column + 1] if column + 1 < len(columns) else []
            ones, twos = _take(bits, 5), []
            if len(ones) > 3 or len(above) > 1:
                twos = _take(above, (7 - len(ones)) // 2)
            _place(results, column, design.tables(ones + twos, _counter((1,) * len(ones) + (2,) * len(twos))))
        results[column][:0] = bits
    return results


def count_votes(design: Design, votes: Sequence[int]) -> list[int]:
    """How many of the nets are set. A net that comes several times is one bit of a higher weight."""
    weights = collections.Counter(net for net in votes if net != FALSE)
    columns: Columns = [[] for _ in range(weights.total().bit_length())]
    for net, weight in sorted(weights.items()):  # Constants are taken last, where they cost least.
        for column in range(weight.bit_length()):
            if weight >> column & 1:
                columns[column].append(net)
    while True:
        lowest = next((column for column, bits in enumerate(columns) if len(bits) > 1), None)
        if lowest is None:
            return [bits[0] if bits else FALSE for bits in columns]
        if len(columns[lowest]) <= 3 and all(len(bits) <= 2 for bits in columns[lowest + 1 :]):
            break
        columns = _compress(design, columns)
    a, b, carries = zip(*[[*bits, FALSE, FALSE, FALSE][:3] for bits in columns[lowest:]], strict=True)
    return [bits[0] if bits else FALSE for bits in columns[:lowest]] + design.adder(a, b, carries[0], len(a))


@functools.cache
def _exceeds(width: int, has_carry: bool) -> int:
    """The table of `a + carry > b`, for the pins a, b and the carry."""
    mask, pins = 2**width - 1, 2 * width + 1 if has_carry else 2 * width
    table = 0
    for entry in range(2**pins):
        a, b, carry = entry & mask, entry >> width & mask, entry >> 2 * width
        if a + carry > b:
            table |= 1 << entry
    return table


def _greater(design: Design, a: list[int], b: list[int]) -> int:
    """The first LUT compares three bits, and each later one two."""
    result = design.table(a[:3] + b[:3], _exceeds(len(a[:3]), False), levels=0)
    for place in range(3, len(a), 2):
        part = a[place : place + 2]
        result = design.table([*part, *b[place : place + 2], result], _exceeds(len(part), True), levels=0)
    return result


def _tournament(design: Design, counts: list[list[int]]) -> list[int]:
    """The lower class wins a tie. Each round adds a bit to the winner's number."""
    players: list[tuple[list[int], list[int]]] = [(count, []) for count in counts]
    while len(players) > 1:
        winners = []
        for (low, low_number), (high, high_number) in zip(players[::2], players[1::2], strict=False):
            upset = _greater(design, high, low)
            pairs = list(zip(low + low_number, high + high_number, strict=True))
            if len(players) == 2:  # After the final, no one needs the winner's count.
                pairs = pairs[len(low) :]
            chosen = [design.table([*pair, upset], _CHOOSE) for pair in pairs]
            split = len(chosen) - len(low_number)
            winners.append((chosen[:split], [*chosen[split:], upset]))
        players = winners + [(count, [*number, FALSE]) for count, number in players[2 * len(winners) :]]
    return players[0][1]


def add_head(design: Design, outputs: list[list[int]], nets: Sequence[int], cutoff: int) -> Head:
    """`outputs` are each class's literals, and `nets` has the net of each node."""

    @functools.cache
    def vote(literal: int) -> int:
        return design.table([nets[literal >> 1]], NOT, levels=0, merges=True) if literal & 1 else nets[literal >> 1]

    first_net, width = design.nets, len(outputs[0]).bit_length()
    counts = [count_votes(design, list(map(vote, literals))) for literals in outputs]
    counts = [count + [FALSE] * (width - len(count)) for count in counts]
    prediction = _tournament(design, counts) if len(counts) > 1 else [design.at_least(counts[0], cutoff + 1)]
    return Head(first_net, counts, prediction)


def head_luts(outputs: list[list[int]], cutoff: int) -> int:
    """The LUTs of `add_head`."""
    nodes = 1 + max(map(max, outputs)) // 2
    design = Design(nodes)
    add_head(design, outputs, [FALSE, *range(2, 1 + nodes)], cutoff)
    luts = steps = 0
    for cell in design.cells:
        if isinstance(cell, Adder):
            luts += sum(net > TRUE for net in cell.b) if cell.width > 2 else cell.width
        elif len(outputs) == 1 and len(cell.inputs) == 2:
            steps += 1  # Of the comparison with the cutoff. Five fill a LUT.
        elif not cell.merges:
            luts += cell.width
    return luts + -(-steps // 5)
