"""A cache of the match sets of recent filters. After a write, only changed rows are retested."""

from collections.abc import Iterable

import numpy as np

from shardivf.common.arrays import deduplicate_sorted
from shardivf.common.locks import Lock
from shardivf.common.read_budget import ReadBudget, ReadTooLongError
from shardivf.filtering.evaluator import FilterEvaluator
from shardivf.filtering.field_cache import FieldCache
from shardivf.filtering.match_set import MatchSet, MaterializedView
from shardivf.model.filters import get_field_names, parse_filter
from shardivf.storage.row_table import RowTable
from shardivf_workers.kernels.runtime.array_types import Int32Array

# The capacity for match sets and their views in an empty index.
MIN_CAPACITY_BYTES = 32 << 20
# Each live record adds this much capacity.
CAPACITY_BYTES_PER_RECORD = 64
# A match set is updated incrementally after up to this many changed rows, or as many as its last
# full evaluation tested if that is more.
MIN_INCREMENTAL_ROWS = 1024
# The estimated cost of parsing a filter and hashing its operands.
SECONDS_PER_FILTER_BYTE = 2e-8


class FilterCache:
    """Match sets by filter, with least-recently-used eviction.

    It is thread-safe, but the table must not change during a call, and results are valid only until
    it does. A `where` parameter is a filter packed as msgpack. Methods with a `budget` may raise
    `ReadTooLongError`.
    """

    def __init__(self, table: RowTable, field_cache: FieldCache | None = None) -> None:
        if field_cache is None:
            field_cache = FieldCache(table)
        self._table = table
        self._evaluator = FilterEvaluator(table, field_cache)
        self._lock = Lock()
        self._match_sets: dict[bytes, MatchSet] = {}  # The most recently used is last.
        self._reserved_bytes = 0

    @property
    def capacity_bytes(self) -> int:
        return MIN_CAPACITY_BYTES + CAPACITY_BYTES_PER_RECORD * self._table.row_count

    @property
    def nbytes(self) -> int:
        """The size of the match sets, their views and the field indexes."""
        match_sets = self._match_sets.copy().values()  # The lock is not held.
        match_set_bytes = sum(match_set.nbytes for match_set in match_sets)
        return match_set_bytes + self._evaluator.field_cache.nbytes

    def clear(self, table: RowTable) -> None:
        """Free everything that is cached, and use `table` from now on."""
        with self._lock:
            self._table = table
            self._evaluator = FilterEvaluator(table, FieldCache(table))
            self._match_sets = {}
            self._reserved_bytes = 0

    def get_match_set(self, where: bytes, budget: ReadBudget) -> MatchSet:
        """Return the up-to-date match set of `where`."""
        with self._lock:
            # It is removed during an update, so that Ctrl-C cannot leave a partial update cached.
            match_set = self._match_sets.pop(where, None)
            position = self._table.change_log.position
            if match_set is None or match_set.change_log_position != position:
                try:
                    match_set = self._refresh_match_set(where, match_set, budget)
                except ReadTooLongError:  # It is raised before the match set is modified.
                    if match_set is not None:
                        self._match_sets[where] = match_set
                    raise
                finally:
                    self._evaluator.field_cache.evict_fields()
            self._match_sets[where] = match_set
            return match_set

    def filter_rows(self, where: bytes, rows: Int32Array, budget: ReadBudget) -> Int32Array:
        """Return those of `rows` that match `where`, in order, without caching a match set."""
        budget.charge_seconds(len(where) * SECONDS_PER_FILTER_BYTE)
        with self._lock:
            try:
                return self._evaluator.filter_rows(parse_filter(where), rows, budget)
            finally:
                self._evaluator.field_cache.evict_fields()

    def find_rows_for_write(self, where: bytes, rows: Int32Array | None = None) -> Int32Array:
        """Return the matches among `rows`, or all matches. Only the writer thread may call it.

        An expensive filter is evaluated on a fork, so that searches do not wait for the cache lock.
        """
        try:
            return self._find_rows(where, rows, ReadBudget(0))
        except ReadTooLongError:
            copied = self.copy_for_table(self._table, [where], get_field_names(parse_filter(where)))
        matching_rows = copied._find_rows(where, rows, ReadBudget(0, is_limited=False))
        self.merge_copy(copied)
        return matching_rows

    def copy_for_table(
        self, table: RowTable, filters: Iterable[bytes], field_names: Iterable[str]
    ) -> FilterCache:
        """Return an independent cache with these entries, for a `table` with the same contents."""
        with self._lock:
            copied = FilterCache(
                table, self._evaluator.field_cache.copy_for_table(table, field_names)
            )
            for where in filters:
                if where in self._match_sets:
                    copied._match_sets[where] = self._match_sets[where].copy_for_table(table)
        return copied

    def merge_copy(self, copied: FilterCache) -> None:
        """Take the newer entries of a cache from `copy_for_table`, which must not be used again.

        The table may change during this call.
        """
        with self._lock:
            self._evaluator.field_cache.merge_copy(copied._evaluator.field_cache)
            for where, match_set in copied._match_sets.items():
                cached = self._match_sets.get(where)
                is_newer = (
                    cached is None or cached.change_log_position < match_set.change_log_position
                )
                if not (is_newer or match_set.view):
                    continue
                match_set.table = self._table
                if match_set.view:
                    match_set.view.table = self._table
                self._match_sets.pop(where, None)
                self._reserve_bytes(_get_entry_bytes(where, match_set))
                self._match_sets[where] = match_set

    def attach_view(self, match_set: MatchSet, view: MaterializedView) -> None:
        """Keep `view` up to date for as long as `match_set` is updated incrementally."""
        with self._lock:
            self._reserve_bytes(view.nbytes)
            match_set.view = view

    def _find_rows(self, where: bytes, rows: Int32Array | None, budget: ReadBudget) -> Int32Array:
        if rows is None:
            return self.get_match_set(where, budget).rows
        return self.filter_rows(where, rows, budget)

    def _refresh_match_set(
        self, where: bytes, match_set: MatchSet | None, budget: ReadBudget
    ) -> MatchSet:
        """Return `match_set` after an incremental update, or a new one. The lock must be held."""
        budget.charge_seconds(len(where) * SECONDS_PER_FILTER_BYTE)
        if match_set is None:
            match_set = self._evaluator.find_matches(parse_filter(where), budget)
            self._reserve_bytes(_get_entry_bytes(where, match_set))
            return match_set
        previous_bytes = match_set.nbytes
        changed_rows = self._table.change_log.get_changes_since(match_set.change_log_position)
        max_incremental_rows = max(match_set.tested_row_count, MIN_INCREMENTAL_ROWS)
        if changed_rows is None or len(changed_rows) > max_incremental_rows:
            match_set = self._evaluator.find_matches(match_set.predicate, budget)
        else:
            changed_rows = deduplicate_sorted(np.sort(changed_rows))
            matching_rows = self._evaluator.filter_rows(match_set.predicate, changed_rows, budget)
            if match_set.view:
                budget.charge_seconds(len(matching_rows) * match_set.view.seconds_per_row)
            match_set.apply_changes(changed_rows, matching_rows)
        self._reserve_bytes(match_set.nbytes - previous_bytes)
        return match_set

    def _reserve_bytes(self, size_bytes: int) -> None:
        """Account for memory that is about to be cached. The lock must be held.

        If the capacity is exceeded, only the most recent entries that fit in half of it are kept.
        """
        self._reserved_bytes += size_bytes
        if self._reserved_bytes <= self.capacity_bytes:
            return
        target_bytes = self.capacity_bytes // 2
        retained_entries = []
        retained_bytes = 0
        for where, match_set in reversed(self._match_sets.items()):
            entry_bytes = _get_entry_bytes(where, match_set)
            if retained_bytes + entry_bytes >= target_bytes:
                break
            retained_entries.append((where, match_set))
            retained_bytes += entry_bytes
        self._match_sets = dict(reversed(retained_entries))
        self._reserved_bytes = retained_bytes + size_bytes


def _get_entry_bytes(where: bytes, match_set: MatchSet) -> int:
    # The filter is held twice: as the key, and as the operands of the predicate.
    return match_set.nbytes + 2 * len(where)
