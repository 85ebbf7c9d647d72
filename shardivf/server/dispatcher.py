"""Authorizes, validates and executes requests, independently of the transport.

A front end creates a `RequestContext` with the client's permission, and receives a typed response
or an error through the `Frontend` callbacks.
"""

import contextlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shardivf.collection.recovery import CollectionSupervisor
from shardivf.errors import Error, translate_resource_error
from shardivf.model.request_table import Permission, validate_request
from shardivf.model.requests import Request, SearchRequest, WriteRequest
from shardivf.model.responses import SearchResponse
from shardivf.server.authorization import authorize_request
from shardivf.server.request_context import RequestContext
from shardivf.server.search_batcher import (
    SearchBatcher,
    is_batchable,
    merge_searches,
    split_response,
)

# The size of the read pool, and of the write pool, whose threads mostly wait for a shared fsync.
THREADS_PER_POOL = 64
_logger = logging.getLogger("shardivf")


def is_lightweight(request: Request | None) -> bool:
    """Return whether `request` needs no pool thread and has a small response."""
    return (
        isinstance(request, SearchRequest) and not request.with_metadata and is_batchable(request)
    )


class RequestDispatcher:
    """Executes requests against the collection of `supervisor`, and closes it in `close`.

    No method other than `close` waits for the collection, so an event loop may call them.

    Attributes:
        last_success_time: When a request last succeeded on one of the dispatcher's threads.
        is_closing: Whether `close` was called. Requests then fail with `UnavailableError`.
    """

    def __init__(self, supervisor: CollectionSupervisor) -> None:
        self.last_success_time = 0.0
        self.is_closing = False
        self._supervisor = supervisor
        self._batcher = SearchBatcher(self._execute_and_deliver)
        self._read_pool = ThreadPoolExecutor(THREADS_PER_POOL, "shardivf-read")
        self._write_pool = ThreadPoolExecutor(THREADS_PER_POOL, "shardivf-write")

    @property
    def frame_count(self) -> int:
        """The current length of the collection's log."""
        return self._supervisor.frame_count

    def start(self) -> None:
        # A no-op gives each pool one thread, so that it works even if no more can be started.
        self._read_pool.submit(lambda: None)
        self._write_pool.submit(lambda: None)
        self._batcher.start()

    def prepare_request(self, request: Request, permission: Permission) -> Request:
        """Authorize and validate a decoded, untrusted request, and return its normalized form."""
        authorize_request(request, permission)
        return validate_request(request, self._supervisor.metric)

    def try_execute_inline(self, request: Request | None) -> SearchResponse | None:
        """Execute a prepared search on this thread if that is faster than a thread handoff.

        Returns:
            The response, or None if the caller must `submit` the request.
        """
        if not isinstance(request, SearchRequest) or not is_lightweight(request):
            return None
        try:
            return self._supervisor.try_execute_inline(request)
        except Exception:  # The error recurs after `submit`, which reports it.
            return None

    def try_queue_write(self, context: RequestContext) -> bool:
        """Fix the position of a prepared write in the commit order, if that needs no waiting.

        In either case, the caller must then `submit` the request to get its result.
        """
        request = context.request
        if not isinstance(request, WriteRequest) or self._supervisor.needs_recovery:
            return False
        try:
            # Unlike the supervisor's method, this never blocks to recover the collection.
            collection = self._supervisor.collection
            context.queued_write = collection.submit_write(request, context.idempotency_key)
        except Exception:  # Nothing was queued. After `submit`, a pool thread tries again.
            return False
        return True

    def submit(self, context: RequestContext) -> None:
        """Execute the request on another thread, and deliver its result to `context.frontend`.

        If `context.request` is None, that thread first decodes and prepares the request.
        """
        if is_batchable(context.request):
            self._batcher.submit(context)
            return
        pool = self._read_pool
        if context.idempotency_key is not None:
            pool = self._write_pool
            context.is_dispatched = True
        # If no thread can be started, the task stays queued for one of the existing threads.
        with contextlib.suppress(RuntimeError):
            pool.submit(self._execute_and_deliver, [context])

    def close(self) -> None:
        """Close the collection, which ends the requests that wait for it, and join the threads."""
        self.is_closing = True
        try:
            self._supervisor.close()
        finally:
            self._batcher.stop()
            self._read_pool.shutdown()
            self._write_pool.shutdown()

    def _execute_and_deliver(self, contexts: list[RequestContext]) -> None:
        """Execute one request, or a batch of compatible searches from one front end."""
        for context in contexts:
            context.is_dispatched = True
        frontend = contexts[0].frontend
        try:
            if len(contexts) == 1:
                responses = [self._execute_single(contexts[0])]
            else:
                response = self._supervisor.execute(merge_searches(contexts), contexts[0].timeout)
                responses = split_response(contexts, response)
            self.last_success_time = time.monotonic()
            frontend.deliver_responses(contexts, responses)
        except Exception as error:
            reported_error = translate_resource_error(error) or error
            if not isinstance(reported_error, Error):
                _logger.exception("a request failed with an unexpected error")
            frontend.deliver_error(contexts, reported_error)

    def _execute_single(self, context: RequestContext) -> Any:
        if context.request is None:
            decoded_request = context.frontend.decode_request(context)
            context.request = self.prepare_request(decoded_request, context.permission)
        request = context.request
        if not isinstance(request, WriteRequest):
            return self._supervisor.execute(request, context.timeout)
        if context.queued_write is None:
            context.queued_write = self._supervisor.submit_write(request, context.idempotency_key)
            context.frontend.report_write_queued(context)
        return context.queued_write.wait(context.timeout)
