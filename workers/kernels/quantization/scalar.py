"""The sq codec: each dimension of the residual is rounded to 2, 4 or 7 bits, with no training."""

import numpy as np

from shardivf_workers.kernels.quantization.encoding import (
    IP,
    MIN_MAGNITUDE,
    QUERY_ROUNDING_ERROR,
    TRAILER_WORDS,
    CodecParameters,
    compute_residual_statistics,
    write_trailer,
)
from shardivf_workers.kernels.runtime.array_types import (
    Float32Array,
    Float32Matrix,
    Int32Array,
    Int32Matrix,
)
from shardivf_workers.kernels.runtime.jit import helper, kernel
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.simd import (
    broadcast,
    convert_to_float,
    load,
    maximum,
    minimum,
    reduce_add,
    round_to_int,
    store_low_bytes,
)

# The optimal uniform quantization steps for a Gaussian, in standard deviations (Max, 1960).
_TWO_BIT_STEP_SIGMAS = 0.996
_FOUR_BIT_STEP_SIGMAS = 0.335


@helper
def _encode_entry(
    codec_parameters: CodecParameters,
    vector: Float32Array,
    origin: Float32Array,
    byte_codes: Int32Array,
    entry: Int32Array,
) -> float:
    """Write `entry` and return the norm of the residual.

    `byte_codes` is a temporary buffer with one byte per dimension.
    """
    peak, scaled_squared_norm, origin_dot_product = compute_residual_statistics(vector, origin)
    inverse_peak = np.float32(1) / peak
    max_code = (1 << codec_parameters.bits) - 1
    if codec_parameters.bits == 7:
        step = 2 / max_code  # The codes span the whole range, so no value is clipped.
    else:
        step_sigmas = _TWO_BIT_STEP_SIGMAS if codec_parameters.bits == 2 else _FOUR_BIT_STEP_SIGMAS
        step = step_sigmas * np.sqrt(scaled_squared_norm / codec_parameters.padded_dim)

    residual_products = broadcast(0.0)
    level_squares = broadcast(0.0)
    for offset in range(0, codec_parameters.padded_dim, LANES):
        residual = (load(vector, offset) - load(origin, offset)) * inverse_peak
        nonnegative = maximum(residual * (1 / step) + max_code / 2, broadcast(0.0))
        codes = round_to_int(minimum(nonnegative, broadcast(np.float32(max_code))))
        store_low_bytes(byte_codes, offset // 4, codes)
        levels = convert_to_float(codes) - max_code / 2
        residual_products = residual_products + levels * residual
        level_squares = level_squares + levels * levels

    fields_per_byte = 8 // codec_parameters.bits
    for word in range(len(entry) - TRAILER_WORDS):
        packed = 0
        for field in range(fields_per_byte):
            packed |= byte_codes[word * fields_per_byte + field] << (field * codec_parameters.bits)
        entry[word] = packed

    is_nonzero = scaled_squared_norm > MIN_MAGNITUDE
    scale = scaled_squared_norm / reduce_add(residual_products) if is_nonzero else 0.0
    squared_error = max(scale * scale * reduce_add(level_squares) - scaled_squared_norm, 0.0)
    bias = (
        origin_dot_product if codec_parameters.metric == IP else scaled_squared_norm * peak * peak
    )
    error = peak * np.sqrt(squared_error + QUERY_ROUNDING_ERROR**2 * scaled_squared_norm)
    write_trailer(entry, scale * peak, bias, error)
    return peak * np.sqrt(scaled_squared_norm)


@kernel
def encode_entries(
    codec_parameters: CodecParameters,
    rotated_vectors: Float32Matrix,
    source_indices: Int32Array,
    residual_origins: Float32Matrix,
    cells: Int32Array,
    entries: Int32Matrix,
    residual_norms: Float32Array,
) -> None:
    """Encode `rotated_vectors[source_indices[i]] - residual_origins[cells[i]]` into `entries[i]`.

    `residual_norms[i]` receives the norm of that residual. The caller fills in the row field.
    """
    byte_codes = np.empty(codec_parameters.padded_dim // 4, np.int32)
    for i in range(len(cells)):
        residual_norms[i] = _encode_entry(
            codec_parameters,
            rotated_vectors[source_indices[i]],
            residual_origins[cells[i]],
            byte_codes,
            entries[i],
        )
