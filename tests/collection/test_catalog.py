"""Opening and closing one index waits only for other handles of the same directory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers.internals import get_supervisor

import shardivf
from shardivf.collection.collection import Collection


def pause_first_call(monkeypatch, method_name):
    """Pause the first call of a `Collection` method. Return the events: paused, may resume."""
    method = getattr(Collection, method_name)
    is_paused = threading.Event()
    may_resume = threading.Event()

    def pause_once(*arguments):
        if not is_paused.is_set():
            is_paused.set()
            may_resume.wait(60)
        method(*arguments)

    monkeypatch.setattr(Collection, method_name, pause_once)
    return is_paused, may_resume


@pytest.mark.parametrize("method_name", ["__init__", "close"])
def test_slow_open_or_close_does_not_block_another_index(tmp_path, monkeypatch, method_name):
    def write_record(directory):
        with shardivf.open(directory) as index:
            index.upsert(1, [1.0])
            return len(index)

    is_paused, may_resume = pause_first_call(monkeypatch, method_name)
    with ThreadPoolExecutor(2) as pool:
        slow_write = pool.submit(write_record, tmp_path / "slow")
        try:
            assert is_paused.wait(30)
            assert pool.submit(write_record, tmp_path / "other").result(30) == 1
            assert not slow_write.done()
        finally:
            may_resume.set()
        assert slow_write.result() == 1


def test_concurrent_opens_of_a_new_directory_share_one_index(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    paths = [tmp_path / "index", tmp_path / "link" / "index"] * 4
    with ThreadPoolExecutor(len(paths)) as pool:
        handles = list(pool.map(shardivf.open, paths))
    supervisors = {get_supervisor(handle) for handle in handles}
    for handle in handles:
        handle.close()
    assert len(supervisors) == 1
