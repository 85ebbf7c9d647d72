"""A sort with few branches for several hundred (distance, index) pairs, packed into int64 keys."""

import numpy as np

from shardivf_workers.kernels.runtime.array_types import (
    Int32Array,
    Int64Array,
    to_int64,
    to_uint32,
)
from shardivf_workers.kernels.runtime.jit import allocating_helper, helper, inline
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.scratch import allocate_array
from shardivf_workers.kernels.runtime.simd import broadcast, count_greater, load, store

# The length of the initial sorted runs; a power of two. Up to this many keys, counting ranks with
# vector comparisons is faster than merging.
_RUN_LENGTH = 128
# The sentinel that a merge reads from an exhausted run.
_MAX_KEY = np.iinfo(np.int64).max


@inline
def encode_key(distance: np.float32, index: int) -> int:
    """Return an integer that has the same sort order as the pair (`distance`, `index`)."""
    bits = to_int64(np.float32(distance).view(np.int32))
    ordered_bits = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ordered_bits << 32 | index


@inline
def decode_index(key: int) -> int:
    return key & 0xFFFFFFFF


@inline
def decode_distance(key: int) -> np.float32:
    ordered_bits = key >> 32
    return np.int32(ordered_bits ^ ((ordered_bits >> 31) & 0x7FFFFFFF)).view(np.float32)


@allocating_helper
def allocate_key_buffer(scratch: Int64Array, capacity: int) -> Int64Array:
    """Return a buffer for `sort_keys`: `capacity` keys, followed by its working space."""
    return allocate_array(scratch, 2 * capacity + _RUN_LENGTH, np.int64)


@inline
def _sort_run(run: Int64Array, workspace: Int32Array, target: Int64Array) -> None:
    """Write the keys of `run`, at most `_RUN_LENGTH`, to `target` in ascending order.

    The keys are first ranked by a 32-bit prefix, which fits a SIMD lane and is made unique by the
    key's position. An insertion sort then orders the few keys that share a prefix. The first half
    of `workspace` holds the prefixes and the second half their ranks.
    """
    for i in range(len(run)):
        workspace[i] = ((run[i] >> 32) & -_RUN_LENGTH) | i
    for offset in range(0, len(run), LANES):
        prefixes = load(workspace, offset)
        ranks = broadcast(0)
        for i in range(len(run)):
            ranks = count_greater(ranks, prefixes, workspace[i])
        store(workspace, _RUN_LENGTH + offset, ranks)
    for i in range(len(run)):
        target[to_uint32(workspace[_RUN_LENGTH + i])] = run[i]

    for i in range(1, len(run)):
        key = target[to_uint32(i)]
        position = i
        while position and target[to_uint32(position - 1)] > key:
            target[to_uint32(position)] = target[to_uint32(position - 1)]
            position -= 1
        target[to_uint32(position)] = key


@helper
def sort_keys(keys: Int64Array, key_count: int) -> int:
    """Sort `keys[:key_count]` and return the offset in `keys` at which the sorted keys begin.

    The keys must be distinct, and `keys` must come from `allocate_key_buffer`. The merge passes
    alternate between the two halves of that buffer.
    """
    source_offset = 0
    target_offset = (len(keys) - _RUN_LENGTH) // 2
    workspace = keys[2 * target_offset :].view(np.int32)
    for start in range(0, key_count, _RUN_LENGTH):
        run = keys[start : min(start + _RUN_LENGTH, key_count)]
        _sort_run(run, workspace, keys[target_offset + start :])

    run_length = _RUN_LENGTH
    while run_length < key_count:
        source_offset, target_offset = target_offset, source_offset
        for start in range(0, key_count, 2 * run_length):
            middle = min(start + run_length, key_count)
            end = min(start + 2 * run_length, key_count)
            left = start
            right = middle
            for position in range(start, end):
                left_key = keys[source_offset + left] if left < middle else _MAX_KEY
                right_key = keys[source_offset + right] if right < end else _MAX_KEY
                keys[target_offset + position] = min(left_key, right_key)
                left += left_key < right_key
                right += left_key >= right_key
        run_length *= 2
    return target_offset
