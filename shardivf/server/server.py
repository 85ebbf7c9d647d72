"""Startup and shutdown of a server."""

import contextlib

from shardivf.collection.recovery import CollectionSupervisor
from shardivf.model.options import Options
from shardivf.server.dispatcher import RequestDispatcher
from shardivf.server.metrics import MetricsExporter
from shardivf.server.zmq_frontend import ZmqFrontend
from shardivf.server.zmq_listeners import ListenerGroup, validate_listen_url
from shardivf.storage.directory import DataDirectory


class Server:
    """Serves one index to the current user over a Unix socket, and optionally over TCP.

    The constructor opens the index and binds the sockets. The caller must then call `run`, which
    releases them when it returns.

    Args:
        index_directory: The directory of the index, which is created if it does not exist.
        options: The options with which to open the index.
        timeout: The seconds that the index's own operations may go without progress.
        listen_url: A URL of the form `tcp://HOST:PORT`, for clients that have a key.
        metrics_address: The `HOST:PORT` on which to serve Prometheus metrics.

    Attributes:
        endpoint: The bound TCP URL, or None without `listen_url`.
        metrics: The metrics exporter, or None without `metrics_address`.
    """

    def __init__(
        self,
        index_directory: str,
        options: Options,
        timeout: float,
        listen_url: str | None = None,
        metrics_address: str | None = None,
    ) -> None:
        self.endpoint: str | None = None
        self.metrics: MetricsExporter | None = None
        if listen_url is not None:
            validate_listen_url(index_directory, listen_url)
        with contextlib.ExitStack() as resources, contextlib.ExitStack() as on_failure:
            if metrics_address is not None:
                self.metrics = MetricsExporter(metrics_address)
                resources.callback(self.metrics.close)
            listener_group = ListenerGroup()
            resources.callback(listener_group.close)
            # The local listener starts before the log is replayed, so that local clients can
            # connect and wait while a large index opens.
            directory = DataDirectory(index_directory, listener_group.add_local_listener)
            self.supervisor = CollectionSupervisor(directory, options, timeout)
            on_failure.callback(self.supervisor.close)
            if listen_url is not None:
                self.endpoint = listener_group.add_tcp_listener(index_directory, listen_url)
            if self.metrics is not None:
                self.metrics.register_collection(self.supervisor)
            self.dispatcher = RequestDispatcher(self.supervisor)
            self.frontend = ZmqFrontend(listener_group.listeners, self.dispatcher, self.metrics)
            resources.callback(self.frontend.close)
            on_failure.pop_all()
            self._resources = resources.pop_all()

    def run(self) -> None:
        """Serve until `stop` is called. Then close the index, and send the finished replies."""
        with self._resources:
            with contextlib.closing(self.dispatcher):
                self.dispatcher.start()
                self.frontend.run()
            self.frontend.flush_replies()

    def stop(self) -> None:
        """Make `run` return. Any thread or a signal handler may call this."""
        self.frontend.stop()
