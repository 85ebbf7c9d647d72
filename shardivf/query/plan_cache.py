"""The search plans of one version of a collection, and the arrays that they share."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from shardivf.filtering.match_set import MatchSet

MAX_ENTRY_COUNT = 256
# The limit on the bitmaps and cell lists of filtered plans. The newest may exceed it.
MAX_ARRAY_BYTES = 32 << 20


class PlanCache:
    """A bounded cache that belongs to one `CollectionView`, and so is never invalidated.

    Entries that depend on a filter are grouped under its match set, and are freed when the filter
    cache evicts that; they must not refer to the match set themselves. Threads share the cache
    without a lock, because a race only computes an entry twice.
    """

    __slots__ = ("_array_bytes", "_entry_count", "_filtered_entries", "entries")

    def __init__(self) -> None:
        self.entries: dict[Hashable, Any] = {}  # The entries that depend on no filter.
        self._filtered_entries: weakref.WeakKeyDictionary[MatchSet, dict[Hashable, Any]] | None
        self._filtered_entries = None  # Created on demand, since every write creates a cache.
        self._entry_count = 0
        self._array_bytes = 0

    def get_entries(self, match_set: MatchSet | None) -> dict[Hashable, Any]:
        """Return the entries for `match_set`, or the unfiltered ones for None."""
        if match_set is None:
            return self.entries
        filtered_entries = self._filtered_entries
        if filtered_entries is None:
            filtered_entries = self._filtered_entries = weakref.WeakKeyDictionary()
        return filtered_entries.setdefault(match_set, {})

    def add_entry(self, match_set: MatchSet | None, key: Hashable, value: Any) -> None:
        """Store `value`, after emptying the cache if it is full."""
        if self._entry_count >= MAX_ENTRY_COUNT or self._array_bytes > MAX_ARRAY_BYTES:
            self.entries = {}
            self._filtered_entries = None
            self._entry_count = 0
            self._array_bytes = 0
        self.get_entries(match_set)[key] = value
        self._entry_count += 1
        if isinstance(value, np.ndarray):
            self._array_bytes += value.nbytes

    def get_or_create[Value](
        self, match_set: MatchSet | None, key: Hashable, create_value: Callable[[], Value]
    ) -> Value:
        """Return the cached value, or call `create_value`. A result of None is not cached."""
        value = self.get_entries(match_set).get(key)
        if value is None:
            value = create_value()
            if value is not None:
                self.add_entry(match_set, key, value)
        return value
