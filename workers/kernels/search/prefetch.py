"""Software prefetch of the posting lists that a scan will read, at a steady distance ahead of it.

`list_offsets` is the word offset of each probe's posting list, in scan order. Consecutive probes
of the same list are prefetched once.
"""

from typing import NamedTuple

from shardivf_workers.kernels.quantization import flat
from shardivf_workers.kernels.quantization.encoding import FLAT_BITS
from shardivf_workers.kernels.runtime.array_types import Int64Array, to_int64
from shardivf_workers.kernels.runtime.jit import inline
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.simd import prefetch
from shardivf_workers.kernels.storage.list_layout import (
    EXTENT_SIZE,
    ListView,
    get_block_count,
    get_block_offset,
)

# The distance ahead of the scan that the prefetches inside the dot product loop work toward.
TARGET_PREFETCH_DISTANCE_WORDS = 3072
# The distance that a burst of prefetches restores before the scan starts on a list.
MIN_PREFETCH_DISTANCE_WORDS = 512


class PrefetchCursor(NamedTuple):
    """The position of the prefetcher.

    The next word to prefetch is at `offset`, in the list of probe `probe_index`, which ends at
    `end_offset`. The cursor is `distance` words ahead of the scan.
    """

    probe_index: int
    offset: int
    end_offset: int
    distance: int


@inline
def create_cursor(lists: ListView, list_offsets: Int64Array) -> PrefetchCursor:
    """Return a cursor at the start of the first list."""
    zero = to_int64(0)
    return advance_cursor(lists, list_offsets, PrefetchCursor(to_int64(-1), zero, zero, zero), 0)


@inline
def record_scanned_words(cursor: PrefetchCursor, word_count: int) -> PrefetchCursor:
    """Return `cursor` with its distance reduced by the `word_count` words that the scan reads."""
    distance = cursor.distance - word_count
    return PrefetchCursor(cursor.probe_index, cursor.offset, cursor.end_offset, distance)


@inline
def advance_cursor(
    lists: ListView, list_offsets: Int64Array, cursor: PrefetchCursor, word_count: int
) -> PrefetchCursor:
    """Return `cursor` moved forward by `word_count` words, and to the next list if its own ends."""
    probe_index = cursor.probe_index
    offset = cursor.offset + word_count
    end_offset = cursor.end_offset
    while offset == end_offset and probe_index + 1 < len(list_offsets):
        probe_index += 1
        if probe_index == 0 or list_offsets[probe_index] != list_offsets[probe_index - 1]:
            offset = list_offsets[probe_index]
            block_count = get_block_count(lists.words[offset + EXTENT_SIZE])
            end_offset = get_block_offset(lists, offset, block_count)
    return PrefetchCursor(probe_index, offset, end_offset, cursor.distance + word_count)


@inline
def prefetch_to_distance(
    lists: ListView, list_offsets: Int64Array, cursor: PrefetchCursor, distance: int
) -> PrefetchCursor:
    """Prefetch until the cursor is `distance` words ahead of the scan, and return the cursor."""
    while cursor.distance < distance and cursor.offset < cursor.end_offset:
        word_count = min(cursor.end_offset - cursor.offset, distance - cursor.distance)
        prefetch_word_count = word_count
        if lists.bits == FLAT_BITS:
            # The dot product loop of the flat codec prefetches the remainder itself.
            prefetch_word_count = min(word_count, flat.PREFETCH_DISTANCE_WORDS)
        for offset in range(0, prefetch_word_count, LANES):
            prefetch(lists.words, cursor.offset + offset)
        cursor = advance_cursor(lists, list_offsets, cursor, word_count)
    return cursor
