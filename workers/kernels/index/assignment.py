"""Assignment of each record to one or more of its nearest cells."""

from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.quantization.encoding import MIN_MAGNITUDE, get_normalization_factor
from shardivf_workers.kernels.runtime.array_types import (
    Float32Array,
    Float32Matrix,
    Int32Array,
    Int32Matrix,
    ReadOnlyVectors,
)
from shardivf_workers.kernels.runtime.jit import kernel
from shardivf_workers.kernels.search.scan_types import Probes
from shardivf_workers.kernels.search.vector_math import compute_dot_product, compute_residual


class Assignments(NamedTuple):
    """The cell assignments of a batch of vectors.

    Attributes:
        cells: The cells of each vector, of shape (vector count, copies). The nearest is first,
            and unused elements are -1.
        second_nearest_cells: The second-nearest cell, whether or not the vector is assigned to it.
        squared_residuals: The squared distance from the nearest centroid.
    """

    cells: Int32Matrix
    second_nearest_cells: Int32Array
    squared_residuals: Float32Array


@kernel
def assign_cells(
    metric: int,
    vectors: ReadOnlyVectors,
    centroids: Float32Matrix,
    nearest_cells: Probes,
    current_cells: Int32Matrix,
    assignments: Assignments,
) -> None:
    """Fill `assignments` for `vectors`.

    The candidates of a vector are its `nearest_cells`, from routing, and its `current_cells`,
    which routing may have missed. The first cell is the nearest. Each further cell follows the
    SOAR rule (Sun et al., 2023): its residual is short and nearly orthogonal to the earlier ones.
    Under the cosine metric, `centroids` must have unit length.
    """
    offsets = nearest_cells.offsets
    capacity = current_cells.shape[1]
    for row in range(len(vectors)):
        capacity = max(capacity, offsets[row + 1] - offsets[row] + current_cells.shape[1])
    cells = np.empty(capacity, np.int32)
    residuals = np.empty((capacity, vectors.shape[1]), np.float32)
    squared_norms = np.empty(capacity)
    losses = np.empty(capacity)

    for row in range(len(vectors)):
        candidate_count = 0
        for cell in nearest_cells.cells[offsets[row] : offsets[row + 1]]:
            cells[candidate_count] = cell
            candidate_count += 1
        routed_count = candidate_count
        for cell in current_cells[row]:
            cells[candidate_count] = cell
            is_redundant = cell < 0
            for i in range(routed_count):
                is_redundant |= cells[i] == cell
            candidate_count += not is_redundant

        # Routing has put its nearest cell first, so only a current cell can replace that one.
        factor = np.float32(get_normalization_factor(metric, vectors[row]))
        best = 0
        for i in range(candidate_count):
            squared_norm = compute_residual(vectors[row], factor, centroids[cells[i]], residuals[i])
            squared_norms[i] = squared_norm
            losses[i] = squared_norm
            if i >= routed_count and squared_norm < squared_norms[best]:
                best = i
        assignments.cells[row] = -1
        assignments.squared_residuals[row] = squared_norms[best]
        second_nearest = 0 if best else min(1, candidate_count - 1)
        assignments.second_nearest_cells[row] = cells[second_nearest]

        for copy in range(min(assignments.cells.shape[1], candidate_count)):
            if copy:
                previous = best
                for i in range(candidate_count):
                    if losses[i] < np.inf:
                        dot_product = compute_dot_product(residuals[i], residuals[previous])
                        losses[i] += dot_product**2 / (squared_norms[previous] + MIN_MAGNITUDE)
                        if losses[i] < losses[best]:
                            best = i
            assignments.cells[row, copy] = cells[best]
            losses[best] = np.inf  # Excludes this cell from the further copies.
