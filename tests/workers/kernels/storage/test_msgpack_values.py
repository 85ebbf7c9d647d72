"""Reading msgpack values in place and evaluating predicates on them, compared with Python."""

import msgpack
import numpy as np
import pytest
from helpers.reference_filter import COMPARISON_OPERATORS, evaluate_condition
from hypothesis import given
from hypothesis import strategies as st

from shardivf_workers.kernels.storage import columns, msgpack_values

# Integers at the limits of msgpack's formats and of float64's precision.
BOUNDARY_INTEGERS = [
    sign * 2**exponent + offset
    for exponent in (5, 7, 8, 15, 16, 31, 32, 53, 63)
    for sign in (1, -1)
    for offset in (1, 0)
]
NUMBERS = [0, -0.0, 0.5, -1.5, 1e300, -1e300, 2**64 - 1, 2.0**64, 2**63 - 1]
NUMBERS += [*BOUNDARY_INTEGERS, *map(float, BOUNDARY_INTEGERS)]
STRINGS = ["", "a", "a\0", "ab", "é", "\uffff", "\U0001f600"]
STRINGS += ["x" * length for length in (31, 32, 255, 256, 65_536)]
SCALARS = [None, True, False, *NUMBERS, *STRINGS]
FIELD_VALUES = [*SCALARS, [], {"v": 1}, [[1]], [{"a": 1}, "ab", 1.0], list(range(40))]
ROWS = np.arange(len(FIELD_VALUES), dtype=np.int32)
MSGPACK_NIL = 0xC0

json_values = st.recursive(
    st.sampled_from(SCALARS),
    lambda children: st.lists(children, max_size=17) | st.dictionaries(st.text(), children),
    max_leaves=20,
)


def pack_value(value):
    return np.frombuffer(msgpack.packb(value), np.uint8)


class Payloads:
    """The payloads of (id, metadata) pairs. `addresses` is valid as long as this object is."""

    def __init__(self, records):
        self._buffers = [
            np.concatenate([pack_value(record_id), pack_value(metadata)])
            for record_id, metadata in records
        ]
        self.addresses = np.array([buffer.ctypes.data for buffer in self._buffers], np.int64)


@pytest.fixture(scope="module")
def column():
    """A column that holds `FIELD_VALUES`, read from records that also have a similar key."""
    payloads = Payloads([(None, {"vv": [{"v": 1}], "v": value}) for value in FIELD_VALUES])
    column = columns.Column(np.zeros(len(ROWS), np.int32), np.zeros(len(ROWS), np.int64))
    columns.fill_column(column, ROWS.astype(np.int64), payloads.addresses, pack_value(["v"]))
    yield column  # Yielding keeps `payloads` alive, which the column points into.


@given(st.lists(st.tuples(json_values, json_values), max_size=4))
def test_copy_values_copies_nested_values_completely(records):
    large_record = (list(range(70_000)), dict.fromkeys(map(str, range(20)), 1))
    records = [*records, large_record]
    payloads = Payloads(records)
    addresses = np.append(payloads.addresses, 0)
    for skip_count in range(2):
        packed = msgpack_values.copy_values(addresses, skip_count, MSGPACK_NIL)
        assert msgpack.unpackb(packed) == [*(record[skip_count] for record in records), None]


def test_equality_matches_python_except_that_booleans_are_not_numbers(column):
    postings = np.sort(columns.build_postings(column, ROWS))
    is_match = np.empty(len(ROWS), bool)
    for operands in [[], *([value] for value in SCALARS), NUMBERS + STRINGS]:
        packed_operands = pack_value(operands)
        columns.evaluate_membership(column, ROWS, packed_operands, is_match)
        expected = [evaluate_condition(value, {"$in": operands}) for value in FIELD_VALUES]
        assert is_match.tolist() == expected, operands

        posting_count = columns.find_posted_rows(postings, packed_operands, np.empty(0, np.int32))
        posted_rows = np.empty(posting_count, np.int32)
        columns.find_posted_rows(postings, packed_operands, posted_rows)
        assert set(posted_rows) == set(np.flatnonzero(is_match))


@pytest.mark.parametrize("operator", COMPARISON_OPERATORS)
def test_numbers_compare_exactly_and_strings_by_code_point(column, operator):
    signs = [sign for sign in (-1, 0, 1) if COMPARISON_OPERATORS[operator](sign, 0)]
    is_match = np.empty(len(ROWS), bool)
    for operand in NUMBERS + STRINGS:
        packed_operands = pack_value([operand])
        columns.evaluate_comparison(column, ROWS, packed_operands, min(signs), max(signs), is_match)
        expected = [evaluate_condition(value, {operator: operand}) for value in FIELD_VALUES]
        assert is_match.tolist() == expected, operand
