"""Detection and salvage of flipped bits, truncation and deletion in each type of file."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from helpers.datasets import find_nearest, make_clustered_vectors
from helpers.index_files import flip_bits, read_files
from helpers.internals import get_collection, get_ivf_index
from helpers.maintenance import run_rebalance_plan
from helpers.processes import PythonProcess, wait_until

import shardivf
from shardivf.common.filesystem import Directory
from shardivf.ivf import rebalancer
from shardivf.ivf.checkpoint import load_checkpoint
from shardivf.ivf.rebalance_policy import RebalancePlan
from shardivf.storage import log_segment, metadata_files
from shardivf.storage.verification import VerificationReport, verify_index

ROW_COUNT = 60
VECTORS = make_clustered_vectors(ROW_COUNT, 40)
IDS = [f"record {row}" for row in range(ROW_COUNT)]
METADATA = [{"text": f"text {row:03d}"} for row in range(ROW_COUNT)]
FIRST_SEGMENT, MIDDLE_SEGMENT, LAST_SEGMENT = map(log_segment.get_segment_name, range(3))

CORRUPTIONS = {
    "first byte": lambda path: flip_bits(path, 0),
    "twentieth byte": lambda path: flip_bits(path, 20),
    "middle byte": lambda path: flip_bits(path, path.stat().st_size // 2),
    "last byte": lambda path: flip_bits(path, -1),
    "truncated by a byte": lambda path: os.truncate(path, path.stat().st_size - 1),
    "truncated to half": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "deleted": Path.unlink,
}


@pytest.fixture
def closed_index(index_directory, monkeypatch):
    """The path of a closed index with three segments, each with two frames of ten records."""
    monkeypatch.setattr(log_segment, "MIN_SEGMENT_BYTES", 5000)
    with shardivf.open(index_directory, metric="cosine", nlist=3) as index:
        for start in range(0, ROW_COUNT, 10):
            batch = slice(start, start + 10)
            index.upsert(IDS[batch], VECTORS[batch], METADATA[batch])
    assert sorted(os.listdir(index_directory)) == [
        "checkpoint",
        "lock",
        FIRST_SEGMENT,
        MIDDLE_SEGMENT,
        LAST_SEGMENT,
        "manifest",
        "reserve",
        "settings",
    ]
    return Path(index_directory)


def verify_directory(directory, salvage_path=None):
    return verify_index(str(directory), load_checkpoint, salvage_path and str(salvage_path))


def read_verified_ids(directory):
    """Return the ids in the index, after asserting that each record is as it was written."""
    with shardivf.open(directory) as index:
        records = index.get(IDS)
        assert index.metric == "cosine"
        assert len(index) == len(records)
    rows = [IDS.index(record_id) for record_id in records.ids]
    assert np.array_equal(records.vectors, VECTORS[rows])
    assert records.metadata == [METADATA[row] for row in rows]
    return records.ids.tolist()


def corrupt_content(directory, content):
    """Flip a bit where `content` last occurs in a segment, and return that offset."""
    for path in directory.glob("log-*"):
        offset = path.read_bytes().rfind(content)
        if offset >= 0:
            flip_bits(path, offset)
            return offset
    raise AssertionError(f"no segment contains {content!r}")


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    "file_name", [FIRST_SEGMENT, MIDDLE_SEGMENT, LAST_SEGMENT, "settings", "manifest"]
)
def test_corrupt_required_file_is_reported_and_other_records_are_salvaged(
    closed_index, tmp_path, file_name, corruption
):
    salvage_path = tmp_path / "salvaged"
    CORRUPTIONS[corruption](closed_index / file_name)
    original_files = read_files(closed_index)
    with pytest.raises(shardivf.CorruptionError, match=rf"{file_name} .* at offset \d+;"):
        shardivf.open(closed_index)
    report = verify_directory(closed_index, salvage_path)
    assert read_files(closed_index) == original_files
    assert {site.path for site in report.corruption_sites} == {str(closed_index / file_name)}
    salvaged_ids = read_verified_ids(salvage_path)
    min_intact_count = ROW_COUNT - 20 if file_name.startswith("log") else ROW_COUNT
    assert len(salvaged_ids) == report.intact_count >= min_intact_count
    if report.is_certain:
        assert len(salvaged_ids) + len(report.lost_ids) == ROW_COUNT
    assert not verify_directory(salvage_path).corruption_sites


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("file_name", ["checkpoint", "reserve"])
def test_corrupt_derived_file_loses_no_record(closed_index, file_name, corruption):
    CORRUPTIONS[corruption](closed_index / file_name)
    assert not verify_directory(closed_index).corruption_sites
    assert read_verified_ids(closed_index) == IDS
    assert verify_directory(closed_index) == VerificationReport(intact_count=ROW_COUNT)


@pytest.mark.parametrize("corruption", ["last byte", "emptied", "deleted"])
def test_corrupt_last_segment_is_detected_without_the_checkpoint(closed_index, corruption):
    (closed_index / "checkpoint").unlink()
    CORRUPTIONS[corruption](closed_index / LAST_SEGMENT)
    with pytest.raises(shardivf.CorruptionError, match=LAST_SEGMENT):
        shardivf.open(closed_index)


def test_corrupt_last_frame_is_detected_after_a_crash_once_the_manifest_counts_it(
    index_directory, tmp_path, open_index
):
    open_index(index_directory).upsert(1, [1])
    with contextlib.closing(Directory(index_directory)) as directory:
        wait_until(lambda: metadata_files.load_manifest(directory).frame_count == 1)
    crashed_index = shutil.copytree(index_directory, tmp_path / "crashed")
    flip_bits(crashed_index / FIRST_SEGMENT, 128)
    with pytest.raises(shardivf.CorruptionError, match="offset 0"):
        shardivf.open(crashed_index)


def test_salvage_loses_only_corrupt_records_and_restores_no_older_version(closed_index, tmp_path):
    with shardivf.open(closed_index) as index:
        index.upsert(IDS[7], -VECTORS[7])
    for content in ((-VECTORS[7]).tobytes(), VECTORS[25].tobytes(), b"text 044"):
        corrupt_content(closed_index, content)
    report = verify_directory(closed_index, tmp_path / "salvaged")
    assert report.lost_ids == [IDS[25], None, IDS[7]]
    assert report.is_certain is True
    expected_ids = [IDS[row] for row in range(ROW_COUNT) if row not in (7, 25, 44)]
    assert read_verified_ids(tmp_path / "salvaged") == expected_ids


READS = {
    "vector": lambda index, _: index.get(IDS[25]),
    "metadata": lambda index, _: index.get(IDS[44], with_vectors=False),
    "one query": lambda index, _: index.search(VECTORS[25], 1, nprobe=1),
    "batch": lambda index, _: index.search(VECTORS[24:26], 1),
    "exact": lambda index, _: index.search(VECTORS[25], 1, exact=True),
    "string id": lambda index, _: index.get(IDS[45], with_vectors=False),
    "filter": lambda index, _: index.count({"text": "text 044"}),
    "snapshot": lambda index, path: index.snapshot(path),
}


@pytest.mark.parametrize("read_name", READS)
def test_corruption_of_an_open_index_is_detected_when_the_record_is_read(
    closed_index, tmp_path, open_index, read_name
):
    index = open_index(closed_index)
    vector_offset = corrupt_content(closed_index, VECTORS[25].tobytes())
    corrupt_content(closed_index, b"text 044")
    corrupt_content(closed_index, b"record 45")
    expected_message = rf"{MIDDLE_SEGMENT} .* offset {vector_offset};|{LAST_SEGMENT}"
    with pytest.raises(shardivf.CorruptionError, match=expected_message):
        READS[read_name](index, tmp_path / "copy")
    assert np.array_equal(index.get(IDS[0]).vectors[0], VECTORS[0])
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("plan_field", ["split_cells", "merge_cells", "recenter_cells"])
def test_rebalance_that_reads_a_corrupt_vector_is_rolled_back(
    closed_index, open_index, no_background_maintenance, plan_field
):
    index = open_index(closed_index)
    original_centroids = index.centroids()
    rows = get_collection(index).store.table.find_rows_by_user_id(np.array(IDS, object))
    record_cells = get_ivf_index(index).row_cells[rows, 0]
    largest_cell = np.bincount(record_cells).argmax(keepdims=True).astype(np.int32)
    is_in_cell = record_cells == largest_cell
    index.delete([IDS[row] for row in np.flatnonzero(is_in_cell)[:3]])
    # A merge reads the vectors of the cell. The others read the corrupt one as a held-out record.
    is_candidate = is_in_cell if plan_field == "merge_cells" else ~is_in_cell
    corrupt_id = np.flatnonzero(is_candidate)[-1]
    corrupt_content(closed_index, VECTORS[corrupt_id].tobytes())
    child_counts = np.int32([2] if plan_field == "split_cells" else [])
    plan = RebalancePlan(**{plan_field: largest_cell}, child_counts=child_counts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rebalancer, "is_held_out", lambda ids, _: ids == corrupt_id)
        with pytest.raises(shardivf.CorruptionError):
            run_rebalance_plan(index, plan)

    previous_sizes = index.stats().cell_sizes
    new_vectors = make_clustered_vectors(300, 40, seed=1)
    index.upsert([f"other {row}" for row in range(300)], new_vectors)
    assert np.array_equal(index.centroids(), original_centroids)
    expected_cells = find_nearest("cosine", new_vectors, original_centroids, 1)[:, 0]
    assert np.array_equal(index.stats().cell_sizes - previous_sizes, np.bincount(expected_cells))


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"cells": np.full((ROW_COUNT, 1), 3, np.int32)},
        {"cells": np.zeros((ROW_COUNT, 2), np.int32)},
        {"cells": np.zeros((ROW_COUNT - 1, 1), np.int32)},
        {"centroids": np.ones((3, 41), np.float32)},
        {"centroids": np.full((3, 40), 1e30, np.float32)},
        {"parameters": {"copies": 9}},
        {"cell_counters": {"alive": np.zeros(3, np.float32)}},
        {"recall_model": [[4.0, 0.0, 2.0], 1.0, 1.0, [1.0], [-5], [0.1], [[0.1] * 12]]},
    ],
)
def test_invalid_checkpoint_with_a_correct_checksum_is_not_used(closed_index, invalid_fields):
    with contextlib.closing(Directory(str(closed_index))) as directory:
        checkpoint = metadata_files.load_checkpoint(directory)
        invalid_checkpoint = msgspec.structs.replace(checkpoint, **invalid_fields)
        metadata_files.save_metadata_file(directory, invalid_checkpoint)
    with shardivf.open(closed_index) as index:
        assert index.search(VECTORS, 1, nprobe=3).ids[:, 0].tolist() == IDS
        assert index.stats().cell_sizes.sum() == ROW_COUNT
        assert index.centroids().shape == (3, 40)


def run_check_command(*arguments):
    """Return the standard output and the exit status. Nothing may go to standard error."""
    with PythonProcess("-m", "shardivf", "check", *arguments) as process:
        stdout, stderr = process.communicate()
    assert stderr == ""
    return stdout, process.returncode


def test_check_command_lists_lost_records_and_fails_unless_it_salvages(closed_index, tmp_path):
    corrupt_content(closed_index, VECTORS[25].tobytes())
    stdout, exit_status = run_check_command(closed_index)
    assert MIDDLE_SEGMENT in stdout
    assert "Lost: 1 record: 'record 25'" in stdout
    assert exit_status == 1

    salvage_path = tmp_path / "salvaged"
    stdout, exit_status = run_check_command(closed_index, "--salvage", salvage_path, "--json")
    assert json.loads(stdout)["lost_ids"] == ["record 25"]
    assert exit_status == 0
    assert len(read_verified_ids(salvage_path)) == ROW_COUNT - 1
