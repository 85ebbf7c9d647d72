"""Pure functions that decide which shard holds the posting list of each cell."""

import heapq
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardivf_workers.kernels.runtime.array_types import Int32Array, Int64Array

# The maximum number of cells that one call of `balance_shards` moves.
MAX_MOVES_PER_STEP = 64


def assign_shards(list_sizes: Int64Array, shard_loads: NDArray[Any]) -> Int32Array:
    """Return a shard id for each new cell, given the entries that each shard already holds.

    The cells are taken by descending size, and each goes to the least loaded shard. A cell counts
    as one entry more than its size, so that empty cells are distributed evenly too.
    """
    shard_ids = np.zeros(len(list_sizes), np.int32)
    if len(shard_loads) <= 1:
        return shard_ids
    heap = sorted((load, shard_id) for shard_id, load in enumerate(shard_loads.tolist()))
    for cell in np.argsort(-list_sizes, kind="stable").tolist():
        load, shard_id = heap[0]
        shard_ids[cell] = shard_id
        heapq.heapreplace(heap, (load + int(list_sizes[cell]) + 1, shard_id))
    return shard_ids


def balance_shards(
    list_sizes: Int64Array,
    probe_counts: Int64Array,
    shard_ids: Int32Array,
    shard_count: int,
    tolerance: float,
    entry_budget: int,
) -> Int32Array:
    """Return a copy of `shard_ids` after moving cells with about `entry_budget` entries in total.

    Two loads are balanced: the entries that a shard holds, and those that queries scan in it. Cells
    move until no load exceeds its mean by more than the fraction `tolerance`. Each move reduces the
    sum of the squared loads, so repeated calls converge.
    """
    # Both arrays have one row per type of load, and are scaled so that the mean shard load is 1.
    cell_loads = np.array([list_sizes, list_sizes * probe_counts], np.float64)
    cell_loads *= shard_count / np.maximum(cell_loads.sum(axis=1, keepdims=True), 1)
    shard_loads = np.array(
        [np.bincount(shard_ids, weights, shard_count) for weights in cell_loads], np.float64
    )
    shard_ids = shard_ids.copy()
    for _ in range(MAX_MOVES_PER_STEP):
        if entry_budget <= 0 or shard_loads.max() <= 1 + tolerance:
            break
        load_type, source_shard = np.unravel_index(shard_loads.argmax(), shard_loads.shape)
        target_shard = shard_loads[load_type].argmin()
        load_differences = shard_loads[:, source_shard] - shard_loads[:, target_shard]
        # Moving a cell reduces the sum of the squared loads by twice its gain.
        gains = ((load_differences[:, None] - cell_loads) * cell_loads).sum(axis=0)
        gains[shard_ids != source_shard] = 0
        cell = gains.argmax()
        if gains[cell] <= 1e-9:
            break
        shard_loads[:, source_shard] -= cell_loads[:, cell]
        shard_loads[:, target_shard] += cell_loads[:, cell]
        shard_ids[cell] = target_shard
        entry_budget -= list_sizes[cell]
    return shard_ids
