"""Cached plans and the fused executor return what an uncached, sharded search returns."""

import os
import signal
import weakref

import numpy as np
import pytest
from helpers.datasets import compute_recall, find_nearest, make_clustered_vectors
from helpers.internals import get_collection
from helpers.processes import wait_until

import shardivf
from shardivf.common.read_budget import ReadBudget
from shardivf.filtering import cache
from shardivf.ivf.shards.worker_process import WorkerProcess
from shardivf.model.filter_validation import pack_filter
from shardivf.query import filter_strategies, plan_cache, plan_execution, planner, sharded_search

VECTORS = make_clustered_vectors(12_000, 40)
QUERIES = make_clustered_vectors(600, 40, seed=1)


@pytest.fixture
def index(open_index, worker_count, no_background_maintenance):
    index = open_index(workers=worker_count, threads=2)
    index.upsert(range(len(VECTORS)), VECTORS)
    return index


@pytest.fixture
def candidate_counts(monkeypatch):
    """For each scan of a batch, the number of entries that it leaves to be re-ranked."""
    counts = []
    merge_candidates = sharded_search.merge_candidates

    def count_and_merge(shard_candidates, query_count):
        counts.extend(candidates.counts.sum() for candidates in shard_candidates)
        return merge_candidates(shard_candidates, query_count)

    monkeypatch.setattr(sharded_search, "merge_candidates", count_and_merge)
    return counts


def assert_equal_hits(actual, expected):
    for field in ("ids", "distances", "counts", "scanned"):
        assert np.array_equal(getattr(actual, field), getattr(expected, field)), field


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"k": 300},
        {"recall": 0.8, "where": None},
        {"nprobe": 7},
        {"recall": np.float64(0.9)},
        {"exclude": [1, 2]},
        {"with_metadata": True},
        {"where": {"$id": {"$gte": 100}}},
    ],
    ids=str,
)
def test_repeated_options_need_no_new_plan_and_no_worker(index, monkeypatch, options):
    expected = [index.search(query.tolist(), **options) for query in QUERIES[:20]]
    monkeypatch.delattr(planner, "_create_plan")
    monkeypatch.delattr(WorkerProcess, "send_request")
    for query, expected_hits in zip(QUERIES, expected, strict=False):
        assert_equal_hits(index.search(query, **options), expected_hits)
        assert_equal_hits(index.search(query[None].astype(np.float64), **options)[0], expected_hits)


@pytest.mark.parametrize("case", ["max_distance", "all cells", "partial index", "two filters"])
def test_fused_search_returns_the_hits_of_a_batch(index, monkeypatch, case):
    max_distance = float(np.median(index.search(QUERIES).distances[:, 5]))
    lower_half = {"where": {"$id": {"$lt": 6000}}, "recall": 1}
    upper_half = {"where": {"$id": {"$gte": 6000}}, "recall": 1}
    option_sets = {
        "max_distance": [{"max_distance": max_distance}],
        "all cells": [{"recall": 1}],
        "partial index": [lower_half],
        "two filters": [lower_half, upper_half],
    }[case]
    batches = [index.search(QUERIES, **options) for options in option_sets]
    monkeypatch.delattr(plan_execution, "search_shards")
    for query_index in range(20):
        for options, batch in zip(option_sets, batches, strict=True):
            assert_equal_hits(index.search(QUERIES[query_index], **options), batch[query_index])


def test_single_query_sees_writes_to_a_partial_index(index):
    where = {"$id": {"$gte": 11_000}}
    index.search(QUERIES, where=where)
    for first_id in range(20_000, 26_000, 2000):
        index.search(QUERIES[0], where=where)
        vectors = make_clustered_vectors(2000, 40, seed=first_id)
        index.upsert(range(first_id, first_id + 2000), vectors)
        assert index.search(vectors[7], 1, where=where).ids.tolist() == [first_id + 7]
        index.delete(first_id + 7)
        assert first_id + 7 not in index.search(vectors[7], where=where).ids


def test_scan_of_all_cells_meets_the_target_with_few_reranked_vectors(
    open_index, no_background_maintenance, candidate_counts
):
    queries = make_clustered_vectors(200, 512, seed=1, cluster_count=1)
    index = open_index()
    index.upsert(range(6000), make_clustered_vectors(6000, 512, cluster_count=1))
    hits = index.search(queries, recall=0.98)
    expected = index.search(queries, exact=True)
    assert hits.scanned.min() == 6000
    assert 10 <= sum(candidate_counts) / 200 < 600
    assert compute_recall(hits.ids, expected.ids) > 0.99
    assert np.array_equal(index.search(queries, recall=1).ids, expected.ids)
    for query, expected_hits in zip(queries, expected, strict=True):
        hits = index.search(query, recall=0.98, max_distance=expected_hits.distances[-1])
        assert hits.ids.tolist() == expected_hits.ids.tolist()


@pytest.mark.parametrize("initial_row_count", [2000, 6000])
def test_small_index_reranks_few_vectors(open_index, candidate_counts, initial_row_count):
    vectors = make_clustered_vectors(6000, 384, separation=0.3)
    index = open_index()
    index.upsert(range(initial_row_count), vectors[:initial_row_count])
    index.delete(range(2000, 6000))
    index.optimize()
    index.search(make_clustered_vectors(100, 384, seed=1, separation=0.3))
    assert 10 <= sum(candidate_counts) / 100 < 300


def test_cached_plan_does_not_bypass_validation(index):
    query = QUERIES[0]
    index.search(query, 1)
    for invalid_query, k in ((query[:39], 1), (query * np.nan, 1), (query, True), (query, 0)):
        with pytest.raises(shardivf.InvalidInputError):
            index.search(invalid_query, k)
    with pytest.raises(TypeError, match="were"):
        index.search(query, 1, were=None)
    index.close()
    with pytest.raises(shardivf.UnavailableError):
        index.search(query, 1)


def test_single_query_sees_each_write_while_lists_grow_move_and_are_compacted(index):
    for batch_number in range(8):
        ids = 20_000 * (batch_number + 1) + np.arange(3000)
        vectors = make_clustered_vectors(3000, 40, seed=batch_number + 2)
        index.upsert(ids, vectors)
        assert [index.search(vector, 1).ids[0] for vector in vectors[:20]] == ids[:20].tolist()
        index.delete(ids[: 2900 if batch_number % 2 else 20])
        found_ids = [index.search(vector, 5).ids for vector in vectors[:20]]
        assert not np.isin(found_ids, ids[:20]).any()
    wait_until(lambda: index.stats().tombstones < 2000)


def test_single_query_is_complete_while_a_worker_is_replaced(open_index):
    index = open_index(workers=2)
    index.upsert(range(len(VECTORS)), VECTORS)
    index.optimize()
    expected_ids = index.search(QUERIES[0], 50, nprobe=30).ids.tolist()
    os.kill(index.stats().workers[0].pid, signal.SIGKILL)

    def is_replaced():
        assert index.search(QUERIES[0], 50, nprobe=30).ids.tolist() == expected_ids
        return index.stats().workers[0].restarts

    wait_until(is_replaced)
    assert index.search(QUERIES[:20], 50, nprobe=30).ids[0].tolist() == expected_ids


@pytest.mark.parametrize("where", [None, {"even": True}], ids=str)
@pytest.mark.parametrize("query_count", [3, 40, 600])
def test_batch_of_any_size_returns_results_in_query_order(index, query_count, where):
    index.set_metadata(range(0, len(VECTORS), 2), [{"even": True}] * (len(VECTORS) // 2))
    stride = 2 if where else 1
    queries = QUERIES[:query_count]
    expected_ids = stride * find_nearest("l2", queries, VECTORS[::stride], 10)
    assert compute_recall(index.search(queries, nprobe=150, where=where).ids, expected_ids) > 0.99


def count_cached_arrays(index, where):
    collection = get_collection(index)
    match_set = collection.filter_cache.get_match_set(
        pack_filter(where), ReadBudget(0, is_limited=False)
    )
    entries = collection.view.plan_cache.get_entries(match_set)
    return sum(isinstance(value, np.ndarray) for value in entries.values())


def test_queries_with_a_selective_filter_share_one_bitmap(open_index, no_background_maintenance):
    index = open_index()
    vectors = make_clustered_vectors(40_000, 8)
    index.upsert(range(40_000), vectors)
    where = {"$id": {"$lt": 1000}}
    for query in vectors[:50]:
        assert index.search(query, where=where, nprobe=40).ids.max() < 1000
    assert 0 < count_cached_arrays(index, where) <= 2  # The bitmap, and the matching cells.


def test_plans_do_not_keep_evicted_partial_indexes_in_memory(index, monkeypatch):
    monkeypatch.setattr(cache, "MIN_CAPACITY_BYTES", 0)
    partial_indexes = weakref.WeakSet()
    build_partial_index = filter_strategies.build_partial_index
    built_count = 0

    def build_and_track(view, match_set, budget):
        nonlocal built_count
        build_partial_index(view, match_set, budget)
        partial_indexes.add(match_set.view)
        built_count += 1

    monkeypatch.setattr(filter_strategies, "build_partial_index", build_and_track)
    for min_id in range(10_000, 10_030):
        where = {"$id": {"$gte": min_id}}
        index.search(QUERIES, where=where, recall=1)
        hits = index.search(QUERIES[0], where=where, recall=1, max_distance=min_id)
        assert hits.ids.min() >= min_id
    assert built_count == 30
    assert 0 < len(partial_indexes) < 10


def test_distinct_options_do_not_grow_the_cache_without_bound(index):
    for max_distance in range(1000, 1600):
        index.search(QUERIES[0], max_distance=max_distance)
    assert 0 < len(get_collection(index).view.plan_cache.entries) <= plan_cache.MAX_ENTRY_COUNT
