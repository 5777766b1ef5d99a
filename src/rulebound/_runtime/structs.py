"""Pass a large record to a kernel, and on to its steps, as one pointer.

Numba passes a tuple by value, seven machine words for each array in it, and checks the type of every field on each call
from Python. For a search whose steps take nanoseconds, that costs more than the work.
"""

import enum
import functools
import operator
import struct
import zlib
from dataclasses import is_dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype
from numba.core import cgutils, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    unbox,
)
from numba.np import arrayobj
from numba.np.numpy_support import as_dtype

_WORD = ir.IntType(64)
_SCALARS = {bool: (types.boolean, "?7x"), int: (types.int64, "q"), float: (types.float64, "d")}


class Flag(enum.IntEnum):
    """A field whose value is part of the record's type, so that `if record.flag:` compiles only the branch it takes."""

    OFF = 0
    ON = 1


class Struct:
    """A dataclass or `NamedTuple` of numbers, C-ordered arrays and other such records, laid out in memory.

    Kernels read its fields as usual, and may assign to its numbers, which then keep their values between calls. Its
    arrays are those of `record`, but a negative index does not count from their end.
    """

    def __init__(self, record: Any) -> None:
        self.record = record
        memory = bytearray()
        self._numba_type_ = _lay_out(record, memory)
        self._memory = np.frombuffer(memory, np.int64)
        self.address = self._memory.ctypes.data


class _StructType(types.Type):
    def __init__(self, name: str, fields: dict[str, tuple[Any, int]]) -> None:
        self.fields = fields  # Each with its type, and its position in words.
        super().__init__(f"{name}_{zlib.crc32(repr(fields).encode()):x}")

    def field_type(self, name: str) -> Any:
        return self.fields[name][0] if name in self.fields else None


class _Span(types.Array):
    """An array whose indices are never negative."""

    def __init__(self, dtype: Any, ndim: int, layout: str = "C") -> None:
        super().__init__(dtype, ndim, layout, name=f"span({dtype}, {ndim}d, {layout})")

    def copy(self, dtype: Any = None, ndim: Any = None, layout: Any = None, readonly: Any = None) -> "_Span":
        return _Span(dtype or self.dtype, self.ndim if ndim is None else ndim, layout or self.layout)


def _lay_out(record: Any, memory: bytearray) -> _StructType:
    start, fields = len(memory), {}
    for name, value in (vars(record) if is_dataclass(record) else record._asdict()).items():
        position = (len(memory) - start) // 8
        if isinstance(value, tuple) or is_dataclass(value):
            kind = _lay_out(value, memory)
        elif isinstance(value, np.ndarray):
            assert value.flags.c_contiguous, name
            kind = _Span(from_dtype(value.dtype), value.ndim)
            memory += struct.pack(f"{1 + value.ndim}Q", value.ctypes.data, *value.shape)
        elif isinstance(value, Flag):
            kind = types.literal(bool(value))
        else:
            kind, code = _SCALARS[type(value)]
            memory += struct.pack(code, value)
        fields[name] = kind, position
    return _StructType(type(record).__name__, fields)


register_model(_Span)(models.ArrayModel)


@register_model(_StructType)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _StructType) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@unbox(_StructType)
def _unbox(kind: _StructType, value: Any, api: Any) -> NativeValue:
    address = api.pyapi.object_getattr_string(value, "address")
    pointer = api.builder.bitcast(api.pyapi.long_as_voidptr(address), _WORD.as_pointer())
    api.pyapi.decref(address)
    return NativeValue(pointer)


@infer_getattr
class _Fields(AttributeTemplate):
    key = _StructType

    def generic_resolve(self, kind: _StructType, name: str) -> Any:
        return kind.field_type(name)


def _address(builder: Any, pointer: Any, position: int, of: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [_WORD(position)], inbounds=True), of.as_pointer())


@lower_getattr_generic(_StructType)
def _get(context: Any, builder: Any, kind: _StructType, pointer: Any, name: str) -> Any:
    field, position = kind.fields[name]
    if isinstance(field, _StructType):
        return _address(builder, pointer, position, _WORD)
    if isinstance(field, types.BooleanLiteral):
        return cgutils.true_bit if field.literal_value else cgutils.false_bit
    if not isinstance(field, _Span):
        return context.unpack_value(builder, field, _address(builder, pointer, position, context.get_data_type(field)))

    def constant(offset: int, of: Any) -> Any:  # Knowing that no store changes it, LLVM can keep it out of loops.
        loaded = builder.load(_address(builder, pointer, position + offset, of))
        loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
        return loaded

    model, item = context.data_model_manager[field], context.get_data_type(field.dtype)
    shape = [constant(1 + axis, _WORD) for axis in range(field.ndim)]
    strides = [_WORD(as_dtype(field.dtype).itemsize)]
    for size in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], size))
    members = {
        "nitems": functools.reduce(builder.mul, shape),
        "itemsize": strides[-1],
        "data": constant(0, item.as_pointer()),
        "shape": cgutils.pack_array(builder, shape),
        "strides": cgutils.pack_array(builder, strides),
    }
    array = model.get_value_type()(None)  # Built as a value: a helper of Numba's would take four times the code.
    for member, value in members.items():
        array = model.set(builder, array, value, member)
    return array


@lower_setattr_generic(_StructType)
def _set(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    field, position = signature.args[0].fields[name]
    assert isinstance(field, types.Number | types.Boolean), f"only numbers can be assigned, not {name}"
    value = context.cast(builder, args[1], signature.args[1], field)
    context.pack_value(builder, field, value, _address(builder, args[0], position, context.get_data_type(field)))


def _as_unsigned(lower: Any) -> Any:
    """Numba leaves out its test for a negative index where the index has no sign."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, index, *value = signature.args
        is_tuple = isinstance(index, types.BaseTuple)
        kinds, parts = (list(index), cgutils.unpack_tuple(builder, args[1])) if is_tuple else ([index], [args[1]])
        if not all(isinstance(kind, types.Integer) for kind in kinds):
            return lower(context, builder, signature, args)
        unsigned = types.UniTuple(types.uintp, len(kinds))
        parts = [context.cast(builder, part, kind, types.intp) for part, kind in zip(parts, kinds, strict=True)]
        if array.ndim == len(parts) == 1 and array.layout == "C" and not context.enable_boundscheck:  # Short code.
            data = context.data_model_manager[array].get(builder, args[0], "data")
            place = builder.gep(data, parts, inbounds=True)
            if not value:
                return arrayobj.load_item(context, builder, array, place)
            arrayobj.store_item(context, builder, array, context.cast(builder, args[2], value[0], array.dtype), place)
            return context.get_dummy_value()
        indices = context.make_tuple(builder, unsigned, parts)
        return lower(context, builder, signature.return_type(array, unsigned, *value), [args[0], indices, *args[2:]])

    return generate


for _index in (types.Integer, types.BaseTuple):
    lower_builtin(operator.getitem, _Span, _index)(_as_unsigned(arrayobj.getitem_array_tuple))
    lower_builtin(operator.setitem, _Span, _index, types.Any)(_as_unsigned(arrayobj.setitem_array))


@intrinsic
def fetch_add(typing_context: Any, counter: Any, amount: Any) -> Any:
    """Add `amount` to `counter[0]`, an int64 that threads share, and return its earlier value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, args[1], "monotonic")

    return types.int64(counter, types.int64), generate
