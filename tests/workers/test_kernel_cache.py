"""The kernel cache loads only intact, trusted entries, and writes new ones atomically."""

import errno
import os
import tempfile

import pytest

from shardivf_workers import kernel_cache
from shardivf_workers.kernel_cache import KernelCache

PAYLOAD = bytes(range(256)) * 4
OTHER_USER_ID = 54321
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="changes the user or a file's owner")


def write_entry(payload=PAYLOAD, entry_name="entry"):
    cache = KernelCache("build")
    with cache.lock_for_writing():
        cache.write_entry(entry_name, payload)


def read_entry(entry_name="entry"):
    return KernelCache("build").read_entry(entry_name)


@pytest.fixture
def entry_path(short_temporary_directory, monkeypatch):
    """The path of an intact entry in the configured cache directory."""
    short_temporary_directory.chmod(0o1777)
    cache_directory = short_temporary_directory / "cache"
    monkeypatch.setattr(kernel_cache, "get_configured_directory", lambda: cache_directory)
    monkeypatch.setattr(kernel_cache, "_writable_directory", None)
    monkeypatch.setattr(tempfile, "tempdir", str(short_temporary_directory))
    previous_umask = os.umask(0o022)
    write_entry()
    os.umask(previous_umask)
    assert read_entry() == PAYLOAD
    return cache_directory / "build/entry"


def test_truncated_or_bit_flipped_entry_is_a_miss_until_it_is_rewritten(entry_path):
    content = entry_path.read_bytes()
    for offset in range(0, len(content), 8):
        flipped = bytearray(content)
        flipped[offset] ^= 1
        for corrupt_content in (content[:offset], flipped):
            entry_path.write_bytes(corrupt_content)
            assert read_entry() is None
    write_entry()
    assert read_entry() == PAYLOAD


def test_entry_under_another_name_is_a_miss(entry_path):
    entry_path.rename(entry_path.with_name("other"))
    assert read_entry("other") is None


@pytest.mark.parametrize("level", range(3), ids=["file", "build directory", "cache directory"])
@pytest.mark.parametrize("change", ["group", "world", pytest.param("owner", marks=requires_root)])
def test_cache_that_another_user_can_write_is_not_loaded(entry_path, level, change):
    path = [entry_path, *entry_path.parents][level]
    if change == "owner":
        os.chown(path, OTHER_USER_ID, -1)
    else:
        path.chmod(0o775 if change == "group" else 0o757)
    assert read_entry() is None
    write_entry(b"recompiled")
    assert read_entry() == b"recompiled"


@requires_root
def test_another_user_reads_the_cache_of_root_and_adds_entries_elsewhere(entry_path):
    os.seteuid(OTHER_USER_ID)
    try:
        write_entry(b"added", "missing")
        assert read_entry() == PAYLOAD
        assert read_entry("missing") == b"added"
    finally:
        os.seteuid(0)
    assert sorted(os.listdir(entry_path.parent)) == ["entry", "lock"]


def test_entry_is_replaced_only_after_a_successful_sync(entry_path, monkeypatch, caplog):
    def fail_sync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_sync)
    write_entry(b"new")
    assert read_entry() == PAYLOAD
    assert sorted(os.listdir(entry_path.parent)) == ["entry", "lock"]
    assert "No space left" in caplog.text
