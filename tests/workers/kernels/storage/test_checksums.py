"""Vector and payload checksums follow docs/format.md, and detect every single-bit error."""

import msgpack
import numpy as np
import pytest
from helpers.datasets import make_clustered_vectors
from hypothesis import given
from hypothesis import strategies as st

from shardivf.storage.log_format import tag_addresses
from shardivf_workers.kernels.search.rerank import gather_vectors
from shardivf_workers.kernels.storage import checksums
from shardivf_workers.kernels.storage.checksums import PAYLOAD_PADDING_BYTES, PAYLOAD_PREFIX_BYTES


class StoredPayload:
    """One payload in `memory`, laid out as in the log. `addresses` holds its address."""

    def __init__(self, payload):
        self.size_bytes = len(payload)
        self.memory = np.zeros(
            PAYLOAD_PREFIX_BYTES + len(payload) + PAYLOAD_PADDING_BYTES, np.uint8
        )
        self.addresses = np.array([self.memory.ctypes.data + PAYLOAD_PREFIX_BYTES])
        checksums.write_payloads(
            np.frombuffer(payload, np.uint8), np.array([len(payload)]), self.memory.ctypes.data
        )

    def is_valid(self, truncated_bytes=0, has_string_ids=True):
        end_addresses = self.addresses + self.size_bytes - truncated_bytes
        results = np.empty(1, bool)
        checksums.validate_payloads(self.addresses, end_addresses, has_string_ids, results)
        return results[0]

    def flip_bit(self, bit_index):
        self.memory[bit_index // 8] ^= 1 << (bit_index % 8)


@pytest.mark.parametrize("dim", [1, 3, 97, 1031])
def test_vector_checksum_matches_the_format_and_its_tag_detects_any_flipped_bit(dim):
    vectors = make_clustered_vectors(5, dim)
    words = vectors.view("<u4")
    addresses = vectors.ctypes.data + 4 * dim * np.arange(5)
    word_sums = words.sum(axis=1, dtype=np.int64)
    vector_checksums = checksums.compute_vector_checksums(addresses, dim)
    assert np.array_equal(vector_checksums, word_sums % 131_071 * 2**15 + word_sums % 32_749)

    tagged_addresses = tag_addresses(addresses, vector_checksums)
    assert gather_vectors(tagged_addresses, vectors.copy()) == 0
    for bit_index in range(32):
        words[3, -1] ^= 1 << bit_index
        assert gather_vectors(tagged_addresses, vectors.copy()) == tagged_addresses[3]
        words[3, -1] ^= 1 << bit_index


def test_payload_prefix_matches_the_format_and_detects_any_flipped_bit():
    payload = msgpack.packb("name") + msgpack.packb({"text": "é" * 100, "list": [1.5, None]})
    size_bytes = len(payload)
    stored = StoredPayload(payload)
    expected_size_word = size_bytes % 127 * 2**25 + size_bytes
    expected_checksum = sum(byte * weight for weight, byte in enumerate(payload, 1))
    assert stored.memory[:8].view("<u4").tolist() == [expected_size_word, expected_checksum]
    assert checksums.get_payload_sizes(np.append(stored.addresses, 0)).tolist() == [size_bytes, 0]
    assert checksums.find_corrupt_payload(stored.addresses) == 0
    assert stored.is_valid()
    assert not stored.is_valid(truncated_bytes=1)
    assert not stored.is_valid(has_string_ids=False)

    for bit_index in range(8 * (PAYLOAD_PREFIX_BYTES + size_bytes)):
        stored.flip_bit(bit_index)
        assert checksums.find_corrupt_payload(stored.addresses) == stored.addresses[0]
        assert not stored.is_valid()
        stored.flip_bit(bit_index)


@given(st.integers(0, 29), st.binary(max_size=3), st.integers(0, 2))
def test_payload_is_valid_only_if_it_is_a_string_id_and_a_map_with_string_keys(
    offset, inserted_bytes, removed_count
):
    original = msgpack.packb("id") + msgpack.packb({"a": [1, -200, 2.5], "b": {"c": None}, "": "d"})
    payload = original[:offset] + inserted_bytes + original[offset + removed_count :]
    if not StoredPayload(payload).is_valid():
        assert inserted_bytes or removed_count
        return
    pair_header = b"\x92"
    string_id, metadata_items = msgpack.unpackb(
        pair_header + payload, raw=True, object_pairs_hook=tuple, strict_map_key=False
    )
    assert type(string_id) is bytes
    assert type(metadata_items) is tuple
    assert all(type(key) is bytes for key, _ in metadata_items)
