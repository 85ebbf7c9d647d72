"""Preparation of a query for one posting list: its quantized code and its distance coefficients.

The query is encoded relative to the list's residual origin, so the accuracy of the estimates does
not depend on how far apart the cells are. With an entry's trailer (scale, bias, error) and the dot
product of the two codes, the scan computes

    estimate = BASE_DISTANCE + BIAS_WEIGHT * bias + (PRODUCT_GAIN * product + PRODUCT_SHIFT) * scale
    lower bound = estimate - (LOWER_ERROR_WEIGHT * error + ROUNDING_MARGIN)
    upper bound = estimate + (UPPER_ERROR_WEIGHT * error + ROUNDING_MARGIN)
"""

from typing import Any

import numpy as np

from shardivf_workers.kernels.quantization import flat, product
from shardivf_workers.kernels.quantization.encoding import (
    FLAT_BITS,
    IP,
    L2,
    MIN_MAGNITUDE,
    PQ_BITS,
    TRAILER_WORDS,
)
from shardivf_workers.kernels.runtime.array_types import Float32Array, Int32Array
from shardivf_workers.kernels.runtime.jit import inline
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.simd import (
    Lanes,
    add_integers,
    bitcast,
    broadcast,
    compute_absolute,
    convert_to_float,
    load,
    maximum,
    reduce_add,
    reduce_max,
    round_to_int,
    store,
    store_low_bytes,
)
from shardivf_workers.kernels.search.scan_types import ScanParameters
from shardivf_workers.kernels.storage.list_layout import ListView

# The relative error of a rotation in float32, with a safety margin.
ROTATION_ROUNDING_ERROR = np.float32(4e-7)
# The minimum rounding margin of a bound. Squares below this value underflow in float32.
_UNDERFLOW_MARGIN = np.float32(1e-35)

# Indices into the coefficient array of one (query, list) pair. The module docstring defines these.
BASE_DISTANCE = 0
BIAS_WEIGHT = 1
PRODUCT_GAIN = 2
PRODUCT_SHIFT = 3
LOWER_ERROR_WEIGHT = 4
UPPER_ERROR_WEIGHT = 5
ROUNDING_MARGIN = 6
# The query residual is `query - ORIGIN_FACTOR * origin`.
ORIGIN_FACTOR = 7
# The largest absolute component of the query residual.
RESIDUAL_PEAK = 8
RESIDUAL_SQUARED_NORM = 9
# The query's factor of a `DistanceBias`.
QUERY_BIAS_FACTOR = 10
# The norm of the residual origin; set only under the ip metric.
ORIGIN_NORM = 11


@inline
def _load_origin(lists: ListView, list_offset: int, offset: int) -> Lanes:
    """Return `LANES` components of a list's residual origin, starting at dimension `offset`."""
    return bitcast(load(lists.words, list_offset + LANES + offset))


@inline
def _load_residual(
    lists: ListView, list_offset: int, query: Float32Array, origin_factor: np.float32, offset: int
) -> Lanes:
    """Return `LANES` components of the query residual, starting at dimension `offset`."""
    return load(query, offset) - _load_origin(lists, list_offset, offset) * origin_factor


@inline
def compute_query_residual(
    lists: ListView, list_offset: int, query: Float32Array, coefficients: Float32Array
) -> None:
    """Write the origin factor, and the peak and squared norm of the residual, to `coefficients`."""
    origin_factor = np.float32(1)
    if lists.metric == IP:
        # Any factor is valid under ip. Projecting onto the origin minimizes the residual.
        products = broadcast(0.0)
        origin_squares = broadcast(0.0)
        for offset in range(0, lists.padded_dim, LANES):
            origin = _load_origin(lists, list_offset, offset)
            products = products + load(query, offset) * origin
            origin_squares = origin_squares + origin * origin
        dot_product = reduce_add(products)
        squared_norm = reduce_add(origin_squares)
        if squared_norm > MIN_MAGNITUDE:
            origin_factor = dot_product / squared_norm
        else:
            origin_factor = np.float32(0)
        coefficients[BASE_DISTANCE] = -dot_product
        coefficients[ORIGIN_NORM] = np.sqrt(squared_norm)

    # Each iteration updates one of two accumulators and swaps them, which hides their latency.
    peaks = broadcast(MIN_MAGNITUDE)
    alternate_peaks = broadcast(MIN_MAGNITUDE)
    squares = broadcast(0.0)
    alternate_squares = broadcast(0.0)
    for offset in range(0, lists.padded_dim, LANES):
        residual = _load_residual(lists, list_offset, query, origin_factor, offset)
        peaks, alternate_peaks = alternate_peaks, maximum(compute_absolute(residual), peaks)
        squares, alternate_squares = alternate_squares, squares + residual * residual
    coefficients[ORIGIN_FACTOR] = origin_factor
    coefficients[RESIDUAL_PEAK] = reduce_max(maximum(peaks, alternate_peaks))
    coefficients[RESIDUAL_SQUARED_NORM] = reduce_add(squares + alternate_squares)


@inline
def _encode_residual(
    lists: ListView,
    list_offset: int,
    query: Float32Array,
    codes: Int32Array,
    coefficients: Float32Array,
) -> tuple[Any, Any, Any]:
    """Write the code of the query residual to `codes`.

    Returns the float32 values (step, zero point, minimum spread). A dot product of codes stands
    for `step * (product - zero point)`, and the spread scales the error of an entry.
    """
    origin_factor = coefficients[ORIGIN_FACTOR]
    peak = coefficients[RESIDUAL_PEAK]
    padded_dim = lists.padded_dim
    zero = np.float32(0)

    if lists.bits == PQ_BITS:
        # A pq query has no per-list code: its lookup tables follow its components.
        subvector_count = product.SUBVECTORS_PER_WORD * (lists.entry_words - TRAILER_WORDS)
        zero_point = np.float32(product.TABLE_ZERO_POINT * subvector_count)
        step = query[padded_dim + product.TABLE_STEP]
        return step, zero_point, query[padded_dim + product.TABLE_MIN_SPREAD]

    if lists.bits == FLAT_BITS:
        step = peak * np.float32(np.sqrt(padded_dim) / flat.MAX_QUERY_CODE_NORM)
        for offset in range(0, padded_dim, LANES):
            residual = _load_residual(lists, list_offset, query, origin_factor, offset)
            store(codes, offset, bitcast(residual * (1 / step)))
        return step, zero, zero

    inverse_step = np.float32(127) / peak
    code_sums = broadcast(0)
    for offset in range(0, padded_dim, LANES):
        residual = _load_residual(lists, list_offset, query, origin_factor, offset)
        code = round_to_int(residual * inverse_step)
        store_low_bytes(codes, offset // 4, code)
        code_sums = add_integers(code_sums, code)
    max_level = np.float32((1 << lists.bits) - 1)
    zero_point = reduce_add(convert_to_float(code_sums)) * max_level * np.float32(0.5)
    return peak * np.float32(1 / 127), zero_point, zero


@inline
def quantize_query(
    lists: ListView,
    list_offset: int,
    query: Float32Array,
    query_norm: np.float32,
    parameters: ScanParameters,
    codes: Int32Array,
    coefficients: Float32Array,
) -> None:
    """Write the query's `codes` for the list at `list_offset`, and complete its `coefficients`.

    `compute_query_residual` must have been called with the same list, query and `coefficients`.
    """
    origin_factor = coefficients[ORIGIN_FACTOR]
    peak = coefficients[RESIDUAL_PEAK]
    squared_norm = coefficients[RESIDUAL_SQUARED_NORM]
    step, zero_point, min_spread = _encode_residual(lists, list_offset, query, codes, coefficients)
    residual_norm = np.sqrt(squared_norm)
    rotation_error = ROTATION_ROUNDING_ERROR * (query_norm + residual_norm)

    # An entry's error is never below QUERY_ROUNDING_ERROR times its norm. These lower limits on
    # the spread make that error cover `rotation_error` and the rounding of the query to int8.
    effective_norm = max(residual_norm, np.float32(100) * rotation_error)
    spread = max(effective_norm / np.sqrt(np.float32(lists.padded_dim)), np.float32(0.25) * peak)
    spread = max(spread, min_spread)

    # The cosine distance of unit vectors is half their squared Euclidean distance.
    metric_factor = np.float32(2) if lists.metric == L2 else np.float32(1)
    if lists.metric == IP:
        coefficients[BIAS_WEIGHT] = -origin_factor
        margin = np.float32(2) * rotation_error * coefficients[ORIGIN_NORM]
    else:
        bias_weight = np.float32(0.5) * metric_factor
        coefficients[BASE_DISTANCE] = bias_weight * squared_norm
        coefficients[BIAS_WEIGHT] = bias_weight
        margin = rotation_error * (rotation_error + np.float32(2) * residual_norm)
    coefficients[PRODUCT_GAIN] = -metric_factor * step
    coefficients[PRODUCT_SHIFT] = metric_factor * step * zero_point
    coefficients[LOWER_ERROR_WEIGHT] = metric_factor * spread * np.float32(parameters.lower_sigmas)
    coefficients[UPPER_ERROR_WEIGHT] = metric_factor * spread * np.float32(parameters.upper_sigmas)
    coefficients[ROUNDING_MARGIN] = margin + _UNDERFLOW_MARGIN
