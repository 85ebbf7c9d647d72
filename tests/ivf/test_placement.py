"""The assignment of cells to shards."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardivf.ivf.shards.placement import assign_shards, balance_shards


@given(st.lists(st.integers(0, 10_000), min_size=1).map(np.array), st.integers(1, 9))
def test_shard_loads_differ_by_at_most_one_cell(list_sizes, shard_count):
    shard_ids = assign_shards(list_sizes, np.zeros(shard_count))
    shard_loads = np.bincount(shard_ids, list_sizes + 1, minlength=shard_count)
    assert np.ptp(shard_loads) <= list_sizes.max() + 1


@pytest.mark.parametrize("shard_count", [2, 5])
def test_balancing_converges_to_even_stored_and_scanned_entries(shard_count):
    list_sizes = np.random.default_rng(0).integers(200, size=1000)
    probe_counts = np.where(np.arange(1000) < 100, 50, 1)
    shard_ids = np.zeros(1000, np.int32)
    for _ in range(1000):
        previous_shard_ids = shard_ids
        shard_ids = balance_shards(
            list_sizes, probe_counts, shard_ids, shard_count, tolerance=0.05, entry_budget=2000
        )
        assert list_sizes[shard_ids != previous_shard_ids].sum() < 2200
    assert np.array_equal(shard_ids, previous_shard_ids)
    for cell_loads in (list_sizes, list_sizes * probe_counts):
        assert np.bincount(shard_ids, cell_loads).max() <= 1.05 * cell_loads.sum() / shard_count
