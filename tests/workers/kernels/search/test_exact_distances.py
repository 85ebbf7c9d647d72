"""Tests of the kernels that compute exact distances: brute-force search and re-ranking."""

import numpy as np
import pytest
from helpers.datasets import (
    METRICS,
    compute_distances,
    get_tagged_addresses,
    make_clustered_vectors,
)

from shardivf.storage.record_reader import read_vectors
from shardivf_workers.kernels.quantization import encoding
from shardivf_workers.kernels.search.brute_force import search_brute_force
from shardivf_workers.kernels.search.rerank import (
    MergedCandidates,
    Neighbors,
    RowColumns,
    copy_selected_neighbors,
    rerank_candidates,
)

DIMS = [1, 3, 97, 256, 1031]


def make_columns(vectors, ids):
    """Return columns that point into `vectors`, which the caller must keep alive."""
    return RowColumns(ids, get_tagged_addresses(vectors))


def allocate_neighbors(query_count, k):
    return Neighbors(
        ids=np.empty((query_count, k), np.int64),
        distances=np.empty((query_count, k), np.float32),
        counts=np.empty(query_count, np.int64),
    )


def assert_nearest_neighbors(neighbors, true_distances, ids, k):
    """`true_distances[query, row]` is infinite for a row that the query must not return."""
    for query_index, distances in enumerate(true_distances):
        hit_count = min(k, np.isfinite(distances).sum())
        expected_rows = np.lexsort((ids, distances.round(11)))[:hit_count]
        padding_count = k - hit_count
        assert neighbors.counts[query_index] == hit_count
        assert neighbors.ids[query_index].tolist() == [*ids[expected_rows], *[-1] * padding_count]
        np.testing.assert_allclose(
            neighbors.distances[query_index],
            [*distances[expected_rows], *[np.inf] * padding_count],
            rtol=1e-6,
            atol=1e-12,
        )


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("k", [1, 7, 400])
def test_brute_force_matches_numpy_on_the_given_rows(metric, dim, k):
    vectors = make_clustered_vectors(300, dim)
    queries = make_clustered_vectors(5, dim, seed=1)
    ids = np.arange(300)[::-1] * 3
    ids[::11] = -1
    columns = make_columns(vectors, ids)
    rows = np.flatnonzero(ids >= 0).astype(np.int32)
    neighbors = allocate_neighbors(5, k)
    metric_code = encoding.METRICS[metric]

    for start, end in ((0, 2), (2, 5)):
        search_brute_force(columns, rows, metric_code, queries, np.inf, neighbors, start, end)

    distances = compute_distances(metric, queries, vectors)
    assert_nearest_neighbors(neighbors, np.where(ids >= 0, distances, np.inf), ids, k)


def scale_by_random_magnitudes(vectors):
    return vectors * np.random.default_rng(0).choice(np.logspace(-38, 12), (len(vectors), 1))


ADVERSARIAL_TRANSFORMS = {
    "unchanged": lambda vectors: vectors,
    "far from the origin": lambda vectors: vectors + 3e4,
    "differing by rounding error": lambda vectors: vectors[0] * (1 + 2.0**-22 * vectors.round()),
    "denormal": lambda vectors: vectors * 1e-41,
    "norms spanning 50 orders of magnitude": scale_by_random_magnitudes,
    "tied": lambda vectors: np.sign(vectors[:, :3]),
}


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("transform_name", ADVERSARIAL_TRANSFORMS)
def test_batch_with_float32_prefilter_equals_single_queries(metric, transform_name):
    transform = ADVERSARIAL_TRANSFORMS[transform_name]
    queries, vectors = np.split(
        transform(make_clustered_vectors(1037, 300)).astype(np.float32), [37]
    )
    if metric != "cosine":
        queries[0] *= 0
    columns = make_columns(vectors, np.arange(1000)[::-1].copy())
    rows = np.arange(1000, dtype=np.int32)
    metric_code = encoding.METRICS[metric]

    # The second iteration repeats the comparison with a threshold that equals a hit's distance.
    max_distance = np.inf
    for _ in range(2):
        batched = allocate_neighbors(37, 6)
        single = allocate_neighbors(37, 6)
        search_brute_force(columns, rows, metric_code, queries, max_distance, batched, 0, 37)
        for i in range(37):
            search_brute_force(columns, rows, metric_code, queries, max_distance, single, i, i + 1)
        assert [column.tolist() for column in batched] == [column.tolist() for column in single]
        assert single.counts[1] >= 4
        max_distance = float(single.distances[1, 3])


@pytest.mark.parametrize("query_count", [1, 20])
def test_brute_force_returns_the_address_of_a_corrupt_vector(query_count):
    vectors = make_clustered_vectors(100, 9)
    columns = make_columns(vectors, np.arange(100))
    rows = np.arange(100, dtype=np.int32)
    vectors[77, 3] += 1
    neighbors = allocate_neighbors(query_count, 1)

    corrupt_address = search_brute_force(
        columns, rows, encoding.L2, vectors[:query_count], np.inf, neighbors, 0, query_count
    )

    assert corrupt_address == columns.addresses[77]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dim", DIMS[1:])
@pytest.mark.parametrize("k", [1, 7, 400])
def test_reranking_merges_scans_and_returns_a_duplicated_row_once(metric, dim, k):
    rng = np.random.default_rng(0)
    vectors = make_clustered_vectors(300, dim)
    queries = make_clustered_vectors(4, dim, seed=1)
    ids = np.arange(300) + 5
    distances = compute_distances(metric, queries, vectors)
    rows = rng.integers(300, size=(3, 4, 150)).astype(np.int32)  # Axes: scan, query, candidate.
    candidate_distances = np.take_along_axis(distances[None], rows, axis=2)
    lower_bounds = candidate_distances - (1e-3 + rng.random(rows.shape)) * distances.std()
    upper_bounds = candidate_distances + (1e-3 + rng.random(rows.shape)) * distances.std()
    candidates = MergedCandidates(
        offsets=150 * (4 * np.arange(3)[:, None] + np.arange(5)),
        rows=rows.ravel(),
        lower_bounds=lower_bounds.astype(np.float32).ravel(),
        upper_bounds=upper_bounds.astype(np.float32).ravel(),
    )
    max_distance = float(np.float32(np.quantile(distances, 0.7)))
    columns = make_columns(vectors, ids)
    neighbors = allocate_neighbors(4, k)

    rerank_candidates(
        columns, encoding.METRICS[metric], queries, candidates, max_distance, neighbors, 0, 4
    )

    is_candidate = np.array([np.isin(np.arange(300), rows[:, i]) for i in range(4)])
    is_eligible = is_candidate & (distances.astype(np.float32) <= max_distance)
    assert_nearest_neighbors(neighbors, np.where(is_eligible, distances, np.inf), ids, k)


@pytest.mark.parametrize("dim", DIMS)
def test_gathered_vectors_are_bitwise_identical(dim):
    vectors = make_clustered_vectors(9, dim)
    rows = [8, 0, 0, 3]

    gathered_vectors = read_vectors(get_tagged_addresses(vectors)[rows], dim)

    assert gathered_vectors.tobytes() == vectors[rows].tobytes()


def test_first_selected_neighbors_are_copied_without_padding():
    rows = np.int32([[3, 9, 0, 1], [2, 1, 99, -1]])
    source = Neighbors(
        ids=rows * np.int64(10),
        distances=np.float32([[1, 2, 3, 4], [5, 6, 7, np.inf]]),
        counts=np.int64([4, 3]),
    )
    target = Neighbors(
        np.zeros((2, 2), np.int64), np.zeros((2, 2), np.float32), np.zeros(2, np.int64)
    )

    copy_selected_neighbors(source, np.isin(rows, [0, 1, 9, 15, -1]), target)

    assert target.ids.tolist() == [[90, 0], [10, -1]]
    assert target.distances.tolist() == [[2, 3], [6, np.inf]]
    assert target.counts.tolist() == [2, 1]
