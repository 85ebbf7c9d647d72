"""Random sequences of changes to posting lists, compared with a dict."""

import os
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardivf_workers import posting_lists
from shardivf_workers.arena import SharedArena
from shardivf_workers.kernels.quantization.encoding import (
    L2,
    TRAILER_BIAS,
    TRAILER_ROW,
    TRAILER_WORDS,
    CodecParameters,
)
from shardivf_workers.kernels.storage import list_layout
from shardivf_workers.posting_lists import PostingLists
from shardivf_workers.shared_memory import create_shared_memory

CODEC_PARAMETERS = CodecParameters(L2, padded_dim=32, bits=4)
CELLS = np.array([0, 1, 2, 5, 9], np.int32)
ROW_WORD = CODEC_PARAMETERS.entry_words - TRAILER_WORDS + TRAILER_ROW
BIAS_WORD = CODEC_PARAMETERS.entry_words - TRAILER_WORDS + TRAILER_BIAS


class Entry(NamedTuple):
    cell: int
    words: list[int]


@pytest.fixture(scope="module")
def arena_descriptor():
    descriptor = create_shared_memory()
    yield descriptor
    os.close(descriptor)


def make_residual_origins(cells):
    """Return an origin for each of `cells`, with the cell's number in every dimension."""
    return (
        np.repeat(cells, CODEC_PARAMETERS.padded_dim)
        .astype(np.float32)
        .reshape(-1, CODEC_PARAMETERS.padded_dim)
    )


def read_live_entries(lists):
    """Return the live entries by row, decoded from the arena according to its documented layout."""
    words = lists.view.words
    entries_by_row = {}
    for cell in CELLS.tolist():
        list_offset = lists.view.offsets[cell]
        origin_offset = list_offset + 16
        blocks_offset = origin_offset + CODEC_PARAMETERS.padded_dim
        assert (words[origin_offset:blocks_offset].view(np.float32) == cell).all()
        block_count = (words[list_offset + list_layout.EXTENT_SIZE] + 15) // 16
        blocks = words[
            blocks_offset : blocks_offset + block_count * 16 * CODEC_PARAMETERS.entry_words
        ]
        entries = blocks.reshape(-1, CODEC_PARAMETERS.entry_words, 16).transpose(0, 2, 1)
        for entry_words in entries.reshape(-1, CODEC_PARAMETERS.entry_words).tolist():
            row = entry_words[ROW_WORD]
            if row < 0:
                assert entry_words[BIAS_WORD] == list_layout.NAN_BITS
            else:
                assert row not in entries_by_row
                entries_by_row[row] = Entry(cell, entry_words)
    return entries_by_row


def append_random_entries(lists, expected_entries, entry_count, rng):
    cells = rng.choice(CELLS, entry_count)
    entries = rng.integers(
        1 << 20, size=(entry_count, CODEC_PARAMETERS.entry_words), dtype=np.int32
    )
    free_rows = np.setdiff1d(np.arange(len(expected_entries) + entry_count), list(expected_entries))
    entries[:, ROW_WORD] = free_rows[:entry_count]
    lists.append_entries(cells, entries)
    for cell, entry_words in zip(cells.tolist(), entries.tolist(), strict=True):
        expected_entries[entry_words[ROW_WORD]] = Entry(cell, entry_words)


def delete_random_entries(lists, expected_entries, entry_count, rng):
    rows = rng.permutation(list(expected_entries))[:entry_count].astype(np.int32)
    cells = np.array([expected_entries.pop(row).cell for row in rows.tolist()], np.int32)
    lists.delete_entries(cells, rows)


def recreate_list(lists, expected_entries, cell, capacity):
    cells = np.array([cell], np.int32)
    expected_rows = sorted(row for row, entry in expected_entries.items() if entry.cell == cell)
    assert sorted(list_layout.get_list_rows(lists.view, cells)) == expected_rows
    lists.drop_lists(cells)
    lists.create_lists(cells, make_residual_origins(cells), np.array([capacity]))
    for row in expected_rows:
        del expected_entries[row]


actions = st.sampled_from(["append", "delete", "compact", "attach", "drop"])


@settings(max_examples=60)
@given(st.lists(st.tuples(actions, st.integers(1, 400)), max_size=30))
def test_lists_contain_exactly_their_live_entries_after_any_changes(arena_descriptor, steps):
    os.ftruncate(arena_descriptor, 0)
    rng = np.random.default_rng(0)
    expected_entries = {}
    lists = PostingLists(SharedArena(arena_descriptor), CODEC_PARAMETERS)
    lists.create_lists(CELLS, make_residual_origins(CELLS), np.array([0, 1, 16, 17, 100]))
    with pytest.MonkeyPatch.context() as monkeypatch:
        # With small steps, other changes happen in the middle of a defragmentation.
        monkeypatch.setattr(posting_lists, "COMPACTION_STEP_WORDS", 64)
        monkeypatch.setattr(posting_lists, "PURGE_OVERHEAD_WORDS", 1)
        for action, entry_count in steps:
            match action:
                case "append":
                    append_random_entries(lists, expected_entries, entry_count, rng)
                case "delete":
                    delete_random_entries(lists, expected_entries, entry_count, rng)
                case "drop":
                    cell = CELLS[entry_count % len(CELLS)]
                    recreate_list(lists, expected_entries, cell, entry_count)
                case "compact":
                    lists.run_compaction_step()
                case "attach":
                    lists = PostingLists(SharedArena(arena_descriptor), CODEC_PARAMETERS)
            assert read_live_entries(lists) == expected_entries
            assert lists.view.header[list_layout.ENTRY_COUNT] == len(expected_entries)
        lists.start_full_compaction()
        while lists.needs_compaction:
            lists.run_compaction_step()
    assert read_live_entries(lists) == expected_entries
    assert lists.view.header[list_layout.TOMBSTONE_COUNT] == 0
    assert os.fstat(arena_descriptor).st_size <= 2 * 4096 + 1.13 * 32 * len(expected_entries)
