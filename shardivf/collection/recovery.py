"""The entry point to an open index, which reopens it when memory no longer agrees with the log."""

import contextlib
import logging
import math
import time
from typing import Any

from shardivf.collection.collection import Collection
from shardivf.collection.queued_write import QueuedWrite
from shardivf.common.executor import CLOSED_MESSAGE
from shardivf.common.locks import Lock
from shardivf.errors import Error, UnavailableError, translate_resource_error
from shardivf.model.options import Options
from shardivf.model.requests import IdempotencyKey, Request, SearchRequest, WriteRequest
from shardivf.model.responses import SearchResponse
from shardivf.storage.directory import DataDirectory

# After a failed attempt to reopen, requests get its error for this long.
REOPEN_INTERVAL_SECONDS = 1.0

_logger = logging.getLogger("shardivf")


class CollectionSupervisor:
    """Owns a locked directory and the collection in it. Any number of threads may use it.

    It knows no transport: embedded handles and the server both pass it validated requests. It
    closes `directory`, also if opening fails.
    """

    def __init__(self, directory: DataDirectory, options: Options, timeout: float) -> None:
        self.directory = directory
        self._timeout = timeout
        self._reopen_lock = Lock()
        self._reopen_error: Error = UnavailableError(CLOSED_MESSAGE)
        self._next_reopen_time = 0.0
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(directory.close)
            self.collection = self._open_collection(options)
            cleanup.pop_all()
        self.metric = self.collection.store.settings.metric

    def _open_collection(self, options: Options) -> Collection:
        try:
            return Collection(self.directory, options, self._timeout)
        except Exception as error:
            if resource_error := translate_resource_error(error):
                raise resource_error from error
            raise

    @property
    def dim(self) -> int | None:
        return self.collection.store.settings.dim

    @property
    def frame_count(self) -> int:
        """The length of the log, which a client needs in order to retry a write."""
        return self.collection.store.log.frame_count

    @property
    def needs_recovery(self) -> bool:
        """Whether the next request will first replay the log."""
        return self.collection.publisher.needs_recovery

    def execute(
        self, request: Request, timeout: float, idempotency_key: IdempotencyKey | None = None
    ) -> Any:
        """Return the response. Only checks that depend on the index's contents are made here."""
        if self.collection.publisher.needs_recovery:
            self._reopen_collection()
        return self.collection.execute(request, timeout, idempotency_key)

    def submit_write(
        self, request: WriteRequest, idempotency_key: IdempotencyKey | None = None
    ) -> QueuedWrite:
        """Return once the write is queued. This blocks only if `needs_recovery`."""
        if self.needs_recovery:
            self._reopen_collection()
        return self.collection.submit_write(request, idempotency_key)

    def try_execute_inline(self, request: SearchRequest) -> SearchResponse | None:
        """Return the response if the search is short and needs no wait, and otherwise None."""
        return self.collection.try_execute_inline(request)

    def _reopen_collection(self) -> None:
        with self._reopen_lock:
            failed = self.collection
            if not failed.publisher.needs_recovery:  # Another thread has reopened it.
                return
            if time.monotonic() < self._next_reopen_time:
                raise _copy_error(self._reopen_error)
            _logger.warning("replaying the log of %s", self.directory.path)
            options = Options(workers=failed.worker_count, threads=failed.thread_pool.thread_count)
            failed.close()
            try:
                self.collection = self._open_collection(options)
            except Error as error:
                self._reopen_error = _copy_error(error)
                self._next_reopen_time = time.monotonic() + REOPEN_INTERVAL_SECONDS
                raise

    def close(self) -> None:
        with self._reopen_lock, contextlib.closing(self.directory):
            self._reopen_error = UnavailableError(CLOSED_MESSAGE)
            self._next_reopen_time = math.inf
            self.collection.close()

    def release_after_fork(self) -> None:
        """In a forked child: drop what would keep the parent's lock, workers or memory alive."""
        self.collection.release_after_fork()
        self.directory.release_after_fork()


def _copy_error(error: Error) -> Error:
    """Return an equal error without the traceback, which would keep its frames' memory alive."""
    return type(error)(str(error))
