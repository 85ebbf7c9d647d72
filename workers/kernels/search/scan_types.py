"""Parameters and results of a posting list scan."""

from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.runtime.array_types import (
    Bitmap,
    Float32Array,
    Int32Array,
    Int64Array,
)

# The candidate count of a query that a scan left out because its result reached the size limit.
NOT_SCANNED = -1


class ScanParameters(NamedTuple):
    """Selects the entries that a scan returns.

    A scan returns every entry whose distance bounds allow it to be among the `candidate_count`
    nearest and within `max_distance`. The lower bound is `lower_sigmas` standard deviations below
    the estimated distance, and the upper bound is `upper_sigmas` above it.
    """

    candidate_count: int
    max_distance: float
    lower_sigmas: float
    upper_sigmas: float


class Probes(NamedTuple):
    """The cells of a query batch: query i probes `cells[offsets[i] : offsets[i + 1]]`.

    The cells of each query are ordered by ascending distance.
    """

    offsets: Int64Array
    cells: Int32Array


class DistanceBias(NamedTuple):
    """An additive distance term, `query_factors[query] * row_factors[row]`.

    An empty `query_factors` disables the term.
    """

    row_factors: Float32Array
    query_factors: Float32Array


NO_DISTANCE_BIAS = DistanceBias(np.empty(0, np.float32), np.empty(0, np.float32))


class ScanSubset(NamedTuple):
    """Restricts a scan to a subset of the rows and cells.

    A row is included if its bit is set in `filter_bitmap`; an empty bitmap includes every row.
    A cell is included if `cell % part_count == part_index`, which divides a scan among threads.
    """

    filter_bitmap: Bitmap = np.empty(0, np.uint8)
    part_index: int = 0
    part_count: int = 1


FULL_SCAN = ScanSubset()


class Candidates(NamedTuple):
    """The result of a scan: candidate rows and their distance bounds, concatenated in query order.

    Query i has `counts[i]` candidates out of `scanned_counts[i]` scanned entries. A large result
    covers only a prefix of the query batch, which always includes the first query.
    """

    counts: Int64Array
    scanned_counts: Int64Array
    rows: Int32Array
    lower_bounds: Float32Array
    upper_bounds: Float32Array
