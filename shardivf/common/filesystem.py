"""Files, directories and memory mappings.

All reads and writes of an index's data pass through this module, so tests inject faults here.
"""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
from collections.abc import Iterator
from typing import Any, ClassVar

from shardivf.errors import StorageError, translate_resource_error
from shardivf_workers.shared_memory import libc, map_file

# `Directory.replace_file` writes to the file name with this suffix before it renames.
TEMPORARY_SUFFIX = ".new"
NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UNSUPPORTED_ERRNOS = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY)
# Without MADV_DONTFORK, the mapping in a forked child would keep a removed file on the disk.
_MAPPING_ADVICE_NAMES = ("MADV_HUGEPAGE", "MADV_DONTFORK")


@contextlib.contextmanager
def translate_storage_errors(operation: str) -> Iterator[None]:
    """Turn an `OSError` into a `StorageError` that says "cannot `operation`".

    Resource exhaustion becomes an `UnavailableError` instead.
    """
    try:
        yield
    except OSError as error:
        if resource_error := translate_resource_error(error):
            raise resource_error from error
        advice = "; free some space and try again" if error.errno in NO_SPACE_ERRNOS else ""
        raise StorageError(f"cannot {operation}: {error.strerror or error}{advice}") from error


@contextlib.contextmanager
def _ignore_unsupported() -> Iterator[None]:
    """Suppress the errors with which a file system rejects an unimplemented operation."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise


def _sync_descriptor(descriptor: int, data_only: bool) -> None:
    # On macOS only F_FULLFSYNC flushes the drive's cache, and some file systems lack it.
    if hasattr(fcntl, "F_FULLFSYNC"):
        with _ignore_unsupported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    if data_only and hasattr(os, "fdatasync"):
        os.fdatasync(descriptor)
    else:
        os.fsync(descriptor)


class FileMapping:
    """A read-only memory mapping of `size_bytes` at `address`.

    Unlike `mmap.mmap`, it may extend past the end of the file, so the file can grow into it.
    """

    _open_mappings: ClassVar[set[FileMapping]] = set()

    def __init__(self, descriptor: int, size_bytes: int, path: str) -> None:
        self.address = map_file(descriptor, size_bytes, mmap.PROT_READ)
        self.size_bytes = size_bytes
        self.path = path
        for advice_name in _MAPPING_ADVICE_NAMES:
            if hasattr(mmap, advice_name):
                libc.madvise(self.address, size_bytes, getattr(mmap, advice_name))
        self._open_mappings.add(self)

    @classmethod
    def locate_address(cls, address: int) -> tuple[str, int]:
        """Return the path and file offset of `address`, which must be in an open mapping."""
        for mapping in cls._open_mappings.copy():
            offset = address - mapping.address
            if 0 <= offset < mapping.size_bytes:
                return mapping.path, offset
        raise LookupError(f"address {address:#x} is not in an open mapping")

    def get_view(self, size_bytes: int) -> memoryview:
        """Return a view of the first `size_bytes`, which is valid until `close`."""
        buffer = (ctypes.c_char * size_bytes).from_address(self.address)
        return memoryview(buffer).cast("B").toreadonly()

    def close(self) -> None:
        self._open_mappings.remove(self)
        libc.munmap(self.address, self.size_bytes)


os.register_at_fork(after_in_child=FileMapping._open_mappings.clear)


class File:
    """An open file that owns `descriptor`. If `is_durable` is false, `sync` does nothing."""

    def __init__(self, descriptor: int, path: str, is_durable: bool = True) -> None:
        self._descriptor = descriptor
        self._path = path
        self._is_durable = is_durable

    def fileno(self) -> int:
        return self._descriptor

    def get_size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self) -> bytes:
        with open(self._descriptor, "rb", closefd=False) as file:
            return file.read()

    def write(self, offset: int, data: Any) -> None:
        """Write all of the byte buffer `data` at `offset`."""
        remaining = memoryview(data)
        while remaining:
            written_bytes = os.pwrite(self._descriptor, remaining, offset)
            remaining = remaining[written_bytes:]
            offset += written_bytes

    def truncate(self, size_bytes: int) -> None:
        os.ftruncate(self._descriptor, size_bytes)

    def allocate(self, size_bytes: int) -> None:
        """Grow the file to `size_bytes`, with disk blocks allocated for every byte."""
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._descriptor, 0, size_bytes)
        else:
            current_size = self.get_size()
            self.write(current_size, bytes(size_bytes - current_size))

    def sync(self) -> None:
        """Make the contents durable. Raise `OSError` if the file has been deleted."""
        if not self._is_durable:
            return
        _sync_descriptor(self._descriptor, data_only=True)
        if not os.fstat(self._descriptor).st_nlink:
            raise OSError(errno.ENOENT, "its files were deleted while the index was open")

    def map(self, size_bytes: int) -> FileMapping:
        return FileMapping(self._descriptor, size_bytes, self._path)

    def close(self) -> None:
        os.close(self._descriptor)


class Directory:
    """An open directory. File names are resolved relative to its descriptor."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    def fileno(self) -> int:
        return self._descriptor

    def get_path(self, name: str) -> str:
        return os.path.join(self.path, name)

    def list_names(self) -> list[str]:
        return sorted(os.listdir(self._descriptor))

    def get_file_size(self, name: str) -> int:
        """Return the size in bytes, or 0 if the file does not exist."""
        with translate_storage_errors(f"read {self.get_path(name)}"):
            try:
                return os.stat(name, dir_fd=self._descriptor).st_size
            except FileNotFoundError:
                return 0

    def open_file(self, name: str, flags: int = os.O_RDWR) -> File:
        descriptor = os.open(name, flags, 0o600, dir_fd=self._descriptor)
        return File(descriptor, self.get_path(name))

    def read_file(self, name: str) -> bytes | None:
        """Return the contents, or None if the file does not exist."""
        try:
            with contextlib.closing(self.open_file(name, os.O_RDONLY)) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def create_file(self, name: str) -> File:
        """Create an empty file, replacing any existing one. The name is durable after `sync`."""
        self.remove_file(name)
        return self.open_file(name, os.O_RDWR | os.O_CREAT | os.O_EXCL)

    def replace_file(self, name: str, data: bytes) -> None:
        """Replace the contents atomically: after a crash or an error they are old or new."""
        temporary_name = name + TEMPORARY_SUFFIX
        try:
            with contextlib.closing(self.create_file(temporary_name)) as file:
                file.write(0, data)
                file.sync()
            self.rename_file(temporary_name, name)
        except OSError:
            with contextlib.suppress(OSError):
                self.remove_file(temporary_name)
            raise

    def rename_file(self, name: str, new_name: str) -> None:
        """Rename durably, replacing any file called `new_name`."""
        os.replace(name, new_name, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)
        self.sync()

    def remove_file(self, name: str) -> None:
        """Remove the file if it exists."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._descriptor)

    def sync(self) -> None:
        """Make the directory entries durable."""
        with _ignore_unsupported():  # Some network file systems cannot sync a directory.
            _sync_descriptor(self._descriptor, data_only=False)

    def close(self) -> None:
        os.close(self._descriptor)


def create_directory(path: str) -> None:
    """Durably create the absolute `path` and its missing ancestors, each with mode 0700."""
    if os.path.lexists(path):
        return
    create_directory(os.path.dirname(path))
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    sync_parent_directory(path)


def sync_parent_directory(path: str) -> None:
    """Make the directory entry of `path` durable, unless its parent is unreadable."""
    with (
        contextlib.suppress(PermissionError),
        contextlib.closing(Directory(os.path.dirname(path))) as parent,
    ):
        parent.sync()
