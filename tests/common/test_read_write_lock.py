"""The fairness of the read-write lock."""

import threading

import pytest
from helpers.processes import wait_until

import shardivf
from shardivf.common.locks import Lock, ReadWriteLock


def test_waiting_reader_enters_before_next_writer():
    lock = ReadWriteLock()
    events = []

    def run_reader():
        reader = Lock()
        with reader:
            lock.acquire_read(reader, timeout=10)
            events.append("read")

    reader_thread = threading.Thread(target=run_reader)
    with lock.lock_for_writing():
        reader_thread.start()
        wait_until(lambda: lock._waiting_readers)
        with pytest.raises(shardivf.UnavailableError):
            lock.acquire_read(Lock(), timeout=0.01)
        events.append("first write")
    with lock.lock_for_writing():
        events.append("second write")
    reader_thread.join()
    assert events == ["first write", "read", "second write"]
