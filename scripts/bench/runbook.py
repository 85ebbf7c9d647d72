"""Streaming runbooks of big-ann-benchmarks, scaled to the size of a data set.

The records are ordered by cluster, so that the distribution of the live records drifts.
"""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from dataset import Dataset, K

import shardivf

CLUSTER_COUNT = 64
# The number of records from which the clusters are trained.
CLUSTERING_SAMPLE_SIZE = 20_000
# The maximum number of records in one matrix product of the ground truth.
MAX_CHUNK_ROWS = 20_000


class Step(NamedTuple):
    """One operation. A write gives `ids` the vectors at `rows`; a search has neither."""

    operation: str
    ids: range = range(0)
    rows: range = range(0)


def read_steps(path: Path, record_count: int) -> list[Step]:
    """Return the steps of the first data set in the file, scaled to `record_count` rows."""
    runbook = next(iter(yaml.safe_load(path.read_bytes()).values()))
    step_numbers = sorted(key for key in runbook if isinstance(key, int))
    entries = [runbook[number] for number in step_numbers]
    original_count = max(entry.get(key, 0) for entry in entries for key in ("end", "ids_end"))

    def get_scaled_range(entry: dict[str, int], prefix: str) -> range:
        start = entry.get(f"{prefix}start", entry.get("start", 0))
        end = entry.get(f"{prefix}end", entry.get("end", 0))
        return range(start * record_count // original_count, end * record_count // original_count)

    # In a runbook, "tags" are the ids in the index, and "ids" are the rows of the data set.
    return [
        Step(entry["operation"], get_scaled_range(entry, "tags_"), get_scaled_range(entry, "ids_"))
        for entry in entries
    ]


def sort_by_cluster(dataset: Dataset) -> None:
    """Reorder `dataset.train` by cluster, which invalidates `dataset.ground_truth`."""
    metric = "cosine" if dataset.metric == "cosine" else "l2"
    sample = dataset.train[:CLUSTERING_SAMPLE_SIZE]
    with shardivf.open(None, metric=metric, nlist=CLUSTER_COUNT) as index:
        index.upsert(np.arange(len(sample)), sample)
        centroids = index.centroids()
    similarities = dataset.train @ centroids.T - (centroids**2).sum(axis=1) / 2
    dataset.train = dataset.train[np.argsort(np.argmax(similarities, axis=1))]


class RunbookGroundTruth:
    """The exact neighbors of `queries` in any state of a runbook.

    The rows are divided into chunks that every step inserts or deletes entirely. The `K` nearest
    rows of each chunk are precomputed, and merged over the chunks that are live.
    """

    def __init__(self, dataset: Dataset, queries: np.ndarray, steps: list[Step]) -> None:
        record_count = len(dataset.train)
        boundaries = {*range(0, record_count, MAX_CHUNK_ROWS), record_count}
        for step in steps:
            boundaries |= {step.ids.start, step.ids.stop, step.rows.start, step.rows.stop}
        rows_by_chunk = []
        scores_by_chunk = []
        for start, end in pairwise(sorted(boundaries)):
            vectors = dataset.train[start:end]
            scores = -(queries @ vectors.T)
            if dataset.metric != "ip":
                scores += (vectors**2).sum(axis=1) / 2
            nearest = np.argpartition(scores, min(K, end - start) - 1, axis=1)[:, :K]
            rows_by_chunk.append((nearest + start).astype(np.int32))
            scores_by_chunk.append(np.take_along_axis(scores, nearest, axis=1))
        self._rows = np.hstack(rows_by_chunk)
        self._scores = np.hstack(scores_by_chunk)

    def find_neighbors(self, query_slice: slice, live_mask: np.ndarray) -> np.ndarray:
        """Return each query's `K` nearest rows among those in `live_mask`, the farthest last."""
        live_columns = live_mask[self._rows[0]]
        nearest = np.argpartition(self._scores[query_slice, live_columns], K - 1, axis=1)[:, :K]
        return np.take_along_axis(self._rows[query_slice, live_columns], nearest, axis=1)
