"""Filter evaluation against a reference implementation, and the caches behind it."""

import numpy as np
import pytest
from helpers.datasets import make_collinear_vectors
from helpers.reference_filter import COMPARISON_OPERATORS, evaluate_filter
from hypothesis import given, settings
from hypothesis import strategies as st

from shardivf.filtering import cache, field_cache
from shardivf.filtering.evaluator import FilterEvaluator
from shardivf.storage import row_table
from shardivf_workers.kernels.storage import columns

ROW_COUNT = 600
FIELD_NAMES = ["a", "b", "a.a", "c.d", "c.d.a", "rare", "rare.d", "never", "$id"]
NUMBERS = [0, 1, 1.0, 2.5, -3, 2**53 + 1, float(2**53)]
STRINGS = ["", "1", "a", "ab", "é", "2024-03-01"]
RECORD_IDS = ["id 7", 7]
COMPARABLE_VALUES = [*NUMBERS, *STRINGS, *RECORD_IDS]
SCALARS = [*COMPARABLE_VALUES, True, False, None]


def negate_clause(clause):
    return {"$not": clause}


def create_condition_strategy():
    """Return a strategy for the condition on one field."""
    scalars = st.sampled_from(SCALARS)
    scalar_lists = st.lists(scalars, max_size=3)
    operands_by_operator = {
        "$eq": scalars,
        "$ne": scalars,
        "$in": scalar_lists,
        "$nin": scalar_lists,
        "$exists": st.booleans(),
        **dict.fromkeys(COMPARISON_OPERATORS, st.sampled_from(COMPARABLE_VALUES)),
    }
    single_operators = st.one_of(
        st.fixed_dictionaries({operator: operands})
        for operator, operands in operands_by_operator.items()
    )
    operator_pairs = st.builds(dict.__or__, single_operators, single_operators)
    return scalars | single_operators | operator_pairs | single_operators.map(negate_clause)


def combine_filters(filters):
    """Return a strategy for the logical combinations of `filters`."""
    clause_lists = st.lists(filters, min_size=1, max_size=3)
    combinations = st.dictionaries(st.sampled_from(["$and", "$or"]), clause_lists, min_size=1)
    return combinations | filters.map(negate_clause)


LEAF_FILTERS = st.dictionaries(
    st.sampled_from(FIELD_NAMES), create_condition_strategy(), min_size=1, max_size=2
)
FILTERS = st.recursive(LEAF_FILTERS, combine_filters, max_leaves=4)


def make_random_value(rng):
    """Return a scalar, a list of scalars or an object."""
    indices = rng.integers(len(SCALARS), size=rng.integers(1, 4))
    scalar, *scalar_list = [SCALARS[index] for index in indices]
    choices = [scalar, scalar, scalar_list, {"a": scalar}]
    return choices[rng.integers(len(choices))]


def make_random_nested_value(rng):
    """Return an object with the key "d", or a list or nested list of mostly such objects."""
    elements = [
        {"d": make_random_value(rng)} if rng.random() < 0.8 else make_random_value(rng)
        for _ in range(rng.integers(4))
    ]
    choices = [{"d": make_random_value(rng)}, elements, [elements, {"d": [{"a": 1}, {"a": "a"}]}]]
    return choices[rng.integers(len(choices))]


def make_random_metadata(rng):
    metadata = {name: make_random_value(rng) for name in ("a", "b", "c.d") if rng.random() < 0.6}
    for name, probability in (("c", 0.7), ("rare", 0.02)):
        if rng.random() < probability:
            metadata[name] = make_random_nested_value(rng)
    return metadata


@pytest.mark.parametrize("make_id", [int, "id {}".format], ids=["integers", "strings"])
def test_count_scan_search_and_delete_match_the_reference_filter_after_writes(open_index, make_id):
    index = open_index()
    rng = np.random.default_rng(0)
    metadata_by_id = {}

    def write_records(numbers):
        batch = {make_id(number): make_random_metadata(rng) for number in numbers}
        index.upsert(list(batch), rng.random((len(batch), 2)), list(batch.values()))
        metadata_by_id.update(batch)

    def find_expected_ids(where):
        return sorted(
            record_id
            for record_id, metadata in metadata_by_id.items()
            if evaluate_filter(where, metadata | {"$id": record_id})
        )

    def assert_reads_match(where):
        expected_ids = find_expected_ids(where)
        scanned_ids = [record_id for batch in index.scan(where=where) for record_id in batch.ids]
        assert index.count(where) == len(expected_ids)
        assert sorted(scanned_ids) == expected_ids
        assert sorted(index.search([0, 0], ROW_COUNT, where=where).ids) == expected_ids

    @settings(max_examples=120)
    @given(FILTERS)
    def check_filter(where):
        missing_numbers = [
            number for number in range(ROW_COUNT) if make_id(number) not in metadata_by_id
        ]
        write_records(missing_numbers or [0])
        assert_reads_match(where)

        write_records(rng.integers(ROW_COUNT, size=30).tolist())
        assert_reads_match(where)

        candidate_ids = [make_id(number) for number in range(0, ROW_COUNT, 3)]
        deleted_ids = set(find_expected_ids(where)) & set(candidate_ids)
        for record_id in deleted_ids:
            del metadata_by_id[record_id]
        assert index.delete(candidate_ids, where=where) == len(deleted_ids)
        assert_reads_match(where)

    check_filter()


def test_repeated_filter_tests_only_the_changed_rows(open_index, monkeypatch):
    index = open_index()
    index.upsert(*make_collinear_vectors(3000), [{"n": row} for row in range(3000)])
    tested_row_counts = []
    original_filter_rows = FilterEvaluator.filter_rows

    def record_filter_rows(evaluator, predicate, rows, budget):
        tested_row_counts.append(len(rows))
        return original_filter_rows(evaluator, predicate, rows, budget)

    monkeypatch.setattr(FilterEvaluator, "filter_rows", record_filter_rows)
    for _ in range(3):
        assert index.count({"n": {"$lt": 100}}) == 100
    index.set_metadata([5, 2000, 2001], [{}, {"n": 1}, {"n": 2}])
    assert index.count({"n": {"$lt": 100}}) == 101
    assert index.count({"n": 2, "other": {"$ne": 1}}) == 2
    assert tested_row_counts == [3000, 3, 2]


def test_filters_stay_correct_when_the_change_log_and_the_caches_overflow(open_index, monkeypatch):
    monkeypatch.setattr(row_table, "MIN_CHANGE_LOG_ROWS", 50)
    monkeypatch.setattr(field_cache, "MIN_CAPACITY_BYTES", 12_000)
    monkeypatch.setattr(field_cache, "CAPACITY_BYTES_PER_RECORD", 0)
    monkeypatch.setattr(cache, "MIN_CAPACITY_BYTES", 20_000)
    monkeypatch.setattr(cache, "CAPACITY_BYTES_PER_RECORD", 0)
    index = open_index()
    rng = np.random.default_rng(0)
    field_names = ["a", "b", "c"]
    values = np.zeros((200, 3), int)
    index.upsert(*make_collinear_vectors(200), [dict.fromkeys(field_names, 0)] * 200)
    for _ in range(300):
        ids = rng.permutation(200)[: rng.choice([1, 20, 120])]
        values[ids] = rng.integers(30, size=(len(ids), 3))
        index.set_metadata(ids, [dict(zip(field_names, row, strict=True)) for row in values[ids]])
        column_index = rng.choice(3, p=[0.6, 0.3, 0.1])
        value = rng.integers(30)
        expected_count = (values[:, column_index] == value).sum()
        assert index.count({field_names[column_index]: value}) == expected_count
    assert index.stats().filter_bytes < 100_000


def test_dotted_name_prefers_the_top_level_key_and_searches_lists_of_objects(open_index):
    index = open_index()
    metadata = [
        {"acl": {"level": "secret"}},
        {"acl": [{"level": "open"}, {"level": "secret"}]},
        {"acl": {"level": ["open", "secret"]}},
        {"acl.level": "open", "acl": {"level": "secret"}},
        {"acl": "secret"},
    ]
    index.upsert(*make_collinear_vectors(5), metadata)
    assert index.delete(where={"acl.level": {"$ne": "secret"}}) == 2
    assert index.get(range(5)).ids.tolist() == [0, 1, 2]


def test_path_matches_a_value_at_the_maximum_metadata_depth(open_index):
    index = open_index()
    value = {"b": 1}
    for _ in range(62):
        value = [value]
    index.upsert(0, [0, 0], {"a": value})
    assert index.count({"a.b": 1}) == 1


@pytest.mark.parametrize("field_count", [33, 300])
def test_fields_of_the_current_filter_are_read_once_regardless_of_capacity(
    open_index, monkeypatch, field_count
):
    monkeypatch.setattr(field_cache, "MIN_CAPACITY_BYTES", 0)
    monkeypatch.setattr(field_cache, "CAPACITY_BYTES_PER_RECORD", 0)
    index = open_index()
    index.upsert(*make_collinear_vectors(3000), [{f"f{row % 300}": 1} for row in range(3000)])
    read_row_counts = []
    original_fill_column = columns.fill_column

    def record_fill_column(column, ids, payload_addresses, path):
        read_row_counts.append(len(ids))
        original_fill_column(column, ids, payload_addresses, path)

    monkeypatch.setattr(columns, "fill_column", record_fill_column)
    where = {"$or": [{f"f{number}": 1} for number in range(field_count)]}
    assert index.count(where) == 10 * field_count
    index.upsert(3000, [0, 0], {"f1": 1})
    assert index.count(where) == 10 * field_count + 1
    assert read_row_counts == [3000] * field_count + [1] * field_count
    assert index.count({"other": 1}) == 0
    assert index.stats().filter_bytes < 40_000  # Only the last filter's field is still cached.


def test_rare_fields_use_memory_only_for_the_records_that_have_them(open_index):
    index = open_index()
    index.upsert(*make_collinear_vectors(4000), [{f"f{row % 400}": row} for row in range(4000)])
    assert index.count({"$or": [{f"f{number}": {"$gte": 0}} for number in range(400)]}) == 4000
    assert index.stats().filter_bytes < 400 * 4000  # Dense columns would take 12 times that.
