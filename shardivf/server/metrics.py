"""Prometheus metrics of a server. No label value comes from a client's input."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardivf.collection.recovery import CollectionSupervisor
from shardivf.common.optional_imports import import_optional
from shardivf.errors import ERROR_CLASSES_BY_NAME, Error, InvalidInputError, UnavailableError
from shardivf.model.request_table import REQUEST_SPECS
from shardivf.model.requests import GetStatsRequest, Request
from shardivf.model.results import Stats
from shardivf.rpc.address import parse_tcp_url

# The upper bounds of the latency histogram's buckets, from 250 microseconds to 33 seconds.
LATENCY_BUCKETS_SECONDS = [0.00025 * 2**exponent for exponent in range(18)]
# A scrape omits the index's metrics if the index makes no progress for this long.
SCRAPE_TIMEOUT_SECONDS = 5.0
# The `kind` label of a request that failed decoding, authorization or validation.
INVALID_REQUEST_LABEL = "refused"


class _Gauge(NamedTuple):
    name: str
    help_text: str
    get_value: Callable[[Stats], Any]


def _get_total_memory_bytes(stats: Stats) -> int:
    return stats.memory_bytes + stats.centroid_bytes + stats.table_bytes + stats.filter_bytes


_GAUGES = [
    _Gauge("shardivf_records", "The number of live records.", lambda stats: stats.count),
    _Gauge(
        "shardivf_tombstones",
        "The number of deleted entries that still occupy memory.",
        lambda stats: stats.tombstones,
    ),
    _Gauge("shardivf_cells", "The number of cells.", lambda stats: stats.nlist),
    _Gauge(
        "shardivf_imbalance",
        "The imbalance factor, which is 1 if all cells have the same size.",
        lambda stats: stats.imbalance,
    ),
    _Gauge(
        "shardivf_estimated_recall",
        "The estimated recall of a search with default options.",
        lambda stats: stats.estimated_recall,
    ),
    _Gauge(
        "shardivf_upkeep_backlog_seconds",
        "How long background maintenance has had unfinished work.",
        lambda stats: stats.upkeep_seconds,
    ),
    _Gauge("shardivf_workers", "The number of worker processes.", lambda stats: len(stats.workers)),
    _Gauge(
        "shardivf_memory_bytes",
        "The memory used by posting lists, centroids, ids and filters.",
        _get_total_memory_bytes,
    ),
    _Gauge(
        "shardivf_disk_bytes", "The size of the index directory.", lambda stats: stats.disk_bytes
    ),
]


class MetricsExporter:
    """Serves metrics over HTTP on `address`, which has the form `HOST:PORT`.

    Attributes:
        url: The URL to scrape, with the port that the system chose if `address` has port 0.
    """

    def __init__(self, address: str) -> None:
        try:
            host, port = parse_tcp_url(f"tcp://{address}")
        except InvalidInputError:
            raise InvalidInputError(
                f"--metrics takes HOST:PORT, such as 127.0.0.1:9480, not {address!r}"
            ) from None
        prometheus = import_optional("prometheus_client")
        # A `?name[]=` query skips undescribed collectors, and `ProcessCollector` has no `describe`.
        self._registry = prometheus.CollectorRegistry(auto_describe=True)
        self._request_counter = prometheus.Counter(
            "shardivf_requests",
            "The number of completed requests.",
            ["kind"],
            registry=self._registry,
        )
        self._error_counter = prometheus.Counter(
            "shardivf_errors",
            "The number of requests that failed.",
            ["kind", "error"],
            registry=self._registry,
        )
        self._latency_histogram = prometheus.Histogram(
            "shardivf_request_seconds",
            "The time from the arrival of a request to its reply.",
            ["kind"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=self._registry,
        )
        self._overload_counter = prometheus.Counter(
            "shardivf_put_off",
            "The number of requests rejected because of overload, which clients resend.",
            registry=self._registry,
        )
        prometheus.ProcessCollector(registry=self._registry)
        try:
            self._http_server, _ = prometheus.start_http_server(port, host, self._registry)
        except OSError as error:
            raise UnavailableError(
                f"cannot serve metrics on {address}: {error.strerror}"
            ) from error
        url_host, _, _ = address.rpartition(":")  # This keeps the brackets of an IPv6 address.
        self.url = f"http://{url_host}:{self._http_server.server_port}/metrics"

    def register_collection(self, supervisor: CollectionSupervisor) -> None:
        """Add the statistics of the index to every later scrape."""
        self._registry.register(_IndexCollector(supervisor))

    def record_request(
        self, request: Request | None, elapsed_seconds: float, error_type: type[Exception] | None
    ) -> None:
        """Count a completed request. `request` is None if it was invalid or unauthorized."""
        if request is None:
            request_label = INVALID_REQUEST_LABEL
        else:
            request_label = REQUEST_SPECS[type(request)].metric_label
        self._request_counter.labels(request_label).inc()
        self._latency_histogram.labels(request_label).observe(elapsed_seconds)
        if error_type is not None:
            is_public_error = error_type.__name__ in ERROR_CLASSES_BY_NAME
            error_label = error_type.__name__ if is_public_error else Error.__name__
            self._error_counter.labels(request_label, error_label).inc()

    def record_overload_rejection(self) -> None:
        self._overload_counter.inc()

    def close(self) -> None:
        self._http_server.shutdown()
        self._http_server.server_close()


class _IndexCollector:
    """A Prometheus collector that reads the statistics of the index on each scrape."""

    def __init__(self, supervisor: CollectionSupervisor) -> None:
        self._supervisor = supervisor

    def describe(self) -> Iterator[Any]:
        """Return the metric names without querying the index."""
        return _build_metric_families(None)

    def collect(self) -> Iterator[Any]:
        """Yield the index's metrics, or nothing while the index is unavailable."""
        try:
            response = self._supervisor.execute(GetStatsRequest(), SCRAPE_TIMEOUT_SECONDS)
        except Error:
            return
        yield from _build_metric_families(Stats.from_response(response))


def _build_metric_families(stats: Stats | None) -> Iterator[Any]:
    """Yield the index's metric families, without samples if `stats` is None."""
    core = import_optional("prometheus_client.core")
    for gauge in _GAUGES:
        value = None if stats is None else gauge.get_value(stats)
        yield core.GaugeMetricFamily(gauge.name, gauge.help_text, value)
    restart_count = None if stats is None else sum(worker.restarts for worker in stats.workers)
    yield core.CounterMetricFamily(
        "shardivf_worker_restarts",
        "The number of worker restarts since startup or the last resize.",
        restart_count,
    )
