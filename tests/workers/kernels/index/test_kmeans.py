import numpy as np
import pytest
from helpers.datasets import compute_distances, make_clustered_vectors

from shardivf.ivf.space import VectorSpace
from shardivf_workers.kernels.index import kmeans
from shardivf_workers.kernels.quantization import encoding

CLUSTERING_METRICS = ["l2", "cosine"]


@pytest.mark.parametrize("metric", CLUSTERING_METRICS)
def test_centroid_distances_match_numpy(metric):
    vectors = make_clustered_vectors(50, 19)
    centroids = make_clustered_vectors(4, 19, seed=1)
    cells = (np.arange(50) % 3).astype(np.int32)
    distances = np.empty(50)

    kmeans.compute_centroid_distances(
        encoding.METRICS[metric], vectors, centroids, cells, distances
    )

    expected = compute_distances(metric, vectors, centroids)[np.arange(50), cells]
    np.testing.assert_allclose(distances, expected)


@pytest.mark.parametrize("metric", CLUSTERING_METRICS)
def test_cell_sums_match_numpy(metric):
    vectors = make_clustered_vectors(50, 19)
    cells = (np.arange(50) % 3).astype(np.int32)
    sums = np.zeros((4, 19))

    kmeans.accumulate_cell_sums(encoding.METRICS[metric], vectors, cells, sums)

    if metric == "cosine":
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = [vectors[cells == cell].sum(axis=0) for cell in range(4)]
    np.testing.assert_allclose(sums, expected, atol=1e-4)


@pytest.mark.parametrize("metric", CLUSTERING_METRICS)
def test_seed_is_accepted_if_it_is_beyond_its_threshold_from_all_earlier_seeds(metric):
    vectors = make_clustered_vectors(50, 19)
    distances = compute_distances(metric, vectors, vectors)
    thresholds = np.full(50, np.quantile(distances, 0.3))
    accepted = np.empty(50, np.int64)

    accepted_count = kmeans.accept_seeds(encoding.METRICS[metric], vectors, thresholds, accepted)

    expected = []
    for i in range(50):
        if (distances[i, expected] > thresholds[i]).all():
            expected.append(i)
    assert accepted[:accepted_count].tolist() == expected


def bisect_points(points):
    """Return the two groups as sorted lists of indices, in sorted order."""
    members = np.arange(len(points), dtype=np.int32)
    first_group_size = kmeans.bisect_cluster(np.asarray(points, np.float32), members)
    return sorted(sorted(group.tolist()) for group in np.split(members, [first_group_size]))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-20, 0), (1e12, 0), (1, 1e5)])
def test_bisection_separates_two_clusters_at_any_scale(scale, offset):
    points = np.random.default_rng(0).standard_normal((100, 33))
    points[:35] += 5

    assert bisect_points(points * scale + offset) == [list(range(35)), list(range(35, 100))]


def test_bisection_stays_balanced_with_an_outlier():
    groups = bisect_points([[i] for i in range(99)] + [[1e6]])

    assert 25 <= min(len(group) for group in groups) <= 26


def test_bisection_separates_only_distinct_points():
    assert bisect_points([[1, 1]] * 9) == [[], list(range(9))]
    assert bisect_points([[1, 1]] * 99 + [[5, 5]]) == [list(range(99)), [99]]
    assert bisect_points([[0], [1]]) == [[0], [1]]


@pytest.mark.parametrize("metric", CLUSTERING_METRICS)
def test_reassignment_candidates_are_nearer_to_a_changed_cell_than_to_their_own(metric):
    space = VectorSpace(19, metric)
    vectors = make_clustered_vectors(60, 19)
    centroids = space.normalize_for_clustering(make_clustered_vectors(6, 19, seed=1))
    changed_cells = np.int32([5, 4, 3])
    spans = np.array([[i % 3, i % 2, 1 + i % 3] for i in range(60)])
    candidate_mask = np.empty(60, bool)

    kmeans.mark_reassignment_candidates(
        space.metric, vectors, centroids, spans, changed_cells, candidate_mask
    )

    distances = compute_distances(metric, vectors, centroids)
    expected = [
        (distances[i, changed_cells[start:end]] < distances[i, current_cell]).any()
        for i, (current_cell, start, end) in enumerate(spans)
    ]
    assert candidate_mask.tolist() == expected
