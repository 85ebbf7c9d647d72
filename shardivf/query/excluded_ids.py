"""A request's `exclude` option, as internal ids that a kernel can search."""

from typing import NamedTuple

import numpy as np

from shardivf.common.read_budget import ReadBudget
from shardivf.model.exclusions import Exclusions
from shardivf.query.cost_estimates import SECONDS_PER_ID_LOOKUP
from shardivf.query.result_buffer import SearchResults
from shardivf.storage.row_table import RowTable
from shardivf_workers.kernels.runtime.array_types import Int64Array, Int64Matrix
from shardivf_workers.kernels.search.result_filters import remove_excluded_hits

_NO_RANGES = np.empty((0, 2), np.int64)


class ExcludedIds(NamedTuple):
    """The ids that each query leaves out."""

    ids: Int64Array  # Ascending within each query's range.
    id_ranges: Int64Matrix  # Each query's start and end in `ids`. Empty if all exclude all.
    max_id_count: int  # The most that one query excludes.

    def select_queries(self, query_indices: Int64Array | slice) -> ExcludedIds:
        if not len(self.id_ranges):
            return self
        return self._replace(id_ranges=self.id_ranges[query_indices])

    def remove_hits(self, results: SearchResults, k: int, fetched_count: int) -> Int64Array | None:
        """Keep the first `k` allowed hits of each query, in place.

        Returns a flag for each query that needs more than its `fetched_count` hits to choose from,
        or None if no query does.
        """
        needs_more_hits = np.empty(len(results.counts), np.int64)
        underfilled_count = remove_excluded_hits(
            results.ids,
            results.distances,
            results.counts,
            self.ids,
            self.id_ranges,
            k,
            fetched_count,
            needs_more_hits,
        )
        return needs_more_hits if underfilled_count else None


def resolve_exclusions(
    table: RowTable, exclusions: Exclusions, budget: ReadBudget
) -> ExcludedIds | None:
    """Return None if no id is excluded. Raises `InvalidInputError` for the wrong type of id."""
    ids, offsets = exclusions
    if not len(ids):
        return None
    budget.charge_seconds(len(ids) * SECONDS_PER_ID_LOOKUP, offsets is not None)
    if table.has_string_ids or ids.dtype.hasobject:
        rows = table.find_rows_by_user_id(ids)
        ids = np.full(len(rows), -1, np.int64)
        ids[rows >= 0] = table.columns.ids[rows[rows >= 0]]
    if offsets is None:
        sorted_ids = ids.copy()
        sorted_ids.sort()
        return ExcludedIds(sorted_ids, _NO_RANGES, len(ids))
    query_indices = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    id_ranges = np.column_stack([offsets[:-1], offsets[1:]]).astype(np.int64)
    return ExcludedIds(ids[np.lexsort((ids, query_indices))], id_ranges, exclusions.max_id_count)
