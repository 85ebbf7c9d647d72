"""A write between its submission and its result, as the calling thread sees it."""

import contextlib
from collections.abc import Callable
from typing import Any

from shardivf.common.executor import Future, ProgressMonitor
from shardivf.errors import OutcomeUnknownError, UnavailableError


class QueuedWrite:
    """Writes are applied in the order of submission, whether or not anyone waits for them.

    `get_write_stall` returns the maintenance that the caller must wait for afterwards, if any. It
    is None for a batch in the middle of a bulk load, which never waits.
    """

    def __init__(
        self,
        result: Future[int],
        progress: ProgressMonitor,
        get_write_stall: Callable[[], Future[Any] | None] | None,
    ) -> None:
        self._result = result
        self._progress = progress
        self._get_write_stall = get_write_stall

    def wait(self, timeout: float) -> int:
        """Return the number of changed records, or raise after `timeout` seconds of no progress."""
        try:
            is_finished = self._progress.wait_for(self._result, timeout)
        finally:
            is_cancelled = self._result.try_claim()  # This fails once the write has started.
        if is_cancelled:
            raise UnavailableError(
                f"the index made no progress for {timeout:g} s; nothing was written"
            )
        if not is_finished:
            raise OutcomeUnknownError(
                f"a write made no progress for {timeout:g} s; it may still be applied atomically"
            )
        changed_count = self._result.get_result()
        if self._get_write_stall:
            # The write has succeeded, so a failure from here on must not be reported.
            with contextlib.suppress(UnavailableError, MemoryError):
                if write_stall := self._get_write_stall():
                    self._progress.wait_for(write_stall, timeout)
        return changed_count
