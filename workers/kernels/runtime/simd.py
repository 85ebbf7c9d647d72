"""Intrinsics on vectors of 16 int32 or float32 lanes, callable from kernels.

An `index` is a flat index into a C-contiguous array. A `mask` is an integer with one bit per lane.
Inside each intrinsic, the parameters are Numba types and `args` holds the matching LLVM values.
"""

import operator
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from shardivf_workers.kernels.runtime.llvm_ir import (
    F32,
    FLOAT_LANES,
    I1,
    I8,
    I16,
    I32,
    I64,
    INT_LANES,
    LANES,
    VectorType,
    emit_broadcast,
    emit_call,
    emit_element_pointer,
    emit_prefetch,
    emit_shuffle,
    get_target_features,
    intrinsic,
)

# The annotation of a SIMD vector in a kernel.
Lanes = Any

_INT_VECTOR = INT_LANES.llvm_type
_FLOAT_VECTOR = FLOAT_LANES.llvm_type
_PERMUTATION_TABLE_NAME = "shardivf.compress_permutations"


def _register_float_operator(operation: Any, instruction: str) -> None:
    """Define `operation` for a float vector and either a float vector or a scalar."""

    def infer_result_type(left: Any, right: Any) -> Any:
        is_valid_operand = right == FLOAT_LANES or isinstance(right, types.Number)
        return FLOAT_LANES if left == FLOAT_LANES and is_valid_operand else None

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = args
        right_type = signature.args[1]
        if right_type != FLOAT_LANES:
            right = emit_broadcast(builder, context.cast(builder, right, right_type, types.float32))
        # Reassociation is disabled, because `round_to_int` depends on the order of additions.
        return getattr(builder, instruction)(left, right, flags=("contract",))

    type_callable(operation)(lambda _: infer_result_type)
    for operand_type in (type(FLOAT_LANES), types.Number):
        lower_builtin(operation, type(FLOAT_LANES), operand_type)(codegen)


_register_float_operator(operator.add, "fadd")
_register_float_operator(operator.sub, "fsub")
_register_float_operator(operator.mul, "fmul")


@intrinsic
def broadcast(_: Any, value: Any) -> Any:
    """Return a float32 or int32 vector with `value` in every lane."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_broadcast(builder, args[0])

    if isinstance(value, types.Float):
        return FLOAT_LANES(types.float32), codegen
    return INT_LANES(types.int32), codegen


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Return the 16 elements of `array` from `index` on, which need not be aligned."""
    lanes_type = FLOAT_LANES if array.dtype == types.float32 else INT_LANES

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = emit_element_pointer(
            context, builder, array, args[0], args[1], lanes_type.llvm_type, I64(LANES)
        )
        return builder.load(source, align=1)

    return lanes_type(array, types.intp), codegen


@intrinsic
def store(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Store the bits of `lanes` in the 16 elements of `array` from `index` on."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target = emit_element_pointer(
            context, builder, array, args[0], args[1], lanes.llvm_type, I64(LANES)
        )
        builder.store(args[2], target, align=1)

    return types.void(array, types.intp, lanes), codegen


@intrinsic
def store_low_bytes(_: Any, words: Any, index: Any, lanes: Any) -> Any:
    """Store the low byte of each lane in the four 32-bit elements of `words` from `index` on."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        low_bytes = builder.trunc(args[2], VectorType(I8, LANES))
        target = emit_element_pointer(
            context, builder, words, args[0], args[1], low_bytes.type, I64(4)
        )
        builder.store(low_bytes, target, align=1)

    return types.void(words, types.intp, INT_LANES), codegen


def _get_permutation_table(builder: Any) -> Any:
    """Return a global with 8 bytes for each 8-bit mask: the indices of its set bits, then zeros."""
    if table := builder.module.globals.get(_PERMUTATION_TABLE_NAME):
        return table
    permutations = b"".join(
        bytes(bit for bit in range(8) if mask >> bit & 1).ljust(8, b"\0") for mask in range(256)
    )
    table_bytes = cgutils.make_bytearray(permutations)
    return cgutils.global_constant(builder, _PERMUTATION_TABLE_NAME, table_bytes)


def _emit_compress_store_avx512(builder: Any, target: Any, values: Any, mask: Any) -> None:
    instruction = "llvm.x86.avx512.mask.compress.v16i32"
    lane_mask = builder.bitcast(mask, VectorType(I1, LANES))
    compressed = emit_call(builder, instruction, _INT_VECTOR, values, _INT_VECTOR(None), lane_mask)
    builder.store(compressed, builder.bitcast(target, _INT_VECTOR.as_pointer()), align=1)


def _emit_compress_store_avx2(builder: Any, target: Any, values: Any, mask: Any) -> None:
    table = builder.bitcast(_get_permutation_table(builder), VectorType(I8, 8).as_pointer())
    half_type = VectorType(I32, 8)
    for first_lane in (0, 8):
        half_mask = builder.zext(builder.trunc(builder.lshr(mask, I16(first_lane)), I8), I64)
        table_entry = builder.load(builder.gep(table, [half_mask]), align=1)
        permutation = builder.zext(table_entry, half_type)
        half = emit_shuffle(builder, values, range(first_lane, first_lane + 8))
        compressed = emit_call(builder, "llvm.x86.avx2.permd", half_type, half, permutation)
        builder.store(compressed, builder.bitcast(target, half_type.as_pointer()), align=1)
        target = builder.gep(target, [builder.ctpop(half_mask)])


def _emit_compress_store_generic(builder: Any, target: Any, values: Any, mask: Any) -> None:
    mask_variable = cgutils.alloca_once_value(builder, mask)
    with cgutils.for_range(builder, builder.zext(builder.ctpop(mask), I64)) as loop:
        remaining = builder.load(mask_variable)
        value = builder.extract_element(values, builder.cttz(remaining, cgutils.true_bit))
        builder.store(value, builder.gep(target, [loop.index]))
        builder.store(builder.and_(remaining, builder.sub(remaining, I16(1))), mask_variable)


@intrinsic
def compress_store(_: Any, array: Any, index: Any, lanes: Any, mask: Any) -> Any:
    """Store the lanes that `mask` selects contiguously from `index` on.

    All 16 elements from `index` on may be overwritten.
    """

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target = emit_element_pointer(context, builder, array, args[0], args[1], I32, I64(LANES))
        values = builder.bitcast(args[2], _INT_VECTOR)
        mask_bits = builder.trunc(args[3], I16)
        features = get_target_features(context)
        if "avx512f" in features:
            _emit_compress_store_avx512(builder, target, values, mask_bits)
        elif "avx2" in features:
            _emit_compress_store_avx2(builder, target, values, mask_bits)
        else:
            _emit_compress_store_generic(builder, target, values, mask_bits)

    return types.void(array, types.intp, lanes, types.int64), codegen


@intrinsic
def gather(_: Any, array: Any, indices: Any) -> Any:
    """Return the float32 elements of `array` at 16 `indices`. A negative index reads element 0."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        clamped = emit_call(builder, "llvm.smax.v16i32", _INT_VECTOR, args[1], _INT_VECTOR(None))
        values = _FLOAT_VECTOR(None)
        for lane in map(I32, range(LANES)):
            index = builder.zext(builder.extract_element(clamped, lane), I64)
            source = emit_element_pointer(context, builder, array, args[0], index, F32, I64(1))
            values = builder.insert_element(values, builder.load(source), lane)
        return values

    return FLOAT_LANES(array, INT_LANES), codegen


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line of an element. `index` may be outside the array."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, emit_element_pointer(context, builder, array, args[0], args[1], I8))

    return types.void(array, types.intp), codegen


@intrinsic
def bitcast(_: Any, lanes: Any) -> Any:
    """Reinterpret the bits of an int32 vector as float32, or those of a float32 vector as int32."""
    result_type = FLOAT_LANES if lanes == INT_LANES else INT_LANES

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], result_type.llvm_type)

    return result_type(lanes), codegen


@intrinsic
def convert_to_float(_: Any, lanes: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(args[0], _FLOAT_VECTOR)

    return FLOAT_LANES(INT_LANES), codegen


@intrinsic
def round_to_int(_: Any, lanes: Any) -> Any:
    """Return the nearest integer of each lane, whose magnitude must not exceed 2^22."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # On every processor, adding 1.5 * 2^23 leaves the rounded value in the low mantissa bits.
        offset = _FLOAT_VECTOR(1.5 * 2**23)
        sums = builder.fadd(args[0], offset, flags=("contract",))
        return builder.sub(builder.bitcast(sums, _INT_VECTOR), builder.bitcast(offset, _INT_VECTOR))

    return INT_LANES(FLOAT_LANES), codegen


@intrinsic
def add_integers(_: Any, left: Any, right: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.add(*args)

    return INT_LANES(INT_LANES, INT_LANES), codegen


@intrinsic
def count_greater(_: Any, counts: Any, lanes: Any, value: Any) -> Any:
    """Return `counts`, incremented in each lane where `lanes` is greater than `value`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_greater = builder.icmp_signed(">", args[1], emit_broadcast(builder, args[2]))
        return builder.add(args[0], builder.zext(is_greater, _INT_VECTOR))

    return INT_LANES(INT_LANES, INT_LANES, types.int32), codegen


@intrinsic
def compute_absolute(_: Any, lanes: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_call(builder, "llvm.fabs.v16f32", _FLOAT_VECTOR, *args)

    return FLOAT_LANES(FLOAT_LANES), codegen


def _create_selection(comparison: str) -> Callable[..., Any]:
    def select_lanes(_: Any, left: Any, right: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.select(builder.fcmp_ordered(comparison, *args), *args)

        return FLOAT_LANES(FLOAT_LANES, FLOAT_LANES), codegen

    return intrinsic(select_lanes)


# Elementwise on two float vectors. A lane that is NaN in the first is taken from the second.
maximum = _create_selection(">")
minimum = _create_selection("<")


def _create_reduction(operation: str) -> Callable[..., Any]:
    def reduce_lanes(_: Any, lanes: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            name = f"llvm.vector.reduce.{operation}.v16f32"
            operands = [F32(-0.0), *args] if operation == "fadd" else args
            return emit_call(builder, name, F32, *operands, fastmath=("reassoc", "nnan"))

        return types.float32(FLOAT_LANES), codegen

    return intrinsic(reduce_lanes)


# Reductions of a float vector to a scalar. No lane may be NaN.
reduce_add = _create_reduction("fadd")
reduce_max = _create_reduction("fmax")
reduce_min = _create_reduction("fmin")


@intrinsic
def compare_less_equal(_: Any, lanes: Any, limit: Any) -> Any:
    """Return the mask of the lanes that are <= `limit`, which excludes those that are NaN."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_less_equal = builder.fcmp_ordered("<=", args[0], emit_broadcast(builder, args[1]))
        return builder.zext(builder.bitcast(is_less_equal, I16), I64)

    return types.int64(FLOAT_LANES, types.float32), codegen


@intrinsic
def count_set_bits(_: Any, mask: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), codegen


@intrinsic
def count_trailing_zeros(_: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of `mask`, which must not be 0."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), codegen


@intrinsic
def hadamard_transform(_: Any, lanes: Any) -> Any:
    """Return the unnormalized Walsh-Hadamard transform, which multiplies the norm by 4."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = args[0]
        for stride in (1, 2, 4, 8):
            signs = _FLOAT_VECTOR([-1.0 if lane & stride else 1.0 for lane in range(LANES)])
            paired = emit_shuffle(builder, values, (lane ^ stride for lane in range(LANES)))
            values = emit_call(builder, "llvm.fmuladd.v16f32", _FLOAT_VECTOR, values, signs, paired)
        return values

    return FLOAT_LANES(FLOAT_LANES), codegen


def _create_array_view(element_type: Any) -> Callable[..., Any]:
    def view_array(_: Any, address: Any, element_count: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            array = context.make_array(element_type[::1])(context, builder)
            itemsize = I64(element_type.bitwidth // 8)
            data = builder.inttoptr(args[0], context.get_data_type(element_type).as_pointer())
            context.populate_array(
                array,
                data=data,
                shape=[args[1]],
                strides=[itemsize],
                itemsize=itemsize,
                meminfo=None,
            )
            return array._getvalue()

        return element_type[::1](types.int64, types.int64), codegen

    return intrinsic(view_array)


# Each takes (address, element_count) and returns an array over that memory. The address is not
# checked, so it must come from the storage layer.
view_floats = _create_array_view(types.float32)
view_words = _create_array_view(types.uint32)
view_bytes = _create_array_view(types.uint8)
