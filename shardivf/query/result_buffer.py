"""The arrays that a search fills."""

from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.runtime.array_types import Float32Matrix, Int64Array, Int64Matrix
from shardivf_workers.kernels.search.rerank import Neighbors

# NumPy allocates faster with a dtype than with a scalar type.
_INT64 = np.dtype(np.int64)
_FLOAT32 = np.dtype(np.float32)


class SearchResults(NamedTuple):
    """Each query's hits, by ascending distance and padded with id -1 and an infinite distance."""

    ids: Int64Matrix  # Internal ids, of shape (query_count, k).
    distances: Float32Matrix
    counts: Int64Array  # The hits of each query.
    scanned: Int64Array  # The entries that each query compared.

    @property
    def neighbors(self) -> Neighbors:
        """The arrays that the re-ranking kernels write."""
        return Neighbors(self.ids, self.distances, self.counts)

    def select_queries(self, queries: slice) -> SearchResults:
        """Return a view of some queries' rows."""
        return SearchResults._make(column[queries] for column in self)

    def set_queries(self, query_indices: Int64Array | slice, source: SearchResults) -> None:
        """Replace some queries' hits with those of `source`, and add its scanned entries."""
        self.ids[query_indices] = source.ids
        self.distances[query_indices] = source.distances
        self.counts[query_indices] = source.counts
        self.scanned[query_indices] += source.scanned


def allocate_results(query_count: int, k: int) -> SearchResults:
    """Return results with zero counts, and uninitialized ids and distances."""
    arrays = (
        np.empty((query_count, k), _INT64),
        np.empty((query_count, k), _FLOAT32),
        np.zeros(query_count, _INT64),
        np.zeros(query_count, _INT64),
    )
    return tuple.__new__(SearchResults, arrays)  # Faster than the constructor.


def resize_results(results: SearchResults, k: int) -> SearchResults:
    """Return `results` truncated or padded to `k` columns."""
    query_count, column_count = results.ids.shape
    if column_count == k:
        return results
    if column_count > k:
        return SearchResults(
            np.ascontiguousarray(results.ids[:, :k]),
            np.ascontiguousarray(results.distances[:, :k]),
            np.minimum(results.counts, k),
            results.scanned,
        )
    ids = np.full((query_count, k), -1, np.int64)
    distances = np.full((query_count, k), np.inf, np.float32)
    ids[:, :column_count] = results.ids
    distances[:, :column_count] = results.distances
    return SearchResults(ids, distances, results.counts, results.scanned)


def store_results(
    combined: SearchResults, query_indices: Int64Array | slice, results: SearchResults
) -> SearchResults:
    """Store `results` for some queries of `combined`, and return that, widened if necessary."""
    column_count = max(combined.ids.shape[1], results.ids.shape[1])
    combined = resize_results(combined, column_count)
    combined.set_queries(query_indices, resize_results(results, column_count))
    return combined


def merge_results(first: SearchResults, second: SearchResults, max_k: int) -> SearchResults:
    """Return up to `max_k` of the nearest hits of two results that share no record."""
    ids = np.hstack([first.ids, second.ids])
    distances = np.hstack([first.distances, second.distances])
    order = np.lexsort((ids, distances))[:, :max_k]
    return SearchResults(
        np.take_along_axis(ids, order, axis=1),
        np.take_along_axis(distances, order, axis=1),
        np.minimum(first.counts + second.counts, max_k),
        first.scanned + second.scanned,
    )
