"""Measure recall and cost at each step of streaming runbooks; write a table and plots.

    python scripts/bench/drift.py minilm-384 --runbooks final_runbook.yaml

The runbooks are those of big-ann-benchmarks (neurips23/runbooks). The index has default settings,
and the steps run without pauses. The search steps cycle through three batches of 1,000 test
queries, which cover all clusters. After the last step, the entries scanned at a recall of 0.95 are
compared with those of a new build. The same is done for Faiss IVFFlat, which keeps its initial
centroids.
"""

import math
import time
from pathlib import Path

import numpy as np
from dataset import Dataset, K, compute_distance_recall
from measurement import RECALL_TARGET
from recall_targets import CostPoint, find_entry_counts, interpolate_entry_count
from reporting import create_parser, print_header, print_row
from runbook import RunbookGroundTruth, Step, read_steps, sort_by_cluster

import shardivf

QUERIES_PER_BATCH = 1000
BATCH_COUNT = 3
# Faiss is trained once it has this many records per centroid, and on that many.
TRAINING_ROWS_PER_CENTROID = 20
# The recall targets between which the cost at RECALL_TARGET is interpolated.
CURVE_RECALLS = (0.7, 0.85, 0.91, 0.94, 0.96, 0.98)
ALL_QUERIES = slice(None)


def get_faiss_nlist(record_count: int) -> int:
    return max(round(4 * math.sqrt(record_count)), 1)


class RunbookExecution:
    """The state of one runbook on one data set, and the measurements of its search steps.

    Attributes:
        rows_by_id: The data set row of each id, or -1 if the id is not in the index.
        points: The recall and cost of each search step.
        record_counts: The size of the index at each search step.
        initial_rows: The rows that were live when there were first enough to train Faiss.
    """

    def __init__(self, dataset: Dataset, steps: list[Step]) -> None:
        self._dataset = dataset
        self._queries = dataset.test[: QUERIES_PER_BATCH * BATCH_COUNT]
        self._ground_truth = RunbookGroundTruth(dataset, self._queries, steps)
        self.rows_by_id = np.full(len(dataset.train), -1)
        self.points: list[CostPoint] = []
        self.record_counts: list[int] = []
        self.initial_rows = self.rows_by_id[:0]

    @property
    def live_rows(self) -> np.ndarray:
        return self.rows_by_id[self.rows_by_id >= 0]

    def _find_neighbors(self, query_slice: slice) -> np.ndarray:
        live_mask = np.bincount(self.live_rows, minlength=len(self.rows_by_id)) > 0
        return self._ground_truth.find_neighbors(query_slice, live_mask)

    def _measure_search(
        self, index: shardivf.Index, query_slice: slice, recall: float | None = None
    ) -> CostPoint:
        queries = self._queries[query_slice]
        kth_rows = self._find_neighbors(query_slice)[:, -1]
        kth_distances = self._dataset.compute_distances(queries, kth_rows)
        hits = index.search(queries, K, recall=recall)
        achieved_recall = compute_distance_recall(hits.distances, kth_distances)
        return CostPoint(achieved_recall, hits.scanned.mean())

    def execute_step(self, index: shardivf.Index, step: Step) -> None:
        ids = np.arange(step.ids.start, step.ids.stop)
        if step.operation == "delete":
            index.delete(ids)
            self.rows_by_id[ids] = -1
        elif step.operation != "search":
            self.rows_by_id[ids] = step.rows.start + np.arange(len(ids))
            index.upsert(ids, self._dataset.train[self.rows_by_id[ids]])
        elif len(index) >= K:
            start = len(self.points) % BATCH_COUNT * QUERIES_PER_BATCH
            self.points.append(self._measure_search(index, slice(start, start + QUERIES_PER_BATCH)))
            self.record_counts.append(len(index))
        initial_count = len(self.initial_rows)
        if initial_count < TRAINING_ROWS_PER_CENTROID * get_faiss_nlist(initial_count):
            self.initial_rows = self.live_rows

    def measure_cost(self, index: shardivf.Index) -> float:
        """Return the entries that a query of `index` scans at `RECALL_TARGET`."""
        points = [self._measure_search(index, ALL_QUERIES, recall) for recall in CURVE_RECALLS]
        return interpolate_entry_count(points, RECALL_TARGET)

    def measure_optimized_cost(self, index: shardivf.Index) -> float:
        index.search(self._dataset.test[-QUERIES_PER_BATCH:], K)
        index.optimize()
        return self.measure_cost(index)

    def compute_faiss_cost(self, training_rows: np.ndarray) -> float:
        """Return the entries that IVFFlat scans at `RECALL_TARGET`, if trained on `training_rows`.

        That depends only on its coarse quantizer, so no records are added to it.
        """
        import faiss

        records = self._dataset.train
        live_rows = self.live_rows
        nlist = min(get_faiss_nlist(len(live_rows)), len(training_rows))
        metric = faiss.METRIC_L2 if self._dataset.metric == "l2" else faiss.METRIC_INNER_PRODUCT
        ivf = faiss.index_factory(self._dataset.dim, f"IVF{nlist},Flat", metric)
        ivf.cp.min_points_per_centroid = 1  # This only suppresses a warning.
        shuffled_rows = np.random.default_rng(0).permutation(training_rows)
        ivf.train(records[shuffled_rows[: TRAINING_ROWS_PER_CENTROID * nlist]])

        row_cells = np.full(len(records), -1)
        row_cells[live_rows] = ivf.quantizer.search(records[live_rows], 1)[1][:, 0]
        probe_order = ivf.quantizer.search(self._queries, nlist)[1]
        neighbor_cells = row_cells[self._find_neighbors(ALL_QUERIES)]
        neighbor_ranks = np.take_along_axis(np.argsort(probe_order, axis=1), neighbor_cells, axis=1)
        list_sizes = np.bincount(row_cells[live_rows], minlength=nlist)
        scanned_counts = list_sizes[probe_order].cumsum(axis=1).mean(axis=0)

        def compute_point(nprobe: int) -> CostPoint:
            # The small offset keeps the logarithm of the entry count finite.
            return CostPoint((neighbor_ranks < nprobe).mean(), scanned_counts[nprobe - 1] + 1e-9)

        return find_entry_counts([RECALL_TARGET], compute_point, nlist)[0]


def plot_execution(execution: RunbookExecution, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), layout="constrained")
    panels = figure.subplots(3, sharex=True)
    recalls, entry_counts = np.array(execution.points).T
    series = (
        (f"recall@{K}", recalls, (min(0.9, recalls.min()), 1.003)),
        ("entries scanned", entry_counts, (0, None)),
        ("live records", execution.record_counts, (0, None)),
    )
    for axes, (label, values, limits) in zip(panels, series, strict=True):
        axes.plot(values, color="black", linewidth=1)
        axes.set(ylabel=label, ylim=limits)
        axes.grid(alpha=0.3)
    panels[0].axhline(RECALL_TARGET, linestyle="--")
    panels[0].set_title(title)
    panels[-1].set_xlabel("search step")
    figure.savefig(path, dpi=90)


def format_cost_ratio(cost: float, rebuilt_cost: float) -> str:
    return f"{cost:,.0f} / {rebuilt_cost:,.0f} = {cost / rebuilt_cost:.2f}"


def run_runbook(dataset: Dataset, runbook_path: Path, output_directory: Path) -> None:
    steps = read_steps(runbook_path, len(dataset.train))
    execution = RunbookExecution(dataset, steps)
    with shardivf.open(None, metric=dataset.metric) as index:
        start_time = time.perf_counter()
        for step in steps:
            execution.execute_step(index, step)
        elapsed_seconds = time.perf_counter() - start_time
        final_cost = execution.measure_cost(index)
        optimized_cost = execution.measure_optimized_cost(index)
    with shardivf.open(None, metric=dataset.metric) as index:
        index.upsert(np.flatnonzero(execution.rows_by_id >= 0), dataset.train[execution.live_rows])
        rebuilt_cost = execution.measure_cost(index)
        optimized_rebuilt_cost = execution.measure_optimized_cost(index)
    faiss_cost = execution.compute_faiss_cost(execution.initial_rows)
    retrained_faiss_cost = execution.compute_faiss_cost(execution.live_rows)

    recalls, entry_counts = np.array(execution.points).T
    print_row(
        dataset.name,
        runbook_path.stem,
        f"{elapsed_seconds:.0f}",
        f"{recalls.min():.3f}",
        f"{recalls.mean():.3f}",
        f"{entry_counts.mean():,.0f}",
        format_cost_ratio(final_cost, rebuilt_cost),
        format_cost_ratio(optimized_cost, optimized_rebuilt_cost),
        format_cost_ratio(faiss_cost, retrained_faiss_cost),
    )
    plot_path = output_directory / f"{dataset.name}-{runbook_path.stem}.png"
    plot_execution(execution, f"{dataset.name}, {runbook_path.stem}", plot_path)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--runbooks", nargs="+", type=Path, required=True, metavar="YAML")
    parser.add_argument("--out", type=Path, default=Path("bench-results"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    print_header(
        "Set",
        "Runbook",
        "Seconds",
        "Least recall",
        "Mean recall",
        "Mean entries",
        "End / fresh, at once",
        "Both optimized",
        "Faiss, first / fresh centroids",
    )
    for dataset in map(Dataset, arguments.sets):
        sort_by_cluster(dataset)
        for runbook_path in arguments.runbooks:
            run_runbook(dataset, runbook_path, arguments.out)


if __name__ == "__main__":
    main()
