"""Arenas: the resizable memory regions that hold posting lists."""

import mmap
import os
import sys
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardivf_workers.shared_memory import libc, map_file, resize_shared_memory

_WORD_BYTES = 4
_CACHE_LINE_WORDS = 16
_HUGE_PAGE_BYTES = 1 << 21
# The Linux `madvise` flag that converts a range to huge pages immediately.
_MADV_COLLAPSE = 25


class Arena(Protocol):
    """32-bit words aligned to a cache line. Only `words[:word_count]` may be accessed."""

    words: NDArray[np.int32]
    word_count: int

    def resize(self, word_count: int) -> None:
        """Hold at least `word_count` words and release the excess. This may replace `words`."""


class SharedArena:
    """An arena in shared memory, which uses huge pages on Linux.

    The mapping extends past the end of the memory, so that most growth needs no new mapping.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.word_count = 0
        self.words: NDArray[np.int32] = np.empty(0, np.int32)
        self.resize(os.fstat(descriptor).st_size // _WORD_BYTES)

    def resize(self, word_count: int) -> None:
        page_count = max((word_count * _WORD_BYTES + mmap.PAGESIZE - 1) // mmap.PAGESIZE, 1)
        size_bytes = page_count * mmap.PAGESIZE
        collapsed_bytes = self.word_count * _WORD_BYTES
        if size_bytes > self.words.nbytes:
            protection = mmap.PROT_READ | mmap.PROT_WRITE
            self.words = map_arenas([self._descriptor], size_bytes, protection)
            collapsed_bytes = 0
        resize_shared_memory(self._descriptor, size_bytes)
        self.word_count = size_bytes // _WORD_BYTES
        if sys.platform == "linux":
            self._collapse_huge_pages(collapsed_bytes, size_bytes)

    def _collapse_huge_pages(self, start_bytes: int, end_bytes: int) -> None:
        """Convert a range to huge pages, which by default shared memory gets in no other way."""
        for page_index in range(start_bytes // _HUGE_PAGE_BYTES, end_bytes // _HUGE_PAGE_BYTES):
            offset_bytes = page_index * _HUGE_PAGE_BYTES
            # Linux rejects a range with no resident page, so write to it first.
            self.words[offset_bytes // _WORD_BYTES] += 0
            libc.madvise(self.words.ctypes.data + offset_bytes, _HUGE_PAGE_BYTES, _MADV_COLLAPSE)


def map_arenas(descriptors: Sequence[int], size_bytes: int, protection: int) -> NDArray[np.int32]:
    """Map shared arenas into equal, consecutive parts of one array.

    Each part is aligned to a huge page, and lets its arena grow to twice `size_bytes`.
    """
    part_bytes = (2 * size_bytes // _HUGE_PAGE_BYTES + 1) * _HUGE_PAGE_BYTES
    total_bytes = len(descriptors) * part_bytes
    # The arenas replace parts of this anonymous mapping, so freeing the array unmaps them too.
    reservation = mmap.mmap(
        -1, total_bytes + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_NORESERVE
    )
    words = np.frombuffer(reservation, np.int32)
    padding_bytes = -words.ctypes.data % _HUGE_PAGE_BYTES
    words = words[padding_bytes // _WORD_BYTES : (padding_bytes + total_bytes) // _WORD_BYTES]
    for part_index, descriptor in enumerate(descriptors):
        map_file(descriptor, part_bytes, protection, words.ctypes.data + part_index * part_bytes)
    return words


class PrivateArena:
    """An arena on the heap, for small lists. Resizing copies it, so it allocates 50% extra."""

    def __init__(self) -> None:
        self.word_count = 0
        self.words: NDArray[np.int32] = np.empty(0, np.int32)
        self.resize(mmap.PAGESIZE // _WORD_BYTES)

    def resize(self, word_count: int) -> None:
        if word_count <= self.word_count <= 2 * word_count + mmap.PAGESIZE:
            return
        capacity_words = word_count + word_count // 2
        unaligned_words = np.zeros(capacity_words + _CACHE_LINE_WORDS, np.int32)
        padding_words = (-unaligned_words.ctypes.data // _WORD_BYTES) % _CACHE_LINE_WORDS
        words = unaligned_words[padding_words : padding_words + capacity_words]
        copied_words = min(word_count, self.word_count)
        words[:copied_words] = self.words[:copied_words]
        self.words = words
        self.word_count = capacity_words
