"""Maintenance adapts the cells to the data without being asked, and then stops."""

import math
import time

import numpy as np
import pytest
from helpers.datasets import (
    compute_distances,
    compute_recall,
    find_nearest,
    make_clustered_vectors,
    make_topic_vectors,
)
from helpers.internals import get_ivf_index
from helpers.maintenance import (
    apply_delta,
    get_task_counts,
    is_maintenance_suspended,
    record_calls,
    run_rebalance_plan,
    upsert_in_batches,
)
from helpers.processes import wait_until

from shardivf.common.executor import WriterExecutor
from shardivf.ivf import kmeans
from shardivf.ivf.builder import IndexBuilder
from shardivf.ivf.calibration.query_log import QueryLog
from shardivf.ivf.deltas import TuningRestartDelta
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.ivf.rebalance_policy import RebalancePlan
from shardivf.maintenance.parameter_tuning import TuningTask
from shardivf.maintenance.rebalancing import RebalanceExecutor
from shardivf.maintenance.scheduler import MaintenanceScheduler
from shardivf.maintenance.service import MaintenanceService


def measure_search_cost(index, queries):
    """Return the mean number of entries scanned at a recall of 0.95."""
    curve = index.tune(queries)
    return np.interp(0.95, curve.recall, curve.scanned)


def test_rebalancing_makes_nlist_follow_the_row_count_up_and_down(
    open_index, worker_count, configure_maintenance, monkeypatch
):
    configure_maintenance(retraining_split_ratio=math.inf)
    vectors = make_clustered_vectors(60_000, 8)
    index = open_index(workers=worker_count)
    index.upsert(range(6000), vectors[:6000])
    monkeypatch.delattr(IndexBuilder, "install_index")
    upsert_in_batches(index, vectors[6000:], first_id=6000)
    wait_until(lambda: index.stats().nlist > 1.7 * 60_000**0.5)
    index.delete(range(6000, 60_000))
    wait_until(lambda: index.stats().nlist < 4.5 * 6000**0.5)
    queries = vectors[-500:]
    expected_ids = find_nearest("l2", queries, vectors[:6000], 10)
    assert compute_recall(index.search(queries).ids, expected_ids) > 0.94


@pytest.mark.parametrize("nlist", [None, 500])
def test_cells_after_drift_are_as_good_as_those_of_a_new_index(open_index, nlist):
    vectors = make_topic_vectors(60_000, 32, in_order=True)
    queries = make_topic_vectors(60_000, 32, seed=1, in_order=True)[40_000::20]
    drifted_index = open_index(copies=1, nlist=nlist)
    new_index = open_index(copies=1, nlist=nlist)
    for start in range(0, 60_000, 2000):
        drifted_index.upsert(range(start, start + 2000), vectors[start : start + 2000])
        drifted_index.delete(range(max(start - 20_000, 0), max(start - 18_000, 0)))
    new_index.upsert(range(40_000, 60_000), vectors[40_000:])
    drifted_index.optimize()
    new_index.optimize()
    new_cost = measure_search_cost(new_index, queries)
    assert measure_search_cost(drifted_index, queries) < 1.2 * new_cost
    if nlist is None:
        assert drifted_index.stats().nlist == pytest.approx(new_index.stats().nlist, rel=0.35)
    else:
        assert drifted_index.stats().nlist == new_index.stats().nlist == nlist


@pytest.mark.parametrize("metric", ["l2", "cosine", "ip"])
def test_optimize_leaves_records_in_their_nearest_cell_and_no_long_list(open_index, metric):
    dense_center = make_clustered_vectors(1, 24, seed=3)
    dense_vectors = dense_center + 0.05 * make_clustered_vectors(20_000, 24, seed=2)
    vectors = np.vstack([make_clustered_vectors(20_000, 24), dense_vectors])
    index = open_index(metric=metric, copies=1)
    upsert_in_batches(index, vectors, batch_size=5000)
    index.optimize()
    sizes = index.stats().cell_sizes
    assignment_metric = "l2" if metric == "ip" else metric
    nearest_cells = find_nearest(assignment_metric, vectors, index.centroids(), 1)[:, 0]
    expected_sizes = np.bincount(nearest_cells, minlength=len(sizes))
    assert sizes.mean() / 10 < sizes.min() <= sizes.max() <= 4 * sizes.mean()
    assert abs(sizes - expected_sizes).sum() < 0.02 * len(vectors)


def test_writer_that_is_faster_than_rebalancing_waits_for_it(open_index, monkeypatch):
    index = open_index(copies=1)
    index.upsert(range(20_000), make_clustered_vectors(20_000, 8))
    apply_plan = RebalanceExecutor.apply_plan

    def apply_plan_slowly(*arguments):
        time.sleep(0.05)
        apply_plan(*arguments)

    monkeypatch.setattr(RebalanceExecutor, "apply_plan", apply_plan_slowly)
    for batch_number in range(1, 6):
        ids = np.arange(3000) + 10**5 * batch_number
        index.upsert(ids, 100 * batch_number + make_clustered_vectors(3000, 8))
        assert index.stats().cell_sizes.max() < 2000


DATA_GENERATORS = {
    "ordinary": lambda: make_topic_vectors(8000, 40),
    "identical": lambda: np.ones((8000, 40)),
    "half identical": lambda: np.where(
        np.arange(8000)[:, None] % 2, 1, make_topic_vectors(8000, 40)
    ),
    "50 distinct": lambda: make_clustered_vectors(50, 40)[np.arange(8000) % 50],
    "within rounding": lambda: 1e6 + np.random.default_rng(0).integers(2, size=(8000, 40)) / 16,
    "norms over ten decades": lambda: (
        make_topic_vectors(8000, 40) * np.logspace(-5, 5, 8000)[:, None]
    ),
}


@pytest.mark.parametrize("data_name", DATA_GENERATORS)
@pytest.mark.parametrize(
    "options", [{}, {"nlist": 150, "metric": "cosine"}], ids=["automatic", "fixed"]
)
def test_rebalancing_terminates(open_index, data_name, options):
    vectors = DATA_GENERATORS[data_name]().astype(np.float32)
    index = open_index(**options)
    upsert_in_batches(index, vectors, batch_size=1500)
    index.optimize()
    rebalance_count = get_task_counts(index)["rebalance"]
    index.optimize()
    assert get_task_counts(index)["rebalance"] == rebalance_count
    assert np.mean(index.search(vectors[::16], 1).distances < 1e-9) > 0.95


def test_background_maintenance_finishes_all_rebalancing_and_sleeps(open_index):
    index = open_index()
    index.upsert(range(20_000), make_topic_vectors(20_000, 24))
    wait_until(lambda: is_maintenance_suspended(index), timeout=60)
    rebalance_count = get_task_counts(index)["rebalance"]
    assert rebalance_count > 0
    index.optimize()
    assert get_task_counts(index)["rebalance"] == rebalance_count


def test_maintenance_sleeps_after_searches_and_wakes_for_new_queries(open_index, worker_count):
    index = open_index(workers=worker_count)
    index.upsert(range(6000), make_clustered_vectors(6000, 8))
    index.optimize()
    wait_until(lambda: is_maintenance_suspended(index), timeout=60)
    initial_counts = get_task_counts(index)
    index.search(make_clustered_vectors(500, 8, seed=1))
    wait_until(lambda: is_maintenance_suspended(index), timeout=60)
    new_counts = get_task_counts(index) - initial_counts
    assert new_counts["calibration"] == 1
    assert (new_counts["shard_balancing"] > 0) == (worker_count > 1)


def test_maintenance_wakes_for_queries_that_a_long_search_logs(open_index, monkeypatch):
    index = open_index()
    index.upsert(range(6000), make_clustered_vectors(6000, 8))
    index.optimize()
    record_queries = QueryLog.record_queries

    def record_once_maintenance_sleeps(query_log, queries):
        wait_until(lambda: is_maintenance_suspended(index), timeout=60)
        record_queries(query_log, queries)

    wait_until(lambda: is_maintenance_suspended(index), timeout=60)
    initial_count = get_task_counts(index)["calibration"]
    monkeypatch.setattr(QueryLog, "record_queries", record_once_maintenance_sleeps)
    index.search(make_clustered_vectors(500, 8, seed=1))
    wait_until(lambda: get_task_counts(index)["calibration"] > initial_count, timeout=60)


def test_no_background_task_runs_between_the_steps_of_optimize(
    open_index, configure_maintenance, monkeypatch
):
    configure_maintenance(idle_after_seconds=1000)
    index = open_index()
    index.upsert(range(20_000), make_topic_vectors(20_000, 24))
    foreground_flags = []
    run_next_task = MaintenanceScheduler.run_next_task

    def record_and_run(scheduler, lowest_priority, is_foreground):
        foreground_flags.append(is_foreground)
        return run_next_task(scheduler, lowest_priority, is_foreground)

    monkeypatch.setattr(MaintenanceScheduler, "run_next_task", record_and_run)
    apply_delta(index, TuningRestartDelta())
    index.optimize()
    flags_during_optimize = np.trim_zeros(np.array(foreground_flags))
    assert len(flags_during_optimize) > 2
    assert flags_during_optimize.all()


@pytest.mark.usefixtures("no_background_maintenance")
@pytest.mark.parametrize(
    ("max_refined_row_count", "budget_per_record", "is_refined"),
    [(100_000, 20, True), (10_000, 20, False), (100_000, 5, False)],
    ids=["small index", "large index", "low budget"],
)
def test_only_refinement_recenters_cells_for_shifts_within_sampling_noise(
    open_index, configure_maintenance, max_refined_row_count, budget_per_record, is_refined
):
    configure_maintenance(max_refined_row_count=max_refined_row_count)
    index = open_index(nlist=100, copies=1)
    index.upsert(range(20_000), make_clustered_vectors(20_000, 32, cluster_count=100))
    index.optimize()
    index.upsert(range(20_000, 22_000), make_clustered_vectors(2000, 32, seed=1, cluster_count=100))
    initial_centroids = index.centroids()
    index.upsert(range(22_000, 22_100), np.tile(initial_centroids[0] + 0.7, (100, 1)))
    ivf_index = get_ivf_index(index)
    ivf_index.counters.reassignment_budget = 22_100 * budget_per_record
    plan = RebalancePlan(recenter_cells=ivf_index.active_cells)
    run_rebalance_plan(index, plan, is_nlist_fixed=True)
    has_moved = (index.centroids() != initial_centroids).any(axis=1)
    assert has_moved[0]
    if is_refined:
        assert has_moved.mean() > 0.9
    else:
        assert has_moved.mean() < 0.1


def test_task_that_fails_on_an_idle_index_is_retried(
    open_index, configure_maintenance, monkeypatch, caplog
):
    configure_maintenance(retry_seconds=0.05, idle_after_seconds=0)

    def raise_error(*_):
        raise ZeroDivisionError

    monkeypatch.setattr(TuningTask, "run", raise_error)
    attempts = record_calls(monkeypatch, TuningTask, "run")
    open_index().upsert(range(6000), make_clustered_vectors(6000, 8))
    wait_until(lambda: len(attempts) > 2, timeout=10)
    assert "will be retried" in caplog.text


def test_first_writes_during_installation_of_fixed_centroids_are_indexed_once(
    index_directory, open_index, monkeypatch
):
    index = open_index(index_directory)
    found_ids = []
    run_on_writer = WriterExecutor.run
    created_indexes = record_calls(monkeypatch, IvfIndexSet, "create_pending_index")

    def run_and_then_write(writer, task):
        result = run_on_writer(writer, task)
        if created_indexes:
            record_id = len(found_ids)
            index.upsert(record_id, [record_id, 0])
            found_ids.append(index.search([0, 0], 100).ids.tolist())
        return result

    # These writes come from the maintenance thread, which must not wait for itself.
    monkeypatch.setattr(MaintenanceService, "get_write_stall", lambda _: None)
    monkeypatch.setattr(WriterExecutor, "run", run_and_then_write)
    open_index(index_directory, centroids=[[0, 0], [9, 9]])
    monkeypatch.undo()
    assert found_ids
    assert found_ids == [list(range(count + 1)) for count in range(len(found_ids))]
    assert index.search([0, 0], nprobe=2).scanned == len(index)


def test_tuning_adds_copies_where_they_help_and_writes_update_every_copy(open_index, worker_count):
    vectors = make_clustered_vectors(40_000, 24, cluster_count=1)
    queries = make_clustered_vectors(500, 24, seed=1, cluster_count=1)
    index = open_index(workers=worker_count)
    single_copy_index = open_index(copies=1)
    for handle in (index, single_copy_index):
        handle.upsert(range(40_000), vectors)
        handle.optimize()
    stats = index.stats()
    hits = index.search(queries, 100)
    assert 40_000 < 40_000 * stats.copies == stats.cell_sizes.sum()
    single_copy_cost = single_copy_index.search(queries).scanned.mean()
    assert index.search(queries).scanned.mean() < 0.9 * single_copy_cost
    assert {len(set(ids)) for ids in hits.ids.tolist()} == {100}

    deleted_ids = np.unique(hits.ids[:50])
    moved_ids = np.setdiff1d(hits.ids[50:100], deleted_ids)
    index.delete(deleted_ids)
    index.upsert(moved_ids, vectors[moved_ids] + 1000)
    found_ids = index.search(queries, 100, nprobe=10**6).ids
    assert not np.isin(found_ids, np.concatenate([deleted_ids, moved_ids])).any()
    assert len(index) == 40_000 - len(deleted_ids)
    assert index.stats().cell_sizes.sum() == stats.copies * len(index)


def test_low_dimensional_data_gets_no_extra_copies(open_index):
    index = open_index()
    index.upsert(range(30_000), make_clustered_vectors(30_000, 4))
    index.optimize()
    assert index.stats().copies == 1


def test_two_level_routing_stays_accurate_when_the_data_moves(open_index, monkeypatch):
    monkeypatch.setattr(kmeans, "MAX_FLAT_CELL_COUNT", 200)
    index = open_index(nlist=1500)
    vectors = make_clustered_vectors(30_000, 6) + 500
    index.upsert(range(30_000), vectors - 500)
    upsert_in_batches(index, vectors, batch_size=3000)
    index.optimize()
    plans = [index.explain(query, 1, nprobe=1) for query in vectors[:200]]
    probed_cells = [plan.cells[0] for plan in plans]
    nearest_cells = compute_distances("l2", vectors[:200], index.centroids()).argmin(axis=1)
    assert np.mean(probed_cells == nearest_cells) > 0.98
    assert np.mean([plan.centroid_comparisons for plan in plans]) < 1200


def test_workers_are_balanced_by_how_often_their_cells_are_probed(open_index):
    vectors = make_clustered_vectors(30_000, 4)
    index = open_index(workers=2)
    index.upsert(range(30_000), vectors)
    index.optimize()

    def measure_second_worker_fraction(queries):
        return np.mean([np.mean(index.explain(query, 1, nprobe=1).workers) for query in queries])

    queries = np.array([query for query in vectors[:6000] if index.explain(query).workers == [0]])
    assert measure_second_worker_fraction(queries) < 0.05
    index.search(queries[-1000:])
    wait_until(lambda: measure_second_worker_fraction(queries[::5]) > 0.25)
    wait_until(lambda: max(worker.entries for worker in index.stats().workers) < 0.56 * 30_000)
    assert measure_second_worker_fraction(queries[::5]) > 0.25


def test_requested_nlist_is_restored_after_one_that_was_too_large(index_directory, open_index):
    open_index(index_directory, nlist=20).upsert(range(6000), make_clustered_vectors(6000, 8))
    open_index(index_directory, nlist=10_000).optimize()
    assert open_index(index_directory, nlist=20).stats().nlist == 20
