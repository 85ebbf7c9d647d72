"""The keys of each command's --json output, on which users' programs depend."""

from pathlib import Path

import numpy as np
import pytest
from helpers.server import run_server_in_thread

import shardivf
from shardivf.cli.main import COMMANDS

VECTORS = np.float32([[1.5, 2.5, 3.5], [4.5, 5.5, 6.5], [7.5, 8.5, 9.5]])
STATS_KEYS = {
    "dim",
    "metric",
    "count",
    "nlist",
    "copies",
    "codec",
    "cell_sizes",
    "tombstones",
    "memory_bytes",
    "centroid_bytes",
    "table_bytes",
    "filter_bytes",
    "disk_bytes",
    "recall",
    "estimated_recall",
    "workers",
    "has_string_ids",
    "largest_id",
    "upkeep_seconds",
    "imbalance",
}
CHECK_KEYS = {"faults", "notices", "whole", "lost_ids", "is_certain"}
KEYS_BY_COMMAND_LINE = {
    "load index query.npy": {"loaded", "count", "seconds", "metric"},
    "search index query.npy": {"ids", "distances"},
    "search index query.npy --metadata": {"ids", "distances", "metadata"},
    "delete index 1": {"deleted", "count"},
    "export index out.npy": {"exported"},
    "stats index": STATS_KEYS,
    "tune index query.npy -k 1": {"k", "nprobe", "recall", "scanned", "seconds", "knee"},
    "optimize index": {"nlist", "copies"},
    "purge index": {"disk_bytes"},
    "keygen index app.key": {"key_file", "allowed_by", "read_only"},
    "snapshot index copy": {"snapshot"},
    "check index": CHECK_KEYS,
}


@pytest.fixture
def populated_index(cli, index_directory):
    """Create the closed index "index" and the file "query.npy" in the working directory."""
    with shardivf.open(index_directory) as index:
        index.upsert([0, 1, 2], VECTORS)
    np.save("query.npy", VECTORS[:1])


@pytest.mark.parametrize("command_line", KEYS_BY_COMMAND_LINE)
def test_json_output_has_exactly_the_expected_keys(cli, populated_index, command_line):
    assert cli.get_json(command_line).keys() == KEYS_BY_COMMAND_LINE[command_line]


def test_resize_and_worker_stats_have_exactly_the_expected_keys(
    cli, populated_index, index_directory
):
    with run_server_in_thread(index_directory):
        assert cli.get_json("resize index 1") == {"workers": 1}
        stats = cli.get_json("stats index")
    assert stats.keys() == STATS_KEYS
    (worker_stats,) = stats["workers"]
    assert worker_stats.keys() == {"pid", "cells", "entries", "restarts"}


def test_corruption_site_has_exactly_the_expected_keys(cli, populated_index, index_directory):
    vector_bytes = VECTORS[1].tobytes()
    for path in Path(index_directory).iterdir():
        if path.is_file() and vector_bytes in path.read_bytes():
            path.write_bytes(path.read_bytes().replace(vector_bytes, vector_bytes[::-1]))

    report = cli.get_json("check index", expected_status=1)

    assert report.keys() == CHECK_KEYS
    assert report["lost_ids"] == [1]
    assert report["faults"][0].keys() == {"path", "offset", "fault"}


def test_every_command_with_json_output_is_covered():
    covered_names = {command_line.split()[0] for command_line in KEYS_BY_COMMAND_LINE} | {"resize"}
    assert {command.name for command in COMMANDS} - covered_names == {"serve", "demo"}
