"""Time each operation through each interface, on prefixes of a data set.

    python scripts/bench/interfaces.py sift-128 --sizes 1000 100000 1000000

Each table cell is the median latency in milliseconds, with default settings after `optimize()`.
The command line connects to a running server.
"""

import asyncio
import inspect
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from dataset import Dataset, K
from reporting import create_parser, print_header, print_row
from shardivf_engine import (
    WORKER_COUNT,
    create_index_directory,
    run_command,
    run_server,
    warm_up_index,
)

import shardivf

# An operation is repeated for this long, within the limits on its call count.
MEASUREMENT_SECONDS = 0.25
MIN_CALL_COUNT = 3
MAX_CALL_COUNT = 1000
BATCH_SIZE = 1000

# Takes an index handle and the number of the call, which varies the arguments.
type Operation = Callable[[Any, int], Any]


def create_operations(dataset: Dataset) -> dict[str, Operation]:
    queries = dataset.test
    records = dataset.train
    ids = np.arange(BATCH_SIZE)
    return {
        "search 1": lambda index, i: index.search(queries[i % len(queries)], K),
        "search 1, list": lambda index, i: index.search(
            queries[i % len(queries)].tolist(), K, with_metadata=True
        ),
        "search 1,000": lambda index, i: index.search(
            queries[i % 2 * BATCH_SIZE :][:BATCH_SIZE], K
        ),
        "get 10": lambda index, i: index.get((ids[:10] * 97 + i) % len(records)),
        "count": lambda index, i: index.count(),
        "upsert 1": lambda index, i: index.upsert(i % BATCH_SIZE, records[i % BATCH_SIZE]),
        "upsert 1,000": lambda index, i: index.upsert(ids, records[:BATCH_SIZE]),
        "delete 1": lambda index, i: index.delete(i),
    }


async def measure_median_latency(call: Callable[[int], Any]) -> float:
    """Return the median seconds of `call(call_number)`, including the wait for an awaitable."""
    latencies: list[float] = []
    while len(latencies) < MIN_CALL_COUNT or (
        sum(latencies) < MEASUREMENT_SECONDS and len(latencies) < MAX_CALL_COUNT
    ):
        start_time = time.perf_counter()
        result = call(len(latencies))
        if inspect.isawaitable(result):
            await result
        latencies.append(time.perf_counter() - start_time)
    return statistics.median(latencies)


def measure_table_cell(call: Callable[[int], Any]) -> str:
    return f"{1000 * asyncio.run(measure_median_latency(call)):.3g}"


def print_interface_row(
    name: str, index: shardivf.Index, dataset: Dataset, use_asyncio: bool = False
) -> None:
    # This restores the records that the previous row deleted.
    index.upsert(np.arange(BATCH_SIZE), dataset.train[:BATCH_SIZE])
    warm_up_index(index, dataset.test)
    handle = shardivf.aio(index) if use_asyncio else index
    operations = create_operations(dataset).values()
    cells = [measure_table_cell(partial(operation, handle)) for operation in operations]
    print_row(f"{len(dataset.train):,}", name, *cells)


def measure_command_cell(*arguments: object) -> str:
    return measure_table_cell(lambda _: run_command(*arguments))


def print_command_line_row(directory: Path, dataset: Dataset) -> None:
    query_path = directory.with_name("query.npy")
    batch_path = directory.with_name("batch.npy")
    np.save(query_path, dataset.test[:1])
    np.save(batch_path, dataset.test[:BATCH_SIZE])
    cells_by_operation = {
        "search 1": measure_command_cell("search", directory, query_path),
        "search 1,000": measure_command_cell("search", directory, batch_path, "--json"),
        "count": measure_command_cell("stats", directory),
        "upsert 1,000": measure_command_cell("load", directory, batch_path, "--first-id", 0),
    }
    cells = [cells_by_operation.get(name, "") for name in create_operations(dataset)]
    print_row(f"{len(dataset.train):,}", "command line", *cells)


def print_report(dataset: Dataset, directory: Path) -> None:
    with shardivf.open(directory) as index:
        print_interface_row("embedded", index, dataset)
        print_interface_row("embedded, awaited", index, dataset, use_asyncio=True)
        index.resize(WORKER_COUNT)
        print_interface_row("embedded, with workers", index, dataset)
    key_path = directory.with_name("key")
    run_command("keygen", directory, key_path)
    with (
        run_server(directory, "--listen", "tcp://127.0.0.1:0") as server,
        shardivf.connect(directory) as index,
    ):
        print_interface_row("connect", index, dataset)
        print_interface_row("connect, awaited", index, dataset, use_asyncio=True)
        endpoint = server.ready_line.split()[-1]
        with shardivf.connect(endpoint, key_file=key_path) as tcp_index:
            print_interface_row("TCP", tcp_index, dataset)
        print_command_line_row(directory, dataset)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[1000, 100_000, 1_000_000])
    arguments = parser.parse_args()
    for full_dataset in map(Dataset, arguments.sets):
        print_header("Records", "Interface", *create_operations(full_dataset))
        for dataset in map(full_dataset.select_prefix, arguments.sizes):
            with create_index_directory(dataset) as directory:
                print_report(dataset, directory)


if __name__ == "__main__":
    main()
