"""The recall target holds at every moment, without `optimize`."""

import numpy as np
import pytest
from helpers.datasets import (
    METRICS,
    compute_recall,
    find_nearest,
    make_clustered_vectors,
    make_topic_vectors,
)
from helpers.internals import get_ivf_index
from helpers.maintenance import get_task_counts, replace_recall_model
from helpers.processes import wait_until

# The sampling error that is allowed in the recall of a thousand queries.
TOLERANCE = 0.012


def measure_recall(index, queries, k=10):
    """Compare with a scan of all cells, which test_accuracy.py compares with brute force."""
    found_ids = index.search(queries, k).ids
    return compute_recall(found_ids, index.search(queries, k, nprobe=10**6).ids)


@pytest.mark.parametrize("metric", METRICS)
def test_targets_are_met_cheaply_for_any_k_just_after_a_bulk_load(open_index, metric):
    vectors = make_topic_vectors(40_000, 48)
    queries = make_topic_vectors(1000, 48, seed=1)
    index = open_index(metric=metric)
    index.upsert(range(40_000), vectors)
    expected_ids = find_nearest(metric, queries, vectors, 1000)
    for k in (1, 10, 100, 1000):
        query_batch = queries[: 10**5 // k + 200]
        mean_scanned = {}
        for target in (0.8, 0.95, 0.99):
            hits = index.search(query_batch, k, recall=target)
            mean_scanned[target] = hits.scanned.mean()
            # The sampling error is larger for one neighbor, and for a low target.
            tolerance = TOLERANCE
            if k == 1:
                tolerance += TOLERANCE
            if target == 0.8:
                tolerance += TOLERANCE
            recall = compute_recall(hits.ids, expected_ids[: len(query_batch), :k])
            assert recall > target - tolerance
        max_scanned_fraction = 0.1 if k <= 10 else 0.5
        assert mean_scanned[0.8] < mean_scanned[0.95] < 40_000 * max_scanned_fraction
    assert compute_recall(index.search(queries, recall=1).ids, expected_ids[:, :10]) == 1
    estimated_recall = index.stats().estimated_recall
    actual_recall = compute_recall(index.search(queries).ids, expected_ids[:, :10])
    assert abs(estimated_recall - actual_recall) < 0.025


@pytest.mark.parametrize("norm_sigma", [0.15, 0.6])
def test_low_target_for_k_1_holds_just_after_loading_vectors_of_varied_norms(
    open_index, norm_sigma
):
    rng = np.random.default_rng(1)
    samples = make_topic_vectors(18_000, 64, seed=1, intrinsic_dim=24) / 2
    samples = samples + rng.standard_normal((18_000, 64))
    samples *= rng.lognormal(0, norm_sigma, (18_000, 1))
    vectors, queries = np.split(samples.astype(np.float32), [12_000])
    index = open_index()
    index.upsert(range(12_000), vectors)
    found_ids = index.search(queries, 1, recall=0.9).ids
    assert compute_recall(found_ids, find_nearest("l2", queries, vectors, 1)) > 0.88


@pytest.mark.usefixtures("no_background_maintenance")
def test_recall_option_of_the_index_is_the_default_target(open_index):
    index = open_index(recall=0.7)
    index.upsert(range(20_000), make_topic_vectors(20_000, 48))
    assert 0.68 < measure_recall(index, make_topic_vectors(1000, 48, seed=1)) < 0.9


def test_easy_queries_cost_less_than_hard_ones_and_the_mean_beats_a_fixed_nprobe(open_index):
    vectors = make_topic_vectors(40_000, 48)
    queries = make_topic_vectors(1000, 48, seed=1)
    index = open_index()
    index.upsert(range(40_000), vectors)
    index.optimize()
    hits = index.search(queries)
    curve = index.tune(queries)
    assert np.quantile(hits.scanned, 0.9) > 2 * np.quantile(hits.scanned, 0.1)
    recall = compute_recall(hits.ids, find_nearest("l2", queries, vectors, 10))
    assert hits.scanned.mean() < np.interp(recall, curve.recall, curve.scanned)


@pytest.mark.parametrize("metric", METRICS)
def test_target_holds_after_each_write_while_the_data_drifts(open_index, metric):
    vectors = make_topic_vectors(40_000, 32, in_order=True)
    index = open_index(metric=metric)
    for end in range(4000, 40_001, 4000):
        start = max(end - 20_000, 0)
        index.upsert(range(end - 4000, end), vectors[end - 4000 : end])
        index.delete(range(max(end - 24_000, 0), start))
        queries = make_topic_vectors(40_000, 32, seed=end, in_order=True)[start:end:20]
        assert measure_recall(index, queries) > 0.93


@pytest.mark.parametrize(
    ("long_vector_count", "scale", "is_reopened"), [(30, 100, False), (150, 3, True)]
)
def test_inner_product_target_holds_when_a_few_long_vectors_are_added_and_deleted(
    index_directory, open_index, long_vector_count, scale, is_reopened
):
    vectors = make_topic_vectors(15_000 + long_vector_count, 32)
    vectors[15_000:] = scale * make_clustered_vectors(long_vector_count, 32, separation=1)
    queries = make_topic_vectors(1000, 32, seed=1)
    index = open_index(index_directory, metric="ip")
    index.upsert(range(15_000), vectors[:15_000])
    index.upsert(range(15_000, len(vectors)), vectors[15_000:])
    assert measure_recall(index, queries) > 0.95 - TOLERANCE
    index.optimize()
    if is_reopened:
        index.close()
        index = open_index(index_directory)
    index.delete(range(15_000, len(vectors)))
    assert measure_recall(index, queries) > 0.95 - TOLERANCE


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_target_holds_when_a_few_central_vectors_become_neighbors_of_every_query(
    open_index, metric
):
    vectors = make_clustered_vectors(11_020, 128, cluster_count=100, separation=1.5)
    vectors[-20:] *= 0.05
    index = open_index(metric=metric)
    index.upsert(range(10_000), vectors[:10_000] + 1)
    index.upsert(range(10_000, 10_020), vectors[-20:] + 1)
    assert measure_recall(index, vectors[10_000:11_000] + 1) > 0.93


def test_target_holds_when_every_record_has_a_duplicate(open_index):
    index = open_index()
    index.upsert(range(20_000), np.tile(make_topic_vectors(10_000, 48), (2, 1)))
    assert measure_recall(index, make_topic_vectors(1000, 48, seed=1), k=1) > 0.92


def test_budget_for_user_queries_survives_reopening(index_directory, open_index):
    queries = np.random.default_rng(0).standard_normal((2000, 64))
    index = open_index(index_directory)
    index.upsert(range(10_000), make_clustered_vectors(10_000, 64, cluster_count=100, separation=1))
    index.search(queries[:1000])
    index.optimize()
    index.close()
    index = open_index(index_directory)
    new_vectors = make_clustered_vectors(500, 64, seed=1, cluster_count=100, separation=1)
    index.upsert(range(500), new_vectors)
    index.optimize()
    assert measure_recall(index, queries[1000:]) > 0.95 - TOLERANCE


@pytest.mark.parametrize("metric", ["l2", "ip"])
def test_target_holds_while_uneven_cells_are_rebalanced(open_index, configure_maintenance, metric):
    configure_maintenance(busy_cpu_fraction=1.0)
    samples = make_clustered_vectors(21_000, 96, cluster_count=300, separation=0.25)
    samples = samples * np.random.default_rng(0).lognormal(0, 0.5, (21_000, 1))
    vectors, queries = np.split(samples, [20_000])
    expected_ids = find_nearest(metric, queries, vectors, 10)
    index = open_index(metric=metric)
    index.upsert(range(20_000), vectors)
    rebalance_counts = []

    def check_recall():
        """Return True after at least eight checks, between which rebalances ran three times."""
        rebalance_counts.append(get_task_counts(index)["rebalance"])
        assert compute_recall(index.search(queries).ids, expected_ids) > 0.93
        return len(rebalance_counts) >= 8 and len(set(rebalance_counts)) > 3

    wait_until(check_recall, timeout=120)


def test_target_holds_after_mass_deletes(open_index, worker_count):
    queries = make_topic_vectors(1000, 32, seed=1)
    index = open_index(workers=worker_count)
    index.upsert(range(80_000), make_topic_vectors(80_000, 32))
    for remaining_count in (50_000, 8000, 3000):
        index.delete(range(remaining_count, 80_000))
        for k in (10, 100):
            assert measure_recall(index, queries, k) > 0.95 - TOLERANCE


@pytest.mark.usefixtures("no_background_maintenance")
@pytest.mark.parametrize(("batch_size", "is_reopened"), [(6000, False), (6000, True), (250, False)])
def test_target_holds_for_queries_whose_topics_have_been_deleted(
    index_directory, open_index, batch_size, is_reopened
):
    queries = make_topic_vectors(4000, 48, seed=1)
    index = open_index(index_directory)
    index.upsert(range(30_000), make_topic_vectors(30_000, 48, in_order=True))
    index.search(queries[:1000])
    index.optimize()
    if is_reopened:
        index.close()
        index = open_index(index_directory)
    for start in range(0, 6000, batch_size):
        index.delete(range(start, start + batch_size))
        assert measure_recall(index, queries[1000:]) > 0.95 - TOLERANCE


@pytest.mark.parametrize("metric", METRICS)
def test_calibration_adapts_to_out_of_distribution_queries_and_still_serves_the_others(
    open_index, metric
):
    rng = np.random.default_rng(0)
    index = open_index(metric=metric)
    index.upsert(range(30_000), make_topic_vectors(30_000, 48))
    index.search(make_topic_vectors(1000, 48, seed=1))
    index.optimize()

    def make_unusual_queries():
        # Before the calibration, recall is only 0.015 lower, so a smaller sample could hide that.
        return (rng.standard_normal((4000, 48)) * np.linspace(0, 2, 48)).astype(np.float32)

    wait_until(lambda: measure_recall(index, make_unusual_queries()) > 0.945)
    assert measure_recall(index, make_unusual_queries()) > 0.95 - TOLERANCE
    assert measure_recall(index, make_topic_vectors(1000, 48, seed=2)) > 0.95 - TOLERANCE


def test_target_holds_after_reopening_without_a_new_calibration(index_directory, open_index):
    index = open_index(index_directory)
    index.upsert(range(20_000), make_topic_vectors(20_000, 32))
    index.optimize()
    estimated_recall = index.stats().estimated_recall
    index.close()
    index = open_index(index_directory)
    assert index.stats().estimated_recall == estimated_recall < 1
    assert measure_recall(index, make_topic_vectors(1000, 32, seed=1)) > 0.95 - TOLERANCE


@pytest.mark.usefixtures("no_background_maintenance")
def test_ranking_cells_by_dispersion_saves_entries_when_dispersions_differ(open_index):
    """Both measurements use the same cells and recall, because noise in either is worth 5%."""
    norms = np.random.default_rng(0).lognormal(0, 0.35, (21_000, 1)).astype(np.float32)
    samples = make_clustered_vectors(21_000, 96, cluster_count=300, separation=0.25) * norms
    vectors, queries = np.split(samples, [20_000])
    expected_ids = find_nearest("l2", queries, vectors, 10)
    index = open_index()
    index.upsert(range(20_000), vectors)
    index.optimize()

    def measure_cost_at_target():
        targets = (0.85, 0.92, 0.95, 0.97, 0.985)
        results = [index.search(queries, recall=target) for target in targets]
        recalls = [compute_recall(hits.ids, expected_ids) for hits in results]
        assert recalls[0] < 0.95 < recalls[-1]
        return np.interp(0.95, recalls, [hits.scanned.mean() for hits in results])

    assert compute_recall(index.search(queries).ids, expected_ids) > 0.95 - TOLERANCE
    tuned_cost = measure_cost_at_target()
    curve = index.tune(queries)
    fixed_nprobe_cost = np.interp(0.95, curve.recall, curve.scanned)
    model = get_ivf_index(index).recall_model
    unweighted_termination = model.termination._replace(spread_weight=0.0)
    replace_recall_model(index, model._replace(termination=unweighted_termination))
    assert tuned_cost < 0.9 * min(measure_cost_at_target(), fixed_nprobe_cost)
