"""The result of calibration: the probe budget that meets a recall target, for any k.

A *probe budget* limits the cost of the cells that a query probes, in posting list entries (see
`ProbeParameters`). A miss rate is 1 minus the recall. Everything in this module is a pure function.

A search uses the model's budget times the *budget margin*, which is the sum of three terms:

- The *budget multiplier* is 1 after a calibration, and each validation may increase it.
- The *drift margin* grows with the writes since the calibration.
- The *rebalance margin* grows with the rebalancing since the last validation.

The *query budget ratio* is not a term of that sum. The model's budgets already include it.
"""

import math
from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.quantization.encoding import IP
from shardivf_workers.kernels.search.route import ProbeParameters

# The values of k at which miss rates are measured. Budgets for other values are interpolated.
CALIBRATED_KS = (1, 2, 4, 8, 10, 16, 64, 128, 512, 1024, 4096, 8192)
# The k for which parameters are tuned and costs are compared.
REFERENCE_K = 10
# The drift margin is this times the drift ratio.
DRIFT_MARGIN = 3.0
# The rebalance margin is this times the squared fraction rebalanced since the last validation.
REBALANCE_MARGIN = 200.0
# A recall target above this value makes the scan use wider error bounds.
HIGH_RECALL = 0.98
# The recall target at which a model is validated after rebalancing.
VALIDATION_RECALL = 0.95
# The maximum of `RecallModel.query_budget_ratio`.
MAX_QUERY_BUDGET_RATIO = 1e4
# If the miss rate falls by a larger ratio between two budgets, the fall may be a single step
# anywhere between them, so interpolation assumes only this ratio.
MAX_MISS_RATE_RATIO = 3
# This is added to a mean miss rate so that its logarithm is finite.
MISS_RATE_EPSILON = 1e-4


class TerminationParameters(NamedTuple):
    """The parameters that decide in which order a query probes cells, and when it stops.

    They are the fields of `ProbeParameters` that are tuned to the data. Checkpoints store these
    values in this order.

    Attributes:
        gap_exponent: How quickly probing stops as cells get farther than the nearest one.
        spread_weight: The multiple of a cell's dispersion that is added to its distance.
        coarse_probe_factor: The coarse clusters searched per square root of the cells ranked.
    """

    gap_exponent: float = 4.0
    spread_weight: float = 0.0
    coarse_probe_factor: float = 2.0


def get_initial_termination(metric: int) -> TerminationParameters:
    """Return the parameters to use before tuning.

    Under `ip`, a cell with a larger dispersion has larger inner products with any query, so its
    distance is reduced.
    """
    return TerminationParameters(spread_weight=-0.5 if metric == IP else 0.0)


class RecallModel(NamedTuple):
    """Miss rates that were measured at several budgets. Checkpoints store the fields in this order.

    The four lists have one element per budget, and are empty if there were too few sample queries.

    Attributes:
        termination: The parameters with which the miss rates were measured.
        out_of_distribution_threshold: The 99th percentile of the sample queries' distances to
            their nearest cells. A query beyond it gets a larger budget.
        mean_list_size: The mean number of entries per cell during the measurement.
        budgets: The measured budgets, in ascending order.
        initial_nprobes: The number of cells to rank in the first pass of routing.
        miss_rates: The mean miss rate at `REFERENCE_K`.
        miss_rate_bounds: An upper confidence bound on the miss rate at each of `CALIBRATED_KS`.
        query_budget_ratio: The budget that users' queries need, divided by the budget that records
            need as queries. It is None until it has been measured.
    """

    termination: TerminationParameters
    out_of_distribution_threshold: float
    mean_list_size: float
    budgets: list[float]
    initial_nprobes: list[int]
    miss_rates: list[float]
    miss_rate_bounds: list[list[float]]
    query_budget_ratio: float | None = None

    def is_valid(self) -> bool:
        """Return whether a model that was read from a file has usable values.

        A field of the wrong type or shape may raise `TypeError` or `ValueError` instead.
        """
        curves = np.array([self.budgets, self.initial_nprobes, self.miss_rates], np.float64)
        bounds = np.array(self.miss_rate_bounds, np.float64)
        bounds = bounds.reshape(len(self.budgets), len(CALIBRATED_KS))
        scalars = (*self.termination, self.out_of_distribution_threshold, self.mean_list_size)
        if curves.ndim != 2 or not all(type(scalar) is float for scalar in scalars):
            return False
        if not all(np.isfinite(values).all() for values in (curves, bounds, self.mean_list_size)):
            return False
        budgets, initial_nprobes, _ = curves
        if not all((values > 0).all() for values in (budgets, initial_nprobes, bounds)):
            return False
        if self.budgets and self.mean_list_size <= 0:
            return False
        ratio = self.query_budget_ratio
        return ratio is None or 1 <= ratio <= MAX_QUERY_BUDGET_RATIO

    def get_budget(self, k: int, recall: float) -> float:
        """Return the budget for `recall` at `k`, or infinity if no measured budget reaches it.

        Between two of `CALIBRATED_KS`, the budget is interpolated as a power law of k.
        """
        if not self.budgets or k > CALIBRATED_KS[-1]:
            return math.inf
        max_miss_rate = 1 - recall - get_scan_miss_rate(recall)
        upper_index = int(np.searchsorted(CALIBRATED_KS, k))
        lower_index = max(upper_index - 1, 0)
        bounds = np.array(self.miss_rate_bounds)
        upper_budget = interpolate_at_miss_rate(bounds[:, upper_index], self.budgets, max_miss_rate)
        lower_budget = interpolate_at_miss_rate(bounds[:, lower_index], self.budgets, max_miss_rate)
        upper_k = CALIBRATED_KS[upper_index]
        lower_k = CALIBRATED_KS[lower_index]
        if k == upper_k or upper_budget <= lower_budget:
            return upper_budget
        fraction = math.log(k / lower_k) / math.log(upper_k / lower_k)
        return float(lower_budget * (upper_budget / lower_budget) ** fraction)

    def scale_for_queries(self, ratio: float) -> RecallModel:
        """Adapt a model measured on records alone to queries that need `ratio` times the budget."""
        ratio = min(ratio, MAX_QUERY_BUDGET_RATIO)
        return self._replace(
            budgets=[budget * ratio for budget in self.budgets],
            initial_nprobes=[math.ceil(nprobe * ratio) for nprobe in self.initial_nprobes],
            query_budget_ratio=ratio,
        )

    def get_probe_parameters(
        self, budget: float, mean_list_size: float, nlist: int
    ) -> ProbeParameters:
        """Return the routing parameters for a finite `budget`.

        `mean_list_size` and `nlist` describe the index as it is, which may differ from the index
        that was measured.
        """
        measured_nprobe = np.interp(math.log(budget), np.log(self.budgets), self.initial_nprobes)
        scaled_nprobe = measured_nprobe * self.mean_list_size / max(mean_list_size, 1)
        initial_nprobe = min(math.ceil(scaled_nprobe), nlist)
        return create_probe_parameters(
            self.termination, self.out_of_distribution_threshold, budget, initial_nprobe, nlist
        )

    def estimate_recall(self, budget: float) -> float:
        """Return the expected mean recall at `REFERENCE_K` with `budget`."""
        log_miss_rates = np.log(np.add(self.miss_rates, MISS_RATE_EPSILON))
        log_miss_rate = np.interp(math.log(budget), np.log(self.budgets), log_miss_rates)
        return 1 - float(np.exp(log_miss_rate))


def create_probe_parameters(
    termination: TerminationParameters,
    out_of_distribution_threshold: float,
    budget: float,
    initial_nprobe: int,
    nlist: int,
) -> ProbeParameters:
    """Return parameters that probe any number of the `nlist` cells, until `budget` is used."""
    return ProbeParameters(
        initial_nprobe=initial_nprobe,
        max_nprobe=nlist,
        coarse_probe_factor=termination.coarse_probe_factor,
        budget=budget,
        gap_exponent=termination.gap_exponent,
        spread_weight=termination.spread_weight,
        out_of_distribution_threshold=out_of_distribution_threshold,
    )


def compute_budget_margin(
    budget_multiplier: float, drift_ratio: float, unvalidated_fraction: float
) -> float:
    """Return the factor by which a budget grows because the index changed after calibration.

    Args:
        budget_multiplier: The factor that the last validation found necessary.
        drift_ratio: The drift score since calibration, divided by the row count. Above 1,
            the model is unusable and the result is infinite.
        unvalidated_fraction: The fraction of the index rebalanced since the last validation.
    """
    if drift_ratio > 1:
        return math.inf
    drift_margin = DRIFT_MARGIN * drift_ratio
    rebalance_margin = REBALANCE_MARGIN * unvalidated_fraction**2
    return budget_multiplier + drift_margin + rebalance_margin


def get_scan_miss_rate(recall: float) -> float:
    """Return the fraction of the neighbors in probed cells that the scan's error bounds drop."""
    return 0.0002 if recall > HIGH_RECALL else 0.0012


def interpolate_at_miss_rate(
    miss_rates: np.ndarray, values: list[float] | np.ndarray, max_miss_rate: float
) -> float:
    """Return the value from which `miss_rates` stays at or below `max_miss_rate`, or infinity.

    `values[i]` is a positive quantity, such as the budget, at which `miss_rates[i]` was measured.
    The interpolation is logarithmic on both axes.
    """
    # Make the curve monotonic, by replacing each miss rate with the maximum from there on.
    miss_rates = np.maximum.accumulate(miss_rates[::-1])[::-1]
    if miss_rates[-1] > max_miss_rate:
        return math.inf
    upper_index = int(np.argmax(miss_rates <= max_miss_rate))
    if upper_index == 0:
        return float(values[0])
    lower_index = upper_index - 1
    step_ratio = min(miss_rates[lower_index] / miss_rates[upper_index], MAX_MISS_RATE_RATIO)
    required_ratio = miss_rates[lower_index] / max_miss_rate
    fraction = min(math.log(required_ratio) / math.log(step_ratio), 1)
    return float(values[lower_index] * (values[upper_index] / values[lower_index]) ** fraction)
