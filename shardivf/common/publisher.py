"""Making changes visible to readers atomically, and failing safely when a change cannot finish."""

import contextlib
from collections.abc import Callable, Iterator

from shardivf.common.locks import ReadWriteLock
from shardivf.errors import UnavailableError


class Publisher:
    """The read-write lock of one collection, and whether that collection can serve requests.

    Only the writer thread may publish. Any thread may read the attributes.

    Attributes:
        on_publish: Called under the write lock after every change, to refresh the readers' view.
        unavailable_reason: The error message for all further requests, or None while they succeed.
        needs_recovery: Whether memory no longer agrees with the log, which must be replayed.
    """

    def __init__(self) -> None:
        self.lock = ReadWriteLock()
        self.on_publish: Callable[[], None] | None = None
        self.unavailable_reason: str | None = None
        self.needs_recovery = False

    def raise_if_unavailable(self) -> None:
        if self.unavailable_reason:
            raise UnavailableError(self.unavailable_reason)

    def mark_failed(self, error: Exception) -> None:
        """Reject all further requests, because `error` left memory inconsistent with the log."""
        self.unavailable_reason = f"the index must replay its log after {error!r}; try again"
        self.needs_recovery = True

    @contextlib.contextmanager
    def fail_stop_on_error(self) -> Iterator[None]:
        """Run a change that cannot be rolled back, and call `mark_failed` if it raises."""
        try:
            yield
        except Exception as error:
            self.mark_failed(error)
            raise

    @contextlib.contextmanager
    def exclude_readers(self) -> Iterator[None]:
        """Hold the write lock, and refresh the readers' view before releasing it."""
        with self.lock.lock_for_writing():
            try:
                yield
            finally:
                if self.on_publish:
                    with self.fail_stop_on_error():
                        self.on_publish()

    @contextlib.contextmanager
    def publish_change(self) -> Iterator[None]:
        """Like `exclude_readers`, but fail-stop, so that no reader sees half of a failed change."""
        with self.exclude_readers(), self.fail_stop_on_error():
            yield
