"""When a collection last served requests, and waking the scheduler when they resume."""

import math
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(slots=True)
class _WakeupRequest:
    is_pending: bool


class ActivityTracker:
    """Any thread may record activity, without a lock.

    Attributes:
        last_request_time: The time of the last search or write, by `clock`.
        last_write_time: The time at which the last write was submitted.
        written_row_count: The rows inserted or deleted since opening. A replaced row counts twice.
    """

    def __init__(self, clock: Callable[[], float], wake_scheduler: Callable[[], None]) -> None:
        self.last_request_time = -math.inf
        self.last_write_time = -math.inf
        self.written_row_count = 0
        self._clock = clock
        self._wake_scheduler = wake_scheduler
        self._wakeup = _WakeupRequest(is_pending=False)

    def record_search(self) -> None:
        self.last_request_time = self._clock()
        if self._wakeup.is_pending:
            self._send_wakeup()

    def record_write(self) -> None:
        """Record that a write was submitted."""
        now = self._clock()
        self.last_write_time = now
        self.last_request_time = now
        if self._wakeup.is_pending:
            self._send_wakeup()

    def record_commit(self, changed_row_count: int) -> None:
        """Record that a batch has finished. Only the writer thread may call this."""
        self.written_row_count += changed_row_count
        if self._wakeup.is_pending:
            self._send_wakeup()

    @property
    def is_wakeup_requested(self) -> bool:
        """Whether there has been no activity since `request_wakeup`."""
        return self._wakeup.is_pending

    def request_wakeup(self) -> None:
        """Make the next activity wake the scheduler, once."""
        self._wakeup = _WakeupRequest(is_pending=True)

    def _send_wakeup(self) -> None:
        # The flag is cleared last, so that Ctrl-C cannot lose the wake-up. Each request has its own
        # flag, so that this cannot clear one that the woken scheduler has made in the meantime.
        wakeup = self._wakeup
        self._wake_scheduler()
        wakeup.is_pending = False
