"""Random sequences of operations, compared with a reference model that uses a dict."""

from typing import NamedTuple

import numpy as np
import pytest
from helpers.datasets import METRICS, compute_distances
from helpers.reference_filter import evaluate_filter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import shardivf
from shardivf.query import filter_strategies

DIM = 5
DISTINCT_ID_COUNT = 400
CODECS = ["sq", "flat", "pq"]
# "upsert" is listed twice so that it is drawn twice as often.
OPERATION_NAMES = [
    "upsert",
    "upsert",
    "replace_where",
    "insert",
    "set_metadata",
    "merge_metadata",
    "delete",
    "delete_where",
    "optimize",
    "reopen",
]
FILTERS = [
    {"tag": 1},
    {"tag": {"$ne": 2}},
    {"rank": {"$lt": 0.7}, "tag": {"$in": [0, 1, 2]}},
    {"rank": {"$gt": 0.9}},
]
# Each element is (operation name, batch size, random seed).
OPERATION_SEQUENCES = st.lists(
    st.tuples(st.sampled_from(OPERATION_NAMES), st.integers(0, 300), st.integers(0, 2**32)),
    max_size=20,
)
INDEX_OPTIONS = st.fixed_dictionaries(
    {
        "metric": st.sampled_from(METRICS),
        "nlist": st.sampled_from([None, 7]),
        "copies": st.integers(1, 4),
        "codec": st.sampled_from(CODECS),
    }
)

pytestmark = pytest.mark.usefixtures("randomized_maintenance")


@pytest.fixture(autouse=True)
def low_exact_search_threshold(monkeypatch):
    """Make filtered searches of these small indexes use the posting lists."""
    monkeypatch.setattr(filter_strategies, "EXACT_SEARCH_THRESHOLD", 12)


class Record(NamedTuple):
    vector: np.ndarray
    metadata: dict


def make_random_metadata(rng):
    if rng.random() < 0.3:
        return {"tag": int(rng.integers(4))}
    return {"rank": rng.random()}


class ReferenceModel:
    """The expected contents of an index. `records` maps each id to a `Record`."""

    def __init__(self, has_string_ids):
        self.records = {}
        self._has_string_ids = has_string_ids

    def make_random_ids(self, id_count, rng):
        numbers = rng.integers(DISTINCT_ID_COUNT, size=id_count).tolist()
        return [f"né {number}" for number in numbers] if self._has_string_ids else numbers

    def find_matching_ids(self, where):
        return [
            record_id
            for record_id, record in self.records.items()
            if evaluate_filter(where or {}, record.metadata)
        ]

    def remove_records(self, ids):
        """Remove the records with `ids`, and return how many existed."""
        existing_ids = self.records.keys() & ids
        for record_id in existing_ids:
            del self.records[record_id]
        return len(existing_ids)

    def apply_operation(self, index, operation_name, batch_size, rng):
        """Apply one operation with random arguments to both `index` and this model."""
        ids = self.make_random_ids(batch_size, rng)
        vectors = rng.standard_normal((batch_size, DIM)).astype(np.float32)
        metadata = [make_random_metadata(rng) for _ in ids]
        where = FILTERS[batch_size % len(FILTERS)]
        match operation_name:
            case "delete":
                assert index.delete(ids) == self.remove_records(ids)
            case "delete_where":
                expected_count = self.remove_records(self.find_matching_ids(where))
                assert index.delete(where=where) == expected_count
            case "set_metadata":
                self._set_metadata(index, ids, metadata, merge=False)
            case "merge_metadata":
                self._set_metadata(index, ids, metadata, merge=True)
            case "insert":
                self._insert_records(index, ids, vectors, keep_duplicates=batch_size % 2 == 1)
            case "upsert":
                self._upsert_records(index, ids, vectors, metadata, replace_where=None)
            case "replace_where":
                self._upsert_records(index, ids, vectors, metadata, replace_where=where)
            case _:
                index.optimize()
                assert index.stats().tombstones == 0

    def _set_metadata(self, index, ids, metadata, merge):
        assert index.set_metadata(ids, metadata, merge=merge) == len(self.records.keys() & ids)
        for record_id, new_metadata in zip(ids, metadata, strict=True):
            if record_id in self.records:
                record = self.records[record_id]
                retained_metadata = record.metadata if merge else {}
                self.records[record_id] = Record(record.vector, retained_metadata | new_metadata)

    def _insert_records(self, index, ids, vectors, keep_duplicates):
        new_ids = sorted(set(ids) - self.records.keys())
        if keep_duplicates and len(new_ids) < len(ids):
            with pytest.raises(shardivf.DuplicateIdError):
                index.insert(ids, vectors)
            return
        vectors = vectors[: len(new_ids)]
        index.insert(new_ids, vectors)
        for record_id, vector in zip(new_ids, vectors, strict=True):
            self.records[record_id] = Record(vector, {})

    def _upsert_records(self, index, ids, vectors, metadata, replace_where):
        index.upsert(ids, vectors, metadata, replace_where=replace_where)
        if replace_where is not None:
            self.remove_records(self.find_matching_ids(replace_where))
        for record_id, vector, record_metadata in zip(ids, vectors, metadata, strict=True):
            self.records[record_id] = Record(vector, record_metadata)

    def assert_index_matches(self, index, rng):
        """Assert that every read method of `index` agrees with this model."""
        stats = index.stats()
        entries_per_record = min(stats.copies, max(stats.nlist, 1))
        assert len(index) == len(self.records)
        assert stats.cell_sizes.sum() == entries_per_record * len(self.records)

        requested_ids = self.make_random_ids(20, rng)
        expected_ids = [record_id for record_id in requested_ids if record_id in self.records]
        expected_records = [self.records[record_id] for record_id in expected_ids]
        actual = index.get(requested_ids)
        assert actual.ids.tolist() == expected_ids
        assert actual.vectors.tolist() == [record.vector.tolist() for record in expected_records]
        assert actual.metadata == [record.metadata for record in expected_records]

        random_filter = FILTERS[rng.integers(len(FILTERS))]
        has_random_exclusions = rng.choice([False, True])
        for where, has_exclusions in ((None, False), (random_filter, has_random_exclusions)):
            matching_ids = sorted(self.find_matching_ids(where))
            assert index.count(where) == len(matching_ids)
            batches = index.scan(where=where, batch_size=97)
            scanned_ids = [record_id for batch in batches for record_id in batch.ids]
            assert sorted(scanned_ids) == matching_ids
            exclude = self.make_random_ids(100, rng) if has_exclusions else None
            eligible_ids = sorted(set(matching_ids) - set(exclude or ()))
            self._assert_searches_match(index, eligible_ids, rng, where=where, exclude=exclude)

    def _assert_searches_match(self, index, eligible_ids, rng, **filter_options):
        queries = rng.standard_normal((4, DIM)).astype(np.float32)
        k = int(rng.integers(1, 40))
        radius = rng.random()
        vectors = [self.records[record_id].vector for record_id in eligible_ids]
        distance_matrix = compute_distances(index.metric, queries, np.reshape(vectors, (-1, DIM)))

        # Exhaustive searches must return exactly the expected ids.
        expected_nearest_ids = [
            [eligible_ids[column] for column in np.argsort(distances)[:k]]
            for distances in distance_matrix
        ]
        for options in ({"exact": True}, {"nprobe": 10**6}):
            batch_hits = index.search(queries, k, **options, **filter_options)
            assert [hits.ids.tolist() for hits in batch_hits] == expected_nearest_ids
        expected_range_ids = [
            {eligible_ids[column] for column in np.flatnonzero(distances <= radius)}
            for distances in distance_matrix
        ]
        batch_hits = index.range_search(queries, radius, nprobe=10**6, **filter_options)
        assert [set(hits.ids.tolist()) for hits in batch_hits] == expected_range_ids

        # Approximate searches must return k distinct eligible records, with correct contents.
        for options in ({"nprobe": 1}, {}):
            batch_hits = index.search(queries, k, with_metadata=True, **options, **filter_options)
            for distances, hits in zip(distance_matrix, batch_hits, strict=True):
                assert len(set(hits.ids.tolist())) == min(k, len(eligible_ids))
                assert hits.metadata == [self.records[record_id].metadata for record_id in hits.ids]
                columns = [eligible_ids.index(record_id) for record_id in hits.ids]
                np.testing.assert_allclose(hits.distances, distances[columns], rtol=1e-5, atol=1e-9)


@settings(max_examples=45, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(OPERATION_SEQUENCES, INDEX_OPTIONS, st.booleans())
def test_in_process_index_matches_reference_model(
    tmp_path_factory, operations, options, has_string_ids
):
    index_directory = tmp_path_factory.mktemp("model")
    model = ReferenceModel(has_string_ids)
    reopen_codecs = [*CODECS, None, None]
    index = shardivf.open(index_directory, dim=DIM, **options)
    try:
        for operation_name, batch_size, seed in operations:
            if operation_name == "reopen":
                index.close()
                codec = reopen_codecs[batch_size % len(reopen_codecs)]
                index = shardivf.open(index_directory, codec=codec)
            else:
                rng = np.random.default_rng(seed)
                model.apply_operation(index, operation_name, batch_size, rng)
            model.assert_index_matches(index, np.random.default_rng(seed))
    finally:
        index.close()


@pytest.mark.parametrize(
    ("codec", "worker_count", "has_string_ids", "example_count"),
    [("sq", 3, False, 20), ("flat", 2, True, 8), ("pq", 2, True, 8)],
    ids=CODECS,
)
def test_index_with_workers_matches_reference_model(
    open_index, codec, worker_count, has_string_ids, example_count
):
    # Starting workers is slow, so all examples share one index, and "reopen" only optimizes it.
    index = open_index(dim=DIM, workers=worker_count, copies=2, codec=codec)
    model = ReferenceModel(has_string_ids)

    @settings(max_examples=example_count)
    @given(OPERATION_SEQUENCES)
    def run_operations(operations):
        index.delete(list(model.records))
        model.records.clear()
        for operation_name, batch_size, seed in operations:
            model.apply_operation(index, operation_name, batch_size, np.random.default_rng(seed))
            model.assert_index_matches(index, np.random.default_rng(seed))

    run_operations()
    assert {worker.restarts for worker in index.stats().workers} == {0}
