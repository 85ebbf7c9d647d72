"""Deleting a substantial fraction of any batch frees space on a full disk."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.faulty_filesystem import FaultInjectingFilesystem

import shardivf
from shardivf.storage import log_segment

VECTORS = np.random.default_rng(0).random((2000, 256), np.float32)


@pytest.fixture
def filesystem(index_directory, monkeypatch, no_background_maintenance):
    filesystem = FaultInjectingFilesystem(index_directory, monkeypatch)

    def get_disk_usage(_path):
        return SimpleNamespace(free=filesystem.get_free_bytes())

    monkeypatch.setattr(log_segment, "MIN_SEGMENT_BYTES", 1 << 16)
    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)
    return filesystem


@pytest.mark.parametrize(
    "deleted_rows", [slice(0, 600), slice(1400, None), slice(0, None, 3)], ids=str
)
@pytest.mark.parametrize("id_type", [int, str])
def test_deleting_a_third_of_one_batch_frees_space(
    index_directory, filesystem, open_index, deleted_rows, id_type
):
    index = open_index(index_directory, nlist=2)
    ids = [id_type(row) for row in range(2000)]
    metadata = [{"n": row} for row in range(2000)]
    index.upsert(ids, VECTORS, metadata)
    filesystem.fill_disk()
    index.delete(ids[deleted_rows])
    index.optimize()
    index.upsert(ids[deleted_rows][:300], VECTORS[deleted_rows][:300], metadata[deleted_rows][:300])
    index.close()
    live_rows = np.setdiff1d(np.arange(2000), np.arange(2000)[deleted_rows][300:])
    records = open_index(index_directory).get(ids)
    assert np.array_equal(records.vectors, VECTORS[live_rows])
    assert records.metadata == [metadata[row] for row in live_rows]


def test_deleting_half_of_the_last_of_ten_batches_frees_space(
    index_directory, filesystem, open_index
):
    index = open_index(index_directory, nlist=2)
    for start in range(0, 4000, 400):
        index.upsert(range(start, start + 400), VECTORS[:400])
    filesystem.fill_disk()
    index.delete(range(3800, 4000))
    index.optimize()
    index.upsert(range(5000, 5050), VECTORS[:50])
    assert len(index) == 3850


def test_reserve_stays_a_small_fraction_of_a_large_batch(index_directory, open_index):
    vectors = np.ones((4096, 4096), np.float32)
    open_index(index_directory, nlist=2).upsert(range(4096), vectors)
    assert Path(index_directory, "reserve").stat().st_size < vectors.nbytes / 10


def test_large_batch_that_does_not_fit_is_rolled_back(index_directory, filesystem, open_index):
    index = open_index(index_directory, nlist=2)
    index.upsert(range(10), VECTORS[:10])
    filesystem.fill_disk()
    filesystem.capacity_bytes += VECTORS.nbytes // 2
    with pytest.raises(shardivf.StorageError, match="free some space"):
        index.upsert(range(2000), -VECTORS)
    index.upsert(range(10, 600), VECTORS[10:600])
    index.close()
    assert np.array_equal(open_index(index_directory).get(range(2000)).vectors, VECTORS[:600])


def test_optimize_raises_if_it_cannot_free_space(index_directory, filesystem, open_index):
    with shardivf.open(index_directory, nlist=2) as index:
        index.upsert(range(2000), VECTORS)
        index.delete(range(0, 2000, 2))
    Path(index_directory, "reserve").unlink()
    index = open_index(index_directory)
    filesystem.fill_disk()
    with pytest.raises(shardivf.StorageError, match="free some space"):
        index.optimize()
    filesystem.capacity_bytes = None
    index.optimize()
    log_bytes = sum(path.stat().st_size for path in Path(index_directory).glob("log-*"))
    assert log_bytes < 0.7 * VECTORS.nbytes


def test_unsplit_batch_of_an_earlier_release_gets_a_reserve_large_enough_to_compact_it(
    index_directory, filesystem, open_index, monkeypatch
):
    with monkeypatch.context() as patch, shardivf.open(index_directory, nlist=2) as index:
        patch.setattr(log_segment, "get_max_frame_bytes", lambda _: 1 << 30)
        index.upsert(range(2000), VECTORS)
    Path(index_directory, "reserve").unlink()
    index = open_index(index_directory)
    index.upsert(0, VECTORS[0])
    filesystem.fill_disk()
    index.delete(range(1000))
    index.optimize()
    index.upsert(range(500), VECTORS[:500])
    assert len(index) == 1500
