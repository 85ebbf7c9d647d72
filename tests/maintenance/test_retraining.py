"""An index whose cells mostly came from splits is trained again."""

import threading

import pytest
from helpers.datasets import (
    compute_recall,
    find_nearest,
    make_clustered_vectors,
    make_topic_vectors,
)
from helpers.internals import get_ivf_index
from helpers.maintenance import get_task_counts, record_calls, run_retraining, upsert_in_batches
from helpers.processes import wait_until

from shardivf.ivf.builder import IndexBuilder
from shardivf.ivf.parameters import TuningStage
from shardivf.maintenance.parameter_tuning import TuningTask
from shardivf.maintenance.rebalancing import RebalanceExecutor
from shardivf.maintenance.retraining import RetrainingTask
from shardivf.maintenance.service import MaintenanceService


@pytest.fixture
def retraining_outcomes(monkeypatch):
    """A list with True for each retraining that completed, and False for each cancelled one."""
    outcomes = []
    retrain_index = RetrainingTask.retrain_index

    def retrain_and_record(*arguments):
        is_complete = retrain_index(*arguments)
        outcomes.append(is_complete)
        return is_complete

    monkeypatch.setattr(RetrainingTask, "retrain_index", retrain_and_record)
    return outcomes


def grow_by_splits(index, vectors):
    index.upsert(range(4200), vectors[:4200])
    upsert_in_batches(index, vectors[4200:], first_id=4200)


def test_cells_that_came_from_splits_are_retrained_once(
    open_index, worker_count, retraining_outcomes
):
    vectors = make_topic_vectors(40_000, 16)
    queries = make_topic_vectors(300, 16, seed=1)
    index = open_index(workers=worker_count)
    grow_by_splits(index, vectors)
    index.optimize()
    index.optimize()
    assert retraining_outcomes.count(True) == 1
    expected_ids = find_nearest("l2", queries, vectors, 10)
    assert compute_recall(index.search(queries).ids, expected_ids) > 0.94


@pytest.mark.usefixtures("no_background_maintenance")
def test_retraining_keeps_the_write_count_since_tuning(open_index):
    index = open_index()
    index.upsert(range(6000), make_clustered_vectors(6000, 8))
    index.upsert(range(6000, 7000), make_clustered_vectors(1000, 8, seed=1))
    old_index = get_ivf_index(index)
    run_retraining(index)
    new_index = get_ivf_index(index)
    assert new_index is not old_index
    assert new_index.counters.tuning_stage == TuningStage.NLIST
    assert new_index.counters.writes_since_tuning == old_index.counters.writes_since_tuning >= 1000


@pytest.mark.usefixtures("no_background_maintenance")
@pytest.mark.parametrize("tuning_stage", [TuningStage.DONE, TuningStage.NLIST])
def test_retraining_follows_one_tuning_and_precedes_any_rebalance(
    open_index, monkeypatch, tuning_stage
):
    index = open_index()
    grow_by_splits(index, make_topic_vectors(20_000, 16))
    counters = get_ivf_index(index).counters
    counters.tuning_stage = tuning_stage
    counters.writes_since_tuning = 8000
    calls = record_calls(monkeypatch, TuningTask, "run")
    record_calls(monkeypatch, RetrainingTask, "run", calls)
    record_calls(monkeypatch, RebalanceExecutor, "apply_plan", calls)
    index.optimize()
    assert [type(arguments[0]) for arguments in calls[:2]] == [TuningTask, RetrainingTask]


@pytest.mark.usefixtures("no_background_maintenance")
def test_reopening_neither_forgets_a_due_retraining_nor_repeats_it(
    index_directory, open_index, retraining_outcomes
):
    index = open_index(index_directory)
    grow_by_splits(index, make_topic_vectors(20_000, 16))
    for _ in range(2):
        get_ivf_index(index).counters.created_cell_count = 10**6
        index.close()
        index = open_index(index_directory)
        index.optimize()
        assert retraining_outcomes == [True]
    assert get_ivf_index(index).counters.created_cell_count >= 10**6


@pytest.mark.usefixtures("no_background_maintenance")
def test_rebalancing_takes_over_after_a_retraining_fails(open_index, monkeypatch):
    index = open_index()
    grow_by_splits(index, make_topic_vectors(20_000, 16))
    get_ivf_index(index).counters.created_cell_count = 10**6

    def raise_error(*_):
        raise ZeroDivisionError

    monkeypatch.setattr(IndexBuilder, "install_index", raise_error)
    with pytest.raises(ZeroDivisionError):
        index.optimize()
    initial_counts = get_task_counts(index)
    index.optimize()
    new_counts = get_task_counts(index) - initial_counts
    assert new_counts["retraining"] == 0
    assert new_counts["rebalance"] > 0


@pytest.mark.usefixtures("no_background_maintenance")
def test_failed_retraining_is_retried_after_reopening(index_directory, open_index, monkeypatch):
    index = open_index(index_directory)
    grow_by_splits(index, make_topic_vectors(20_000, 16))
    get_ivf_index(index).counters.created_cell_count = 10**6

    def raise_error(*_):
        raise ZeroDivisionError

    with monkeypatch.context() as patch:
        patch.setattr(IndexBuilder, "install_index", raise_error)
        with pytest.raises(ZeroDivisionError):
            index.optimize()
        index.optimize()
        index.close()
    index = open_index(index_directory)
    index.optimize()
    assert get_task_counts(index)["retraining"] == 1


def test_background_retraining_is_cancelled_for_a_caller_and_loses_no_write(
    open_index, retraining_outcomes, monkeypatch
):
    is_retraining_blocked = threading.Event()
    is_optimize_queued = threading.Event()
    throttle_build = RetrainingTask.throttle_build
    run_next_task = MaintenanceService.run_next_task

    def block_until_optimize(task):
        # A retraining that starts during the load must not block the writes that follow.
        if len(index) >= len(vectors):
            is_retraining_blocked.set()
            assert is_optimize_queued.wait(60)
        throttle_build(task)

    def queue_task_and_signal(service):
        future = run_next_task(service)
        is_optimize_queued.set()
        return future

    monkeypatch.setattr(RetrainingTask, "throttle_build", block_until_optimize)
    monkeypatch.setattr(MaintenanceService, "run_next_task", queue_task_and_signal)
    vectors = make_topic_vectors(40_000, 16)
    index = open_index()
    grow_by_splits(index, vectors)
    wait_until(is_retraining_blocked.is_set)
    index.upsert(10**6, vectors[0] + 0.01)
    index.delete(0)
    index.optimize()
    assert retraining_outcomes[0] is False
    assert retraining_outcomes[-1] is True
    assert index.search(vectors[0], 1).ids.tolist() == [10**6]
