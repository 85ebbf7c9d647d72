"""Generators of test data, and NumPy reference implementations of distance and recall."""

import numpy as np

import shardivf
from shardivf.storage.log_format import tag_addresses
from shardivf_workers.kernels.search.scan_types import Probes
from shardivf_workers.kernels.storage.checksums import compute_vector_checksums

METRICS = ("l2", "cosine", "ip")
TOPIC_COUNT = 30


def make_collinear_vectors(row_count):
    """Return the ids 0 to `row_count - 1` and their vectors, where id i has the vector [i, 0]."""
    ids = np.arange(row_count)
    return ids, np.column_stack([ids, np.zeros(row_count)]).astype(np.float32)


def make_clustered_vectors(row_count, dim, seed=0, cluster_count=40, separation=2.0):
    """Return a mixture of unit Gaussians. The cluster centers do not depend on `seed`."""
    centers = np.random.default_rng(dim).standard_normal((cluster_count, dim)) * separation
    rng = np.random.default_rng(seed)
    labels = rng.integers(cluster_count, size=row_count)
    return (centers[labels] + rng.standard_normal((row_count, dim))).astype(np.float32)


def make_topic_vectors(row_count, dim, seed=0, intrinsic_dim=12, in_order=False):
    """Return vectors that resemble embeddings: overlapping topics with unequal variances.

    Each topic spans its own subspace of `intrinsic_dim` dimensions, which does not depend on
    `seed`. The rows are sorted by topic if `in_order`, and shuffled otherwise.
    """
    topic_rng = np.random.default_rng(dim)
    centers = topic_rng.standard_normal((TOPIC_COUNT, dim))
    bases = topic_rng.standard_normal((TOPIC_COUNT, intrinsic_dim, dim)) / intrinsic_dim**0.5
    scales = topic_rng.uniform(0.5, 1.5, TOPIC_COUNT)
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) * TOPIC_COUNT // row_count
    residuals = [
        rng.standard_normal(((labels == topic).sum(), intrinsic_dim)) @ bases[topic]
        for topic in range(TOPIC_COUNT)
    ]
    vectors = (centers[labels] + np.vstack(residuals) * scales[labels, None]).astype(np.float32)
    return vectors if in_order else rng.permutation(vectors)


def compute_distances(metric, queries, vectors):
    """Return the float64 distances of all pairs, with shape (len(queries), len(vectors))."""
    queries = np.asarray(queries, np.float64)
    vectors = np.asarray(vectors, np.float64)
    if metric == "ip":
        return -queries @ vectors.T
    if metric == "cosine":
        queries = queries / np.linalg.norm(queries, axis=1, keepdims=True)
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return compute_distances("l2", queries, vectors) / 2
    if queries.size * len(vectors) < 4e6:
        return ((queries[:, None] - vectors) ** 2).sum(axis=2)
    # The expanded form needs less memory, and centering limits its cancellation error.
    mean = vectors.mean(axis=0)
    queries = queries - mean
    vectors = vectors - mean
    return (queries**2).sum(axis=1)[:, None] + (vectors**2).sum(axis=1) - 2 * queries @ vectors.T


def find_nearest(metric, queries, vectors, k):
    """Return the indices of the `k` nearest vectors of each query. Ties go to the lower index."""
    if len(queries) > 100 and len(vectors) > 10_000:  # One large matrix is slow to allocate.
        batches = np.array_split(queries, len(queries) // 100 + 1)
        return np.vstack([find_nearest(metric, batch, vectors, k) for batch in batches])
    distances = compute_distances(metric, queries, vectors)
    last_rank = min(k, len(vectors)) - 1
    max_distances = np.partition(distances, last_rank, axis=1)[:, last_rank]
    neighbors = []
    for query_distances, max_distance in zip(distances, max_distances, strict=True):
        candidates = np.flatnonzero(query_distances <= max_distance)
        neighbors.append(candidates[np.argsort(query_distances[candidates], kind="stable")[:k]])
    return np.array(neighbors)


def compute_recall(result_ids, expected_ids):
    """Return the mean fraction of each row of `expected_ids` that its row of `result_ids` has."""
    pairs = zip(result_ids, expected_ids, strict=True)
    return np.mean([len(np.intersect1d(ids, expected)) / len(expected) for ids, expected in pairs])


def get_tagged_addresses(vectors):
    """Return the address of each row with its checksum tag, as the log provides them."""
    addresses = vectors.ctypes.data + vectors.strides[0] * np.arange(len(vectors))
    return tag_addresses(addresses, compute_vector_checksums(addresses, vectors.shape[1]))


def make_probes(cells_by_query):
    """Return the `Probes` for a list of cells per query."""
    offsets = np.cumsum([0, *map(len, cells_by_query)])
    return Probes(offsets, np.concatenate(cells_by_query).astype(np.int32))


def split_probes(probes):
    """Return a list of cells per query. This is the inverse of `make_probes`."""
    return [cells.tolist() for cells in np.split(probes.cells, probes.offsets[1:])[:-1]]


def read_file_contents(path, **options):
    """Return the ids, the vectors and the metadata that `shardivf.read` yields, as three lists."""
    ids = []
    vectors = []
    metadata = []
    for records in shardivf.read(path, **options):
        ids += records.ids.tolist()
        vectors += records.vectors.tolist()
        metadata += records.metadata or [{}] * len(records)
    return ids, vectors, metadata
