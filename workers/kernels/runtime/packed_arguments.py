"""Intrinsics that store a `NamedTuple` of arrays and scalars as a struct inside one int64 array.

A kernel that takes the packed array avoids Numba's cost of unboxing and reference counting each
array on every call.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from shardivf_workers.kernels.runtime.jit import get_numba_type
from shardivf_workers.kernels.runtime.llvm_ir import I64, emit_element_pointer, intrinsic


class PackingIntrinsics(NamedTuple):
    """The intrinsics for one `NamedTuple` class.

    `get_word_count()` returns the required length of the int64 array `packed`,
    `pack(packed, value)` writes a tuple to it, and `unpack(packed)` returns that tuple.
    """

    get_word_count: Callable[..., Any]
    pack: Callable[..., Any]
    unpack: Callable[..., Any]


def _emit_borrowed_value(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    """Return a copy of `value` in which no array holds a reference to its memory."""
    if isinstance(value_type, types.BaseTuple):
        fields = cgutils.unpack_tuple(builder, value)
        borrowed_fields = [
            _emit_borrowed_value(context, builder, field_type, field)
            for field_type, field in zip(value_type, fields, strict=True)
        ]
        return context.make_tuple(builder, value_type, borrowed_fields)
    if isinstance(value_type, types.Array):
        array = context.make_array(value_type)(context, builder, value)
        array.meminfo = array.meminfo.type(None)
        array.parent = array.parent.type(None)
        return array._getvalue()
    return value


def create_packing_intrinsics(tuple_class: type) -> PackingIntrinsics:
    """Return the intrinsics that pack and unpack instances of `tuple_class`.

    The packed array contains raw addresses, so its owner must keep the original tuple alive.
    """
    tuple_type = get_numba_type(tuple_class)

    def compute_word_count(context: Any) -> Any:
        size_bytes = context.get_abi_sizeof(context.get_value_type(tuple_type))
        return I64((size_bytes + 7) // 8)

    def emit_struct_pointer(context: Any, builder: Any, packed_type: Any, packed: Any) -> Any:
        struct_type = context.get_value_type(tuple_type)
        word_count = compute_word_count(context)
        return emit_element_pointer(
            context, builder, packed_type, packed, I64(0), struct_type, word_count
        )

    @intrinsic
    def get_word_count(_: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return compute_word_count(context)

        return types.int64(), codegen

    @intrinsic
    def pack(_: Any, packed: Any, value: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
            borrowed_value = _emit_borrowed_value(context, builder, tuple_type, args[1])
            builder.store(borrowed_value, emit_struct_pointer(context, builder, packed, args[0]))

        return types.void(packed, tuple_type), codegen

    @intrinsic
    def unpack(_: Any, packed: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.load(emit_struct_pointer(context, builder, packed, args[0]))

        return tuple_type(packed), codegen

    return PackingIntrinsics(get_word_count, pack, unpack)
