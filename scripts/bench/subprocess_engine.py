"""A baseline in a subprocess, which may run another Python version. It is timed in that process."""

import contextlib
import multiprocessing
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from baselines import load_baseline
from dataset import Dataset
from measurement import Engine


class BaselineUnavailableError(Exception):
    """A baseline cannot run. The message gives the reason."""


class SubprocessEngine(Engine):
    """A proxy that forwards each call to the engine in a subprocess."""

    def __init__(self, connection: Connection, rerank_depths: tuple[int, ...]) -> None:
        super().__init__(partial(self._call_remote, "search"), rerank_depths)
        self._connection = connection

    def measure_throughput(self, *arguments: Any) -> float:
        return self._call_remote("measure_throughput", *arguments)

    def _call_remote(self, method_name: str, *arguments: Any) -> Any:
        self._connection.send((method_name, arguments))
        return self._connection.recv()


@contextlib.contextmanager
def start_baseline(python: str, dataset: Dataset, name: str) -> Iterator[Engine]:
    """Yield the baseline `name`, built if necessary, or raise `BaselineUnavailableError`."""
    parent_connection, child_connection = multiprocessing.Pipe()
    descriptor = child_connection.fileno()
    command = [python, __file__, str(descriptor), str(dataset.path), name]
    with subprocess.Popen(command, pass_fds=[descriptor]) as process, parent_connection:
        child_connection.close()
        try:
            handshake = parent_connection.recv()
        except EOFError:
            handshake = f"its process ended with status {process.wait()}"
        if isinstance(handshake, str):
            raise BaselineUnavailableError(handshake)
        yield SubprocessEngine(parent_connection, handshake)


def serve_baseline(connection: Connection, source: str, name: str) -> None:
    """Send the baseline's re-rank depths or an error message, then execute calls until EOF."""
    try:
        engine = load_baseline(Dataset(source), name)
    except ImportError as error:
        connection.send(f"{error.name} is not installed")
        return
    connection.send(engine.rerank_depths)
    with contextlib.suppress(EOFError):
        while True:
            method_name, arguments = connection.recv()
            connection.send(getattr(engine, method_name)(*arguments))


if __name__ == "__main__":
    serve_baseline(Connection(int(sys.argv[1])), *sys.argv[2:])
