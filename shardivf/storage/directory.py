"""The data directory of an open index: locked on disk, or temporary."""

import contextlib
import os
import tempfile
from collections.abc import Callable

from shardivf.common import owner_file
from shardivf.common.filesystem import (
    Directory,
    File,
    create_directory,
    sync_parent_directory,
    translate_storage_errors,
)
from shardivf.common.owner_file import OWNER_FILE, SocketDirectory
from shardivf.storage.directory_lock import lock_directory, unlock_directory


class DataDirectory(Directory):
    """An index directory, created if it is missing, and locked by this process until `close`.

    A server passes `start_listening`, which is called once `owner.json` names its sockets.

    Attributes:
        identity: The result of `owner_file.get_directory_identity`.
        sockets: The private directory for the sockets of the server and the workers.
    """

    def __init__(
        self, path: str, start_listening: Callable[[SocketDirectory], None] | None = None
    ) -> None:
        with (
            translate_storage_errors(f"open the directory {path}"),
            contextlib.ExitStack() as cleanup,
        ):
            create_directory(path)
            super().__init__(path)
            cleanup.callback(super().close)
            self._lock_file = lock_directory(self)
            cleanup.callback(self._lock_file.close)
            # A killed owner may have left directory entries that exist only in the page cache.
            sync_parent_directory(path)
            self.sync()
            self.identity = owner_file.get_directory_identity(path)
            self.sockets = SocketDirectory()
            self._start_listening = start_listening
            self._has_owner_file = False
            cleanup.pop_all()

    def write_owner_file(self) -> None:
        """Remove the sockets of a killed owner, and write `owner.json`. Later calls do nothing.

        No socket may be created before this call, since nothing would remove it after a crash.
        """
        if self._has_owner_file:
            return
        is_serving = self._start_listening is not None
        owner_file.remove_stale_sockets(self.path)
        owner_file.remove_socket_directory(self.fileno())
        if is_serving:
            self.sockets.index_socket = owner_file.create_socket_directory(self.path)
        with contextlib.closing(self.create_file(OWNER_FILE)) as file:
            file.write(0, owner_file.encode_owner_info(self.path, self.sockets, is_serving))
        self._has_owner_file = True
        if self._start_listening is not None:
            self._start_listening(self.sockets)

    def close(self) -> None:
        """Remove `owner.json` and the sockets, and release the lock."""
        if self._has_owner_file:
            with contextlib.suppress(OSError):
                self.remove_file(OWNER_FILE)
            owner_file.remove_socket_directory(self.fileno())
        self.sockets.remove()
        unlock_directory(self, self._lock_file)
        self._close_descriptors()

    def release_after_fork(self) -> None:
        """Close a forked child's descriptors. The parent keeps its lock and its files."""
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        self._lock_file.close()
        super().close()


class TemporaryDataDirectory(DataDirectory):
    """The directory for `open(None)`. Its files are anonymous, so none outlives the process."""

    def __init__(self) -> None:
        self.path = tempfile.gettempdir()
        self.identity = None
        self.sockets = SocketDirectory()
        self._descriptors_by_name: dict[str, int] = {}

    def write_owner_file(self) -> None:
        """Do nothing, because no other process can open this directory."""

    def list_names(self) -> list[str]:
        return sorted(self._descriptors_by_name)

    def get_file_size(self, name: str) -> int:
        try:
            return os.fstat(self._descriptors_by_name[name]).st_size
        except KeyError, OSError:  # Another thread may be replacing the file.
            return 0

    def open_file(self, name: str, flags: int = os.O_RDWR) -> File:
        if flags & os.O_CREAT:
            with tempfile.TemporaryFile() as file:
                self._descriptors_by_name[name] = os.dup(file.fileno())
        if name not in self._descriptors_by_name:
            raise FileNotFoundError(name)
        descriptor = self._descriptors_by_name[name]
        os.lseek(descriptor, 0, os.SEEK_SET)
        return File(os.dup(descriptor), self.get_path(name), is_durable=False)

    def rename_file(self, name: str, new_name: str) -> None:
        self.remove_file(new_name)
        self._descriptors_by_name[new_name] = self._descriptors_by_name.pop(name)

    def remove_file(self, name: str) -> None:
        if name in self._descriptors_by_name:
            os.close(self._descriptors_by_name.pop(name))

    def sync(self) -> None:
        """Do nothing, because the files are not durable."""

    def close(self) -> None:
        self.sockets.remove()
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        for name in self.list_names():
            self.remove_file(name)
