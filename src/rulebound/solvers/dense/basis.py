"""An orthonormal basis of the active rows, in which each vector carries its coordinates in those rows.

Line `j` is `[q | t]`, with `q = Σ t[l] · normal[l]`. One product with the lines thus gives both a projection and the
multipliers' rates, with no triangular solve, and one Householder reflection takes a row out.
"""

import math
from dataclasses import dataclass

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import step
from rulebound.solvers.dense.rows import LANES, padded


@dataclass
class Basis:
    """`head` and `stride` count vectors: those of a `q`, and those of a line."""

    head: int
    stride: int
    rank: int
    lines: np.ndarray
    work: np.ndarray  # A line: the part of an entering normal that the basis leaves over, and minus its rates.
    spare: np.ndarray  # Another.
    shares: np.ndarray


def new_basis(size: int, rank: int) -> Basis:
    head = -(-size // LANES)
    stride = head + rank // LANES + 1
    line = stride * LANES
    return Basis(
        head=head,
        stride=stride,
        rank=0,
        lines=padded((rank + 1) * line),
        work=padded(line),
        spare=padded(line),
        shares=padded(rank + LANES),
    )


@step(forceinline=True)
def used(basis: Basis) -> int:
    """How many of a line's vectors are in use, with room for one more row."""
    return basis.head + (basis.rank >> 3) + 1


@step(forceinline=True)
def inner(left: np.ndarray, first: int, right: np.ndarray, count: int) -> float:
    """The product of `count` vectors of `left`, from `first` on, with those of `right`."""
    total = simd.splat(left, 0.0)
    for k in range(count):
        total += simd.load(left, first + k) * simd.load(right, k)
    return simd.total(total)


@step(forceinline=True)
def add_multiple(target: np.ndarray, at: int, factor: float, source: np.ndarray, first: int, count: int) -> None:
    for k in range(count):
        term = simd.splat(target, factor) * simd.load(source, first + k)
        simd.store(target, at + k, simd.load(target, at + k) + term)


@step(forceinline=True)
def _subtract_four(basis: Basis, j: int, target: np.ndarray, count: int) -> None:
    lines, shares, stride, at = basis.lines, basis.shares, basis.stride, j * basis.stride
    a, b = simd.splat(lines, shares[j]), simd.splat(lines, shares[j + 1])
    c, d = simd.splat(lines, shares[j + 2]), simd.splat(lines, shares[j + 3])
    for k in range(count):
        value = simd.load(target, k) - a * simd.load(lines, at + k) - b * simd.load(lines, at + stride + k)
        value = value - c * simd.load(lines, at + 2 * stride + k) - d * simd.load(lines, at + 3 * stride + k)
        simd.store(target, k, value)


@step
def take_out(basis: Basis, source: np.ndarray, first: int, width: int, target: np.ndarray, count: int) -> None:
    """`target[:count] -= Σ (line[first : first + width] · source) · line[:count]`, counting in vectors."""
    lines, stride, whole = basis.lines, basis.stride, basis.rank & ~3
    for j in range(0, whole, 4):
        a = b = c = d = simd.splat(lines, 0.0)
        at = j * stride + first
        for k in range(width):
            part = simd.load(source, k)
            a += part * simd.load(lines, at + k)
            b += part * simd.load(lines, at + stride + k)
            c += part * simd.load(lines, at + 2 * stride + k)
            d += part * simd.load(lines, at + 3 * stride + k)
        for k in range(4):
            basis.shares[j + k] = 0.0
        simd.add_sums(basis.shares, j, a, b, c, d)
        _subtract_four(basis, j, target, count)
    for j in range(whole, basis.rank):
        add_multiple(target, 0, -inner(lines, j * stride + first, source, width), lines, j * stride, count)


@step(forceinline=True)
def split(basis: Basis, normal: np.ndarray) -> None:
    """Set `work` for an entering normal, by one pass of Gram-Schmidt."""
    zero = simd.splat(normal, 0.0)
    for k in range(used(basis)):
        simd.store(basis.work, k, simd.load(normal, k) if k < basis.head else zero)
    take_out(basis, normal, 0, basis.head, basis.work, used(basis))


@step(forceinline=True)
def append(basis: Basis, length: float) -> None:
    """Add the normal of `work`, whose left-over part has that squared length."""
    factor, zero, count = 1 / math.sqrt(length), simd.splat(basis.work, 0.0), used(basis)
    for k in range(basis.stride):
        value = simd.splat(zero, factor) * simd.load(basis.work, k) if k < count else zero
        simd.store(basis.lines, basis.rank * basis.stride + k, value)
    basis.lines[(basis.rank * basis.stride + basis.head) * LANES + basis.rank] = factor
    basis.rank += 1


@step
def remove(basis: Basis, position: int, normal: np.ndarray) -> None:
    """Drop one active row, whose place the last takes, and bring `work` up to date for the entering `normal`."""
    lines, shares, stride, count, last = basis.lines, basis.shares, basis.stride, used(basis), basis.rank - 1
    leaving, moving, squares = basis.head * LANES + position, basis.head * LANES + last, 0.0
    for j in range(basis.rank):
        shares[j] = lines[j * stride * LANES + leaving]
        squares += shares[j] * shares[j]
    norm = math.copysign(math.sqrt(squares), shares[last])
    shares[last] += norm
    for k in range(count):
        simd.store(basis.spare, k, simd.splat(lines, 0.0))
    for j in range(0, basis.rank & ~3, 4):
        _subtract_four(basis, j, basis.spare, count)
    for j in range(basis.rank & ~3, basis.rank):
        add_multiple(basis.spare, 0, -shares[j], lines, j * stride, count)
    factor = 1 / (norm * shares[last])
    for j in range(basis.rank):  # After this reflection only the last line holds any of the leaving row.
        add_multiple(lines, j * stride, factor * shares[j], basis.spare, 0, count)
    add_multiple(basis.work, 0, inner(lines, last * stride, normal, basis.head), lines, last * stride, count)
    for j in range(last):
        lines[j * stride * LANES + leaving] = lines[j * stride * LANES + moving]
        lines[j * stride * LANES + moving] = 0.0
    basis.work[leaving] = basis.work[moving]
    basis.work[moving] = 0.0
    basis.rank = last
