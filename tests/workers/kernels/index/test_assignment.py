import numpy as np
from helpers.datasets import make_probes

from shardivf_workers.kernels.index.assignment import Assignments, assign_cells
from shardivf_workers.kernels.quantization.encoding import L2


def test_record_stays_in_a_nearer_cell_that_routing_missed():
    vectors = np.float32([[0]])
    centroids = np.float32([[9], [3], [2]])
    routed_cells = make_probes([[1, 0]])
    current_cells = np.int32([[2]])
    assignments = Assignments(
        np.empty((1, 1), np.int32), np.empty(1, np.int32), np.empty(1, np.float32)
    )

    assign_cells(L2, vectors, centroids, routed_cells, current_cells, assignments)

    assert assignments.cells.tolist() == [[2]]
    assert assignments.second_nearest_cells.tolist() == [1]
