"""Vector arithmetic in float32 that probe pruning and cell assignment share."""

import numpy as np

from shardivf_workers.kernels.runtime.array_types import Float32Array
from shardivf_workers.kernels.runtime.jit import helper, inline


@inline
def compute_dot_product(left: Float32Array, right: Float32Array) -> float:
    dot_product = np.float32(0)
    for i in range(len(left)):
        dot_product += left[i] * right[i]
    return np.float64(dot_product)


@helper
def compute_residual(
    vector: Float32Array, factor: np.float32, origin: Float32Array, residual: Float32Array
) -> float:
    """Write `vector * factor - origin` to `residual`, and return its squared norm."""
    squared_norm = np.float32(0)
    for i in range(len(vector)):
        residual[i] = vector[i] * factor - origin[i]
        squared_norm += residual[i] * residual[i]
    return np.float64(squared_norm)
