"""The Prometheus endpoint of a server."""

import contextlib
import http.client
from urllib.parse import urlsplit

import pytest
from helpers.datasets import make_collinear_vectors
from helpers.server import run_server_in_thread
from prometheus_client.parser import text_string_to_metric_families

import shardivf


def scrape_metrics(server, query_string=""):
    """Return the value of each sample, keyed by a tuple of its name and its label values."""
    url = urlsplit(server.metrics.url)
    with contextlib.closing(http.client.HTTPConnection(url.netloc)) as connection:
        connection.request("GET", url.path + query_string)
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.fixture
def server(index_directory):
    with run_server_in_thread(index_directory, metrics="127.0.0.1:0") as server:
        yield server


def test_server_counts_requests_and_errors_and_reports_index_statistics(server, index_directory):
    with shardivf.connect(index_directory) as index:
        index.upsert(*make_collinear_vectors(20_000))
        for _ in range(3):
            index.search([0, 0])
        with pytest.raises(shardivf.DuplicateIdError):
            index.insert(1, [1, 1])
        samples = scrape_metrics(server)
        stats = index.stats()
    assert samples["shardivf_requests_total", "search"] == 3
    assert samples["shardivf_requests_total", "write"] == 2
    assert samples["shardivf_request_seconds_bucket", "search", "+Inf"] == 3
    error_samples = {
        key: value for key, value in samples.items() if key[0] == "shardivf_errors_total"
    }
    assert error_samples == {("shardivf_errors_total", "DuplicateIdError", "write"): 1}
    assert samples["shardivf_records",] == 20_000
    assert samples["shardivf_worker_restarts_total",] == 0
    assert 0.9 < samples["shardivf_estimated_recall",] <= 1
    assert samples["shardivf_imbalance",] >= 1
    assert samples["shardivf_disk_bytes",] > stats.disk_bytes / 2
    assert samples["shardivf_memory_bytes",] > stats.disk_bytes / 2


def test_metric_names_are_exactly_the_documented_ones(server, index_directory):
    with (
        shardivf.connect(index_directory) as index,
        pytest.raises(shardivf.DuplicateIdError),
    ):
        index.upsert(1, [1, 1])
        index.insert(1, [1, 1])
    names = {
        name.removeprefix("shardivf_")
        for name, *_ in scrape_metrics(server)
        if name.startswith("shardivf_") and not name.endswith("_created")
    }
    assert names == {
        "cells",
        "disk_bytes",
        "errors_total",
        "estimated_recall",
        "imbalance",
        "memory_bytes",
        "put_off_total",
        "records",
        "request_seconds_bucket",
        "request_seconds_count",
        "request_seconds_sum",
        "requests_total",
        "tombstones",
        "upkeep_backlog_seconds",
        "worker_restarts_total",
        "workers",
    }


def test_every_metric_can_be_selected_by_name(server, index_directory):
    with shardivf.connect(index_directory) as index:
        index.upsert(*make_collinear_vectors(10))
    for metric_name in {name for name, *_ in scrape_metrics(server)}:
        samples = scrape_metrics(server, f"?name[]={metric_name}")
        assert {name for name, *_ in samples} == {metric_name}


def test_invalid_or_used_address_is_rejected_before_the_directory_is_created(server, tmp_path):
    expected_messages = {"9480": "HOST:PORT", urlsplit(server.metrics.url).netloc: "already in use"}
    for address, expected_message in expected_messages.items():
        with (
            pytest.raises(shardivf.Error, match=expected_message),
            run_server_in_thread(tmp_path / "other", metrics=address),
        ):
            pass
    assert not (tmp_path / "other").exists()
