"""Compare `shardivf load` from each file format with one `upsert` from memory.

    python scripts/bench/load_time.py sift-128

Each measurement is a new process that ends with a closed index on disk, and the input files are in
the page cache. Text formats contain the first fifth of the rows, and their baseline also includes
the time of the parsing library alone (pyarrow.csv or json). The script also reports the peak
memory of `shardivf.read`, and the startup time of three commands.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from dataset import Dataset
from measurement import measure_seconds
from reporting import create_parser, print_header, print_row
from shardivf_engine import run_server

# Text formats contain the row count divided by this value.
TEXT_ROW_DIVISOR = 5
STARTUP_RUN_COUNT = 5

# Prints the seconds that reading the input takes, which the baseline excludes.
UPSERT_SCRIPT = """
import sys, time, numpy, shardivf
start_time = time.perf_counter()
vectors = numpy.load(sys.argv[1])
print(time.perf_counter() - start_time)
with shardivf.open(sys.argv[2], metric=sys.argv[3]) as index:
    index.upsert(range(len(vectors)), vectors)
"""
READ_SCRIPT = """
import sys, shardivf
sum(map(len, shardivf.read(sys.argv[1])))
print(open("/proc/self/status").read())
"""


class ProcessResult(NamedTuple):
    seconds: float
    stdout: str


def write_fvecs(path: Path, vectors: np.ndarray) -> None:
    dim_column = np.full(len(vectors), vectors.shape[1], np.int32)
    np.column_stack([dim_column.view(np.float32), vectors]).tofile(path)


def write_hdf5(path: Path, vectors: np.ndarray) -> None:
    with h5py.File(path, "w") as file:
        file["train"] = vectors


def write_parquet(path: Path, vectors: np.ndarray) -> None:
    embeddings = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    table = pa.table({"id": np.arange(len(vectors)), "embedding": embeddings})
    pyarrow.parquet.write_table(table, path)


def write_csv(path: Path, vectors: np.ndarray) -> None:
    columns = {f"v{dimension}": column for dimension, column in enumerate(vectors.T.copy())}
    pyarrow.csv.write_csv(pa.table({"id": np.arange(len(vectors))} | columns), path)


def write_jsonl(path: Path, vectors: np.ndarray) -> None:
    with path.open("w") as file:
        for row, vector in enumerate(vectors):
            print(json.dumps({"id": row, "vector": vector.tolist()}), file=file)


def parse_jsonl(path: Path) -> None:
    with path.open() as file:
        for line in file:
            json.loads(line)


WRITERS: dict[str, Callable[[Path, np.ndarray], None]] = {
    "npy": np.save,
    "fvecs": write_fvecs,
    "hdf5": write_hdf5,
    "parquet": write_parquet,
    "csv": write_csv,
    "jsonl": write_jsonl,
}
TEXT_PARSERS = {"csv": pyarrow.csv.read_csv, "jsonl": parse_jsonl}


def run_python(*arguments: object) -> ProcessResult:
    command = [sys.executable, *map(str, arguments)]
    start_time = time.perf_counter()
    process = subprocess.run(command, check=True, capture_output=True, text=True)
    return ProcessResult(time.perf_counter() - start_time, process.stdout)


def measure_upsert_seconds(vectors: np.ndarray, metric: str) -> float:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "vectors.npy")
        np.save(path, vectors)
        result = run_python("-c", UPSERT_SCRIPT, path, Path(directory, "index"), metric)
    return result.seconds - float(result.stdout)


def measure_peak_megabytes(path: Path) -> int:
    """Return the peak resident memory of a process that reads the file at `path`."""
    process_status = run_python("-c", READ_SCRIPT, path).stdout
    peak_kilobytes = int(process_status.split("VmHWM:")[1].split()[0])
    return peak_kilobytes // 1000


def print_report(dataset: Dataset) -> None:
    upsert_seconds_by_row_count: dict[int, float] = {}
    for extension, write_file in WRITERS.items():
        row_count = len(dataset.train)
        if extension in TEXT_PARSERS:
            row_count //= TEXT_ROW_DIVISOR
        vectors = dataset.train[:row_count]
        if row_count not in upsert_seconds_by_row_count:
            upsert_seconds_by_row_count[row_count] = measure_upsert_seconds(vectors, dataset.metric)
        baseline_seconds = upsert_seconds_by_row_count[row_count]

        with tempfile.TemporaryDirectory() as directory:
            small_path = Path(directory, f"small.{extension}")
            path = Path(directory, f"vectors.{extension}")
            write_file(small_path, vectors[: row_count // 10])
            write_file(path, vectors)
            load_seconds = run_python(
                "-m", "shardivf", "load", Path(directory, "index"), path, "--metric", dataset.metric
            ).seconds
            if extension in TEXT_PARSERS:
                baseline_seconds += measure_seconds(partial(TEXT_PARSERS[extension], path))
            print_row(
                dataset.name,
                extension,
                f"{row_count:,}",
                f"{load_seconds:.1f} s",
                f"{baseline_seconds:.1f} s",
                f"{load_seconds / baseline_seconds:.2f}",
                f"{measure_peak_megabytes(small_path)}; {measure_peak_megabytes(path)}",
            )


def print_startup_times() -> None:
    with tempfile.TemporaryDirectory() as directory, run_server(directory, "--workers", "0"):
        connect_script = f"import shardivf; shardivf.connect({directory!r})"
        commands = {
            "shardivf --help": ("-m", "shardivf", "--help"),
            "import shardivf, and connect": ("-c", connect_script),
            "shardivf stats, served": ("-m", "shardivf", "stats", directory),
        }
        for name, arguments in commands.items():
            durations = [run_python(*arguments).seconds for _ in range(STARTUP_RUN_COUNT)]
            print(f"{name}: {np.median(durations):.2f} s")


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    print_startup_times()
    print_header(
        "Set",
        "Format",
        "Rows",
        "load",
        "Baseline",
        "Ratio",
        "Reader's peak MB, for a tenth and for all",
    )
    for dataset in map(Dataset, arguments.sets):
        print_report(dataset)


if __name__ == "__main__":
    main()
