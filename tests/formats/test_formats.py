"""Indexes in every released format are checked in here, and every later release must open them.

Never edit a checked-in index. To write the same records in the current format, run this in the
directory `tests`: `python -m formats.test_formats OUTPUT_DIRECTORY`.

In format 1, `trained` and `snapshot` were written by commit 4eed939, and the others before it.
"""

import contextlib
import logging
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers.internals import get_ivf_index, get_supervisor
from helpers.maintenance import get_task_counts

import shardivf
from shardivf.common.filesystem import Directory
from shardivf.ivf.checkpoint import load_checkpoint
from shardivf.model.requests import DeleteRequest, IdempotencyKey
from shardivf.storage import log_segment, metadata_files
from shardivf.storage.verification import VerificationReport, verify_index

INDEX_NAMES = ["numbered", "named", "trained", "snapshot"]

GRID_ROWS = np.arange(4200)
GRID_IDS = GRID_ROWS + 2**62
GRID_VECTORS = np.column_stack([GRID_ROWS % 70, GRID_ROWS // 70]).astype(np.float32)
GRID_CENTROIDS = GRID_VECTORS[::97] + np.float32(0.25)
RETRIED_DELETE = DeleteRequest(GRID_IDS[:2])
IDEMPOTENCY_TOKEN = b"sixteen letters."

STRING_IDS = [f"naïve/{row}" for row in range(40)]
STRING_ID_VECTORS = ((np.arange(40)[:, None] + 3) * np.arange(1, 25) % 41 - 20.5).astype(np.float32)
METADATA = [
    {"n": row, "big": 2**64 - 1, "list": [-1.5, None, True], "map": {"text": "é" * row}}
    for row in range(40)
]

TRAINED_IDS = np.arange(6400)
TRAINED_VECTORS = np.column_stack([TRAINED_IDS % 80, TRAINED_IDS // 80]).astype(np.float32)
TRAINED_QUERIES = TRAINED_VECTORS[::50] + np.float32(0.4)


def write_numbered_index(path):
    """Write integer ids with fixed centroids and a client's delete, and tear the last frame."""
    live_path = path.with_name("live")
    with shardivf.open(live_path, centroids=GRID_CENTROIDS, copies=2, recall=0.9) as index:
        index.upsert(GRID_IDS, GRID_VECTORS)
        index.search(GRID_VECTORS[::100] + 0.4)
        index.optimize()
        get_supervisor(index).execute(RETRIED_DELETE, 10, IdempotencyKey(IDEMPOTENCY_TOKEN, None))
        index.upsert(7, [7, 7])
        shutil.copytree(live_path, path)
    shutil.rmtree(live_path)
    last_segment = max(path.glob("log-*"))
    os.truncate(last_segment, last_segment.stat().st_size - 70)


def write_named_index(path):
    """Write string ids and metadata under `pq`, in a compacted log of several segments."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_segment, "MIN_SEGMENT_BYTES", 4096)
        with shardivf.open(path, metric="cosine", codec="pq", code_size=4, nlist=3) as index:
            index.upsert(STRING_IDS[:30], STRING_ID_VECTORS[:30], METADATA[:30])
            index.upsert("filler", STRING_ID_VECTORS[0], {"text": "x" * 100_000})
            index.delete("filler")
            index.optimize()
            index.upsert(
                STRING_IDS[30:], STRING_ID_VECTORS[30:], METADATA[30:], replace_where={"n": 0}
            )
            index.set_metadata(STRING_IDS[1], {"amended": True})


def write_trained_index(path):
    """Write an index that was trained, retrained, split and calibrated with users' queries."""
    with shardivf.open(path, copies=1) as index:
        for batch in (slice(0, 4200), slice(4200, 6200), slice(6200, 6400)):
            index.upsert(TRAINED_IDS[batch], TRAINED_VECTORS[batch])
            index.search(TRAINED_QUERIES)
            index.optimize()


def write_snapshot(path):
    """Write a snapshot of string ids and metadata, taken after a delete."""
    with shardivf.open(None, metric="ip", nlist=4, recall=0.99) as index:
        index.upsert(STRING_IDS, STRING_ID_VECTORS, METADATA)
        index.delete(STRING_IDS[0])
        index.optimize()
        index.snapshot(path)


def write_all_indexes(output_directory):
    write_numbered_index(output_directory / "numbered")
    write_named_index(output_directory / "named")
    write_trained_index(output_directory / "trained")
    write_snapshot(output_directory / "snapshot")
    for name in ("reserve", "owner.json", "lock"):
        for path in output_directory.glob(f"*/{name}"):
            path.unlink()


@pytest.fixture(params=["1"])
def format_directory(request, tmp_path):
    """A writable copy of the indexes of one format version."""
    return shutil.copytree(Path(__file__).parent / request.param, tmp_path / "indexes")


def read_checkpoint(path):
    with contextlib.closing(Directory(str(path))) as directory:
        return load_checkpoint(directory)


def assert_intact(path, record_count):
    assert verify_index(str(path), load_checkpoint) == VerificationReport(intact_count=record_count)


def test_crashed_index_with_integer_ids_opens_intact(
    format_directory, open_index, no_background_maintenance
):
    path = format_directory / "numbered"
    assert_intact(path, 4198)
    assert read_checkpoint(path).recall_model
    index = open_index(path)
    (records,) = index.scan()
    stats = index.stats()
    assert np.array_equal(records.ids, GRID_IDS[2:])
    assert np.array_equal(records.vectors, GRID_VECTORS[2:])
    assert np.array_equal(index.centroids(), GRID_CENTROIDS)
    assert (index.metric, stats.copies, stats.recall, stats.codec) == ("l2", 2, 0.9, "sq")
    assert index.search(GRID_VECTORS[500], 1).ids.tolist() == [500 + 2**62]
    retry_key = IdempotencyKey(IDEMPOTENCY_TOKEN, 0)
    assert get_supervisor(index).execute(RETRIED_DELETE, 10, retry_key) == 2


def test_index_with_string_ids_and_metadata_opens_intact(format_directory, open_index):
    path = format_directory / "named"
    assert_intact(path, 39)
    index = open_index(path)
    (records,) = index.scan()
    assert records.ids.tolist() == STRING_IDS[1:]
    assert records.metadata == [{"amended": True}, *METADATA[2:]]
    assert np.array_equal(records.vectors, STRING_ID_VECTORS[1:])
    assert (index.metric, index.stats().codec, index.stats().nlist) == ("cosine", "pq", 3)
    index.insert("new", STRING_ID_VECTORS[0])
    hits = index.search(STRING_ID_VECTORS[35], 1, nprobe=3, where={"n": {"$gt": 5}})
    assert hits.ids.tolist() == [STRING_IDS[35]]


def test_trained_index_opens_intact_with_its_recall_model(
    format_directory, open_index, no_background_maintenance
):
    path = format_directory / "trained"
    assert_intact(path, len(TRAINED_IDS))
    index = open_index(path)
    assert get_ivf_index(index).recall_model is not None
    assert np.array_equal(index.get(TRAINED_IDS).vectors, TRAINED_VECTORS)
    assert np.array_equal(index.search(TRAINED_QUERIES, 1).ids[:, 0], TRAINED_IDS[::50])


def test_trained_index_keeps_its_checkpoint_values_after_opening_and_closing(
    format_directory, no_background_maintenance
):
    path = format_directory / "trained"
    original = read_checkpoint(path)
    assert original.parameters["created"] > 0
    assert original.parameters["renewable_in"] > 0
    assert len(original.queries) > 0
    shardivf.open(path).close()
    rewritten = read_checkpoint(path)
    assert rewritten.parameters == original.parameters
    # A newer release may append optional elements to the recall model.
    assert rewritten.recall_model[: len(original.recall_model)] == original.recall_model
    assert rewritten.cell_counters.keys() == original.cell_counters.keys()
    for name, column in original.cell_counters.items():
        assert np.array_equal(rewritten.cell_counters[name], column)
    assert np.array_equal(rewritten.ids, original.ids)
    assert np.array_equal(rewritten.cells, original.cells)
    assert len(rewritten.queries) == 0


def test_snapshot_with_string_ids_opens_intact(format_directory, open_index):
    path = format_directory / "snapshot"
    assert_intact(path, 39)
    index = open_index(path)
    assert len(index) == 39
    records = index.get(STRING_IDS)
    assert records.ids.tolist() == STRING_IDS[1:]
    assert records.metadata == METADATA[1:]
    assert np.array_equal(records.vectors, STRING_ID_VECTORS[1:])
    assert (index.metric, index.stats().nlist, index.stats().recall) == ("ip", 4, 0.99)
    index.insert("new", STRING_ID_VECTORS[0])
    assert len(index) == 40


@pytest.mark.parametrize("name", INDEX_NAMES)
def test_index_opens_from_its_checkpoint_without_training(
    format_directory, open_index, no_background_maintenance, caplog, name
):
    checkpoint = read_checkpoint(format_directory / name)
    with caplog.at_level(logging.WARNING, logger="shardivf"):
        index = open_index(format_directory / name)
    assert caplog.records == []
    assert np.array_equal(index.centroids(), checkpoint.centroids)
    task_counts = get_task_counts(index)
    assert task_counts["rebuild"] == task_counts["retraining"] == 0


@pytest.mark.parametrize("name", INDEX_NAMES)
def test_metadata_files_are_encoded_byte_for_byte_as_released(format_directory, name):
    loaders = {
        "settings": metadata_files.load_settings,
        "manifest": metadata_files.load_manifest,
        "checkpoint": metadata_files.load_checkpoint,
    }
    with contextlib.closing(Directory(str(format_directory / name))) as directory:
        for file_name, load_file in loaders.items():
            encoded = metadata_files.encode_metadata_file(load_file(directory))
            assert encoded == directory.read_file(file_name)


if __name__ == "__main__":
    write_all_indexes(Path(sys.argv[1]).absolute())
