"""Validation: a quick check that rebalancing has not lowered recall since the last calibration."""

import bisect
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf.calibration.evaluator import RecallEvaluator
from shardivf.ivf.calibration.recall_model import REFERENCE_K, VALIDATION_RECALL, RecallModel
from shardivf.ivf.index_reader import IvfIndexReader
from shardivf_workers.kernels.runtime.array_types import (
    BoolMatrix,
    Int32Tensor,
    Int64Array,
    Int64Matrix,
)


class _ValidationTarget(NamedTuple):
    """A search to validate, and the recall that it may lose before the budget is increased."""

    k: int
    recall: float
    tolerance: float


VALIDATION_TARGETS = (
    _ValidationTarget(k=REFERENCE_K, recall=VALIDATION_RECALL, tolerance=0.004),
    # Splitting a dense cell can lose the nearest neighbor sooner than the following ones.
    _ValidationTarget(k=1, recall=0.9, tolerance=0.01),
)
# The factors by which a validation may increase the budget, in ascending order.
BUDGET_MULTIPLIERS = (1.0, 1.15, 1.35, 1.7, 2.5, 4.0, 8.0, 16.0, 64.0, 1024.0)


class _RecallBaseline(NamedTuple):
    """Which neighbors were found with `budget` at the calibration, shaped (queries, k)."""

    budget: float
    is_found: BoolMatrix
    tolerance: float


class ValidationSet:
    """Some calibration queries, and their results under `recall_model`.

    Attributes:
        neighbor_rows: The true neighbors of each query, shaped (queries, REFERENCE_K).
        neighbor_addresses: Their vector addresses, by which replaced records are recognized.
    """

    def __init__(
        self,
        recall_model: RecallModel,
        evaluator: RecallEvaluator,
        neighbor_rows: Int64Matrix,
        neighbor_addresses: Int64Matrix,
    ) -> None:
        self.recall_model = recall_model
        self.neighbor_rows = neighbor_rows
        self.neighbor_addresses = neighbor_addresses
        self._evaluator = evaluator
        self._baselines = []
        for k, recall, tolerance in VALIDATION_TARGETS:
            budget = recall_model.get_budget(k, recall)
            if budget == math.inf:
                continue
            parameters = recall_model.get_probe_parameters(
                budget, recall_model.mean_list_size, evaluator.nlist
            )
            is_found = evaluator.evaluate_probes(parameters).is_found[:, :k]
            self._baselines.append(_RecallBaseline(budget, is_found, tolerance))

    def measure_budget_multiplier(
        self, index: IvfIndexReader, neighbor_cells: Int32Tensor, thread_pool: ThreadPool
    ) -> float:
        """Return the factor on the budget with which `index` does as well as at the calibration.

        `neighbor_cells` has the current cells of `neighbor_rows`, or -1 for removed records.
        """
        evaluator = replace(
            self._evaluator,
            router=index.search_router,
            routing_statistics=index.routing_statistics,
            neighbor_cells=neighbor_cells,
            thread_pool=thread_pool,
        )

        def is_sufficient(baseline: _RecallBaseline, multiplier: float) -> bool:
            parameters = self.recall_model.get_probe_parameters(
                multiplier * baseline.budget, index.mean_list_size, index.nlist
            )
            k = baseline.is_found.shape[1]
            is_found = evaluator.evaluate_probes(parameters).is_found[:, :k]
            exists = neighbor_cells[:, :k, 0] >= 0
            required_count = baseline.is_found[exists].sum() - baseline.tolerance * exists.sum()
            return bool(is_found[exists].sum() >= required_count)

        # The search begins one step below the current multiplier, so that it can also decrease.
        current_step = bisect.bisect_left(BUDGET_MULTIPLIERS, index.drift_monitor.budget_multiplier)
        step = max(current_step - 1, 0)
        last_step = len(BUDGET_MULTIPLIERS) - 1
        for baseline in self._baselines:
            while step < last_step and not is_sufficient(baseline, BUDGET_MULTIPLIERS[step]):
                step += 1
        return BUDGET_MULTIPLIERS[step]

    def update_addresses(self, old_addresses: Int64Array, new_addresses: Int64Array) -> None:
        """Record that vectors have moved in the log. The arrays must not be empty."""
        addresses = self.neighbor_addresses
        order = np.argsort(old_addresses)
        indices = order.take(old_addresses.searchsorted(addresses, sorter=order), mode="clip")
        np.copyto(addresses, new_addresses[indices], where=old_addresses[indices] == addresses)
