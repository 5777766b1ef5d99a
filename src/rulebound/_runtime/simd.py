"""Explicit vectors for Numba kernels, where LLVM cannot find them in plain loops.

A vector is 64 bytes of one dtype: a cache line, and one AVX-512 register. LLVM splits it on narrower CPUs. Vectors
take `+ - * /` (floats), `& | ^ ~` (integers and masks), and `> >= == !=`, which give masks. A *row* is a vector's place
in a contiguous array: row `i` starts at byte `64 i`. Nothing here checks bounds, unless Numba's checking is on.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

BYTES = 64
_INDEX = ir.IntType(32)


class Vector(types.Type):
    """Numba's type for `count` lanes of `dtype`."""

    def __init__(self, dtype: Any, count: int | None = None) -> None:
        self.dtype = dtype
        self.count = count or 8 * BYTES // dtype.bitwidth
        super().__init__(f"Vector({dtype} x {self.count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.count))


def aligned(count: int, dtype: Any) -> np.ndarray:
    """An uninitialised array of `count` elements whose rows lie on cache lines. Called from Python."""
    size = count * np.dtype(dtype).itemsize
    memory = np.empty(size + BYTES, np.uint8)
    return memory[-memory.ctypes.data % BYTES :][:size].view(dtype)


def _primitive(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a kernel function of `emit(context, builder, signature, *values)`; `result` maps types to its type."""

    def register(emit: Callable[..., Any]) -> Any:
        def function(*arguments: Any) -> Any:
            raise TypeError(f"simd.{emit.__name__} works only inside a kernel")

        @type_callable(function)
        def typer(context: Any) -> Any:
            return result

        @lower_builtin(function, types.VarArg(types.Any))
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(context, builder, signature, *values)
            return context.get_dummy_value() if value is None else value

        function.__doc__ = emit.__doc__
        return function

    return register


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, count: int) -> Any:
    """A pointer to `count` elements of a contiguous array, from element `offset` on."""
    parts = context.make_array(array_type)(context, builder, array)
    if config.BOUNDSCHECK:
        for index in (offset, builder.add(offset, offset.type(count - 1))):
            cgutils.do_boundscheck(context, builder, index, parts.nitems)
    vector = context.get_value_type(Vector(array_type.dtype, count))
    return builder.bitcast(builder.gep(parts.data, [offset]), vector.as_pointer())


def _place(context: Any, builder: Any, signature: Any, array: Any, index: Any, in_rows: bool) -> Any:
    array_type, count = signature.args[0], Vector(signature.args[0].dtype).count
    offset = context.cast(builder, index, signature.args[1], types.intp)
    offset = builder.mul(offset, offset.type(count)) if in_rows else offset
    return _pointer(context, builder, array_type, array, offset, count)


def _shuffle(builder: Any, first: Any, second: Any, order: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, len(order)), list(order)))


def _interleave(builder: Any, first: Any, second: Any) -> list[Any]:
    """`first[0], second[0], first[1], ...`, as two vectors."""
    count = first.type.count
    order = [lane + side for lane in range(count) for side in (0, count)]
    return [_shuffle(builder, first, second, order[:count]), _shuffle(builder, first, second, order[count:])]


def _call(builder: Any, name: str, *values: Any) -> Any:
    kind = values[0].type
    suffix = f"v{kind.count}{'f32' if isinstance(kind.element, ir.FloatType) else 'f64'}"
    function = ir.FunctionType(kind, [kind] * len(values))
    return builder.call(cgutils.get_or_insert_function(builder.module, function, f"llvm.{name}.{suffix}"), values)


@_primitive(lambda array: types.intp)
def lanes(context: Any, builder: Any, signature: Any, array: Any) -> Any:
    """How many of the array's elements make a vector; a constant."""
    return context.get_constant(types.intp, Vector(signature.args[0].dtype).count)


@_primitive(lambda address, count, like: types.Array(like.dtype, 1, "C"))
def array_at(context: Any, builder: Any, signature: Any, address: Any, count: Any, like: Any) -> Any:
    """The `count` elements at an integer address, as an array of the dtype of `like`."""
    array = context.make_array(signature.return_type)(context, builder)
    size = count.type(signature.return_type.dtype.bitwidth // 8)
    data = builder.inttoptr(address, array.data.type)
    context.populate_array(array, data=data, shape=[count], strides=[size], itemsize=size, meminfo=None)
    return array._getvalue()


@_primitive(lambda array, row: Vector(array.dtype))
def load(context: Any, builder: Any, signature: Any, array: Any, row: Any) -> Any:
    """The vector in a row."""
    return builder.load(_place(context, builder, signature, array, row, True), align=1)


@_primitive(lambda array, row, vector: types.none)
def store(context: Any, builder: Any, signature: Any, array: Any, row: Any, vector: Any) -> None:
    """Write a vector to a row."""
    builder.store(vector, _place(context, builder, signature, array, row, True), align=1)


@_primitive(lambda array, index: Vector(array.dtype))
def load_at(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> Any:
    """The vector that starts at any element."""
    return builder.load(_place(context, builder, signature, array, index, False), align=1)


@_primitive(lambda array, index, vector: types.none)
def store_at(context: Any, builder: Any, signature: Any, array: Any, index: Any, vector: Any) -> None:
    """Write a vector from any element on."""
    builder.store(vector, _place(context, builder, signature, array, index, False), align=1)


@_primitive(lambda array, index: types.none)
def prefetch(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> None:
    """Ask for an element to be brought to the second-level cache. The index may be out of bounds."""
    data = context.make_array(signature.args[0])(context, builder, array).data
    pointer = builder.bitcast(builder.gep(data, [index]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INDEX, _INDEX, _INDEX])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, _INDEX(0), _INDEX(2), _INDEX(1)])


@_primitive(lambda array, index: types.none)
def touch(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> None:
    """Read an element and discard it. Unlike a prefetch, this is never dropped."""
    pointer = _pointer(context, builder, signature.args[0], array, index, 1)
    builder.load_atomic(builder.bitcast(pointer, cgutils.voidptr_t), "monotonic", 1)


@_primitive(lambda like, value: Vector(like.dtype))
def splat(context: Any, builder: Any, signature: Any, like: Any, value: Any) -> Any:
    """A number in every lane, in the dtype of `like`, an array or a vector."""
    vector = signature.return_type
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, signature.args[1], vector.dtype), _INDEX(0))
    return _shuffle(builder, first, empty, [0] * vector.count)


@_primitive(lambda mask, yes, no: yes)
def where(context: Any, builder: Any, signature: Any, mask: Any, yes: Any, no: Any) -> Any:
    """`yes` in the lanes of `mask`, and `no` in the others."""
    return builder.select(mask, yes, no)


@_primitive(lambda mask: types.uint64)
def to_bits(context: Any, builder: Any, signature: Any, mask: Any) -> Any:
    """A mask as an integer: lane `i` is bit `i`."""
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), ir.IntType(64))


@_primitive(lambda like, bits: Vector(types.boolean, Vector(like.dtype).count))
def from_bits(context: Any, builder: Any, signature: Any, like: Any, bits: Any) -> Any:
    """The mask, for vectors of the dtype of `like`, whose lane `i` is bit `i`."""
    mask = context.get_value_type(signature.return_type)
    return builder.bitcast(builder.trunc(bits, ir.IntType(mask.count)), mask)


@_primitive(lambda vector: vector.dtype)
def total(context: Any, builder: Any, signature: Any, vector: Any) -> Any:
    """The sum of a float vector's lanes."""
    return builder.extract_element(_fold_to(builder, vector, 1), _INDEX(0))


def _fold_to(builder: Any, sums: Any, lanes: int) -> Any:
    while (count := sums.type.count) > lanes:
        halves = range(count // 2), range(count // 2, count)
        sums = builder.fadd(*(_shuffle(builder, sums, sums, half) for half in halves))
    return sums


@_primitive(lambda array, index, a, b, c, d: types.none)
def add_sums(context: Any, builder: Any, signature: Any, array: Any, index: Any, *vectors: Any) -> None:
    """Add the sums of four float vectors to `array[index : index + 4]`, in a third of the steps of four reductions."""

    def fold(first: Any, second: Any) -> Any:
        return builder.fadd(*_interleave(builder, first, second))

    sums = _fold_to(builder, fold(fold(vectors[0], vectors[2]), fold(vectors[1], vectors[3])), 4)
    pointer = _pointer(context, builder, signature.args[0], array, index, 4)
    builder.store(builder.fadd(builder.load(pointer, align=1), sums), pointer, align=1)


@_primitive(lambda source, start, stride, target, target_start, target_stride: types.none)
def transpose(context: Any, builder: Any, signature: Any, *values: Any) -> None:
    """Transpose the square block of vectors at elements `start + i·stride` of one array into another."""
    count = Vector(signature.args[0].dtype).count

    def place(side: int, line: int) -> Any:
        array, start, stride = values[side : side + 3]
        offset = builder.add(start, builder.mul(stride, stride.type(line)))
        return _pointer(context, builder, signature.args[side], array, offset, count)

    lines = [builder.load(place(0, line), align=1) for line in range(count)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(lines[: count // 2], lines[count // 2 :], strict=True)
        lines = [half for pair in pairs for half in _interleave(builder, *pair)]
    for line, vector in enumerate(lines):
        builder.store(vector, place(3, line), align=1)


@_primitive(lambda vector: vector)
def exp(context: Any, builder: Any, signature: Any, x: Any) -> Any:
    """`exp(x)` for `x <= 0`. In float32 it is right to rounding down to 1e-37, and zero below."""
    if signature.return_type.dtype == types.float64:
        return _call(builder, "exp", x)

    def constant(value: float, kind: Any = x.type) -> Any:
        return ir.Constant(kind, [value] * kind.count)

    # exp(x) = 2^k exp(r) with |r| <= ln(2) / 2. The first part of ln(2) has few bits, so that k times it is exact.
    rest, k = x, _call(builder, "rint", builder.fmul(x, constant(1 / math.log(2))))
    for part in (355 / 512, math.log(2) - 355 / 512):
        rest = _call(builder, "fmuladd", k, constant(-part), rest)
    series = constant(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = _call(builder, "fmuladd", series, rest, constant(1 / math.factorial(power)))
    integers = ir.VectorType(_INDEX, x.type.count)
    exponent = builder.bitcast(builder.fadd(k, constant(2.0**23 + 127)), integers)
    scale = builder.bitcast(builder.shl(exponent, constant(23, integers)), x.type)
    return builder.select(builder.fcmp_ordered("<", x, constant(-86.0)), constant(0.0), builder.fmul(series, scale))


def _operator(function: Any, emit: Callable[[Any, Any, Any, Any], Any], gives_mask: bool = False) -> None:
    @type_callable(function)
    def typer(context: Any) -> Any:
        def result(left: Any, right: Any) -> Any:
            if isinstance(left, Vector) and left == right:
                return Vector(types.boolean, left.count) if gives_mask else left
            return None

        return result

    @lower_builtin(function, Vector, Vector)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, signature.args[0].dtype, *values)


def _arithmetic(name: str, instruction: str) -> None:
    flags = {"flags": ["contract"]} if instruction.startswith("f") else {}  # Allows fused multiply-adds, nothing more.
    for function in (getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")):
        _operator(function, lambda builder, dtype, a, b: getattr(builder, instruction)(a, b, **flags))


def _comparison(function: Any, symbol: str) -> None:
    def emit(builder: Any, dtype: Any, a: Any, b: Any) -> Any:
        if isinstance(dtype, types.Float):
            return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, a, b)
        return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(symbol, a, b)

    _operator(function, emit, gives_mask=True)


for _name, _instruction in (
    {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"} | {"and": "and_", "or": "or_", "xor": "xor"}
).items():
    _arithmetic(_name, _instruction)
for _function, _symbol in {operator.gt: ">", operator.ge: ">=", operator.eq: "==", operator.ne: "!="}.items():
    _comparison(_function, _symbol)


@type_callable(operator.invert)
def _type_invert(context: Any) -> Any:
    return lambda vector: vector if isinstance(vector, Vector) else None


@lower_builtin(operator.invert, Vector)
def _lower_invert(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.not_(values[0])
