"""The counters and conditions that make tuning and rebuilding due."""

import pytest

from shardivf.ivf.calibration.drift_monitor import DriftMonitor, WriteImpact
from shardivf.ivf.parameters import (
    IndexParameters,
    MaintenanceCounters,
    TuningStage,
    get_max_reassignment_budget,
)


def test_writes_refill_reassignment_budget_and_restart_tuning():
    counters = MaintenanceCounters(tuning_stage=TuningStage.DONE)
    counters.record_write(changed_row_count=100, drift_score=100, row_count=1000)
    assert 0 < counters.reassignment_budget < get_max_reassignment_budget(1000)
    assert counters.tuning_stage is TuningStage.DONE
    counters.record_write(changed_row_count=10**6, drift_score=10**6, row_count=1000)
    assert counters.reassignment_budget == get_max_reassignment_budget(1000)
    assert counters.tuning_stage is TuningStage.NLIST


def test_drift_ratio_uses_current_row_count_after_index_shrinks():
    monitor = DriftMonitor(calibrated_row_count=1000)
    monitor.record_write(WriteImpact(drift_score=100))
    assert monitor.get_drift_ratio(500) == 0.2


def test_growth_restarts_tuning_whenever_row_count_doubles():
    counters = MaintenanceCounters(tuning_stage=TuningStage.DONE)
    restart_row_counts = []
    for row_count in range(11_000, 100_000, 1000):
        counters.record_write(changed_row_count=1000, drift_score=1000, row_count=row_count)
        if counters.tuning_stage is TuningStage.NLIST:
            restart_row_counts.append(row_count)
        counters.tuning_stage = TuningStage.DONE
    assert restart_row_counts == [20_000, 40_000, 80_000]


@pytest.mark.parametrize(
    ("row_count", "current_nlist", "fixed_nlist", "requested_nlist", "expected"),
    [
        pytest.param(30_000, 400, None, None, False, id="threefold-growth"),
        pytest.param(40_000, 400, None, None, True, id="fourfold-growth"),
        pytest.param(5000, 1, None, None, True, id="outgrown-single-cell"),
        pytest.param(100, 400, None, None, True, id="too-few-rows-for-nlist"),
        pytest.param(10_000, 400, None, 77, True, id="different-requested-nlist"),
        pytest.param(10, 77, 77, 77, False, id="unchanged-fixed-nlist"),
    ],
)
def test_rebuild_is_needed_only_for_bulk_growth_or_different_nlist(
    row_count, current_nlist, fixed_nlist, requested_nlist, expected
):
    parameters = IndexParameters(fixed_nlist=fixed_nlist)
    target = parameters.get_cell_count_target(row_count, current_nlist, requested_nlist)
    needs_rebuild = parameters.needs_rebuild(
        target, current_nlist, calibrated_row_count=10_000, has_splittable_cell=True
    )
    assert needs_rebuild == expected
