"""A parallel map for kernels that release the GIL.

`concurrent.futures.ThreadPoolExecutor` is not used because it rejects work once the main thread
has exited, and because the calling thread would be idle while it waits.
"""

import itertools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shardivf.common.locks import Lock


class _MapJob:
    """One call of `ThreadPool.map`. Each participating thread claims one item at a time."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.results: list[Any] = [None] * len(items)
        self.error: BaseException | None = None
        self._function = function
        self._items = items
        self._item_indices: Iterator[int] = itertools.count()
        # Each pool thread holds one of these locks for as long as it works on this job.
        self._busy_locks: list[Lock] = []

    def process_items(self) -> None:
        """Process unclaimed items until none is left or any thread has failed."""
        try:
            for index in self._item_indices:
                if index >= len(self._items) or self.error is not None:
                    return
                self.results[index] = self._function(self._items[index])
        except BaseException as error:
            if self.error is None:
                self.error = error

    def run_on_pool_thread(self) -> None:
        busy_lock = Lock()
        with busy_lock:
            self._busy_locks.append(busy_lock)
            self.process_items()

    def wait_for_pool_threads(self) -> None:
        """Wait even after Ctrl-C, because the caller's locks guard the memory that they read."""
        for busy_lock in self._busy_locks:
            while busy_lock.locked():
                try:
                    with busy_lock:
                        pass
                except BaseException as error:
                    self.error = error


class ThreadPool:
    """Runs a function on up to `thread_count` threads, which are started on demand.

    The calling thread is one of them, so a call never waits for a busy pool thread to become free.
    Any number of threads may call the pool at once.
    """

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        # None tells one pool thread to exit.
        self._jobs: queue.SimpleQueue[_MapJob | None] = queue.SimpleQueue()
        self._pool_threads: list[threading.Thread] = []
        self._start_lock = Lock()

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return the results of `function` in the order of `items`, or raise its first error."""
        pool_thread_count = min(self.thread_count, len(items)) - 1
        if pool_thread_count < 1:
            return [function(item) for item in items]
        self._start_threads(pool_thread_count)
        job = _MapJob(function, items)
        try:
            for _ in self._pool_threads[:pool_thread_count]:
                self._jobs.put(job)
            job.process_items()
        finally:
            job.wait_for_pool_threads()
        if job.error:
            raise job.error
        return job.results

    def map_slices[Result](
        self, function: Callable[[slice], Result], item_count: int, min_size: int, max_size: int
    ) -> list[Result]:
        """Call `function` on equal slices of `range(item_count)`, and return the results in order.

        There is one slice per thread, but fewer if a slice would be shorter than `min_size`, and a
        multiple of that number if a slice would be longer than `max_size`.
        """
        if item_count < 2 * min_size and item_count <= max_size:
            return [function(slice(0, item_count))]
        thread_count = min(self.thread_count, max(item_count // min_size, 1))
        slices_per_thread = -(-item_count // (max_size * thread_count))  # Ceiling division.
        slice_count = thread_count * slices_per_thread
        slices = [
            slice(item_count * index // slice_count, item_count * (index + 1) // slice_count)
            for index in range(slice_count)
        ]
        return self.map(function, slices)

    def close(self) -> None:
        """Stop the pool threads and wait for them to exit."""
        for _ in self._pool_threads:
            self._jobs.put(None)
        while self._pool_threads:
            self._pool_threads.pop().join()

    def _start_threads(self, pool_thread_count: int) -> None:
        with self._start_lock:
            while len(self._pool_threads) < pool_thread_count:
                thread = threading.Thread(target=self._run_jobs, name="shardivf-pool", daemon=True)
                try:
                    thread.start()
                except RuntimeError:
                    # The process is at its thread limit. The calling thread can process every item.
                    return
                self._pool_threads.append(thread)

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            job.run_on_pool_thread()
            del job  # An idle thread must not keep the job's arrays alive.


SINGLE_THREAD_POOL = ThreadPool(1)
