"""Compare shardivf with other libraries at equal recall; write a table and a plot per data set.

    python scripts/bench/compare.py sift-128 ~/glove-100-angular.hdf5

For batches, shardivf has two workers and the baselines use every core. For single queries,
shardivf is embedded and every engine has one thread. One baseline runs at a time, in its own
process, interleaved with shardivf. Each ratio compares the two median throughputs.
"""

import argparse
import contextlib
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from baselines import get_default_baselines, is_cached, load_baseline
from dataset import Dataset, K
from measurement import (
    BATCH_MODE,
    CALL_MODES,
    RECALL_TARGET,
    BenchmarkRun,
    CallMode,
    Engine,
    OperatingPoint,
    Tuner,
    format_speedup,
    measure_interleaved,
)
from reporting import create_parser, format_header, format_row
from shardivf_engine import (
    DEFAULT_CALL,
    BenchmarkIndexes,
    compile_kernels,
    create_nprobe_engine,
    create_recall_engine,
    get_recall_target,
    open_benchmark_indexes,
)
from subprocess_engine import BaselineUnavailableError, start_baseline
from threadpoolctl import threadpool_info

# This target is timed once, and appears only in the plot.
LOW_RECALL = 0.90
HIGH_RECALL = 0.99
LARGE_K = 100
# The (recall target, k) pairs, in the order of measurement.
CASES = ((LOW_RECALL, K), (RECALL_TARGET, K), (HIGH_RECALL, K), (RECALL_TARGET, LARGE_K))
# A baseline that is this many times slower than an earlier one at RECALL_TARGET skips later cases.
MAX_SLOWDOWN_FACTOR = 4
# The parameters of both engines in `compare_fixed_parameters`.
FIXED_NLIST = 1000
FIXED_NPROBE = 8
COLUMN_NAMES = (
    "Calls",
    "k",
    "Baseline",
    "Search parameter, re-rank depth",
    "Recall",
    "Queries/s",
    "shardivf",
    "Recall",
    "Queries/s",
    "Ratio",
)
TABLE_HEADER = format_header(*COLUMN_NAMES)

# The measured points of each (call mode, engine name).
type Curves = defaultdict[tuple[CallMode, str], list[OperatingPoint]]


def format_padded_row(*cells: object) -> str:
    """Return a table row that starts with `cells`, and whose remaining columns are empty."""
    empty_cells = [""] * (len(COLUMN_NAMES) - len(cells))
    return format_row(*cells, *empty_cells)


def format_comparison_row(
    mode: CallMode,
    baseline_name: str,
    baseline_point: OperatingPoint,
    shardivf_point: OperatingPoint,
    shardivf_option: str,
) -> str:
    return format_row(
        mode.name,
        mode.k,
        baseline_name,
        f"{baseline_point.search_parameter}, {baseline_point.rerank_depth}",
        *baseline_point.format_cells(),
        shardivf_option,
        *shardivf_point.format_cells(),
        format_speedup(shardivf_point, baseline_point),
    )


class Comparison:
    """Compares shardivf with one baseline after another, and adds the results to `curves`."""

    def __init__(
        self, dataset: Dataset, indexes: BenchmarkIndexes, round_count: int, curves: Curves
    ) -> None:
        self._dataset = dataset
        self._indexes = indexes.by_mode
        self._round_count = round_count
        self._curves = curves
        self._engines = {mode: create_recall_engine(index) for mode, index in self._indexes.items()}
        self._tuner = Tuner(dataset, self._engines[BATCH_MODE])
        # The speedup of shardivf over the fastest baseline so far, at RECALL_TARGET.
        self._min_speedups = dict.fromkeys(CALL_MODES, math.inf)

    def compare_default_call(self, mode: CallMode) -> str:
        """Return the table row that compares the default call with shardivf's best fixed nprobe."""
        nprobe_tuner = Tuner(self._dataset, create_nprobe_engine(self._indexes[mode]))
        runs = [
            nprobe_tuner.create_tuned_run(mode),
            BenchmarkRun(
                self._engines[mode], self._tuner.create_point(DEFAULT_CALL, rerank_depth=K)
            ),
        ]
        nprobe_point, default_point = measure_interleaved(
            runs, self._dataset, mode, self._round_count
        )
        return format_comparison_row(
            mode, "shardivf's best nprobe", nprobe_point, default_point, "the default call"
        )

    def compare_baseline(self, name: str, baseline: Engine) -> Iterator[str]:
        """Yield the table rows of one baseline."""
        baseline_tuner = Tuner(self._dataset, baseline)
        for base_mode in CALL_MODES:
            for recall_target, k in CASES:
                mode = base_mode._replace(k=k)
                baseline_point = baseline_tuner.find_fastest_point(recall_target, mode)
                shardivf_point = self._tuner.find_point(recall_target, rerank_depth=K, k=k)
                if baseline_point is None or shardivf_point is None:
                    subject = "it" if baseline_point is None else "shardivf"
                    yield format_padded_row(mode.name, k, name, f"{subject} missed {recall_target}")
                    continue

                runs = [
                    BenchmarkRun(baseline, baseline_point),
                    BenchmarkRun(self._engines[base_mode], shardivf_point),
                ]
                baseline_point, shardivf_point = self._measure_case(
                    name, runs, base_mode, recall_target, k
                )
                if recall_target > LOW_RECALL:
                    option = f"recall={get_recall_target(shardivf_point.search_parameter)}"
                    yield format_comparison_row(mode, name, baseline_point, shardivf_point, option)
                if (recall_target, k) == (RECALL_TARGET, K):
                    speedup = shardivf_point.queries_per_second / baseline_point.queries_per_second
                    self._min_speedups[base_mode] = min(speedup, self._min_speedups[base_mode])
                    if self._is_too_slow(base_mode, speedup):
                        break

    def _measure_case(
        self, name: str, runs: list[BenchmarkRun], base_mode: CallMode, recall_target: float, k: int
    ) -> tuple[OperatingPoint, OperatingPoint]:
        """Time the `runs` of the baseline `name` and of shardivf, and add them to the curves."""
        round_count = 1 if recall_target == LOW_RECALL else self._round_count
        baseline_point, shardivf_point = measure_interleaved(
            runs, self._dataset, base_mode._replace(k=k), round_count
        )
        if k == K:
            self._curves[base_mode, name].append(baseline_point)
            self._curves[base_mode, "shardivf"].append(shardivf_point)
        return baseline_point, shardivf_point

    def _is_too_slow(self, mode: CallMode, speedup: float) -> bool:
        """Return whether a baseline over which shardivf has `speedup` skips its later cases."""
        return speedup > MAX_SLOWDOWN_FACTOR * self._min_speedups[mode]


def compare_baselines(
    dataset: Dataset, baseline_names: list[str], python: str, round_count: int, curves: Curves
) -> Iterator[str]:
    """Yield the lines of the main table.

    To save memory, this replaces `dataset.train` with an empty array once shardivf has loaded it.
    A caller that needs the vectors afterwards must open the data set again.
    """
    # Building has the highest peak memory, so it happens while no other index is open.
    for name in baseline_names:
        if not is_cached(dataset, name):
            # A failure recurs below, where it is reported.
            with (
                contextlib.suppress(BaselineUnavailableError),
                start_baseline(python, dataset, name),
            ):
                pass
    with open_benchmark_indexes(dataset) as indexes:
        dataset.train = dataset.train[:0].copy()  # Each baseline's process loads its own copy.
        comparison = Comparison(dataset, indexes, round_count, curves)
        yield from (indexes.summary, "", TABLE_HEADER)
        for mode in CALL_MODES:
            yield comparison.compare_default_call(mode)
        for name in baseline_names:
            try:
                with start_baseline(python, dataset, name) as baseline:
                    yield from comparison.compare_baseline(name, baseline)
            except BaselineUnavailableError as error:
                yield format_padded_row("", "", name, f"skipped: {error}")


def compare_fixed_parameters(dataset: Dataset, round_count: int) -> Iterator[str]:
    """Yield the lines of a comparison with Faiss IVFFlat at equal nlist and nprobe."""
    name = f"faiss:IVF{FIXED_NLIST},Flat"
    baseline = load_baseline(dataset, name)
    with open_benchmark_indexes(dataset, nlist=FIXED_NLIST) as indexes:
        title = f"Fixed parameters, nlist={FIXED_NLIST} and nprobe={FIXED_NPROBE}:"
        yield from ("", title, "", TABLE_HEADER)
        for mode in CALL_MODES:
            runs = [
                BenchmarkRun(
                    engine, Tuner(dataset, engine).create_point(FIXED_NPROBE, rerank_depth=K)
                )
                for engine in (baseline, create_nprobe_engine(indexes.by_mode[mode]))
            ]
            baseline_point, shardivf_point = measure_interleaved(runs, dataset, mode, round_count)
            option = f"nprobe={FIXED_NPROBE}"
            yield format_comparison_row(mode, name, baseline_point, shardivf_point, option)


def plot_curves(curves: Curves, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for axes, mode in zip(figure.subplots(1, len(CALL_MODES)), CALL_MODES, strict=True):
        for (curve_mode, name), points in curves.items():
            if curve_mode != mode:
                continue
            throughputs_by_recall = defaultdict(list)
            for point in points:
                throughputs_by_recall[point.recall].append(point.queries_per_second)
            recalls = sorted(throughputs_by_recall)
            medians = [statistics.median(throughputs_by_recall[recall]) for recall in recalls]
            style = {"color": "black", "linewidth": 2.5} if name == "shardivf" else {}
            axes.semilogy(recalls, medians, marker="o", label=name, **style)
        axes.set(title=f"{title}, {mode.name}", xlabel=f"recall@{K}", ylabel="queries per second")
        axes.grid(which="both", alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)


def generate_report(
    dataset: Dataset, arguments: argparse.Namespace, curves: Curves
) -> Iterator[str]:
    yield f"## {dataset.name}: {len(dataset.train):,} x {dataset.dim}, {dataset.metric}"
    yield ""
    baseline_names = arguments.baseline_names or get_default_baselines(dataset)
    yield from compare_baselines(
        dataset, baseline_names, arguments.baseline_python, arguments.rounds, curves
    )
    if dataset.name in arguments.fixed_parameter_sets:
        yield from compare_fixed_parameters(Dataset(str(dataset.path)), arguments.rounds)
    architectures = {
        str(pool["architecture"]) for pool in threadpool_info() if "architecture" in pool
    }
    yield from ("", f"OpenBLAS kernels: {', '.join(sorted(architectures))}.", "")


def write_report(dataset: Dataset, arguments: argparse.Namespace) -> None:
    curves: Curves = defaultdict(list)
    with (arguments.out / f"{dataset.name}.md").open("w", encoding="utf-8") as report_file:
        for line in generate_report(dataset, arguments, curves):
            print(line, flush=True)
            print(line, file=report_file)
    plot_curves(curves, dataset.name, arguments.out / f"{dataset.name}.png")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument(
        "--peers",
        dest="baseline_names",
        nargs="+",
        metavar="FAMILY:SPEC",
        help="the baselines (see baselines.py); by default, one of each family",
    )
    parser.add_argument(
        "--textbook",
        dest="fixed_parameter_sets",
        nargs="+",
        default=[],
        metavar="NAME",
        help="data sets on which to also compare with Faiss IVFFlat at equal nlist and nprobe",
    )
    parser.add_argument(
        "--peer-python",
        dest="baseline_python",
        default=sys.executable,
        metavar="PATH",
        help="the Python interpreter in which the baselines are installed",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("bench-results"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    compile_kernels()
    for source in arguments.sets:
        write_report(Dataset(source), arguments)


if __name__ == "__main__":
    main()
