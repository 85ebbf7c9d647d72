"""The convergence test of a filtered search, which decides whether a query must probe more cells.

A query has converged if few of its hits come from the last of its probed cells.
"""

import math
from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.runtime.array_types import Int32Array, Int32Matrix, Int64Array
from shardivf_workers.kernels.runtime.jit import helper, kernel
from shardivf_workers.kernels.search.scan_types import Probes

# A query that has not converged probes this many times more cells, or more.
MIN_NPROBE_GROWTH_FACTOR = 1.5


class ConvergenceParameters(NamedTuple):
    """The thresholds of the convergence test.

    All but `max_tail_hit_count` of a query's hits must come from the first `1 / growth_factor` of
    its cells. A query with fewer than k hits multiplies its cell count by
    `underfilled_growth_factor`. No query probes more than `max_nprobe` cells.
    """

    max_tail_hit_count: int
    growth_factor: float
    underfilled_growth_factor: int
    max_nprobe: int


@helper
def _count_hits_by_rank(
    cells: Int32Array,
    row_cells: Int32Matrix,
    hit_rows: Int32Array,
    reverse_ranks: Int32Array,
    hit_counts: Int32Array,
) -> None:
    """Set `hit_counts[rank]` to the number of hits whose first probed cell is `cells[rank]`.

    Padding and hits outside `cells` are counted at `len(cells)`. `reverse_ranks` is working
    memory, indexed by `cell + 1`. It must be all zeros, and is left that way.
    """
    # Ranks count down from `len(cells)`, so that 0 denotes a cell that was not probed.
    for rank in range(len(cells)):
        reverse_ranks[cells[rank] + 1] = len(cells) - rank
        hit_counts[rank] = 0
    hit_counts[len(cells)] = 0
    for row in hit_rows:
        max_reverse_rank = 0
        if row >= 0:
            for copy in range(row_cells.shape[1]):
                max_reverse_rank = max(max_reverse_rank, reverse_ranks[row_cells[row, copy] + 1])
        hit_counts[len(cells) - max_reverse_rank] += 1
    for cell in cells:
        reverse_ranks[cell + 1] = 0


@kernel
def compute_next_nprobes(
    probes: Probes,
    cell_capacity: int,
    row_cells: Int32Matrix,
    hit_rows: Int32Matrix,
    parameters: ConvergenceParameters,
) -> Int64Array:
    """Return the number of cells that each query should probe next, or 0 if it has converged.

    `hit_rows` has the rows of each query's hits, padded with -1. `row_cells` has the cells of each
    row, padded with -1. Every cell id is below `cell_capacity`.
    """
    reverse_ranks = np.zeros(cell_capacity + 1, np.int32)
    hit_counts = np.empty(cell_capacity + 1, np.int32)
    next_nprobes = np.zeros(len(hit_rows), np.int64)
    for query_index in range(len(hit_rows)):
        cells = probes.cells[probes.offsets[query_index] : probes.offsets[query_index + 1]]
        nprobe = len(cells)
        _count_hits_by_rank(cells, row_cells, hit_rows[query_index], reverse_ranks, hit_counts)

        # Find the last rank from which on there are more than `max_tail_hit_count` hits.
        rank = nprobe
        tail_hit_count = hit_counts[nprobe]
        while tail_hit_count <= parameters.max_tail_hit_count and rank:
            rank -= 1
            tail_hit_count += hit_counts[rank]

        if hit_rows[query_index, -1] < 0:
            required = parameters.underfilled_growth_factor * (nprobe + 1.0)
        elif parameters.growth_factor * rank >= nprobe:
            required = max(parameters.growth_factor * rank + 1, MIN_NPROBE_GROWTH_FACTOR * nprobe)
        else:
            required = 0.0
        if required:
            # Rounding up to a power of two lets the queries of a batch share few rounds.
            rounded_nprobe = 1 << math.ceil(math.log2(required))
            next_nprobes[query_index] = min(rounded_nprobe, parameters.max_nprobe)
    return next_nprobes
