"""The format-1 keys and positions under which an index is stored, and their validation."""

import contextlib
import math
from dataclasses import astuple, replace

import msgspec
import numpy as np
import pytest
from helpers.datasets import make_clustered_vectors
from helpers.internals import get_collection, get_ivf_index
from helpers.maintenance import apply_delta, disable_background_maintenance

import shardivf
from shardivf.common.filesystem import Directory
from shardivf.ivf.checkpoint import create_checkpoint, load_checkpoint, save_checkpoint
from shardivf.ivf.deltas import TuningDelta
from shardivf.ivf.parameters import TuningStage

pytestmark = pytest.mark.usefixtures("no_background_maintenance")


def get_checkpoint(index):
    collection = get_collection(index)
    return create_checkpoint(collection.store, collection.index_set)


def open_calibrated_index(directory):
    index = shardivf.open(directory)
    index.upsert(range(6000), make_clustered_vectors(6000, 8))
    return index


@pytest.fixture(scope="module")
def checkpoint():
    with pytest.MonkeyPatch.context() as monkeypatch:
        disable_background_maintenance(monkeypatch)
        with open_calibrated_index(None) as index:
            return get_checkpoint(index)


def save_and_load(path, checkpoint, **fields):
    with contextlib.closing(Directory(str(path))) as directory:
        save_checkpoint(directory, msgspec.structs.replace(checkpoint, **fields))
        return load_checkpoint(directory)


def test_every_value_is_stored_under_its_format_1_key_and_restored(index_directory):
    with open_calibrated_index(index_directory) as index:
        ivf_index = get_ivf_index(index)
        ivf_index.parameters = replace(ivf_index.parameters, fixed_nlist=7, nlist_factor=4.5)
        counters = ivf_index.counters
        counters.tuning_stage = TuningStage.COPIES
        counters.reassignment_budget = 11
        counters.writes_since_tuning = 12
        counters.centroid_changes = 13.5
        counters.created_cell_count = 14
        counters.writes_until_retraining = 15
        monitor = ivf_index.drift_monitor
        monitor.calibrated_row_count = 5999
        monitor.drift_score = 16
        monitor.reassigned_entry_count = 17
        monitor.unvalidated_fraction = 0.01
        monitor.budget_multiplier = 1.15
        statistics = ivf_index.statistics
        statistics.update_counts[0] = 21
        statistics.verified_update_counts[0] = 22
        statistics.reassignment_scores[0] = 0.5
        statistics.split_failed[0] = True
    with contextlib.closing(Directory(index_directory)) as directory:
        stored = load_checkpoint(directory)

    assert stored.parameters == {
        "copies": 1,
        "pinned": 7,
        "factor": 4.5,
        "plans_left": 2,
        "allowance": 11,
        "settled": 5999,
        "drift": 16,
        "unplanned": 12,
        "moved": 17,
        "unchecked": 0.01,
        "boost": 1.15,
        "ungrouped": 13.5,
        "created": 14,
        "renewable_in": 15,
    }
    first_cell = {key: column[0] for key, column in stored.cell_counters.items()}
    assert first_cell == {"changes": 21, "excused": 22, "doubt": 0.5, "stubborn": 1}
    model = ivf_index.recall_model
    termination = model.termination
    assert stored.recall_model == [
        [termination.gap_exponent, termination.spread_weight, termination.coarse_probe_factor],
        model.out_of_distribution_threshold,
        model.mean_list_size,
        model.budgets,
        model.initial_nprobes,
        model.miss_rates,
        model.miss_rate_bounds,
        model.query_budget_ratio,
    ]

    with shardivf.open(index_directory) as index:
        restored = get_ivf_index(index)
        assert restored.parameters == ivf_index.parameters
        assert astuple(restored.counters) == astuple(counters)
        assert restored.drift_monitor == monitor.copy_counters()
        assert restored.recall_model == model
        assert np.array_equal(restored.statistics.split_failed, statistics.split_failed)


def test_stale_copy_count_is_stored_inside_the_reassignment_score(index_directory):
    with open_calibrated_index(index_directory) as index:
        ivf_index = get_ivf_index(index)
        ivf_index.statistics.reassignment_scores[:] = 0.25
        parameters = replace(ivf_index.parameters, copies=2)
        apply_delta(index, TuningDelta(parameters, TuningStage.NLIST, len(index), 0))
        assert (get_checkpoint(index).cell_counters["doubt"] == 1000.25).all()
    with shardivf.open(index_directory) as index:
        statistics = get_ivf_index(index).statistics
        assert statistics.has_stale_copy_count.all()
        assert (statistics.reassignment_scores == 0.25).all()


def test_values_that_the_first_releases_did_not_write_may_be_absent(tmp_path, checkpoint):
    parameters = dict(checkpoint.parameters)
    del parameters["created"]
    del parameters["renewable_in"]
    recall_model = checkpoint.recall_model[:7]
    save_and_load(tmp_path, checkpoint, parameters=parameters, recall_model=recall_model)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("copies", 0),
        ("copies", 2),
        ("copies", 1.0),
        ("pinned", -1),
        ("factor", 0.5),
        ("factor", 1001),
        ("plans_left", 4),
        ("plans_left", True),
        ("allowance", 2**62),
        ("settled", "1"),
        ("drift", 0.5),
        ("unplanned", -1),
        ("moved", None),
        ("unchecked", math.nan),
        ("boost", 0.9),
        ("ungrouped", math.inf),
        ("created", -1),
        ("renewable_in", 1.5),
        ("unknown", 0),
    ],
)
def test_invalid_parameter_is_rejected(tmp_path, checkpoint, key, value):
    with pytest.raises(shardivf.CorruptionError):
        save_and_load(tmp_path, checkpoint, parameters=checkpoint.parameters | {key: value})


@pytest.mark.parametrize(
    ("position", "value"),
    [
        (0, [4.1, 0.0, 2.0]),
        (0, [4.0, 0.0, 2.0, 1.0]),
        (1, 1),
        (2, 0.0),
        (3, []),
        (4, "text"),
        (6, [[0.1]]),
        (7, 0.5),
    ],
)
def test_invalid_recall_model_is_rejected(tmp_path, checkpoint, position, value):
    recall_model = list(checkpoint.recall_model)
    recall_model[position] = value
    with pytest.raises(shardivf.CorruptionError):
        save_and_load(tmp_path, checkpoint, recall_model=recall_model)


def test_cell_counters_must_have_exactly_the_four_keys(tmp_path, checkpoint):
    columns = checkpoint.cell_counters
    with_extra_key = columns | {"unknown": columns["doubt"]}
    with_missing_key = {key: columns[key] for key in ("changes", "excused", "doubt")}
    for cell_counters in (with_extra_key, with_missing_key):
        with pytest.raises(shardivf.CorruptionError):
            save_and_load(tmp_path, checkpoint, cell_counters=cell_counters)
