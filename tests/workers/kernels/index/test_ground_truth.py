import numpy as np
from helpers.datasets import make_probes

from shardivf_workers.kernels.index.ground_truth import mark_probed_neighbors


def test_neighbor_is_marked_if_its_query_probes_any_of_its_cells():
    neighbor_cells = np.int32([[[0, 1], [2, -1], [-1, -1]], [[0, 1], [3, 2], [3, -1]]])
    probed_mask = np.empty((2, 3), bool)

    mark_probed_neighbors(make_probes([[1, 3], [2]]), 4, neighbor_cells, probed_mask)

    assert probed_mask.tolist() == [[True, False, False], [False, True, False]]
