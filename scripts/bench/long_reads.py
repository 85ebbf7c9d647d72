"""Measure how long a slow read delays concurrent searches and writes, on random vectors.

    python scripts/bench/long_reads.py --records 1000000

While each read runs, one thread searches and another upserts, each every 10 ms. Times are in
milliseconds.
"""

import argparse
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from reporting import print_header, print_row

import shardivf

DIM = 128
FIELD_COUNT = 40
CALL_INTERVAL_SECONDS = 0.01


def create_reads(index: shardivf.Index, queries: np.ndarray) -> dict[str, Callable[[], object]]:
    many_fields = {"$or": [{f"f{number}": 1} for number in range(FIELD_COUNT)]}
    return {
        "None": lambda: time.sleep(2),
        "`exact=True`, 1,000 queries": lambda: index.search(queries, exact=True),
        "`recall=1`, 100 queries": lambda: index.search(queries[:100], recall=1),
        "`nprobe=64`, 1,000 queries": lambda: index.search(queries, nprobe=64),
        f"First `count` on {FIELD_COUNT} fields": lambda: index.count(many_fields),
        "`get` of 200,000 records": lambda: index.get(range(200_000)),
        "`k=10000` with metadata, 20 queries": lambda: index.search(
            queries[:20], 10_000, with_metadata=True
        ),
    }


def measure_max_latency(call: Callable[[], object], is_done: threading.Event) -> float:
    max_seconds = 0.0
    while not is_done.wait(CALL_INTERVAL_SECONDS):
        start_time = time.perf_counter()
        call()
        max_seconds = max(max_seconds, time.perf_counter() - start_time)
    return max_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    record_count = parser.parse_args().records
    vectors = np.random.default_rng(0).random((record_count, DIM), np.float32)
    with shardivf.open(None, nlist=1024) as index, ThreadPoolExecutor(2) as pool:
        index.upsert(
            range(record_count), vectors, [{f"f{row % 1000}": 1} for row in range(record_count)]
        )
        index.optimize()
        calls = (lambda: index.search(vectors[0], nprobe=1), lambda: index.upsert(0, vectors[0]))
        print_header("Read", "Its duration", "Slowest search", "Slowest write")
        for name, read in create_reads(index, vectors[:1000]).items():
            is_done = threading.Event()
            futures = [pool.submit(measure_max_latency, call, is_done) for call in calls]
            start_time = time.perf_counter()
            read()
            durations = [time.perf_counter() - start_time]
            is_done.set()
            durations += [future.result() for future in futures]
            print_row(name, *(f"{1000 * seconds:,.0f}" for seconds in durations))


if __name__ == "__main__":
    main()
