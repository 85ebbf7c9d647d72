"""The `serve` command."""

import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from shardivf.cli.arguments import MetricOption, WorkersOption, resolve_worker_count
from shardivf.cli.output import format_count, print_message
from shardivf.errors import InvalidInputError
from shardivf.model.options import Options, validate_path, validate_timeout

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_server(
    index_directory: Annotated[
        str, Argument(metavar="DIR", help="The index directory, which is created if necessary.")
    ],
    workers: WorkersOption = None,
    dim: Annotated[
        int | None, Option(help="The vector dimension.", show_default="that of the first write")
    ] = None,
    metric: MetricOption = None,
    recall: Annotated[
        float | None, Option(help="The recall target.", show_default="0.95 for a new index")
    ] = None,
    codec: Annotated[
        str | None, Option(help="sq, flat or pq.", show_default="sq for a new index")
    ] = None,
    code_size: Annotated[
        int | None, Option(help="The size of a pq code, in bytes.", show_default="dim / 8")
    ] = None,
    copies: Annotated[
        int | None, Option(help="The number of cells per record, 1 to 4.", show_default="automatic")
    ] = None,
    nlist: Annotated[
        int | None, Option(help="The number of cells.", show_default="automatic")
    ] = None,
    centroids: Annotated[
        Path | None, Option(help="A .npy file of fixed centroids, which are never retrained.")
    ] = None,
    threads: Annotated[
        int | None,
        Option(help="The number of threads in the server process.", show_default="one per CPU"),
    ] = None,
    timeout: Annotated[
        float, Option(help="The seconds without a response after which a worker is replaced.")
    ] = 30.0,
    listen: Annotated[
        str | None,
        Option(metavar="tcp://HOST:PORT", help="Also serve clients that have a key from keygen."),
    ] = None,
    metrics: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Serve Prometheus metrics, without authentication."),
    ] = None,
) -> None:
    """Run a server in the foreground, for shardivf.connect(DIR). Ctrl-C stops it."""
    from shardivf.server.server import Server

    options = Options(
        dim=dim,
        metric=metric,
        workers=resolve_worker_count(workers),
        nlist=nlist,
        centroids=None if centroids is None else _read_centroids(centroids),
        threads=threads,
        recall=recall,
        copies=copies,
        codec=codec,
        code_size=code_size,
    )
    index_path = validate_path(index_directory)
    timeout_seconds = validate_timeout(timeout)
    # While the index opens, a signal raises SystemExit, so that the constructor cleans up.
    _set_stop_handler(sys.exit)
    server = Server(index_path, options, timeout_seconds, listen, metrics)
    _set_stop_handler(server.stop)

    # Scripts wait for the word "ready", and read the TCP endpoint from the end of the line.
    ready_message = (
        f"shardivf is ready: serving {index_path!r} with {format_count(options.workers, 'worker')}"
    )
    if server.metrics:
        ready_message += f", metrics at {server.metrics.url}"
    if server.endpoint:
        ready_message += f", at {server.endpoint}"
    print_message(ready_message)
    server.run()


def _set_stop_handler(stop: Callable[[], object]) -> None:
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, lambda signal_number, frame: stop())


def _read_centroids(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise InvalidInputError(
            f"cannot read centroids from {path}, which must be a .npy file: {error}"
        ) from error
