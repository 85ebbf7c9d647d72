"""Measure concurrent searches and writes from several client processes through `shardivf serve`.

    python scripts/bench/mixed_workload.py minilm-384

The index starts with 90% of the data set. Each writer inserts batches of the remainder and deletes
its earlier batches, so the size stays constant. Each searcher sends one query per call, with
default settings. --pace limits the write rate. With --unsettled, the measurement starts before
maintenance has processed the initial load.
"""

import argparse
import itertools
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np
import psutil
from dataset import Dataset, K
from reporting import print_header, print_row
from shardivf_engine import measure_memory, run_server

import shardivf

# The number of its own batches that a writer keeps in the index.
RETAINED_BATCH_COUNT = 20
# The time that the client processes get to start before the measurement.
STARTUP_SECONDS = 4

# The seconds of each call, by operation name.
type Latencies = dict[str, list[float]]


class TimeWindow(NamedTuple):
    """The period of a measurement, in `time.time()` values."""

    start_time: float
    end_time: float


def sleep_until(wake_time: float) -> None:
    time.sleep(max(0, wake_time - time.time()))


def run_writer(
    index: shardivf.Index,
    vectors: np.ndarray,
    first_id: int,
    arguments: argparse.Namespace,
    window: TimeWindow,
) -> Latencies:
    latencies: Latencies = {"inserts": [], "deletes": []}
    batch_size = arguments.batch
    interval_seconds = batch_size * arguments.writers / arguments.pace
    batch_number = 0
    while time.time() < window.end_time:
        sleep_until(window.start_time + batch_number * interval_seconds)
        offsets = batch_number * batch_size + np.arange(batch_size)
        batch = vectors[offsets % len(vectors)]
        insert_start_time = time.perf_counter()
        index.insert(first_id + offsets, batch)
        insert_end_time = time.perf_counter()
        latencies["inserts"].append(insert_end_time - insert_start_time)
        if batch_number >= RETAINED_BATCH_COUNT:
            index.delete(first_id + offsets - RETAINED_BATCH_COUNT * batch_size)
            latencies["deletes"].append(time.perf_counter() - insert_end_time)
        batch_number += 1
    return latencies


def run_searcher(index: shardivf.Index, queries: np.ndarray, window: TimeWindow) -> Latencies:
    latencies = []
    sleep_until(window.start_time)
    for query in itertools.cycle(queries):
        if time.time() >= window.end_time:
            break
        start_time = time.perf_counter()
        index.search(query, K)
        latencies.append(time.perf_counter() - start_time)
    return {"searches": latencies}


def run_workload(
    index: shardivf.Index,
    queries: np.ndarray,
    new_vectors: np.ndarray,
    writer_count: int,
    arguments: argparse.Namespace,
) -> None:
    """Run the clients, and print one table row for each operation."""
    with ProcessPoolExecutor(writer_count + arguments.searchers, get_context("spawn")) as pool:
        start_time = time.time() + STARTUP_SECONDS
        window = TimeWindow(start_time, start_time + arguments.seconds)
        futures = [
            pool.submit(run_searcher, index, batch, window)
            for batch in np.array_split(queries, arguments.searchers)
        ]
        for writer_index in range(writer_count):
            vectors = new_vectors[writer_index::writer_count]
            first_id = (writer_index + 1) << 40  # Each writer has its own range of ids.
            futures.append(pool.submit(run_writer, index, vectors, first_id, arguments, window))
        results = [future.result() for future in futures]

    batch_sizes = {"searches": 1, "inserts": arguments.batch, "deletes": arguments.batch}
    for operation, batch_size in batch_sizes.items():
        latencies = [seconds for result in results for seconds in result.get(operation, [])]
        if not latencies:
            continue
        print_row(
            arguments.searchers,
            writer_count,
            operation,
            batch_size,
            f"{batch_size * len(latencies) / arguments.seconds:,.0f}",
            *(f"{1000 * seconds:.2f}" for seconds in np.percentile(latencies, [50, 99, 100])),
        )


def print_memory_usage(server_pid: int) -> None:
    usage = measure_memory(psutil.Process(server_pid))
    print(
        f"\nThe server's processes use {usage.non_log_bytes / 1e6:,.0f} MB, "
        f"and map {usage.log_bytes / 1e6:,.0f} MB of cached log."
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("set", help="an ann-benchmarks HDF5 file, or a name from make_data.py")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--searchers", type=int, default=4)
    parser.add_argument("--writers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=100)
    parser.add_argument("--seconds", type=int, default=15)
    parser.add_argument(
        "--pace", type=float, default=np.inf, help="inserted records per second, of all writers"
    )
    parser.add_argument(
        "--unsettled", action="store_true", help="start right after the load, without optimize()"
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    dataset = Dataset(arguments.set)
    initial_count = len(dataset.train) * 9 // 10
    server_options = ("--metric", dataset.metric, "--workers", str(arguments.workers))
    with (
        tempfile.TemporaryDirectory() as directory,
        run_server(directory, *server_options) as server,
        shardivf.connect(directory) as index,
    ):
        index.upsert(np.arange(initial_count), dataset.train[:initial_count])
        if arguments.unsettled:
            writer_counts = [arguments.writers]
        else:
            index.optimize()
            writer_counts = sorted({0, arguments.writers})
        print_header(
            "Searchers", "Writers", "Calls", "Per call", "Per second", "p50 ms", "p99 ms", "Most"
        )
        new_vectors = dataset.train[initial_count:]
        for writer_count in writer_counts:
            run_workload(index, dataset.test, new_vectors, writer_count, arguments)
        print_memory_usage(server.pid)


if __name__ == "__main__":
    main()
