"""The limit on the work that a read may do under the read lock, where it holds up writes.

Work is estimated in advance and never timed, so machine load does not affect how a read runs.
"""

import math

# The estimated work above which a read is split or moved to a table snapshot.
MAX_LOCKED_SECONDS = 0.04


class ReadTooLongError(Exception):
    """The read must be split, or run on a table snapshot. This never reaches a user.

    `fitting_fraction` is the fraction of the queries that fit, or None if fewer would not help.
    """

    def __init__(self, fitting_fraction: float | None) -> None:
        self.fitting_fraction = fitting_fraction

    def reduce_query_count(self, query_count: int) -> int:
        """Return the batch size to try in place of `query_count`, or 0 if no size would fit."""
        if self.fitting_fraction is None or query_count == 1:
            return 0
        part_count = max(math.ceil(1 / self.fitting_fraction), 2)
        return math.ceil(query_count / part_count)


class ReadBudget:
    """The estimated work of one attempt at a read. `timeout` limits each of its waits."""

    __slots__ = ("_limit_seconds", "_spent_seconds", "timeout")

    def __init__(self, timeout: float, is_limited: bool = True) -> None:
        self.timeout = timeout
        self._limit_seconds = MAX_LOCKED_SECONDS if is_limited else math.inf
        self._spent_seconds = 0.0

    def lower_limit(self, limit_seconds: float) -> None:
        """Lower the limit, for a read on a thread that must stay responsive."""
        self._limit_seconds = min(self._limit_seconds, limit_seconds)

    def raise_unless_may_wait(self) -> None:
        """Call this before waiting for a worker. It raises `ReadTooLongError` if `timeout` is 0."""
        if not self.timeout:
            raise ReadTooLongError(None)

    def charge_seconds(self, seconds: float, is_per_query: bool = False) -> None:
        """Account for work that is about to be done, or raise `ReadTooLongError`.

        `is_per_query` says that the work is proportional to the number of queries.
        """
        self._spent_seconds += seconds
        if self._spent_seconds > self._limit_seconds:
            raise ReadTooLongError(
                self._limit_seconds / self._spent_seconds if is_per_query else None
            )
