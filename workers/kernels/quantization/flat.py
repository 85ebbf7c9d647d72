"""The flat codec: an entry stores its residual as a float32 unit vector, with the norm as scale."""

import numpy as np

from shardivf_workers.kernels.quantization.encoding import (
    IP,
    QUERY_ROUNDING_ERROR,
    CodecParameters,
    compute_residual_statistics,
    write_trailer,
)
from shardivf_workers.kernels.runtime.array_types import (
    Float32Array,
    Float32Matrix,
    Int32Array,
    Int32Matrix,
    to_uint32,
)
from shardivf_workers.kernels.runtime.jit import helper, inline, kernel
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.simd import (
    Lanes,
    bitcast,
    broadcast,
    load,
    prefetch,
    round_to_int,
    store,
)

# A query is scaled to at most this norm, so that rounding a dot product to an integer is in the
# range of `round_to_int` and loses no significant precision.
MAX_QUERY_CODE_NORM = 2.0**21
# The scan prefetches this far ahead of the word that it reads.
PREFETCH_DISTANCE_WORDS = 24 * LANES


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
    """Encode as `scalar.encode_entries` does. The error in the trailer covers only rounding."""
    for i in range(len(cells)):
        vector = rotated_vectors[source_indices[i]]
        origin = residual_origins[cells[i]]
        peak, scaled_squared_norm, origin_dot_product = compute_residual_statistics(vector, origin)
        inverse_peak = np.float32(1) / peak
        inverse_scaled_norm = 1 / np.sqrt(scaled_squared_norm)
        norm = peak * np.sqrt(scaled_squared_norm)
        for offset in range(0, codec_parameters.padded_dim, LANES):
            residual = load(vector, offset) - load(origin, offset)
            store(entries[i], offset, bitcast(residual * inverse_peak * inverse_scaled_norm))
        bias = origin_dot_product if codec_parameters.metric == IP else norm * norm
        write_trailer(entries[i], norm, bias, QUERY_ROUNDING_ERROR * norm)
        residual_norms[i] = norm


@inline
def _broadcast_component(query_code: Int32Array, index: int) -> Lanes:
    return bitcast(broadcast(query_code[to_uint32(index)]))


@helper
def compute_float_dot_products(
    words: Int32Array,
    block_range: tuple[int, int, int],
    query_codes: Int32Matrix,
    products: Int32Array,
) -> None:
    """The float32 version of `dot_products.compute_dot_products`.

    `query_codes` holds the bits of float32 values. Each iteration processes four queries (a to d)
    and two blocks (0 and 1). If there are fewer, the last query or block is repeated.
    """
    first_offset, block_words, block_count = block_range
    last_query = len(query_codes) - 1
    query_a = query_codes[0]
    query_b = query_codes[min(1, last_query)]
    query_c = query_codes[min(2, last_query)]
    query_d = query_codes[min(3, last_query)]
    for block0 in range(0, block_count, 2):
        block1 = min(block0 + 1, block_count - 1)
        sums_a0 = sums_b0 = sums_c0 = sums_d0 = broadcast(0.0)
        sums_a1 = sums_b1 = sums_c1 = sums_d1 = broadcast(0.0)
        for i in range(len(query_a)):
            offset0 = first_offset + block0 * block_words + i * LANES
            offset1 = first_offset + block1 * block_words + i * LANES
            prefetch(words, offset0 + PREFETCH_DISTANCE_WORDS)
            prefetch(words, offset1 + PREFETCH_DISTANCE_WORDS)
            values0 = bitcast(load(words, offset0))
            values1 = bitcast(load(words, offset1))
            sums_a0 = sums_a0 + values0 * _broadcast_component(query_a, i)
            sums_a1 = sums_a1 + values1 * _broadcast_component(query_a, i)
            sums_b0 = sums_b0 + values0 * _broadcast_component(query_b, i)
            sums_b1 = sums_b1 + values1 * _broadcast_component(query_b, i)
            sums_c0 = sums_c0 + values0 * _broadcast_component(query_c, i)
            sums_c1 = sums_c1 + values1 * _broadcast_component(query_c, i)
            sums_d0 = sums_d0 + values0 * _broadcast_component(query_d, i)
            sums_d1 = sums_d1 + values1 * _broadcast_component(query_d, i)
        tile = ((sums_a0, sums_a1), (sums_b0, sums_b1), (sums_c0, sums_c1), (sums_d0, sums_d1))
        for query_index, (sums0, sums1) in enumerate(tile):
            store(products, (query_index * block_count + block0) * LANES, round_to_int(sums0))
            store(products, (query_index * block_count + block1) * LANES, round_to_int(sums1))
