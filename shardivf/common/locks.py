"""Locks that stay usable when Ctrl-C interrupts a caller's thread."""

import _thread
import contextlib
from collections.abc import Iterator

from shardivf.errors import UnavailableError


class Lock(_thread.RLock):  # type: ignore[misc]
    """A lock that `KeyboardInterrupt` cannot leave held by a `with` statement.

    Python 3.14 may run a signal handler between a plain lock's `__enter__` and the block (CPython
    issue 148874). A thread must not acquire this lock twice.
    """

    def __enter__(self) -> None:  # type: ignore[override]
        try:
            self.acquire()
        except BaseException:
            # RuntimeError means that the interrupt came before the lock was acquired.
            with contextlib.suppress(RuntimeError):
                self.release()
            raise


class ReadWriteLock:
    """A phase-fair lock for many readers or one writer.

    A waiting writer blocks new readers, and those readers all enter before the next writer.

    Each reader is represented by a new `Lock`, which it holds in a `with` statement for as long as
    it reads. The writer waits by acquiring those locks, so an interrupted reader cannot block it:

        with (reader := Lock()):
            lock.acquire_read(reader, timeout)
            ...
        lock.discard_reader(reader)
    """

    def __init__(self) -> None:
        self._mutex = Lock()
        self._active_readers: set[Lock] = set()
        # Each waiting reader blocks on a lock that the writer releases.
        self._waiting_readers: dict[Lock, _thread.LockType] = {}
        self.has_writer = False  # Whether a writer holds the lock or waits for it.

    def acquire_read(self, reader: Lock, timeout: float) -> None:
        """Wait until no writer holds or awaits the lock. The caller must hold `reader`.

        Raises `UnavailableError` after `timeout` seconds.
        """
        with self._mutex:
            if not self.has_writer:
                self._active_readers.add(reader)
                return
            wakeup = _thread.allocate_lock()
            wakeup.acquire()
            self._waiting_readers[reader] = wakeup
        if not wakeup.acquire(timeout=timeout):
            raise UnavailableError(
                f"timed out waiting for the read lock (timeout={timeout:g} s); "
                "a write is in progress"
            )

    def discard_reader(self, reader: Lock) -> None:
        """Free the memory of a finished reader. The next writer would do so too."""
        self._active_readers.discard(reader)

    @contextlib.contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """Exclude all readers. Only one thread at a time may call this."""
        with self._mutex:
            self.has_writer = True
        for reader in self._active_readers.copy():
            with reader:
                pass
        try:
            yield
        finally:
            with self._mutex:
                admitted_readers = self._waiting_readers
                self._waiting_readers = {}
                self._active_readers = set(admitted_readers)
                self.has_writer = False
            for wakeup in admitted_readers.values():
                wakeup.release()
