"""The writer thread's work between writes, which must not wait behind long maintenance tasks."""

import math

from shardivf.common.publisher import Publisher
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.maintenance.activity import ActivityTracker
from shardivf.maintenance.config import MaintenanceConfig
from shardivf.storage.record_store import RecordStore

# How often an index with workers checks that they are still running.
WORKER_POLL_SECONDS = 0.1


class WriterHousekeeping:
    """Updates the manifest, replaces failed workers, and compacts posting lists."""

    def __init__(
        self,
        store: RecordStore,
        index_set: IvfIndexSet,
        publisher: Publisher,
        activity: ActivityTracker,
        config: MaintenanceConfig,
    ) -> None:
        self._store = store
        self._index_set = index_set
        self._publisher = publisher
        self._activity = activity
        self._config = config
        self._last_manifest_time = -math.inf

    def run_due_work(self) -> float:
        """Return the seconds until more work may be due, or infinity if only a write brings any."""
        if self._publisher.unavailable_reason:
            return math.inf
        delay_seconds = self._write_manifest_if_due()
        self._index_set.replace_failed_workers()
        if not self._publisher.unavailable_reason and self._index_set.run_compaction_step():
            return 0
        if self._index_set.shard_set.has_workers:
            return min(delay_seconds, WORKER_POLL_SECONDS)
        return delay_seconds

    def repair_workers(self) -> None:
        """Detect hung workers, after a read has found one unavailable, and replace them."""
        self._index_set.shard_set.check_health()
        self.run_due_work()

    def _write_manifest_if_due(self) -> float:
        """Record the log's length once writes have paused. Return the seconds until that is due."""
        delay_seconds = self._config.manifest_delay_seconds
        if self._store.log.is_manifest_current or delay_seconds == math.inf:
            return math.inf
        now = self._config.clock()
        due_time = max(self._activity.last_write_time, self._last_manifest_time) + delay_seconds
        if now < due_time:
            return due_time - now
        self._last_manifest_time = now
        self._store.write_manifest_if_possible()
        return delay_seconds  # For another attempt, if this one failed.
