"""Describing the plan of a search's first round, without scanning any list."""

import numpy as np

from shardivf.common.arrays import NO_ROWS
from shardivf.common.read_budget import ReadBudget
from shardivf.common.thread_pool import SINGLE_THREAD_POOL
from shardivf.filtering.match_set import MatchSet
from shardivf.ivf.index import IvfIndex
from shardivf.model.requests import ExplainRequest
from shardivf.model.responses import ExplainResponse
from shardivf.model.validation import validate_dimension
from shardivf.query.excluded_ids import resolve_exclusions
from shardivf.query.planner import get_plan
from shardivf.query.plans import ScanPlan
from shardivf.query.sharded_search import route_batch
from shardivf.query.table_snapshot_search import UnchangedRecords
from shardivf.query.view import CollectionView
from shardivf.query.widening import create_first_round
from shardivf_workers.kernels.runtime.array_types import ReadOnlyVectors

WORD_BYTES = 4


def explain_search(
    view: CollectionView, request: ExplainRequest, budget: ReadBudget
) -> ExplainResponse:
    dim = request.queries.shape[1]
    validate_dimension(dim, view.settings.dim, "the query")
    excluded = None
    if request.exclude is not None:
        excluded = resolve_exclusions(view.table, request.exclude, budget)
    where = request.where[0] if request.where else None
    match_set = None if where is None else view.filter_cache.get_match_set(where, budget)

    def explain_plan(
        live_view: CollectionView, rows: MatchSet | None, _: ReadBudget
    ) -> ExplainResponse:
        scan = get_plan(live_view, request, rows, create_first_round(request, excluded), 1).scan
        if scan and not scan.partial_index:
            assert live_view.ivf_index is not None
            return _explain_scan(live_view.ivf_index, scan, request.queries)
        row_count = live_view.table.row_count if rows is None else rows.row_count
        row_words = dim
        if scan and scan.partial_index:
            row_words = scan.partial_index.codec_parameters.entry_words
        return ExplainResponse(NO_ROWS, [], 0, row_count, WORD_BYTES * row_words * row_count)

    if view.run_on_live_view:
        return UnchangedRecords(view, match_set).run_read(explain_plan)
    return explain_plan(view, match_set, budget)


def _explain_scan(index: IvfIndex, scan: ScanPlan, query: ReadOnlyVectors) -> ExplainResponse:
    routed = route_batch(index, scan, query, SINGLE_THREAD_POOL)
    cells = routed.probes.cells[: routed.probes.offsets[-1]]
    centroid_count = int(routed.comparison_counts[0])
    entry_count = int(index.statistics.entry_counts[cells].sum())
    word_count = (
        centroid_count * index.search_router.codec_parameters.entry_words
        + len(cells) * index.space.padded_dim  # The residual origin of each list.
        + entry_count * index.space.codec_parameters.entry_words
    )
    workers = []
    if index.shard_set.has_workers:
        workers = np.unique(index.statistics.shard_ids[cells]).tolist()
    return ExplainResponse(
        index.get_centroid_indices(cells),
        workers,
        centroid_count,
        entry_count,
        WORD_BYTES * word_count,
    )
