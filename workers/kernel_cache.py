"""The on-disk cache of compiled kernels.

Each build has a subdirectory with one file per kernel: a SHA-256 checksum, then the payload.
Loading an entry executes code, so only root and the current user may have write access to it.
"""

import atexit
import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

CACHE_VARIABLE = "SHARDIVF_CACHE_DIR"
# This private variable passes a process's writable cache directory to its workers.
_WRITABLE_CACHE_VARIABLE = "_SHARDIVF_WRITABLE_CACHE_DIR"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Other users may read the cache, so that root can build it for an image that they run.
_DIRECTORY_MODE = 0o755
_FILE_MODE = 0o644

_logger = logging.getLogger("shardivf")
_writable_directory: Path | None = None


@functools.cache
def get_configured_directory() -> Path:
    """Return the preferred cache directory, which may be missing, read-only or untrusted."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get(CACHE_VARIABLE) or Path(user_cache, "shardivf")).absolute()


def get_worker_variables() -> dict[str, str]:
    """Return the environment variables with which a worker finds this process's entries."""
    variables = {CACHE_VARIABLE: str(get_configured_directory())}
    if _writable_directory is not None:
        variables[_WRITABLE_CACHE_VARIABLE] = str(_writable_directory)
    return variables


def _iterate_directories() -> Iterator[Path]:
    """Yield the candidate cache directories in order of preference."""
    yield get_configured_directory()
    if inherited_directory := os.environ.get(_WRITABLE_CACHE_VARIABLE):
        yield Path(inherited_directory)
    try:
        temporary_directory = tempfile.gettempdir()
    except FileNotFoundError:  # No temporary directory is writable.
        return
    yield Path(temporary_directory, f"shardivf-kernels-{os.geteuid()}")
    if _writable_directory is not None:
        yield _writable_directory


def _has_trusted_owner(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid())


def _is_trusted(status: os.stat_result) -> bool:
    return _has_trusted_owner(status) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_trusted_directory(directory: Path) -> bool:
    """Raise `OSError` if `directory` is missing. A symbolic link needs a trusted owner too."""
    return _has_trusted_owner(directory.lstat()) and _is_trusted(directory.stat())


class KernelCache:
    """The entries of one build. An I/O error is a cache miss, and never reaches the caller."""

    def __init__(self, build_name: str) -> None:
        self._build_name = build_name
        self._output_directory: Path | None = None

    def read_entry(self, entry_name: str) -> bytes | None:
        """Return the payload from the first directory that has a trusted and intact entry."""
        for directory in _iterate_directories():
            with contextlib.suppress(OSError):
                if payload := self._read_verified(directory, entry_name):
                    return payload
        return None

    def _read_verified(self, directory: Path, entry_name: str) -> bytes | None:
        build_directory = directory / self._build_name
        if not (_is_trusted_directory(directory) and _is_trusted_directory(build_directory)):
            return None
        with open(build_directory / entry_name, "rb") as file:
            # The descriptor is checked, since a parent directory may have been replaced meanwhile.
            if not _is_trusted(os.fstat(file.fileno())):
                return None
            checksum = file.read(_CHECKSUM_BYTES)
            payload = file.read()
        return payload if checksum == self._compute_checksum(entry_name, payload) else None

    def _compute_checksum(self, entry_name: str, payload: bytes) -> bytes:
        digest = hashlib.sha256(f"{self._build_name}/{entry_name}\0".encode())
        digest.update(payload)
        return digest.digest()

    @contextlib.contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """Select the directory for `write_entry`, and wait for any process that compiles there."""
        with contextlib.ExitStack() as exit_stack:
            with contextlib.suppress(OSError):
                descriptor = self._open_first_writable_directory()
                exit_stack.callback(os.close, descriptor)
                # The lock only avoids duplicate work, so a file system without locks is usable.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                exit_stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            yield

    def _open_first_writable_directory(self) -> int:
        for directory in _iterate_directories():
            with contextlib.suppress(OSError):
                return self._open_lock_file(directory)
        private_directory = Path(tempfile.mkdtemp(prefix="shardivf-kernels-"))
        atexit.register(shutil.rmtree, private_directory, ignore_errors=True)
        return self._open_lock_file(private_directory)

    def _open_lock_file(self, directory: Path) -> int:
        global _writable_directory
        build_directory = directory / self._build_name
        for path in (directory, build_directory):
            path.mkdir(_DIRECTORY_MODE, parents=True, exist_ok=True)
            if not _is_trusted_directory(path):
                _logger.warning("ignoring the kernel cache %s: another user can write to it", path)
                raise PermissionError(path)
        if not os.access(build_directory, os.W_OK):
            raise PermissionError(build_directory)
        descriptor = os.open(build_directory / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        _writable_directory = directory
        self._output_directory = build_directory
        return descriptor

    def write_entry(self, entry_name: str, payload: bytes) -> None:
        """Replace the entry atomically and durably. Call it inside `lock_for_writing`."""
        if self._output_directory is None:
            return
        path = self._output_directory / entry_name
        try:
            _replace_file(path, self._compute_checksum(entry_name, payload) + payload)
        except OSError as error:
            _logger.warning("cannot write the kernel cache entry %s: %s", path, error.strerror)


def _replace_file(path: Path, content: bytes) -> None:
    temporary_path = path.with_name(f"{path.name}.{os.urandom(8).hex()}.new")
    try:
        with open(temporary_path, "xb", opener=functools.partial(os.open, mode=_FILE_MODE)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
