"""A ring buffer of recent queries, which calibration and shard balancing use as a sample."""

import math

import numpy as np

from shardivf.common.arrays import find_unique_rows
from shardivf.ivf.calibration.ground_truth import SAMPLE_QUERY_COUNT
from shardivf_workers.kernels.runtime.array_types import Float32Matrix, ReadOnlyVectors


class QueryLog:
    """The last `SAMPLE_QUERY_COUNT` queries.

    Any thread may use it without a lock. A race can lose a query or mix two, which is acceptable
    in a sample.

    Attributes:
        query_count: The number of queries that were ever recorded.
        calibration_queries: The queries that the last calibration used.
        query_count_at_calibration: The value of `query_count` at that time.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.query_count = 0
        self.calibration_queries: Float32Matrix = np.empty((0, 0), np.float32)
        self.query_count_at_calibration = 0
        # The first query determines the dimension, and allocates the buffer.
        self._ring_buffer: Float32Matrix = np.empty((0, 0), np.float32)

    def record_queries(self, queries: ReadOnlyVectors) -> None:
        """Append a nonempty batch. One that exceeds the buffer is sampled at a regular stride."""
        if not len(self._ring_buffer):
            self._ring_buffer = np.zeros((SAMPLE_QUERY_COUNT, queries.shape[1]), np.float32)
        if len(queries) == 1:
            self._ring_buffer[self.query_count % SAMPLE_QUERY_COUNT] = queries
        else:
            queries = queries[:: math.ceil(len(queries) / SAMPLE_QUERY_COUNT)]
            indices = (self.query_count + np.arange(len(queries))) % SAMPLE_QUERY_COUNT
            self._ring_buffer[indices] = queries
        self.query_count += len(queries)

    def get_latest_queries(self, max_count: int = SAMPLE_QUERY_COUNT) -> Float32Matrix:
        """Return a copy of the distinct, nonzero queries among the last `max_count`."""
        end = self.query_count
        start = max(end - min(max_count, SAMPLE_QUERY_COUNT), 0)
        queries = self._ring_buffer[np.arange(start, end) % SAMPLE_QUERY_COUNT]
        queries = queries[queries.any(axis=1)]
        return queries[find_unique_rows(queries)]

    def capture_calibration_queries(self) -> Float32Matrix:
        """Store the latest queries as `calibration_queries`, and return them."""
        self.query_count_at_calibration = self.query_count
        self.calibration_queries = self.get_latest_queries()
        return self.calibration_queries
