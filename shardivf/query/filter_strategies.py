"""Planning a search among a filter's matches: probe cells while that is cheaper, else scan all.

The recall model knows nothing of where the matches lie, so each query checks that it has probed
enough: first by a selectivity check, and in later rounds by a convergence check. docs/filters.md
has the reasoning. Costs are in units of the time to scan one entry of the sq codec.
"""

import enum
import math

import numpy as np

from shardivf.common.read_budget import ReadBudget
from shardivf.filtering.match_set import MatchSet
from shardivf.ivf.calibration.recall_model import REFERENCE_K, TerminationParameters
from shardivf.ivf.index import IvfIndex
from shardivf.ivf.partial_index import LIST_IDS, PartialIndex, estimate_encoding_seconds
from shardivf.query.plans import ProbeCheck, RoundOptions, ScanPlan, SearchPlan
from shardivf.query.scan_planning import make_scan_exhaustive, plan_scan
from shardivf.query.selectivity_check import SelectivityCheck, plan_selectivity_check
from shardivf.query.view import CollectionView
from shardivf_workers.kernels.runtime.array_types import Bitmap, Int32Array
from shardivf_workers.kernels.search.probe_convergence import ConvergenceParameters
from shardivf_workers.kernels.search.route import PROBE_COST_ENTRIES, ProbeParameters

# Up to this many matches are always compared exactly.
EXACT_SEARCH_THRESHOLD = 512
EXACT_COMPARISON_COST = 12  # Comparing one float32 vector.
ENCODING_COST = 180  # Adding one record to a partial index.
RANKING_COST = 30  # Ranking one more cell.
SHARED_SCAN_COST = 0.25  # Scanning one entry for one query of a batch that shares its lists.
# The expected cost of a probing round and of those that may follow it, relative to its own.
FOLLOW_UP_COST_FACTOR = 1.5
# The fraction of a query's hits that may come from the last cells that it probed.
MAX_TAIL_HIT_FRACTION = 0.15
# The factor by which nprobe grows when the probed cells held too few matches.
UNDERFILLED_GROWTH_FACTOR = 8


class FilterStrategy(enum.IntEnum):
    """How a round finds matches. Of two with equal costs, the lower value is chosen."""

    PROBE = 0  # Probe the nearest cells, and skip entries that do not match.
    SCAN_CELLS = 1  # Scan every cell that contains a match.
    EXACT = 2  # Compare the float32 vectors of all matches.
    PARTIAL_INDEX = 3  # Scan posting lists that hold only the matches.


def should_build_partial_index(view: CollectionView, match_set: MatchSet) -> bool:
    """Return whether a partial index fits the cache, and would have repaid its encoding by now."""
    assert view.ivf_index is not None
    entry_bytes = 4 * view.ivf_index.space.sq_space.codec_parameters.entry_words
    if entry_bytes * match_set.row_count >= view.filter_cache.capacity_bytes / 2:
        return False
    return match_set.accumulated_savings >= ENCODING_COST * match_set.row_count


def build_partial_index(view: CollectionView, match_set: MatchSet, budget: ReadBudget) -> None:
    """Attach a partial index to `match_set`. Beyond `budget`, it is built on a table snapshot."""
    assert view.ivf_index is not None
    space = view.ivf_index.space
    match_set.is_view_due = True
    budget.charge_seconds(match_set.row_count * estimate_encoding_seconds(space))
    partial_index = PartialIndex(space.sq_space, view.table, match_set.rows, view.thread_pool)
    view.filter_cache.attach_view(match_set, partial_index)


class FilteredPlanner:
    """Plans one round for `query_count` queries, among over `EXACT_SEARCH_THRESHOLD` matches."""

    def __init__(
        self,
        view: CollectionView,
        index: IvfIndex,
        options: RoundOptions,
        match_set: MatchSet,
        query_count: int,
    ) -> None:
        self._view = view
        self._index = index
        self._options = options
        self._match_set = match_set
        self._query_count = query_count
        self._checks_selectivity = options.uses_recall_target and options.max_distance == math.inf
        # The checks are unreliable on fewer hits than the recall model's reference k.
        min_hit_count = REFERENCE_K if options.uses_recall_target else 0
        self._hit_count = min(max(options.k, min_hit_count), match_set.row_count)
        self._unfiltered_scan = self._plan_unfiltered_scan(self._hit_count)
        self._savings = 0.0

    def plan_first_round(self) -> SearchPlan:
        check = plan_selectivity_check(
            self._match_set.row_count, self._view.table.row_count, self._hit_count
        )
        probe_parameters = self._unfiltered_scan.probe_parameters
        if self._options.uses_recall_target:
            probe_parameters = self._plan_unfiltered_scan(check.neighborhood_size).probe_parameters
        expected_nprobe = math.inf
        if probe_parameters:
            min_nprobe = check.neighborhood_size / (self._index.mean_list_size + 1)
            expected_nprobe = max(probe_parameters.initial_nprobe / 2, min_nprobe)
        strategy = self._choose_strategy(expected_nprobe)
        if strategy is not FilterStrategy.PROBE:
            return self._plan_final_round(strategy)
        assert probe_parameters is not None
        if self._checks_selectivity:
            return self._plan_selectivity_round(check, probe_parameters)
        return self._plan_convergence_round(probe_parameters)

    def plan_later_round(self, nprobe: int) -> SearchPlan:
        strategy = self._choose_strategy(nprobe if nprobe < self._index.nlist else math.inf)
        if strategy is not FilterStrategy.PROBE:
            return self._plan_final_round(strategy)
        termination = TerminationParameters()
        if self._index.recall_model and self._options.uses_recall_target:
            termination = self._index.recall_model.termination
        probe_parameters = ProbeParameters(
            initial_nprobe=nprobe,
            max_nprobe=nprobe,
            coarse_probe_factor=termination.coarse_probe_factor,
            spread_weight=termination.spread_weight,
        )
        return self._plan_convergence_round(probe_parameters)

    def _choose_strategy(self, nprobe: float) -> FilterStrategy:
        """Return the cheapest strategy, and record what a partial index would save."""
        match_count = self._match_set.row_count
        scan_cost = self._estimate_scan_cost(nprobe, nprobe * self._index.mean_list_size)
        cost = FOLLOW_UP_COST_FACTOR * (scan_cost + nprobe * RANKING_COST)
        partial_index_cost = match_count * max(1 / self._query_count, SHARED_SCAN_COST)
        if self._match_set.view is not None:
            is_cheaper = partial_index_cost < cost
            return FilterStrategy.PARTIAL_INDEX if is_cheaper else FilterStrategy.PROBE
        strategy = FilterStrategy.PROBE
        if cost > match_count:  # Otherwise no other strategy can be cheaper.
            cells = self._get_matching_cells()
            entry_count = int(self._index.statistics.entry_counts[cells].sum())
            cost, strategy = min(
                (cost, FilterStrategy.PROBE),
                (self._estimate_scan_cost(len(cells), entry_count), FilterStrategy.SCAN_CELLS),
                (match_count * EXACT_COMPARISON_COST, FilterStrategy.EXACT),
            )
        self._savings = self._query_count * max(cost - partial_index_cost, 0)
        return strategy

    def _estimate_scan_cost(self, list_count: float, entry_count: float) -> float:
        space = self._index.space
        size_ratio = (
            space.codec_parameters.entry_words / space.sq_space.codec_parameters.entry_words
        )
        return list_count * PROBE_COST_ENTRIES + entry_count * max(size_ratio, 1)

    def _plan_selectivity_round(
        self, check: SelectivityCheck, probe_parameters: ProbeParameters
    ) -> SearchPlan:
        match_bitmap = self._get_match_bitmap()
        admitted_bitmap = self._view.plan_cache.get_or_create(
            self._match_set,
            ("bitmap with control sample", check.log2_sampling_interval),
            lambda: check.add_control_sample(match_bitmap),
        )
        scan = self._plan_unfiltered_scan(check.hit_count)
        scan = scan._replace(probe_parameters=probe_parameters, filter_bitmap=admitted_bitmap)
        plan = self._create_plan(check.hit_count, scan)
        plan.check = ProbeCheck.SELECTIVITY
        plan.required_hit_count = self._hit_count
        plan.match_bitmap = match_bitmap
        # A power of two, like the convergence check's values, so that queries share rounds.
        plan.retry_nprobe = 1 << (2 * probe_parameters.initial_nprobe).bit_length()
        return plan

    def _plan_convergence_round(self, probe_parameters: ProbeParameters) -> SearchPlan:
        options = self._options
        growth_factor = 0.0
        if options.uses_recall_target:
            # Misses fall about in inverse proportion to nprobe, so the hits from the last cells
            # indicate how many neighbors are still missing.
            growth_factor = 1 + MAX_TAIL_HIT_FRACTION / (1 - options.recall)
        if not options.ensure_k_results and not options.uses_recall_target:
            underfilled_growth_factor = 0
        elif options.max_distance == math.inf:
            underfilled_growth_factor = UNDERFILLED_GROWTH_FACTOR
        else:
            underfilled_growth_factor = self._index.nlist
        scan = self._unfiltered_scan._replace(
            probe_parameters=probe_parameters, filter_bitmap=self._get_match_bitmap()
        )
        plan = self._create_plan(self._hit_count, scan)
        plan.check = ProbeCheck.CONVERGENCE
        plan.convergence = ConvergenceParameters(
            max_tail_hit_count=int(MAX_TAIL_HIT_FRACTION * self._hit_count),
            growth_factor=growth_factor,
            underfilled_growth_factor=underfilled_growth_factor,
            max_nprobe=self._index.nlist,
        )
        return plan

    def _plan_final_round(self, strategy: FilterStrategy) -> SearchPlan:
        """Return a plan that considers every match, and so needs no check."""
        if strategy is FilterStrategy.EXACT:
            plan = self._create_plan(self._hit_count, None)
            plan.rows = self._match_set.rows
            return plan
        if self._checks_selectivity:
            # A recall target allows the narrow bounds of probing, which re-rank few candidates.
            scan = self._unfiltered_scan._replace(probe_parameters=None)
        else:
            scan = make_scan_exhaustive(self._unfiltered_scan)
        if strategy is FilterStrategy.SCAN_CELLS:
            scan = scan._replace(
                cells=self._get_matching_cells(), filter_bitmap=self._get_match_bitmap()
            )
        else:
            assert isinstance(self._match_set.view, PartialIndex)
            # A partial index has one entry for each record, whatever `copies` is.
            scan = scan._replace(
                scan_parameters=scan.scan_parameters._replace(candidate_count=self._hit_count),
                cells=LIST_IDS,
                partial_index=self._match_set.view,
            )
        return self._create_plan(self._hit_count, scan)

    def _create_plan(self, fetch_count: int, scan: ScanPlan | None) -> SearchPlan:
        return SearchPlan(
            fetch_count, self._options.max_distance, scan, partial_index_savings=self._savings
        )

    def _plan_unfiltered_scan(self, k: int) -> ScanPlan:
        # Every filter needs these, and the recall model is slow to interpolate.
        return self._view.plan_cache.get_or_create(
            None,
            ("unfiltered scan", self._options, k),
            lambda: plan_scan(self._index, self._view.table.row_count, self._options, k),
        )

    def _get_match_bitmap(self) -> Bitmap:
        return self._view.plan_cache.get_or_create(
            self._match_set, "bitmap", lambda: self._match_set.bitmap
        )

    def _get_matching_cells(self) -> Int32Array:
        """Return the nearest cell of each match, without duplicates."""

        def find_cells() -> Int32Array:
            nearest_cells = self._index.row_cells[self._match_set.rows, 0]
            return np.flatnonzero(self._index.create_cell_mask(nearest_cells)).astype(np.int32)

        return self._view.plan_cache.get_or_create(self._match_set, "cells", find_cells)
