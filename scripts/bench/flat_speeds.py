"""Compare the default call and `exact=True` with a flat index, on small sets and on noise.

    python scripts/bench/flat_speeds.py sift-128 minilm-384

These are the cases in which a flat index is the usual choice. The baseline is the faster of Faiss
IndexFlat and a NumPy product with a partition. shardivf is embedded, with default settings and no
`optimize()`, and is timed once it has no pending maintenance. The runs are interleaved.
"""

import time

import faiss
import numpy as np
from dataset import Dataset, K
from measurement import (
    CALL_MODES,
    QUERY_COUNT,
    BenchmarkRun,
    Engine,
    OperatingPoint,
    measure_interleaved,
)
from reporting import create_parser, print_header, print_row

import shardivf

ROUND_COUNT = 3
NOISE_RECORD_COUNT = 20_000
MAINTENANCE_POLL_SECONDS = 1.5
# These engines have no search parameters.
UNTUNED_POINT = OperatingPoint(search_parameter=0, rerank_depth=0, recall=1)


def create_baselines(dataset: Dataset) -> list[Engine]:
    is_l2 = dataset.metric == "l2"
    flat = faiss.IndexFlat(dataset.dim, faiss.METRIC_L2 if is_l2 else faiss.METRIC_INNER_PRODUCT)
    flat.add(dataset.train)
    half_squared_norms: np.ndarray = np.zeros(len(dataset.train), np.float32)
    if is_l2:
        half_squared_norms = (dataset.train**2).sum(axis=1) / 2

    def search_faiss(queries: np.ndarray, *_: object) -> np.ndarray:
        return flat.search(queries, K)[1]

    def search_numpy(queries: np.ndarray, *_: object) -> np.ndarray:
        return np.argpartition(half_squared_norms - queries @ dataset.train.T, K)[:, :K]

    return [Engine(search_faiss, ()), Engine(search_numpy, ())]


def wait_for_maintenance(index: shardivf.Index) -> None:
    time.sleep(MAINTENANCE_POLL_SECONDS)
    while index.stats().upkeep_seconds:
        time.sleep(MAINTENANCE_POLL_SECONDS)


def print_report(dataset: Dataset, name: str) -> None:
    """Print one table row. This replaces `dataset.ground_truth` with the exact results."""
    with shardivf.open(None, metric=dataset.metric) as index:

        def search_default(queries: np.ndarray, *_: object) -> np.ndarray:
            return index.search(queries, K).ids

        def search_exact(queries: np.ndarray, *_: object) -> np.ndarray:
            return index.search(queries, K, exact=True).ids

        index.upsert(range(len(dataset.train)), dataset.train)
        dataset.ground_truth = search_exact(dataset.test[:QUERY_COUNT])
        search_default(dataset.test[-QUERY_COUNT:])
        wait_for_maintenance(index)

        engines = [Engine(search_default, ()), Engine(search_exact, ()), *create_baselines(dataset)]
        runs = [BenchmarkRun(engine, UNTUNED_POINT) for engine in engines]
        default_speedups = []
        exact_speedups = []
        for mode in CALL_MODES:
            default, exact, *baselines = measure_interleaved(runs, dataset, mode, ROUND_COUNT)
            baseline_throughput = max(point.queries_per_second for point in baselines)
            default_speedups.append(f"{default.queries_per_second / baseline_throughput:.2f}x")
            exact_speedups.append(f"{exact.queries_per_second / baseline_throughput:.2f}x")
        recall = dataset.compute_recall(search_default(dataset.test[:QUERY_COUNT]))
    print_row(
        name,
        f"{len(dataset.train):,}",
        f"{recall:.3f}",
        ", ".join(default_speedups),
        ", ".join(exact_speedups),
    )


def create_noise_dataset(dataset: Dataset, rng: np.random.Generator) -> Dataset:
    """Return standard normal records and queries with the dimension of `dataset`."""
    noise = dataset.select_prefix(NOISE_RECORD_COUNT)
    noise.metric = "l2"
    noise.train = rng.standard_normal((NOISE_RECORD_COUNT, dataset.dim), np.float32)
    noise.test = rng.standard_normal((2 * QUERY_COUNT, dataset.dim), np.float32)
    return noise


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--counts", nargs="+", type=int, default=[1000, 4000, 100_000])
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    print_header(
        "Set",
        "Records",
        "Recall of the default call",
        "Default: batches, one query",
        "Exact: the same",
    )
    for dataset in map(Dataset, arguments.sets):
        for record_count in arguments.counts:
            print_report(dataset.select_prefix(record_count), dataset.name)
        print_report(create_noise_dataset(dataset, rng), f"Normal noise of width {dataset.dim}")


if __name__ == "__main__":
    main()
