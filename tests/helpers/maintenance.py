"""Test helpers that configure, observe and drive maintenance.

An index reads its configuration when it opens, so a test must configure it before that.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from helpers.internals import get_collection, get_ivf_index
from shardivf.ivf import kmeans, rebalance_policy
from shardivf.ivf.calibration import evaluator
from shardivf.ivf.deltas import CalibrationDelta
from shardivf.ivf.rebalance_policy import RebalancePlan
from shardivf.maintenance import config


def patch_maintenance_config(monkeypatch, **fields):
    """Replace `fields` of the configuration of indexes that open later. Calls accumulate."""
    patched_config = replace(config.get_default_config(), **fields)
    monkeypatch.setattr(config, "get_default_config", lambda: patched_config)


def disable_background_maintenance(monkeypatch):
    patch_maintenance_config(
        monkeypatch, is_background_enabled=False, manifest_delay_seconds=math.inf
    )


@pytest.fixture
def configure_maintenance(monkeypatch):
    """A function that takes fields of `MaintenanceConfig` as keyword arguments."""
    return partial(patch_maintenance_config, monkeypatch)


@pytest.fixture
def no_background_maintenance(monkeypatch):
    """The index and its files change only during calls."""
    disable_background_maintenance(monkeypatch)


@pytest.fixture
def randomized_maintenance(monkeypatch):
    """Give even small indexes many cells, and rebalance random cells after every request."""
    rng = np.random.default_rng(0)
    plan_optional_rebalance = rebalance_policy.plan_optional_rebalance

    def plan_random_rebalance(statistics, target, work_budget):
        plan = plan_optional_rebalance(statistics, target, work_budget)
        # This is called by both `is_due` and `run` of the task. Each call returns None with
        # probability 0.1, which ends the random rebalancing until the next request.
        if plan is not None or target.cell_count == 1 or rng.random() < 0.1:
            return plan
        cells = rng.permutation(np.flatnonzero(statistics.is_active)).astype(np.int32)
        return RebalancePlan(
            split_cells=cells[:1],
            child_counts=np.int32([2]),
            merge_cells=cells[1:-1][:1],
            recenter_cells=cells[2:4],
            reassign_cells=cells[4:6],
        )

    monkeypatch.setattr(rebalance_policy, "plan_optional_rebalance", plan_random_rebalance)
    monkeypatch.setattr(rebalance_policy, "SMALL_INDEX_ROW_COUNT", 40)
    monkeypatch.setattr(rebalance_policy, "MIN_RECORDS_PER_CELL", 4)
    monkeypatch.setattr(kmeans, "MAX_FLAT_CELL_COUNT", 64)
    monkeypatch.setattr(evaluator, "MIN_QUERY_COUNT", 8)
    patch_maintenance_config(
        monkeypatch,
        poll_interval_seconds=0.002,
        idle_after_seconds=0,
        shard_balancing_interval_seconds=0.02,
    )


def get_task_counts(index):
    """Return a `Counter` of how many times each maintenance task has completed, by name."""
    return get_collection(index).maintenance.task_run_counts


def is_maintenance_suspended(index):
    """Return whether the maintenance thread has no due task and no timer until a request."""
    return get_collection(index).maintenance.is_suspended


def run_on_writer_thread(index, function):
    return get_collection(index).maintenance._writer.run(function)


def apply_delta(index, delta):
    """Apply `delta` to the active IVF index."""
    run_on_writer_thread(index, partial(get_ivf_index(index).apply_delta, delta))


def replace_recall_model(index, recall_model):
    """Install `recall_model` in the active IVF index, as a calibration would."""
    ivf_index = get_ivf_index(index)
    drift_monitor = ivf_index.drift_monitor
    delta = CalibrationDelta(
        recall_model=recall_model,
        routing_statistics=ivf_index.routing_statistics,
        baseline=drift_monitor.baseline,
        row_count=len(index),
        drift_counters=drift_monitor.copy_counters(),
    )
    apply_delta(index, delta)


def run_rebalance_plan(index, plan, is_nlist_fixed=False):
    """Execute `plan` on the active IVF index, and propagate any exception."""
    service = get_collection(index).maintenance
    apply_plan = partial(
        service._rebalance_executor.apply_plan,
        get_ivf_index(index),
        plan,
        is_nlist_fixed,
        service._thread_pool,
    )
    run_on_writer_thread(index, apply_plan)


def run_retraining(index):
    """Retrain the active IVF index, whether or not that is due."""
    service = get_collection(index).maintenance
    retrain = partial(service._retraining.retrain_index, get_ivf_index(index), service._builder)
    service._thread.submit(retrain).get_result()


def record_calls(monkeypatch, owner, method_name, calls=None):
    """Wrap a method, and return `calls`, to which the arguments of each call are appended."""
    if calls is None:
        calls = []
    method = getattr(owner, method_name)

    def record_and_call(*arguments, **keywords):
        calls.append(arguments)
        return method(*arguments, **keywords)

    monkeypatch.setattr(owner, method_name, record_and_call)
    return calls


def upsert_in_batches(index, vectors, first_id=0, batch_size=1000):
    """Write `vectors` with consecutive ids, in calls too small to count as a bulk load."""
    for start in range(0, len(vectors), batch_size):
        batch = vectors[start : start + batch_size]
        index.upsert(first_id + start + np.arange(len(batch)), batch)
