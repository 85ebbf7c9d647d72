"""The SIMD intrinsics, compared with NumPy."""

import numba
import numpy as np
import pytest

from shardivf_workers.kernels.runtime import simd

HADAMARD_MATRIX = np.array([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)])


@numba.njit
def apply_elementwise_operations(values, float_results, int_results):
    lanes = simd.load(values, 0)
    simd.store(float_results, 0, simd.hadamard_transform(lanes))
    simd.store(float_results, 16, simd.maximum(simd.compute_absolute(lanes), simd.broadcast(50.0)))
    simd.store(float_results, 32, simd.minimum(lanes * 2 - lanes + 1, simd.broadcast(0.0)))
    simd.store(int_results, 0, simd.round_to_int(lanes))
    simd.store_low_bytes(int_results, 16, simd.round_to_int(lanes))


@numba.njit
def apply_reductions(values):
    lanes = simd.load(values, 0)
    return simd.reduce_add(lanes), simd.reduce_max(lanes), simd.reduce_min(lanes)


@numba.njit
def select_values(values, limit, selected):
    lanes = simd.load(values, 0)
    mask = simd.compare_less_equal(lanes, limit)
    simd.compress_store(selected, 0, lanes, mask)
    return mask, simd.count_set_bits(mask)


@numba.njit(boundscheck=True)
def sum_lanes_with_bounds_check(values, index):
    return simd.reduce_add(simd.load(values, index))


@pytest.mark.parametrize("limit", [-1000, -20, 0, 60, 1000])
def test_lane_operations_match_numpy(limit):
    values = np.random.default_rng(limit + 1000).uniform(-127, 127, 16).astype(np.float32)
    values[:3] = [0.5, 1.5, -2.5]  # These test rounding to even.

    float_results = np.zeros((3, 16), np.float32)
    int_results = np.zeros(20, np.int32)
    apply_elementwise_operations(values, float_results, int_results)
    expected = [HADAMARD_MATRIX @ values, np.maximum(abs(values), 50), np.minimum(values + 1, 0)]
    np.testing.assert_allclose(float_results, expected, atol=1e-3)
    assert int_results[:16].tolist() == np.rint(values).tolist()
    assert int_results[16:].view(np.int8).tolist() == np.rint(values).tolist()

    expected_sum = pytest.approx(values.sum(), abs=1e-3)
    assert apply_reductions(values) == (expected_sum, values.max(), values.min())

    selected = np.zeros(16, np.float32)
    mask, selected_count = select_values(values, limit, selected)
    assert mask == sum(1 << lane for lane in np.flatnonzero(values <= limit))
    assert selected[:selected_count].tolist() == values[values <= limit].tolist()


def test_nan_is_not_less_than_or_equal_to_any_limit():
    mask, _ = select_values(np.full(16, np.nan, np.float32), np.inf, np.zeros(16, np.float32))
    assert mask == 0


@pytest.mark.parametrize("index", [-1, 17])
def test_bounds_check_covers_all_lanes(index):
    values = np.ones(32, np.float32)
    assert sum_lanes_with_bounds_check(values, 16) == 16
    with pytest.raises(IndexError):
        sum_lanes_with_bounds_check(values, index)
