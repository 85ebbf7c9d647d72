"""The indexes that this process has open. All handles on one directory share one of them."""

import os
import weakref
from dataclasses import dataclass

from shardivf.collection.recovery import CollectionSupervisor
from shardivf.common.locks import Lock
from shardivf.common.owner_file import get_directory_identity
from shardivf.model.options import Options
from shardivf.storage.directory import DataDirectory, TemporaryDataDirectory


@dataclass
class _Entry:
    path_lock: Lock  # Held while the index opens or closes.
    handle_count: int = 1  # 0 while it closes.


class Catalog:
    """Reference counts of open indexes. Opening or closing one never blocks another."""

    def __init__(self) -> None:
        self._lock = Lock()  # Guards the two dictionaries, and is never held for long.
        self._entries: dict[CollectionSupervisor, _Entry] = {}
        self._path_locks = weakref.WeakValueDictionary[str, Lock]()

    def acquire(self, path: str | None, options: Options, timeout: float) -> CollectionSupervisor:
        """Open the index at `path`, or a temporary one for None. The caller must `release` it.

        If the index is already open, it is shared, and `options` are applied to it.
        """
        path_lock = self._get_path_lock(path)
        with path_lock:
            supervisor = self._add_handle(path) if path else None
            if supervisor is None:
                directory = TemporaryDataDirectory() if path is None else DataDirectory(path)
                supervisor = CollectionSupervisor(directory, options, timeout)
                with self._lock:
                    self._entries[supervisor] = _Entry(path_lock)
                return supervisor
        try:
            supervisor.collection.apply_options(options, timeout)
        except BaseException:
            self.release(supervisor)
            raise
        return supervisor

    def _get_path_lock(self, path: str | None) -> Lock:
        if path is None:
            return Lock()
        real_path = os.path.realpath(path)
        with self._lock:
            return self._path_locks.setdefault(real_path, Lock())

    def _add_handle(self, path: str) -> CollectionSupervisor | None:
        """Count another handle on the index at `path`, and return it. None if it is not open."""
        identity = get_directory_identity(path)
        if identity is None:
            return None
        with self._lock:
            for supervisor, entry in self._entries.items():
                if entry.handle_count and supervisor.directory.identity == identity:
                    entry.handle_count += 1
                    return supervisor
        return None

    def release(self, supervisor: CollectionSupervisor, all_handles: bool = False) -> None:
        """Drop one handle, or all, and close the index when none is left."""
        entry = self._entries.get(supervisor)
        if entry is None:
            return
        with entry.path_lock:
            with self._lock:
                if not entry.handle_count:
                    return
                entry.handle_count = 0 if all_handles else entry.handle_count - 1
                if entry.handle_count:
                    return
            try:
                supervisor.close()
            finally:
                with self._lock:
                    del self._entries[supervisor]

    def close_all(self) -> None:
        """Close every index, and wait for those that other threads are closing."""
        with self._lock:
            supervisors = list(self._entries)
        for supervisor in supervisors:
            self.release(supervisor, all_handles=True)

    def release_after_fork(self) -> None:
        """In a forked child: make the parent's indexes unusable, and start with none."""
        entries = self._entries
        self._lock = Lock()
        self._entries = {}
        self._path_locks = weakref.WeakValueDictionary()
        for supervisor, entry in entries.items():
            if entry.handle_count:
                supervisor.release_after_fork()


default_catalog = Catalog()
os.register_at_fork(after_in_child=default_catalog.release_after_fork)
