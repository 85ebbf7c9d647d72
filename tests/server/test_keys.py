"""Over TCP, only clients with an allowed key can connect, and only with that key's permission."""

import contextlib
import json
import os
import pickle
import shutil
import socket
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import zmq
from helpers.datasets import make_collinear_vectors
from helpers.processes import PythonProcess, get_output, wait_until
from helpers.server import FaultInjectingProxy, run_server_in_thread

import shardivf
from shardivf.model.requests import DeleteRequest
from shardivf.rpc import keys, protocol
from shardivf.rpc.address import parse_tcp_url

# A rejection that waited this long would exceed the test's own time limit.
LONG_TIMEOUT_SECONDS = 1000
ANY_LOOPBACK_PORT = "tcp://127.0.0.1:0"


@pytest.fixture
def create_key(index_directory, tmp_path):
    """A function that creates a client key in `tmp_path` and returns its path."""

    def create_key_file(file_name, read_only=False, directory=index_directory):
        keys.create_client_key(str(directory), str(tmp_path / file_name), read_only)
        return tmp_path / file_name

    return create_key_file


@pytest.fixture
def key_file(create_key):
    return create_key("first.key")


@pytest.fixture
def endpoint(index_directory, key_file):
    """The URL of a server that has ten records and allows `key_file`."""
    with run_server_in_thread(index_directory, ANY_LOOPBACK_PORT) as server:
        with shardivf.connect(server.endpoint, key_file=key_file) as index:
            index.upsert(*make_collinear_vectors(10), [{"secret": "swordfish"}] * 10)
        yield server.endpoint


def run_command(*arguments, **options):
    return get_output(PythonProcess("-m", "shardivf", *arguments, **options))


@pytest.mark.parametrize("read_only", [False, True])
def test_key_files_have_exactly_the_documented_names_and_fields(
    index_directory, create_key, read_only
):
    client_fields = json.loads(create_key("app.key", read_only).read_text())
    keys_directory = Path(index_directory, "shardivf-keys")
    assert sorted(os.listdir(keys_directory)) == ["app.allowed", "server.secret"]
    server_fields = json.loads((keys_directory / "server.secret").read_text())
    allowed_fields = json.loads((keys_directory / "app.allowed").read_text())
    assert set(client_fields) == {"secret", "server"}
    assert set(server_fields) == {"secret"}
    assert set(allowed_fields) == {"public", "read_only"}
    assert allowed_fields["read_only"] is read_only
    assert allowed_fields["public"].encode() == zmq.curve_public(client_fields["secret"].encode())
    assert client_fields["server"].encode() == zmq.curve_public(server_fields["secret"].encode())


def test_key_from_the_keygen_command_works_with_the_serve_command(
    index_directory, tmp_path, start_server
):
    assert "revoke" in run_command("keygen", index_directory, "my app.key", cwd=tmp_path)
    server = start_server(index_directory, "--workers", 0, "--listen", "tcp://localhost:0")
    endpoint = server.ready_line.split()[-1]
    with shardivf.connect(endpoint, key_file=tmp_path / "my app.key") as index:
        index.upsert(1, [1, 2])
        assert pickle.loads(pickle.dumps(index)).search([0, 0]).ids.tolist() == [1]
        run_command("resize", index_directory, 1)
        assert len(index.stats().workers) == 1
    run_command("snapshot", index_directory, "copy", cwd=tmp_path)
    with shardivf.open(tmp_path / "copy") as copy:
        assert len(copy) == 1
    directory = Path(index_directory)
    private_paths = [tmp_path / "my app.key", directory, *directory.rglob("*")]
    assert {path.stat().st_mode & 0o077 for path in private_paths} == {0}


def test_missing_unknown_or_foreign_key_is_rejected_immediately(
    endpoint, key_file, create_key, tmp_path, index_directory
):
    _, unknown_secret = zmq.curve_keypair()
    unknown_fields = json.loads(key_file.read_text()) | {"secret": unknown_secret.decode()}
    (tmp_path / "unknown.key").write_text(json.dumps(unknown_fields))
    (tmp_path / "corrupt.key").write_text('{"secret": "short", "server": 5}')
    expected_messages = {
        None: "needs key_file",
        tmp_path / "absent.key": "No such file",
        tmp_path / "corrupt.key": "not a valid key file",
        Path(index_directory, "shardivf-keys", "first.allowed"): "not a valid key file",
        tmp_path / "unknown.key": "does not allow",
        create_key("foreign.key", directory=tmp_path / "other"): "created for this server",
    }
    for invalid_key_file, expected_message in expected_messages.items():
        with pytest.raises(shardivf.AuthenticationError, match=expected_message):
            shardivf.connect(endpoint, key_file=invalid_key_file, timeout=LONG_TIMEOUT_SECONDS)


def test_handle_behind_a_proxy_distinguishes_a_stopped_server_from_a_new_server_key(
    index_directory, key_file, create_key
):
    with run_server_in_thread(index_directory, ANY_LOOPBACK_PORT) as server:
        proxy = FaultInjectingProxy(server.endpoint)
        long_timeout_client = shardivf.connect(
            proxy.endpoint, key_file=key_file, timeout=LONG_TIMEOUT_SECONDS
        )
        short_timeout_client = shardivf.connect(proxy.endpoint, key_file=key_file, timeout=0.5)
    with contextlib.closing(proxy), long_timeout_client, short_timeout_client:
        with pytest.raises(shardivf.UnavailableError, match="no server is listening"):
            short_timeout_client.count()
        shutil.rmtree(Path(index_directory, "shardivf-keys"))
        create_key("new.key")
        with (
            run_server_in_thread(index_directory, server.endpoint),
            pytest.raises(shardivf.AuthenticationError, match="this server"),
        ):
            long_timeout_client.count()


async def test_key_works_from_its_creation_until_its_revocation(
    endpoint, create_key, index_directory
):
    key_file = create_key("late.key")
    with shardivf.connect(endpoint, key_file=key_file, timeout=LONG_TIMEOUT_SECONDS) as index:
        async_index = shardivf.aio(index)
        assert await async_index.count() == 10
        os.remove(Path(index_directory, "shardivf-keys", "late.allowed"))

        def is_key_rejected():
            try:
                index.count()
            except shardivf.AuthenticationError:
                return True
            return False

        wait_until(is_key_rejected)
        with pytest.raises(shardivf.AuthenticationError, match="no longer"):
            await async_index.delete(1)
        # An unpickled handle needs a new handshake.
        with pytest.raises(shardivf.AuthenticationError, match="does not allow"):
            await shardivf.aio(pickle.loads(pickle.dumps(index))).count()


def test_read_only_key_can_read_but_not_write(endpoint, create_key):
    with shardivf.connect(endpoint, key_file=create_key("reader.key", read_only=True)) as index:
        forbidden_calls = [
            lambda: index.upsert(1, [5, 5]),
            lambda: index.insert(*make_collinear_vectors(50_000)),
            lambda: index.set_metadata(1, {}),
            lambda: index.delete(1),
            lambda: index.upsert([], [], replace_where={"secret": "swordfish"}),
            lambda: index.resize(1),
            index.optimize,
        ]
        for forbidden_call in forbidden_calls:
            with pytest.raises(shardivf.AuthenticationError, match="read-only"):
                forbidden_call()
        assert index.search([1, 0], 1).ids.tolist() == [1]
        assert index.stats().count == 10
        assert next(index.scan()).metadata == [{"secret": "swordfish"}] * 10


def test_snapshot_is_rejected_over_tcp(endpoint, key_file, tmp_path):
    with (
        shardivf.connect(endpoint, key_file=key_file) as index,
        pytest.raises(shardivf.InvalidInputError, match="over TCP"),
    ):
        index.snapshot(tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_traffic_is_encrypted_and_unencrypted_clients_are_disconnected(endpoint, key_file):
    with (
        contextlib.closing(FaultInjectingProxy(endpoint)) as proxy,
        shardivf.connect(proxy.endpoint, key_file=key_file) as index,
    ):
        assert index.get(1).metadata == [{"secret": "swordfish"}]
        assert b"CURVE" in proxy.forwarded_bytes
        assert b"swordfish" not in proxy.forwarded_bytes
        with zmq.Context() as context, context.socket(zmq.DEALER) as unencrypted_socket:
            unencrypted_socket.linger = 0
            monitor = unencrypted_socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
            unencrypted_socket.connect(endpoint)
            envelope = protocol.Envelope(request_id=1, timeout=5)
            unencrypted_socket.send(protocol.encode_request(envelope, DeleteRequest(np.arange(10))))
            monitor.recv_multipart()
            unencrypted_socket.disable_monitor()
            monitor.close()
        with socket.create_connection(parse_tcp_url(endpoint)) as http_socket:
            http_socket.sendall(b"GET / HTTP/1.1\r\n\r\n" * 50)
            assert len(index) == 10


def test_stopped_tcp_server_leaves_no_descriptors_or_threads(index_directory, key_file):
    def run_server_and_client():
        with (
            run_server_in_thread(index_directory, ANY_LOOPBACK_PORT) as server,
            shardivf.connect(server.endpoint, key_file=key_file) as index,
        ):
            assert len(index) == 0

    run_server_and_client()  # This creates the ZeroMQ contexts that last as long as the process.
    descriptor_count = psutil.Process().num_fds()
    thread_count = threading.active_count()
    for _ in range(5):
        run_server_and_client()
    wait_until(lambda: psutil.Process().num_fds() <= descriptor_count)
    assert threading.active_count() <= thread_count


@pytest.mark.parametrize(
    ("listen_url", "expected_message"),
    [
        ("127.0.0.1:7480", "such as tcp://"),
        ("tcp://127.0.0.1", "such as tcp://"),
        ("tcp://127.0.0.1:70000", "such as tcp://"),
        (ANY_LOOPBACK_PORT, "first create a key"),
    ],
)
def test_server_requires_a_valid_url_and_a_key_to_listen(
    index_directory, listen_url, expected_message
):
    with (
        pytest.raises(shardivf.InvalidInputError, match=expected_message),
        run_server_in_thread(index_directory, listen_url),
    ):
        pass
    assert not os.path.exists(index_directory)


def test_port_in_use_and_closed_port_raise_descriptive_errors(endpoint, create_key, tmp_path):
    key_file = create_key("other.key", directory=tmp_path / "other")
    with (
        pytest.raises(shardivf.UnavailableError, match="cannot listen"),
        run_server_in_thread(tmp_path / "other", endpoint),
    ):
        pass
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        _, port = non_listening_socket.getsockname()
        with pytest.raises(shardivf.UnavailableError, match="no server is listening"):
            shardivf.connect(f"tcp://127.0.0.1:{port}", key_file=key_file, timeout=0.2)


def test_key_creation_never_overwrites_a_key_or_modifies_an_unrelated_directory(
    create_key, tmp_path
):
    original_contents = create_key("one.key").read_bytes()
    with pytest.raises(shardivf.InvalidInputError, match="already exists"):
        create_key("one.key")
    with pytest.raises(shardivf.InvalidInputError, match="inside the index directory"):
        create_key("index/two.key")
    with pytest.raises(shardivf.StorageError, match="no shardivf index"):
        create_key("two.key", directory=tmp_path / "index/shardivf-keys")
    assert (tmp_path / "one.key").read_bytes() == original_contents
    assert sorted(os.listdir(tmp_path)) == ["index", "one.key"]
