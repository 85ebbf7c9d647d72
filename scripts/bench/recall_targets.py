"""Measure the recall that each target achieves, and its cost relative to the best fixed nprobe.

    python scripts/bench/recall_targets.py minilm-384 words-384 skewed-64

"Loaded" is immediately after one upsert of the entire data set. The index then receives 1,000
other queries and is optimized. The fixed nprobe is chosen after the fact, for the same cells and
queries, and is interpolated between integers.
"""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
from dataset import Dataset, compute_distance_recall
from measurement import measure_seconds
from reporting import create_parser, print_header, print_row

import shardivf

K_VALUES = (1, 10, 100)
RECALL_TARGETS = (0.90, 0.95, 0.99)
QUERY_COUNT = 4000
CALIBRATION_QUERY_COUNT = 1000
# The ratio of consecutive nprobe values on a measured curve.
NPROBE_GROWTH_FACTOR = 1.4


class CostPoint(NamedTuple):
    """A recall, and the mean number of entries that a query scans to reach it."""

    recall: float
    entry_count: float


def interpolate_entry_count(points: list[CostPoint], recall_target: float) -> float:
    """Interpolate between the logarithms of miss rate and entry count, which are nearly linear."""
    recalls, entry_counts = np.array(points).T
    log_entry_count = np.interp(
        -np.log(1 - recall_target), -np.log(1 - recalls + 1e-6), np.log(entry_counts)
    )
    return float(np.exp(log_entry_count))


def find_entry_counts(
    recall_targets: Iterable[float], measure_nprobe: Callable[[int], CostPoint], max_nprobe: int
) -> list[float]:
    """Return the entry count at which a fixed nprobe reaches each of the ascending targets."""
    nprobe = 1
    points = [measure_nprobe(nprobe)]
    entry_counts = []
    for recall_target in recall_targets:
        while points[-1].recall < recall_target and nprobe < max_nprobe:
            nprobe = min(max(round(nprobe * NPROBE_GROWTH_FACTOR), nprobe + 1), max_nprobe)
            points.append(measure_nprobe(nprobe))
        entry_counts.append(interpolate_entry_count(points, recall_target))
    return entry_counts


def print_report(dataset: Dataset, index: shardivf.Index) -> None:
    queries = dataset.test[:-CALIBRATION_QUERY_COUNT][:QUERY_COUNT]
    kth_distances = {
        k: dataset.compute_distances(queries, dataset.ground_truth[: len(queries), k - 1])
        for k in K_VALUES
    }

    def measure_search(k: int, nprobe: int | None = None, recall: float | None = None) -> CostPoint:
        hits = index.search(queries, k, recall=recall, nprobe=nprobe)
        achieved_recall = compute_distance_recall(hits.distances, kth_distances[k])
        return CostPoint(achieved_recall, hits.scanned.mean())

    def measure_targets() -> dict[tuple[int, float], CostPoint]:
        cases = itertools.product(K_VALUES, RECALL_TARGETS)
        return {(k, target): measure_search(k, recall=target) for k, target in cases}

    ids = np.arange(len(dataset.train))
    load_seconds = measure_seconds(partial(index.upsert, ids, dataset.train))
    loaded_points = measure_targets()
    index.search(dataset.test[-CALIBRATION_QUERY_COUNT:])
    optimize_seconds = measure_seconds(index.optimize)
    stats = index.stats()
    optimized_points = measure_targets()

    print(
        f"\n{dataset.name}: loaded in {load_seconds:.1f} s and optimized in "
        f"{optimize_seconds:.1f} s, with {stats.nlist:,} cells and copies={stats.copies}; "
        f"estimated recall {stats.estimated_recall:.3f}.\n"
    )
    print_header(
        "k", "Target", "Recall, loaded", "Recall, optimized", "Entries", "Fixed nprobe", "Ratio"
    )
    for k in K_VALUES:
        fixed_counts = find_entry_counts(RECALL_TARGETS, partial(measure_search, k), stats.nlist)
        for target, fixed_count in zip(RECALL_TARGETS, fixed_counts, strict=True):
            point = optimized_points[k, target]
            print_row(
                k,
                target,
                f"{loaded_points[k, target].recall:.3f}",
                f"{point.recall:.3f}",
                f"{point.entry_count:,.0f}",
                f"{fixed_count:,.0f}",
                f"{point.entry_count / fixed_count:.2f}",
            )


def main() -> None:
    for dataset in map(Dataset, create_parser(__doc__).parse_args().sets):
        with shardivf.open(None, metric=dataset.metric) as index:
            print_report(dataset, index)


if __name__ == "__main__":
    main()
