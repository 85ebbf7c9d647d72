"""Bugs that users reported in other vector indexes. Each docstring names the project and issue."""

from functools import partial

import numpy as np
import pytest
from helpers.datasets import (
    METRICS,
    compute_recall,
    find_nearest,
    make_clustered_vectors,
    make_collinear_vectors,
)
from helpers.processes import wait_until

import shardivf

ORIGIN = [0, 0]


@pytest.fixture
def open_test_index(index_directory, open_index, worker_count):
    """Return a function that opens an index in `index_directory` with `worker_count` workers."""
    return partial(open_index, index_directory, workers=worker_count)


@pytest.fixture
def iterate_lifecycle(index_directory, open_index):
    """Return a generator function that yields an index as it is, optimized, and then reopened."""

    def iterate_stages(index):
        yield index
        index.optimize()
        yield index
        index.close()
        yield open_index(index_directory)

    return iterate_stages


def test_search_returns_k_hits_when_cells_are_smaller_than_k(open_test_index, iterate_lifecycle):
    """pgvector 40"""
    initial_index = open_test_index(nlist=1000)
    initial_index.upsert(*make_collinear_vectors(20_000))
    for index in iterate_lifecycle(initial_index):
        hits = index.search(ORIGIN, 300, nprobe=1)
        assert index.stats().nlist == 1000
        assert len(hits.ids) == 300
        assert (np.diff(hits.ids) > 0).all()


def test_k_may_exceed_row_count_even_in_empty_index(open_test_index, iterate_lifecycle):
    """Faiss 1780"""
    initial_index = open_test_index()
    assert initial_index.search(ORIGIN).ids.tolist() == []
    assert initial_index.search([ORIGIN], 2).ids.tolist() == [[-1, -1]]
    initial_index.upsert(*make_collinear_vectors(3))
    for index in iterate_lifecycle(initial_index):
        hits = index.search([ORIGIN], 6)
        assert hits.ids.tolist() == [[0, 1, 2, -1, -1, -1]]
        assert hits.distances.tolist() == [[0, 1, 4, np.inf, np.inf, np.inf]]
        assert hits.counts.tolist() == [3]
        assert hits[0].ids.tolist() == [0, 1, 2]


def test_repeated_deleted_and_reinserted_ids_keep_only_latest_record(
    open_test_index, iterate_lifecycle
):
    """Faiss 2319, Milvus 44320, Milvus 17066, Faiss 2409, Chroma 583"""
    initial_index = open_test_index()
    initial_index.upsert(*make_collinear_vectors(10))
    initial_index.upsert(*make_collinear_vectors(10))
    initial_index.upsert([7, 7], [ORIGIN, [9, 9]])
    initial_index.delete(1)
    initial_index.insert(1, [1, 0])
    ids, vectors = make_collinear_vectors(5000)
    initial_index.upsert(ids + 2000, vectors + np.array([0, 1000]))
    initial_index.delete(2000)
    assert initial_index.delete([]) == 0
    with pytest.raises(shardivf.InvalidInputError):
        initial_index.delete()
    for index in iterate_lifecycle(initial_index):
        assert len(index) == 10 + 4999
        assert index.search(ORIGIN, 11).ids.tolist() == [0, 1, 2, 3, 4, 5, 6, 8, 9, 7, 2001]
        assert index.get([7, 1]).vectors.tolist() == [[9, 9], [1, 0]]
        assert index.search([1, 1000], 1).distances.tolist() == [0]


def test_overwritten_vector_is_never_returned(open_test_index, iterate_lifecycle):
    """Lance 7370"""
    initial_index = open_test_index()
    initial_index.upsert(*make_collinear_vectors(20_000))
    initial_index.upsert(0, [30_000, 0])
    for index in iterate_lifecycle(initial_index):
        assert index.search(ORIGIN, 1).ids.tolist() == [1]
        assert index.search([30_000, 0], 3).ids.tolist() == [0, 19_999, 19_998]


def test_repeated_upserts_and_deletes_do_not_leak_memory_or_disk(open_index, worker_count):
    """Faiss 1851"""
    vectors = make_clustered_vectors(100_000, 128)
    index = open_index(workers=worker_count, nlist=64)
    index.upsert(range(10_000), vectors[:10_000])

    def get_memory_and_disk_bytes():
        stats = index.stats()
        return np.array([stats.memory_bytes, stats.disk_bytes])

    usage_after_deletes = []
    for _ in range(3 if worker_count else 10):
        index.upsert(range(10_000, 100_000), vectors[10_000:])
        peak_usage = get_memory_and_disk_bytes()
        index.delete(range(10_000, 100_000))
        index.optimize()
        usage_after_deletes.append(get_memory_and_disk_bytes())
        assert (usage_after_deletes[-1] < 0.3 * peak_usage).all()
    memory_growth, disk_growth = np.max(usage_after_deletes, axis=0) / usage_after_deletes[0]
    assert memory_growth < 1.1
    assert disk_growth < 1.3


def test_single_record_is_searchable_with_large_nlist(open_test_index, iterate_lifecycle):
    """LanceDB 1465"""
    initial_index = open_test_index(nlist=256)
    initial_index.upsert(5, [1, 2])
    for index in iterate_lifecycle(initial_index):
        assert index.search(ORIGIN).ids.tolist() == [5]


def test_incrementally_built_index_is_as_efficient_as_bulk_build(open_index):
    """open-webui 30134"""
    vectors = make_clustered_vectors(50_000, 16, separation=1)
    queries = make_clustered_vectors(1000, 16, seed=1, separation=1)
    expected_ids = find_nearest("l2", queries, vectors, 10)
    incremental_index = open_index(copies=2)
    bulk_index = open_index(copies=2)

    def measure_scanned_entries(index):
        """Return the mean number of entries that a query scans for a recall of 0.95."""
        curve = index.tune(queries)
        return np.interp(0.95, curve.recall, curve.scanned)

    for start in range(0, 50_000, 100):
        incremental_index.upsert(range(start, start + 100), vectors[start : start + 100])
    bulk_index.upsert(range(50_000), vectors)
    bulk_index.optimize()
    assert compute_recall(incremental_index.search(queries).ids, expected_ids) >= 0.94
    wait_until(lambda: incremental_index.stats().nlist > 0.8 * bulk_index.stats().nlist)
    incremental_index.optimize()
    assert measure_scanned_entries(incremental_index) < 1.1 * measure_scanned_entries(bulk_index)


def test_training_tolerates_duplicate_vectors(open_test_index, iterate_lifecycle):
    """LanceDB 3649"""
    initial_index = open_test_index()
    initial_index.upsert(range(50_001), [[1, 1]] * 50_000 + [[5, 5]])
    for index in iterate_lifecycle(initial_index):
        hits = index.search([[1, 1]] * 100 + [[5, 5]])
        assert hits.ids[:100].tolist() == [list(range(10))] * 100
        assert hits.distances[:100].max() == 0
        assert hits.ids[100, 0] == 50_000


def test_large_norms_do_not_concentrate_records_in_one_cell_under_ip(open_index):
    """cuVS 1875"""
    index = open_index(metric="ip")
    index.upsert([0, 1, 2], [[1, 0], [10, 10], [-5, 0]])
    assert index.search([1, 0]).distances.tolist() == [-10, -1, 5]

    vectors = make_clustered_vectors(50_000, 24)
    queries = make_clustered_vectors(1000, 24, seed=1)
    norms = 10 ** np.random.default_rng(0).uniform(-1, 2, (50_000, 1))
    vectors *= norms / np.linalg.norm(vectors, axis=1, keepdims=True)
    index = open_index(metric="ip")
    index.upsert(range(50_000), vectors)
    expected_ids = find_nearest("ip", queries, vectors, 10)
    assert compute_recall(index.search(queries).ids, expected_ids) >= 0.94
    assert index.stats().cell_sizes.max() < 25_000


def test_large_ids_do_not_lose_precision(open_test_index, iterate_lifecycle):
    """Milvus 1511"""
    ids = [2**32 + 1, 2**53 + 1, 2**63 - 1]
    _, vectors = make_collinear_vectors(3)
    initial_index = open_test_index()
    initial_index.upsert(ids, vectors)
    for index in iterate_lifecycle(initial_index):
        assert index.search(ORIGIN).ids.tolist() == ids
        assert index.get(ids).ids.tolist() == ids
        assert 2**53 not in index


def test_distances_are_nonnegative_and_independent_of_batch_size(
    open_test_index, iterate_lifecycle
):
    """Faiss 297"""
    initial_index = open_test_index()
    initial_index.upsert([0, 1], [[10_000, 0], [10_000, 1]])
    for index in iterate_lifecycle(initial_index):
        assert index.search([10_000, 1]).distances.tolist() == [0, 1]
        assert index.search([[10_000, 1]] * 64, 2).distances.tolist() == [[0, 1]] * 64


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("worker_count", [0, 1, 2, 3])
def test_merged_shard_results_are_ordered_for_every_metric(open_index, metric, worker_count):
    """Faiss 5503"""
    vectors = make_clustered_vectors(5000, 300)
    queries = make_clustered_vectors(120, 300, seed=1)
    index = open_index(metric=metric, workers=worker_count)
    index.upsert(range(5000), vectors)
    expected_ids = find_nearest(metric, queries, vectors, 10)
    assert np.array_equal(index.search(queries, nprobe=10**9).ids, expected_ids)
