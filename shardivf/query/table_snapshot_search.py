"""Searching a table snapshot view while writes go on.

Only the live index has posting lists. So a few queries at a time search those, under the read
lock, among the records that are unchanged since the table snapshot. The table snapshot's versions
of the changed records are compared exactly, and the two results are merged.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from shardivf.common.arrays import NO_ROWS
from shardivf.common.read_budget import ReadBudget, ReadTooLongError
from shardivf.filtering.match_set import MatchSet
from shardivf.model.filters import ID_FIELD, Exists
from shardivf.model.requests import SearchRequest
from shardivf.query import filter_strategies
from shardivf.query.excluded_ids import ExcludedIds
from shardivf.query.result_buffer import (
    SearchResults,
    allocate_results,
    merge_results,
    store_results,
)
from shardivf.query.view import CollectionView
from shardivf.query.widening import get_max_k, search_with_widening
from shardivf_workers.kernels.runtime.array_types import Int32Array

# A read of the live view among some of its rows, or all of them for None.
type LiveRead[Result] = Callable[[CollectionView, MatchSet | None, ReadBudget], Result]


class UnchangedRecords:
    """The records of `table_snapshot`, or of its `match_set`, that no later write has changed."""

    def __init__(self, table_snapshot: CollectionView, match_set: MatchSet | None) -> None:
        self._table_snapshot = table_snapshot
        self._match_set = match_set
        self._unchanged: MatchSet | None = None  # None stands for all rows of the live view.
        self._applied_change_count = 0  # The elements of `table.changed_rows` that it reflects.
        self.changed_rows: Int32Array = NO_ROWS  # The other rows, as of the last `run_read`.

    def run_read[Result](self, read: LiveRead[Result]) -> Result:
        """Call `read` under the read lock, with the live view and the unchanged rows."""
        assert self._table_snapshot.run_on_live_view is not None
        if self._unchanged is None and (self._match_set or self._table_snapshot.table.changed_rows):
            self._unchanged = self._copy_match_set()  # This is slow, so it is outside the lock.
        return self._table_snapshot.run_on_live_view(self._run_locked, read)

    def _copy_match_set(self) -> MatchSet:
        rows = (
            self._match_set.rows if self._match_set else self._table_snapshot.table.get_live_rows()
        )
        return _create_match_set(self._table_snapshot, rows)

    def _run_locked[Result](
        self, live_view: CollectionView, read: LiveRead[Result], budget: ReadBudget
    ) -> Result:
        new_changes = self._table_snapshot.table.changed_rows[self._applied_change_count :]
        if new_changes:
            if self._unchanged is None:
                self._unchanged = self._copy_match_set()
            changed_rows = np.unique(np.concatenate(new_changes))
            old_rows = changed_rows[changed_rows < self._table_snapshot.table.row_limit]
            if self._unchanged.row_count:
                old_rows = old_rows[self._unchanged.contains_rows(old_rows)]
                self.changed_rows = np.union1d(self.changed_rows, old_rows).astype(np.int32)
            self._unchanged.table = live_view.table
            self._unchanged.apply_changes(changed_rows, NO_ROWS)
            self._applied_change_count += len(new_changes)
        return read(live_view, self._unchanged, budget)


def _create_match_set(view: CollectionView, rows: Int32Array) -> MatchSet:
    """Return a match set of the ascending `rows`, which is in no filter cache."""
    match_set = MatchSet(Exists(ID_FIELD), rows, 0, view.table)
    match_set.accumulated_savings = -math.inf  # It is too short-lived for a partial index.
    return match_set


def search_table_snapshot(
    table_snapshot: CollectionView,
    request: SearchRequest,
    match_set: MatchSet | None,
    excluded: ExcludedIds | None,
    budget: ReadBudget,
    samples_queries: bool,
) -> SearchResults:
    """Like `search_with_widening`, for a table snapshot view."""
    exact_request = request._replace(recall=None, nprobe=None, probe_radius=None, exact=True)

    def search_slice(
        slice_request: SearchRequest,
        query_slice: slice,
        view: CollectionView,
        rows: MatchSet | None,
        slice_budget: ReadBudget,
    ) -> SearchResults:
        slice_request = slice_request._replace(queries=request.queries[query_slice])
        slice_excluded = excluded.select_queries(query_slice) if excluded else None
        return search_with_widening(
            view, slice_request, rows, slice_excluded, slice_budget, samples_queries
        )

    is_selective = match_set and match_set.row_count <= filter_strategies.EXACT_SEARCH_THRESHOLD
    if request.exact or is_selective or table_snapshot.ivf_index is None:
        return search_slice(exact_request, slice(None), table_snapshot, match_set, budget)
    if match_set and match_set.is_view_due and not match_set.view:
        filter_strategies.build_partial_index(
            table_snapshot, match_set, budget
        )  # For later searches.

    unchanged = UnchangedRecords(table_snapshot, match_set)
    query_count = len(request.queries)
    results = allocate_results(query_count, 0)
    start = 0
    slice_size = query_count
    while start < query_count:
        query_slice = slice(start, min(start + slice_size, query_count))
        try:
            slice_results = unchanged.run_read(partial(search_slice, request, query_slice))
        except ReadTooLongError as error:
            slice_size = error.reduce_query_count(query_slice.stop - start)
            if slice_size:
                continue
            # Even one query would scan so much that an exact search costs little more.
            query_slice = slice(start, query_count)
            slice_results = search_slice(
                exact_request, query_slice, table_snapshot, match_set, budget
            )
        else:
            if len(unchanged.changed_rows):
                changed = _create_match_set(table_snapshot, unchanged.changed_rows)
                old_versions = search_slice(
                    exact_request, query_slice, table_snapshot, changed, budget
                )
                slice_results = merge_results(slice_results, old_versions, get_max_k(request))
        results = store_results(results, query_slice, slice_results)
        start = query_slice.stop
    return results
