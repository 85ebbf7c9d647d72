"""The posting lists of one arena: growth, deletion and incremental compaction."""

import numpy as np

from shardivf_workers import codecs
from shardivf_workers.arena import Arena
from shardivf_workers.kernels.quantization.encoding import CodecParameters
from shardivf_workers.kernels.runtime.array_types import (
    Float32Matrix,
    Int32Array,
    Int32Matrix,
    Int64Array,
)
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.search.scan import scan_lists
from shardivf_workers.kernels.search.scan_types import (
    NO_DISTANCE_BIAS,
    Candidates,
    Probes,
    ScanParameters,
    ScanSubset,
)
from shardivf_workers.kernels.storage import list_layout
from shardivf_workers.kernels.storage.list_layout import (
    DEFRAGMENT_OFFSET,
    ENTRY_COUNT,
    EXTENT_SIZE,
    EXTENT_TOMBSTONE_COUNT,
    LIST_COUNT,
    USED_WORDS,
    ListView,
)

# One compaction step moves about this many words (0.5 MiB), which takes about 0.1 ms.
COMPACTION_STEP_WORDS = 1 << 17
# Each purge counts as this many additional words of a step, for the overhead of the call.
PURGE_OVERHEAD_WORDS = COMPACTION_STEP_WORDS // 64
# A list is purged when it has more than size // PURGE_DIVISOR tombstones.
PURGE_DIVISOR = 8
# Defragmentation starts when the arena exceeds this multiple of the size that its lists need.
# Afterward the multiple is at most 1 + 1 / list_layout.HEADROOM_DIVISOR.
DEFRAGMENT_RATIO = 1.35
# Above this multiple, an append defragments before it returns, which bounds memory use.
BLOCKING_DEFRAGMENT_RATIO = 2.0


def create_list_view(
    words: Int32Array, offsets: Int64Array, codec_parameters: CodecParameters
) -> ListView:
    """Return a view of the lists that start at `offsets` in the arena `words`."""
    header = words[:LANES].view(np.int64)
    return ListView(
        words,
        header,
        offsets,
        codec_parameters.metric,
        codec_parameters.padded_dim,
        codec_parameters.bits,
        codec_parameters.entry_words,
    )


class PostingLists:
    """Manages the lists of `arena`, including any that it already contains.

    Scans may run concurrently with each other. A modification needs exclusive access, and may
    replace `view`.
    """

    def __init__(self, arena: Arena, codec_parameters: CodecParameters) -> None:
        self._arena = arena
        self._codec_parameters = codec_parameters
        self._cells_to_purge: set[int] = set()
        self.view = create_list_view(arena.words, np.empty(0, np.int64), codec_parameters)
        # The header of a new arena is all zeros, but it occupies the first cache line.
        self.view.header[USED_WORDS] = max(self.view.header[USED_WORDS], LANES)
        cell_capacity = list_layout.fill_list_offsets(self.view)
        self._update_view(np.full(cell_capacity, -1, np.int64))
        list_layout.fill_list_offsets(self.view)
        self._schedule_purges(np.flatnonzero(self.view.offsets >= 0))

    def scan(
        self,
        rotated_queries: Float32Matrix,
        probes: Probes,
        parameters: ScanParameters,
        subset: ScanSubset,
    ) -> Candidates:
        """Return the re-rank candidates of `rotated_queries` from the probed lists."""
        queries = codecs.prepare_queries(self._codec_parameters, rotated_queries)
        return scan_lists(self.view, queries, probes, parameters, NO_DISTANCE_BIAS, subset)

    def create_lists(
        self, cells: Int32Array, residual_origins: Float32Matrix, capacities: Int64Array
    ) -> None:
        """Create a list with space for `capacities[i]` entries for `cells[i]`, which has none."""
        offsets = self.view.offsets
        missing_cell_count = int(cells.max()) + 1 - len(offsets)
        if missing_cell_count > 0:
            self._update_view(np.append(offsets, np.full(missing_cell_count, -1)))
        self._resize_arena(self._estimate_required_words(len(cells), int(capacities.sum())))
        list_layout.create_lists(self.view, cells, residual_origins, capacities)

    def drop_lists(self, cells: Int32Array) -> None:
        list_layout.drop_lists(self.view, cells)
        self._cells_to_purge.difference_update(cells.tolist())

    def append_entries(self, cells: Int32Array, entries: Int32Matrix) -> None:
        """Append `entries[i]` to the list of `cells[i]`, and grow the arena if necessary."""
        unique_cells, added_counts = np.unique(cells, return_counts=True)
        while missing_words := list_layout.reserve_entries(
            self.view, unique_cells, added_counts, self._arena.word_count
        ):
            self._resize_arena(missing_words)
        list_layout.append_entries(self.view, cells, entries)
        while self._is_fragmented(BLOCKING_DEFRAGMENT_RATIO):
            self._run_defragmentation_step()

    def delete_entries(self, cells: Int32Array, rows: Int32Array) -> None:
        """Replace the entries (`cells[i]`, `rows[i]`) by tombstones."""
        sort_order = np.lexsort((rows, cells))
        list_layout.mark_deleted(self.view, cells[sort_order], rows[sort_order])
        self._schedule_purges(np.unique(cells))

    @property
    def needs_compaction(self) -> bool:
        return bool(self._cells_to_purge) or self._needs_defragmentation()

    def run_compaction_step(self) -> None:
        """Defragment or purge about `COMPACTION_STEP_WORDS` words of lists."""
        if self._needs_defragmentation():
            self._run_defragmentation_step()
            return
        budget_words = COMPACTION_STEP_WORDS
        while self._cells_to_purge and budget_words > 0:
            cell = self._cells_to_purge.pop()
            entry_count = int(self.view.words[self.view.offsets[cell] + EXTENT_SIZE])
            budget_words -= entry_count * self._codec_parameters.entry_words + PURGE_OVERHEAD_WORDS
            list_layout.purge_list(self.view, cell)

    def start_full_compaction(self) -> None:
        """Make the following compaction steps purge and trim every list."""
        self.view.header[DEFRAGMENT_OFFSET] = LANES

    def _needs_defragmentation(self) -> bool:
        return bool(self.view.header[DEFRAGMENT_OFFSET]) or self._is_fragmented(DEFRAGMENT_RATIO)

    def _run_defragmentation_step(self) -> None:
        list_layout.defragment_arena(self.view, COMPACTION_STEP_WORDS)
        if not self.view.header[DEFRAGMENT_OFFSET]:
            self._resize_arena(free_words=0)

    def _is_fragmented(self, max_ratio: float) -> bool:
        header = self.view.header
        required_words = self._estimate_required_words(
            int(header[LIST_COUNT]), int(header[ENTRY_COUNT])
        )
        return int(header[USED_WORDS]) > LANES + max_ratio * required_words

    def _estimate_required_words(self, list_count: int, entry_count: int) -> int:
        """Return an upper bound: each list has a header, an origin and one partly empty block."""
        header_words = list_count * (LANES + self._codec_parameters.padded_dim)
        return (
            header_words + (entry_count + list_count * LANES) * self._codec_parameters.entry_words
        )

    def _schedule_purges(self, cells: np.ndarray) -> None:
        """Schedule a purge for each of `cells` whose list has too many tombstones."""
        offsets = self.view.offsets[cells]
        tombstone_counts = self.view.words[offsets + EXTENT_TOMBSTONE_COUNT]
        tombstone_limits = self.view.words[offsets + EXTENT_SIZE] // PURGE_DIVISOR
        self._cells_to_purge.update(cells[tombstone_counts > tombstone_limits].tolist())

    def _resize_arena(self, free_words: int) -> None:
        """Resize the arena to its used words plus `free_words`."""
        self._arena.resize(int(self.view.header[USED_WORDS]) + free_words)
        self._update_view(self.view.offsets)

    def _update_view(self, offsets: Int64Array) -> None:
        self.view = create_list_view(self._arena.words, offsets, self._codec_parameters)
