"""A shard: the posting lists of one worker, and the operations on them.

A shard is double buffered. Searches read the lists of one arena while a new index is built in the
other, and `buffer_index` selects between them.
"""

import enum
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from shardivf_workers.arena import SharedArena
from shardivf_workers.kernels.quantization.encoding import CodecParameters
from shardivf_workers.kernels.runtime.array_types import (
    Float32Matrix,
    Int32Array,
    Int32Matrix,
    Int64Array,
)
from shardivf_workers.kernels.search.scan_types import (
    Candidates,
    Probes,
    ScanParameters,
    ScanSubset,
)
from shardivf_workers.kernels.storage.list_layout import (
    IS_UPDATING,
    UPDATE_COUNT,
    ArenaHeader,
    ListView,
    get_list_rows,
)
from shardivf_workers.posting_lists import PostingLists

BUFFER_INDICES = (0, 1)
# The time limit of `Shard.run_compaction_step`, which blocks searches.
COMPACTION_STEP_SECONDS = 0.002


class Operation(enum.StrEnum):
    """The requests that a shard executes. Each takes the arguments of one `Shard` method."""

    PING = "ping"
    ATTACH_BUFFER = "attach_buffer"
    CLEAR_BUFFER = "clear_buffer"
    APPLY_UPDATE = "apply_update"
    GET_LIST_OFFSETS = "get_list_offsets"
    GET_ROWS = "get_rows"
    SCAN = "scan"
    RUN_COMPACTION_STEP = "run_compaction_step"
    START_FULL_COMPACTION = "start_full_compaction"


class ListUpdate(NamedTuple):
    """A change to a shard: drop lists, create lists, delete entries and append entries, in order.

    `residual_origins` is parallel to `created_cells`, `deleted_rows` to `deleted_cells`, and
    `appended_entries` to `appended_cells`.
    """

    dropped_cells: Int32Array
    created_cells: Int32Array
    residual_origins: Float32Matrix
    deleted_cells: Int32Array
    deleted_rows: Int32Array
    appended_cells: Int32Array
    appended_entries: Int32Matrix


class ListOffsets(NamedTuple):
    """The cells that have a list in an arena, and the word offset of each list."""

    cells: Int64Array
    offsets: Int64Array


def read_arena_header(descriptor: int) -> ArenaHeader:
    """Return the header of an arena. Any process that has `descriptor` may call it at any time."""
    size_bytes = 8 * len(ArenaHeader._fields)
    header_bytes = os.pread(descriptor, size_bytes, 0).ljust(size_bytes, b"\0")
    return ArenaHeader(*np.frombuffer(header_bytes, np.int64).tolist())


class Shard:
    """The lists in the shared arenas `descriptors`, which the caller still owns.

    Scans may run concurrently with each other. Any other call needs exclusive access to its buffer.
    Tuples lose their class in a message, so the methods accept plain sequences of their fields.
    """

    def __init__(self, descriptors: Sequence[int]) -> None:
        self._descriptors = descriptors
        self._buffers: dict[int, PostingLists] = {}

    def execute(self, operation: Operation, arguments: Sequence[Any]) -> Any:
        """Call the method that implements `operation` with `arguments`, and return its result."""
        return _OPERATION_HANDLERS[operation](self, *arguments)

    def ping(self) -> None:
        """Do nothing. The response shows that the worker is ready."""

    def attach_buffer(
        self, buffer_index: int, codec_parameters: Sequence[Any], expected_update_count: int
    ) -> bool:
        """Start to use an arena, and return whether its existing lists were kept.

        They are kept if exactly `expected_update_count` updates were applied to them and no
        modification was interrupted. Otherwise the arena is cleared.
        """
        descriptor = self._descriptors[buffer_index]
        header = read_arena_header(descriptor)
        is_intact = header.update_count == expected_update_count and not header.is_updating
        if not is_intact:
            self.clear_buffer(buffer_index)
        self._buffers[buffer_index] = PostingLists(
            SharedArena(descriptor), CodecParameters(*codec_parameters)
        )
        return is_intact

    def clear_buffer(self, buffer_index: int) -> None:
        """Discard the lists of an arena and release its memory."""
        self._buffers.pop(buffer_index, None)
        os.ftruncate(self._descriptors[buffer_index], 0)

    def apply_update(self, buffer_index: int, *update_fields: np.ndarray) -> bool:
        """Apply `ListUpdate(*update_fields)`, and return whether the lists need compaction."""
        update = ListUpdate(*update_fields)
        lists = self._buffers[buffer_index]
        with _mark_updating(lists):
            if len(update.dropped_cells):
                lists.drop_lists(update.dropped_cells)
            if len(update.created_cells):
                cell_capacity = update.created_cells.max() + 1
                appended_counts = np.bincount(update.appended_cells, minlength=cell_capacity)
                capacities = appended_counts[update.created_cells]
                lists.create_lists(update.created_cells, update.residual_origins, capacities)
            if len(update.deleted_cells):
                lists.delete_entries(update.deleted_cells, update.deleted_rows)
            if len(update.appended_cells):
                lists.append_entries(update.appended_cells, update.appended_entries)
            lists.view.header[UPDATE_COUNT] += 1
        return lists.needs_compaction

    def get_list_view(self, buffer_index: int) -> ListView:
        """Return the lists for kernels in this process. A modification invalidates the view."""
        return self._buffers[buffer_index].view

    def get_list_offsets(self, buffer_index: int) -> ListOffsets:
        offsets = self.get_list_view(buffer_index).offsets
        cells = np.flatnonzero(offsets >= 0)
        return ListOffsets(cells, offsets[cells])

    def get_rows(self, buffer_index: int, cells: Int32Array) -> Int32Array:
        """Return the rows of the live entries in the lists of `cells`."""
        return get_list_rows(self.get_list_view(buffer_index), cells)

    def scan(
        self,
        buffer_index: int,
        rotated_queries: Float32Matrix,
        probes: Sequence[np.ndarray],
        parameters: Sequence[float],
        subset: Sequence[Any],
    ) -> Candidates:
        """Return the re-rank candidates from those probed lists that this shard has."""
        return self._buffers[buffer_index].scan(
            rotated_queries,
            Probes._make(probes),
            ScanParameters._make(parameters),
            ScanSubset._make(subset),
        )

    def run_compaction_step(self) -> bool:
        """Compact for about `COMPACTION_STEP_SECONDS`, and return whether work remains."""
        deadline = time.monotonic() + COMPACTION_STEP_SECONDS
        for lists in self._buffers.values():
            while lists.needs_compaction:
                if time.monotonic() > deadline:
                    return True
                with _mark_updating(lists):
                    lists.run_compaction_step()
        return False

    def start_full_compaction(self) -> None:
        """Make the following compaction steps purge and trim every list."""
        for lists in self._buffers.values():
            lists.start_full_compaction()


@contextmanager
def _mark_updating(lists: PostingLists) -> Iterator[None]:
    """Set `is_updating` in the arena header, and clear it only if the block succeeds.

    A replacement worker reads the flag to detect that a modification was interrupted.
    """
    header = lists.view.header
    header[IS_UPDATING] = 1
    yield
    header[IS_UPDATING] = 0


_OPERATION_HANDLERS: dict[Operation, Callable[..., Any]] = {
    Operation.PING: Shard.ping,
    Operation.ATTACH_BUFFER: Shard.attach_buffer,
    Operation.CLEAR_BUFFER: Shard.clear_buffer,
    Operation.APPLY_UPDATE: Shard.apply_update,
    Operation.GET_LIST_OFFSETS: Shard.get_list_offsets,
    Operation.GET_ROWS: Shard.get_rows,
    Operation.SCAN: Shard.scan,
    Operation.RUN_COMPACTION_STEP: Shard.run_compaction_step,
    Operation.START_FULL_COMPACTION: Shard.start_full_compaction,
}
