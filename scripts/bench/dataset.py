"""Data sets in the ann-benchmarks HDF5 layout, and recall against their exact neighbors."""

import copy
import os
from pathlib import Path
from typing import Self

import h5py
import numpy as np

DATA_DIRECTORY = Path(os.environ.get("VECTOR_DATA", Path.home() / ".cache/vector-data"))
# The number of neighbors that a benchmark requests, unless it states another.
K = 10
# The shardivf metric for each value of a file's `distance` attribute.
METRICS = {
    "euclidean": "l2",
    "angular": "cosine",
    "cosine": "cosine",
    "normalized": "cosine",
    "ip": "ip",
    "dot": "ip",
}


class Dataset:
    """A data set in memory. `source` is an HDF5 file, or the name of a set from make_data.py.

    Attributes:
        train: The records, of shape (record count, dim).
        test: The queries, of shape (query count, dim).
        ground_truth: The rows of `train` that are nearest to each query, in ascending distance.
        labels: The category of each record, or None.
        fingerprint: Identifies the contents in the caches of built indexes.
    """

    def __init__(self, source: str) -> None:
        path = Path(source) if Path(source).is_file() else DATA_DIRECTORY / f"{source}.hdf5"
        if not path.is_file():
            raise SystemExit(
                f"{source} is neither an HDF5 file nor a data set in {DATA_DIRECTORY}; "
                "see scripts/bench/make_data.py"
            )
        self.path = path
        self.name = path.stem
        self.fingerprint = f"{path.stem}-{path.stat().st_size}-{path.stat().st_mtime_ns}"
        with h5py.File(path) as file:
            distance = np.asarray(file.attrs.get("distance", "euclidean")).astype(str).item()
            if distance not in METRICS:
                raise SystemExit(
                    f"{path} uses the distance {distance!r}; "
                    f"the supported distances are {', '.join(METRICS)}"
                )
            self.metric = METRICS[distance]
            self.train = np.asarray(file["train"], np.float32)
            self.test = np.asarray(file["test"], np.float32)
            self.ground_truth = file["neighbors"][:]
            self.labels = file["labels"][:] if "labels" in file else None
        if self.metric == "cosine":
            # The baselines implement cosine as the dot product of unit vectors.
            for vectors in (self.train, self.test):
                vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]

    @property
    def dim(self) -> int:
        return self.train.shape[1]

    def compute_recall(self, result_ids: np.ndarray) -> float:
        """Return the recall of `result_ids`, of shape (n, k), for the first n test queries."""
        query_count, k = result_ids.shape
        return compute_id_recall(result_ids, self.ground_truth[:query_count, :k])

    def select_prefix(self, record_count: int) -> Self:
        """Return a copy with the first `record_count` records and the same `ground_truth`."""
        prefix = copy.copy(self)
        if record_count < len(self.train):
            prefix.train = self.train[:record_count]
            prefix.fingerprint = f"{self.fingerprint}-first-{record_count}"
        return prefix

    def generate_noise(self, vector_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return Gaussian vectors whose norm is about the median nearest-neighbor distance."""
        nearest_records = self.train[self.ground_truth[:, 0]]
        norm = np.median(np.linalg.norm(self.test - nearest_records, axis=1))
        scale = np.float32(norm / self.dim**0.5)
        return rng.standard_normal((vector_count, self.dim), np.float32) * scale

    def generate_perturbed_records(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the records at `rows`, modulo the record count, with noise added."""
        return self.train[rows % len(self.train)] + self.generate_noise(len(rows), rng)

    def compute_distances(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the float64 distance from `queries[i]` to record `rows[i]`, as shardivf would."""
        records = self.train[rows].astype(np.float64)
        if self.metric == "ip":
            return -(records * queries).sum(axis=1)
        squared_distances = ((records - queries) ** 2).sum(axis=1)
        return squared_distances / 2 if self.metric == "cosine" else squared_distances


def compute_id_recall(result_ids: np.ndarray, true_ids: np.ndarray) -> float:
    """Return the fraction of `true_ids` that occur in the same row of `result_ids`."""
    return float((true_ids[:, :, None] == result_ids[:, None, :]).any(axis=2).mean())


def compute_distance_recall(distances: np.ndarray, kth_distances: np.ndarray) -> float:
    """Return the fraction of hits within their query's true k-th distance, which allows ties."""
    limits = kth_distances + 1e-6 * abs(kth_distances)
    return float((distances <= limits[:, None]).mean())
