"""One interface to the sq, pq and flat codecs.

The *rotation* is a fixed pseudorandom orthogonal transform that is applied to every vector before
encoding. It preserves distances, and spreads the variance evenly over the dimensions.

An *entry* encodes the residual of a rotated vector from its cell's residual origin. It has
`entry_words` 32-bit words: the code, and then a scale, a bias, an error and the row.
`kernels.quantization.encoding` implements the rotation and defines this layout.

Callers treat `CodecParameters` as opaque, except for the size of an entry.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.quantization import flat, product, scalar
from shardivf_workers.kernels.quantization.encoding import (
    FLAT_BITS,
    IP,
    PQ_BITS,
    CodecParameters,
    get_padded_dim,
)
from shardivf_workers.kernels.runtime.array_types import (
    Float32Array,
    Float32Matrix,
    Int32Array,
    Int32Matrix,
)

# The default pq code has one byte for this many dimensions.
DEFAULT_DIMENSIONS_PER_BYTE = 8
# A pq code consists of whole 32-bit words of this many bytes.
CODE_WORD_BYTES = 4
# One byte of a pq code holds this many 4-bit codeword indices.
SUBVECTORS_PER_BYTE = 2
# The scan adds the lookup table bytes of each quarter of the subvectors in a 16-bit sum. A table
# byte is at most 127, and 2048 / 4 * 127 = 65,024 is less than 2 ** 16.
MAX_SUBVECTOR_COUNT = 2048
# The number of k-means iterations that train a pq codebook.
TRAINING_ITERATION_COUNT = 12
# The training sample has this many components in total, but at least `MIN_TRAINING_VECTOR_COUNT`
# rows.
TRAINING_COMPONENT_COUNT = 1 << 18
MIN_TRAINING_VECTOR_COUNT = 512

# The sq bits per dimension for small, medium and large dimensions.
MAX_SCALAR_BITS = 7
MEDIUM_SCALAR_BITS = 4
MIN_SCALAR_BITS = 2
# The largest dimensions that count as small and as medium.
MAX_SMALL_DIM = 32
MAX_MEDIUM_DIM = 256
# The number of trained pq codebooks that a process caches.
CACHED_CODEBOOK_COUNT = 4

# Any other value of `CodecParameters.bits` selects the sq codec.
_ENCODERS_BY_BITS = {FLAT_BITS: flat.encode_entries, PQ_BITS: product.encode_entries}


class EncodingResult(NamedTuple):
    """Entries of shape (n, entry_words) whose row field is not set, and their residuals' norms."""

    entries: Int32Matrix
    residual_norms: Float32Array


def create_codec_parameters(
    codec_name: str,
    metric: int,
    dim: int,
    code_size: int | None = None,
    high_precision: bool = False,
) -> CodecParameters:
    """Return the parameters of a codec for vectors of dimension `dim`.

    Args:
        codec_name: "sq", "pq" or "flat". The caller must have validated it.
        metric: `L2`, `COSINE` or `IP` from `kernels.quantization.encoding`.
        dim: The dimension before padding.
        code_size: The number of bytes in a pq code, or None for the default.
        high_precision: Whether to double the sq bits per dimension, up to `MAX_SCALAR_BITS`.
    """
    padded_dim = get_padded_dim(dim)
    if codec_name == "flat":
        return CodecParameters(metric, padded_dim, FLAT_BITS)
    if codec_name == "pq":
        if not code_size:
            word_count = math.ceil(padded_dim / (CODE_WORD_BYTES * DEFAULT_DIMENSIONS_PER_BYTE))
            code_size = CODE_WORD_BYTES * word_count
        subvector_count = min(SUBVECTORS_PER_BYTE * code_size, padded_dim, MAX_SUBVECTOR_COUNT)
        codebook = _train_codebook(padded_dim, subvector_count)
        center = np.zeros(padded_dim, np.float32)
        return CodecParameters(metric, padded_dim, PQ_BITS, subvector_count, codebook, center)
    bits = _get_scalar_bits(dim)
    if high_precision:
        bits = min(2 * bits, MAX_SCALAR_BITS)
    return CodecParameters(metric, padded_dim, bits)


def _get_scalar_bits(dim: int) -> int:
    """Return the sq bits per dimension. Larger vectors need fewer: the error is O(1/sqrt(dim))."""
    if dim <= MAX_SMALL_DIM:
        return MAX_SCALAR_BITS
    if dim <= MAX_MEDIUM_DIM:
        return MEDIUM_SCALAR_BITS
    return MIN_SCALAR_BITS


@functools.lru_cache(CACHED_CODEBOOK_COUNT)
def _train_codebook(padded_dim: int, subvector_count: int) -> Float32Matrix:
    """Return a pq codebook, trained by k-means on Gaussian random directions.

    The rotation gives any residuals that distribution, so the codebook never needs retraining.
    """
    sample_count = max(TRAINING_COMPONENT_COUNT // padded_dim, MIN_TRAINING_VECTOR_COUNT)
    directions = np.random.default_rng(0).standard_normal((sample_count, padded_dim), np.float32)
    codebook = directions[: product.CODEWORD_COUNT].T.copy()
    codec_parameters = CodecParameters(IP, padded_dim, PQ_BITS, subvector_count, codebook)
    for _ in range(TRAINING_ITERATION_COUNT):
        sums = codebook.copy()
        counts = np.ones(codebook.shape, np.int64)
        product.accumulate_codeword_sums(codec_parameters, directions, sums, counts)
        codebook[:] = sums / counts
    return codebook


def center_codec(
    codec_parameters: CodecParameters, residual_origins: Float32Matrix
) -> CodecParameters:
    """Return parameters whose pq lookup tables are centered on the mean of `residual_origins`.

    The result is most precise for vectors near those origins, and correct for any vector. Entries
    that were encoded with `codec_parameters` are not compatible with it.
    """
    if codec_parameters.bits != PQ_BITS or codec_parameters.metric == IP:
        return codec_parameters
    center = residual_origins.mean(axis=0, dtype=np.float64).astype(np.float32)
    return codec_parameters._replace(center=center)


def encode_entries(
    codec_parameters: CodecParameters,
    rotated_vectors: Float32Matrix,
    source_indices: Int32Array,
    residual_origins: Float32Matrix,
    cells: Int32Array,
) -> EncodingResult:
    """Encode `rotated_vectors[source_indices[i]] - residual_origins[cells[i]]` for each i."""
    entries = np.empty((len(source_indices), codec_parameters.entry_words), np.int32)
    residual_norms = np.empty(len(source_indices), np.float32)
    encoder = _ENCODERS_BY_BITS.get(codec_parameters.bits, scalar.encode_entries)
    encoder(
        codec_parameters,
        rotated_vectors,
        source_indices,
        residual_origins,
        cells,
        entries,
        residual_norms,
    )
    return EncodingResult(entries, residual_norms)


def prepare_queries(
    codec_parameters: CodecParameters, rotated_queries: Float32Matrix
) -> Float32Matrix:
    """Return the rotated queries in the form that the scan takes, which for pq includes tables."""
    return (
        product.append_lookup_tables(codec_parameters, rotated_queries)
        if codec_parameters.bits == PQ_BITS
        else rotated_queries
    )
