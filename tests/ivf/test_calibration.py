"""The incremental ground truth, and the budgets that a recall model gives."""

import math

import numpy as np
import pytest
from helpers.datasets import (
    METRICS,
    compute_distances,
    get_tagged_addresses,
    make_clustered_vectors,
)

from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf.calibration.ground_truth import (
    LEVEL_COUNT,
    NEIGHBORS_PER_LEVEL,
    SAMPLING_RATIO,
    GroundTruth,
    hash_ids,
    is_held_out,
)
from shardivf.ivf.calibration.recall_model import (
    CALIBRATED_KS,
    REFERENCE_K,
    RecallModel,
    TerminationParameters,
    compute_budget_margin,
    get_scan_miss_rate,
)
from shardivf.ivf.space import VectorSpace


@pytest.mark.parametrize("metric", METRICS)
def test_ground_truth_stays_exact_as_records_and_queries_change(metric):
    rng = np.random.default_rng(0)
    vectors = make_clustered_vectors(30_000, 40)
    user_queries = make_clustered_vectors(60, 40, seed=1)
    ground_truth = GroundTruth(VectorSpace(40, metric), on_progress=lambda: None)
    # Row r has the id `ids[r]` and the vector `vectors[vector_indices[r]]`.
    ids = np.arange(9000)
    vector_indices = np.arange(9000)
    for step, changed_fraction in enumerate([0, 0.05, 0.3, 0.95, 0.1]):
        # Odd steps delete the changed rows, and even steps store new records in them.
        changed_rows = np.flatnonzero(rng.random(9000) < changed_fraction)
        ids[changed_rows] = -1 if step % 2 else 10**6 * step + changed_rows
        vector_indices[changed_rows] = 9000 + 4000 * step + changed_rows % 4000
        held_out_rows = np.flatnonzero(ids >= 0)[:5]
        held_out_indices = vector_indices[held_out_rows]
        source_rows = np.concatenate([held_out_rows, np.full(20, -1)])
        queries = np.vstack([vectors[held_out_indices], user_queries[5 * step :][:20]])
        addresses = get_tagged_addresses(vectors)[vector_indices]

        ground_truth.update_neighbors(queries, source_rows, ids, addresses, ThreadPool(2))

        distances = compute_distances(metric, queries, vectors[vector_indices])
        distances[:, ids < 0] = np.inf
        # A held-out record and its duplicates are not neighbors of its own query.
        distances[:5][held_out_indices[:, None] == vector_indices] = np.inf
        for level in range(LEVEL_COUNT):
            is_in_level = hash_ids(ids) % np.uint64(SAMPLING_RATIO**level) == 0
            level_distances = np.where(is_in_level, distances, np.inf)
            rows = ground_truth.get_neighbors()[:, level]
            actual = np.where(rows >= 0, np.take_along_axis(level_distances, rows, axis=1), np.inf)
            expected = np.sort(level_distances)[:, :NEIGHBORS_PER_LEVEL]
            assert np.isclose(actual, expected).mean() > 0.995


def test_about_1000_records_are_held_out_and_remain_so_as_index_shrinks():
    ids = np.arange(500_000)
    held_out_when_large = is_held_out(ids, row_count=500_000)
    held_out_when_small = is_held_out(ids, row_count=50_000)
    assert 900 < held_out_when_large.sum() < 1150
    assert held_out_when_small[held_out_when_large].all()


def make_power_law_model():
    """Return a model whose miss rate bound is sqrt(k) / budget."""
    budgets = 2.0 ** np.arange(1, 12)
    bounds = np.minimum(np.sqrt(CALIBRATED_KS) / budgets[:, None], 1)
    return RecallModel(
        termination=TerminationParameters(),
        out_of_distribution_threshold=math.inf,
        mean_list_size=50.0,
        budgets=budgets.tolist(),
        initial_nprobes=[10] * len(budgets),
        miss_rates=(bounds[:, CALIBRATED_KS.index(REFERENCE_K)] / 2).tolist(),
        miss_rate_bounds=bounds.tolist(),
    )


@pytest.mark.parametrize(("k", "recall"), [(1, 0.9), (10, 0.95), (33, 0.99), (1000, 0.9)])
def test_budget_is_interpolated_over_recall_and_k(k, recall):
    expected_budget = k**0.5 / (1 - recall - get_scan_miss_rate(recall))
    assert make_power_law_model().get_budget(k, recall) == pytest.approx(expected_budget)


@pytest.mark.parametrize(("k", "recall"), [(1, 1.0), (1, 0.9999), (1000, 0.99), (9000, 0.1)])
def test_budget_is_infinite_outside_measured_range(k, recall):
    assert make_power_law_model().get_budget(k, recall) == math.inf


def test_budget_margin_grows_with_changes_since_calibration():
    unchanged = compute_budget_margin(1, drift_ratio=0, unvalidated_fraction=0)
    rebalanced = compute_budget_margin(1, drift_ratio=0, unvalidated_fraction=0.02)
    drifted = compute_budget_margin(1, drift_ratio=0.5, unvalidated_fraction=0)
    drifted_with_multiplier = compute_budget_margin(3, drift_ratio=0.5, unvalidated_fraction=0)
    assert 1 == unchanged < rebalanced < drifted < drifted_with_multiplier
    assert compute_budget_margin(1, drift_ratio=1.5, unvalidated_fraction=0) == math.inf
