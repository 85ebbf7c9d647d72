"""The transport of an `open` handle: direct calls to an index in this process."""

import asyncio
import threading
import weakref
from typing import Any, NoReturn

from shardivf.collection.catalog import default_catalog
from shardivf.collection.recovery import CollectionSupervisor
from shardivf.errors import InvalidInputError, UnavailableError
from shardivf.model.options import Options
from shardivf.model.requests import Request, UpsertRequest, WriteRequest

_WRITE_REQUEST_TYPES = frozenset(WriteRequest.__args__)


class EmbeddedTransport:
    """One reference to an index in the catalog. It is released on `close` or when collected."""

    def __init__(self, path: str | None, options: Options, timeout: float) -> None:
        self._path = path
        self._timeout = timeout
        self._is_closed = False
        self.supervisor = default_catalog.acquire(path, options, timeout)
        self._finalizer = weakref.finalize(self, _release_on_new_thread, self.supervisor)
        self._finalizer.atexit = False  # `close_all` runs at exit instead.
        self.metric = self.supervisor.metric

    @property
    def dim(self) -> int | None:
        return self.supervisor.dim

    def call(self, request: Request) -> Any:
        if self._is_closed:
            self._raise_if_closed()
        if type(request) in _WRITE_REQUEST_TYPES:
            assert isinstance(request, WriteRequest)
            request = _copy_arrays(request)
        return self.supervisor.execute(request, self._timeout)

    async def call_async(self, request: Request) -> Any:
        if not isinstance(request, WriteRequest):
            return await asyncio.to_thread(self.call, request)
        self._raise_if_closed()
        # The write is queued here, because on a pool thread a later write could overtake it.
        write = self.supervisor.submit_write(_copy_arrays(request))
        try:
            result = asyncio.get_running_loop().run_in_executor(None, write.wait, self._timeout)
        except RuntimeError:
            # The executor has no thread, but the write will be applied, so its result is needed.
            return write.wait(self._timeout)
        return await result

    def _raise_if_closed(self) -> None:
        if self._is_closed:
            raise UnavailableError("this handle is closed")

    def close(self) -> None:
        self._is_closed = True
        if self._finalizer.detach():
            default_catalog.release(self.supervisor)

    def __reduce__(self) -> NoReturn:
        raise InvalidInputError(
            "a handle from open belongs to its process and cannot be pickled; "
            "to share an index, run `shardivf serve` and use shardivf.connect"
        )

    def __str__(self) -> str:
        location = "temporary" if self._path is None else repr(self._path)
        suffix = ", closed" if self._is_closed else ""
        return f"{location}, {self.metric}{suffix}"


def _copy_arrays(request: WriteRequest) -> WriteRequest:
    """Copy the caller's arrays, which it may reuse while a cancelled write is still queued."""
    if isinstance(request, UpsertRequest):
        return request._replace(ids=request.ids.copy(), vectors=request.vectors.copy())
    return request if request.ids is None else request._replace(ids=request.ids.copy())


def _release_on_new_thread(supervisor: CollectionSupervisor) -> None:
    """The garbage collector may run on any thread, including one that closing must join."""
    threading.Thread(
        target=default_catalog.release, args=(supervisor,), name="shardivf-closer", daemon=True
    ).start()


def close_all() -> None:
    """Close every index that this process has open."""
    default_catalog.close_all()
