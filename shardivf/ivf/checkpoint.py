"""Converting an index to a checkpoint, and a checkpoint and the later writes to a build spec.

The keys and positions in this module are those of format 1, and must not change.
"""

import contextlib
import logging
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from shardivf.common.filesystem import TEMPORARY_SUFFIX, Directory, translate_storage_errors
from shardivf.errors import CorruptionError, StorageError
from shardivf.ivf import rebalance_policy
from shardivf.ivf.build_spec import CellCounters, IndexBuildSpec
from shardivf.ivf.calibration.drift_monitor import DriftMonitor, StalenessReason, WriteImpact
from shardivf.ivf.calibration.recall_model import RecallModel, TerminationParameters
from shardivf.ivf.calibration.termination_tuning import is_on_tuning_grid
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.ivf.parameters import IndexParameters, MaintenanceCounters, TuningStage
from shardivf.storage import metadata_files
from shardivf.storage.metadata_files import CHECKPOINT_FILE, Checkpoint
from shardivf.storage.record_store import RecordStore
from shardivf.storage.replay_state import ReplayedRecords
from shardivf_workers.kernels.runtime.array_types import Float32Array

# Format 1 has no column for `has_stale_copy_count`, and adds this to the reassignment score.
STALE_COPY_COUNT_SCORE = 1000.0
# Every stored counter is below this limit.
MAX_STORED_COUNT = 2**62
# The largest valid `nlist_factor`.
MAX_STORED_NLIST_FACTOR = 1000

_NO_QUERIES = np.empty((0, 0), np.float32)
_logger = logging.getLogger("shardivf")

_Count = Annotated[int, msgspec.Meta(ge=0, lt=MAX_STORED_COUNT)]
_Amount = Annotated[float, msgspec.Meta(ge=0, lt=MAX_STORED_COUNT)]
_Copies = Annotated[int, msgspec.Meta(ge=1, lt=MAX_STORED_COUNT)]
_Multiplier = Annotated[float, msgspec.Meta(ge=1, lt=MAX_STORED_COUNT)]
_NlistFactor = Annotated[float, msgspec.Meta(ge=1, le=MAX_STORED_NLIST_FACTOR)]
# An integer stays an integer, so that `RecallModel.is_valid` can reject it.
_Number = int | float


class _StoredParameters(msgspec.Struct, forbid_unknown_fields=True):
    """The parameters and the counters. The first releases did not write the last two keys."""

    copies: _Copies = msgspec.field(default=1, name="copies")
    fixed_nlist: _Count | None = msgspec.field(default=None, name="pinned")
    nlist_factor: _NlistFactor = msgspec.field(
        default=rebalance_policy.INITIAL_NLIST_FACTOR, name="factor"
    )
    tuning_stage: TuningStage = msgspec.field(default=TuningStage.NLIST, name="plans_left")
    reassignment_budget: _Count = msgspec.field(default=0, name="allowance")
    calibrated_row_count: _Count = msgspec.field(default=0, name="settled")
    drift_score: _Count = msgspec.field(default=0, name="drift")
    writes_since_tuning: _Amount = msgspec.field(default=0, name="unplanned")
    reassigned_entry_count: _Count = msgspec.field(default=0, name="moved")
    unvalidated_fraction: _Amount = msgspec.field(default=0.0, name="unchecked")
    budget_multiplier: _Multiplier = msgspec.field(default=1.0, name="boost")
    centroid_changes: _Amount = msgspec.field(default=0.0, name="ungrouped")
    created_cell_count: _Count = msgspec.field(default=0, name="created")
    writes_until_retraining: _Count = msgspec.field(default=0, name="renewable_in")


class _StoredCellCounters(msgspec.Struct, forbid_unknown_fields=True):
    """Each value is a float32 array by cell, which `metadata_files` has validated."""

    update_counts: Any = msgspec.field(name="changes")
    verified_update_counts: Any = msgspec.field(name="excused")
    reassignment_scores: Any = msgspec.field(name="doubt")
    split_failed: Any = msgspec.field(name="stubborn")


class _StoredTermination(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """Stored as an array, in this order."""

    gap_exponent: _Number
    spread_weight: _Number
    coarse_probe_factor: _Number


class _StoredRecallModel(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """Stored as an array, in this order. The first releases did not write the last element."""

    termination: _StoredTermination
    out_of_distribution_threshold: _Number
    mean_list_size: _Number
    budgets: list[float]
    initial_nprobes: list[int]
    miss_rates: list[float]
    miss_rate_bounds: list[list[float]]
    query_budget_ratio: float | None = None


class RestoredIndex(NamedTuple):
    """A build spec, and the number of its rows for which the checkpoint had no cells."""

    spec: IndexBuildSpec
    unassigned_row_count: int


def create_checkpoint(store: RecordStore, index_set: IvfIndexSet) -> Checkpoint | None:
    """Return a checkpoint of the active index, if there is one.

    This must run on the writer thread, or after that thread has stopped.
    """
    index = index_set.active
    if index is None:
        return None
    spec = index.create_build_spec(store.table)
    assert spec.cell_counters is not None
    rows = store.table.get_live_rows()
    codec, _ = index.space.codec_options
    return Checkpoint(
        frame_count=store.log.frame_count,
        codec=codec,
        centroids=spec.centroids,
        fixed_centroids=spec.fixed_centroids,
        ids=store.table.columns.ids[rows],
        cells=spec.row_cells[rows],
        cell_counters=_encode_cell_counters(spec.cell_counters),
        parameters=_encode_parameters(spec, len(rows)),
        recall_model=_encode_recall_model(spec.recall_model),
        queries=_NO_QUERIES,
    )


def save_checkpoint(directory: Directory, checkpoint: Checkpoint | None) -> None:
    """Write `checkpoint` unless it is None. A storage error is logged and not raised."""
    if checkpoint is None:
        return
    try:
        metadata_files.save_metadata_file(directory, checkpoint)
    except StorageError as error:
        _logger.warning("%s; no data is lost, but the next open will be slower", error)


def load_checkpoint(directory: Directory) -> Checkpoint:
    """Read the checkpoint. Raises `CorruptionError` unless all of its fields are valid."""
    checkpoint = metadata_files.load_checkpoint(directory)
    try:
        _decode_checkpoint(checkpoint)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        path = directory.get_path(CHECKPOINT_FILE)
        raise CorruptionError.from_site(path, 0, "is corrupt") from error
    return checkpoint


def load_checkpoint_if_valid(directory: Directory) -> Checkpoint | None:
    """Like `load_checkpoint`, but return None if the file is missing, unreadable or corrupt."""
    try:
        return load_checkpoint(directory)
    except StorageError:
        if directory.get_file_size(CHECKPOINT_FILE):
            _logger.warning(
                "the checkpoint in %s cannot be read; the cells will be trained again",
                directory.path,
            )
        return None


def erase_stored_queries(directory: Directory, checkpoint: Checkpoint | None) -> None:
    """Leave no checkpoint file that may contain query vectors, which earlier releases stored.

    `checkpoint` is the result of `load_checkpoint_if_valid`.
    """
    stale_names = [CHECKPOINT_FILE + TEMPORARY_SUFFIX]
    if checkpoint is None or len(checkpoint.queries):
        stale_names.append(CHECKPOINT_FILE)
    # The old file is removed before the new one is written, so that a full disk cannot keep it.
    with translate_storage_errors(f"remove {directory.get_path(CHECKPOINT_FILE)}"):
        for name in stale_names:
            if directory.get_file_size(name):
                directory.remove_file(name)
                directory.sync()
    if checkpoint is not None and len(checkpoint.queries):
        without_queries = msgspec.structs.replace(checkpoint, queries=_NO_QUERIES)
        # If this fails, the next checkpoint takes its place.
        with contextlib.suppress(StorageError):
            metadata_files.save_metadata_file(directory, without_queries)


def restore_index(
    store: RecordStore, checkpoint: Checkpoint, replayed: ReplayedRecords
) -> RestoredIndex | None:
    """Combine `checkpoint` with the later writes, or return None if the settings have changed.

    The row table must hold exactly the `replayed` records, in their order.
    """
    settings = store.settings
    if checkpoint.centroids.shape[1] != settings.dim or checkpoint.codec != settings.codec:
        return None
    if settings.centroids is not None and (
        checkpoint.fixed_centroids is None
        or not np.array_equal(settings.centroids, checkpoint.fixed_centroids)
    ):
        return None

    row_count = len(replayed.source_frame_numbers)
    rows = store.table.find_rows_by_internal_id(checkpoint.ids)
    row_cells = np.full((row_count, checkpoint.cells.shape[1]), -1, np.int32)
    row_cells[rows[rows >= 0]] = checkpoint.cells[rows >= 0]
    row_cells[replayed.source_frame_numbers >= checkpoint.frame_count] = -1

    spec = _decode_checkpoint(checkpoint)
    spec.fixed_centroids = settings.centroids
    spec.row_cells = row_cells
    spec.addresses = replayed.records.addresses

    added_count = int((row_cells[:, 0] < 0).sum())
    removed_count = len(checkpoint.ids) - (row_count - added_count)
    changed_count = added_count + removed_count
    if changed_count:
        assert spec.cell_counters is not None
        spec.cell_counters.update_counts[:] += np.float32(changed_count / len(spec.centroids))
        spec.counters.record_write(changed_count, changed_count, row_count)
        impact = WriteImpact(changed_count, StalenessReason.UNOBSERVED_WRITES)
        spec.drift_monitor.record_write(impact)
    return RestoredIndex(spec, added_count)


def _encode_parameters(spec: IndexBuildSpec, row_count: int) -> dict[str, Any]:
    drift_monitor = spec.drift_monitor
    drift_score = drift_monitor.drift_score
    if drift_monitor.invalidations:
        # Format 1 has no key for the reason. A score above the row count has the same effects.
        drift_score += row_count
    stored = _StoredParameters(
        copies=spec.parameters.copies,
        fixed_nlist=spec.parameters.fixed_nlist,
        nlist_factor=spec.parameters.nlist_factor,
        tuning_stage=spec.counters.tuning_stage,
        reassignment_budget=spec.counters.reassignment_budget,
        calibrated_row_count=drift_monitor.calibrated_row_count,
        drift_score=drift_score,
        writes_since_tuning=spec.counters.writes_since_tuning,
        reassigned_entry_count=drift_monitor.reassigned_entry_count,
        unvalidated_fraction=drift_monitor.unvalidated_fraction,
        budget_multiplier=drift_monitor.budget_multiplier,
        centroid_changes=spec.counters.centroid_changes,
        created_cell_count=spec.counters.created_cell_count,
        writes_until_retraining=spec.counters.writes_until_retraining,
    )
    return msgspec.to_builtins(stored, enc_hook=_convert_numpy_scalar)


def _encode_cell_counters(counters: CellCounters) -> dict[str, Float32Array]:
    scores = counters.reassignment_scores.copy()
    scores[counters.has_stale_copy_count] += STALE_COPY_COUNT_SCORE
    stored = _StoredCellCounters(
        update_counts=counters.update_counts,
        verified_update_counts=counters.verified_update_counts,
        reassignment_scores=scores,
        split_failed=counters.split_failed.astype(np.float32),
    )
    fields = msgspec.structs.fields(stored)
    return {field.encode_name: getattr(stored, field.name) for field in fields}


def _encode_recall_model(model: RecallModel | None) -> Any:
    if model is None:
        return None
    stored = _StoredRecallModel(
        termination=_StoredTermination(
            gap_exponent=model.termination.gap_exponent,
            spread_weight=model.termination.spread_weight,
            coarse_probe_factor=model.termination.coarse_probe_factor,
        ),
        out_of_distribution_threshold=model.out_of_distribution_threshold,
        mean_list_size=model.mean_list_size,
        budgets=model.budgets,
        initial_nprobes=model.initial_nprobes,
        miss_rates=model.miss_rates,
        miss_rate_bounds=model.miss_rate_bounds,
        query_budget_ratio=model.query_budget_ratio,
    )
    return msgspec.to_builtins(stored, enc_hook=_convert_numpy_scalar)


def _convert_numpy_scalar(value: np.generic) -> Any:
    return value.item()


def _decode_checkpoint(checkpoint: Checkpoint) -> IndexBuildSpec:
    """Return a spec without rows or fixed centroids. It raises if a stored value is invalid."""
    stored = msgspec.convert(checkpoint.parameters, _StoredParameters)
    if stored.copies > checkpoint.cells.shape[1]:
        raise ValueError(f"copies={stored.copies} exceeds the number of stored cells per record")
    return IndexBuildSpec(
        centroids=checkpoint.centroids,
        parameters=IndexParameters(
            copies=stored.copies, fixed_nlist=stored.fixed_nlist, nlist_factor=stored.nlist_factor
        ),
        counters=MaintenanceCounters(
            tuning_stage=stored.tuning_stage,
            reassignment_budget=stored.reassignment_budget,
            writes_since_tuning=int(stored.writes_since_tuning),
            centroid_changes=stored.centroid_changes,
            created_cell_count=stored.created_cell_count,
            writes_until_retraining=stored.writes_until_retraining,
        ),
        drift_monitor=DriftMonitor(
            calibrated_row_count=stored.calibrated_row_count,
            drift_score=stored.drift_score,
            reassigned_entry_count=stored.reassigned_entry_count,
            unvalidated_fraction=stored.unvalidated_fraction,
            budget_multiplier=stored.budget_multiplier,
        ),
        recall_model=_decode_recall_model(checkpoint.recall_model),
        cell_counters=_decode_cell_counters(checkpoint.cell_counters),
    )


def _decode_cell_counters(columns: dict[str, Float32Array]) -> CellCounters:
    stored = msgspec.convert(columns, _StoredCellCounters)
    scores = stored.reassignment_scores.copy()
    has_stale_copy_count = scores >= STALE_COPY_COUNT_SCORE
    # Earlier releases added the offset once for each change of `copies`.
    scores[has_stale_copy_count] %= STALE_COPY_COUNT_SCORE
    return CellCounters(
        update_counts=stored.update_counts.copy(),
        verified_update_counts=stored.verified_update_counts,
        reassignment_scores=scores,
        has_stale_copy_count=has_stale_copy_count,
        split_failed=stored.split_failed.astype(bool),
    )


def _decode_recall_model(elements: Any) -> RecallModel | None:
    if elements is None:
        return None
    stored = msgspec.convert(elements, _StoredRecallModel)
    model = RecallModel(
        termination=TerminationParameters(
            gap_exponent=stored.termination.gap_exponent,
            spread_weight=stored.termination.spread_weight,
            coarse_probe_factor=stored.termination.coarse_probe_factor,
        ),
        out_of_distribution_threshold=stored.out_of_distribution_threshold,
        mean_list_size=stored.mean_list_size,
        budgets=stored.budgets,
        initial_nprobes=stored.initial_nprobes,
        miss_rates=stored.miss_rates,
        miss_rate_bounds=stored.miss_rate_bounds,
        query_budget_ratio=stored.query_budget_ratio,
    )
    if not model.is_valid() or not is_on_tuning_grid(model.termination):
        raise ValueError("the recall model has values that no calibration produces")
    return model
