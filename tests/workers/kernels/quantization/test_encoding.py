"""The rotation and the sq encoder, compared with NumPy reference implementations."""

from typing import NamedTuple

import numpy as np
import pytest

from shardivf.ivf.space import VectorSpace, encode_entries
from shardivf_workers.kernels.quantization.encoding import (
    IP,
    L2,
    QUERY_ROUNDING_ERROR,
    TRAILER_WORDS,
    CodecParameters,
    create_rotation_signs,
)

HADAMARD_MATRIX = np.array([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)])


class DecodedEntries(NamedTuple):
    levels: np.ndarray
    scales: np.ndarray
    biases: np.ndarray
    errors: np.ndarray


def compute_reference_rotation(vectors, signs):
    padded_dim = signs.shape[1]
    group_count = padded_dim // 16
    padded = np.pad(vectors.astype(np.float64), ((0, 0), (0, padded_dim - vectors.shape[1])))
    groups = padded.reshape(len(vectors), group_count, 16)
    for round_index, round_signs in enumerate(signs):
        groups = (groups * round_signs.reshape(-1, 16)) @ HADAMARD_MATRIX
        view = groups[:, ::-1] if round_index % 2 else groups
        for stride in 2 ** np.arange((group_count - 1).bit_length()):
            indices = np.array([i for i in range(group_count - stride) if not i & stride])
            first = view[:, indices]
            second = view[:, indices + stride]
            view[:, indices] = (first + second) / 2**0.5
            view[:, indices + stride] = (first - second) / 2**0.5
    return groups.reshape(len(vectors), padded_dim)


def decode_entries(entry_words, bits):
    entry_count = len(entry_words)
    max_code = 2**bits - 1
    code_bytes = np.ascontiguousarray(entry_words[:, :-TRAILER_WORDS]).view(np.uint8)
    shifts = bits * np.arange(8 // bits)
    codes = (code_bytes.reshape(entry_count, -1, 1, 4) >> shifts[:, None]) & max_code
    trailers = entry_words[:, -TRAILER_WORDS:-1].copy().view(np.float32).astype(np.float64)
    return DecodedEntries(codes.reshape(entry_count, -1) - max_code / 2, *trailers.T)


@pytest.mark.parametrize("dim", [1, 3, 16, 17, 97, 256, 784, 4096])
def test_rotation_matches_the_reference_and_preserves_dot_products(dim):
    vectors = np.random.default_rng(dim).standard_normal((7, dim)).astype(np.float32)
    rotated_vectors = VectorSpace(dim, "l2").rotate_vectors(vectors)
    expected = compute_reference_rotation(vectors, create_rotation_signs(rotated_vectors.shape[1]))
    np.testing.assert_allclose(rotated_vectors, expected, atol=1e-5)
    np.testing.assert_allclose(
        rotated_vectors @ rotated_vectors.T, vectors @ vectors.T, atol=1e-5 * dim
    )


@pytest.mark.parametrize("dim", [97, 272, 784, 1040])
def test_rotation_spreads_every_axis_over_all_dimensions(dim):
    rotated_vectors = VectorSpace(dim, "l2").rotate_vectors(np.eye(dim, dtype=np.float32))
    assert abs(rotated_vectors).max() < 8 / dim**0.5


@pytest.mark.parametrize("scale", [1e-40, 1, 1e14])
def test_rotation_normalizes_vectors_under_cosine(scale):
    rotated_vectors = VectorSpace(5, "cosine").rotate_vectors(np.full((1, 5), scale, np.float32))
    assert np.linalg.norm(rotated_vectors) == pytest.approx(1)


@pytest.mark.parametrize("bits", [2, 4, 7])
@pytest.mark.parametrize("padded_dim", [16, 112, 784])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("metric", [L2, IP])
def test_sq_entries_match_the_reference(bits, padded_dim, scale, metric):
    rng = np.random.default_rng(padded_dim)
    rotated_vectors = (rng.standard_normal((50, padded_dim)) * scale).astype(np.float32)
    origins = (rng.standard_normal((3, padded_dim)) * scale).astype(np.float32)
    cells = rng.integers(3, size=50).astype(np.int32)
    codec_parameters = CodecParameters(metric, padded_dim, bits)
    entries = encode_entries(codec_parameters, rotated_vectors, cells[:, None], origins)
    levels, scales, biases, errors = decode_entries(entries.words, bits)

    residuals = (rotated_vectors - origins[cells]).astype(np.float64)
    squared_norms = (residuals**2).sum(axis=1)
    np.testing.assert_allclose(entries.residual_norms, squared_norms**0.5, rtol=1e-5)

    max_code = 2**bits - 1
    if bits == 7:
        steps = 2 * abs(residuals).max(axis=1) / max_code
    else:
        steps = {2: 0.996, 4: 0.335}[bits] * (squared_norms / padded_dim) ** 0.5
    unrounded_levels = np.clip(residuals / steps[:, None], -max_code / 2, max_code / 2)
    assert abs(levels - unrounded_levels).max() < 0.501
    np.testing.assert_allclose(scales * (levels * residuals).sum(axis=1), squared_norms, rtol=1e-4)

    expected_biases = (residuals * origins[cells]).sum(axis=1) if metric == IP else squared_norms
    np.testing.assert_allclose(biases, expected_biases, rtol=1e-4, atol=1e-4 * scale**2)

    squared_errors = ((scales[:, None] * levels - residuals) ** 2).sum(axis=1)
    expected_errors = (squared_errors + QUERY_ROUNDING_ERROR**2 * squared_norms) ** 0.5
    np.testing.assert_allclose(errors, expected_errors, rtol=1e-2)


def test_zero_residual_has_zero_scale_bias_and_error():
    origins = np.ones((1, 16), np.float32)
    cells = np.zeros((1, 1), np.int32)
    entries = encode_entries(CodecParameters(L2, 16, 4), origins, cells, origins)
    decoded = decode_entries(entries.words, 4)
    np.testing.assert_allclose([decoded.scales, decoded.biases, decoded.errors], 0, atol=1e-30)
