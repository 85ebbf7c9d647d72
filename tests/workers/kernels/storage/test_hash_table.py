"""The hash table from ids to rows, compared with a dict."""

import msgpack
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardivf.storage.row_table import RowTable
from shardivf_workers.kernels.storage import hash_table

id_sets = st.sets(st.integers(0, 80) | st.integers(0, 2**63 - 1))


@given(st.lists(st.tuples(st.booleans(), id_sets), max_size=25))
def test_row_table_finds_exactly_the_ids_that_it_contains(steps):
    table = RowTable()
    expected_rows = {}
    used_ids = set()
    for step_index, (is_put, step_ids) in enumerate(steps):
        used_ids |= step_ids
        if is_put:
            ids = np.array(sorted(step_ids), np.int64)
            addresses = np.full(len(ids), step_index)
            rows = table.put_records(ids, addresses, np.zeros_like(ids)).tolist()
            for record_id, row in zip(ids.tolist(), rows, strict=True):
                assert expected_rows.setdefault(record_id, row) == row
            assert (table.columns.addresses[rows] == step_index).all()
        else:
            rows = [expected_rows.pop(record_id) for record_id in step_ids & set(expected_rows)]
            table.remove_rows(np.array(rows, np.int32))
        found_rows = table.find_rows_by_internal_id(np.array(list(used_ids), np.int64))
        assert found_rows.tolist() == [expected_rows.get(record_id, -1) for record_id in used_ids]
        assert table.get_live_rows().tolist() == sorted(expected_rows.values())
        assert table.row_count == len(expected_rows)


def test_string_ids_with_equal_hashes_are_distinguished():
    payloads = [np.frombuffer(msgpack.packb(name) + msgpack.packb({}), np.uint8) for name in "ab"]
    payload_addresses = np.array([payload.ctypes.data for payload in payloads], np.int64)
    rows = np.arange(2, dtype=np.int32)
    keys = np.empty(2, np.int64)
    hash_table.hash_string_ids(keys, payload_addresses, rows)
    keys[0] = keys[1]
    slots = np.full(8, -1, np.int32)
    hash_table.insert_rows(slots, keys, rows)

    requested_ids = np.frombuffer(msgpack.packb(["b", "c"]), np.uint8)
    found_rows = np.empty(2, np.int32)
    mismatched_address = hash_table.find_rows_by_string_id(
        slots, keys, payload_addresses, requested_ids, found_rows
    )
    assert found_rows.tolist() == [1, -1]
    assert mismatched_address == payload_addresses[0]
