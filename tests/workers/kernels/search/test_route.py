"""Tests of the routing kernel, and of cell assignment on top of it, through `Router`."""

import numpy as np
import pytest
from helpers.datasets import METRICS, compute_distances, make_clustered_vectors, split_probes

from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf import kmeans
from shardivf.ivf.router import EMPTY_ROUTING_STATISTICS, Router
from shardivf.ivf.space import VectorSpace
from shardivf_workers.kernels.search.route import (
    PROBE_COST_ENTRIES,
    ProbeParameters,
    RoutingStatistics,
)


@pytest.fixture(params=[10**6, 100], ids=["flat", "two-level"])
def create_router(request, monkeypatch):
    """Return a function of (centroids, metric) that builds (space, coarse quantizer, router)."""
    monkeypatch.setattr(kmeans, "MAX_FLAT_CELL_COUNT", request.param)

    def build_router(centroids, metric):
        space = VectorSpace(centroids.shape[1], metric)
        points = space.normalize_for_clustering(centroids)
        coarse_quantizer = kmeans.train_coarse_quantizer(space, points, ThreadPool(1))
        return space, coarse_quantizer, Router(coarse_quantizer, space.metric)

    return build_router


def make_statistics(list_sizes, dispersions=None):
    if dispersions is None:
        dispersions = np.zeros(len(list_sizes), np.float32)
    return RoutingStatistics(np.asarray(list_sizes, np.int64), dispersions, 1.0, 10**6)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("dim", "nlist", "nprobe"),
    [(2, 1, 1), (5, 17, 17), (97, 333, 1), (97, 333, 40), (400, 1500, 700)],
)
@pytest.mark.parametrize("separation", [2, 3000])
def test_routing_finds_the_nearest_centroids(create_router, metric, dim, nlist, nprobe, separation):
    centroids = make_clustered_vectors(nlist, dim, seed=0, cluster_count=4, separation=separation)
    queries = make_clustered_vectors(300, dim, seed=1, cluster_count=4, separation=separation)
    space, _, router = create_router(centroids, metric)
    parameters = ProbeParameters(
        nprobe, nprobe, exact_nprobe=nprobe, sigmas=5.0, coarse_probe_factor=9.0
    )

    result = router.route_vectors(
        queries, space.rotate_vectors(queries), make_statistics([1] * nlist), parameters
    )

    probed_cells = np.array(split_probes(result.probes))
    assert all(len(set(cells)) == nprobe for cells in probed_cells.tolist())
    distances = compute_distances(metric, queries, space.normalize_for_clustering(centroids))
    probed_distances = np.sort(np.take_along_axis(distances, probed_cells, axis=1))
    np.testing.assert_allclose(probed_distances, np.sort(distances)[:, :nprobe], rtol=1e-6)


def test_two_level_routing_is_accurate_and_compares_a_fraction_of_the_centroids():
    centroids = make_clustered_vectors(9000, 12)
    queries = make_clustered_vectors(200, 12, seed=1)
    space = VectorSpace(12, "l2")
    router = Router(kmeans.train_coarse_quantizer(space, centroids, ThreadPool(1)), space.metric)
    parameters = ProbeParameters(1, 1, exact_nprobe=1)

    result = router.route_vectors(
        queries, space.rotate_vectors(queries), EMPTY_ROUTING_STATISTICS, parameters
    )

    nearest_cells = compute_distances("l2", queries, centroids).argmin(axis=1)
    assert np.mean(result.cells == nearest_cells) > 0.99
    assert result.comparison_counts.mean() < 9000 / 5


def test_routing_finds_a_cell_when_nearly_all_coarse_clusters_are_empty():
    centroids = make_clustered_vectors(12_000, 12)
    queries = make_clustered_vectors(500, 12, seed=1)
    space = VectorSpace(12, "l2")
    coarse_quantizer = kmeans.train_coarse_quantizer(space, centroids, ThreadPool(1))
    router = Router(coarse_quantizer, space.metric)
    removed_cells = np.argsort(centroids[:, 0]).astype(np.int32)[30:]
    no_updates = coarse_quantizer.assign_centroids(removed_cells[:0], centroids[:0])
    router.apply_delta(router.prepare_delta(removed_cells, no_updates))

    cells = router.find_nearest_cells(queries, space.rotate_vectors(queries))

    assert len(cells) == 500
    assert not np.isin(cells, removed_cells).any()


def test_delta_removes_moves_and_adds_centroids(create_router):
    centroids = make_clustered_vectors(400, 20)
    queries = make_clustered_vectors(100, 20, seed=1)
    space, coarse_quantizer, router = create_router(centroids[:300], "l2")
    updated_cells = np.r_[100:150, 300:350].astype(np.int32)
    removed_cells = np.arange(50, dtype=np.int32)

    updates = coarse_quantizer.assign_centroids(updated_cells, centroids[300:])
    router.apply_delta(router.prepare_delta(removed_cells, updates))

    centroids[updated_cells] = centroids[300:].copy()
    centroids[removed_cells] = 1e6
    centroids[350:] = 1e6
    assert router.level.centroid_count == 300
    expected = compute_distances("l2", queries, centroids).argmin(axis=1)
    cells = router.find_nearest_cells(queries, space.rotate_vectors(queries))
    assert np.array_equal(cells, expected)


@pytest.mark.parametrize("metric", METRICS)
def test_radius_selects_the_cells_within_it_unless_min_row_count_needs_more(create_router, metric):
    centroids = make_clustered_vectors(500, 40)
    queries = make_clustered_vectors(50, 40, seed=1)
    space, _, router = create_router(centroids, metric)
    rotated_queries = space.rotate_vectors(queries)
    statistics = make_statistics([3] * 500)
    distances = compute_distances(metric, queries, centroids)
    radius = float(np.quantile(distances, 0.1))

    parameters = ProbeParameters(4, 500, sigmas=5.0, coarse_probe_factor=np.inf, radius=radius)
    probes = router.route_vectors(queries, rotated_queries, statistics, parameters).probes
    expected = [np.flatnonzero(row <= radius).tolist() for row in distances]
    assert [sorted(cells) for cells in split_probes(probes)] == expected

    # Ten records with two copies each need 20 entries, which takes seven cells of three.
    parameters = parameters._replace(radius=-1e9, min_row_count=10, copies=2)
    probes = router.route_vectors(queries, rotated_queries, statistics, parameters).probes
    assert set(np.diff(probes.offsets)) == {7}


def select_reference_cells(distances, statistics, budget, gap_exponent):
    """Return the cells that the budget rule selects, given one query's exact `distances`."""
    ranked_cells = np.argsort(distances)
    gap_scale = distances.min() + statistics.cell_dispersions[ranked_cells[0]] / 4
    gaps = np.minimum((distances[ranked_cells] - distances.min()) / gap_scale, 8)
    cell_costs = statistics.list_sizes[ranked_cells] + PROBE_COST_ENTRIES
    preceding_costs = np.cumsum(cell_costs) - cell_costs
    return set(ranked_cells[preceding_costs * (1 + gaps) ** gap_exponent <= budget].tolist())


@pytest.mark.parametrize("spread_weight", [0.0, 0.5])
def test_budget_rule_matches_the_reference_implementation(create_router, spread_weight):
    rng = np.random.default_rng(0)
    centroids = make_clustered_vectors(400, 16)
    queries = make_clustered_vectors(200, 16, seed=1)
    space, _, router = create_router(centroids, "l2")
    statistics = make_statistics(rng.integers(99, size=400), 40 * rng.random(400, np.float32))
    parameters = ProbeParameters(
        initial_nprobe=3,
        max_nprobe=400,
        coarse_probe_factor=99.0,
        budget=40_000.0,
        gap_exponent=3.0,
        spread_weight=spread_weight,
    )

    result = router.route_vectors(queries, space.rotate_vectors(queries), statistics, parameters)

    probed_cells = split_probes(result.probes)
    distances = compute_distances("l2", queries, centroids)
    biased_distances = distances + spread_weight * statistics.cell_dispersions
    jaccard_similarities = []
    for cells, query_distances in zip(probed_cells, biased_distances, strict=True):
        expected = select_reference_cells(query_distances, statistics, 40_000, 3)
        jaccard_similarities.append(len(expected & set(cells)) / len(expected | set(cells)))
    assert np.mean(jaccard_similarities) > 0.96
    assert len({len(cells) for cells in probed_cells}) > 5


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize(("nlist", "copies"), [(1, 2), (3, 4), (12, 1), (12, 4)])
def test_additional_assignments_follow_the_soar_rule(create_router, metric, nlist, copies):
    vectors = make_clustered_vectors(200, 19)
    centroids = make_clustered_vectors(nlist, 19, seed=1)
    space, _, router = create_router(centroids, metric)
    no_current_cells = np.empty((200, 0), np.int32)

    assignments = router.assign_cells(
        vectors, space.rotate_vectors(vectors), copies, no_current_cells
    )

    for row, point in enumerate(space.normalize_for_clustering(vectors)):
        residuals = point - space.normalize_for_clustering(centroids).astype(np.float64)
        squared_norms = (residuals**2).sum(axis=1)
        losses = squared_norms.copy()
        expected = []
        for _ in range(min(copies, nlist)):
            cell = losses.argmin()
            expected.append(cell)
            losses += (residuals @ residuals[cell]) ** 2 / squared_norms[cell]
            losses[cell] = np.inf
        assert assignments.cells[row].tolist() == expected + [-1] * (copies - nlist)
        assert assignments.squared_residuals[row] == pytest.approx(squared_norms.min(), rel=1e-4)
