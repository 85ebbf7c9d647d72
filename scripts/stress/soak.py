"""Run many clients against one server for a long time. Exit with 1 on any error or resource leak.

    python scripts/stress/soak.py --clients 64 --minutes 20

Each client has its own connection, inserts, deletes and searches, and verifies every response. The
memory and descriptors of the server and its workers in the last quarter of the run are compared
with those in the second quarter.
"""

import argparse
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import (
    STATIC_ROW_COUNT,
    ServerProcess,
    VerifyingSearcher,
    VerifyingWriter,
    check_invariant,
    make_static_vectors,
)

import shardivf

# The number of times that resource usage is measured. It must be a multiple of 4.
SAMPLE_COUNT = 40
# The largest accepted ratio of the usage in the last quarter to that in the second.
MAX_GROWTH_RATIO = 1.1


class ResourceUsage(NamedTuple):
    """The totals of the server and its workers."""

    memory_megabytes: float
    descriptor_count: float
    disk_megabytes: float


class SoakResult(NamedTuple):
    operation_counts: Counter[str]
    samples: list[ResourceUsage]


def measure_resource_usage(server: ServerProcess) -> ResourceUsage:
    processes = [server.process, *server.process.children()]
    with shardivf.connect(server.index_directory) as index:
        disk_bytes = index.stats().disk_bytes
    return ResourceUsage(
        memory_megabytes=sum(process.memory_info().rss for process in processes) / 1e6,
        descriptor_count=sum(process.num_fds() for process in processes),
        disk_megabytes=disk_bytes / 1e6,
    )


def run_soak_test(
    server: ServerProcess, client_count: int, duration_seconds: float, pause_seconds: float
) -> SoakResult:
    should_stop = threading.Event()
    samples: list[ResourceUsage] = []

    def run_client(client_index: int) -> Counter[str]:
        with shardivf.connect(server.index_directory) as index:
            writer = VerifyingWriter(index, writer_index=client_index)
            searcher = VerifyingSearcher(index, seed=client_index)
            while not should_stop.wait(pause_seconds):
                writer.run_step()
                searcher.run_step()
            writer.verify_records()
        return writer.operation_counts + searcher.operation_counts

    with ThreadPoolExecutor(client_count) as pool:
        futures = [pool.submit(run_client, client_index) for client_index in range(client_count)]
        start_time = time.monotonic()
        try:
            while len(samples) < SAMPLE_COUNT and not any(future.done() for future in futures):
                sample_time = start_time + duration_seconds * (len(samples) + 1) / SAMPLE_COUNT
                time.sleep(max(sample_time - time.monotonic(), 0))
                samples.append(measure_resource_usage(server))
        finally:
            should_stop.set()
    return SoakResult(sum((future.result() for future in futures), Counter()), samples)


def report_and_verify(result: SoakResult) -> None:
    print(", ".join(f"{count:,} {name}" for name, count in result.operation_counts.items()))
    quarters = [
        ResourceUsage(*samples.mean(axis=0)) for samples in np.split(np.array(result.samples), 4)
    ]
    print("Memory, MB, by quarter:", *(f"{usage.memory_megabytes:,.0f}" for usage in quarters))
    print("Descriptors, by quarter:", *(f"{usage.descriptor_count:,.0f}" for usage in quarters))
    print("Disk, MB, by quarter:", *(f"{usage.disk_megabytes:,.0f}" for usage in quarters))
    check_invariant(
        "writes with unknown outcome" not in result.operation_counts, "a write received no response"
    )
    _, baseline, _, final = quarters
    check_invariant(
        final.memory_megabytes <= MAX_GROWTH_RATIO * baseline.memory_megabytes,
        "the server's memory usage keeps growing",
    )
    check_invariant(
        final.descriptor_count <= MAX_GROWTH_RATIO * baseline.descriptor_count,
        "the server's descriptor count keeps growing",
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument(
        "--pause", type=float, default=0, help="seconds between two iterations of a client"
    )
    arguments = parser.parse_args()
    # The path must be short enough for the Unix sockets in it.
    with tempfile.TemporaryDirectory(dir="/tmp") as work_directory:
        server = ServerProcess(Path(work_directory), worker_count=2)
        try:
            server.wait_until_ready()
            with shardivf.connect(server.index_directory) as index:
                index.upsert(range(STATIC_ROW_COUNT), make_static_vectors())
            duration_seconds = 60 * arguments.minutes
            result = run_soak_test(server, arguments.clients, duration_seconds, arguments.pause)
        finally:
            server.terminate()
        stderr = server.stderr_path.read_text()
        check_invariant(not stderr, stderr[:3000])
    report_and_verify(result)


if __name__ == "__main__":
    main()
