"""Running reads so that none holds the read lock for long.

A read first runs under the lock with a `ReadBudget`. If it would exceed that, a large batch of
queries is split, and any other read runs outside the lock, on a table snapshot (see `row_table`).
"""

import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from shardivf.common.executor import Future
from shardivf.common.locks import Lock, ReadWriteLock
from shardivf.common.publisher import Publisher
from shardivf.common.read_budget import ReadBudget, ReadTooLongError
from shardivf.errors import UnavailableError
from shardivf.ivf.shards.worker_process import (
    WorkerExitedError,
    WorkerTimeoutError,
    WorkerUnavailableError,
)
from shardivf.model import limits
from shardivf.model.filters import get_field_names, parse_filter
from shardivf.model.requests import SearchRequest
from shardivf.model.responses import concatenate_responses
from shardivf.query.plan_cache import PlanCache
from shardivf.query.view import CollectionView, ReadFunction
from shardivf.storage.log import LogPin

# The pause before a request that needs a failed worker is tried again.
WORKER_RETRY_SECONDS = 0.02
# If this many workers exit during one request, the request is taken to be the cause.
MAX_WORKER_FAILURE_COUNT = 5
# A server combines small searches, each of which must see one state, into batches below this size.
MIN_SPLITTABLE_QUERY_COUNT = 2 * limits.MAX_UNSPLIT_QUERY_COUNT
# The estimated work that `try_run_inline` accepts. Handing a read to a thread costs about as much.
MAX_INLINE_SECONDS = 0.002


class ReadRunner:
    """Runs read functions on the current view, from any thread.

    Attributes:
        view: The current view. The writer replaces it under the write lock.
        table_snapshot_lock: Reads of a table snapshot hold it for reading, so that closing can wait
            for them.
    """

    def __init__(
        self,
        view: CollectionView,
        publisher: Publisher,
        log_pins: weakref.WeakSet[LogPin],
        repair_workers: Callable[[], Future[None]],
    ) -> None:
        self.view = view
        self.table_snapshot_lock = ReadWriteLock()
        self._publisher = publisher
        self._log_pins = log_pins
        self._repair_workers = repair_workers

    def run(self, read: ReadFunction, request: Any, timeout: float) -> Any:
        """Return `read(view, request, budget)`. For a search, that must be a search response."""
        try:
            return self.run_locked(read, request, timeout)
        except ReadTooLongError as error:
            part_size = 0
            query_count = len(request.queries) if isinstance(request, SearchRequest) else 0
            if query_count >= MIN_SPLITTABLE_QUERY_COUNT:
                part_size = error.reduce_query_count(query_count)
        if part_size:
            return self._run_in_parts(read, request, part_size, timeout)
        return self._run_on_table_snapshot(read, request, timeout)

    def try_run_inline(self, read: ReadFunction, request: Any) -> Any | None:
        """Run a short read without waiting for anything. Return None if that is impossible."""
        budget = ReadBudget(0)
        budget.lower_limit(MAX_INLINE_SECONDS)
        try:
            return self._run_once(read, request, budget)
        except ReadTooLongError, UnavailableError, WorkerUnavailableError, MemoryError:
            return None

    def run_locked(self, read: ReadFunction, request: Any, timeout: float) -> Any:
        """Run `read` under the read lock, retrying while a worker is replaced.

        Raises `ReadTooLongError` if the read exceeds its budget.
        """
        try:
            return self._run_once(read, request, ReadBudget(timeout))
        except WorkerUnavailableError as error:
            failure = error
        return self._retry_after_worker_failure(read, request, timeout, failure)

    def _run_once(self, read: ReadFunction, request: Any, budget: ReadBudget) -> Any:
        publisher = self._publisher
        reader = Lock()
        try:
            with reader:
                publisher.lock.acquire_read(reader, budget.timeout)
                if publisher.unavailable_reason:
                    publisher.raise_if_unavailable()
                return read(self.view, request, budget)
        finally:
            publisher.lock.discard_reader(reader)

    def _retry_after_worker_failure(
        self, read: ReadFunction, request: Any, timeout: float, failure: WorkerUnavailableError
    ) -> Any:
        deadline = time.monotonic() + timeout
        exited_pids = set()
        while True:
            repair = self._repair_workers()
            if isinstance(failure, WorkerTimeoutError):
                raise UnavailableError(f"{failure}; a hung worker will be replaced, so try again")
            if isinstance(failure, WorkerExitedError):
                exited_pids.add(failure.pid)
            if len(exited_pids) >= MAX_WORKER_FAILURE_COUNT:
                raise UnavailableError(
                    f"{len(exited_pids)} workers in turn died during this request; "
                    f"the last {failure}"
                )
            repair.wait(max(deadline - time.monotonic(), 0))
            if time.monotonic() >= deadline:
                raise UnavailableError(f"no worker was ready within {timeout:g} s; {failure}")
            time.sleep(WORKER_RETRY_SECONDS)
            try:
                return self._run_once(read, request, ReadBudget(timeout))
            except WorkerUnavailableError as error:
                failure = error

    def _run_in_parts(
        self, read: ReadFunction, request: SearchRequest, part_size: int, timeout: float
    ) -> Any:
        """Run a search in parts that fit the budget. Each part may see another state."""
        query_count = len(request.queries)
        responses = []
        start = 0
        while start < query_count and part_size:
            part = request.select_queries(slice(start, start + part_size))
            try:
                responses.append(self.run_locked(read, part, timeout))
                start += part_size
            except ReadTooLongError as error:
                part_size = error.reduce_query_count(len(part.queries))
        if start < query_count:
            remainder = request.select_queries(slice(start, query_count))
            responses.append(self._run_on_table_snapshot(read, remainder, timeout))
        return concatenate_responses(responses)

    def _run_on_table_snapshot(self, read: ReadFunction, request: Any, timeout: float) -> Any:
        filters = _get_filters(request)
        field_names = {name for where in filters for name in get_field_names(parse_filter(where))}
        pin = LogPin()

        def create_table_snapshot_view(view: CollectionView, *_: object) -> CollectionView:
            self._log_pins.add(pin)
            table = view.table.create_table_snapshot()
            return view._replace(
                table=table,
                filter_cache=view.filter_cache.copy_for_table(table, filters, field_names),
                plan_cache=PlanCache(),
                run_on_live_view=partial(self.run_locked, timeout=timeout),
            )

        reader = Lock()
        try:
            with reader:
                self.table_snapshot_lock.acquire_read(reader, timeout)
                table_snapshot = self.run_locked(create_table_snapshot_view, None, timeout)
                try:
                    response = read(table_snapshot, request, ReadBudget(timeout, is_limited=False))
                finally:
                    self.view.table.release_table_snapshot(table_snapshot.table)
                self.view.filter_cache.merge_copy(table_snapshot.filter_cache)
                return response
        finally:
            self.table_snapshot_lock.discard_reader(reader)
            self._log_pins.discard(pin)


def _get_filters(request: Any) -> set[bytes]:
    """Return the packed filters of any request. A search has a list of them."""
    where = getattr(request, "where", None)
    return set(filter(None, where if isinstance(where, list) else [where]))
