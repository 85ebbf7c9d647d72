"""The response to `stats()`."""

import math
import os

import numpy as np

from shardivf.ivf.calibration.recall_model import REFERENCE_K, get_scan_miss_rate
from shardivf.ivf.shards.shard_set import ShardSet
from shardivf.model.responses import StatsResponse, WorkerStatsResponse
from shardivf.query.scan_planning import allows_approximate_full_scan
from shardivf.query.view import CollectionView
from shardivf_workers.shard import read_arena_header


def collect_stats(
    view: CollectionView, shard_set: ShardSet, disk_bytes: int, maintenance_backlog_seconds: float
) -> StatsResponse:
    """Requires the read lock. It reads the shards' shared memory, and so waits for no worker."""
    index = view.ivf_index
    table = view.table
    buffer_index = index.buffer_index if index else 0
    arenas_by_shard = shard_set.arena_descriptors
    headers = [read_arena_header(arenas[buffer_index]) for arenas in arenas_by_shard]
    workers = [
        WorkerStatsResponse(status.pid, header.list_count, header.entry_count, status.restart_count)
        for status, header in zip(shard_set.get_worker_statuses(), headers, strict=False)
    ]
    largest_id = None
    if table.row_count and not table.has_string_ids:
        largest_id = int(table.columns.ids.max())
    cell_sizes = np.empty(0, np.int64)
    if index:
        cell_sizes = index.statistics.entry_counts[index.active_cells]
    return StatsResponse(
        record_count=table.row_count,
        nlist=index.nlist if index else 0,
        copies=index.copies if index else view.settings.copies or 1,
        codec=view.settings.codec,
        cell_sizes=cell_sizes,
        tombstone_count=sum(header.tombstone_count for header in headers),
        memory_bytes=sum(os.fstat(arena).st_size for arenas in arenas_by_shard for arena in arenas),
        centroid_bytes=index.search_router.code_bytes if index else 0,
        table_bytes=table.nbytes,
        filter_bytes=view.filter_cache.nbytes,
        disk_bytes=disk_bytes,
        recall_target=view.settings.recall,
        estimated_recall=_estimate_recall(view),
        has_string_ids=table.has_string_ids,
        largest_id=largest_id,
        maintenance_backlog_seconds=maintenance_backlog_seconds,
        workers=workers,
    )


def _estimate_recall(view: CollectionView) -> float:
    """Return the calibrated recall of a default search, without the drift margin."""
    index = view.ivf_index
    if index is None:
        return 1.0
    target = view.settings.recall
    row_count = view.table.row_count
    model = index.recall_model
    if model and index.get_recall_budget(row_count, REFERENCE_K, target) < math.inf:
        probe_recall = model.estimate_recall(model.get_budget(REFERENCE_K, target))
        return probe_recall - get_scan_miss_rate(target)
    if allows_approximate_full_scan(index, row_count, target):
        return 1.0 - get_scan_miss_rate(target)
    return 1.0
