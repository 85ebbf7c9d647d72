"""Shared memory is a memfd if possible. Otherwise a full disk raises an error, and not SIGBUS."""

import errno
import os
import sys
import types

import numpy as np
import pytest
from helpers.namespaces import requires_mounts, run_with_mounts

from shardivf_workers import shared_memory
from shardivf_workers.arena import SharedArena
from shardivf_workers.query_buffer import SharedQueryBuffer


@pytest.fixture(
    params=[{}, {"memfd_create": lambda *_: -1}], ids=["no memfd_create", "memfd_create fails"]
)
def file_descriptor(request, monkeypatch):
    """The descriptor of shared memory that is backed by a temporary file."""
    with monkeypatch.context() as libc_patch:
        libc_patch.setattr(shared_memory, "libc", types.SimpleNamespace(**request.param))
        descriptor = shared_memory.create_shared_memory()
    yield descriptor
    os.close(descriptor)


def fail_allocation(monkeypatch, error_number):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(os, "posix_fallocate", raise_error, raising=False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has memfd_create")
def test_memfd_is_used_when_python_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(shared_memory.create_shared_memory(), "rb") as memory:
        assert os.readlink(f"/proc/self/fd/{memory.fileno()}").startswith("/memfd:")


@pytest.mark.parametrize("fallocate_support", ["present", "missing", "unsupported"])
def test_file_backed_arena_has_no_holes_and_keeps_its_content(
    file_descriptor, monkeypatch, fallocate_support
):
    if fallocate_support == "missing":
        monkeypatch.delattr(os, "posix_fallocate", raising=False)
    if fallocate_support == "unsupported":
        fail_allocation(monkeypatch, errno.EOPNOTSUPP)
    arena = SharedArena(file_descriptor)
    arena.words[:100] = 7
    arena.resize(700_000)
    assert 512 * os.fstat(file_descriptor).st_blocks >= 4 * 700_000
    assert arena.words[: arena.word_count].sum() == 700


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EDQUOT])
def test_arena_keeps_its_size_when_space_runs_out(file_descriptor, monkeypatch, error_number):
    arena = SharedArena(file_descriptor)
    previous_word_count = arena.word_count
    fail_allocation(monkeypatch, error_number)
    with pytest.raises(MemoryError, match="TMPDIR"):
        arena.resize(700_000)
    assert arena.word_count == os.fstat(file_descriptor).st_size // 4 == previous_word_count


def test_queries_are_sent_inline_when_no_buffer_can_be_reserved(file_descriptor, monkeypatch):
    query_buffer = SharedQueryBuffer(file_descriptor)
    queries = np.ones((1000, 64), np.float32)
    assert query_buffer.write_queries(0, queries[:500]) == [0, 500, 64]
    fail_allocation(monkeypatch, errno.ENOSPC)
    assert query_buffer.write_queries(0, queries[:400]) == [0, 400, 64]
    assert query_buffer.write_queries(0, queries) is queries
    assert query_buffer.write_queries(1, queries) is queries


@requires_mounts
def test_full_temporary_directory_raises_an_error_and_loses_no_write(tmp_path, worker_count):
    source = """
        import os
        import sys

        import numpy as np

        import shardivf
        from shardivf_workers import shared_memory

        shared_memory.libc.memfd_create = lambda name, flags: -1
        vectors = np.random.default_rng(0).random((8000, 128))
        with shardivf.open("index", codec="flat", nlist=4, workers=int(sys.argv[1])) as index:
            index.upsert(range(100), vectors[:100])
            with open("small/filler", "wb") as filler:
                os.posix_fallocate(filler.fileno(), 0, os.statvfs("small").f_bavail * 4096)
            assert index.search(vectors[:2000], 1).ids[:100, 0].tolist() == list(range(100))
            calls = [(index.upsert, [range(8000), vectors]), (index.search, [vectors[0]])]
            for method, arguments in calls:
                try:
                    method(*arguments)
                except shardivf.Error as error:
                    print(type(error).__name__, "TMPDIR" in str(error))
        os.remove("small/filler")
        with shardivf.open("index") as index:
            print(len(index))
    """
    (tmp_path / "small").mkdir()
    mount_commands = "mount -t tmpfs -o size=40m none small && export TMPDIR=$PWD/small"
    output = run_with_mounts(mount_commands, source, worker_count, cwd=tmp_path)
    assert output.splitlines() == ["OutcomeUnknownError True", "UnavailableError True", "8000"]
