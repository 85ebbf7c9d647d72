"""Searches with filters and exclusions, at sizes where cells are probed."""

import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from helpers.datasets import (
    METRICS,
    compute_recall,
    find_nearest,
    make_collinear_vectors,
    make_topic_vectors,
)
from helpers.maintenance import disable_background_maintenance

import shardivf
from shardivf.filtering import cache
from shardivf.filtering.match_set import MatchSet
from shardivf.ivf.partial_index import PartialIndex

ROW_COUNT = 40_000
DIM = 24
QUERY_COUNT = 300
OPTIONS_BY_METRIC = {
    "l2": {"workers": 0, "codec": "sq"},
    "cosine": {"workers": 2, "codec": "pq"},
    "ip": {"workers": 0, "codec": "flat"},
}


class Dataset(NamedTuple):
    index: shardivf.Index
    vectors: np.ndarray
    queries: np.ndarray
    columns: dict


@pytest.fixture(
    scope="module", params=list(itertools.product(METRICS, ("loaded", "optimized"))), ids="-".join
)
def dataset(request):
    """Records with three fields from 0 to 1.

    `random` is independent of the vectors. `position` is the rank along a direction on which the
    queries lie at the low end. `mixed` is `position`, but `random` for 2% of the records.
    """
    metric, stage = request.param
    rng = np.random.default_rng(0)
    vectors = make_topic_vectors(ROW_COUNT, DIM)
    queries = make_topic_vectors(5 * QUERY_COUNT, DIM, seed=1)
    queries = queries[np.argsort(queries[:, 0])[:QUERY_COUNT]]
    columns = {
        "random": rng.random(ROW_COUNT),
        "position": np.argsort(np.argsort(vectors[:, 0])) / ROW_COUNT,
    }
    is_random = rng.random(ROW_COUNT) < 0.02
    columns["mixed"] = np.where(is_random, columns["random"], columns["position"])
    metadata = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    with pytest.MonkeyPatch.context() as patch:
        disable_background_maintenance(patch)  # No case then depends on the clock.
        index = shardivf.open(None, metric=metric, **OPTIONS_BY_METRIC[metric])
    with index:
        index.upsert(range(ROW_COUNT), vectors, metadata)
        if stage == "optimized":
            index.optimize()
        yield Dataset(index, vectors, queries, columns)


@pytest.mark.parametrize("field", ["random", "position", "mixed"])
@pytest.mark.parametrize("selectivity", [0.95, 0.5, 0.1, 0.02, 0.001])
def test_recall_target_is_met_for_any_selectivity_and_location(dataset, field, selectivity):
    index, vectors, queries, columns = dataset
    where = {field: {"$gte": 1 - selectivity}}
    rows = np.flatnonzero(columns[field] >= 1 - selectivity)
    expected_ids = rows[find_nearest(index.metric, queries, vectors[rows], 30)]
    for k, target in ((10, None), (1, None), (30, 0.99)):
        hits = index.search(queries, k, where=where, recall=target)
        tolerance = 0.02 if k == 1 else 0.01
        assert np.isin(hits.ids, rows).all()
        assert compute_recall(hits.ids, expected_ids[:, :k]) >= (target or 0.95) - tolerance
    assert (index.search(queries, 30, where=where, nprobe=1).counts == 30).all()
    exact_hits = index.search(queries[:20], 30, where=where, exact=True)
    assert np.array_equal(exact_hits.ids, expected_ids[:20])


def test_far_matches_in_the_nearest_cell_do_not_end_the_search(open_index):
    ids, vectors = make_collinear_vectors(20_000)
    vectors[:10, 1] = 900
    index = open_index(centroids=make_collinear_vectors(200)[1] * 100, copies=1)
    index.upsert(ids, vectors)
    where = {"$or": [{"$id": {"$lt": 10}}, {"$id": {"$gte": 800}}]}
    assert index.search([0, 0], where=where).ids.tolist() == list(range(800, 810))


def test_unselective_filter_scans_a_small_part_of_the_index(dataset):
    hits = dataset.index.search(dataset.queries, where={"random": {"$lt": 0.9}})
    assert hits.scanned.mean() < ROW_COUNT / 4


@pytest.mark.parametrize("excluded_count", [1, 60, 700])
def test_recall_target_is_met_when_the_nearest_are_excluded(dataset, excluded_count):
    index, vectors, queries, _ = dataset
    nearest_ids = find_nearest(index.metric, queries, vectors, excluded_count + 10)
    excluded_ids = nearest_ids[:, :excluded_count]
    hits = index.search(queries, exclude=excluded_ids)
    assert not (hits.ids[:, :, None] == excluded_ids[:, None, :]).any()
    assert compute_recall(hits.ids, nearest_ids[:, excluded_count:]) >= 0.94


def test_distance_limits_find_matches_far_from_the_query(dataset):
    index = dataset.index
    query = dataset.queries[0]
    where = {"position": {"$gte": 0.5}}
    expected = index.search(query, 40, where=where, exact=True)
    max_distance = expected.distances[29]
    range_hits = index.range_search(query, max_distance, where=where)
    assert np.array_equal(range_hits.ids, expected.ids[:30])
    hits = index.search(query, 40, where=where, max_distance=max_distance, nprobe=1)
    assert np.array_equal(hits.ids, expected.ids[:30])


def test_range_search_widens_for_filters_exclusions_and_the_limit_together(dataset):
    index, vectors, queries, columns = dataset
    queries = queries[:40]
    rows = np.flatnonzero(columns["random"] < 0.3)
    nearest_ids = rows[find_nearest(index.metric, queries, vectors[rows], 100)]
    options = {
        "where": [{"random": {"$lt": 0.3}}] * 40,
        "exclude": [ids[: 2 * number] for number, ids in enumerate(nearest_ids)],
    }
    max_distance = np.median(index.search(queries, 150, exact=True, **options).distances[:, -1])
    all_hits = index.search(queries, 151, exact=True, max_distance=max_distance, **options)
    hits = index.range_search(queries, max_distance, limit=150, recall=1, **options)
    assert [one.ids.tolist() for one in hits] == [one.ids[:150].tolist() for one in all_hits]
    assert hits.truncated.tolist() == (all_hits.counts > 150).tolist()
    assert 0 < hits.truncated.sum() < 40


@pytest.mark.parametrize("selectivity", [0.9, 0.02, 0.001, -1])
def test_explain_counts_the_entries_that_a_filtered_search_scans(open_index, selectivity):
    index = open_index(nlist=100)
    vectors = make_topic_vectors(ROW_COUNT, DIM)
    index.upsert(range(ROW_COUNT), vectors)
    index.optimize()
    options = {"nprobe": 5, "where": {"$id": {"$lt": selectivity * ROW_COUNT}}, "exclude": [1]}
    plan = index.explain(vectors[0], **options)
    assert plan.entry_comparisons == index.search(vectors[0], **options).scanned


@pytest.mark.parametrize("match_count", [5, 3000])
def test_filtered_search_returns_k_hits_from_distant_cells(
    open_index, index_directory, worker_count, match_count
):
    first_match = 20_000 - match_count
    metadata = [{}] * first_match + [{"tag": "x"}] * match_count
    with shardivf.open(index_directory, workers=worker_count) as index:
        index.upsert(*make_collinear_vectors(20_000), metadata)
        hits = index.search([0, 0], 5, nprobe=1, where={"tag": "x"})
        index.optimize()
    reopened_hits = open_index(index_directory).search([0, 0], 5, nprobe=1, where={"tag": "x"})
    expected_ids = list(range(first_match, first_match + 5))
    assert hits.ids.tolist() == reopened_hits.ids.tolist() == expected_ids


def test_partial_index_follows_every_type_of_write(open_index):
    index = open_index()
    where = {"$id": {"$gte": 29_000}, "hidden": {"$exists": False}}
    index.upsert(*make_collinear_vectors(30_000))
    index.count(where)
    initial_filter_bytes = index.stats().filter_bytes
    assert index.search(np.zeros((2000, 2)), 2, where=where).ids[0].tolist() == [29_000, 29_001]
    assert index.stats().filter_bytes > initial_filter_bytes + 30_000
    index.delete(29_000)
    index.upsert([29_001, 29_500, 5, 40_000], [[99_999, 0], [7, 0], [0, 0], [8, 0]])
    index.set_metadata(29_002, {"hidden": 1})
    assert index.search([0, 0], 3, where=where).ids.tolist() == [29_500, 40_000, 29_003]


def test_large_partial_index_evicts_others_and_is_encoded_once(open_index, monkeypatch):
    index = open_index()
    index.upsert(*make_collinear_vectors(20_000))
    index.optimize()
    monkeypatch.setattr(cache, "MIN_CAPACITY_BYTES", 0)
    # The cache is then full just as the next partial index is attached.
    monkeypatch.setattr(cache, "CAPACITY_BYTES_PER_RECORD", 20)
    encoded_deltas = []
    apply_delta = PartialIndex.apply_delta

    def record_delta(*arguments):
        encoded_deltas.append(apply_delta(*arguments))

    monkeypatch.setattr(PartialIndex, "apply_delta", record_delta)
    for first_id in (15_000, 15_001, 15_002):
        for _ in range(3):
            hits = index.search(np.zeros((4000, 2)), 1, where={"$id": {"$gte": first_id}})
            assert (hits.ids == first_id).all()
    assert len(encoded_deltas) == 3


def test_plans_do_not_keep_evicted_match_sets_in_memory(open_index, monkeypatch):
    def count_match_sets():
        return sum(type(value) is MatchSet for value in gc.get_objects())

    monkeypatch.setattr(cache, "MIN_CAPACITY_BYTES", 0)
    index = open_index()
    index.upsert(*make_collinear_vectors(20_000))
    index.optimize()
    initial_count = count_match_sets()
    for first_id in range(19_000, 19_400):
        assert index.search([0, 0], 1, where={"$id": {"$gte": first_id}}).ids == first_id
    assert count_match_sets() < initial_count + 100


def test_each_tenant_gets_only_its_own_nearest_records(open_index):
    index = open_index()
    vectors = make_topic_vectors(ROW_COUNT, DIM)
    queries = make_topic_vectors(2000, DIM, seed=1)
    metadata = [{"tenant": f"t{row % 2000}"} for row in range(ROW_COUNT)]
    index.upsert(range(ROW_COUNT), vectors, metadata)
    hits = index.search(queries, 5, where=[{"tenant": f"t{tenant}"} for tenant in range(2000)])
    for tenant, ids in enumerate(hits.ids):
        (tenant_rows,) = find_nearest("l2", [queries[tenant]], vectors[tenant::2000], 5)
        assert ids.tolist() == (tenant + 2000 * tenant_rows).tolist()
    assert set(hits.scanned) == {20}


@pytest.mark.usefixtures("randomized_maintenance")
def test_readers_see_a_document_replaced_atomically(open_index, worker_count):
    index = open_index(workers=worker_count)
    is_done = threading.Event()
    rng = np.random.default_rng(0)
    index.upsert([f"other {row}" for row in range(500)], make_topic_vectors(500, DIM))

    def write_versions(document, versions):
        for version in versions:
            ids = [f"{document} {version} {chunk}" for chunk in range(600)]
            metadata = [{"doc": document, "version": version}] * 600
            index.upsert(ids, rng.random((600, DIM)), metadata, replace_where={"doc": document})
            index.set_metadata(ids, [{"version": version + 0.5}] * 600, merge=True)

    def count_seen_versions(document):
        versions = [0]
        while not is_done.is_set():
            hits = index.search(np.zeros(DIM), 700, where={"doc": document}, with_metadata=True)
            (version,) = {fields["version"] for fields in hits.metadata}
            assert len(set(hits.ids)) == index.count({"doc": document}) == 600
            assert version >= versions[-1]
            versions.append(version)
        return len(set(versions))

    write_versions("a", [0])
    write_versions("b", [0])
    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(count_seen_versions, document) for document in "ab"]
        try:
            list(pool.map(write_versions, "ab", [range(1, 6)] * 2))
        finally:
            is_done.set()
        assert min(reader.result() for reader in readers) > 1
