"""Pure functions that estimate search cost, and choose the `copies` and `nlist` that minimize it.

The unit of cost is the time to scan one posting list entry.
"""

import math
from typing import NamedTuple

import numpy as np

from shardivf.ivf import kmeans, rebalance_policy
from shardivf.ivf.calibration.recall_model import TerminationParameters
from shardivf.ivf.router import COARSE_COPIES
from shardivf_workers.kernels.search.route import PROBE_COST_ENTRIES

# The cost of one centroid comparison. A centroid's code is longer than an entry, but is in cache.
CENTROID_COST = 0.7
# Each additional copy must reduce the cost to at most this ratio, to justify its memory.
MAX_COST_RATIO_PER_COPY = 0.9
# `copies` changes only if that reduces the memory-adjusted cost to at most this ratio.
MAX_COST_RATIO_FOR_NEW_COPIES = 0.95
# `nlist` changes only if that reduces the cost to at most this ratio.
MAX_COST_RATIO_FOR_NEW_NLIST = 0.85
# The same limit for a larger `nlist` when retraining is due anyway. `estimate_cost` understates the
# gain if the measured cells were created by splits.
MAX_COST_RATIO_AT_RETRAINING = 0.95
# Reducing the cost below this value does not justify any memory for additional copies.
MIN_COST_FOR_EXTRA_COPIES = 2000
# The number of `nlist` factors that `choose_nlist_factor` compares.
NLIST_FACTOR_CANDIDATE_COUNT = 11


class SearchCost(NamedTuple):
    """The mean number of entries scanned, cells probed and centroids compared per query."""

    entry_count: float
    probe_count: float
    centroid_count: float

    @property
    def total(self) -> float:
        return (
            self.entry_count
            + PROBE_COST_ENTRIES * self.probe_count
            + CENTROID_COST * self.centroid_count
        )


def choose_copies(costs: list[SearchCost], current_copies: int) -> int:
    """Return the best `copies`, where `costs[i]` was measured with i + 1 copies.

    The result is `current_copies` unless another value is clearly better.
    """
    adjusted_costs = {
        copies: max(cost.total, MIN_COST_FOR_EXTRA_COPIES) / MAX_COST_RATIO_PER_COPY ** (copies - 1)
        for copies, cost in enumerate(costs, start=1)
    }
    best_copies = min(adjusted_costs, key=adjusted_costs.__getitem__)
    if current_copies not in adjusted_costs:
        return best_copies
    max_cost = MAX_COST_RATIO_FOR_NEW_COPIES * adjusted_costs[current_copies]
    return current_copies if adjusted_costs[best_copies] > max_cost else best_copies


def estimate_cost(cost: SearchCost, row_count: int, nlist: int, nlist_factor: float) -> SearchCost:
    """Extrapolate `cost`, measured with `nlist` cells, to the cell count of `nlist_factor`.

    The scanned entries are modeled as a power law of the cell count, fitted to two points: one
    cell scans `row_count` entries, and `nlist` cells scan `cost.entry_count`.
    """
    exponent = math.log(row_count / max(cost.entry_count, 1)) / math.log(nlist)
    exponent = min(max(exponent, 0), 1)
    cell_count = rebalance_policy.compute_cell_count(row_count, nlist_factor, nlist)
    entry_count = cost.entry_count * (nlist / cell_count) ** exponent
    probe_count = max(cost.probe_count * (cell_count / nlist) ** (1 - exponent), 1)
    return SearchCost(entry_count, probe_count, _estimate_centroid_count(cell_count, probe_count))


def choose_nlist_factor(
    cost: SearchCost,
    row_count: int,
    nlist: int,
    current_factor: float,
    is_retraining_due: bool = False,
) -> float:
    """Return the `nlist / sqrt(row_count)` with the lowest estimated cost.

    `cost` was measured with `nlist` cells. The result is `current_factor` unless the gain justifies
    changing the cells, for which less is required if `is_retraining_due`.
    """

    def estimate_total(nlist_factor: float) -> float:
        return estimate_cost(cost, row_count, nlist, nlist_factor).total

    candidate_factors: list[float] = np.geomspace(
        rebalance_policy.MIN_NLIST_FACTOR,
        rebalance_policy.MAX_NLIST_FACTOR,
        NLIST_FACTOR_CANDIDATE_COUNT,
    ).tolist()
    best_factor = min(candidate_factors, key=estimate_total)
    if is_retraining_due and best_factor > current_factor:
        max_cost_ratio = MAX_COST_RATIO_AT_RETRAINING
    else:
        max_cost_ratio = MAX_COST_RATIO_FOR_NEW_NLIST
    if estimate_total(best_factor) < max_cost_ratio * estimate_total(current_factor):
        return best_factor
    return current_factor


def _estimate_centroid_count(cell_count: int, probe_count: float) -> float:
    """Estimate the centroids that a query compares with the default `coarse_probe_factor`."""
    if cell_count <= kmeans.MAX_FLAT_CELL_COUNT:
        return cell_count
    cluster_count = kmeans.get_coarse_cluster_count(cell_count)
    ranked_cell_count = 2 * probe_count + 8
    probed_clusters = TerminationParameters().coarse_probe_factor * math.sqrt(ranked_cell_count)
    probed_fraction = min(probed_clusters / cluster_count, 1)
    return cluster_count + probed_fraction * cell_count * COARSE_COPIES
