"""CURVE key files. Each is a JSON object in which keys are Z85 strings.

| File | Location | Fields |
| --- | --- | --- |
| Client key | Chosen by the user | `secret`, `server` (the server's public key) |
| Server key | `server.secret` in the index's key directory | `secret` |
| Allowlist entry | `NAME.allowed` in the index's key directory | `public`, `read_only` |
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import zmq
from zmq.utils import z85

from shardivf.common.filesystem import Directory, create_directory, translate_storage_errors
from shardivf.common.owner_file import KEYS_DIRECTORY
from shardivf.errors import AuthenticationError, InvalidInputError, translate_resource_error
from shardivf.storage.metadata_files import has_index

SERVER_KEY_FILE_NAME = "server.secret"
ALLOWED_FILE_SUFFIX = ".allowed"
# The length of a 32-byte key in Z85.
_ENCODED_KEY_BYTES = 40
# No more than this is read from a key file.
_MAX_KEY_FILE_BYTES = 4096


class ClientKey(NamedTuple):
    """The Z85-encoded keys that a client needs for a CURVE handshake."""

    public_key: bytes
    secret_key: bytes
    server_key: bytes


def create_client_key(index_directory: str, key_file: str, read_only: bool) -> str:
    """Write a new client key to `key_file`, and add it to the allowlist of `index_directory`.

    The directory and the server key are created if they do not exist.

    Returns:
        The path of the allowlist entry. Deleting that file revokes the key.
    """
    keys_directory = os.path.join(index_directory, KEYS_DIRECTORY)
    allowed_file = os.path.join(keys_directory, Path(key_file).stem + ALLOWED_FILE_SUFFIX)
    for path in (key_file, allowed_file):
        if os.path.lexists(path):
            raise InvalidInputError(
                f"{path} already exists; choose another name for the key, or remove that file"
            )
    if Path(key_file).resolve().is_relative_to(Path(index_directory).resolve()):
        raise InvalidInputError(
            f"{key_file} is inside the index directory; store a client key outside it"
        )
    with translate_storage_errors(f"write a key to {key_file} and {keys_directory}"):
        create_directory(index_directory)
        with contextlib.closing(Directory(index_directory)) as directory:
            has_index(directory)  # Raises if the directory contains unrelated files.
        create_directory(keys_directory)
        _create_server_key_if_missing(keys_directory)
        server_key = zmq.curve_public(load_server_secret(index_directory))
        public_key, secret_key = zmq.curve_keypair()
        _write_key_file(key_file, {"secret": secret_key.decode(), "server": server_key.decode()})
        _write_key_file(allowed_file, {"public": public_key.decode(), "read_only": read_only})
    return allowed_file


def load_client_key(key_file: str) -> ClientKey:
    """Read a file written by `create_client_key`, or raise `AuthenticationError`."""
    fields = _read_key_file(key_file, "secret", "server")
    secret_key = fields["secret"].encode()
    return ClientKey(zmq.curve_public(secret_key), secret_key, fields["server"].encode())


def load_server_secret(index_directory: str) -> bytes:
    """Return the server's secret key, or raise `AuthenticationError`."""
    path = os.path.join(index_directory, KEYS_DIRECTORY, SERVER_KEY_FILE_NAME)
    return _read_key_file(path, "secret")["secret"].encode()


def load_allowed_clients(index_directory: str) -> dict[bytes, bool]:
    """Map each allowed public key to whether it may write. Corrupt entries are ignored."""
    keys_directory = os.path.join(index_directory, KEYS_DIRECTORY)
    with translate_storage_errors(f"read {keys_directory}"):
        file_names = os.listdir(keys_directory) if os.path.isdir(keys_directory) else []
    allowed_clients = {}
    for file_name in file_names:
        if file_name.endswith(ALLOWED_FILE_SUFFIX):
            with contextlib.suppress(AuthenticationError):
                fields = _read_key_file(os.path.join(keys_directory, file_name), "public")
                allowed_clients[fields["public"].encode()] = fields.get("read_only") is False
    return allowed_clients


def _create_server_key_if_missing(keys_directory: str) -> None:
    _, secret_key = zmq.curve_keypair()
    path = os.path.join(keys_directory, SERVER_KEY_FILE_NAME)
    with contextlib.suppress(FileExistsError):
        _write_key_file(path, {"secret": secret_key.decode()})


def _write_key_file(path: str, fields: dict[str, str | bool]) -> None:
    """Create `path` durably, or raise `FileExistsError`. A failed write leaves no file."""
    parent_path, file_name = os.path.split(path)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with (
        contextlib.closing(Directory(parent_path)) as directory,
        contextlib.closing(directory.open_file(file_name, flags)) as file,
    ):
        try:
            file.write(0, json.dumps(fields, indent=2).encode() + b"\n")
            file.sync()
            directory.sync()
        except OSError:
            directory.remove_file(file_name)
            raise


def _read_key_file(path: str, *key_fields: str) -> dict[str, Any]:
    """Return the JSON object in `path`, after checking that each of `key_fields` is a Z85 key."""
    try:
        with open(path, "rb") as file:
            fields = json.loads(file.read(_MAX_KEY_FILE_BYTES))
        if all(_is_valid_key(fields[name].encode()) for name in key_fields):
            return fields
    except OSError as error:
        if resource_error := translate_resource_error(error):
            raise resource_error from error
        raise AuthenticationError(f"cannot read the key {path}: {error.strerror}") from error
    except Exception:  # Invalid input makes `z85` raise one of several exception types.
        pass
    raise AuthenticationError(
        f"{path} is not a valid key file of the required type; create one with `shardivf keygen`"
    )


def _is_valid_key(key: bytes) -> bool:
    return len(key) == _ENCODED_KEY_BYTES and z85.encode(z85.decode(key)) == key
