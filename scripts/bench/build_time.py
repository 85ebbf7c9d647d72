"""Compare the time to build an index with Faiss IVF2048,Flat (train and add) and SymphonyQG.

    python scripts/bench/build_time.py minilm-384 --peer-python baselines/bin/python

shardivf has two workers and default settings, and its time includes syncing the log. The baselines
are built in memory.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from baselines import GRAPH_BASELINE
from dataset import Dataset
from reporting import create_parser, print_header, print_row
from shardivf_engine import build_index, compile_kernels

FAISS_BASELINE = "faiss:IVF2048,Flat"
BUILD_SCRIPT = """
import sys, baselines, dataset
print(baselines.measure_build_seconds(dataset.Dataset(sys.argv[1]), sys.argv[2]))
"""


def measure_baseline_seconds(python: str, dataset: Dataset, name: str) -> float:
    """Build the baseline `name` in a subprocess of `python`, and return its build time."""
    command = [str(Path(python).absolute()), "-c", BUILD_SCRIPT, str(dataset.path.absolute()), name]
    output = subprocess.check_output(command, cwd=Path(__file__).parent)
    return float(output.split()[-1])


def print_report(dataset: Dataset, python: str) -> None:
    faiss_seconds = measure_baseline_seconds(python, dataset, FAISS_BASELINE)
    with tempfile.TemporaryDirectory() as directory:
        times = build_index(dataset, Path(directory))
    graph_seconds = measure_baseline_seconds(python, dataset, GRAPH_BASELINE)
    for milestone, seconds, baseline_name, baseline_seconds in (
        ("upsert returns", times.upsert_seconds, FAISS_BASELINE, faiss_seconds),
        ("closed", times.total_seconds, GRAPH_BASELINE, graph_seconds),
    ):
        print_row(
            dataset.name,
            milestone,
            f"{seconds:.1f}",
            baseline_name,
            f"{baseline_seconds:.1f}",
            f"{baseline_seconds / seconds:.2f}",
        )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument(
        "--peer-python", dest="baseline_python", default=sys.executable, metavar="PATH"
    )
    arguments = parser.parse_args()
    compile_kernels()
    print_header("Set", "Until", "Seconds", "Baseline", "Seconds", "Ratio")
    for dataset in map(Dataset, arguments.sets):
        print_report(dataset, arguments.baseline_python)


if __name__ == "__main__":
    main()
