"""Connecting to a server that is still starting, or that has other mounts than the client."""

import asyncio
import contextlib
import errno
import os
import socket
import stat
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers.namespaces import build_mount_command, requires_mounts, run_with_mounts
from helpers.processes import start_script
from helpers.server import run_server_in_thread

import shardivf
from shardivf.client.retry import RetryState
from shardivf.common.owner_file import SERVER_SOCKET, SOCKET_DIRECTORY, SocketDirectory
from shardivf.rpc.keys import create_client_key

# A call that waits this long exceeds the test's own time limit.
LONG_TIMEOUT_SECONDS = 1000


@pytest.fixture
def retry_event(monkeypatch):
    """An event that is set once a client has scheduled a retry after a failed connection."""
    event = threading.Event()
    handle_disconnect = RetryState.handle_disconnect

    def record_retry(state, error):
        backoff_seconds = handle_disconnect(state, error)
        event.set()
        return backoff_seconds

    monkeypatch.setattr(RetryState, "handle_disconnect", record_retry)
    return event


@pytest.mark.parametrize("transport", ["directory", "tcp"])
def test_connect_waits_for_a_server_that_has_not_started(
    index_directory, tmp_path, retry_event, transport
):
    endpoint = None
    key_file = None
    if transport == "tcp":
        key_file = str(tmp_path / "client.key")
        create_client_key(index_directory, key_file, read_only=False)
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            endpoint = f"tcp://127.0.0.1:{placeholder.getsockname()[1]}"
    with ThreadPoolExecutor(1) as pool:
        address = endpoint or index_directory
        future = pool.submit(shardivf.connect, address, key_file=key_file, timeout=100)
        assert retry_event.wait(30)
        with run_server_in_thread(index_directory, endpoint, metric="ip"), future.result() as index:
            assert (index.metric, len(index)) == ("ip", 0)


def test_connect_times_out_and_creates_no_directory(index_directory):
    with pytest.raises(shardivf.UnavailableError, match="no server is serving"):
        shardivf.connect(index_directory, timeout=0.2)
    assert not os.path.exists(index_directory)


def test_connect_to_a_regular_file_fails_immediately():
    with pytest.raises(shardivf.UnavailableError, match="Not a directory"):
        shardivf.connect(__file__, timeout=LONG_TIMEOUT_SECONDS)


def test_canceled_connect_async_does_not_delay_event_loop_shutdown(index_directory):
    connect_coroutine = shardivf.connect_async(index_directory, timeout=LONG_TIMEOUT_SECONDS)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(connect_coroutine, 0.05))
    (thread,) = [thread for thread in threading.enumerate() if thread.name == "shardivf-connect"]
    with run_server_in_thread(index_directory):
        thread.join()


@requires_mounts
@pytest.mark.parametrize("mount_point", ["volume", "deep é" * 30], ids=["short", "deep"])
def test_client_with_other_mounts_connects_through_a_bind_mount(
    tmp_path, short_temporary_directory, start_server, mount_point
):
    environment = os.environ | {"TMPDIR": str(short_temporary_directory)}
    start_server(tmp_path / ("served " * 30), "--workers", 0, env=environment)
    (tmp_path / mount_point).mkdir()
    source = """
        import json, pathlib, sys, shardivf
        owner_file = pathlib.Path(sys.argv[1], "owner.json")
        # The server's process id is meaningless in another container.
        owner_file.write_text(json.dumps(json.loads(owner_file.read_text()) | {"pid": 0}))
        with shardivf.connect(sys.argv[1], timeout=10) as index:
            index.upsert(7, [1])
            print(index.search([0]).ids)
    """
    mount_commands = (
        f"mount -t tmpfs none {short_temporary_directory} && mount --bind served* '{mount_point}'"
    )
    assert run_with_mounts(mount_commands, source, mount_point, cwd=tmp_path) == "[7]"


@requires_mounts
def test_server_with_a_private_temporary_directory_is_reachable_without_an_index_socket(
    index_directory, short_temporary_directory
):
    command_prefix = build_mount_command(
        f"mount -t tmpfs none {short_temporary_directory} "
        f"&& export TMPDIR={short_temporary_directory}"
    )
    command = [*command_prefix, "-m", "shardivf", "serve", index_directory, "--workers", "0"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as server,
        contextlib.ExitStack() as exit_stack,
    ):
        exit_stack.callback(server.terminate)
        assert b"ready" in server.stdout.readline()
        Path(index_directory, SOCKET_DIRECTORY, SERVER_SOCKET).unlink()
        with shardivf.connect(index_directory, timeout=10) as index:
            assert len(index) == 0


@pytest.mark.parametrize("limitation", ["no sockets", "no modes"])
def test_server_works_on_a_file_system_without_private_sockets(
    index_directory, monkeypatch, limitation
):
    real_mkdir = os.mkdir

    def create_directory(path, mode=0o777):
        real_mkdir(path, mode)
        if os.path.basename(path) != SOCKET_DIRECTORY:
            return
        if limitation == "no modes":
            os.chmod(path, 0o777)
        else:
            real_mkdir(os.path.join(path, SERVER_SOCKET))  # This makes `bind` fail.

    monkeypatch.setattr(os, "mkdir", create_directory)
    with run_server_in_thread(index_directory), shardivf.connect(index_directory) as index:
        assert len(index) == 0
        assert not any(path.is_socket() for path in Path(index_directory).rglob("*"))


def test_server_works_without_a_temporary_directory(index_directory, monkeypatch):
    def raise_not_found(*_):
        raise FileNotFoundError(errno.ENOENT, "No usable temporary directory found")

    monkeypatch.setattr(tempfile, "gettempdir", raise_not_found)
    monkeypatch.setattr(SocketDirectory, "get_socket_path", raise_not_found)
    with run_server_in_thread(index_directory), shardivf.connect(index_directory) as index:
        assert len(index) == 0


def test_index_socket_is_private_under_any_umask_and_is_removed_after_a_kill(
    index_directory, start_server
):
    os.mkdir(index_directory, 0o755)
    server = start_server(index_directory, "--workers", 0, umask=0)
    socket_path = Path(index_directory, SOCKET_DIRECTORY, SERVER_SOCKET)
    assert stat.S_IMODE(socket_path.parent.stat().st_mode) == 0o700
    assert stat.S_IMODE(socket_path.stat().st_mode) == 0o600
    server.kill()
    server.wait()
    with shardivf.open(index_directory):
        assert not socket_path.parent.exists()
    with run_server_in_thread(index_directory):
        assert socket_path.is_socket()
    assert not socket_path.parent.exists()


def test_resize_command_does_not_wait_for_a_server(index_directory):
    source = """
        from shardivf.cli.main import main
        from shardivf.client.remote import RemoteTransport
        RemoteTransport.__init__ = None  # Any attempt to connect raises a TypeError.
        main()
    """
    with start_script(source, "resize", index_directory, 2) as process:
        _, stderr = process.communicate()
    assert "no server is serving" in stderr
