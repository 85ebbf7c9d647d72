"""What all codecs share: the random rotation, the codec parameters and the layout of an entry.

An entry encodes the residual of a rotated vector from the origin of its cell. It consists of code
words followed by a trailer: a scale, a bias, an error and the row. As in RaBitQ, for any vector v,
scale * (levels . v) is an unbiased estimate of residual . v, where `levels` are the decoded code
values. The standard deviation of the estimate is about error * |v| / sqrt(padded_dim).
"""

from typing import Any, NamedTuple

import numpy as np

from shardivf_workers.kernels.runtime.array_types import (
    Float32Array,
    Float32Matrix,
    Int32Array,
    ReadOnlyVectors,
)
from shardivf_workers.kernels.runtime.jit import helper, inline, kernel
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.simd import (
    broadcast,
    compute_absolute,
    hadamard_transform,
    load,
    maximum,
    reduce_add,
    reduce_max,
    store,
)

# The metrics, as kernels receive them.
L2 = 0
COSINE = 1
IP = 2
METRICS = {"l2": L2, "cosine": COSINE, "ip": IP}

# Word offsets in the trailer of an entry. The row is an int32 and the other fields are float32.
TRAILER_SCALE = 0
TRAILER_BIAS = 1
TRAILER_ERROR = 2
TRAILER_ROW = 3
TRAILER_WORDS = 4

# The values of `CodecParameters.bits` that identify the flat codec and the pq codec.
FLAT_BITS = 32
PQ_BITS = 0

# The rotation consists of this many rounds of random sign flips and Hadamard transforms.
ROTATION_ROUND_COUNT = 3
# A lower bound on divisors, which prevents division by zero.
MIN_MAGNITUDE = np.float32(1e-30)
# The error that rounding a query to int8 adds, for a residual of norm 1: 4 / 127 / sqrt(12).
QUERY_ROUNDING_ERROR = 0.0091


class CodecParameters(NamedTuple):
    """The parameters that encoding and scanning need.

    `padded_dim` is the dimension rounded up to a multiple of `LANES`. `bits` is the number of bits
    per dimension of the sq codec, or `FLAT_BITS` or `PQ_BITS`. Only pq uses the remaining fields.
    """

    metric: int
    padded_dim: int
    bits: int
    subvector_count: int = 0
    codebook: Float32Matrix = np.empty((0, LANES), np.float32)
    center: Float32Array = np.empty(0, np.float32)

    @property
    def entry_words(self) -> int:
        """The size of an entry in 32-bit words, including its trailer."""
        field_bits = 8 if self.bits == 7 else self.bits
        return (self.padded_dim * field_bits + 4 * self.subvector_count) // 32 + TRAILER_WORDS


def get_padded_dim(dim: int) -> int:
    """Return `dim` rounded up to a multiple of `LANES`."""
    return (dim + LANES - 1) // LANES * LANES


def create_rotation_signs(padded_dim: int) -> Float32Matrix:
    """Return the sign flips of the rotation, with shape (ROTATION_ROUND_COUNT, padded_dim).

    They depend only on `padded_dim`. Their magnitude of 1/4 normalizes `hadamard_transform`.
    """
    signs = np.array([-0.25, 0.25], np.float32)
    return np.random.default_rng(padded_dim).choice(signs, (ROTATION_ROUND_COUNT, padded_dim))


@helper
def _rotate_vector(vector: Float32Array, signs: Float32Matrix) -> None:
    padded_dim = len(vector)
    butterfly_scale = np.float32(0.5**0.5)
    for round_index in range(ROTATION_ROUND_COUNT):
        for offset in range(0, padded_dim, LANES):
            flipped = load(vector, offset) * load(signs, round_index * padded_dim + offset)
            store(vector, offset, hadamard_transform(flipped))
        # Unless `padded_dim` is a power of two, some groups of lanes have no butterfly partner.
        # Alternate rounds therefore index the vector from opposite ends.
        base = padded_dim - LANES if round_index & 1 else 0
        direction = -1 if round_index & 1 else 1
        stride = LANES
        while stride < padded_dim:
            for start in range(0, padded_dim - stride, 2 * stride):
                for offset in range(start, min(start + stride, padded_dim - stride), LANES):
                    first_index = base + direction * offset
                    second_index = base + direction * (offset + stride)
                    first = load(vector, first_index) * butterfly_scale
                    second = load(vector, second_index) * butterfly_scale
                    store(vector, first_index, first + second)
                    store(vector, second_index, first - second)
            stride *= 2


@inline
def compute_squared_norm(vector: Float32Array) -> float:
    """Return the squared Euclidean norm of `vector`, accumulated in float64."""
    squared_norm = 0.0
    for i in range(len(vector)):
        squared_norm += np.float64(vector[i]) * np.float64(vector[i])
    return squared_norm


@inline
def get_normalization_factor(metric: int, vector: Float32Array) -> float:
    """Return 1 / |vector| if `metric` is `COSINE`, and 1 otherwise."""
    return 1 / np.sqrt(compute_squared_norm(vector)) if metric == COSINE else 1.0


@kernel
def rotate_vectors(
    vectors: ReadOnlyVectors, signs: Float32Matrix, metric: int, rotated_vectors: Float32Matrix
) -> None:
    """Pad and rotate `vectors` (n, dim) into `rotated_vectors` (n, padded_dim).

    For the cosine metric, each vector is also normalized.
    """
    dim = vectors.shape[1]
    for row_index in range(len(vectors)):
        source = vectors[row_index]
        target = rotated_vectors[row_index]
        factor = get_normalization_factor(metric, source)
        store(target, len(target) - LANES, broadcast(0.0))
        for i in range(dim):
            target[i] = source[i] * factor
        _rotate_vector(target, signs)


@inline
def compute_residual_statistics(
    vector: Float32Array, origin: Float32Array
) -> tuple[np.float32, np.float32, np.float32]:
    """Return (peak, scaled_squared_norm, origin_dot_product) for the residual `vector - origin`.

    `peak` is the largest absolute component. `scaled_squared_norm` is |residual / peak|^2, which
    does not underflow for any magnitude. `origin_dot_product` is residual . origin.
    """
    peaks = broadcast(MIN_MAGNITUDE)
    origin_products = broadcast(0.0)
    squares = broadcast(0.0)
    for offset in range(0, len(vector), LANES):
        residual = load(vector, offset) - load(origin, offset)
        peaks = maximum(compute_absolute(residual), peaks)
        origin_products = origin_products + residual * load(origin, offset)
    inverse_peak = np.float32(1) / reduce_max(peaks)
    for offset in range(0, len(vector), LANES):
        residual = (load(vector, offset) - load(origin, offset)) * inverse_peak
        squares = squares + residual * residual
    return reduce_max(peaks), max(reduce_add(squares), MIN_MAGNITUDE), reduce_add(origin_products)


@inline
def write_trailer(entry: Int32Array, scale: Any, bias: Any, error: Any) -> None:
    """Store the three float32 fields of the trailer of `entry`. The row is left unchanged."""
    trailer_offset = len(entry) - TRAILER_WORDS
    entry[trailer_offset + TRAILER_SCALE] = np.float32(scale).view(np.int32)
    entry[trailer_offset + TRAILER_BIAS] = np.float32(bias).view(np.int32)
    entry[trailer_offset + TRAILER_ERROR] = np.float32(error).view(np.int32)
