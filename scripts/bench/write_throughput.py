"""Measure durable upserts into a full index, and search throughput during inserts and deletes.

    python scripts/bench/write_throughput.py sift-128 --pace 10000

New records are those of the data set plus noise whose norm is the median nearest-neighbor
distance. Batches of 1,000 queries run first alone, and then concurrently with a thread that upserts
`--pace` records per second and deletes as many. Finally, 100,000 records are upserted in batches of
1,000 without a rate limit.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from dataset import Dataset
from measurement import BATCH_MODE, QUERY_COUNT
from reporting import create_parser, print_header, print_row
from shardivf_engine import (
    DEFAULT_CALL,
    WORKER_COUNT,
    create_index_directory,
    create_recall_engine,
    warm_up_index,
)

import shardivf

BATCH_SIZE = 1000
BATCH_COUNT = 100
SEARCH_SECONDS = 6.0
# The number of its own batches that the concurrent writer keeps in the index.
RETAINED_BATCH_COUNT = 5
# The first id of the concurrent writer, which is above the ids of the data set.
FIRST_TRANSIENT_ID = 10**12


def run_writer(
    index: shardivf.Index,
    batches: list[np.ndarray],
    records_per_second: float,
    should_stop: threading.Event,
) -> int:
    """Upsert and delete at the given rate until `should_stop`; return the upserted record count."""
    start_time = time.monotonic()
    batch_number = 0
    while True:
        scheduled_time = start_time + batch_number * BATCH_SIZE / records_per_second
        if should_stop.wait(max(scheduled_time - time.monotonic(), 0)):
            return batch_number * BATCH_SIZE
        ids = FIRST_TRANSIENT_ID + batch_number * BATCH_SIZE + np.arange(BATCH_SIZE)
        index.upsert(ids, batches[batch_number % len(batches)])
        index.delete(ids - RETAINED_BATCH_COUNT * BATCH_SIZE)
        batch_number += 1


def measure_upsert_rate(index: shardivf.Index, batches: list[np.ndarray], first_id: int) -> float:
    start_time = time.perf_counter()
    for batch_number, batch in enumerate(batches):
        index.upsert(first_id + batch_number * BATCH_SIZE + np.arange(BATCH_SIZE), batch)
    return len(batches) * BATCH_SIZE / (time.perf_counter() - start_time)


def print_report(index: shardivf.Index, dataset: Dataset, records_per_second: float) -> None:
    rows = np.arange(BATCH_SIZE * BATCH_COUNT)
    new_records = dataset.generate_perturbed_records(rows, np.random.default_rng(0))
    batches = np.split(new_records, BATCH_COUNT)
    warm_up_index(index, dataset.test)
    engine = create_recall_engine(index)

    def measure_search_throughput() -> float:
        queries = dataset.test[:QUERY_COUNT]
        return engine.measure_throughput(DEFAULT_CALL, 0, queries, BATCH_MODE, SEARCH_SECONDS)

    idle_throughput = measure_search_throughput()
    should_stop = threading.Event()
    start_time = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(run_writer, index, batches, records_per_second, should_stop)
        try:
            busy_throughput = measure_search_throughput()
        finally:
            should_stop.set()
    achieved_write_rate = writer.result() / (time.monotonic() - start_time)
    upsert_rate = measure_upsert_rate(index, batches, first_id=len(dataset.train))
    print_row(
        dataset.name,
        f"{upsert_rate:,.0f}",
        f"{idle_throughput:,.0f}",
        f"{achieved_write_rate:,.0f}",
        f"{busy_throughput / idle_throughput:.0%}",
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--pace", type=float, default=10_000)
    arguments = parser.parse_args()
    print_header("Set", "Upserts/s", "Queries/s, idle", "Pace reached", "Queries/s then, of idle")
    for dataset in map(Dataset, arguments.sets):
        with (
            create_index_directory(dataset) as directory,
            shardivf.open(directory, workers=WORKER_COUNT) as index,
        ):
            print_report(index, dataset, arguments.pace)


if __name__ == "__main__":
    main()
