"""Indexes with each codec, and conversion between codecs."""

import os
import signal
from functools import partial

import numpy as np
import pytest
from helpers.datasets import METRICS, compute_recall, find_nearest, make_clustered_vectors

import shardivf

ROW_COUNT = 8000
DIM = 256
TRAILER_BYTES = 16


def measure_entry_bytes(index, query):
    """Return the size of one entry, from the bytes that `explain` adds for a second probe."""
    one_probe = index.explain(query, nprobe=1)
    two_probes = index.explain(query, nprobe=2)
    residual_origin_bytes = 4 * DIM
    added_bytes = two_probes.bytes - one_probe.bytes - residual_origin_bytes
    return added_bytes / (two_probes.entry_comparisons - one_probe.entry_comparisons)


@pytest.mark.parametrize("keep_open", [False, True], ids=["after close", "while open"])
def test_opening_with_another_codec_converts_the_index(open_index, index_directory, keep_open):
    vectors = make_clustered_vectors(ROW_COUNT, DIM)
    queries = make_clustered_vectors(200, DIM, seed=1)
    expected_ids = find_nearest("l2", queries, vectors, 10)
    index = open_index(index_directory, nlist=50)
    index.upsert(range(ROW_COUNT), vectors, [{"n": row} for row in range(ROW_COUNT)])
    conversions = [
        ("flat", None, 1024),
        ("sq", None, 128),
        ("pq", None, 32),
        ("pq", 8, 8),
        (None, None, 8),
    ]
    memory_bytes = []
    for codec, code_size, expected_code_bytes in conversions:
        if not keep_open:
            index.close()
        index = open_index(index_directory, codec=codec, code_size=code_size)
        index.optimize()
        assert index.stats().codec == (codec or "pq")
        assert measure_entry_bytes(index, queries[0]) == expected_code_bytes + TRAILER_BYTES
        assert compute_recall(index.search(queries).ids, expected_ids) >= 0.94
        assert index.get(77).metadata == [{"n": 77}]
        memory_bytes.append(index.stats().memory_bytes)
    assert memory_bytes == sorted(memory_bytes, reverse=True)
    assert memory_bytes[0] > 10 * memory_bytes[-1]


def test_replacement_worker_scans_pq_lists_with_their_codebook(open_index):
    vectors = make_clustered_vectors(ROW_COUNT, 32)
    index = open_index(codec="pq", workers=2)
    index.upsert(range(ROW_COUNT), vectors)
    os.kill(index.stats().workers[0].pid, signal.SIGKILL)
    assert np.array_equal(index.search(vectors[:200], 1).ids[:, 0], np.arange(200))


@pytest.mark.parametrize("codec", ["flat", "pq"])
@pytest.mark.parametrize("dim", [1, 17, 4096])
def test_search_is_correct_with_duplicates_at_any_dimension(codec, dim):
    vectors = np.vstack([np.ones((300, dim), np.float32), make_clustered_vectors(300, dim)])
    queries = vectors[295:305]
    with shardivf.open(None, codec=codec) as index:
        index.upsert(range(600), vectors)
        assert np.array_equal(index.search(queries).ids, find_nearest("l2", queries, vectors, 10))


@pytest.mark.parametrize("codec", ["sq", "flat", "pq"])
@pytest.mark.parametrize("metric", METRICS)
def test_single_query_matches_batch_after_lists_are_relocated(open_index, codec, metric):
    vectors = make_clustered_vectors(ROW_COUNT, 24)
    queries = make_clustered_vectors(30, 24, seed=1)
    index = open_index(codec=codec, metric=metric)
    index.upsert(range(5000), vectors[:5000])
    writes = [
        partial(index.upsert, range(5000, ROW_COUNT), vectors[5000:]),
        partial(index.delete, range(0, ROW_COUNT, 3)),
    ]
    for apply_write in writes:
        # Each of these searches caches a plan that the next change must invalidate.
        index.search(queries[0], nprobe=5)
        apply_write()
        index.search(queries[0], nprobe=5)
        index.optimize()
        single_hits = [index.search(query, nprobe=5) for query in queries]
        batch_hits = index.search(queries, nprobe=5)
        assert [hits.scanned for hits in single_hits] == batch_hits.scanned.tolist()
        assert compute_recall(np.array([hits.ids for hits in single_hits]), batch_hits.ids) >= 0.98
