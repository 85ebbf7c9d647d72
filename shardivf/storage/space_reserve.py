"""Preallocated disk space that lets deletes and log compaction proceed on a full disk."""

import contextlib
from collections.abc import Callable

from shardivf.common.filesystem import NO_SPACE_ERRNOS, Directory

RESERVE_FILE = "reserve"
# Released in addition to the size of a write, for a manifest and for file system metadata.
HEADROOM_BYTES = 32 << 10
# The reserve is shrunk if it exceeds this ratio of its minimum size.
MAX_SIZE_RATIO = 1.5
# A resized reserve has this ratio of its minimum size, so that a growing log does not cause a
# resize at every write.
TARGET_SIZE_RATIO = 1.125


class SpaceReserve:
    """A file without contents that is shrunk to free disk space. It is not thread-safe."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._size_bytes = directory.get_file_size(RESERVE_FILE)

    def ensure_size(self, min_bytes: int) -> None:
        """Keep the reserve between 1 and `MAX_SIZE_RATIO` times `min_bytes`."""
        if not min_bytes <= self._size_bytes <= min_bytes * MAX_SIZE_RATIO:
            self._resize_file(int(min_bytes * TARGET_SIZE_RATIO))

    def retry_with_reserved_space[Result](
        self, operation: Callable[[], Result], required_bytes: int = 0, retained_bytes: int = 0
    ) -> Result:
        """Call `operation`. If the disk is full, shrink the reserve and call it once more.

        The reserve shrinks by `required_bytes + HEADROOM_BYTES`, but not below `retained_bytes`.
        """
        try:
            return operation()
        except OSError as error:
            if error.errno not in NO_SPACE_ERRNOS or self._size_bytes <= retained_bytes:
                raise
        self._resize_file(max(self._size_bytes - required_bytes - HEADROOM_BYTES, retained_bytes))
        return operation()

    def _resize_file(self, size_bytes: int) -> None:
        if self._directory.get_file_size(RESERVE_FILE) > 0:
            file = self._directory.open_file(RESERVE_FILE)
        else:
            file = self._directory.create_file(RESERVE_FILE)
        with contextlib.closing(file):
            try:
                if size_bytes > file.get_size():
                    file.allocate(size_bytes)
                else:
                    file.truncate(size_bytes)
                    file.sync()  # Some file systems reuse freed blocks only after a sync.
            finally:
                self._size_bytes = file.get_size()
