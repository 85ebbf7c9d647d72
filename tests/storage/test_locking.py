"""The lock on an index directory, on file systems with different support for `flock`."""

import errno
import fcntl
import os
import stat
from pathlib import Path

import pytest
from helpers.processes import start_script

import shardivf
from shardivf.common.filesystem import Directory
from shardivf.ivf.checkpoint import load_checkpoint
from shardivf.storage import metadata_files
from shardivf.storage.verification import verify_index

HOLD_INDEX_SCRIPT = """
    import sys, shardivf
    index = shardivf.open(sys.argv[1])
    print("open", flush=True)
    input()
"""


def replace_flock(monkeypatch, has_file_type, error_number):
    """Make `flock` on one file type fail with `error_number`, or do nothing if that is None."""
    original_flock = fcntl.flock

    def flock(descriptor, operation):
        mode = os.fstat(descriptor).st_mode
        if not has_file_type(mode):
            if stat.S_ISREG(mode):  # NFS locks a file only if it is open for writing.
                assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_RDWR
            original_flock(descriptor, operation)
        elif error_number:
            raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.fixture
def legacy_index(index_directory):
    """The path of an index without a lock file, as earlier versions wrote it."""
    with shardivf.open(index_directory) as index:
        index.upsert(1, [1])
    Path(index_directory, "lock").unlink()
    return Path(index_directory)


@pytest.mark.parametrize("error_number", [None, errno.EBADF, errno.ENOLCK, errno.ENOTSUP])
def test_lock_file_excludes_a_process_that_does_not_see_the_directory_lock(
    index_directory, monkeypatch, error_number
):
    replace_flock(monkeypatch, stat.S_ISDIR, error_number)
    with start_script(HOLD_INDEX_SCRIPT, index_directory) as holder:
        holder.read_line()
        inode = Path(index_directory, "lock").stat().st_ino
        with pytest.raises(shardivf.UnavailableError, match=f"process {holder.pid}"):
            shardivf.open(index_directory)
    shardivf.open(index_directory).close()
    assert Path(index_directory, "lock").stat().st_ino == inode


def test_version_that_locks_only_the_directory_is_excluded_in_both_directions(legacy_index):
    descriptor = os.open(legacy_index, os.O_RDONLY)
    with shardivf.open(legacy_index), pytest.raises(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with pytest.raises(shardivf.UnavailableError, match="another process"):
        shardivf.open(legacy_index)
    os.close(descriptor)


def test_file_system_without_file_locks_is_rejected(index_directory, monkeypatch):
    with monkeypatch.context() as patch:
        replace_flock(patch, stat.S_ISREG, errno.ENOLCK)
        with pytest.raises(shardivf.StorageError, match="supports flock"):
            shardivf.open(index_directory)
    with shardivf.open(index_directory) as index:
        assert len(index) == 0


def test_verification_and_a_rejected_open_create_no_lock_file(legacy_index, monkeypatch):
    assert verify_index(str(legacy_index), load_checkpoint).intact_count == 1
    monkeypatch.setattr(metadata_files, "FORMAT_VERSION", 0)
    with pytest.raises(shardivf.StorageError, match="upgrade shardivf"):
        shardivf.open(legacy_index)
    assert not (legacy_index / "lock").exists()


def test_lock_file_is_created_from_the_reserve_on_a_full_disk(legacy_index, monkeypatch):
    original_open_file = Directory.open_file
    reserve_path = legacy_index / "reserve"
    initial_reserve_size = reserve_path.stat().st_size

    def open_on_full_disk(directory, name, flags=os.O_RDWR):
        if flags & os.O_CREAT and reserve_path.stat().st_size >= initial_reserve_size:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_open_file(directory, name, flags)

    monkeypatch.setattr(Directory, "open_file", open_on_full_disk)
    with shardivf.open(legacy_index) as index:
        assert len(index) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="changes a directory's owner")
def test_lock_file_that_root_creates_belongs_to_the_owner_of_the_directory(legacy_index):
    os.chown(legacy_index, 54321, -1)
    shardivf.open(legacy_index).close()
    assert (legacy_index / "lock").stat().st_uid == 54321
