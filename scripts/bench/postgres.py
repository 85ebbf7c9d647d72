"""Compare single queries through `connect` with pgvector's HNSW index over a Unix socket.

    python scripts/bench/postgres.py minilm-384 --bin pg/bin

This requires psycopg, pgvector's Python package, and PostgreSQL with pgvector (conda-forge has
it). Both servers use their default index settings and run throughout. pgvector's `ef_search` is
the smallest that reaches a recall@10 of 0.95, and its table and index fit in its buffers. The
clients are Python processes that share the cores with the servers, and the runs are interleaved.
"""

import contextlib
import itertools
import multiprocessing
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psycopg
from dataset import Dataset, K
from measurement import CPU_COUNT, RECALL_TARGET, find_min_search_parameter, measure_seconds
from pgvector.psycopg import register_vector
from reporting import create_parser, print_header, print_row
from shardivf_engine import create_index_directory, run_server, warm_up_index

import shardivf

ROUND_COUNT = 3
RUN_SECONDS = 3.0
TUNING_QUERY_COUNT = 1000
CLIENT_COUNTS = (1, 16)
# The largest value that pgvector accepts.
MAX_EF_SEARCH = 1000

# Returns the ids of the neighbors of one query.
type QueryFunction = Callable[[np.ndarray], Any]


class Operator(NamedTuple):
    operator_class: str
    symbol: str


OPERATORS = {
    "l2": Operator("vector_l2_ops", "<->"),
    "cosine": Operator("vector_ip_ops", "<#>"),  # `Dataset` has normalized the vectors.
    "ip": Operator("vector_ip_ops", "<#>"),
}


class RunResult(NamedTuple):
    queries_per_second: float
    p50_milliseconds: float
    p99_milliseconds: float


@contextlib.contextmanager
def run_postgres(bin_directory: Path, buffer_megabytes: int) -> Iterator[str]:
    """Run a temporary PostgreSQL server, and yield the directory of its socket."""
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL does not run as root.
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)
        process_options: dict[str, Any] = {
            "user": user,
            "cwd": directory,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }
        init_command = [str(bin_directory / "initdb"), "-D", "data", "-U", "postgres"]
        subprocess.run(init_command, check=True, **process_options)
        server_command = [
            str(bin_directory / "postgres"),
            *("-D", "data"),
            *("-k", directory),
            "--listen_addresses=",
            f"--shared_buffers={buffer_megabytes}MB",
            f"--maintenance_work_mem={buffer_megabytes}MB",
            "--max_wal_size=16GB",
        ]
        ready_command = [str(bin_directory / "pg_isready"), "-h", directory]
        with subprocess.Popen(server_command, **process_options) as server:
            try:
                while server.poll() is None:
                    if subprocess.run(ready_command, **process_options).returncode == 0:
                        break
                    time.sleep(0.1)
                yield directory
            finally:
                server.send_signal(signal.SIGQUIT)


def load_table(socket_directory: str, dataset: Dataset) -> None:
    """Create the table `records` from `dataset`, and build its HNSW index."""
    operator_class = OPERATORS[dataset.metric].operator_class
    with psycopg.connect(host=socket_directory, user="postgres", autocommit=True) as connection:
        connection.execute("CREATE EXTENSION vector")
        register_vector(connection)
        connection.execute(
            f"CREATE TABLE records (id int, embedding vector({dataset.dim}) STORAGE PLAIN)"
        )
        with connection.cursor().copy("COPY records FROM STDIN WITH (FORMAT BINARY)") as copy:
            copy.set_types(["int4", "vector"])
            for row in enumerate(dataset.train):
                copy.write_row(row)
        connection.execute(f"SET max_parallel_maintenance_workers = {CPU_COUNT - 1}")
        connection.execute(f"CREATE INDEX ON records USING hnsw (embedding {operator_class})")
        connection.execute("VACUUM ANALYZE records")
        connection.execute("CHECKPOINT")


def connect_pgvector(socket_directory: str, metric: str, ef_search: int) -> QueryFunction:
    connection = psycopg.connect(host=socket_directory, user="postgres", autocommit=True)
    register_vector(connection)
    connection.execute(f"SET hnsw.ef_search = {min(max(ef_search, K), MAX_EF_SEARCH)}")
    statement = f"SELECT id FROM records ORDER BY embedding {OPERATORS[metric].symbol} %b LIMIT {K}"
    cursor = connection.cursor(binary=True)

    def run_query(query: np.ndarray) -> list[int]:
        return [row[0] for row in cursor.execute(statement, (query,), prepare=True).fetchall()]

    return run_query


def connect_shardivf(index_directory: Path) -> QueryFunction:
    index = shardivf.connect(index_directory)
    return lambda query: index.search(query, K).ids


def run_client(
    connect: Callable[[], QueryFunction], queries: np.ndarray, start_barrier: Any, results: Any
) -> None:
    """Query for `RUN_SECONDS` after `start_barrier`, and put the latencies in `results`."""
    run_query = connect()
    run_query(queries[0])
    start_barrier.wait()
    deadline = time.monotonic() + RUN_SECONDS
    latencies = []
    for query in itertools.cycle(queries):
        if time.monotonic() >= deadline:
            break
        latencies.append(measure_seconds(partial(run_query, query)))
    results.put(latencies)


def measure_clients(
    connect: Callable[[], QueryFunction], queries: np.ndarray, client_count: int
) -> RunResult:
    start_barrier = multiprocessing.Barrier(client_count)
    results: Any = multiprocessing.SimpleQueue()
    processes = [
        multiprocessing.Process(target=run_client, args=(connect, batch, start_barrier, results))
        for batch in np.array_split(queries, client_count)
    ]
    for process in processes:
        process.start()
    latencies = [seconds for _ in processes for seconds in results.get()]
    for process in processes:
        process.join()
    p50_milliseconds, p99_milliseconds = 1000 * np.percentile(latencies, [50, 99])
    return RunResult(len(latencies) / RUN_SECONDS, p50_milliseconds, p99_milliseconds)


def measure_recall(dataset: Dataset, run_query: QueryFunction) -> float:
    result_ids = [run_query(query) for query in dataset.test[:TUNING_QUERY_COUNT]]
    return dataset.compute_recall(np.array(result_ids))


def print_report(dataset: Dataset, socket_directory: str, index_directory: Path) -> None:
    def measure_pgvector_recall(ef_search: int) -> float:
        run_query = connect_pgvector(socket_directory, dataset.metric, ef_search)
        return measure_recall(dataset, run_query)

    ef_search = find_min_search_parameter(measure_pgvector_recall, RECALL_TARGET) or MAX_EF_SEARCH
    connectors = {
        f"pgvector, ef_search {ef_search}": partial(
            connect_pgvector, socket_directory, dataset.metric, ef_search
        ),
        "shardivf": partial(connect_shardivf, index_directory),
    }
    with shardivf.connect(index_directory) as index:
        warm_up_index(index, dataset.test)

    print_header(dataset.name, "Recall", "Clients", "Queries/s", "p50 ms", "p99 ms")
    for client_count in CLIENT_COUNTS:
        results: dict[str, list[RunResult]] = {name: [] for name in connectors}
        for _ in range(ROUND_COUNT):
            for name, connect in connectors.items():
                results[name].append(measure_clients(connect, dataset.test, client_count))
        for name, connect in connectors.items():
            median = RunResult(*np.median(results[name], axis=0))
            print_row(
                name,
                f"{measure_recall(dataset, connect()):.3f}",
                client_count,
                f"{median.queries_per_second:,.0f}",
                f"{median.p50_milliseconds:.2f}",
                f"{median.p99_milliseconds:.2f}",
            )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument(
        "--bin", type=Path, required=True, help="the directory of the PostgreSQL executables"
    )
    arguments = parser.parse_args()
    for dataset in map(Dataset, arguments.sets):
        buffer_megabytes = 4 * dataset.train.nbytes // 2**20 + 128
        with run_postgres(arguments.bin.absolute(), buffer_megabytes) as socket_directory:
            load_table(socket_directory, dataset)
            with create_index_directory(dataset) as index_directory, run_server(index_directory):
                print_report(dataset, socket_directory, index_directory)


if __name__ == "__main__":
    main()
