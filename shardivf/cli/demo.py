"""The `demo` command: a mixed workload on a temporary index, verified by brute force."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, NamedTuple

import numpy as np
from typer import Option

from shardivf.cli.arguments import WorkersOption, resolve_worker_count
from shardivf.cli.output import format_count, print_message
from shardivf.client import factory
from shardivf.client.handles import Index

# Every search requests this many neighbors.
_K = 10
# The throughput is the median over several searches of one batch of queries.
_QUERY_COUNT = 1000
_SEARCH_REPETITION_COUNT = 5
# Recall is measured on this many of the queries.
_RECALL_QUERY_COUNT = 200
# Each insert and each delete of the mixed workload has this many records.
_WRITE_BATCH_ROW_COUNT = 100
# The synthetic data has this many clusters, in a subspace of this dimension.
_CLUSTER_COUNT = 200
_LATENT_DIM = 16
# These are the standard deviations within a cluster and of the noise in all dimensions.
_CLUSTER_SCALE = 0.7
_NOISE_SCALE = 0.5


class _VectorGenerator:
    """Generates overlapping clusters of low intrinsic dimension, which resemble embeddings."""

    def __init__(self, dim: int) -> None:
        rng = np.random.default_rng(0)
        self._dim = dim
        self._centers = rng.standard_normal((_CLUSTER_COUNT, _LATENT_DIM), np.float32)
        self._projection = rng.standard_normal((_LATENT_DIM, dim), np.float32)

    def generate_vectors(self, row_count: int, seed: int) -> np.ndarray:
        rng = np.random.default_rng([1, seed])
        centers = self._centers[rng.integers(_CLUSTER_COUNT, size=row_count)]
        offsets = _CLUSTER_SCALE * rng.standard_normal((row_count, _LATENT_DIM), np.float32)
        noise = _NOISE_SCALE * rng.standard_normal((row_count, self._dim), np.float32)
        return np.einsum("ij,jk->ik", centers + offsets, self._projection) + noise


class _Operation(NamedTuple):
    """One thread of the mixed workload. `run_step` takes a step index and returns its latency."""

    name: str
    run_step: Callable[[int], float]
    items_per_call: int


def run_demo(
    record_count: Annotated[
        int, Option("--records", min=1000, max=10_000_000, help="The number of vectors to load.")
    ] = 200_000,
    dim: Annotated[int, Option(min=1, max=4096, help="The vector dimension.")] = 128,
    seconds: Annotated[float, Option(min=0.1, help="The duration of the mixed workload.")] = 5.0,
    workers: WorkersOption = None,
) -> None:
    """Load a temporary index, and run concurrent inserts, deletes and searches on it."""
    worker_count = resolve_worker_count(workers)
    generator = _VectorGenerator(dim)
    queries = generator.generate_vectors(_QUERY_COUNT, seed=0)
    with factory.open(None, dim=dim, workers=worker_count) as index:
        print_message(f"Started {format_count(worker_count, 'worker process', 'es')}.")
        vectors = generator.generate_vectors(record_count, seed=1)
        load_seconds = _measure_seconds(index.insert, np.arange(record_count), vectors)
        print_message(
            f"Loaded {record_count:,} x {dim} into {index.stats().nlist:,} cells "
            f"in {load_seconds:.1f} s."
        )
        search_seconds = np.median(
            [_measure_seconds(index.search, queries, _K) for _ in range(_SEARCH_REPETITION_COUNT)]
        )
        print_message(
            f"Batches of {_QUERY_COUNT:,} queries: {_QUERY_COUNT / search_seconds:,.0f} queries/s."
        )

        print_message("")
        print_message(f"Inserting, deleting and searching concurrently for {seconds:g} s:")
        _run_mixed_workload(index, generator, queries, record_count, seconds)

        recall = _measure_recall(index, queries[:_RECALL_QUERY_COUNT])
        stats = index.stats()
        print_message("")
        print_message(f"recall@{_K} against brute force: {recall:.3f}")
        print_message(
            f"{stats.count:,} records, {stats.tombstones:,} tombstones, "
            f"{stats.memory_bytes / 1e6:.0f} MB of posting lists."
        )


def _measure_seconds(function: Callable[..., object], *arguments: Any) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def _run_mixed_workload(
    index: Index,
    generator: _VectorGenerator,
    queries: np.ndarray,
    record_count: int,
    duration_seconds: float,
) -> None:
    """Insert, delete and search on three threads, and print the throughput and latency of each."""
    stop_event = threading.Event()
    # Each insert permits one delete of the oldest records, so the index size stays constant.
    delete_permits = threading.Semaphore(0)

    def get_batch_ids(step: int) -> np.ndarray:
        return step * _WRITE_BATCH_ROW_COUNT + np.arange(_WRITE_BATCH_ROW_COUNT)

    def insert_batch(step: int) -> float:
        vectors = generator.generate_vectors(_WRITE_BATCH_ROW_COUNT, seed=2 + step)
        latency_seconds = _measure_seconds(
            index.insert, record_count + get_batch_ids(step), vectors
        )
        delete_permits.release()
        return latency_seconds

    def delete_batch(step: int) -> float:
        delete_permits.acquire()
        return _measure_seconds(index.delete, get_batch_ids(step))

    def search_query(step: int) -> float:
        return _measure_seconds(index.search, queries[step % len(queries)], _K)

    def collect_latencies(operation: _Operation) -> list[float]:
        latencies = [operation.run_step(0)]
        while not stop_event.is_set():
            latencies.append(operation.run_step(len(latencies)))
        return latencies

    operations = (
        _Operation("inserts", insert_batch, _WRITE_BATCH_ROW_COUNT),
        _Operation("deletes", delete_batch, _WRITE_BATCH_ROW_COUNT),
        _Operation("searches", search_query, 1),
    )
    with ThreadPoolExecutor(len(operations)) as executor:
        try:
            futures = [executor.submit(collect_latencies, operation) for operation in operations]
            time.sleep(duration_seconds)
        finally:
            stop_event.set()
            # The delete thread may be waiting for a permit.
            delete_permits.release()
    print_message(f"  {'':8}  {'per call':>8}  {'per second':>10}  {'p50 ms':>7}  {'p99 ms':>7}")
    for operation, future in zip(operations, futures, strict=True):
        latencies = future.result()
        items_per_second = operation.items_per_call * len(latencies) / duration_seconds
        p50_ms, p99_ms = 1000 * np.percentile(latencies, [50, 99])
        print_message(
            f"  {operation.name:8}  {operation.items_per_call:8}  {items_per_second:10,.0f}"
            f"  {p50_ms:7.2f}  {p99_ms:7.2f}"
        )


def _measure_recall(index: Index, queries: np.ndarray) -> float:
    result_ids = index.search(queries, _K).ids
    true_ids = _find_true_neighbors(index, queries)
    is_found = (true_ids[:, :, np.newaxis] == result_ids[:, np.newaxis, :]).any(axis=2)
    return float(is_found.mean())


def _find_true_neighbors(index: Index, queries: np.ndarray) -> np.ndarray:
    """Return the ids of the exact neighbors, computed with NumPy independently of `search`."""
    ids = np.empty((len(queries), 0), np.int64)
    # A score is the squared distance minus the squared norm of the query.
    scores = np.empty((len(queries), 0))
    for records in index.scan():
        vectors = np.asarray(records.vectors, np.float64)
        ids = np.hstack([ids, np.broadcast_to(records.ids, (len(queries), len(records)))])
        scores = np.hstack([scores, (vectors**2).sum(axis=1) - 2 * queries @ vectors.T])
        nearest_indices = np.argpartition(scores, _K - 1, axis=1)[:, :_K]
        ids = np.take_along_axis(ids, nearest_indices, axis=1)
        scores = np.take_along_axis(scores, nearest_indices, axis=1)
    return ids
