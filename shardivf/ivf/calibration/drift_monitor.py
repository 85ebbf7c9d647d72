"""Decides whether the recall model is stale, and how much to widen its budgets until then.

`DriftMonitor` tracks the changes to one index. `QueryDriftMonitor` tracks the users' queries,
which outlive any one index.

The *drift score* measures the writes since the last calibration, in rows. An ordinary written or
deleted row adds 1, and deleting the sample queries' neighbors can add more.
The *drift ratio* is the score divided by the row count. The *baseline* is the `SampleQueryResults`
of that calibration.
"""

import enum
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from shardivf.ivf.calibration.evaluator import MIN_QUERY_COUNT
from shardivf.ivf.calibration.ground_truth import SAMPLE_QUERY_COUNT
from shardivf.ivf.calibration.query_log import QueryLog
from shardivf.ivf.calibration.recall_model import RecallModel, compute_budget_margin
from shardivf.ivf.calibration.sample_query_results import ProbeSelector, SampleQueryResults
from shardivf_workers.kernels.quantization import encoding
from shardivf_workers.kernels.runtime.array_types import (
    Float32Matrix,
    Float64Array,
    Int32Array,
    Int32Matrix,
    Int64Array,
)

# A fraction of the user queries that lose all their neighbors ages the model this many times as
# much as the same fraction of the records being deleted.
INVALIDATED_QUERY_WEIGHT = 16
# Recall is validated when rebalancing has moved this fraction of the records or of the neighbors.
MAX_UNVALIDATED_FRACTION = 0.035
# Training the routers again counts as reassigning this fraction of the records.
ROUTER_TRAINING_REASSIGNED_FRACTION = 1 / 8

# The number of recent queries that are compared with the calibration queries.
COMPARED_QUERY_COUNT = 128
# The queries have drifted if the probability that a recent one is farther from its nearest
# centroid than a calibration query differs from 1/2 by this much, which is four standard errors.
QUERY_DRIFT_THRESHOLD = 0.15
# A sample of queries that is larger by this factor is worth a calibration even without drift.
SAMPLE_GROWTH_FACTOR = 1.65
# The shortest time between two background comparisons of the queries.
QUERY_REVIEW_INTERVAL_SECONDS = 0.5
# The largest fraction of time that calibrations take for queries that have drifted.
QUERY_DRIFT_TIME_FRACTION = 1 / 3
# The largest fraction of time that calibrations take for queries that have not.
QUERY_REFRESH_TIME_FRACTION = 1 / 200
# For that fraction, a calibration counts as taking at least this long.
MIN_CALIBRATION_SECONDS = 0.1


class StalenessReason(enum.Enum):
    """Why an index needs a calibration."""

    NO_MODEL = enum.auto()

    # The next three invalidate the model: searches scan all cells until the next calibration.
    # The canary queries miss too many of their new neighbors.
    CANARY_ALARM = enum.auto()
    # The log has writes that are newer than the checkpoint, so no baseline measured them.
    UNOBSERVED_WRITES = enum.auto()
    # Under inner product, a few long vectors can be the neighbors of every query, and only a
    # baseline can tell whether a write touched them.
    INNER_PRODUCT_WRITE_WITHOUT_BASELINE = enum.auto()

    # The remaining ones depend on `StalenessLimits`.
    WRITE_DRIFT = enum.auto()
    WRITE_WITHOUT_BASELINE = enum.auto()
    BUDGET_MULTIPLIER = enum.auto()
    REASSIGNMENTS = enum.auto()


class StalenessLimits(NamedTuple):
    """The model is stale when any of these limits is exceeded.

    Attributes:
        drift_ratio: The limit of `DriftMonitor.get_drift_ratio`.
        reassigned_ratio: The limit of the reassigned entries, as a fraction of all entries.
        budget_multiplier: The limit of `DriftMonitor.budget_multiplier`.
        allows_write_without_baseline: If False, the first write without a baseline is too many.
    """

    drift_ratio: float
    reassigned_ratio: float
    budget_multiplier: float
    allows_write_without_baseline: bool = False


class WriteImpact(NamedTuple):
    """How much one write ages the recall model.

    Attributes:
        drift_score: The number of ordinary rows that would change search results as much.
        invalidation: Why the model cannot be used after the write, or None if it can.
    """

    drift_score: int
    invalidation: StalenessReason | None = None


@dataclass
class DriftMonitor:
    """The changes to one index since its last calibration.

    Only the `IvfIndex` that owns the monitor calls the `record_` methods. Search budgets depend on
    the attributes, so it holds the write lock for them.

    Attributes:
        calibrated_row_count: The row count at the last training or calibration.
        drift_score: The sum of the writes' drift scores.
        reassigned_entry_count: The posting list entries that rebalancing has created.
        unvalidated_fraction: The fraction of the records or of the neighbors that rebalancing has
            moved since the last validation.
        budget_multiplier: The factor by which the last validation had to increase the budget.
        invalidations: How often each reason has invalidated the model.
        baseline: None until the index is calibrated in this process.
    """

    calibrated_row_count: int = 0
    drift_score: int = 0
    reassigned_entry_count: int = 0
    unvalidated_fraction: float = 0.0
    budget_multiplier: float = 1.0
    invalidations: Counter[StalenessReason] = field(default_factory=Counter)
    baseline: SampleQueryResults | None = None

    def copy_counters(self) -> DriftMonitor:
        """Return an independent copy that has no baseline."""
        return replace(self, invalidations=self.invalidations.copy(), baseline=None)

    def get_staleness_reason(
        self, recall_model: RecallModel | None, row_count: int, copies: int, limits: StalenessLimits
    ) -> StalenessReason | None:
        """Return why `recall_model` needs a calibration, or None. Any thread may call this."""
        if recall_model is None:
            return StalenessReason.NO_MODEL
        invalidations = list(self.invalidations)
        if invalidations:
            return invalidations[0]
        if self.get_drift_ratio(row_count) > limits.drift_ratio:
            return StalenessReason.WRITE_DRIFT
        has_write_without_baseline = self.baseline is None and self.drift_score > 0
        if has_write_without_baseline and not limits.allows_write_without_baseline:
            return StalenessReason.WRITE_WITHOUT_BASELINE
        if self.budget_multiplier > limits.budget_multiplier:
            return StalenessReason.BUDGET_MULTIPLIER
        if self.reassigned_entry_count > limits.reassigned_ratio * row_count * copies:
            return StalenessReason.REASSIGNMENTS
        return None

    @property
    def needs_validation(self) -> bool:
        return self.unvalidated_fraction >= MAX_UNVALIDATED_FRACTION

    def get_drift_ratio(self, row_count: int) -> float:
        """Return `drift_score` relative to the row count, or infinity if the model is invalid."""
        if self.invalidations:
            return math.inf
        return self.drift_score / max(min(row_count, self.calibrated_row_count), 1)

    def get_budget_margin(self, row_count: int) -> float:
        """Return the factor for the model's budgets, or infinity if all cells must be scanned."""
        return compute_budget_margin(
            self.budget_multiplier, self.get_drift_ratio(row_count), self.unvalidated_fraction
        )

    def get_affected_fraction(self, rows: Int32Array, row_count: int) -> float:
        """Return `rows` as a fraction of the records or of the neighbors, whichever is larger."""
        record_fraction = len(rows) / max(row_count, 1)
        if self.baseline is None:
            return record_fraction
        return max(record_fraction, self.baseline.get_neighbor_fraction(rows))

    def measure_write(
        self,
        metric: int,
        old_rows: Int32Array,
        addresses: Int64Array,
        row_cells: Int32Matrix,
        row_count: int,
        select_probes: ProbeSelector,
    ) -> WriteImpact:
        """Return the impact of removing `old_rows` and adding the vectors at `addresses`.

        `row_cells` has the cells of the new vectors, and `row_count` is the count before the
        write. Call this once for each write, on the writer thread. It needs no lock.
        """
        changed_row_count = len(old_rows) + len(addresses)
        if self.baseline is None:
            if metric == encoding.IP:
                reason = StalenessReason.INNER_PRODUCT_WRITE_WITHOUT_BASELINE
                return WriteImpact(changed_row_count, reason)
            return WriteImpact(changed_row_count + INVALIDATED_QUERY_WEIGHT * len(old_rows))

        if metric == encoding.IP:
            # The neighbors that a deleted long vector hid can be hard to find.
            deletion_score = round(row_count * self.get_affected_fraction(old_rows, row_count))
        else:
            deletion_score = len(old_rows)
        invalidated_query_fraction = self.baseline.record_deletions(old_rows)
        deletion_score += round(INVALIDATED_QUERY_WEIGHT * row_count * invalidated_query_fraction)

        drift_score = deletion_score + len(addresses)
        if drift_score < row_count and self.baseline.check_insertions(
            addresses, row_cells, select_probes
        ):
            return WriteImpact(drift_score, StalenessReason.CANARY_ALARM)
        return WriteImpact(drift_score)

    def record_write(self, impact: WriteImpact) -> None:
        self.drift_score += impact.drift_score
        if impact.invalidation:
            self.invalidations[impact.invalidation] += 1

    def record_rebalance(self, entry_count: int, affected_fraction: float) -> None:
        self.reassigned_entry_count += entry_count
        self.unvalidated_fraction += affected_fraction

    def record_router_training(self, row_count: int) -> None:
        """Count new routers, which can change the probes of any query, as needing validation."""
        entry_count = int(ROUTER_TRAINING_REASSIGNED_FRACTION * row_count)
        self.record_rebalance(entry_count, MAX_UNVALIDATED_FRACTION)

    def record_validation(self, budget_multiplier: float) -> None:
        self.unvalidated_fraction = 0.0
        self.budget_multiplier = budget_multiplier

    def record_calibration(
        self, baseline: SampleQueryResults, row_count: int, drift_counters: DriftMonitor
    ) -> None:
        """Reset the counters, except for the writes that arrived during the calibration.

        `drift_counters` is the result of `copy_counters` when the calibration sampled the records.
        """
        self.baseline = baseline
        self.calibrated_row_count = row_count
        self.drift_score -= drift_counters.drift_score
        self.invalidations = self.invalidations - drift_counters.invalidations
        self.reassigned_entry_count = 0
        self.record_validation(budget_multiplier=1.0)


class QueryDriftMonitor:
    """Decides when recent queries justify a calibration, and limits the time spent on those.

    Only the maintenance thread may use it.
    """

    def __init__(self, query_log: QueryLog, clock: Callable[[], float]) -> None:
        self._query_log = query_log
        self._clock = clock
        self._reviewed_query_count = 0
        self._review_time = -math.inf
        self._calibration_end_time = -math.inf
        self._calibration_seconds = 0.0

    def record_calibration(self, start_time: float) -> None:
        """Record a calibration that began at `start_time` and has just ended."""
        self._calibration_end_time = self._clock()
        self._calibration_seconds = self._calibration_end_time - start_time

    def get_next_review_time(self) -> float:
        """Return when a background review may next run, or infinity if it needs more queries."""
        query_log = self._query_log
        if (
            self._count_new_queries() < MIN_QUERY_COUNT
            or query_log.query_count == self._reviewed_query_count
        ):
            return math.inf
        next_time = self._review_time + QUERY_REVIEW_INTERVAL_SECONDS
        if len(query_log.calibration_queries) < MIN_QUERY_COUNT:
            return next_time
        delay_seconds = self._calibration_seconds / QUERY_DRIFT_TIME_FRACTION
        return max(next_time, self._calibration_end_time + delay_seconds)

    def review_queries(
        self, get_centroid_distances: Callable[[Float32Matrix], Float64Array], is_foreground: bool
    ) -> bool:
        """Return whether the queries since the last calibration justify another one.

        `get_centroid_distances` returns each query's distance to its nearest centroid. Unless
        `is_foreground`, the result is False until `get_next_review_time`.
        """
        query_log = self._query_log
        now = self._clock()
        new_query_count = self._count_new_queries()
        if new_query_count < MIN_QUERY_COUNT:
            return False
        if not is_foreground and now < self.get_next_review_time():
            return False
        self._reviewed_query_count = query_log.query_count
        self._review_time = now
        if self._has_larger_sample():
            return True

        recent_queries = query_log.get_latest_queries(min(new_query_count, COMPARED_QUERY_COUNT))
        old_queries = query_log.calibration_queries[-4 * COMPARED_QUERY_COUNT :]
        if len(recent_queries) < MIN_QUERY_COUNT or not len(old_queries):
            return False
        old_distances = get_centroid_distances(old_queries)
        recent_distances = get_centroid_distances(recent_queries)
        shift = np.sign(recent_distances[:, None] - old_distances).mean() / 2
        if abs(shift) > QUERY_DRIFT_THRESHOLD * (COMPARED_QUERY_COUNT / len(recent_queries)) ** 0.5:
            return True

        refresh_seconds = (now - self._calibration_end_time) * QUERY_REFRESH_TIME_FRACTION
        can_refresh = refresh_seconds > max(self._calibration_seconds, MIN_CALIBRATION_SECONDS)
        return can_refresh and new_query_count >= SAMPLE_QUERY_COUNT

    def _count_new_queries(self) -> int:
        return self._query_log.query_count - self._query_log.query_count_at_calibration

    def _has_larger_sample(self) -> bool:
        current_size = len(self._query_log.calibration_queries)
        required_size = max(SAMPLE_GROWTH_FACTOR * current_size, MIN_QUERY_COUNT)
        # Counting the distinct queries is slow, so skip it if the log cannot hold enough of them.
        if required_size > SAMPLE_QUERY_COUNT:
            return False
        return len(self._query_log.get_latest_queries()) >= required_size
