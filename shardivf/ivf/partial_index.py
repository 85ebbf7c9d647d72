"""Posting lists of only the records that match one filter, in the memory of this process."""

import numpy as np

from shardivf.common.arrays import NO_ROWS
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf.kmeans import CHUNK_ROWS
from shardivf.ivf.space import EncodedEntries, VectorSpace, encode_entries
from shardivf.storage.record_reader import read_vectors
from shardivf.storage.row_table import RowTable
from shardivf_workers.arena import PrivateArena
from shardivf_workers.kernels.quantization.encoding import CodecParameters
from shardivf_workers.kernels.runtime.array_types import Float32Matrix, Int32Array
from shardivf_workers.kernels.search.scan_types import (
    Candidates,
    Probes,
    ScanParameters,
    ScanSubset,
)
from shardivf_workers.kernels.storage.list_layout import USED_WORDS, ListView
from shardivf_workers.posting_lists import PostingLists

# Row r is in list r % LIST_COUNT. The lists are not clusters: they share one residual origin, and
# exist only so that threads can divide a scan.
LIST_COUNT = 8
LIST_IDS = np.arange(LIST_COUNT, dtype=np.int32)
# A scan uses another thread for each multiple of this in `nbytes` times the number of queries. A
# smaller amount is scanned in less time than a thread takes to wake.
MIN_BYTES_PER_THREAD = 1 << 22


def estimate_encoding_seconds(space: VectorSpace) -> float:
    """Return the estimated time to encode one record, for the read budget."""
    return 3e-7 + 3e-9 * space.dim


class PartialIndex:
    """A quantized copy of `rows`, which the filter cache keeps current as a materialized view.

    `space` must have the `sq` codec. Scans may run concurrently with each other, but not with
    `apply_delta`.
    """

    def __init__(
        self, space: VectorSpace, table: RowTable, rows: Int32Array, thread_pool: ThreadPool
    ) -> None:
        self.table = table
        self.seconds_per_row = estimate_encoding_seconds(space)
        self._space = space
        self._thread_pool = thread_pool
        sampled_rows = rows[:: len(rows) // CHUNK_ROWS + 1]
        mean = self._read_rotated_vectors(sampled_rows).mean(axis=0, dtype=np.float64)
        self._residual_origins = np.tile(mean.astype(np.float32), (LIST_COUNT, 1))
        self._posting_lists = PostingLists(PrivateArena(), space.codec_parameters)
        list_sizes = np.bincount(rows % LIST_COUNT, minlength=LIST_COUNT)
        self._posting_lists.create_lists(LIST_IDS, self._residual_origins, list_sizes)
        self.apply_delta(NO_ROWS, rows)

    @property
    def codec_parameters(self) -> CodecParameters:
        return self._space.codec_parameters

    @property
    def lists(self) -> ListView:
        """The kernels' view of the lists, which is valid until the next `apply_delta`."""
        return self._posting_lists.view

    @property
    def nbytes(self) -> int:
        """The used size of the arena. Its other pages are never touched, and so use no memory."""
        return 4 * int(self._posting_lists.view.header[USED_WORDS])

    def apply_delta(self, removed_rows: Int32Array, added_rows: Int32Array) -> None:
        """Delete the entries of `removed_rows`, and then encode and append `added_rows`."""

        def encode_chunk(chunk: slice) -> EncodedEntries:
            rows = added_rows[chunk]
            entries = encode_entries(
                self._space.codec_parameters,
                self._read_rotated_vectors(rows),
                rows[:, None] % LIST_COUNT,
                self._residual_origins,
            )
            entries.set_rows(rows)
            return entries

        self._posting_lists.delete_entries(removed_rows % LIST_COUNT, removed_rows)
        chunks = self._thread_pool.map_slices(encode_chunk, len(added_rows), CHUNK_ROWS, CHUNK_ROWS)
        for entries in chunks:
            self._posting_lists.append_entries(entries.cells, entries.words)
        while self._posting_lists.needs_compaction:
            self._posting_lists.run_compaction_step()

    def scan_lists(
        self,
        rotated_queries: Float32Matrix,
        probes: Probes,
        parameters: ScanParameters,
        thread_pool: ThreadPool,
    ) -> list[Candidates]:
        """Scan for `rotated_queries`, and return the candidates of each thread's lists."""

        def scan_subset(subset: ScanSubset) -> Candidates:
            return self._posting_lists.scan(rotated_queries, probes, parameters, subset)

        useful_thread_count = len(rotated_queries) * self.nbytes // MIN_BYTES_PER_THREAD + 1
        part_count = min(thread_pool.thread_count, LIST_COUNT, useful_thread_count)
        subsets = [
            ScanSubset(part_index=part_index, part_count=part_count)
            for part_index in range(part_count)
        ]
        return thread_pool.map(scan_subset, subsets)

    def _read_rotated_vectors(self, rows: Int32Array) -> Float32Matrix:
        vectors = read_vectors(self.table.columns.addresses[rows], self._space.dim)
        return self._space.rotate_vectors(vectors)
