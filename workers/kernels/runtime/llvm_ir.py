"""LLVM types, processor feature detection, and IR helpers for Numba intrinsics.

Functions named `emit_*` append instructions to an `llvmlite` `builder`. Their operands and results
are LLVM values.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils

# The number of 32-bit values in a SIMD vector, which is also one 64-byte cache line.
LANES = 16

I1 = ir.IntType(1)
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
VectorType = ir.VectorType

# Numba's decorator, with a type annotation. The decorated function takes a typing context and the
# Numba types of the arguments, and returns a signature and a function that generates the code.
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


class LanesType(types.Type):
    """The Numba type of a vector of `LANES` 32-bit values. LLVM splits it to fit the registers."""

    def __init__(self, element_type: Any) -> None:
        self.llvm_type = VectorType(element_type, LANES)
        super().__init__(f"shardivf.lanes<{element_type}>")


@extending.register_model(LanesType)
class _LanesModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, lanes_type: LanesType) -> None:
        super().__init__(manager, lanes_type, lanes_type.llvm_type)


INT_LANES = LanesType(I32)
FLOAT_LANES = LanesType(F32)


def get_target_features(context: Any) -> set[str]:
    """Return the instruction sets of the processor that `context` compiles for."""
    return detect_instruction_sets(*context.codegen().magic_tuple())


@functools.cache
def detect_instruction_sets(triple: str, processor: str, flags: str) -> set[str]:
    """Return the instruction sets of an LLVM target.

    On Arm, `flags` omits the features that the name of `processor` implies. The function therefore
    compiles a dot product and looks for the `sdot` instruction in the assembly.
    """
    features = {flag[1:] for flag in flags.split(",") if flag.startswith("+")}
    if not triple.startswith(("aarch64", "arm64")):
        return features
    function = ir.Function(ir.Module(), ir.FunctionType(I32, [VectorType(I8, LANES)] * 2), "dot")
    builder = ir.IRBuilder(function.append_basic_block())
    operands = [builder.sext(argument, INT_LANES.llvm_type) for argument in function.args]
    builder.ret(emit_call(builder, "llvm.vector.reduce.add.v16i32", I32, builder.mul(*operands)))
    target = binding.Target.from_triple(triple)
    machine = target.create_target_machine(cpu=processor, features=flags)
    assembly = machine.emit_assembly(binding.parse_assembly(str(function.module)))
    features.add("neon")
    if "sdot" in assembly:
        features.add("dotprod")
    return features


def emit_element_pointer(
    context: Any,
    builder: Any,
    array_type: Any,
    array: Any,
    index: Any,
    pointee_type: Any,
    element_count: Any = None,
) -> Any:
    """Return a pointer of type `pointee_type*` to the element at the flat `index` of `array`.

    If bounds checks are enabled and `element_count` is given, the generated code checks that
    `element_count` elements from `index` are inside the array.
    """
    array_struct = context.make_array(array_type)(context, builder, array)
    if element_count is not None and context.enable_boundscheck:
        last_index = builder.add(index, builder.sub(element_count, I64(1)))
        cgutils.do_boundscheck(context, builder, index, array_struct.nitems)
        cgutils.do_boundscheck(context, builder, last_index, array_struct.nitems)
    return builder.bitcast(builder.gep(array_struct.data, [index]), pointee_type.as_pointer())


def emit_broadcast(builder: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in each of its `LANES` lanes."""
    zeros = ir.Constant(VectorType(scalar.type, LANES), None)
    return emit_shuffle(builder, builder.insert_element(zeros, scalar, I32(0)), [0] * LANES)


def emit_shuffle(
    builder: Any, vector: Any, lane_indices: Iterable[int], second_vector: Any = None
) -> Any:
    """Return the lanes at `lane_indices` of the concatenation of `vector` and `second_vector`."""
    if second_vector is None:
        second_vector = vector
    indices = list(lane_indices)
    mask = ir.Constant(VectorType(I32, len(indices)), indices)
    return builder.shuffle_vector(vector, second_vector, mask)


def emit_call(
    builder: Any, name: str, result_type: Any, *arguments: Any, fastmath: tuple[str, ...] = ()
) -> Any:
    """Declare the LLVM function `name` if necessary, call it, and return its result."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments, fastmath=fastmath)


def emit_prefetch(builder: Any, address: Any) -> None:
    """Prefetch the cache line at `address` for reading, into every level of the data cache."""
    byte_pointer = builder.bitcast(address, I8.as_pointer())
    is_write = I32(0)
    locality = I32(3)
    is_data = I32(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), byte_pointer, is_write, locality, is_data)
