"""Removal of the probes whose cells cannot contain a record within a distance threshold."""

import numpy as np

from shardivf_workers.kernels.quantization.encoding import (
    IP,
    L2,
    MIN_MAGNITUDE,
    compute_squared_norm,
)
from shardivf_workers.kernels.runtime.array_types import Float32Array, Float32Matrix
from shardivf_workers.kernels.runtime.jit import kernel
from shardivf_workers.kernels.search.query_quantization import ROTATION_ROUNDING_ERROR
from shardivf_workers.kernels.search.scan_types import Probes
from shardivf_workers.kernels.search.vector_math import compute_dot_product, compute_residual

# A bound on the relative error of a float32 sum over the dimensions.
_SUMMATION_ERROR = 1e-4
# A bound on the absolute error that float32 underflow causes in a norm.
_UNDERFLOW_ERROR = 1e-16


@kernel
def prune_unreachable_probes(
    metric: int,
    rotated_queries: Float32Matrix,
    residual_origins: Float32Matrix,
    cell_radii: Float32Array,
    max_distance: float,
    probes: Probes,
) -> None:
    """Remove from `probes`, in place, the cells that have no record within `max_distance`.

    Every record of a cell lies within `cell_radii[cell]` of `residual_origins[cell]`, which gives a
    lower bound on its distance from a query.
    """
    residual = np.empty(rotated_queries.shape[1], np.float32)
    read_offset = 0
    write_offset = 0
    for query_index in range(len(rotated_queries)):
        query = rotated_queries[query_index]
        query_norm = np.sqrt(compute_squared_norm(query))
        for cell in probes.cells[read_offset : probes.offsets[query_index + 1]]:
            origin = residual_origins[cell]
            origin_distance = np.sqrt(compute_residual(query, np.float32(1), origin, residual))
            radius = (
                cell_radii[cell]
                + _SUMMATION_ERROR * (origin_distance + cell_radii[cell])
                + 8 * ROTATION_ROUNDING_ERROR * query_norm
                + _UNDERFLOW_ERROR
            )
            if metric == IP:
                margin = query_norm * (radius + _SUMMATION_ERROR * query_norm)
                min_distance = -compute_dot_product(query, origin) - margin - MIN_MAGNITUDE
            else:
                # The cosine distance of unit vectors is half their squared Euclidean distance.
                metric_factor = 1.0 if metric == L2 else 0.5
                min_distance = max(origin_distance - radius, 0.0) ** 2 * metric_factor
            probes.cells[write_offset] = cell
            write_offset += min_distance <= max_distance
        read_offset = probes.offsets[query_index + 1]
        probes.offsets[query_index + 1] = write_offset
