"""Miss rates of sample queries at each of `CALIBRATED_KS`, and their confidence bounds.

A neighbor mask has one row per query and one column per neighbor: the `NEIGHBORS_PER_LEVEL`
neighbors of sampling level 0, then those of level 1, and so on. A miss rate matrix has one row per
query and one column per k, and NaN where the rate is unknown.
"""

import itertools

import numpy as np

from shardivf.ivf.calibration.ground_truth import NEIGHBORS_PER_LEVEL, SAMPLING_RATIO
from shardivf.ivf.calibration.recall_model import CALIBRATED_KS
from shardivf_workers.kernels.runtime.array_types import BoolMatrix, Float64Array, Float64Matrix

# A bound exceeds the mean miss rate by at least this many standard errors.
MARGIN_STANDARD_ERRORS = 0.5
# The margin is also large enough that a sample that underestimates the miss rate by this many
# standard errors causes a recall shortfall of at most `MAX_TAIL_SHORTFALL`.
TAIL_STANDARD_ERRORS = 2.5
MAX_TAIL_SHORTFALL = 0.012
# A bound includes this many additional misses, so that it is positive even if none was observed.
PRIOR_MISS_COUNT = 0.25


def _get_sampling_level(k: int) -> int:
    """Return the lowest sampling level whose neighbors represent the nearest `k` records."""
    return next(
        level for level in itertools.count() if k <= NEIGHBORS_PER_LEVEL * SAMPLING_RATIO**level
    )


# The sampling level at which each of `CALIBRATED_KS` is measured.
LEVELS_BY_K = np.array([_get_sampling_level(k) for k in CALIBRATED_KS])


def _create_neighbor_weights() -> Float64Matrix:
    """Return a matrix with 1 at (neighbor, k) if that neighbor counts toward the recall at k."""
    weights = np.zeros((NEIGHBORS_PER_LEVEL * (LEVELS_BY_K[-1] + 1), len(CALIBRATED_KS)))
    for k_index, (k, level) in enumerate(zip(CALIBRATED_KS, LEVELS_BY_K, strict=True)):
        start = level * NEIGHBORS_PER_LEVEL
        weights[start : start + k // SAMPLING_RATIO**level, k_index] = 1
    return weights


_NEIGHBOR_WEIGHTS = _create_neighbor_weights()


def count_neighbors_by_k(neighbor_mask: BoolMatrix) -> Float64Matrix:
    """Return, for each query and k, how many of the neighbors that represent k are in the mask."""
    weights = _NEIGHBOR_WEIGHTS[: neighbor_mask.shape[1]]
    # A matrix product would use BLAS, whose threads then spin for a tenth of a second.
    return np.einsum("qn,nk->qk", neighbor_mask.astype(np.float64), weights)


def compute_miss_rates(is_missed: BoolMatrix, neighbor_counts: Float64Matrix) -> Float64Matrix:
    """Return a miss rate matrix. `neighbor_counts` counts the existing neighbors by query and k."""
    with np.errstate(invalid="ignore"):
        return count_neighbors_by_k(is_missed) / neighbor_counts


def compute_mean_miss_rates(miss_rates: Float64Matrix) -> Float64Array:
    """Return the mean at each k, which is 0 if no query has a known miss rate."""
    return np.nansum(miss_rates, axis=0) / _count_known_rates(miss_rates)


def compute_miss_rate_bounds(miss_rates: Float64Matrix) -> Float64Array:
    """Return the mean at each k plus a margin for sampling error, or 1 if no rate is known."""
    sample_sizes = _count_known_rates(miss_rates)
    means = compute_mean_miss_rates(miss_rates)
    standard_errors = np.sqrt(np.nansum((miss_rates - means) ** 2, axis=0)) / sample_sizes
    margins = np.maximum(
        MARGIN_STANDARD_ERRORS * standard_errors,
        TAIL_STANDARD_ERRORS * standard_errors - MAX_TAIL_SHORTFALL,
    )
    return np.minimum(means + margins + PRIOR_MISS_COUNT / sample_sizes, 1)


def _count_known_rates(miss_rates: Float64Matrix) -> Float64Array:
    """Return the sample size at each k, with a tiny positive minimum so that it can divide."""
    return np.maximum((~np.isnan(miss_rates)).sum(axis=0), 1e-9)
