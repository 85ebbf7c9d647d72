"""Compare filtered search at several selectivities with Faiss IVF and an IDSelector.

    python scripts/bench/filter_speeds.py sift-128 minilm-384

The filters are:

- random: a range of a random tag.
- labels: a subset of the data set's labels, restricted by the tag to the exact selectivity.
- opposed: the records at one end of the principal axis, with queries from its other end.

"Default" is the call without a probing option. Both engines are then tuned to a recall@10 of 0.95,
and timed as in compare.py. Faiss uses the faster of IVFFlat and PQ fast scan with re-ranking, and
its bitmap is created before timing.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from baselines import FaissIndex, create_cached_provider, get_faiss_baselines
from dataset import Dataset, K
from measurement import (
    RECALL_TARGET,
    BenchmarkRun,
    CallMode,
    Engine,
    OperatingPoint,
    Tuner,
    format_speedup,
    measure_interleaved,
)
from reporting import create_parser, print_header, print_row
from shardivf_engine import DEFAULT_CALL, create_recall_engine, open_benchmark_indexes

import shardivf

# The fractions of the records that the filters match.
SELECTIVITIES = (0.5, 0.1, 0.01, 0.0001)
QUERY_COUNT = 1000
ROUND_COUNT = 3
# The number of records from which the principal axis is estimated.
AXIS_SAMPLE_SIZE = 20_000


class FilterCase(NamedTuple):
    """A filter, the mask of the records that it matches, and the queries to run with it."""

    name: str
    where: dict[str, Any]
    match_mask: np.ndarray
    queries: np.ndarray


class SyntheticMetadata:
    """The fields of each record: a random tag, its label, and its rank on the principal axis."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        covariance = np.cov(dataset.train[:AXIS_SAMPLE_SIZE].T)
        self._axis = np.linalg.eigh(covariance).eigenvectors[:, -1].astype(np.float32)
        self._ranks = np.argsort(np.argsort(dataset.train @ self._axis))
        self._tags = np.random.default_rng(0).random(len(dataset.train))
        if dataset.labels is None:
            self._labels = np.zeros(len(dataset.train), int)
        else:
            self._labels = dataset.labels

    def create_rows(self) -> list[dict[str, Any]]:
        columns = (self._tags.tolist(), self._labels.tolist(), self._ranks.tolist())
        return [
            {"tag": tag, "label": label, "rank": rank}
            for tag, label, rank in zip(*columns, strict=True)
        ]

    def generate_cases(self, selectivity: float) -> Iterator[FilterCase]:
        test = self._dataset.test
        match_count = max(round(selectivity * len(self._tags)), K)
        tag_limit = float(np.sort(self._tags)[match_count])
        where: dict[str, Any] = {"tag": {"$lt": tag_limit}}
        yield FilterCase("random", where, self._tags < tag_limit, test[:QUERY_COUNT])

        if self._dataset.labels is not None:
            labels, label_sizes = np.unique(self._labels, return_counts=True)
            order = np.random.default_rng(1).permutation(len(labels))
            label_count = np.cumsum(label_sizes[order]).searchsorted(match_count) + 1
            selected_labels = labels[order[:label_count]]
            label_mask = np.isin(self._labels, selected_labels)
            max_tag = float(np.sort(self._tags[label_mask])[match_count - 1])
            where = {"label": {"$in": selected_labels.tolist()}, "tag": {"$lte": max_tag}}
            match_mask = label_mask & (self._tags <= max_tag)
            yield FilterCase("labels", where, match_mask, test[:QUERY_COUNT])

        opposed_queries = test[np.argsort(-(test @ self._axis))[:QUERY_COUNT]]
        where = {"rank": {"$lt": match_count}}
        yield FilterCase("opposed", where, self._ranks < match_count, opposed_queries)


def create_filtered_dataset(dataset: Dataset, case: FilterCase) -> Dataset:
    """Return a copy of `dataset` with the queries of `case` and their nearest matching records."""
    import faiss

    matching_rows = np.flatnonzero(case.match_mask)
    metric = faiss.METRIC_INNER_PRODUCT if dataset.metric == "ip" else faiss.METRIC_L2
    _, neighbors = faiss.knn(case.queries, dataset.train[matching_rows], K, metric)
    filtered_dataset = copy.copy(dataset)
    filtered_dataset.test = case.queries
    filtered_dataset.ground_truth = matching_rows[neighbors]
    return filtered_dataset


def create_filtered_baseline(index: FaissIndex, dataset: Dataset, case: FilterCase) -> Engine:
    """Return an engine whose search parameter 1 is the smallest nprobe that can reach the target.

    The cells of a smaller nprobe hold too few of the true neighbors. Skipping those values saves
    hours of tuning. Each increment of the parameter adds 1/16 of the smallest nprobe.
    """
    quantizer = index.ivf.quantizer
    nlist = index.ivf.nlist
    search_filtered = index.create_filtered_search(case.match_mask)
    neighbors = dataset.train[dataset.ground_truth.ravel()]
    neighbor_cells = quantizer.search(neighbors, 1)[1].reshape(dataset.ground_truth.shape)
    cell_ranks = np.argsort(quantizer.search(dataset.test, nlist)[1], axis=1)
    neighbor_ranks = np.take_along_axis(cell_ranks, neighbor_cells, axis=1)
    min_nprobe = int(np.quantile(neighbor_ranks, RECALL_TARGET, method="higher")) + 1

    def search(
        queries: np.ndarray, search_parameter: int, rerank_depth: int, mode: CallMode
    ) -> np.ndarray:
        nprobe = min(math.ceil(min_nprobe * (1 + (search_parameter - 1) / 16)), nlist)
        return search_filtered(queries, nprobe, rerank_depth, mode)

    return Engine(search, index.rerank_depths)


def find_fastest_baseline(
    dataset: Dataset, baselines: dict[str, Engine], tuners: dict[str, Tuner], mode: CallMode
) -> tuple[str, OperatingPoint]:
    """Return the name and the operating point of the fastest baseline at `RECALL_TARGET`."""
    points: dict[str, OperatingPoint] = {}
    for name, baseline in baselines.items():
        if points:
            # A baseline that is far slower even at its cheapest setting is not worth tuning.
            best_throughput = max(point.queries_per_second for point in points.values())
            max_throughput = baseline.measure_throughput(
                1, baseline.rerank_depths[0], dataset.test[:100], mode, 0.1
            )
            if max_throughput < best_throughput / 2:
                continue
        if point := tuners[name].find_fastest_point(RECALL_TARGET, mode):
            points[name] = point
    return max(points.items(), key=lambda item: item[1].queries_per_second)


def print_case(
    dataset: Dataset,
    case: FilterCase,
    faiss_indexes: dict[str, FaissIndex],
    indexes: dict[CallMode, shardivf.Index],
) -> None:
    baselines = {
        name: create_filtered_baseline(faiss_index, dataset, case)
        for name, faiss_index in faiss_indexes.items()
    }
    baseline_tuners = {name: Tuner(dataset, baseline) for name, baseline in baselines.items()}
    for mode, index in indexes.items():
        engine = create_recall_engine(index, case.where)
        tuner = Tuner(dataset, engine)
        default_run = BenchmarkRun(engine, tuner.create_point(DEFAULT_CALL, rerank_depth=K))
        name, baseline_point = find_fastest_baseline(dataset, baselines, baseline_tuners, mode)
        baseline_run = BenchmarkRun(baselines[name], baseline_point)
        default_point, tuned_point, baseline_point = measure_interleaved(
            [default_run, tuner.create_tuned_run(mode), baseline_run], dataset, mode, ROUND_COUNT
        )
        print_row(
            case.name,
            f"{case.match_mask.mean():.2%}",
            mode.name,
            *default_point.format_cells(),
            *tuned_point.format_cells(),
            name,
            *baseline_point.format_cells(),
            format_speedup(tuned_point, baseline_point),
        )


def print_report(dataset: Dataset) -> None:
    metadata = SyntheticMetadata(dataset)
    names = get_faiss_baselines(dataset)
    faiss_indexes = {}
    for name in (names.fast_scan, names.flat):
        spec = name.removeprefix("faiss:")
        faiss_indexes[spec] = FaissIndex(dataset, spec, create_cached_provider(dataset, name))
    with open_benchmark_indexes(dataset, metadata.create_rows()) as indexes:
        print(f"\n{dataset.name}: {indexes.summary}\n")
        print_header(
            "Filter",
            "Matches",
            "Calls",
            "Default recall",
            "Queries/s",
            "Tuned recall",
            "Queries/s",
            "Faiss",
            "Recall",
            "Queries/s",
            "Ratio",
        )
        for selectivity in SELECTIVITIES:
            for case in metadata.generate_cases(selectivity):
                filtered_dataset = create_filtered_dataset(dataset, case)
                print_case(filtered_dataset, case, faiss_indexes, indexes.by_mode)


def main() -> None:
    for dataset in map(Dataset, create_parser(__doc__).parse_args().sets):
        print_report(dataset)


if __name__ == "__main__":
    main()
