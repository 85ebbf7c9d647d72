"""A thread that runs tasks in order, and futures whose timeout restarts while work progresses."""

import _thread
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from shardivf.common.locks import Lock
from shardivf.errors import UnavailableError

CLOSED_MESSAGE = "the index is closed"
# The delay before a periodic callback that raised is called again.
CALLBACK_RETRY_SECONDS = 1.0

_logger = logging.getLogger("shardivf")


class Future[Result]:
    """The result of a task, for one thread to wait on.

    `concurrent.futures.Future` is not used because Ctrl-C in the waiting thread can leave its
    condition locked, which would block the thread that sets the result.
    """

    def __init__(self) -> None:
        self._outcome: tuple[Result] | Exception | None = None
        self._claim_tokens = [True]
        self._done_lock = _thread.allocate_lock()
        self._done_lock.acquire()

    def try_claim(self) -> bool:
        """Return True to the first caller only, which then runs or cancels the task."""
        try:
            return self._claim_tokens.pop()
        except IndexError:
            return False

    def set_result(self, value: Result) -> None:
        """Complete the future, unless it is already complete."""
        self._set_outcome((value,))

    def set_exception(self, error: Exception) -> None:
        """Complete the future with `error`, unless it is already complete."""
        self._set_outcome(error)

    def _set_outcome(self, outcome: tuple[Result] | Exception) -> None:
        if self._outcome is None:
            self._outcome = outcome
            self._done_lock.release()

    def wait(self, timeout: float = -1) -> bool:
        """Return whether the future completed within `timeout` seconds. -1 waits indefinitely."""
        return self._outcome is not None or self._done_lock.acquire(timeout=timeout)

    def get_result(self) -> Result:
        """Wait indefinitely, and return the result or raise the exception."""
        self.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome[0]


class ProgressMonitor:
    """Heartbeats of long tasks, which keep the threads that wait for them from timing out."""

    def __init__(self) -> None:
        self._last_heartbeat_time = time.monotonic()

    def record_heartbeat(self) -> None:
        self._last_heartbeat_time = time.monotonic()

    def wait_for(self, future: Future[Any], timeout: float) -> bool:
        """Return whether `future` completes before `timeout` seconds pass with no heartbeat."""
        remaining_seconds = timeout
        while remaining_seconds > 0:
            if future.wait(remaining_seconds):
                return True
            remaining_seconds = self._last_heartbeat_time + timeout - time.monotonic()
        return False


class _QueuedTask(NamedTuple):
    function: Callable[[], Any]
    future: Future[Any]


_WAKE = object()
_STOP = object()


class SerialExecutor:
    """One thread that runs submitted tasks in order.

    `periodic_callback` runs on that thread at the start, after each task, after `wake_thread`, and
    when the number of seconds that it last returned has passed. It returns `math.inf` for no timer.
    """

    def __init__(self, thread_name: str, periodic_callback: Callable[[], float]) -> None:
        self._periodic_callback = periodic_callback
        self._queue: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._submit_lock = Lock()
        self._submitted_count = 0
        self._started_count = 0
        self._is_stopped = False
        self._exited = threading.Event()
        self._thread = threading.Thread(target=self._run_thread, name=thread_name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit[Result](self, task: Callable[[], Result]) -> Future[Result]:
        """Queue `task`. Raises `UnavailableError` after `stop`."""
        future: Future[Result] = Future()
        with self._submit_lock:
            if self._is_stopped:
                raise UnavailableError(CLOSED_MESSAGE)
            self._queue.put(_QueuedTask(task, future))
            self._submitted_count += 1
        return future

    def wake_thread(self) -> None:
        """Make the thread run `periodic_callback` soon. Any thread may call this."""
        self._queue.put(_WAKE)

    @property
    def has_queued_tasks(self) -> bool:
        """Whether a submitted task has not started yet."""
        return self._submitted_count > self._started_count

    def stop(self) -> None:
        """Reject further tasks, and return when all submitted ones have run."""
        with self._submit_lock:
            self._is_stopped = True
            self._queue.put(_STOP)
        if self._thread.ident is not None:
            # An interrupted `join` marks the thread as finished, so wait on an event first.
            self._exited.wait()
            self._thread.join()

    def _run_thread(self) -> None:
        delay_seconds = 0.0
        try:
            while self._run_next_task(delay_seconds):
                delay_seconds = self._run_periodic_callback()
        finally:
            self._exited.set()

    def _run_periodic_callback(self) -> float:
        try:
            return self._periodic_callback()
        except Exception:
            if not self._is_stopped:
                _logger.exception("background work failed and will be retried")
            return CALLBACK_RETRY_SECONDS

    def _run_next_task(self, timeout: float) -> bool:
        """Run a task if one arrives within `timeout` seconds. Return False after `stop`."""
        try:
            item = self._queue.get(timeout=None if timeout == math.inf else max(timeout, 0))
        except queue.Empty:
            return True
        if isinstance(item, _QueuedTask):
            self._started_count += 1
            try:
                item.future.set_result(item.function())
            except Exception as error:
                item.future.set_exception(error)
        return item is not _STOP


class WriterExecutor:
    """Runs functions on the writer thread for the maintenance thread, which waits for each.

    After `stop`, `run` and `record_heartbeat` raise `UnavailableError`, which ends long tasks.
    """

    def __init__(self, writer: SerialExecutor, progress: ProgressMonitor) -> None:
        self._writer = writer
        self._progress = progress
        self._is_stopped = False

    def run[Result](self, task: Callable[[], Result]) -> Result:
        self.record_heartbeat()
        return self.run_cleanup(task)

    def run_cleanup[Result](self, task: Callable[[], Result]) -> Result:
        """Like `run`, but it also works after `stop`."""
        return self._writer.submit(task).get_result()

    def record_heartbeat(self) -> None:
        if self._is_stopped:
            raise UnavailableError(CLOSED_MESSAGE)
        self._progress.record_heartbeat()

    def stop(self) -> None:
        self._is_stopped = True
