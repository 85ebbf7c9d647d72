"""Compare loading in batches of 1,000 with one bulk load, and measure list imbalance under skew.

    python scripts/bench/growth.py sift-128 tokens-768

For the imbalance, the second half of the records is replaced by one dense cluster, which is
inserted last, in batches. Each of its records is the mean of three of the 1% of the data set that
is nearest to the first record.
"""

import time
from typing import NamedTuple

import numpy as np
from dataset import Dataset, K
from reporting import create_parser, print_header, print_row
from shardivf_engine import compile_kernels

import shardivf

BATCH_SIZE = 1000
QUERY_COUNT = 1000


class LoadResult(NamedTuple):
    seconds: float
    recall: float
    scanned_count: float

    def format_cell(self) -> str:
        return f"{self.seconds:.1f} s; {self.recall:.3f} from {self.scanned_count:,.0f}"


def append_vectors(index: shardivf.Index, vectors: np.ndarray, batch_size: int) -> None:
    for start in range(0, len(vectors), batch_size):
        batch = vectors[start : start + batch_size]
        index.upsert(len(index) + np.arange(len(batch)), batch)


def measure_load(dataset: Dataset, batch_size: int) -> LoadResult:
    with shardivf.open(None, metric=dataset.metric) as index:
        start_time = time.perf_counter()
        append_vectors(index, dataset.train, batch_size)
        elapsed_seconds = time.perf_counter() - start_time
        hits = index.search(dataset.test[:QUERY_COUNT], K)
    return LoadResult(elapsed_seconds, dataset.compute_recall(hits.ids), hits.scanned.mean())


def generate_dense_cluster(records: np.ndarray, vector_count: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    similarities = records @ records[0] - np.einsum("ij,ij->i", records, records) / 2
    seeds = records[np.argsort(-similarities)[: vector_count // 50]]
    cluster = np.zeros_like(records[:vector_count])
    for _ in range(3):
        cluster += seeds[rng.integers(len(seeds), size=vector_count)] / 3
    return cluster


def get_imbalance(index: shardivf.Index) -> float:
    cell_sizes = index.stats().cell_sizes
    return cell_sizes.max() / cell_sizes.mean()


def measure_imbalances(dataset: Dataset) -> tuple[float, float]:
    """Return the ratio of the largest to the mean list size, before and after `optimize()`."""
    half_count = len(dataset.train) // 2
    cluster = generate_dense_cluster(dataset.train, half_count)
    with shardivf.open(None, metric=dataset.metric) as index:
        append_vectors(index, dataset.train[:half_count], half_count)
        append_vectors(index, cluster, BATCH_SIZE)
        initial_imbalance = get_imbalance(index)
        index.optimize()
        return initial_imbalance, get_imbalance(index)


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    compile_kernels()
    print_header(
        "Set",
        "Bulk; recall from entries",
        "In batches",
        "Ratio",
        "Longest / mean, at once",
        "At rest",
    )
    for dataset in map(Dataset, arguments.sets):
        bulk = measure_load(dataset, len(dataset.train))
        batched = measure_load(dataset, BATCH_SIZE)
        print_row(
            dataset.name,
            bulk.format_cell(),
            batched.format_cell(),
            f"{batched.seconds / bulk.seconds:.2f}",
            *(f"{imbalance:.1f}" for imbalance in measure_imbalances(dataset)),
        )


if __name__ == "__main__":
    main()
