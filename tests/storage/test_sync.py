"""Syncing files and directories where `F_FULLFSYNC` exists, as on macOS."""

import contextlib
import errno
import os
import types

import pytest

from shardivf.common import filesystem


@pytest.fixture(params=["file", "directory"])
def sync_target(request, tmp_path):
    with (
        contextlib.closing(filesystem.Directory(str(tmp_path))) as directory,
        contextlib.closing(directory.create_file("a")) as file,
    ):
        yield file if request.param == "file" else directory


def simulate_macos(monkeypatch, full_sync_errno=None, fsync_errno=None):
    """Return the list that records each sync call."""
    calls = []

    def record_call(name, error_number):
        calls.append(name)
        if error_number:
            raise OSError(error_number, os.strerror(error_number))

    fake_fcntl = types.SimpleNamespace(
        F_FULLFSYNC=51, fcntl=lambda *_: record_call("full", full_sync_errno)
    )
    monkeypatch.setattr(filesystem, "fcntl", fake_fcntl)
    monkeypatch.setattr(os, "fsync", lambda _: record_call("fsync", fsync_errno))
    monkeypatch.delattr(os, "fdatasync", raising=False)
    return calls


@pytest.mark.parametrize("error_number", [None, errno.ENOTSUP, errno.EINVAL, errno.ENOTTY])
def test_full_sync_falls_back_to_fsync_only_where_it_is_unsupported(
    sync_target, monkeypatch, error_number
):
    calls = simulate_macos(monkeypatch, error_number)
    sync_target.sync()
    assert calls == (["full", "fsync"] if error_number else ["full"])


@pytest.mark.parametrize("error_number", [errno.EIO, errno.ENOSPC])
def test_failed_full_sync_is_not_retried(sync_target, monkeypatch, error_number):
    calls = simulate_macos(monkeypatch, error_number)
    with pytest.raises(OSError, match=os.strerror(error_number)):
        sync_target.sync()
    assert calls == ["full"]


def test_unsupported_sync_is_an_error_for_a_file_but_not_a_directory(sync_target, monkeypatch):
    calls = simulate_macos(monkeypatch, errno.ENOTSUP, errno.ENOTSUP)
    if isinstance(sync_target, filesystem.File):
        with pytest.raises(OSError):
            sync_target.sync()
    else:
        sync_target.sync()
    assert calls == ["full", "fsync"]
