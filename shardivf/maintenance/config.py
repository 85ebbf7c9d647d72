"""The clock, the delays and the adjustable limits of maintenance."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class LogSizeLimit(NamedTuple):
    """The log may take `ratio` times the size of the live records, plus `extra_bytes`."""

    ratio: float
    extra_bytes: int


@dataclass(frozen=True)
class MaintenanceConfig:
    """The configuration of one collection. The tuples have one element for each `Priority`."""

    # Returns monotonic time in seconds.
    clock: Callable[[], float] = time.monotonic
    # If False, tasks run only for a caller that waits for them.
    is_background_enabled: bool = True

    # How often the scheduler looks for due tasks while requests are arriving.
    poll_interval_seconds: float = 0.1
    # The collection is idle after this long without a search or a write.
    idle_after_seconds: float = 1.0
    # The writer thread updates the manifest after this long without a write.
    manifest_delay_seconds: float = 1.0
    # The delay after a task fails with an unexpected error.
    retry_seconds: float = 30.0
    # How long background tasks wait for the next batch of a bulk load.
    bulk_load_pause_seconds: float = 5.0
    # The shortest time between two checks that find the shards balanced.
    shard_balancing_interval_seconds: float = 2.0

    # The fraction of one core that tasks of low priority may use while requests are arriving.
    busy_cpu_fraction: float = 0.2
    # The longest delay that this fraction causes after a task. Longer tasks throttle themselves.
    max_throttle_seconds: float = 20.0

    # Retraining is due when this fraction of the target cell count came from splits, or would.
    retraining_split_ratio: float = 0.5
    # Up to this row count, cells are recentered and reassigned even for slight gains.
    max_refined_row_count: int = 100_000

    # Log compaction is due above these limits. The first keeps the directory below twice the size
    # of the records, including the reserve, a checkpoint and a segment that is partly moved.
    log_size_limits: tuple[LogSizeLimit, ...] = (
        LogSizeLimit(ratio=1.55, extra_bytes=8 << 20),
        LogSizeLimit(ratio=1.4, extra_bytes=256 << 10),
        LogSizeLimit(ratio=1.4, extra_bytes=256 << 10),
        LogSizeLimit(ratio=1.25, extra_bytes=64 << 10),
    )
    # A checkpoint is due when the rows written since the last exceed this fraction of all rows.
    checkpoint_write_ratios: tuple[float, ...] = (1.0, 0.25, 0.25, 0.1)


def get_default_config() -> MaintenanceConfig:
    """Return the configuration for a collection that is opened without one."""
    return MaintenanceConfig()
