"""Shared memory for batches of queries, which avoids sending a copy to every worker."""

import mmap
import os

import numpy as np

from shardivf_workers.kernels.runtime.array_types import Float32Matrix
from shardivf_workers.shared_memory import SharedMemoryError, reserve_range

# The number of batches that the buffer holds at once. Memory that a slot has used stays allocated.
SLOT_COUNT = 4
# The capacity of a slot. A larger batch is sent in the message.
SLOT_BYTES = 1 << 22
# A smaller batch is sent in the message too.
MIN_BATCH_BYTES = 1 << 16

# What a message carries for a batch: the queries, or their [slot, row count, column count].
type QueryReference = Float32Matrix | list[int]


class SharedQueryBuffer:
    """A mapping of the shared memory `descriptor`, which the caller still owns.

    A worker that starts a scan after its timeout may read a later batch from the slot. That is
    harmless, because its response is discarded.
    """

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, SLOT_COUNT * SLOT_BYTES)
        self._descriptor = descriptor
        self._reserved_bytes = [0] * SLOT_COUNT
        mapping = mmap.mmap(descriptor, 0, trackfd=False)
        self._slots = np.frombuffer(mapping, np.float32).reshape(SLOT_COUNT, -1)

    def write_queries(self, slot: int, queries: Float32Matrix) -> QueryReference:
        """Copy `queries` to `slot` if possible, and return the value to send to the workers."""
        if slot >= SLOT_COUNT or not MIN_BATCH_BYTES <= queries.nbytes <= SLOT_BYTES:
            return queries
        if queries.nbytes > self._reserved_bytes[slot]:
            slot_offset = slot * SLOT_BYTES
            reserved_end = slot_offset + self._reserved_bytes[slot]
            try:
                reserve_range(self._descriptor, reserved_end, slot_offset + queries.nbytes)
            except SharedMemoryError:
                return queries
            self._reserved_bytes[slot] = queries.nbytes
        reference = [slot, *queries.shape]
        self.read_queries(reference)[:] = queries
        return reference

    def read_queries(self, reference: QueryReference) -> Float32Matrix:
        """Return the queries for a result of `write_queries`, without copying them."""
        if not isinstance(reference, list):
            return reference
        slot, row_count, column_count = reference
        return self._slots[slot, : row_count * column_count].reshape(row_count, column_count)
