"""The layout of posting lists in an arena of 32-bit words, and the kernels that modify them.

The arena starts with an `ArenaHeader` in one cache line. Extents follow without gaps, up to
`used_words`. An extent is either free or holds one list: a header in one cache line, the residual
origin, and then blocks. A block holds 16 entries, transposed so that the same word of all 16 fills
one cache line. Tombstones and unused slots have a NaN bias and the row -1.

All offsets and sizes are in words. A kernel that modifies an arena needs exclusive access to it.
"""

from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.quantization.encoding import TRAILER_BIAS, TRAILER_ROW, TRAILER_WORDS
from shardivf_workers.kernels.runtime.array_types import (
    Float32Matrix,
    Int32Array,
    Int32Matrix,
    Int64Array,
    to_int64,
)
from shardivf_workers.kernels.runtime.jit import helper, inline, kernel
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.simd import broadcast, load, store


class ArenaHeader(NamedTuple):
    """The int64 fields at the start of an arena."""

    used_words: int
    defragment_offset: int  # Where defragmentation resumes, or 0 if none is in progress.
    list_count: int
    entry_count: int  # Tombstones are not included.
    tombstone_count: int
    update_count: int  # The number of `ListUpdate`s that were applied completely.
    is_updating: int  # 1 while the arena is being modified, and 0 otherwise.


# Indices of the `ArenaHeader` fields in `ListView.header`.
USED_WORDS = ArenaHeader._fields.index("used_words")
DEFRAGMENT_OFFSET = ArenaHeader._fields.index("defragment_offset")
LIST_COUNT = ArenaHeader._fields.index("list_count")
ENTRY_COUNT = ArenaHeader._fields.index("entry_count")
TOMBSTONE_COUNT = ArenaHeader._fields.index("tombstone_count")
UPDATE_COUNT = ArenaHeader._fields.index("update_count")
IS_UPDATING = ArenaHeader._fields.index("is_updating")

# Word offsets in the header of an extent.
EXTENT_CACHE_LINES = 0  # The capacity of the extent, including this header.
EXTENT_CELL = 1  # The cell that owns the list, or `FREE_EXTENT`.
EXTENT_SIZE = 2  # The number of entries, including tombstones.
EXTENT_TOMBSTONE_COUNT = 3

FREE_EXTENT = -1
# The bit pattern of a float32 NaN.
NAN_BITS = 0x7FC00000
# A list that must grow gets spare capacity for size // GROWTH_DIVISOR entries.
GROWTH_DIVISOR = 4
# Defragmentation leaves a list spare capacity for at most size // HEADROOM_DIVISOR entries.
HEADROOM_DIVISOR = 8


class ListView(NamedTuple):
    """The posting lists of one arena, as kernels take them.

    `header` is an int64 view of the start of `words`. `offsets[cell]` is the offset of the cell's
    extent, or -1 if this arena has no list for it. The other fields come from `CodecParameters`.
    """

    words: Int32Array
    header: Int64Array
    offsets: Int64Array
    metric: int
    padded_dim: int
    bits: int
    entry_words: int


@inline
def get_block_offset(lists: ListView, list_offset: int, block_index: int) -> int:
    return list_offset + LANES + lists.padded_dim + block_index * lists.entry_words * LANES


@inline
def get_block_count(entry_count: int) -> int:
    return (entry_count + LANES - 1) // LANES


@inline
def _get_entry_offset(lists: ListView, list_offset: int, entry_index: int) -> int:
    """Return the offset of the entry's first word. Its other words follow at a stride of LANES."""
    return get_block_offset(lists, list_offset, entry_index // LANES) + entry_index % LANES


@inline
def _get_trailer_offset(lists: ListView, list_offset: int, entry_index: int, field: int) -> int:
    entry_offset = _get_entry_offset(lists, list_offset, entry_index)
    return entry_offset + (lists.entry_words - TRAILER_WORDS + field) * LANES


@inline
def _get_entry_row(lists: ListView, list_offset: int, entry_index: int) -> int:
    return lists.words[_get_trailer_offset(lists, list_offset, entry_index, TRAILER_ROW)]


@inline
def _get_extent_words(lists: ListView, entry_count: int) -> int:
    """Return the size of the smallest extent that can hold `entry_count` entries."""
    return get_block_offset(lists, 0, get_block_count(entry_count))


@inline
def _write_tombstone(lists: ListView, list_offset: int, entry_index: int) -> None:
    lists.words[_get_trailer_offset(lists, list_offset, entry_index, TRAILER_BIAS)] = NAN_BITS
    lists.words[_get_trailer_offset(lists, list_offset, entry_index, TRAILER_ROW)] = -1


@helper
def _move_list(lists: ListView, source_offset: int, target_offset: int, extent_words: int) -> None:
    """Copy a list to a new extent. The two extents may overlap if the target is the lower one."""
    words = lists.words
    if target_offset != source_offset:
        for i in range(0, _get_extent_words(lists, words[source_offset + EXTENT_SIZE]), LANES):
            store(words, target_offset + i, load(words, source_offset + i))
    words[target_offset + EXTENT_CACHE_LINES] = extent_words // LANES
    lists.offsets[words[target_offset + EXTENT_CELL]] = target_offset


@helper
def _remove_tombstones(lists: ListView, list_offset: int) -> None:
    """Overwrite the tombstones of a list with its last live entries."""
    words = lists.words
    entry_count = to_int64(words[list_offset + EXTENT_SIZE])
    tombstone_count = to_int64(words[list_offset + EXTENT_TOMBSTONE_COUNT])
    source_index = entry_count
    for target_index in range(entry_count - tombstone_count if tombstone_count else 0):
        if _get_entry_row(lists, list_offset, target_index) < 0:
            source_index -= 1
            while _get_entry_row(lists, list_offset, source_index) < 0:
                source_index -= 1
            source_offset = _get_entry_offset(lists, list_offset, source_index)
            target_offset = _get_entry_offset(lists, list_offset, target_index)
            for i in range(0, lists.entry_words * LANES, LANES):
                words[target_offset + i] = words[source_offset + i]
            _write_tombstone(lists, list_offset, source_index)
    words[list_offset + EXTENT_SIZE] = entry_count - tombstone_count
    words[list_offset + EXTENT_TOMBSTONE_COUNT] = 0
    lists.header[TOMBSTONE_COUNT] -= tombstone_count


@kernel
def fill_list_offsets(lists: ListView) -> int:
    """Fill `lists.offsets` from the extents, and return the length that it needs for all cells."""
    extent_offset = LANES
    required_length = 0
    while extent_offset < lists.header[USED_WORDS]:
        cell = lists.words[extent_offset + EXTENT_CELL]
        required_length = max(required_length, cell + 1)
        if 0 <= cell < len(lists.offsets):
            lists.offsets[cell] = extent_offset
        extent_offset += lists.words[extent_offset + EXTENT_CACHE_LINES] * LANES
    return required_length


@kernel
def create_lists(
    lists: ListView, cells: Int32Array, residual_origins: Float32Matrix, capacities: Int64Array
) -> None:
    """Append an empty list for each of `cells`, with space for `capacities[i]` entries.

    The caller must have sized the arena and `lists.offsets` for them.
    """
    words = lists.words
    for i in range(len(cells)):
        list_offset = lists.header[USED_WORDS]
        extent_words = _get_extent_words(lists, capacities[i])
        store(words, list_offset, broadcast(0))
        words[list_offset + EXTENT_CACHE_LINES] = extent_words // LANES
        words[list_offset + EXTENT_CELL] = cells[i]
        for dimension in range(0, lists.padded_dim, LANES):
            components = load(residual_origins, i * lists.padded_dim + dimension)
            store(words, list_offset + LANES + dimension, components)
        lists.offsets[cells[i]] = list_offset
        lists.header[USED_WORDS] += extent_words
    lists.header[LIST_COUNT] += len(cells)


@kernel
def drop_lists(lists: ListView, cells: Int32Array) -> None:
    """Free the extents of `cells`, and discard their entries."""
    words = lists.words
    for cell in cells:
        list_offset = lists.offsets[cell]
        tombstone_count = words[list_offset + EXTENT_TOMBSTONE_COUNT]
        lists.header[ENTRY_COUNT] -= words[list_offset + EXTENT_SIZE] - tombstone_count
        lists.header[TOMBSTONE_COUNT] -= tombstone_count
        words[list_offset + EXTENT_CELL] = FREE_EXTENT
        lists.offsets[cell] = -1
    lists.header[LIST_COUNT] -= len(cells)


@kernel
def get_list_rows(lists: ListView, cells: Int32Array) -> Int32Array:
    """Return the rows of the live entries in the lists of `cells`."""
    words = lists.words
    max_row_count = 0
    for cell in cells:
        max_row_count += words[lists.offsets[cell] + EXTENT_SIZE]
    rows = np.empty(max_row_count, np.int32)
    row_count = 0
    for cell in cells:
        for entry_index in range(words[lists.offsets[cell] + EXTENT_SIZE]):
            rows[row_count] = _get_entry_row(lists, lists.offsets[cell], entry_index)
            row_count += rows[row_count] >= 0  # The next row overwrites a tombstone.
    return rows[:row_count]


@kernel
def reserve_entries(
    lists: ListView, cells: Int32Array, added_counts: Int64Array, arena_words: int
) -> int:
    """Give the list of `cells[i]` capacity for `added_counts[i]` more entries.

    Only offsets below `arena_words` are used. Returns 0 if every list has the capacity, and
    otherwise the number of additional words that the remaining lists need.
    """
    words = lists.words
    missing_words = 0
    for i in range(len(cells)):
        list_offset = lists.offsets[cells[i]]
        extent_words = words[list_offset + EXTENT_CACHE_LINES] * LANES
        entry_count = words[list_offset + EXTENT_SIZE] + added_counts[i]
        if _get_extent_words(lists, entry_count) > extent_words:
            _remove_tombstones(lists, list_offset)
        entry_count = words[list_offset + EXTENT_SIZE] + added_counts[i]
        if _get_extent_words(lists, entry_count) > extent_words:
            used_words = lists.header[USED_WORDS]
            new_extent_words = _get_extent_words(lists, entry_count + entry_count // GROWTH_DIVISOR)
            # The last extent grows in place, and any other moves to the end of the arena.
            target_offset = list_offset if list_offset + extent_words == used_words else used_words
            if target_offset + new_extent_words > arena_words:
                missing_words += new_extent_words
                continue
            _move_list(lists, list_offset, target_offset, new_extent_words)
            if target_offset != list_offset:
                words[list_offset + EXTENT_CELL] = FREE_EXTENT
            lists.header[USED_WORDS] = target_offset + new_extent_words
    return missing_words


@kernel
def append_entries(lists: ListView, cells: Int32Array, entries: Int32Matrix) -> None:
    """Append `entries[i]` to the list of `cells[i]`. Call `reserve_entries` first."""
    words = lists.words
    for i in range(len(cells)):
        list_offset = lists.offsets[cells[i]]
        entry_index = to_int64(words[list_offset + EXTENT_SIZE])
        entry_offset = _get_entry_offset(lists, list_offset, entry_index)
        if entry_index % LANES == 0:  # Initialize a new block with 16 unused slots.
            for word in range(lists.entry_words):
                store(words, entry_offset + word * LANES, broadcast(0))
            bias_offset = _get_trailer_offset(lists, list_offset, entry_index, TRAILER_BIAS)
            row_offset = _get_trailer_offset(lists, list_offset, entry_index, TRAILER_ROW)
            store(words, bias_offset, broadcast(NAN_BITS))
            store(words, row_offset, broadcast(-1))
        for word in range(lists.entry_words):
            words[entry_offset + word * LANES] = entries[i, word]
        words[list_offset + EXTENT_SIZE] = entry_index + 1
    lists.header[ENTRY_COUNT] += len(cells)


@helper
def _contains_row(rows: Int32Array, low: int, high: int, row: int) -> bool:
    """Return whether `rows[low:high]`, which must be sorted and not empty, contains `row`."""
    while high - low > 1:
        middle = (low + high) // 2
        if rows[middle] <= row:
            low = middle
        else:
            high = middle
    return rows[low] == row


@kernel
def mark_deleted(lists: ListView, cells: Int32Array, rows: Int32Array) -> None:
    """Replace the entries (`cells[i]`, `rows[i]`) by tombstones. The pairs must be sorted."""
    words = lists.words
    start = 0
    while start < len(cells):
        end = start + 1
        while end < len(cells) and cells[end] == cells[start]:
            end += 1
        list_offset = lists.offsets[cells[start]]
        deleted_count = 0
        for entry_index in range(words[list_offset + EXTENT_SIZE]):
            if _contains_row(rows, start, end, _get_entry_row(lists, list_offset, entry_index)):
                _write_tombstone(lists, list_offset, entry_index)
                deleted_count += 1
                if deleted_count == end - start:
                    break
        words[list_offset + EXTENT_TOMBSTONE_COUNT] += deleted_count
        lists.header[TOMBSTONE_COUNT] += deleted_count
        lists.header[ENTRY_COUNT] -= deleted_count
        start = end


@kernel
def purge_list(lists: ListView, cell: int) -> None:
    """Remove the tombstones from the list of `cell`. Its extent keeps its size."""
    _remove_tombstones(lists, lists.offsets[cell])


@kernel
def defragment_arena(lists: ListView, budget_words: int) -> None:
    """Continue a sliding compaction: purge, trim and move down about `budget_words` of lists.

    When the pass reaches the end of the arena, `used_words` shrinks and `defragment_offset` is 0.
    """
    words = lists.words
    header = lists.header
    source_offset = max(header[DEFRAGMENT_OFFSET], LANES)
    target_offset = source_offset
    while source_offset < header[USED_WORDS] and budget_words > 0:
        extent_words = words[source_offset + EXTENT_CACHE_LINES] * LANES
        if words[source_offset + EXTENT_CELL] != FREE_EXTENT:
            _remove_tombstones(lists, source_offset)
            entry_count = words[source_offset + EXTENT_SIZE]
            max_words = _get_extent_words(lists, entry_count + entry_count // HEADROOM_DIVISOR)
            trimmed_words = min(extent_words, max_words)
            _move_list(lists, source_offset, target_offset, trimmed_words)
            target_offset += trimmed_words
            budget_words -= extent_words
        source_offset += extent_words
    if source_offset == header[USED_WORDS]:
        header[USED_WORDS] = target_offset
        header[DEFRAGMENT_OFFSET] = 0
        return
    header[DEFRAGMENT_OFFSET] = target_offset
    if target_offset < source_offset:  # The gap becomes one free extent.
        words[target_offset + EXTENT_CACHE_LINES] = (source_offset - target_offset) // LANES
        words[target_offset + EXTENT_CELL] = FREE_EXTENT
