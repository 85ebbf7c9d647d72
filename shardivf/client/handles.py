"""`Index` and `AsyncIndex`, which run the request generators of `methods` over a transport."""

import asyncio
import functools
import inspect
import typing
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, Protocol, Self

from shardivf.client import methods
from shardivf.client.methods import HasMetric
from shardivf.client.multi_request import RequestGenerator
from shardivf.errors import translate_resource_error
from shardivf.model.requests import Request
from shardivf.model.results import Records

type _Definition[**Arguments, Result] = Callable[
    Concatenate[HasMetric, Arguments], RequestGenerator[Result]
]
type _RecordBatches = Iterator[RequestGenerator[Records]]


class Transport(Protocol):
    """Carries requests to a collection, in this process or in a server. It is thread-safe."""

    metric: str

    @property
    def dim(self) -> int | None: ...

    def call(self, request: Request) -> Any:
        """Execute a validated request, and return its typed response."""

    async def call_async(self, request: Request) -> Any:
        """Like `call`, without blocking the event loop."""

    def close(self) -> None:
        """Release the transport's resources. A second call does nothing."""


class Handle:
    """The base class of `Index` and `AsyncIndex`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    @property
    def metric(self) -> str:
        """The distance metric: "l2", "cosine" or "ip"."""
        return self._transport.metric

    @property
    def dim(self) -> int | None:
        """The dimension of the vectors, or None until the first write sets it."""
        return self._transport.dim

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transport.close()

    def __repr__(self) -> str:
        return f"<shardivf.{type(self).__name__} {self._transport}>"


def _run_generator[Result](transport: Transport, generator: RequestGenerator[Result]) -> Result:
    """Execute each request of `generator`, pass it the response or error, and return its result."""
    try:
        request = next(generator)
        while True:
            try:
                response = transport.call(request)
            except Exception as error:
                request = generator.throw(translate_resource_error(error) or error)
            else:
                request = generator.send(response)
    except StopIteration as completion:
        return completion.value
    except MemoryError as error:
        raise translate_resource_error(error) or error from error


async def _run_generator_async[Result](
    transport: Transport, generator: RequestGenerator[Result]
) -> Result:
    """Like `_run_generator`, but await each request."""
    try:
        request = next(generator)
        while True:
            try:
                response = await transport.call_async(request)
            except Exception as error:
                request = generator.throw(translate_resource_error(error) or error)
            else:
                request = generator.send(response)
    except StopIteration as completion:
        return completion.value
    except MemoryError as error:
        raise translate_resource_error(error) or error from error


def _copy_documentation(definition: Any, method: Any, return_type: Any = None) -> None:
    """Give `method` the name, docstring and parameters of `definition`, as its callers see them.

    `self` loses its annotation. `return_type` defaults to the result type of the generator.
    """
    functools.update_wrapper(method, definition)
    signature = inspect.signature(definition)
    self_parameter, *parameters = signature.parameters.values()
    if return_type is None:
        (return_type,) = typing.get_args(signature.return_annotation)
    method.__signature__ = inspect.Signature(
        [self_parameter.replace(annotation=inspect.Parameter.empty), *parameters],
        return_annotation=return_type,
    )
    method.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    method.__annotations__["return"] = return_type


def _create_blocking_method[**Arguments, Result](
    definition: _Definition[Arguments, Result],
) -> Callable[Concatenate[Handle, Arguments], Result]:
    def method(self: Handle, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        transport = self._transport
        return _run_generator(transport, definition(transport, *args, **kwargs))

    _copy_documentation(definition, method)
    return method


def _create_async_method[**Arguments, Result](
    definition: _Definition[Arguments, Result],
) -> Callable[Concatenate[Handle, Arguments], Coroutine[Any, Any, Result]]:
    async def method(self: Handle, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        transport = self._transport
        return await _run_generator_async(transport, definition(transport, *args, **kwargs))

    _copy_documentation(definition, method)
    return method


def _create_blocking_iterator_method[**Arguments](
    definition: _Definition[Arguments, _RecordBatches],
) -> Callable[Concatenate[Handle, Arguments], Iterator[Records]]:
    def method(
        self: Handle, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Iterator[Records]:
        # This is not a generator function, so the call itself validates and lists the ids.
        batch_generators = _run_generator(
            self._transport, definition(self._transport, *args, **kwargs)
        )
        batches = (_run_generator(self._transport, generator) for generator in batch_generators)
        return (records for records in batches if len(records))

    _copy_documentation(definition, method, Iterator[Records])
    return method


def _create_async_iterator_method[**Arguments](
    definition: _Definition[Arguments, _RecordBatches],
) -> Callable[Concatenate[Handle, Arguments], AsyncIterator[Records]]:
    async def method(
        self: Handle, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> AsyncIterator[Records]:
        batch_generators = await _run_generator_async(
            self._transport, definition(self._transport, *args, **kwargs)
        )
        for generator in batch_generators:
            records = await _run_generator_async(self._transport, generator)
            if len(records):
                yield records

    _copy_documentation(definition, method, AsyncIterator[Records])
    return method


# The file loader calls this with a handle as the first argument. It is not a public method.
upsert_load_batch = _create_blocking_method(methods.upsert_load_batch)


class Index(Handle):
    """A handle to an index, from `open` or `connect`. It is thread-safe and a context manager.

    In addition to the exceptions that it lists, a method can raise:

        UnavailableError: The handle is closed, the timeout expired, no server or worker is
            reachable, or the process is out of memory, threads or file descriptors.
        OutcomeUnknownError: A write timed out after it was sent. Its batch is applied atomically
            or not at all.
        StorageError: The disk is full or failing, or, as `CorruptionError`, a file is corrupt.
        AuthenticationError: The key is unknown, or is read-only and the method needs more.

    If a write of several batches fails, `Error.written` is the number of rows already written.
    """

    upsert = _create_blocking_method(methods.upsert)
    insert = _create_blocking_method(methods.insert)
    set_metadata = _create_blocking_method(methods.set_metadata)
    delete = _create_blocking_method(methods.delete)
    get = _create_blocking_method(methods.get)
    scan = _create_blocking_iterator_method(methods.scan)
    count = _create_blocking_method(methods.count)
    __len__ = count
    __contains__ = _create_blocking_method(methods.contains)
    search = _create_blocking_method(methods.search)
    range_search = _create_blocking_method(methods.range_search)
    explain = _create_blocking_method(methods.explain)
    tune = _create_blocking_method(methods.tune)
    optimize = _create_blocking_method(methods.optimize)
    purge = _create_blocking_method(methods.purge)
    resize = _create_blocking_method(methods.resize)
    snapshot = _create_blocking_method(methods.snapshot)
    stats = _create_blocking_method(methods.stats)
    centroids = _create_blocking_method(methods.centroids)

    def __bool__(self) -> bool:
        """Return True even if the index is empty, so that `index or open(...)` keeps `index`."""
        return True

    def close(self) -> None:
        """Release the resources that this handle acquired. A second call does nothing."""
        self._transport.close()


class AsyncIndex(Handle):
    """A handle from `connect_async` or `aio`, with the methods of `Index` as coroutines.

    `scan` is an asynchronous iterator, `count` replaces `len`, and `contains` replaces `in`.
    The exceptions are those of `Index`.
    """

    upsert = _create_async_method(methods.upsert)
    insert = _create_async_method(methods.insert)
    set_metadata = _create_async_method(methods.set_metadata)
    delete = _create_async_method(methods.delete)
    get = _create_async_method(methods.get)
    scan = _create_async_iterator_method(methods.scan)
    count = _create_async_method(methods.count)
    contains = _create_async_method(methods.contains)
    search = _create_async_method(methods.search)
    range_search = _create_async_method(methods.range_search)
    explain = _create_async_method(methods.explain)
    tune = _create_async_method(methods.tune)
    optimize = _create_async_method(methods.optimize)
    purge = _create_async_method(methods.purge)
    resize = _create_async_method(methods.resize)
    snapshot = _create_async_method(methods.snapshot)
    stats = _create_async_method(methods.stats)
    centroids = _create_async_method(methods.centroids)

    async def close(self) -> None:
        """Release this handle's resources, and close the handle that `aio` wrapped, if any.

        A second call does nothing.
        """
        await asyncio.to_thread(self._transport.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
