"""The functions that create handles.

Each imports its transport on first use, so that a remote client never loads Numba.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, cast

from numpy.typing import ArrayLike

from shardivf.client.handles import AsyncIndex, Handle, Index
from shardivf.errors import InvalidInputError
from shardivf.model.options import Options, validate_path, validate_timeout

type PathLike = str | os.PathLike[str]

# A directory contains an index if it contains one of these files.
_INDEX_FILE_NAMES = ("settings", "manifest")
# `open` adds the function that closes the embedded indexes, once it has imported their module.
_exit_callbacks: set[Callable[[], None]] = set()


def open(
    path: PathLike | None,
    *,
    dim: int | None = None,
    metric: str | None = None,
    workers: int = 0,
    recall: float | None = None,
    codec: str | None = None,
    code_size: int | None = None,
    nlist: int | None = None,
    copies: int | None = None,
    centroids: ArrayLike | None = None,
    threads: int | None = None,
    timeout: float = 30.0,
) -> Index:
    """Create or reopen an index that runs in this process.

    Args:
        path: The index directory. With None, the index is temporary and `close` discards it.
        dim: The dimension of the vectors. By default, the first write sets it.
        metric: "l2" (squared Euclidean distance, the default), "cosine" or "ip".
        workers: The number of processes that hold the posting lists. With 0, this process does.
        recall: The fraction of true neighbors that a search finds by default; initially 0.95.
        codec: The encoding of posting list entries: "sq" (the default and fastest), "flat"
            (float32) or "pq" (the smallest).
        code_size: With `codec="pq"`, the bytes per code, a multiple of 4. The default is one byte
            per eight dimensions.
        nlist: The number of cells. By default, it adapts to the data.
        copies: The number of cells that each record is assigned to, from 1 to 4. By default, it
            adapts to the data, but is 1 with `nlist`, `centroids` or a codec other than "sq".
        centroids: Fixed centroids of shape (nlist, dim). By default, they are trained.
        threads: The number of threads for routing, re-ranking and training. The default is the
            number of CPUs within the process's quota.
        timeout: The number of seconds that a call may run without making progress.

    Returns:
        A handle. All handles to one directory in this process share the index.

    Raises:
        InvalidInputError: An option is invalid, or `dim` or `metric` contradicts the stored index.
        UnavailableError: Another process has the directory open.
        StorageError: The directory cannot be read or written, or has an unsupported format.
        CorruptionError: A file of the index is corrupt.
    """
    options = Options(
        dim=dim,
        metric=metric,
        workers=workers,
        nlist=nlist,
        centroids=cast("Any", centroids),  # `Options` converts them to float32.
        threads=threads,
        recall=recall,
        copies=copies,
        codec=codec,
        code_size=code_size,
    )
    timeout = validate_timeout(timeout)
    directory = None if path is None else validate_path(path)
    from shardivf.client import embedded

    _exit_callbacks.add(embedded.close_all)
    return Index(embedded.EmbeddedTransport(directory, options, timeout))


def connect(address: PathLike, *, key_file: PathLike | None = None, timeout: float = 30.0) -> Index:
    """Connect to the server that `shardivf serve` runs.

    Args:
        address: The server's index directory, or "tcp://HOST:PORT".
        key_file: For TCP, a key from `shardivf keygen`.
        timeout: The number of seconds that a call may run without making progress, or wait for
            the server to start or restart.

    Returns:
        A handle, which can be pickled and survives `fork`.

    Raises:
        InvalidInputError: An argument is invalid.
        AuthenticationError: The key is missing or unknown to the server.
        UnavailableError: No server responded within `timeout`.
    """
    from shardivf.client.remote import RemoteTransport
    from shardivf.rpc.address import validate_address

    return Index(RemoteTransport(validate_address(address, key_file), validate_timeout(timeout)))


async def connect_async(
    address: PathLike, *, key_file: PathLike | None = None, timeout: float = 30.0
) -> AsyncIndex:
    """Connect to a server without blocking the event loop, and return an `AsyncIndex`.

    The arguments and exceptions are those of `connect`.
    """
    future: Future[Index] = Future()
    future.set_running_or_notify_cancel()

    def run_connect() -> None:
        try:
            future.set_result(connect(address, key_file=key_file, timeout=timeout))
        except Exception as error:
            future.set_exception(error)

    # This is a daemon thread because, after a cancellation, a thread of the loop's executor would
    # delay shutdown for up to `timeout`.
    threading.Thread(target=run_connect, name="shardivf-connect", daemon=True).start()
    return aio(await asyncio.wrap_future(future))


def aio(index: Index | AsyncIndex) -> AsyncIndex:
    """Wrap a handle so that its methods can be awaited.

    Args:
        index: A handle from `open` or `connect`.

    Returns:
        A handle to the same index. Closing either handle closes both.

    Raises:
        InvalidInputError: `index` is not a handle.
    """
    if not isinstance(index, Handle):
        raise InvalidInputError(
            f"aio takes a handle from open or connect, not {type(index).__name__}"
        )
    return AsyncIndex(index._transport)


def contains_index(directory: PathLike) -> bool:
    """Return whether `directory` contains an index, without opening or locking it."""
    path = validate_path(directory)
    return any(os.path.exists(os.path.join(path, name)) for name in _INDEX_FILE_NAMES)


@atexit.register
def _run_exit_callbacks() -> None:
    """Close the embedded indexes.

    `atexit` calls functions in reverse order of registration. This one is registered on import,
    so it runs after the application's own hooks, which may still use an index.
    """
    for callback in _exit_callbacks:
        callback()
