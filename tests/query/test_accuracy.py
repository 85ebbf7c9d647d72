"""The quantized scan, compared with a float64 inverted file that has the same centroids."""

from functools import partial

import numpy as np
import pytest
from helpers.datasets import (
    METRICS,
    compute_distances,
    compute_recall,
    find_nearest,
    make_clustered_vectors,
)

import shardivf
from shardivf.common.thread_pool import SINGLE_THREAD_POOL
from shardivf.ivf import kmeans
from shardivf.ivf.space import VectorSpace

ROW_COUNT = 10_000
QUERY_COUNT = 150
NLIST = 200
NPROBE = 6
K = 10
# Each element is (codec, metric, dim).
NONDEFAULT_CODEC_CASES = [
    ("flat", "l2", 40),
    ("flat", "ip", 12),
    ("pq", "l2", 96),
    ("pq", "ip", 40),
]


def make_near_duplicates(row_count, dim, group_size):
    rng = np.random.default_rng(0)
    centers = make_clustered_vectors(ROW_COUNT // group_size, dim)
    groups = rng.integers(len(centers), size=row_count)
    return centers[groups] + 0.003 * rng.standard_normal((row_count, dim))


def make_log_normal_vectors(row_count, dim):
    scales = np.random.default_rng(0).lognormal(0, 1.5, (row_count, 1))
    return make_clustered_vectors(row_count, dim) * scales


def make_scaled_vectors(row_count, dim, scale):
    return make_clustered_vectors(row_count, dim) * scale


def make_shifted_vectors(row_count, dim, offset):
    return make_clustered_vectors(row_count, dim) + offset


def make_sparse_vectors(row_count, dim):
    is_nonzero = np.random.default_rng(0).random((row_count, dim)) < 0.05
    return make_clustered_vectors(row_count, dim) * is_nonzero + 1e-3


def make_anisotropic_vectors(row_count, dim):
    axis_scales = np.ones(dim)
    axis_scales[0] = 1000
    return make_clustered_vectors(row_count, dim) * axis_scales


# Each value is called with (row_count, dim).
DISTRIBUTIONS = {
    "clustered": make_clustered_vectors,
    "cluster separation 300": partial(make_clustered_vectors, separation=300),
    "4 distant clusters": partial(make_clustered_vectors, cluster_count=4, separation=1000),
    "groups of 500 near-duplicates": partial(make_near_duplicates, group_size=500),
    "groups of 100 near-duplicates": partial(make_near_duplicates, group_size=100),
    "log-normal norms": make_log_normal_vectors,
    "scale 1e-9": partial(make_scaled_vectors, scale=1e-9),
    "scale 1e9": partial(make_scaled_vectors, scale=1e9),
    "offset 1e3": partial(make_shifted_vectors, offset=1e3),
    "offset 1e5": partial(make_shifted_vectors, offset=1e5),
    "sparse": make_sparse_vectors,
    "anisotropic": make_anisotropic_vectors,
}


def make_vectors_and_queries(distribution, dim):
    vectors = DISTRIBUTIONS[distribution](ROW_COUNT + QUERY_COUNT, dim).astype(np.float32)
    return vectors[:ROW_COUNT], vectors[ROW_COUNT:]


def train_centroids(metric, vectors):
    space = VectorSpace(vectors.shape[1], metric)
    return kmeans.train_centroids(space, vectors.__getitem__, ROW_COUNT, NLIST, SINGLE_THREAD_POOL)


def assign_reference_cells(metric, vectors, centroids):
    assignment_metric = "l2" if metric == "ip" else metric
    return compute_distances(assignment_metric, vectors, centroids).argmin(axis=1)


def measure_agreement(index, metric, vectors, queries):
    """Return the fraction of hits that are as near as the reference inverted file's k-th hit.

    This also asserts that the reported distances are exact.
    """
    centroids = index.centroids()
    cells = assign_reference_cells(metric, vectors, centroids)
    batch_hits = index.search(queries, K, nprobe=NPROBE)
    reference_probes = find_nearest(metric, queries, centroids, NPROBE)
    absolute_tolerance = 1e-13 if metric == "cosine" else 0
    agreements = []
    for query, probed_cells, hits in zip(queries, reference_probes, batch_hits, strict=True):
        probed_vectors = vectors[np.isin(cells, probed_cells)]
        reference_distances = np.sort(compute_distances(metric, [query], probed_vectors)[0])[:K]
        hit_distances = compute_distances(metric, [query], vectors[hits.ids])[0]
        np.testing.assert_allclose(
            hits.distances, hit_distances, rtol=1e-5, atol=absolute_tolerance
        )
        max_distance = reference_distances[-1] + 1e-13 * abs(reference_distances[-1])
        agreements.append(min((hit_distances <= max_distance).sum() / len(reference_distances), 1))
    return np.mean(agreements)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("metric", "dim"),
    [("l2", 12), ("l2", 96), ("l2", 300), ("cosine", 96), ("cosine", 300), ("ip", 12), ("ip", 300)],
)
def test_default_codec_agrees_with_reference(open_index, distribution, metric, dim):
    vectors, queries = make_vectors_and_queries(distribution, dim)
    index = open_index(metric=metric, centroids=train_centroids(metric, vectors))
    index.upsert(range(ROW_COUNT), vectors)
    assert measure_agreement(index, metric, vectors, queries) >= 0.99


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("codec", "metric", "dim"), NONDEFAULT_CODEC_CASES)
def test_nondefault_codecs_agree_with_reference(open_index, distribution, codec, metric, dim):
    vectors, queries = make_vectors_and_queries(distribution, dim)
    # Each distribution is rebalanced in one of the cases, and has fixed centroids in the others.
    case_index = list(DISTRIBUTIONS).index(distribution) % len(NONDEFAULT_CODEC_CASES)
    is_rebalanced = NONDEFAULT_CODEC_CASES[case_index] == (codec, metric, dim)
    options = {"nlist": NLIST} if is_rebalanced else {"centroids": train_centroids(metric, vectors)}
    index = open_index(metric=metric, codec=codec, **options)
    index.upsert(range(ROW_COUNT), vectors)
    if is_rebalanced:
        index.optimize()
    assert measure_agreement(index, metric, vectors, queries) >= 0.99


@pytest.mark.parametrize("initial_distribution", ["sparse", "anisotropic", "offset 1e3"])
def test_pq_agrees_with_reference_after_distribution_changes(
    open_index, index_directory, initial_distribution
):
    vectors, queries = make_vectors_and_queries("clustered", 96)
    initial_vectors, _ = make_vectors_and_queries(initial_distribution, 96)
    with shardivf.open(index_directory, centroids=vectors[:NLIST], codec="pq") as index:
        index.upsert(range(ROW_COUNT), initial_vectors)
    index = open_index(index_directory)
    index.upsert(range(ROW_COUNT), vectors)
    assert measure_agreement(index, "l2", vectors, queries) >= 0.99


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_rebalanced_index_agrees_with_reference(open_index, distribution):
    vectors, queries = make_vectors_and_queries(distribution, 64)
    index = open_index(nlist=NLIST)
    index.upsert(range(ROW_COUNT), vectors)
    index.optimize()
    assert measure_agreement(index, "l2", vectors, queries) >= 0.99


@pytest.mark.parametrize("metric", METRICS)
def test_workers_agree_with_reference_on_fixed_centroids(open_index, metric):
    vectors = make_clustered_vectors(ROW_COUNT, 300)
    queries = make_clustered_vectors(QUERY_COUNT, 300, seed=1)
    centroids = make_clustered_vectors(NLIST, 300, seed=2)
    index = open_index(metric=metric, centroids=centroids, workers=3)
    index.upsert(range(ROW_COUNT), vectors)
    index.optimize()
    assert np.array_equal(index.centroids(), centroids)
    assert measure_agreement(index, metric, vectors, queries) >= 0.99
    cells = assign_reference_cells(metric, vectors, centroids)
    assert np.array_equal(index.stats().cell_sizes, np.bincount(cells, minlength=NLIST))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dim", [1, 2, 17, 33, 257, 4096])
def test_small_index_matches_brute_force_at_any_dimension(open_index, metric, dim):
    vectors = make_clustered_vectors(700, dim)
    queries = make_clustered_vectors(20, dim, seed=1)
    index = open_index(metric=metric)
    index.upsert(range(700), vectors)
    expected_distances = np.sort(compute_distances(metric, queries, vectors))[:, :K]
    for hits in (index.search(queries, K, exact=True), index.search(queries, K)):
        np.testing.assert_allclose(hits.distances, expected_distances, rtol=1e-5, atol=1e-9)
        # In one dimension, every cosine distance is 0 or 2, so the ids are all ties.
        if (metric, dim) != ("cosine", 1):
            assert np.array_equal(hits.ids, find_nearest(metric, queries, vectors, K))


def test_search_supports_k_of_10000(open_index, worker_count):
    k = 10_000
    vectors = make_clustered_vectors(30_000, 40)
    queries = make_clustered_vectors(3, 40, seed=1)
    index = open_index(workers=worker_count)
    index.upsert(range(30_000), vectors)
    expected_ids = find_nearest("l2", queries, vectors, k)
    assert np.array_equal(index.search(queries, k, exact=True).ids, expected_ids)
    assert compute_recall(index.search(queries, k).ids, expected_ids) >= 0.95
    for ids in index.search(queries, k, nprobe=1).ids.tolist():
        assert len(set(ids)) == k


@pytest.mark.parametrize("metric", METRICS)
def test_max_distance_is_inclusive_and_finds_matches_beyond_probed_cells(open_index, metric):
    query = make_clustered_vectors(1, 300, seed=1)[0]
    index = open_index(metric=metric)
    index.upsert(range(8000), make_clustered_vectors(8000, 300))
    exact_hits = index.search(query, 400, exact=True)
    for options in ({"nprobe": 1}, {"exact": True}):
        hits = index.search(query, 400, max_distance=exact_hits.distances[299], **options)
        assert np.array_equal(hits.ids, exact_hits.ids[:300])
    assert len(index.search(query, max_distance=exact_hits.distances[0] - 0.01).ids) == 0
