"""The loop that repeats a search more widely for the queries whose results are incomplete.

A *round* is one execution of a search plan for a batch of queries.
A query goes on to another round for the first of these reasons that applies:

1. It failed its plan's probe check, and needs more cells.
2. Too many of its hits were excluded, and it needs to overfetch more.
3. In a range search, all k hits were within the distance, and it needs a larger k. Each query ends
   with a k that it does not fill, so the recall target holds for the whole range.
"""

import functools

import numpy as np

from shardivf.common.read_budget import ReadBudget
from shardivf.filtering.match_set import MatchSet
from shardivf.model.requests import RangeSearchRequest, SearchRequest
from shardivf.query import filter_strategies
from shardivf.query.cost_estimates import SECONDS_PER_PADDED_HIT
from shardivf.query.excluded_ids import ExcludedIds
from shardivf.query.plan_execution import execute_and_check_plan, execute_plan
from shardivf.query.planner import get_plan
from shardivf.query.plans import ProbeCheck, SearchPlan, SearchRound
from shardivf.query.result_buffer import SearchResults, resize_results, store_results
from shardivf.query.view import CollectionView
from shardivf_workers.kernels.runtime.array_types import Int64Array, ReadOnlyVectors

INITIAL_RANGE_K = 16
RANGE_K_GROWTH_FACTOR = 8
# The first round overfetches up to this many hits, or k if that is more.
INITIAL_OVERFETCH_COUNT = 16
OVERFETCH_GROWTH_FACTOR = 4
# The hits that one round may overfetch for all its queries together, which bounds its memory.
MAX_HITS_PER_ROUND = 1 << 19

# The indices of the queries that need each round.
type PendingRounds = dict[SearchRound, Int64Array]

# Looking up a round is several times faster than creating one.
_get_round = functools.lru_cache(SearchRound)


def get_max_k(request: SearchRequest) -> int:
    """Return the most hits that a query needs. A range search detects truncation by one more."""
    return request.k + 1 if type(request) is RangeSearchRequest else request.k


def create_first_round(request: SearchRequest, excluded: ExcludedIds | None) -> SearchRound:
    k = request.k
    if type(request) is RangeSearchRequest:
        k = min(INITIAL_RANGE_K, get_max_k(request))
    return _get_round(k, _get_initial_overfetch_count(k, excluded) if excluded else 0, 0)


def _get_initial_overfetch_count(k: int, excluded: ExcludedIds | None) -> int:
    return min(excluded.max_id_count, max(k, INITIAL_OVERFETCH_COUNT)) if excluded else 0


def search_with_widening(
    view: CollectionView,
    request: SearchRequest,
    match_set: MatchSet | None,
    excluded: ExcludedIds | None,
    budget: ReadBudget,
    samples_queries: bool,
) -> SearchResults:
    """Return the complete results for `request.queries`, of which there must be at least one.

    `match_set` and `excluded` stand for the request's `where` and `exclude`. The results have k
    columns, or for a range search at least the largest count. With `samples_queries`, the queries
    are recorded for recall calibration.
    """
    queries = request.queries
    search_round = create_first_round(request, excluded)
    plan = _prepare_plan(view, request, match_set, search_round, len(queries), budget)
    samples_queries = samples_queries and plan.samples_queries
    results, pending = _run_round(view, request, plan, search_round, queries, excluded, budget)

    while pending:
        search_round = min(pending)
        # A plan that considers every match also serves the queries that wait for a larger nprobe.
        larger_rounds = [other for other in pending if other[:2] == search_round[:2]]
        if not search_round.nprobe:
            larger_rounds = [search_round]
        query_count = sum(len(pending[other]) for other in larger_rounds)
        plan = _prepare_plan(view, request, match_set, search_round, query_count, budget)
        served_rounds = larger_rounds if plan.check is ProbeCheck.NONE else [search_round]
        query_indices = np.concatenate([pending.pop(other) for other in served_rounds])
        if search_round.overfetch_count:
            max_query_count = max(MAX_HITS_PER_ROUND // max(plan.fetch_count, 1), 1)
            _add_pending(pending, search_round, query_indices[max_query_count:])
            query_indices = query_indices[:max_query_count]

        round_excluded = excluded.select_queries(query_indices) if excluded else None
        round_results, next_rounds = _run_round(
            view, request, plan, search_round, queries[query_indices], round_excluded, budget
        )
        if search_round.k > results.ids.shape[1]:
            round_results = _trim_range_results(round_results, len(queries), budget)
        results = store_results(results, query_indices, round_results)
        for next_round, round_indices in next_rounds.items():
            _add_pending(pending, next_round, query_indices[round_indices])

    if samples_queries:
        view.query_log.record_queries(queries)
    return results


def _trim_range_results(
    round_results: SearchResults, query_count: int, budget: ReadBudget
) -> SearchResults:
    """Remove the empty columns, and account for padding all queries' hits to the remaining ones."""
    column_count = int(round_results.counts.max())
    budget.charge_seconds(query_count * column_count * SECONDS_PER_PADDED_HIT, is_per_query=True)
    return resize_results(round_results, column_count)


def _add_pending(pending: PendingRounds, search_round: SearchRound, indices: Int64Array) -> None:
    if search_round in pending:
        indices = np.concatenate([pending[search_round], indices])
    if len(indices):
        pending[search_round] = indices


def _prepare_plan(
    view: CollectionView,
    request: SearchRequest,
    match_set: MatchSet | None,
    search_round: SearchRound,
    query_count: int,
    budget: ReadBudget,
) -> SearchPlan:
    """Return the round's plan, after building the filter's partial index if that is due."""
    plan = get_plan(view, request, match_set, search_round, query_count)
    if match_set is None or not plan.partial_index_savings:
        return plan
    match_set.accumulated_savings += plan.partial_index_savings
    if not filter_strategies.should_build_partial_index(view, match_set):
        return plan
    filter_strategies.build_partial_index(view, match_set, budget)
    return get_plan(view, request, match_set, search_round, query_count)


def _run_round(
    view: CollectionView,
    request: SearchRequest,
    plan: SearchPlan,
    search_round: SearchRound,
    queries: ReadOnlyVectors,
    excluded: ExcludedIds | None,
    budget: ReadBudget,
) -> tuple[SearchResults, PendingRounds]:
    """Return `search_round.k` columns of hits, and the next rounds with indices into `queries`."""
    k, overfetch_count, _ = search_round
    next_rounds: PendingRounds = {}
    if plan.check is ProbeCheck.NONE:
        results = execute_plan(view, plan, queries, budget)
    else:
        results, next_nprobes = execute_and_check_plan(view, plan, queries, budget)
        if next_nprobes is not None:
            for nprobe in set(next_nprobes.tolist()) - {0}:
                next_round = SearchRound(k, overfetch_count, nprobe)
                next_rounds[next_round] = np.flatnonzero(next_nprobes == nprobe)

    if excluded:
        needs_more_hits = excluded.remove_hits(results, k, k + overfetch_count)
        if needs_more_hits is not None:
            larger_count = min(excluded.max_id_count, OVERFETCH_GROWTH_FACTOR * overfetch_count)
            _add_next_round(next_rounds, SearchRound(k, larger_count, 0), needs_more_hits != 0)

    if plan.fetch_count != k:
        results = resize_results(results, k)
    if type(request) is RangeSearchRequest and k < get_max_k(request):
        is_filled = results.counts == k
        if np.count_nonzero(is_filled):
            larger_k = min(k * RANGE_K_GROWTH_FACTOR, get_max_k(request))
            next_round = SearchRound(larger_k, _get_initial_overfetch_count(larger_k, excluded), 0)
            _add_next_round(next_rounds, next_round, is_filled)
    return results, next_rounds


def _add_next_round(next_rounds: PendingRounds, next_round: SearchRound, mask: np.ndarray) -> None:
    """Add `next_round` for the queries in `mask` that have no earlier reason for another round."""
    for query_indices in next_rounds.values():
        mask[query_indices] = False
    _add_pending(next_rounds, next_round, np.flatnonzero(mask))
