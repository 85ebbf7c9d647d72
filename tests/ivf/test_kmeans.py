"""Centroid training."""

from unittest.mock import Mock

import numpy as np
import pytest
from helpers.datasets import compute_distances, make_clustered_vectors

from shardivf.common.thread_pool import SINGLE_THREAD_POOL
from shardivf.ivf import kmeans
from shardivf.ivf.space import VectorSpace


def train_centroids(vectors, nlist, metric="l2"):
    space = VectorSpace(vectors.shape[1], metric)
    return kmeans.train_centroids(
        space, vectors.__getitem__, len(vectors), nlist, SINGLE_THREAD_POOL
    )


def compute_quantization_error(metric, vectors, centroids):
    return compute_distances(metric, vectors, centroids).min(axis=1).sum()


def test_seeding_finds_small_distant_clusters():
    centers = np.random.default_rng(0).standard_normal((30, 24)) * 1000
    noise = np.random.default_rng(1).standard_normal((3087, 24))
    vectors = np.repeat(centers, [3000, *[3] * 29], axis=0) + noise
    centroids = train_centroids(vectors.astype(np.float32), 30)
    assert compute_distances("l2", centers, centroids).min(axis=1).max() < 24


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_error_is_no_worse_than_reference_lloyd_with_random_seeds(metric):
    vectors = make_clustered_vectors(6000, 32)
    reference_centroids = vectors[:100].astype(np.float64)
    for _ in range(15):
        cells = compute_distances(metric, vectors, reference_centroids).argmin(axis=1)
        reference_centroids = np.array([vectors[cells == cell].mean(axis=0) for cell in range(100)])
    reference_error = compute_quantization_error(metric, vectors, reference_centroids)
    centroids = train_centroids(vectors, 100, metric)
    assert compute_quantization_error(metric, vectors, centroids) < 1.01 * reference_error
    if metric == "cosine":
        assert np.allclose(np.linalg.norm(centroids, axis=1), 1)


def test_centroid_count_does_not_exceed_distinct_vector_count():
    distinct_vectors = np.eye(3, dtype=np.float32)
    centroids = train_centroids(np.repeat(distinct_vectors, 500, axis=0), 50)
    assert sorted(centroids.tolist()) == sorted(distinct_vectors.tolist())


def test_opposite_vectors_have_unit_centroid_under_cosine():
    vectors = np.array([[1, 0], [-1, 0]], np.float32)
    assert np.linalg.norm(train_centroids(vectors, 1, "cosine")) == 1


def test_empty_cell_is_reseeded():
    vectors = make_clustered_vectors(500, 4)
    sample = kmeans.TrainingSample(
        VectorSpace(4, "l2"), vectors.__getitem__, np.arange(500), SINGLE_THREAD_POOL
    )
    centroids = np.vstack([vectors[:3], np.full((2, 4), 1e4, np.float32)])
    assignment = sample.assign_cells(centroids)
    centroids = kmeans.update_centroids(sample, centroids, assignment, np.random.default_rng(0))
    assert set(sample.assign_cells(centroids).cells) == set(range(5))


def test_training_stops_early_after_convergence(monkeypatch):
    update_centroids = Mock(wraps=kmeans.update_centroids)
    monkeypatch.setattr(kmeans, "update_centroids", update_centroids)
    train_centroids(make_clustered_vectors(2000, 8, cluster_count=5, separation=1000), 5)
    assert 1 <= update_centroids.call_count <= 3
