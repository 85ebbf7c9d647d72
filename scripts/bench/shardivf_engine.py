"""shardivf as a benchmark engine, built and searched through its public interface."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from dataset import Dataset, K
from measurement import (
    BATCH_MODE,
    MAX_SEARCH_PARAMETER,
    QUERY_COUNT,
    SINGLE_QUERY_MODE,
    CallMode,
    Engine,
)

import shardivf

WORKER_COUNT = 2
# The search parameter of a recall engine that stands for a call without the `recall` option.
DEFAULT_CALL = 0


class BuildTimes(NamedTuple):
    """The seconds from `open` until `upsert` returns, and until `optimize` and `close` return."""

    upsert_seconds: float
    total_seconds: float


class BenchmarkIndexes(NamedTuple):
    """The index to use for each call mode, and a description of their common structure."""

    by_mode: dict[CallMode, shardivf.Index]
    summary: str


class MemoryUsage(NamedTuple):
    """A proportional set size, divided into the log's cached pages and everything else."""

    non_log_bytes: int
    log_bytes: int


class ServerInfo(NamedTuple):
    pid: int
    ready_line: str


def compile_kernels() -> None:
    """Fill the kernel cache, so that no measurement includes compilation."""
    shardivf.open(None).close()


def get_recall_target(search_parameter: int) -> float:
    """Map a search parameter to 0.5 to 0.999, finely enough to match a baseline's recall."""
    miss_rate = max(0.5 / (1 + search_parameter / 8) ** 1.5, 0.001)
    return round(1 - miss_rate, 4)


def create_recall_engine(index: shardivf.Index, where: dict[str, Any] | None = None) -> Engine:
    """Return an engine whose search parameter selects a recall target, or `DEFAULT_CALL`."""
    recall_targets = [None, *map(get_recall_target, range(1, MAX_SEARCH_PARAMETER + 1))]

    def search(
        queries: np.ndarray, search_parameter: int, rerank_depth: int, mode: CallMode
    ) -> np.ndarray:
        recall = recall_targets[search_parameter]
        return index.search(queries, mode.k, recall=recall, where=where).ids

    return Engine(search, (K,))


def create_nprobe_engine(index: shardivf.Index) -> Engine:
    """Return an engine whose search parameter is `nprobe`."""

    def search(queries: np.ndarray, nprobe: int, rerank_depth: int, mode: CallMode) -> np.ndarray:
        return index.search(queries, mode.k, nprobe=nprobe).ids

    return Engine(search, (K,))


def build_index(
    dataset: Dataset, directory: Path, metadata: list[dict[str, Any]] | None = None, **options: Any
) -> BuildTimes:
    start_time = time.perf_counter()
    with shardivf.open(directory, metric=dataset.metric, workers=WORKER_COUNT, **options) as index:
        index.upsert(np.arange(len(dataset.train)), dataset.train, metadata)
        upsert_seconds = time.perf_counter() - start_time
        index.optimize()
    return BuildTimes(upsert_seconds, time.perf_counter() - start_time)


def warm_up_index(index: shardivf.Index, queries: np.ndarray) -> None:
    """Search and optimize, so that no calibration runs during a measurement."""
    for batch in np.array_split(queries[-QUERY_COUNT:], 2):
        index.search(batch, K)
    index.optimize()


@contextlib.contextmanager
def create_index_directory(
    dataset: Dataset, metadata: list[dict[str, Any]] | None = None, **options: Any
) -> Iterator[Path]:
    """Yield a temporary directory that contains an optimized index of `dataset`.

    If $SHARDIVF_BUILDS is set, indexes without metadata or options are cached in that directory.
    """
    cache_directory = os.environ.get("SHARDIVF_BUILDS")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "index")
        if not cache_directory or metadata or options:
            build_index(dataset, directory, metadata, **options)
        else:
            cached_index = Path(cache_directory, dataset.fingerprint)
            if cached_index.exists():
                shutil.copytree(cached_index, directory)
            else:
                build_index(dataset, directory)
                shutil.copytree(directory, cached_index)
            os.sync()
        yield directory


def _describe_index(index: shardivf.Index, dataset: Dataset) -> str:
    stats = index.stats()
    hits = index.search(dataset.test[:QUERY_COUNT], K)
    return (
        f"shardivf has {stats.nlist:,} cells and copies={stats.copies}. "
        f"Its posting lists take {stats.memory_bytes / 1e6:,.0f} MB: "
        f"{stats.memory_bytes / stats.count:,.0f} bytes a record, "
        f"{stats.memory_bytes / dataset.train.nbytes:.1%} of the float32 vectors. "
        f"The default search has recall {dataset.compute_recall(hits.ids):.3f} "
        f"and scans {hits.scanned.mean():,.0f} entries."
    )


@contextlib.contextmanager
def open_benchmark_indexes(
    dataset: Dataset, metadata: list[dict[str, Any]] | None = None, **options: Any
) -> Iterator[BenchmarkIndexes]:
    """Yield two copies of one index: with workers for batches, and embedded for single queries."""
    with (
        create_index_directory(dataset, metadata, **options) as directory,
        shardivf.open(directory, workers=WORKER_COUNT) as worker_index,
    ):
        summary = _describe_index(worker_index, dataset)
        warm_up_index(worker_index, dataset.test)
        snapshot_directory = directory.with_name("copy")
        worker_index.snapshot(snapshot_directory)
        with shardivf.open(snapshot_directory) as embedded_index:
            warm_up_index(embedded_index, dataset.test)
            # Opening the directory again applies `threads=1` to the index that is already open.
            shardivf.open(snapshot_directory, threads=1).close()
            by_mode = {BATCH_MODE: worker_index, SINGLE_QUERY_MODE: embedded_index}
            yield BenchmarkIndexes(by_mode, summary)


def measure_memory(process: psutil.Process) -> MemoryUsage:
    """Return the memory usage of `process` and its workers."""
    mappings = [
        mapping for member in (process, *process.children()) for mapping in member.memory_maps()
    ]
    total_bytes = sum(mapping.pss for mapping in mappings)
    log_bytes = sum(mapping.pss for mapping in mappings if "/log-" in mapping.path)
    return MemoryUsage(total_bytes - log_bytes, log_bytes)


def run_command(*arguments: object) -> None:
    """Run the `shardivf` command in a new process, and discard its output."""
    command = [sys.executable, "-m", "shardivf", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def run_server(directory: Path | str, *options: str) -> Iterator[ServerInfo]:
    """Run `shardivf serve` on `directory`, and yield once it is ready."""
    command = [sys.executable, "-m", "shardivf", "serve", str(directory), *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            ready_line = process.stdout.readline()
            if not ready_line:
                raise SystemExit("The server exited before it was ready")
            yield ServerInfo(process.pid, ready_line)
        finally:
            process.terminate()
