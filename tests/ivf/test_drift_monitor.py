"""When the recall model counts as stale, and what that does to searches and to writers."""

import math
from pathlib import Path

import numpy as np
import pytest
from helpers.datasets import compute_distances, make_clustered_vectors, make_topic_vectors
from helpers.internals import get_ivf_index
from helpers.maintenance import get_task_counts

from shardivf.ivf.calibration.drift_monitor import (
    DriftMonitor,
    QueryDriftMonitor,
    StalenessReason,
    WriteImpact,
)
from shardivf.ivf.calibration.query_log import QueryLog
from shardivf.ivf.calibration.sample_query_results import pack_canaries
from shardivf.ivf.parameters import TuningStage
from shardivf.ivf.space import VectorSpace
from shardivf.maintenance.calibration import STALENESS_LIMITS
from shardivf.maintenance.service import MaintenanceService
from shardivf.maintenance.task import Priority
from shardivf_workers.kernels.index.ground_truth import mark_near_canaries

RECALL_MODEL = object()
BASELINE = object()
QUERY = make_topic_vectors(30, 32, seed=1)[0]


def get_reason(monitor, priority, recall_model=RECALL_MODEL):
    return monitor.get_staleness_reason(recall_model, 1000, 1, STALENESS_LIMITS[priority])


@pytest.mark.parametrize("metric", ["l2", "cosine", "ip"])
def test_records_pass_the_thresholds_of_the_canaries_that_they_are_near(metric):
    space = VectorSpace(21, metric)
    canaries = make_clustered_vectors(37, 21)
    records = make_clustered_vectors(203, 21, seed=1)
    distances = compute_distances(metric, records, canaries)
    kth_distances = np.sort(distances, axis=0)[20:22].mean(axis=0)
    packed = pack_canaries(space.metric, space.normalize_for_clustering(canaries), kth_distances)
    masks = np.empty((203, 3), np.int64)
    mark_near_canaries(packed, space.metric, records, masks)
    block_indices, bit_indices = np.divmod(np.arange(37), 16)
    is_near = (masks[:, block_indices] >> bit_indices) & 1
    assert (is_near <= (distances < kth_distances)).all()
    assert is_near.sum() >= 0.99 * 21 * 37


@pytest.mark.parametrize(
    ("fields", "highest_priority", "expected_reason"),
    [
        ({"drift_score": 501}, Priority.WRITE_STALL, StalenessReason.WRITE_DRIFT),
        ({"drift_score": 500}, Priority.LOW, StalenessReason.WRITE_DRIFT),
        ({"drift_score": 21}, Priority.IDLE, StalenessReason.WRITE_DRIFT),
        (
            {"drift_score": 1, "baseline": None},
            Priority.HIGH,
            StalenessReason.WRITE_WITHOUT_BASELINE,
        ),
        ({"budget_multiplier": 1024}, Priority.HIGH, StalenessReason.BUDGET_MULTIPLIER),
        ({"budget_multiplier": 1.15}, Priority.IDLE, StalenessReason.BUDGET_MULTIPLIER),
        ({"reassigned_entry_count": 10**6}, Priority.HIGH, StalenessReason.REASSIGNMENTS),
        ({"reassigned_entry_count": 1501}, Priority.LOW, StalenessReason.REASSIGNMENTS),
    ],
)
def test_each_limit_makes_the_model_stale_from_its_priority_on(
    fields, highest_priority, expected_reason
):
    monitor = DriftMonitor(**{"calibrated_row_count": 1000, "baseline": BASELINE, **fields})
    for priority in Priority:
        if priority < highest_priority:
            assert get_reason(monitor, priority) is None
        else:
            assert get_reason(monitor, priority) == expected_reason


def test_unchanged_index_is_stale_only_without_a_model():
    monitor = DriftMonitor(calibrated_row_count=1000)
    assert get_reason(monitor, Priority.IDLE) is None
    assert get_reason(monitor, Priority.WRITE_STALL, None) == StalenessReason.NO_MODEL


def test_invalidation_during_a_calibration_outlasts_that_calibration():
    monitor = DriftMonitor(calibrated_row_count=1000)
    alarm = WriteImpact(3, StalenessReason.CANARY_ALARM)
    monitor.record_write(alarm)
    drift_counters = monitor.copy_counters()
    monitor.record_write(alarm)
    monitor.record_calibration(BASELINE, 1000, drift_counters)
    assert monitor.drift_score == 3
    assert get_reason(monitor, Priority.WRITE_STALL) == StalenessReason.CANARY_ALARM
    assert monitor.get_budget_margin(1000) == math.inf

    monitor.record_calibration(BASELINE, 1000, monitor.copy_counters())
    assert get_reason(monitor, Priority.IDLE) is None
    assert monitor.get_budget_margin(1000) == 1


def test_query_review_has_a_timer_only_while_new_queries_are_unreviewed():
    now = 100.0
    query_log = QueryLog()
    monitor = QueryDriftMonitor(query_log, lambda: now)
    queries = make_clustered_vectors(1024, 4)

    def get_centroid_distances(batch):
        return np.linalg.norm(batch, axis=1)

    query_log.record_queries(queries)
    query_log.capture_calibration_queries()
    monitor.record_calibration(start_time=98.0)
    assert monitor.get_next_review_time() == math.inf

    # A calibration of 2 s may take a third of the time.
    query_log.record_queries(queries[:200])
    assert monitor.get_next_review_time() == 106
    now = 106.0
    assert not monitor.review_queries(get_centroid_distances, is_foreground=False)
    assert monitor.get_next_review_time() == math.inf

    query_log.record_queries(3 * queries[:200])
    assert not monitor.review_queries(get_centroid_distances, is_foreground=False)
    now = monitor.get_next_review_time()
    assert now == 106.5
    assert monitor.review_queries(get_centroid_distances, is_foreground=False)


@pytest.fixture
def calibrated_index(no_background_maintenance, index_directory, open_index):
    index = open_index(index_directory, metric="ip", copies=1)
    index.upsert(range(10_000), make_topic_vectors(10_000, 32))
    index.optimize()
    assert index.search(QUERY).scanned < 5000
    return index


def is_calibrated_in_this_process(index):
    return get_ivf_index(index).drift_monitor.baseline is not None


@pytest.mark.parametrize("is_reopened", [False, True])
@pytest.mark.parametrize(
    "reason", [StalenessReason.CANARY_ALARM, StalenessReason.INNER_PRODUCT_WRITE_WITHOUT_BASELINE]
)
def test_invalidated_model_is_unused_until_a_writer_or_an_open_waits_for_a_calibration(
    calibrated_index, index_directory, open_index, monkeypatch, reason, is_reopened
):
    index = calibrated_index
    with monkeypatch.context() as patch:
        patch.setattr(MaintenanceService, "get_write_stall", lambda _: None)
        if reason == StalenessReason.CANARY_ALARM:
            index.upsert(range(10_000, 10_030), 100 * make_clustered_vectors(30, 32, separation=1))
        else:
            index.close()
            index = open_index(index_directory)
            assert not is_calibrated_in_this_process(index)
            index.delete(1)
    limits = STALENESS_LIMITS[Priority.WRITE_STALL]
    assert get_ivf_index(index).get_staleness_reason(len(index), limits) == reason
    assert get_ivf_index(index).drift_monitor.drift_score <= 30
    assert index.search(QUERY).scanned == len(index)

    if is_reopened:
        index.close()
        index = open_index(index_directory)
        assert is_calibrated_in_this_process(index)
    else:
        initial_counts = get_task_counts(index)
        index.delete(2)
        assert (get_task_counts(index) - initial_counts)["calibration"] == 1
    assert get_ivf_index(index).get_staleness_reason(len(index), limits) is None
    assert get_ivf_index(index).counters.tuning_stage == TuningStage.NLIST


def test_opening_calibrates_if_one_write_is_newer_than_the_checkpoint(
    calibrated_index, index_directory, open_index
):
    calibrated_index.close()
    checkpoint_path = Path(index_directory, "checkpoint")
    old_checkpoint = checkpoint_path.read_bytes()
    with open_index(index_directory) as index:
        assert not is_calibrated_in_this_process(index)
        index.delete(1)
    checkpoint_path.write_bytes(old_checkpoint)
    index = open_index(index_directory)
    assert is_calibrated_in_this_process(index)
    assert get_ivf_index(index).counters.tuning_stage == TuningStage.DONE
