"""The exclusive lock on an index directory."""

import contextlib
import fcntl
import os
from functools import partial

from shardivf.common.filesystem import Directory, File
from shardivf.common.owner_file import LOCK_FILE, describe_lock_holder
from shardivf.errors import StorageError, UnavailableError
from shardivf.storage.metadata_files import has_index, load_settings
from shardivf.storage.space_reserve import SpaceReserve


def lock_directory(directory: Directory) -> File:
    """Lock the directory and its lock file, and return that file. Closing both releases the locks.

    Only the lock on a regular file that is open for writing is visible to other NFS hosts. The lock
    on the directory excludes versions that have no lock file, where the file system supports it.
    The lock file is never removed, since two processes could then lock different inodes.

    Raises `UnavailableError` if another process holds either lock.
    """
    with contextlib.suppress(OSError):
        _acquire_lock(directory.fileno(), directory.path)
    lock_file = _open_lock_file(directory)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(lock_file.close)
        try:
            _acquire_lock(lock_file.fileno(), directory.path)
        except OSError as error:
            raise StorageError(
                f"cannot lock {directory.get_path(LOCK_FILE)}: {error.strerror}; "
                "an index needs a file system that supports flock"
            ) from error
        cleanup.pop_all()
    return lock_file


def unlock_directory(directory: Directory, lock_file: File) -> None:
    """Release both locks, even if a child that was just forked still shares the descriptors."""
    for descriptor in (lock_file.fileno(), directory.fileno()):
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def _acquire_lock(descriptor: int, index_directory: str) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError, PermissionError:  # SMB reports a conflicting lock as EACCES.
        raise UnavailableError(describe_lock_holder(index_directory)) from None


def _open_lock_file(directory: Directory) -> File:
    with contextlib.suppress(FileNotFoundError):
        return directory.open_file(LOCK_FILE)
    # These raise for unrelated files and for a newer format, and such a directory must not change.
    if has_index(directory):
        load_settings(directory)
    create_lock_file = partial(directory.open_file, LOCK_FILE, os.O_RDWR | os.O_CREAT)
    lock_file = SpaceReserve(directory).retry_with_reserved_space(create_lock_file)
    if os.geteuid() == 0:  # The directory's owner must still be able to open the file.
        with contextlib.suppress(OSError):
            os.fchown(lock_file.fileno(), os.fstat(directory.fileno()).st_uid, -1)
    return lock_file
