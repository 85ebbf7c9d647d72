"""The pq codec: each subvector of a residual's direction becomes the nearest of 16 codewords.

Directions are scaled to the norm sqrt(padded_dim). `codebook[d]` holds coordinate `d` of the 16
codewords of the subvector that contains dimension `d`. The lookup tables of a query are valid for
every list, because the bias of an entry includes the dot product of its code with its origin.
"""

import numpy as np

from shardivf_workers.kernels.quantization.dot_products import sum_table_lookups
from shardivf_workers.kernels.quantization.encoding import (
    IP,
    MIN_MAGNITUDE,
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
    Int64Matrix,
)
from shardivf_workers.kernels.runtime.jit import helper, inline, kernel
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.simd import (
    Lanes,
    broadcast,
    compare_less_equal,
    compute_absolute,
    count_trailing_zeros,
    load,
    maximum,
    reduce_max,
    reduce_min,
    round_to_int,
    store,
    store_low_bytes,
)

# The codewords of each subvector. They fill one SIMD register, so this must equal `LANES`.
CODEWORD_COUNT = LANES
# A 32-bit code word holds this many 4-bit codeword indices.
SUBVECTORS_PER_WORD = 8
# The table byte that represents 0. Bytes range from 1 to 127, so the sum of two fits in a byte.
TABLE_ZERO_POINT = 64
# The minimum error of an entry, relative to the norm of its code. With it, the error also covers
# the rounding of the lookup tables.
MIN_RELATIVE_ERROR = 0.1
# A code whose dot product with its direction is at most this fraction of `padded_dim` is treated
# as carrying no information.
MIN_CODE_CORRELATION = 1e-3

# In a prepared query, `LANES` header words lie between the vector and its tables. They hold the
# value of one table unit, and the lower bound on the spread that covers the tables' rounding.
TABLE_STEP = 0
TABLE_MIN_SPREAD = 1


@inline
def _get_dimension_range(codec_parameters: CodecParameters, subvector: int) -> range:
    start = subvector * codec_parameters.padded_dim // codec_parameters.subvector_count
    end = (subvector + 1) * codec_parameters.padded_dim // codec_parameters.subvector_count
    return range(start, end)


@inline
def _find_nearest_codeword(
    codec_parameters: CodecParameters, direction: Float32Array, subvector: int
) -> int:
    distances = broadcast(0.0)
    for dimension in _get_dimension_range(codec_parameters, subvector):
        differences = (
            load(codec_parameters.codebook, dimension * CODEWORD_COUNT) - direction[dimension]
        )
        distances = distances + differences * differences
    return count_trailing_zeros(compare_less_equal(distances, reduce_min(distances)))


@kernel
def accumulate_codeword_sums(
    codec_parameters: CodecParameters,
    directions: Float32Matrix,
    sums: Float32Matrix,
    counts: Int64Matrix,
) -> None:
    """Add each subvector of `directions` to the sum and the count of its nearest codeword.

    This is the assignment step of k-means. `sums` and `counts` have the shape of the codebook.
    """
    for direction in directions:
        for subvector in range(codec_parameters.subvector_count):
            codeword = _find_nearest_codeword(codec_parameters, direction, subvector)
            for dimension in _get_dimension_range(codec_parameters, subvector):
                sums[dimension, codeword] += direction[dimension]
                counts[dimension, codeword] += 1


@helper
def _encode_entry(
    codec_parameters: CodecParameters,
    vector: Float32Array,
    origin: Float32Array,
    direction: Float32Array,
    entry: Int32Array,
) -> float:
    """Write `entry` and return the norm of the residual. `direction` is a temporary buffer."""
    padded_dim = codec_parameters.padded_dim
    peak, scaled_squared_norm, origin_dot_product = compute_residual_statistics(vector, origin)
    inverse_peak = np.float32(1) / peak
    direction_scale = np.sqrt(padded_dim / scaled_squared_norm)
    norm = peak * np.sqrt(scaled_squared_norm)
    for offset in range(0, padded_dim, LANES):
        residual = load(vector, offset) - load(origin, offset)
        store(direction, offset, residual * inverse_peak * direction_scale)

    code_dot_direction = 0.0
    code_squared_norm = 0.0
    code_dot_origin = 0.0
    entry[: len(entry) - TRAILER_WORDS] = 0
    for subvector in range(codec_parameters.subvector_count):
        codeword = _find_nearest_codeword(codec_parameters, direction, subvector)
        # The first four subvectors of a word use the low nibbles of its bytes, the rest the high.
        shift = 8 * (subvector & 3) + (subvector & 4)
        entry[subvector // SUBVECTORS_PER_WORD] |= codeword << shift
        for dimension in _get_dimension_range(codec_parameters, subvector):
            level = np.float64(codec_parameters.codebook[dimension, codeword])
            code_dot_direction += level * direction[dimension]
            code_squared_norm += level * level
            code_dot_origin += level * (
                np.float64(origin[dimension]) - codec_parameters.center[dimension]
            )

    scale = 0.0
    error = norm * np.sqrt(padded_dim)
    if code_dot_direction > MIN_CODE_CORRELATION * padded_dim:
        scale = norm * np.sqrt(padded_dim) / code_dot_direction
        squared_error = max(scale**2 * code_squared_norm - norm**2, 0.0)
        error = np.sqrt(squared_error + (MIN_RELATIVE_ERROR * scale) ** 2 * padded_dim)
    if codec_parameters.metric == IP:
        bias = origin_dot_product - scale * code_dot_origin
    else:
        bias = norm**2 + 2 * scale * code_dot_origin
    write_trailer(entry, scale, bias, error)
    return norm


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
    """Encode with the same parameters and outputs as `scalar.encode_entries`."""
    direction = np.empty(codec_parameters.padded_dim, np.float32)
    for i in range(len(cells)):
        residual_norms[i] = _encode_entry(
            codec_parameters,
            rotated_vectors[source_indices[i]],
            residual_origins[cells[i]],
            direction,
            entries[i],
        )


@inline
def _compute_codeword_products(
    codec_parameters: CodecParameters, query: Float32Array, subvector: int
) -> Lanes:
    """Return the dot products of one subvector of the centered `query` with its 16 codewords."""
    products = broadcast(0.0)
    for dimension in _get_dimension_range(codec_parameters, subvector):
        levels = load(codec_parameters.codebook, dimension * CODEWORD_COUNT)
        products = products + levels * (query[dimension] - codec_parameters.center[dimension])
    return products


@kernel
def append_lookup_tables(
    codec_parameters: CodecParameters, rotated_queries: Float32Matrix
) -> Float32Matrix:
    """Return a row for each query: the vector, a header, and a 16-byte table per subvector.

    A table holds the quantized dot products of the subvector with its codewords.
    """
    padded_dim = codec_parameters.padded_dim
    float_tables = np.empty(codec_parameters.subvector_count * CODEWORD_COUNT, np.float32)
    prepared = np.empty(
        (len(rotated_queries), padded_dim + LANES + 4 * codec_parameters.subvector_count),
        np.float32,
    )
    for query_index in range(len(rotated_queries)):
        query = rotated_queries[query_index]
        target = prepared[query_index]
        peaks = broadcast(MIN_MAGNITUDE)
        for offset in range(0, padded_dim, LANES):
            store(target, offset, load(query, offset))
        for subvector in range(codec_parameters.subvector_count):
            products = _compute_codeword_products(codec_parameters, query, subvector)
            store(float_tables, subvector * CODEWORD_COUNT, products)
            peaks = maximum(compute_absolute(products), peaks)
        step = reduce_max(peaks) / (TABLE_ZERO_POINT - 1)
        rounding_error = step * np.sqrt(codec_parameters.subvector_count / (12 * padded_dim))
        target[padded_dim + TABLE_STEP] = step
        target[padded_dim + TABLE_MIN_SPREAD] = rounding_error / MIN_RELATIVE_ERROR
        for subvector in range(codec_parameters.subvector_count):
            table = load(float_tables, subvector * CODEWORD_COUNT) * (1 / step) + TABLE_ZERO_POINT
            store_low_bytes(target, padded_dim + LANES + 4 * subvector, round_to_int(table))
    return prepared


@helper
def compute_lookup_sums(
    words: Int32Array, block_range: tuple[int, int, int], tables: Float32Array, sums: Int32Array
) -> None:
    """For each entry, store the sum of the bytes that its code selects from one query's `tables`.

    `block_range` is (first word offset, words per block, block count). `sums` receives `LANES`
    values per block.
    """
    first_offset, block_words, block_count = block_range
    for block in range(block_count):
        block_offset = first_offset + block * block_words
        code_words = block_words // LANES - TRAILER_WORDS
        store(sums, block * LANES, sum_table_lookups(words, block_offset, code_words, tables))
