"""The bit-sliced engine. A slot is one vector, with a bit for each of the 512 samples in a block."""

from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import kernel, step
from rulebound._runtime.team import spread
from rulebound.logic.circuits.bit_tests import BitTests
from rulebound.logic.circuits.netlist import AND, AND_NOT, LUT3, NOR
from rulebound.logic.circuits.schedule import SlotSchedule
from rulebound.logic.kernels.tiles import Matrix, clear_rows, load_tile, store_tile

BLOCK = 8 * simd.BYTES
PLANES = 32  # Rows for the binary digits of a count, and before that for a table's partial results.
_BYTES_AHEAD = 4096  # Of the input, that are already being fetched.
_BYTE = np.zeros(1, np.uint8)  # Stands for its dtype.


class Counter(NamedTuple):
    """Where the counts go, and each thread's int32 memory."""

    schedule: SlotSchedule
    slots: np.ndarray  # [threads, ...]: the schedule's slots, then the planes.
    totals: np.ndarray  # [threads, ...]: for each 16 samples of a block, a row for each class.


class Packer(NamedTuple):
    """Each thread's memory for turning features into bits."""

    comparisons: BitTests
    tile: np.ndarray  # [threads, ...] in the features' dtype: a row for each feature, or two for flags.
    masks: np.ndarray  # [threads, ...] in words with a bit for each lane: for each tile of a block, each input bit.
    invalid: np.ndarray  # One flag.


@step
def _all_valid(comparisons: BitTests, tile: np.ndarray, features: int) -> bool:
    low, high = simd.splat(tile, comparisons.bounds[0]), simd.splat(tile, comparisons.bounds[1])
    valid = low == low
    for feature in range(features):
        value = simd.load(tile, feature)
        valid &= (value == low) | (value == high) if comparisons.binary else (value >= low) & (high >= value)
    return not simd.to_bits(~valid)


@step
def _pack(packer: Packer, thread: int, x: Matrix, start: int, slots: np.ndarray) -> None:
    """Compare the block from `start` on with the thresholds, a tile at a time, and put the bits in their slots."""
    comparisons, tile, masks = packer.comparisons, packer.tile[thread], packer.masks[thread]
    bits, lanes, stop = len(comparisons.features), simd.lanes(tile), min(start + BLOCK, x.samples)
    for first in range(start, stop, lanes):
        load_tile(x, first, tile, 0)
        if comparisons.checked and not _all_valid(comparisons, tile, x.features):
            packer.invalid[0] = True
        words = masks[(first - start) // lanes * bits :]
        for bit in range(bits):
            value = simd.load(tile, comparisons.features[bit])
            words[bit] = simd.to_bits(value > simd.splat(tile, comparisons.thresholds[bit]))
    by_tile = Matrix(np.intp(masks.ctypes.data), simd.lanes(masks), bits, bits, 1)
    load_tile(by_tile, 0, simd.array_at(slots.ctypes.data, (1 + bits) * simd.lanes(masks), masks), 1)
    for index in range(len(comparisons.always)):
        simd.store(slots, 1 + comparisons.always[index], simd.splat(slots, -1))


@step
def _pack_flags(packer: Packer, thread: int, x: Matrix, start: int, slots: np.ndarray) -> None:
    """`_pack` for adjacent bytes that are 0 or 1. Eight samples share a byte first, so an eighth is transposed."""
    features, tile = x.features, packer.tile[thread]
    merged, zero = tile[features * simd.BYTES :], simd.splat(tile, 0)
    seen = zero
    clear_rows(merged, 0, features)
    for sample in range(min(BLOCK, x.samples - start)):
        flags = simd.array_at(x.address + (start + sample) * x.sample_stride, features, tile)
        row, bit = merged[sample // 8 * features :], simd.splat(tile, 1 << sample % 8)
        for block in range(0, features, simd.BYTES):
            first = min(block, features - simd.BYTES)  # The last block overlaps the one before.
            simd.prefetch(flags, first + _BYTES_AHEAD)
            value = simd.load_at(flags, first)
            seen |= value
            simd.store_at(row, first, simd.load_at(row, first) | simd.where(value != zero, bit, zero))
    if packer.comparisons.checked and simd.to_bits(seen > simd.splat(tile, 1)):
        packer.invalid[0] = True
    load_tile(Matrix(np.intp(merged.ctypes.data), simd.BYTES, features, features, 1), 0, tile, 0)
    read = packer.comparisons.features
    inputs = simd.array_at(slots.ctypes.data, (1 + len(read)) * simd.BYTES, tile)
    for index in range(len(read)):
        simd.store(inputs, 1 + index, simd.load(tile, read[index]))


@step
def _look_up(slots: np.ndarray, scratch: np.ndarray, lut: np.ndarray, table: int, inputs: int) -> None:
    """Shannon's expansion. Each four entries are a function of the first two operands, and the others choose one."""
    a, b = simd.load(slots, lut[0]), simd.load(slots, lut[1])
    halves = simd.splat(slots, 0), ~a, a, simd.splat(slots, -1)
    for high in range(4):
        for low in range(4):
            simd.store(scratch, 4 * high + low, halves[low] & ~b | halves[high] & b)
    count, choice = 1 << (inputs - 3), simd.load(slots, lut[2])
    for pair in range(count):
        no, yes = simd.load(scratch, table >> 8 * pair & 15), simd.load(scratch, table >> 8 * pair + 4 & 15)
        simd.store(scratch, 16 + pair, no & ~choice | yes & choice)
    for pin in range(3, inputs):
        count, choice = count // 2, simd.load(slots, lut[pin])
        for pair in range(count):
            no, yes = simd.load(scratch, 16 + 2 * pair), simd.load(scratch, 17 + 2 * pair)
            simd.store(scratch, 16 + pair, no & ~choice | yes & choice)
    simd.store(slots, lut[len(lut) - 1], simd.load(scratch, 16))


@step
def _evaluate(schedule: SlotSchedule, slots: np.ndarray) -> None:
    simd.store(slots, 0, simd.splat(slots, 0))
    start, first_lut, gates, scratch = 0, 0, schedule.gates, slots[schedule.slots * simd.lanes(slots) :]
    for run in range(len(schedule.runs)):
        kind, stop = schedule.runs[run, 0], schedule.runs[run, 1]
        if kind >= LUT3:
            for lut in range(first_lut, stop):
                _look_up(slots, scratch, schedule.luts[lut], np.int64(schedule.tables[lut]), kind - 1)
            first_lut = stop
            continue
        for gate in range(start, stop):  # The compiler makes a loop for each kind.
            a, b = simd.load(slots, gates[gate, 0]), simd.load(slots, gates[gate, 1])
            result = a & b if kind == AND else a & ~b if kind == AND_NOT else ~(a | b) if kind == NOR else a ^ b
            simd.store(slots, gates[gate, 2], result)
        start = stop


@step(forceinline=True)
def _full_adder(a: Any, b: Any, c: Any) -> tuple[Any, Any]:
    """The sum and the carry."""
    return a ^ b ^ c, (a & b) | (c & (a | b))


@step(forceinline=True)
def _output(schedule: SlotSchedule, slots: np.ndarray, group: int, index: int) -> Any:
    return simd.load(slots, schedule.outputs[group, index]) ^ simd.splat(slots, schedule.flips[group, index])


@step(forceinline=True)
def _add_four(schedule: SlotSchedule, slots: np.ndarray, group: int, index: int, ones: Any, twos: Any) -> Any:
    """Add four outputs to the two lowest digits. Return those, and the carry into the third."""
    ones, first = _full_adder(ones, _output(schedule, slots, group, index), _output(schedule, slots, group, index + 1))
    ones, second = _full_adder(
        ones, _output(schedule, slots, group, index + 2), _output(schedule, slots, group, index + 3)
    )
    twos, carry = _full_adder(twos, first, second)
    return ones, twos, carry


@step(forceinline=True)
def _carry_into(slots: np.ndarray, plane: int, stop: int, carry: Any) -> None:
    for row in range(plane, stop):
        digit = simd.load(slots, row)
        simd.store(slots, row, digit ^ carry)
        carry &= digit


@step
def _count(schedule: SlotSchedule, slots: np.ndarray, group: int, digits: int) -> None:
    """Add up a group's outputs into the planes. Carry-save adders take 16 at a time (Harley and Seal's method)."""
    size, planes = schedule.outputs.shape[1], schedule.slots
    clear_rows(slots, planes, digits)
    ones = twos = fours = eights = simd.splat(slots, 0)
    for index in range(0, size - 15, 16):
        ones, twos, first = _add_four(schedule, slots, group, index, ones, twos)
        ones, twos, second = _add_four(schedule, slots, group, index + 4, ones, twos)
        fours, low = _full_adder(fours, first, second)
        ones, twos, first = _add_four(schedule, slots, group, index + 8, ones, twos)
        ones, twos, second = _add_four(schedule, slots, group, index + 12, ones, twos)
        fours, high = _full_adder(fours, first, second)
        eights, carry = _full_adder(eights, low, high)
        _carry_into(slots, planes + 4, planes + digits, carry)
    for digit, value in enumerate((ones, twos, fours, eights)):
        simd.store(slots, planes + digit, value)
    for index in range(size // 16 * 16, size):
        _carry_into(slots, planes, planes + digits, _output(schedule, slots, group, index))


@step
def _finish_block(counter: Counter, thread: int, out: Matrix, start: int) -> None:
    """With the input bits in their slots, write the counts of the block from `start` on."""
    schedule, slots, totals = counter.schedule, counter.slots[thread], counter.totals[thread]
    _evaluate(schedule, slots)
    lanes, zero, digits = simd.lanes(totals), simd.splat(totals, 0), 1
    while schedule.outputs.shape[1] >> digits:
        digits += 1
    tiles = (min(BLOCK, out.samples - start) + lanes - 1) // lanes
    for group in range(out.features):
        _count(schedule, slots, group, digits)
        for tile in range(tiles):
            total = zero
            for digit in range(digits):
                word = np.int64(slots[(schedule.slots + digit) * lanes + tile // 2]) >> (tile % 2 * lanes)
                total |= simd.where(simd.from_bits(totals, word), simd.splat(totals, 1 << digit), zero)
            simd.store(totals, tile * out.features + group, total)
    for tile in range(tiles):
        store_tile(totals, tile * out.features, out, start + tile * lanes)


@step
def _count_features(thread: int, threads: int, job: tuple[Counter, Packer, Matrix, Matrix]) -> None:
    counter, packer, x, out = job
    for start in range(thread * BLOCK, x.samples, threads * BLOCK):
        _pack(packer, thread, x, start, counter.slots[thread])
        _finish_block(counter, thread, out, start)


@step
def _count_flags(thread: int, threads: int, job: tuple[Counter, Packer, Matrix, Matrix]) -> None:
    counter, packer, x, out = job
    for start in range(thread * BLOCK, x.samples, threads * BLOCK):
        _pack_flags(packer, thread, x, start, counter.slots[thread])
        _finish_block(counter, thread, out, start)


@step
def _count_packed(thread: int, threads: int, job: tuple[Counter, np.ndarray, Matrix, Matrix]) -> None:
    """`packed` has a sample for each of the encoder's bits, and a feature for each byte."""
    counter, bits, packed, out = job
    slots = simd.array_at(counter.slots[thread].ctypes.data, (1 + len(bits)) * simd.BYTES, _BYTE)
    for start in range(thread * BLOCK, out.samples, threads * BLOCK):
        count = min(simd.BYTES, packed.features - start // 8)
        for index in range(len(bits)):
            source = simd.array_at(packed.address + bits[index] * packed.sample_stride + start // 8, count, _BYTE)
            if count == simd.BYTES:
                simd.prefetch(source, threads * simd.BYTES)
                simd.store(slots, 1 + index, simd.load(source, 0))
            else:
                for byte in range(count):
                    slots[(1 + index) * simd.BYTES + byte] = source[byte]
        _finish_block(counter, thread, out, start)


_count_features_all, _count_flags_all, _count_packed_all = map(spread, (_count_features, _count_flags, _count_packed))


@kernel
def count_features(team: Any, counter: Counter, packer: Packer, x: Matrix, out: Matrix) -> None:
    _count_features_all(team, (counter, packer, x, out))


@kernel
def count_flags(team: Any, counter: Counter, packer: Packer, x: Matrix, out: Matrix) -> None:
    _count_flags_all(team, (counter, packer, x, out))


@kernel
def count_packed(team: Any, counter: Counter, bits: np.ndarray, packed: Matrix, out: Matrix) -> None:
    _count_packed_all(team, (counter, bits, packed, out))


@kernel
def first_largest(counts: np.ndarray, classes: np.ndarray) -> None:
    """`counts.argmax(1)`, which in NumPy costs half as much as the whole circuit."""
    for sample in range(len(counts)):
        best = 0
        for group in range(counts.shape[1]):
            best = max(best, (np.int64(counts[sample, group]) << 32) + (counts.shape[1] - 1 - group))
        classes[sample] = counts.shape[1] - 1 - (best & 0xFFFFFFFF)
