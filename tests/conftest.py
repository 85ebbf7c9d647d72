"""Fixtures and settings for all tests."""

import contextlib
import signal
import tempfile
from pathlib import Path

import hypothesis
import pytest
from helpers.maintenance import (  # noqa: F401
    configure_maintenance,
    no_background_maintenance,
    randomized_maintenance,
)
from helpers.processes import ServerProcess

import shardivf

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def loaded_kernels():
    """Load or compile all kernels before the first test, so that no test's timeout includes it."""
    import shardivf.collection.collection  # noqa: F401
    from shardivf_workers.kernels.runtime.jit import load_kernels

    load_kernels()


@pytest.fixture
def index_directory(tmp_path):
    """The path, as a string, of an index directory that does not exist yet."""
    return str(tmp_path / "index")


@pytest.fixture(params=[0, 2], ids=["embedded", "workers"])
def worker_count(request):
    """Runs the test once with an in-process shard, and once with two worker processes."""
    return request.param


@pytest.fixture
def open_index():
    """A function that calls `shardivf.open`. Its handles are closed after the test."""
    with contextlib.ExitStack() as exit_stack:

        def open_index(path=None, **options):
            return exit_stack.enter_context(shardivf.open(path, **options))

        yield open_index


@pytest.fixture
def start_server():
    """A function that starts a `ServerProcess`. The processes are stopped after the test."""
    with contextlib.ExitStack() as exit_stack:

        def start_server(*arguments, **options):
            return exit_stack.enter_context(ServerProcess(*arguments, **options))

        yield start_server


@pytest.fixture
def short_temporary_directory():
    """An empty directory whose path is short enough for the Unix sockets inside it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as path:
        yield Path(path)
