"""Opens each type of handle behind the blocking interface, so that one test covers all of them."""

import asyncio
import contextlib

import shardivf
from helpers.processes import ServerProcess

HANDLE_TYPES = ["embedded", "workers", "connect", "connect_async", "aio"]


async def collect_batches(batches):
    return [batch async for batch in batches]


class BlockingAdapter:
    """Wraps an async handle, and runs each method call to completion on `runner`."""

    def __init__(self, handle, runner):
        self._handle = handle
        self._runner = runner

    def __getattr__(self, name):
        attribute = getattr(self._handle, name)
        if not callable(attribute):
            return attribute

        def call_method(*arguments, **options):
            result = attribute(*arguments, **options)
            return self._runner.run(collect_batches(result) if name == "scan" else result)

        return call_method

    def __contains__(self, record_id):
        return self.contains(record_id)


@contextlib.contextmanager
def open_handle(handle_type, directory):
    """Yield a handle of one of the `HANDLE_TYPES` to an index of dimension 2 in `directory`."""
    with contextlib.ExitStack() as exit_stack:
        runner = exit_stack.enter_context(asyncio.Runner())
        if handle_type in ("connect", "connect_async"):
            exit_stack.enter_context(ServerProcess(directory, "--workers", 1, "--dim", 2))
        match handle_type:
            case "embedded":
                handle = shardivf.open(directory, dim=2)
            case "workers":
                handle = shardivf.open(directory, dim=2, workers=2)
            case "connect":
                handle = shardivf.connect(directory)
            case "connect_async":
                handle = BlockingAdapter(runner.run(shardivf.connect_async(directory)), runner)
            case "aio":
                handle = BlockingAdapter(shardivf.aio(shardivf.open(directory, dim=2)), runner)
            case _:
                raise ValueError(f"unknown handle_type {handle_type!r}")
        exit_stack.callback(handle.close)
        yield handle
