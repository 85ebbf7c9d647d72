import numpy as np
import pytest
from helpers.datasets import (
    METRICS,
    compute_distances,
    make_clustered_vectors,
    make_probes,
    split_probes,
)

from shardivf.ivf.space import VectorSpace
from shardivf_workers.kernels.search.probe_pruning import prune_unreachable_probes


def compute_reference_min_distances(metric, queries, origins, radii):
    """Return the distance from each query to the nearest point of each cell's bounding sphere."""
    if metric == "ip":
        query_norms = np.linalg.norm(queries, axis=1)
        return compute_distances("ip", queries, origins) - query_norms[:, None] * radii
    squared_distances = np.maximum(compute_distances("l2", queries, origins) ** 0.5 - radii, 0) ** 2
    return squared_distances / 2 if metric == "cosine" else squared_distances


@pytest.mark.parametrize("metric", METRICS)
def test_only_cells_that_extend_within_max_distance_remain(metric):
    space = VectorSpace(16, metric)
    radii = np.random.default_rng(0).random(30, np.float32) / 2
    queries = space.rotate_vectors(make_clustered_vectors(9, 16))
    origins = space.rotate_vectors(make_clustered_vectors(30, 16, seed=1))
    min_distances = compute_reference_min_distances(metric, queries, origins, radii)
    max_distance = float(np.median(min_distances))
    probes = make_probes([range(30)] * 9)

    prune_unreachable_probes(space.metric, queries, origins, radii, max_distance, probes)

    tolerance = min_distances.std() / 99
    for cells, distances in zip(split_probes(probes), min_distances, strict=True):
        required_cells = set(np.flatnonzero(distances <= max_distance))
        permitted_cells = set(np.flatnonzero(distances <= max_distance + tolerance))
        assert required_cells <= set(cells) <= permitted_cells
