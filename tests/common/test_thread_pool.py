"""Parallel maps on a thread pool."""

import contextlib

import pytest

from shardivf.common.thread_pool import ThreadPool


@pytest.fixture
def thread_pool():
    with contextlib.closing(ThreadPool(3)) as pool:
        yield pool


@pytest.mark.parametrize("item_count", [0, 1, 15, 16, 1000])
def test_slices_cover_range_exactly_once(thread_pool, item_count):
    chunks = thread_pool.map_slices(
        lambda chunk: range(chunk.start, chunk.stop), item_count, min_size=8, max_size=100
    )
    assert [item for chunk in chunks for item in chunk] == list(range(item_count))
    assert max(len(chunk) for chunk in chunks) <= 100


def test_map_propagates_exception(thread_pool):
    with pytest.raises(ZeroDivisionError):
        thread_pool.map(lambda divisor: 1 / divisor, [1, 2, 0, 4])
