"""Measure the time to reopen an index and to replace a worker, and disk usage under overwrites.

    python scripts/bench/recovery.py tokens-768

times: The index is on disk under $TMPDIR and has two workers. The time to reopen runs from the
start of a new process to its first search result, with the files in the page cache. The crash
occurs after a fifth of the records were overwritten in batches.

disk: Every record is overwritten five times.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from dataset import Dataset, K
from reporting import create_parser, print_header, print_row

import shardivf

BATCH_SIZE = 1000
OVERWRITE_PASS_COUNT = 5
# This exits without closing the index, as a crash does, so the directory stays unchanged.
REOPEN_SCRIPT = """
import os, sys, shardivf
index = shardivf.open(sys.argv[1], workers=2)
index.search([1] * index.dim)
os._exit(0)
"""


def measure_reopen_seconds(directory: Path) -> float:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-c", REOPEN_SCRIPT, directory], check=True)
    return time.perf_counter() - start_time


def measure_replacement_seconds(
    index: shardivf.Index, dataset: Dataset, during_write: bool
) -> float:
    """Kill a worker, and return the seconds until the next search completes.

    A replacement normally reuses the posting lists in shared memory. If `during_write` is true,
    the worker misses an update, so its lists must be encoded again.
    """
    time.sleep(1)
    worker_pid = index.stats().workers[0].pid
    row_count = 0
    if during_write:
        os.kill(worker_pid, signal.SIGSTOP)
        row_count = BATCH_SIZE
    upsert_arguments = (range(row_count), dataset.train[:row_count])
    writer = threading.Thread(target=index.upsert, args=upsert_arguments)
    writer.start()
    time.sleep(0.3)
    start_time = time.perf_counter()
    os.kill(worker_pid, signal.SIGKILL)
    index.search(dataset.test[:100], K)
    elapsed_seconds = time.perf_counter() - start_time
    writer.join()
    return elapsed_seconds


def overwrite_records(
    index: shardivf.Index, dataset: Dataset, record_count: int, seed: int
) -> list[int]:
    """Upsert `record_count` random records again, and return `disk_bytes` after each batch."""
    ids = np.random.default_rng(seed).permutation(len(dataset.train))[:record_count]
    disk_sizes = []
    for start in range(0, record_count, BATCH_SIZE):
        batch_ids = ids[start : start + BATCH_SIZE]
        index.upsert(batch_ids, dataset.train[batch_ids])
        disk_sizes.append(index.stats().disk_bytes)
    return disk_sizes


def overwrite_and_crash(directory: Path, dataset: Dataset) -> None:
    """Overwrite a fifth of the records in a child process that exits without closing the index."""
    child_pid = os.fork()
    if child_pid == 0:
        index = shardivf.open(directory, workers=2)
        overwrite_records(index, dataset, len(dataset.train) // 5, seed=0)
        os._exit(0)
    os.waitpid(child_pid, 0)


def print_recovery_times(dataset: Dataset, directory: Path) -> None:
    with shardivf.open(directory, metric=dataset.metric, workers=2) as index:
        index.upsert(np.arange(len(dataset.train)), dataset.train)
        idle_replacement = measure_replacement_seconds(index, dataset, during_write=False)
        busy_replacement = measure_replacement_seconds(index, dataset, during_write=True)
    reopen_after_close = measure_reopen_seconds(directory)
    overwrite_and_crash(directory, dataset)
    reopen_after_crash = measure_reopen_seconds(directory)
    durations = (reopen_after_close, reopen_after_crash, idle_replacement, busy_replacement)
    print_row(dataset.name, *(f"{seconds:.1f} s" for seconds in durations))


def print_disk_usage(dataset: Dataset, directory: Path) -> None:
    record_count = len(dataset.train)
    with shardivf.open(directory, metric=dataset.metric) as index:
        index.upsert(np.arange(record_count), dataset.train)
        initial_bytes = index.stats().disk_bytes
        start_time = time.perf_counter()
        disk_sizes = []
        for seed in range(OVERWRITE_PASS_COUNT):
            disk_sizes += overwrite_records(index, dataset, record_count, seed)
        elapsed_seconds = time.perf_counter() - start_time
    final_bytes = sum(path.stat().st_size for path in directory.iterdir())
    reported_sizes = (initial_bytes, max(disk_sizes), final_bytes)
    print_row(
        dataset.name,
        *(f"{size_bytes / dataset.train.nbytes:.2f}" for size_bytes in reported_sizes),
        f"{OVERWRITE_PASS_COUNT * record_count / elapsed_seconds:,.0f}",
    )


# For each value of --only: the function that prints a data set's row, and the column names.
REPORTS = {
    "times": (
        print_recovery_times,
        ("Reopen after close", "After a kill", "Worker replaced", "If it missed a change"),
    ),
    "disk": (
        print_disk_usage,
        ("Disk / vectors, loaded", "At most", "At the end", "Records a second"),
    ),
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--only", choices=tuple(REPORTS))
    arguments = parser.parse_args()
    for name, (print_report, column_names) in REPORTS.items():
        if arguments.only not in (None, name):
            continue
        print_header("Set", *column_names)
        for dataset in map(Dataset, arguments.sets):
            with tempfile.TemporaryDirectory() as directory:
                print_report(dataset, Path(directory, "index"))


if __name__ == "__main__":
    main()
