import numba
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardivf_workers.kernels.search import candidates

VALUE_LISTS = st.lists(
    st.floats(-(2.0**100), 2.0**100, width=32) | st.sampled_from([0.0, 1.0, 2.0]),
    min_size=1,
    max_size=300,
)


@numba.njit
def bound_kth_value(padded_values, value_count, k):
    """Call the helper, which has no Python entry point, with a tolerance of 1."""
    return candidates.bound_kth_value(padded_values, value_count, k, 1)


@given(VALUE_LISTS, st.data())
def test_bounds_enclose_the_kth_value(values, data):
    k = data.draw(st.integers(1, len(values)))
    padded_values = np.array(values + [0] * 16, np.float32)

    low, high = bound_kth_value(padded_values, len(values), k)

    assert low < sorted(values)[k - 1] <= high


def test_bounds_are_tight_for_distinct_values():
    padded_values = np.random.default_rng(0).standard_normal(216).astype(np.float32)
    values = padded_values[:200].copy()

    bounds = bound_kth_value(padded_values, 200, 37)

    assert [(values <= bound).sum() for bound in bounds] == [36, 37]
