"""Dynamic batching: small searches that wait at the same time are executed as one request.

There is no timer. A batch forms from the searches that arrive while all batching threads are busy.
"""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from shardivf.model import limits
from shardivf.model.requests import Request, SearchRequest
from shardivf.model.responses import SearchResponse
from shardivf.server.request_context import RequestContext

# With two threads, one routes and re-ranks while the other waits for the worker processes.
BATCHING_THREAD_COUNT = 2
# A search is batchable only if its query count times `k` is at most this.
MAX_BATCHABLE_RESULT_COUNT = 4096


def is_batchable(request: Request | None) -> bool:
    """Return whether `request` is a small, approximate search without a filter or exclusions."""
    if type(request) is not SearchRequest:
        return False
    if request.exact or request.where is not None or request.exclude is not None:
        return False
    query_count = len(request.queries)
    return (
        query_count <= limits.MAX_UNSPLIT_QUERY_COUNT
        and query_count * request.k <= MAX_BATCHABLE_RESULT_COUNT
    )


def merge_searches(batch: list[RequestContext]) -> SearchRequest:
    """Return one request with the queries of all searches in `batch`, in order."""
    searches = [_get_search(context) for context in batch]
    return searches[0]._replace(queries=np.concatenate([search.queries for search in searches]))


def split_response(batch: list[RequestContext], response: SearchResponse) -> list[SearchResponse]:
    """Split the response to `merge_searches(batch)` into one response per search."""
    responses = []
    start = 0
    for context in batch:
        end = start + len(_get_search(context).queries)
        responses.append(response.select_queries(slice(start, end)))
        start = end
    return responses


class SearchBatcher:
    """Groups submitted searches, and passes each group to `execute_batch` on a batching thread.

    The searches of a group have the same front end, dimension, options and timeout.
    `execute_batch` must not raise.
    """

    def __init__(self, execute_batch: Callable[[list[RequestContext]], None]) -> None:
        self._execute_batch = execute_batch
        # None is the sentinel that stops the threads.
        self._queue: queue.SimpleQueue[RequestContext | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        for _ in range(BATCHING_THREAD_COUNT):
            thread = threading.Thread(target=self._run_batches, name="shardivf-batcher")
            thread.start()
            self._threads.append(thread)

    def submit(self, context: RequestContext) -> None:
        """Queue a search for which `is_batchable` is true."""
        self._queue.put(context)

    def stop(self) -> None:
        """Execute the queued searches, and then join the threads."""
        self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _run_batches(self) -> None:
        while batches := self._collect_batches():
            for batch in batches:
                self._execute_batch(batch)

    def _collect_batches(self) -> list[list[RequestContext]]:
        """Wait for a search, and group it with those queued behind it. Return [] after `stop`."""
        batches: defaultdict[tuple[Any, ...], list[RequestContext]] = defaultdict(list)
        query_count = 0
        while query_count < limits.MAX_UNSPLIT_QUERY_COUNT:
            try:
                context = self._queue.get(block=not batches)
            except queue.Empty:
                break
            if context is None:
                self._queue.put(None)  # Every thread must see the sentinel.
                break
            search = _get_search(context)
            batch_key = (
                context.frontend,
                context.timeout,
                search.queries.shape[1],
                search.k,
                search.probe_options,
                search.with_metadata,
            )
            batches[batch_key].append(context)
            query_count += len(search.queries)
        return list(batches.values())


def _get_search(context: RequestContext) -> SearchRequest:
    assert isinstance(context.request, SearchRequest)
    return context.request
