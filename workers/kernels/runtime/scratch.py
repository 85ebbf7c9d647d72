"""A bump allocator for the temporary arrays of a kernel.

A search for one query allocates about 90 small arrays, for which `malloc` would take 10% of its
time. A `scratch` is an array of two addresses: the next free byte and the end of the block. Arrays
allocated from it are valid only as long as the block is, and must not be returned to Python.
"""

from typing import Any

import numba
import numpy as np
from numba import types

from shardivf_workers.kernels.runtime.array_types import Int64Array, to_int64
from shardivf_workers.kernels.runtime.jit import allocating_helper
from shardivf_workers.kernels.runtime.llvm_ir import intrinsic

# Indices into a `scratch`.
NEXT_ADDRESS = 0
END_ADDRESS = 1
# Every allocation starts at a multiple of this size.
_CACHE_LINE_BYTES = 64


@intrinsic
def _to_pointer(_: Any, address: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), codegen


@allocating_helper
def create_scratch(block: Int64Array) -> Int64Array:
    """Return a scratch that allocates from `block`, and that is itself stored at its start."""
    block_address = to_int64(block.ctypes.data)
    block[NEXT_ADDRESS] = (block_address + 2 * _CACHE_LINE_BYTES - 1) & -_CACHE_LINE_BYTES
    block[END_ADDRESS] = block_address + block.nbytes - _CACHE_LINE_BYTES
    return numba.carray(_to_pointer(block_address), (2,), np.int64)


@allocating_helper
def create_empty_scratch() -> Int64Array:
    """Return a scratch with no capacity, so that every array is allocated on the heap."""
    return np.zeros(2, np.int64)


@allocating_helper
def allocate_array(scratch: Int64Array, shape: Any, dtype: Any) -> Any:
    """Return an uninitialized array from `scratch`, or from the heap if it does not fit."""
    array = numba.carray(_to_pointer(scratch[NEXT_ADDRESS]), shape, dtype)
    if array.nbytes >= scratch[END_ADDRESS] - scratch[NEXT_ADDRESS]:
        return np.empty(shape, dtype)
    scratch[NEXT_ADDRESS] += (array.nbytes + _CACHE_LINE_BYTES - 1) & -_CACHE_LINE_BYTES
    return array
