"""Turning a request into the plan for one round, which is then executed or explained."""

import math

from shardivf.filtering.match_set import MatchSet
from shardivf.ivf.index import IvfIndex
from shardivf.model.requests import RangeSearchRequest, SearchRequest
from shardivf.query.cost_estimates import estimate_scan_seconds, estimate_scan_words
from shardivf.query.filter_strategies import EXACT_SEARCH_THRESHOLD, FilteredPlanner
from shardivf.query.plans import ProbeCheck, RoundOptions, SearchPlan, SearchRound
from shardivf.query.scan_planning import make_scan_exhaustive, plan_scan, round_to_float32
from shardivf.query.view import CollectionView

# Up to this many queries are faster one by one, on the caller's thread, than as a batch.
MAX_FUSED_QUERY_COUNT = 8
# A query that reads fewer words, in about half a millisecond, is not worth sending to the workers.
MAX_INLINE_SCAN_WORDS = 1 << 21


def get_plan(
    view: CollectionView,
    request: SearchRequest,
    match_set: MatchSet | None,
    search_round: SearchRound,
    query_count: int,
) -> SearchPlan:
    """Return the cached plan for a round, or create it.

    `match_set` stands for `request.where`, which is ignored. It is None for no filter.
    """
    # The slice has the options from `recall` to `max_distance`.
    key: tuple[object, ...] = (type(request), request[2:7], search_round)
    if match_set is None:
        plan = view.plan_cache.entries.get(key)
    else:
        key = (key, query_count, match_set.view is None)
        plan = view.plan_cache.get_entries(match_set).get(key)
    if plan is None:
        plan = _create_plan(view, request, match_set, search_round, query_count)
        view.plan_cache.add_entry(match_set, key, plan)
    return plan


def _create_plan(
    view: CollectionView,
    request: SearchRequest,
    match_set: MatchSet | None,
    search_round: SearchRound,
    query_count: int,
) -> SearchPlan:
    options = _get_round_options(view, request, search_round)
    index = view.ivf_index
    row_count = view.table.row_count if match_set is None else match_set.row_count
    exact_threshold = 0 if match_set is None else EXACT_SEARCH_THRESHOLD
    if index is None or request.exact or row_count <= exact_threshold:
        rows = None if match_set is None else match_set.rows
        fetch_count = min(options.k, row_count)
        return SearchPlan(fetch_count, options.max_distance, rows=rows, samples_queries=False)

    if match_set is None:
        plan = _plan_unfiltered_round(index, row_count, options, search_round.nprobe)
    else:
        planner = FilteredPlanner(view, index, options, match_set, query_count)
        if search_round.nprobe:
            plan = planner.plan_later_round(search_round.nprobe)
        else:
            plan = planner.plan_first_round()
    _choose_executor(index, plan)
    return plan


def _get_round_options(
    view: CollectionView, request: SearchRequest, search_round: SearchRound
) -> RoundOptions:
    k = search_round.k + search_round.overfetch_count
    recall = request.recall or view.settings.recall
    if search_round.overfetch_count and request.uses_recall_target:
        # The hits that remain after exclusion may be the farthest ones, which are missed up to
        # three times as often as the average hit.
        recall = 1 - (1 - recall) / (1 + 2 * search_round.overfetch_count / k)
    max_distance = math.inf
    if request.max_distance is not None:
        max_distance = round_to_float32(request.max_distance)
    return RoundOptions(
        k=k,
        recall=recall,
        uses_recall_target=request.uses_recall_target,
        nprobe=request.nprobe,
        probe_radius=request.probe_radius,
        max_distance=max_distance,
        ensure_k_results=not isinstance(request, RangeSearchRequest),
    )


def _plan_unfiltered_round(
    index: IvfIndex, row_count: int, options: RoundOptions, nprobe: int
) -> SearchPlan:
    k = min(options.k, row_count)
    scan = plan_scan(index, row_count, options, k)
    if nprobe:  # The only later round scans every cell that can be within `max_distance`.
        return SearchPlan(k, options.max_distance, make_scan_exhaustive(scan))
    plan = SearchPlan(k, options.max_distance, scan)
    if options.ensure_k_results and options.max_distance < math.inf and scan.probe_parameters:
        plan.check = ProbeCheck.HIT_COUNT
        plan.required_hit_count = k
        plan.retry_nprobe = index.nlist
    return plan


def _choose_executor(index: IvfIndex, plan: SearchPlan) -> None:
    """Set the plan's cost estimate, and the batch sizes for which it runs as a fused search."""
    scan = plan.scan
    if scan is None:
        return
    plan.seconds_per_query = estimate_scan_seconds(index, scan, plan.fetch_count)
    if estimate_scan_words(index, scan) < MAX_INLINE_SCAN_WORDS:
        plan.max_fused_queries = MAX_FUSED_QUERY_COUNT
    elif index.shard_set.shard_count == 1 and (scan.probe_parameters or len(scan.cells) == 1):
        plan.max_fused_queries = 1  # One long query cannot be divided among workers or threads.
