"""Numbers with a lane for each sample, so that one kernel serves eight samples at a time, or one alone.

An array `[count, 8]` holds vectors of eight lanes, and an array `[count]` vectors of one. Beyond what `simd` gives
them, vectors here take `-`, `abs` and `<`, and a plain number on either side of an operator. Masks are kept as bytes.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from rulebound._runtime.jit import step
from rulebound._runtime.simd import BYTES, Vector, _call, _pointer, _primitive, aligned, where

LANES = BYTES // 8


def new_lanes(count: int, width: int) -> np.ndarray:
    numbers = aligned(count * width, np.float64)
    numbers[:] = 0.0
    return numbers if width == 1 else numbers.reshape(count, width)


def _vector(array: Any, dtype: Any = types.float64) -> Vector:
    return Vector(dtype, LANES if array.ndim == 2 else 1)


def _at(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> Any:
    count, offset = _vector(signature.args[0]).count, context.cast(builder, index, signature.args[1], types.intp)
    return _pointer(context, builder, signature.args[0], array, builder.mul(offset, offset.type(count)), count)


def _spread(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    empty, zero = ir.Constant(context.get_value_type(vector), ir.Undefined), ir.IntType(32)(0)
    first = builder.insert_element(empty, context.cast(builder, value, kind, types.float64), zero)
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(zero.type, vector.count), None))


@_primitive(lambda array: types.intp)
def width_of(context: Any, builder: Any, signature: Any, array: Any) -> Any:
    """How many lanes the array has; a constant."""
    return context.get_constant(types.intp, _vector(signature.args[0]).count)


@_primitive(lambda array, index: _vector(array))
def get(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> Any:
    return builder.load(_at(context, builder, signature, array, index), align=8)


@_primitive(lambda array, index, vector: types.none)
def put(context: Any, builder: Any, signature: Any, array: Any, index: Any, vector: Any) -> None:
    builder.store(vector, _at(context, builder, signature, array, index), align=8)


@_primitive(lambda array, index, lane: types.float64)
def get_lane(context: Any, builder: Any, signature: Any, array: Any, index: Any, lane: Any) -> Any:
    first = builder.bitcast(_at(context, builder, signature, array, index), ir.DoubleType().as_pointer())
    return builder.load(builder.gep(first, [lane]))


@_primitive(lambda array, index, lane, value: types.none)
def put_lane(context: Any, builder: Any, signature: Any, array: Any, index: Any, lane: Any, value: Any) -> None:
    first = builder.bitcast(_at(context, builder, signature, array, index), ir.DoubleType().as_pointer())
    builder.store(value, builder.gep(first, [lane]))


@_primitive(lambda array, value: _vector(array))
def number(context: Any, builder: Any, signature: Any, array: Any, value: Any) -> Any:
    """`value` in each of the array's lanes."""
    return _spread(context, builder, value, signature.args[1], signature.return_type)


@_primitive(lambda array, bits: _vector(array, types.boolean))
def mask_of(context: Any, builder: Any, signature: Any, array: Any, bits: Any) -> Any:
    """The mask whose lane `i` is bit `i`."""
    mask = context.get_value_type(signature.return_type)
    return builder.bitcast(builder.trunc(bits, ir.IntType(mask.count)), mask)


@_primitive(lambda mask: types.int64)
def bits_of(context: Any, builder: Any, signature: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), ir.IntType(64))


@_primitive(lambda vector: vector)
def root(context: Any, builder: Any, signature: Any, vector: Any) -> Any:
    return _call(builder, "sqrt", vector)


def _define(function: Any, emit: Any, *, gives_mask: bool = False, is_new: bool = False) -> None:
    """`is_new` is for an operator that `simd` lacks even between two vectors."""

    @type_callable(function)
    def typer(context: Any) -> Any:
        def result(left: Any, right: Any) -> Any:
            vector, other = (left, right) if isinstance(left, Vector) else (right, left)
            if isinstance(vector, Vector) and (isinstance(other, types.Number) or (is_new and other == vector)):
                return Vector(types.boolean, vector.count) if gives_mask else vector
            return None

        return result

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = next(kind for kind in signature.args if isinstance(kind, Vector))
        pairs = zip(values, signature.args, strict=True)
        return emit(
            builder, *(v if kind == vector else _spread(context, builder, v, kind, vector) for v, kind in pairs)
        )

    lower_builtin(function, Vector, types.Number)(lower)
    lower_builtin(function, types.Number, Vector)(lower)
    if is_new:
        lower_builtin(function, Vector, Vector)(lower)


for _name, _code in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(
        getattr(operator, _name), lambda builder, a, b, code=_code: getattr(builder, code)(a, b, flags=["contract"])
    )
for _name, _code in {"gt": ">", "lt": "<"}.items():
    _define(
        getattr(operator, _name),
        lambda builder, a, b, code=_code: builder.fcmp_ordered(code, a, b),
        gives_mask=True,
        is_new=_name == "lt",
    )


def _type_as_itself(context: Any) -> Any:
    return lambda vector: vector if isinstance(vector, Vector) else None


type_callable(operator.neg)(_type_as_itself)
type_callable(abs)(_type_as_itself)
lower_builtin(operator.neg, Vector)(lambda context, builder, signature, values: builder.fneg(values[0]))
lower_builtin(abs, Vector)(lambda context, builder, signature, values: _call(builder, "fabs", values[0]))


@step(forceinline=True)
def larger(left: Any, right: Any) -> Any:
    """A NaN on the right is passed over, here and in `smaller`."""
    return where(right > left, right, left)


@step(forceinline=True)
def smaller(left: Any, right: Any) -> Any:
    return where(right < left, right, left)


@step(forceinline=True)
def add_to(array: np.ndarray, index: int, vector: Any) -> None:
    put(array, index, get(array, index) + vector)


@step(forceinline=True)
def put_where(array: np.ndarray, index: int, mask: Any, vector: Any) -> None:
    put(array, index, where(mask, vector, get(array, index)))
