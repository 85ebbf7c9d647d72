"""The same methods, through each type of handle."""

import inspect

import numpy as np
import pytest
from helpers.datasets import make_collinear_vectors
from helpers.handles import HANDLE_TYPES, open_handle

import shardivf
from shardivf.collection.recovery import CollectionSupervisor
from shardivf.model import limits
from shardivf.model.requests import UpsertRequest


@pytest.fixture(scope="module", params=HANDLE_TYPES)
def handle(request, tmp_path_factory):
    with open_handle(request.param, tmp_path_factory.mktemp("methods")) as handle:
        yield handle


@pytest.fixture
def index(handle):
    """An index with ids 0 to 9, in which id i has the vector [i, 0]."""
    for batch in handle.scan(with_vectors=False):
        handle.delete(batch.ids)
    handle.upsert(*make_collinear_vectors(10))
    return handle


def test_hits_of_one_flat_query_are_flat(index):
    hits = index.search([0.25, 0], 2)
    assert hits.ids.tolist() == [0, 1]
    assert hits.distances.tolist() == [0.0625, 0.5625]
    assert (hits.counts, hits.scanned) == (2, 10)
    assert (hits.ids.dtype, hits.distances.dtype) == (np.int64, np.float32)


def test_hits_of_a_matrix_have_one_padded_row_per_query(index):
    hits = index.search([[0.25, 0]], 12)
    assert hits.ids.tolist() == [[*range(10), -1, -1]]
    assert hits.counts.tolist() == [10]
    assert hits.scanned.tolist() == [10]
    assert (len(hits), len(hits[-1])) == (1, 10)
    assert index.search(np.empty((0, 2)), 3).distances.shape == (0, 3)
    bounded_hits = index.search([[0, 0], [99, 0]], 3, max_distance=1)
    assert bounded_hits.ids.tolist() == [[0, 1, -1], [-1, -1, -1]]


def test_search_accepts_more_queries_than_one_request_holds(index):
    _, vectors = make_collinear_vectors(10)
    expected_ids = np.arange(9001) % 10
    assert np.array_equal(index.search(vectors[expected_ids], 1).ids[:, 0], expected_ids)


def test_range_search_returns_flat_hits_with_offsets_and_truncation_flags(index):
    hits = index.range_search([[0, 0], [50, 0], [5, 0], [9, 0]], 4, limit=3)
    assert hits.ids.tolist() == [0, 1, 2, 5, 4, 6, 9, 8, 7]
    assert hits.offsets.tolist() == [0, 3, 3, 6, 9]
    assert hits.truncated.dtype == bool
    assert hits.truncated.tolist() == [False, False, True, False]
    assert hits[-1].distances.tolist() == [0, 1, 4]
    batch_hits = index.range_search(np.tile([2, 0], (250, 1)), 1)
    assert [len(query_hits) for query_hits in batch_hits] == [3] * 250
    assert len(index.range_search(np.empty((0, 2)), 1)) == 0
    assert index.range_search([3, 0], 0)[0].ids.tolist() == [3]


def test_explain_describes_a_small_index(index):
    plan = index.explain([0, 0])
    assert plan.cells.tolist() == [0]
    assert plan.comparisons == 10
    assert index.explain([0, 0], exact=True).bytes == 80


def test_tune_measures_a_small_index(index):
    curve = index.tune(k=3)
    assert curve.nprobe.tolist() == [1]
    assert curve.recall.tolist() == [1]
    assert curve.knee == 1
    assert index.tune([[0, 0]], k=50).scanned.tolist() == [10]


def test_get_returns_existing_records_in_the_requested_order(index):
    negative_zero_and_subnormal = np.array([-0.0, 1e-45], np.float32)
    index.upsert(20, negative_zero_and_subnormal)
    records = index.get([7, 99, 20, 7])
    assert records.ids.tolist() == [7, 20, 7]
    assert records.vectors[1].tobytes() == negative_zero_and_subnormal.tobytes()
    assert index.get(7, with_vectors=False).vectors is None
    assert index.get([]).vectors.shape == (0, 2)


def test_delete_returns_the_number_of_deleted_records(index):
    assert index.delete([3, 3, 4, 99]) == 2
    assert index.count() == 8
    assert 3 not in index
    assert 5 in index


def test_scan_yields_batches(index):
    batches = list(index.scan(batch_size=4))
    assert [batch.ids.tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert batches[2].vectors.tolist() == [[8, 0], [9, 0]]


def test_stats_and_properties_describe_the_index(index):
    index.optimize()
    stats = index.stats()
    assert (index.dim, index.metric) == (2, "l2")
    assert (stats.count, stats.tombstones) == (10, 0)
    assert stats.cell_sizes.tolist() == [10]
    assert min(stats.memory_bytes, stats.centroid_bytes, stats.disk_bytes) > 0
    assert index.centroids().shape == (stats.nlist, 2)


@pytest.mark.parametrize(
    ("ids", "message"), [([50, 4], "id 4 in row 1 is already"), ([50, 50], "row 1 repeats row 0")]
)
def test_insert_rejects_existing_and_repeated_ids_and_writes_nothing(index, ids, message):
    with pytest.raises(shardivf.DuplicateIdError, match=message):
        index.insert(ids, [[1, 1], [2, 2]])
    assert index.count() == 10


def test_wrong_dimension_is_rejected_with_both_dimensions(index):
    for call in (lambda: index.upsert([50], [[1, 2, 3]]), lambda: index.search([1, 2, 3])):
        with pytest.raises(
            shardivf.InvalidInputError, match=r"row 0 .* has 3 dimensions, but the index has 2"
        ):
            call()
    assert index.count() == 10


def test_write_above_the_batch_limit_is_validated_completely_and_then_split(index, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BATCH_BYTES", 80)
    ids, vectors = make_collinear_vectors(35)
    invalid_vectors = vectors.copy()
    invalid_vectors[33, 1] = np.nan
    with pytest.raises(shardivf.InvalidInputError, match="row 33"):
        index.upsert(ids + 100, invalid_vectors)
    with pytest.raises(shardivf.DuplicateIdError, match="id 9 in row 25"):
        index.insert(ids[::-1], vectors)
    assert index.count() == 10
    index.insert(ids + 100, vectors)
    assert np.array_equal(index.get(ids + 100).vectors, vectors)


def test_failure_after_the_first_batch_reports_the_written_row_count(open_index, monkeypatch):
    index = open_index()
    execute = CollectionSupervisor.execute

    def fail_from_id_20(supervisor, request, *args):
        if isinstance(request, UpsertRequest) and request.ids[0] >= 20:
            raise shardivf.StorageError("the disk is full")
        return execute(supervisor, request, *args)

    monkeypatch.setattr(limits, "MAX_BATCH_BYTES", 80)
    monkeypatch.setattr(CollectionSupervisor, "execute", fail_from_id_20)
    with pytest.raises(shardivf.StorageError) as raised:
        index.upsert(*make_collinear_vectors(35))
    assert raised.value.written == len(index) == 20


def test_blocking_and_async_methods_share_their_definitions():
    def get_definitions(handle_class):
        return {
            inspect.unwrap(member)
            for member in vars(handle_class).values()
            if hasattr(member, "__wrapped__")
        }

    assert get_definitions(shardivf.Index) == get_definitions(shardivf.AsyncIndex) != set()
