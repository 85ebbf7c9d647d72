"""A long read delays no write and no other read, and still sees one state."""

import contextlib
import itertools
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from helpers.datasets import (
    compute_recall,
    find_nearest,
    make_clustered_vectors,
    make_collinear_vectors,
)
from helpers.internals import get_collection, get_supervisor
from helpers.processes import wait_until

import shardivf
from shardivf.collection import reader
from shardivf.common import read_budget
from shardivf.ivf.partial_index import PartialIndex
from shardivf.maintenance.config import LogSizeLimit
from shardivf.query import exact_search, filter_strategies, plan_execution
from shardivf.query.table_snapshot_search import UnchangedRecords
from shardivf.storage import log_segment
from shardivf.storage.row_table import RowTable
from shardivf_workers.kernels.storage import columns

ROW_COUNT = 6000
DIM = 16
VECTORS = make_clustered_vectors(ROW_COUNT, DIM)
QUERIES = make_clustered_vectors(400, DIM, seed=1)
METADATA = [{"n": row, "half": row % 2} for row in range(ROW_COUNT)]


@contextlib.contextmanager
def pause_read(monkeypatch, owner, function_name, read, call_number=1):
    """Start `read` on a thread, and pause it in one call of a function until the block ends."""
    function = getattr(owner, function_name)
    call_numbers = itertools.count(1)
    is_paused = threading.Event()
    may_resume = threading.Event()

    def pause_once(*arguments):
        if next(call_numbers) == call_number:
            is_paused.set()
            may_resume.wait()
        return function(*arguments)

    monkeypatch.setattr(owner, function_name, pause_once)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(read)
        try:
            assert is_paused.wait(30)
            yield future
        finally:
            may_resume.set()


def run_before_each_slice(monkeypatch, write):
    """Call `write` whenever a table snapshot search is about to search the live index."""
    run_read = UnchangedRecords.run_read

    def write_and_read(*arguments):
        write()
        return run_read(*arguments)

    monkeypatch.setattr(UnchangedRecords, "run_read", write_and_read)


def test_exact_batch_under_the_default_budget_delays_nothing(open_index, monkeypatch):
    index = open_index(nlist=8, timeout=5)
    vectors = make_clustered_vectors(20_000, 64)
    index.upsert(range(20_000), vectors)
    read = partial(index.search, vectors[:2000], 1, exact=True)
    with pause_read(monkeypatch, exact_search, "search_brute_force", read) as future:
        assert index.delete(range(1000)) == 1000
        assert index.search(vectors[1500], 1, exact=True).ids.tolist() == [1500]
    assert future.result().ids[:, 0].tolist() == list(range(2000))


def test_first_filter_on_many_fields_delays_no_other_filter(open_index, monkeypatch):
    index = open_index(timeout=5)
    metadata = [{f"f{row % 300}": 1, "n": row} for row in range(ROW_COUNT)]
    index.upsert(range(ROW_COUNT), VECTORS, metadata)
    where = {"$or": [{f"f{number}": 1} for number in range(300)]}
    read = partial(index.count, where)
    with pause_read(monkeypatch, columns, "fill_column", read, call_number=300) as future:
        assert index.delete(where={"n": {"$lt": 10}}) == 10
        assert index.count({"f0": 1}) == ROW_COUNT // 300 - 1
    assert future.result() == ROW_COUNT
    assert index.count(where) == ROW_COUNT - 10


@pytest.mark.parametrize("id_type", [int, str])
@pytest.mark.parametrize("method", ["get", "scan", "search"])
def test_table_snapshot_outlives_deletes_and_log_compaction(
    index_directory, open_index, configure_maintenance, monkeypatch, method, id_type
):
    monkeypatch.setattr(log_segment, "MIN_SEGMENT_BYTES", 1 << 16)
    configure_maintenance(
        log_size_limits=(LogSizeLimit(9, 1 << 30), *[LogSizeLimit(1.2, 2048)] * 3)
    )
    index = open_index(index_directory, timeout=5)
    ids = list(map(id_type, range(ROW_COUNT)))
    index.upsert(ids, VECTORS, METADATA)
    monkeypatch.setattr(read_budget, "MAX_LOCKED_SECONDS", 0)
    if method == "search":
        read = partial(index.search, VECTORS[0], ROW_COUNT, with_metadata=True)
        paused_read = pause_read(monkeypatch, exact_search, "search_brute_force", read)
    else:
        read = partial(index.get, ids) if method == "get" else partial(next, index.scan())
        paused_read = pause_read(monkeypatch, reader, "read_vectors", read)
    with paused_read as future:
        index.delete(ids[:5000])
        index.upsert(ids[5000:], -VECTORS[5000:])
        index.optimize()
    records = future.result()
    metadata_by_id = dict(zip(records.ids.tolist(), records.metadata, strict=True))
    assert metadata_by_id == dict(zip(ids, METADATA, strict=True))
    if method != "search":
        assert np.array_equal(records.vectors, VECTORS)
    index.optimize()
    assert log_segment.get_segment_name(0) not in get_supervisor(index).directory.list_names()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"where": {"half": 1}},
        {"exclude": range(0, ROW_COUNT, 3)},
        {"max_distance": 14.0},
        {"k": 700},
    ],
    ids=lambda options: next(iter(options), "default"),
)
def test_sliced_search_of_100_queries_sees_the_state_at_its_start(
    open_index, worker_count, monkeypatch, options
):
    index = open_index(workers=worker_count)
    index.upsert(range(ROW_COUNT), VECTORS, METADATA)
    expected = index.search(QUERIES[:100], exact=True, with_metadata=True, **options)
    rng = np.random.default_rng(0)
    deleted_counts = []

    def change_records():
        deleted_counts.append(index.delete(rng.integers(ROW_COUNT, size=50)))
        index.upsert(rng.integers(2 * ROW_COUNT, size=100), QUERIES[:100], [{"half": 1}] * 100)

    monkeypatch.setattr(read_budget, "MAX_LOCKED_SECONDS", 0.005 if "k" in options else 0.002)
    run_before_each_slice(monkeypatch, change_records)
    hits = index.search(QUERIES[:100], recall=1, with_metadata=True, **options)
    assert len(deleted_counts) > 3
    # Hits whose distances tie in float32 may be in either order.
    assert np.array_equal(np.sort(hits.ids), np.sort(expected.ids))
    assert np.array_equal(hits.distances, expected.distances)
    assert np.array_equal(hits.counts, expected.counts)
    assert hits.metadata == [[METADATA[id] if id >= 0 else None for id in ids] for ids in hits.ids]


def test_sliced_range_search_sees_the_state_at_its_start(open_index, monkeypatch):
    index = open_index()
    index.upsert(range(ROW_COUNT), VECTORS)
    expected = index.range_search(QUERIES[:100], 20.0, limit=30, exact=True)
    rng = np.random.default_rng(0)
    monkeypatch.setattr(read_budget, "MAX_LOCKED_SECONDS", 0.002)
    run_before_each_slice(monkeypatch, lambda: index.delete(rng.integers(ROW_COUNT, size=100)))
    hits = index.range_search(QUERIES[:100], 20.0, limit=30, recall=1)
    assert len(index) < ROW_COUNT - 300
    assert np.array_equal(hits.ids, expected.ids)
    assert np.array_equal(hits.truncated, expected.truncated)
    assert 0 < hits.truncated.sum() < 100


def test_recall_target_holds_on_a_table_snapshot(open_index, monkeypatch):
    index = open_index()
    index.upsert(range(ROW_COUNT), VECTORS)
    rng = np.random.default_rng(0)
    monkeypatch.setattr(read_budget, "MAX_LOCKED_SECONDS", 0.0004)
    run_before_each_slice(monkeypatch, lambda: index.delete(rng.integers(ROW_COUNT, size=50)))
    expected_ids = find_nearest("l2", QUERIES[:199], VECTORS, 10)
    assert compute_recall(index.search(QUERIES[:199]).ids, expected_ids) > 0.93
    assert len(index) < ROW_COUNT - 100


def test_large_batch_is_split_without_a_table_snapshot_and_keeps_per_query_options(
    open_index, monkeypatch
):
    index = open_index()
    index.upsert(range(ROW_COUNT), VECTORS, METADATA)
    exclude = np.arange(800).reshape(400, 2)
    options = {"limit": 500, "recall": 1, "exclude": exclude, "with_metadata": True}
    expected = index.range_search(QUERIES, 14.0, **options)
    batch_sizes = []
    search_shards = plan_execution.search_shards

    def record_batch_size(view, plan, queries, *arguments):
        batch_sizes.append(len(queries))
        return search_shards(view, plan, queries, *arguments)

    monkeypatch.setattr(read_budget, "MAX_LOCKED_SECONDS", 0.005)
    monkeypatch.delattr(RowTable, "create_table_snapshot")
    monkeypatch.setattr(plan_execution, "search_shards", record_batch_size)
    hits = index.range_search(QUERIES, 14.0, **options)
    assert max(batch_sizes) < 200
    assert np.array_equal(hits.ids, expected.ids)
    assert np.array_equal(hits.offsets, expected.offsets)
    assert hits.metadata == expected.metadata != []


def test_large_partial_index_is_built_outside_the_lock(open_index, monkeypatch):
    index = open_index()
    index.upsert(*make_collinear_vectors(30_000))
    where = {"$id": {"$gte": 29_000}}
    assert index.count(where) == 1000
    monkeypatch.setattr(filter_strategies, "estimate_encoding_seconds", lambda _: 1.0)
    read = partial(index.search, np.zeros((2000, 2)), 1, where=where)
    with pause_read(monkeypatch, PartialIndex, "apply_delta", read) as future:
        index.delete(29_000)
    assert (future.result().ids == 29_000).all()
    monkeypatch.delattr(RowTable, "create_table_snapshot")
    assert (read().ids == 29_001).all()


def test_explain_and_tune_work_on_a_table_snapshot(open_index, monkeypatch):
    index = open_index()
    index.upsert(range(ROW_COUNT), VECTORS, METADATA)
    monkeypatch.setattr(read_budget, "MAX_LOCKED_SECONDS", 0.0005)
    assert index.explain(QUERIES[0], nprobe=3, where={"half": 1}).entry_comparisons > 0
    curve = index.tune(QUERIES[:50])
    assert curve.recall[0] < 0.9 < curve.recall[-1]


def test_close_waits_for_a_read_of_a_table_snapshot(monkeypatch):
    index = shardivf.open(None)
    index.upsert(range(ROW_COUNT), VECTORS)
    monkeypatch.setattr(read_budget, "MAX_LOCKED_SECONDS", 0)
    table_snapshot_lock = get_collection(index).reads.table_snapshot_lock
    closing_thread = threading.Thread(target=index.close)
    read = partial(index.get, range(ROW_COUNT))
    with pause_read(monkeypatch, reader, "read_vectors", read) as future:
        closing_thread.start()
        wait_until(lambda: table_snapshot_lock.has_writer)
    closing_thread.join()
    assert np.array_equal(future.result().vectors, VECTORS)


def test_one_query_with_many_hits_does_not_multiply_the_memory_of_a_range_search(open_index):
    index = open_index()
    index.upsert(range(9000), np.random.default_rng(0).standard_normal((9000, 8)))
    queries = np.full((100, 8), 1000.0)
    queries[0] = 0
    tracemalloc.start()
    try:
        result = index.range_search(queries, 100.0, limit=100_000, recall=1)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(result.ids) == 9000
    assert peak_bytes < 40 << 20  # Padding every query to the last round's k would take 75 MiB.
