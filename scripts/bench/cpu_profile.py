"""Measure the serial fraction of CPU time, and compare the scan with the hardware's limits.

    python scripts/bench/cpu_profile.py sift-128 minilm-384

The serial fraction limits how an index scales with cores. The main process's time counts as
parallel while it is in a kernel called from its thread pool. All other time counts as serial:
Python, NumPy, ZeroMQ's thread, the log and the write lock. Maintenance is attributed to the writes
that cause it.

The limits are those of one core: the bandwidth of reading 10 kB chunks of a large array, and the
rate of the scan's dot product loop on cached blocks. This script uses shardivf's internals.
"""

import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import psutil
from dataset import Dataset, K
from measurement import QUERY_COUNT, measure_seconds
from reporting import create_parser, print_header, print_row
from shardivf_engine import WORKER_COUNT, compile_kernels, create_index_directory, warm_up_index

import shardivf
from shardivf.common.thread_pool import SINGLE_THREAD_POOL, ThreadPool
from shardivf.model.requests import SearchRequest
from shardivf.query.planner import get_plan
from shardivf.query.plans import SearchRound
from shardivf.query.sharded_search import route_batch
from shardivf_workers.kernels.quantization.dot_products import (
    QUERIES_PER_TILE,
    compute_dot_products,
)
from shardivf_workers.kernels.runtime import simd
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.search.scan import _scan_lists_kernel, scan_lists
from shardivf_workers.kernels.search.scan_types import FULL_SCAN, NO_DISTANCE_BIAS, Probes

BATCH_SIZE = 1000
# The number of passes over the queries in the search profile.
SEARCH_PASS_COUNT = 20
UPSERT_BATCH_COUNT = 30
WORD_BYTES = 4
# The bandwidth measurement reads CHUNK_COUNT random chunks of an array of ARRAY_WORDS.
ARRAY_WORDS = 1 << 26
CHUNK_WORDS = 2560
CHUNK_COUNT = 20_000
DOT_PRODUCT_REPEAT_COUNT = 50_000
# A kernel is timed this many times, and the minimum is used.
TIMING_RUN_COUNT = 4


class KernelProfiler:
    """Accumulates the CPU time of the kernels that are called from thread pool tasks.

    Creating one permanently wraps `ThreadPool.map` and every kernel that shardivf has imported.
    """

    def __init__(self) -> None:
        self._parallel_durations: list[float] = []  # Appending is thread-safe.
        self._thread_state = threading.local()
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("shardivf"):
                for name, value in list(vars(module).items()):
                    if isinstance(value, numba.core.dispatcher.Dispatcher):
                        setattr(module, name, partial(self._call_kernel, value))
        original_map = ThreadPool.map

        def map_with_profiling(pool: ThreadPool, function: Callable[[Any], Any], items: Any) -> Any:
            return original_map(pool, partial(self._run_task, function), items)

        ThreadPool.map = map_with_profiling  # type: ignore[method-assign, assignment]

    def _is_in_task(self) -> bool:
        return getattr(self._thread_state, "is_in_task", False)

    def _run_task(self, function: Callable[[Any], Any], item: Any) -> Any:
        was_in_task = self._is_in_task()
        self._thread_state.is_in_task = True
        try:
            return function(item)
        finally:
            self._thread_state.is_in_task = was_in_task

    def _call_kernel(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        if not self._is_in_task():
            return kernel(*arguments)
        start_time = time.thread_time()
        result = kernel(*arguments)
        self._parallel_durations.append(time.thread_time() - start_time)
        return result

    def _get_cpu_seconds(self) -> np.ndarray:
        """Return the cumulative CPU seconds: serial, parallel, and in the workers."""
        parallel_seconds = sum(self._parallel_durations)
        worker_times = [worker.cpu_times() for worker in psutil.Process().children()]
        worker_seconds = sum(times.user + times.system for times in worker_times)
        return np.array([time.process_time() - parallel_seconds, parallel_seconds, worker_seconds])

    def profile_workload(self, run_workload: Callable[[], object], item_count: int) -> list[str]:
        """Run the workload, and return its table cells.

        These are the serial, parallel and worker microseconds per item, the serial fraction, and
        the wall-clock microseconds per item.
        """
        initial_cpu_seconds = self._get_cpu_seconds()
        elapsed_seconds = measure_seconds(run_workload)
        cpu_microseconds = (self._get_cpu_seconds() - initial_cpu_seconds) * 1e6 / item_count
        return [
            *(f"{microseconds:.1f}" for microseconds in cpu_microseconds),
            f"{cpu_microseconds[0] / cpu_microseconds.sum():.1%}",
            f"{elapsed_seconds * 1e6 / item_count:.1f}",
        ]


def measure_min_seconds(function: Callable[[], object]) -> float:
    return min(measure_seconds(function) for _ in range(TIMING_RUN_COUNT))


@numba.njit
def read_chunks(words: np.ndarray, offsets: np.ndarray) -> float:
    """Sum the chunks at `offsets`, prefetching each while the previous one is read."""
    sums = simd.broadcast(0)
    for i in range(len(offsets) - 1):
        for offset in range(0, CHUNK_WORDS, LANES):
            simd.prefetch(words, offsets[i + 1] + offset)
            sums = simd.add_integers(sums, simd.load(words, offsets[i] + offset))
    return simd.reduce_add(simd.convert_to_float(sums))


@numba.njit
def repeat_dot_products(
    words: np.ndarray, bits: int, queries: np.ndarray, products: np.ndarray, repeat_count: int
) -> None:
    """Multiply the two blocks in `words` by one tile of `queries`, `repeat_count` times."""
    for _ in range(repeat_count):
        compute_dot_products(words, (0, len(words) // 2, 2), bits, queries, products, (0, 0))


def measure_peak_bandwidth() -> float:
    """Return the bytes per second at which one core reads random chunks from memory."""
    words = np.ones(ARRAY_WORDS, np.int32)
    chunk_indices = np.random.default_rng(0).integers(ARRAY_WORDS // CHUNK_WORDS, size=CHUNK_COUNT)
    seconds = measure_min_seconds(partial(read_chunks, words, chunk_indices * CHUNK_WORDS))
    return WORD_BYTES * CHUNK_WORDS * CHUNK_COUNT / seconds


def measure_peak_multiplication_rate(bits: int, padded_dim: int) -> float:
    """Return the multiplications per second of the dot product loop, on cached codes."""
    blocks = np.ones(2 * LANES * padded_dim * bits // 32, np.int32)
    queries = np.ones((QUERIES_PER_TILE, padded_dim // 4), np.int32)
    products = np.empty(2 * LANES * QUERIES_PER_TILE, np.int32)
    seconds = measure_min_seconds(
        partial(repeat_dot_products, blocks, bits, queries, products, DOT_PRODUCT_REPEAT_COUNT)
    )
    return DOT_PRODUCT_REPEAT_COUNT * len(products) * padded_dim / seconds


def measure_scan_efficiency(index: shardivf.Index, queries: np.ndarray) -> list[str]:
    """Time only the posting list scan of a default search, and return two table cells.

    Single queries share no lists, so they are compared with the peak bandwidth. A batch is
    compared with the peak multiplication rate. `index` must be idle, and have no workers.
    """
    view = index._transport.supervisor.collection.view  # type: ignore[attr-defined]
    request = SearchRequest(
        queries, K, recall=None, nprobe=None, probe_radius=None, exact=False, max_distance=None
    )
    first_round = SearchRound(K, overfetch_count=0, nprobe=0)
    scan_plan = get_plan(view, request, None, first_round, len(queries)).scan
    assert scan_plan is not None
    parameters = scan_plan.scan_parameters
    ivf_index = view.ivf_index
    codec_parameters = ivf_index.space.codec_parameters
    lists = ivf_index.shard_set.get_lists(ivf_index.buffer_index, codec_parameters, timeout=0)
    rotated_queries, probes, _ = route_batch(ivf_index, scan_plan, queries, SINGLE_THREAD_POOL)

    single_queries = [
        (rotated_queries[i : i + 1], Probes(probes.offsets[i : i + 2], probes.cells))
        for i in range(len(queries))
    ]
    summary = np.empty((2, 1), np.int64)

    def scan_single_queries() -> None:
        # Calling the kernel directly excludes the Python overhead of `scan_lists`.
        for query, query_probes in single_queries:
            _scan_lists_kernel(
                lists, query, query_probes, parameters, NO_DISTANCE_BIAS, FULL_SCAN, summary
            )

    scan_batch = partial(scan_lists, lists, rotated_queries, probes, parameters)
    entry_count = int(scan_batch().scanned_counts.sum())
    list_header_words = len(probes.cells) * (LANES + codec_parameters.padded_dim)
    read_bytes = WORD_BYTES * (entry_count * codec_parameters.entry_words + list_header_words)
    bandwidth = read_bytes / measure_min_seconds(scan_single_queries)
    multiplication_rate = (
        entry_count * codec_parameters.padded_dim / measure_min_seconds(scan_batch)
    )
    peak_bandwidth = measure_peak_bandwidth()
    peak_rate = measure_peak_multiplication_rate(codec_parameters.bits, codec_parameters.padded_dim)
    return [
        f"{bandwidth / peak_bandwidth:.0%} of {peak_bandwidth / 1e9:.0f} GB/s",
        f"{multiplication_rate / peak_rate:.0%} of {peak_rate / 1e9:.0f} G/s",
    ]


def print_report(dataset: Dataset, index: shardivf.Index, profiler: KernelProfiler) -> None:
    query_batches = np.split(dataset.test[:QUERY_COUNT], QUERY_COUNT // BATCH_SIZE)
    upsert_count = UPSERT_BATCH_COUNT * BATCH_SIZE
    records = dataset.generate_perturbed_records(np.arange(upsert_count), np.random.default_rng(0))
    record_batches = np.split(records, UPSERT_BATCH_COUNT)
    id_batches = np.split(len(dataset.train) + np.arange(upsert_count), UPSERT_BATCH_COUNT)

    def run_searches() -> None:
        for batch in query_batches * SEARCH_PASS_COUNT:
            index.search(batch, K)

    def run_upserts() -> None:
        for ids, batch in zip(id_batches, record_batches, strict=True):
            index.upsert(ids, batch)

    warm_up_index(index, dataset.test)
    index.resize(0)
    efficiency_cells = measure_scan_efficiency(index, dataset.test[:BATCH_SIZE])
    index.resize(WORKER_COUNT)
    warm_up_index(index, dataset.test)
    search_cells = profiler.profile_workload(run_searches, SEARCH_PASS_COUNT * QUERY_COUNT)
    print_row(dataset.name, "A query", *search_cells, *efficiency_cells)
    print_row(dataset.name, "An upsert", *profiler.profile_workload(run_upserts, upsert_count))


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    print_header(
        "Set",
        "For",
        "Serial µs",
        "Threads",
        "Workers",
        "Serial share",
        "Clock",
        "Reading",
        "Multiplying",
    )
    compile_kernels()
    profiler = KernelProfiler()
    for dataset in map(Dataset, arguments.sets):
        with create_index_directory(dataset) as directory, shardivf.open(directory) as index:
            print_report(dataset, index, profiler)


if __name__ == "__main__":
    main()
