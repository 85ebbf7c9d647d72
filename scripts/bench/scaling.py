"""Measure how time and memory grow from a data set to one that is ten times larger.

    python scripts/bench/scaling.py sift-128

At both sizes, the records and queries are those of the data set plus noise whose norm is the
median nearest-neighbor distance. The command line loads them from a file. The index is then opened
with two workers and optimized. Recall is relative to `exact=True`.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from dataset import Dataset, K, compute_id_recall
from measurement import CALL_MODES, QUERY_COUNT, measure_seconds
from reporting import create_parser, print_header, print_row
from shardivf_engine import (
    DEFAULT_CALL,
    WORKER_COUNT,
    compile_kernels,
    create_recall_engine,
    measure_memory,
    run_command,
    warm_up_index,
)

import shardivf

RECALL_QUERY_COUNT = 200
ROWS_PER_CHUNK = 100_000
ROUND_COUNT = 3
RUN_SECONDS = 1.0


def write_records(dataset: Dataset, record_count: int, path: Path) -> None:
    rng = np.random.default_rng(0)
    records = np.lib.format.open_memmap(path, "w+", np.float32, (record_count, dataset.dim))
    for start in range(0, record_count, ROWS_PER_CHUNK):
        end = min(start + ROWS_PER_CHUNK, record_count)
        records[start:end] = dataset.generate_perturbed_records(np.arange(start, end), rng)
    records.flush()


def measure_index(dataset: Dataset, record_count: int, directory: Path) -> dict[str, float]:
    """Build an index of `record_count` records under `directory`, and return metrics by name."""
    records_path = directory / "records.npy"
    index_directory = directory / "index"
    write_records(dataset, record_count, records_path)
    noise = dataset.generate_noise(QUERY_COUNT, np.random.default_rng(1))
    queries = dataset.test[:QUERY_COUNT] + noise

    metrics = {}
    metrics["Load, s"] = measure_seconds(
        partial(run_command, "load", index_directory, records_path, "--metric", dataset.metric)
    )
    records_path.unlink()
    with shardivf.open(index_directory, workers=WORKER_COUNT) as index:
        metrics["optimize(), s"] = measure_seconds(partial(warm_up_index, index, queries))

    start_time = time.perf_counter()
    with shardivf.open(index_directory, workers=WORKER_COUNT) as index:
        hits = index.search(queries[:RECALL_QUERY_COUNT], K)
        stats = index.stats()
        metrics["Reopening, s"] = time.perf_counter() - start_time
        true_ids = index.search(queries[:RECALL_QUERY_COUNT], K, exact=True).ids
        warm_up_index(index, queries)
        engine = create_recall_engine(index)
        for mode in CALL_MODES:
            throughputs = [
                engine.measure_throughput(DEFAULT_CALL, K, queries, mode, RUN_SECONDS)
                for _ in range(ROUND_COUNT)
            ]
            metrics[f"Microseconds a query, {mode.name}"] = 1e6 / float(np.median(throughputs))
        process_bytes = measure_memory(psutil.Process()).non_log_bytes - dataset.train.nbytes
    return metrics | {
        "Recall@10, per cent": 100 * compute_id_recall(hits.ids, true_ids),
        "Entries scanned": hits.scanned.mean(),
        "Cells": stats.nlist,
        "Copies": stats.copies,
        "Posting lists, MB": stats.memory_bytes / 1e6,
        "All processes, MB": process_bytes / 1e6,
        "Disk, MB": stats.disk_bytes / 1e6,
    }


def print_report(dataset: Dataset, scale_factor: int) -> None:
    record_counts = (len(dataset.train), scale_factor * len(dataset.train))
    results = []
    for record_count in record_counts:
        with tempfile.TemporaryDirectory() as directory:
            results.append(measure_index(dataset, record_count, Path(directory)))
    small_metrics, large_metrics = results
    print_header(dataset.name, *(f"{record_count:,}" for record_count in record_counts), "Ratio")
    for name, small in small_metrics.items():
        large = large_metrics[name]
        print_row(name, f"{small:,.1f}", f"{large:,.1f}", f"{large / small:.1f}")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--times", type=int, default=10)
    arguments = parser.parse_args()
    compile_kernels()
    for dataset in map(Dataset, arguments.sets):
        print_report(dataset, arguments.times)


if __name__ == "__main__":
    main()
