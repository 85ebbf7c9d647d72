"""A file system that can fail, run out of space and lose power.

It replaces the `os` module inside `shardivf.common.filesystem`, through which all file I/O of an
index passes. Real files act as the page cache. In addition, it records which data and which
directory entries have been synced.
"""

import errno
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shardivf.common import filesystem
from shardivf.storage.space_reserve import RESERVE_FILE

# A power loss keeps or loses each sector of an unsynced write independently.
SECTOR_BYTES = 512
# The functions of `os` that can fail but modify nothing. The others are methods below.
FALLIBLE_FUNCTIONS = {"listdir", "stat", "fstat", "mkdir"}
UNLIMITED_BYTES = 2**62


class FileChange(NamedTuple):
    """A write of `data` at `offset`, or a truncation to `offset` bytes if `data` is None."""

    offset: int
    data: bytes | None


@dataclass(eq=False)
class Inode:
    synced_content: bytes = b""
    unsynced_changes: list[FileChange] = field(default_factory=list)

    def compute_content(self, should_persist):
        """Return the content with each unsynced change for which `should_persist()` is true."""
        content = bytearray(self.synced_content)
        for offset, data in self.unsynced_changes:
            if data is None:
                if should_persist():
                    content = content[:offset].ljust(offset, b"\0")
                continue
            end_offset = offset + len(data)
            if should_persist():  # The new size can reach the disk without the data.
                content = content.ljust(end_offset, b"\0")
            for sector_offset in range(offset - offset % SECTOR_BYTES, end_offset, SECTOR_BYTES):
                if should_persist():
                    start = max(sector_offset, offset)
                    end = min(sector_offset + SECTOR_BYTES, end_offset)
                    content = content.ljust(end, b"\0")
                    content[start:end] = data[start - offset : end - offset]
        return bytes(content)


class DirectoryChange(NamedTuple):
    """A rename. `old_name` is None for a new file, and `new_name` is None for a removal."""

    old_name: str | None
    new_name: str | None
    inode: Inode | None


def persist_always():
    return True


def create_os_error(error_number):
    return OSError(error_number, os.strerror(error_number))


class FaultInjectingFilesystem:
    """Simulates the disk under `directory`. In any other directory, syncs do nothing.

    A test may assign `should_fail(operation_number)`, which makes an operation raise EIO;
    `capacity_bytes`, which limits the total size of the files; and `on_change()`, which is called
    after every modification and every sync.
    """

    def __init__(self, directory, monkeypatch):
        self.operation_count = 0
        self.capacity_bytes = None
        self.should_fail = lambda operation_number: False
        self.on_change = lambda: None
        self._directory = Path(directory)
        self._inodes_by_number = {}
        self._synced_entries = {}
        self._unsynced_directory_changes = []
        self._tracked_descriptors = set()
        monkeypatch.setattr(filesystem, "os", self)
        monkeypatch.setattr(filesystem.File, "map", self._make_fallible(filesystem.File.map))

    def get_free_bytes(self):
        if self.capacity_bytes is None:
            return UNLIMITED_BYTES
        return max(self.capacity_bytes - self._get_used_bytes(), 0)

    def fill_disk(self):
        """Reduce the capacity to the current size of the files."""
        self.capacity_bytes = self._get_used_bytes()

    def simulate_power_loss(self, should_persist):
        """Return the content by file name that a power loss at this moment would leave.

        `should_persist()` is called for each unsynced directory change, size change and sector.
        """
        return {
            name: b"\0" if name == RESERVE_FILE else inode.compute_content(should_persist)
            for name, inode in self._compute_entries(should_persist).items()
        }

    # The following methods replace functions of `os`.

    def __getattr__(self, name):
        attribute = getattr(os, name)
        if name == "posix_fallocate":
            return self._allocate_file
        if name in FALLIBLE_FUNCTIONS:
            return self._make_fallible(attribute)
        return attribute

    def open(self, name, flags, *arguments, dir_fd=None):
        self._start_operation()
        descriptor = os.open(name, flags, *arguments, dir_fd=dir_fd)
        self._tracked_descriptors.discard(descriptor)
        if dir_fd in self._tracked_descriptors or Path(name) == self._directory:
            self._tracked_descriptors.add(descriptor)
            if flags & os.O_CREAT:
                inode = Inode()
                self._inodes_by_number[os.fstat(descriptor).st_ino] = inode
                self._record_directory_change(DirectoryChange(None, name, inode))
        return descriptor

    def replace(self, old_name, new_name, src_dir_fd, dst_dir_fd):
        self._start_operation()
        os.replace(old_name, new_name, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
        if src_dir_fd in self._tracked_descriptors:
            inode = self._inodes_by_number[(self._directory / new_name).stat().st_ino]
            self._record_directory_change(DirectoryChange(old_name, new_name, inode))

    def unlink(self, name, dir_fd):
        self._start_operation()
        os.unlink(name, dir_fd=dir_fd)
        if dir_fd in self._tracked_descriptors:
            self._record_directory_change(DirectoryChange(name, None, None))

    def pwrite(self, descriptor, data, offset):
        self._start_operation()
        data = bytes(data)
        if descriptor in self._tracked_descriptors:
            data = data[: self._get_max_file_size(descriptor) - offset]
            if not data:
                raise create_os_error(errno.ENOSPC)
        written_bytes = os.pwrite(descriptor, data, offset)
        self._record_file_change(descriptor, FileChange(offset, data))
        return written_bytes

    def ftruncate(self, descriptor, size_bytes):
        self._start_operation()
        is_tracked = descriptor in self._tracked_descriptors
        if is_tracked and size_bytes > self._get_max_file_size(descriptor):
            raise create_os_error(errno.ENOSPC)
        os.ftruncate(descriptor, size_bytes)
        self._record_file_change(descriptor, FileChange(size_bytes, None))

    def fsync(self, descriptor):
        if descriptor not in self._tracked_descriptors:
            self._start_operation()
            return
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            self._start_operation()
            self._synced_entries = self._compute_entries(persist_always)
            self._unsynced_directory_changes = []
        else:
            inode = self._get_inode(descriptor)
            content = inode.compute_content(persist_always)
            # As in Linux, a failed sync discards the changes, and the next does not retry them.
            inode.unsynced_changes = []
            self._start_operation()
            inode.synced_content = content
        self.on_change()

    fdatasync = fsync

    def _allocate_file(self, descriptor, offset, size_bytes):
        self.ftruncate(descriptor, offset + size_bytes)

    def _start_operation(self):
        self.operation_count += 1
        if self.should_fail(self.operation_count):
            raise create_os_error(errno.EIO)

    def _make_fallible(self, function):
        def call_function(*arguments, **options):
            self._start_operation()
            return function(*arguments, **options)

        return call_function

    def _get_inode(self, descriptor):
        return self._inodes_by_number[os.fstat(descriptor).st_ino]

    def _get_used_bytes(self):
        return sum(path.stat().st_size for path in self._directory.iterdir())

    def _get_max_file_size(self, descriptor):
        return os.fstat(descriptor).st_size + self.get_free_bytes()

    def _record_directory_change(self, change):
        self._unsynced_directory_changes.append(change)
        self.on_change()

    def _record_file_change(self, descriptor, change):
        if descriptor in self._tracked_descriptors:
            self._get_inode(descriptor).unsynced_changes.append(change)
            self.on_change()

    def _compute_entries(self, should_persist):
        """Return the inodes by name, with each unsynced change for which `should_persist()`."""
        entries = dict(self._synced_entries)
        for change in self._unsynced_directory_changes:
            if should_persist():
                entries.pop(change.old_name, None)
                if change.new_name:
                    entries[change.new_name] = change.inode
        return entries
