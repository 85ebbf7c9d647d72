"""A shard executes operations by name, and a replacement keeps only lists that are intact."""

import os

import numpy as np
import pytest

from shardivf_workers.kernels.quantization.encoding import L2, CodecParameters
from shardivf_workers.kernels.storage import list_layout
from shardivf_workers.serialization import decode_message, encode_message
from shardivf_workers.shard import ListUpdate, Operation, Shard, read_arena_header
from shardivf_workers.shared_memory import create_shared_memory

CODEC_PARAMETERS = CodecParameters(L2, padded_dim=16, bits=7)
CELLS = np.zeros(1, np.int32)
ROWS = np.zeros(1, np.int32)
ORIGINS = np.zeros((1, CODEC_PARAMETERS.padded_dim), np.float32)
ENTRIES = np.zeros((1, CODEC_PARAMETERS.entry_words), np.int32)
EMPTY_UPDATE = ListUpdate(
    dropped_cells=CELLS[:0],
    created_cells=CELLS[:0],
    residual_origins=ORIGINS[:0],
    deleted_cells=CELLS[:0],
    deleted_rows=ROWS[:0],
    appended_cells=CELLS[:0],
    appended_entries=ENTRIES[:0],
)
APPEND_UPDATE = EMPTY_UPDATE._replace(appended_cells=CELLS, appended_entries=ENTRIES)


@pytest.fixture
def arena_descriptors():
    descriptors = [create_shared_memory(), create_shared_memory()]
    yield descriptors
    for descriptor in descriptors:
        os.close(descriptor)


@pytest.fixture
def shard(arena_descriptors):
    """A shard whose buffer 0 has had two updates, and contains one entry."""
    shard = Shard(arena_descriptors)
    shard.attach_buffer(0, CODEC_PARAMETERS, expected_update_count=-1)
    shard.apply_update(0, *EMPTY_UPDATE._replace(created_cells=CELLS, residual_origins=ORIGINS))
    shard.apply_update(0, *APPEND_UPDATE)
    return shard


@pytest.mark.parametrize(("expected_update_count", "is_kept"), [(2, True), (3, False)])
def test_replacement_keeps_the_lists_only_if_they_missed_no_update(
    shard, arena_descriptors, expected_update_count, is_kept
):
    assert (
        Shard(arena_descriptors).attach_buffer(0, CODEC_PARAMETERS, expected_update_count)
        == is_kept
    )
    assert read_arena_header(arena_descriptors[0]).entry_count == (1 if is_kept else 0)


def test_replacement_discards_the_lists_after_an_interrupted_update(
    shard, arena_descriptors, monkeypatch
):
    def fail_append(*arguments):
        raise RuntimeError("interrupted")

    monkeypatch.setattr(list_layout, "append_entries", fail_append)
    with pytest.raises(RuntimeError, match="interrupted"):
        shard.apply_update(0, *APPEND_UPDATE._replace(deleted_cells=CELLS, deleted_rows=ROWS))
    assert not Shard(arena_descriptors).attach_buffer(0, CODEC_PARAMETERS, expected_update_count=2)


def test_operation_is_executed_after_serialization(shard):
    operation, arguments = decode_message([encode_message((Operation.GET_ROWS, (0, CELLS)))])
    assert shard.execute(operation, arguments).tolist() == ROWS.tolist()


def test_method_that_is_not_an_operation_cannot_be_executed(shard):
    with pytest.raises(KeyError):
        shard.execute("get_list_view", [0])
