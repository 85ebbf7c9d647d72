"""The `serve` command, and commands that connect to a running server."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers.processes import PythonProcess
from helpers.server import run_server_in_thread

import shardivf
from shardivf.model.options import get_usable_cpu_count
from shardivf.rpc.keys import create_client_key

REPOSITORY_ROOT = Path(__file__).parents[2]


def test_serve_accepts_the_options_of_open_and_defaults_to_one_worker_per_cpu(
    index_directory, tmp_path, start_server
):
    centroids_path = tmp_path / "centroids.npy"
    np.save(centroids_path, np.eye(3))
    server = start_server(
        index_directory, "--metric", "ip", "--dim", 3, "--centroids", centroids_path, "--threads", 1
    )
    with shardivf.connect(index_directory) as index:
        assert index.metric == "ip"
        assert index.dim == 3
        assert index.centroids().tolist() == np.eye(3).tolist()
        assert len(index.stats().workers) == min(get_usable_cpu_count(), 8)
    assert "ready" in server.ready_line


def test_ready_line_ends_with_the_tcp_endpoint(index_directory, tmp_path, start_server):
    create_client_key(index_directory, str(tmp_path / "key"), read_only=False)
    server = start_server(
        index_directory, "--workers", 0, "--listen", "tcp://127.0.0.1:0", "--metrics", "127.0.0.1:0"
    )
    assert re.fullmatch(
        r"shardivf is ready: .*, metrics at http://\S+, at tcp://127\.0\.0\.1:\d+",
        server.ready_line,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--metric", "taxi"], "metric must be"),
        (["--workers", -2], "workers must be"),
        (["--centroids", __file__], ".npy file"),
    ],
)
def test_invalid_serve_option_prints_one_line_and_no_traceback(index_directory, arguments, message):
    with PythonProcess("-m", "shardivf", "serve", index_directory, *arguments) as process:
        stdout, stderr = process.communicate()
    assert process.returncode == 1
    assert stdout == ""
    assert stderr.count("\n") == 1
    assert message in stderr


def test_launch_cluster_script_serves_from_a_checkout(tmp_path):
    command = [REPOSITORY_ROOT / "scripts/launch_cluster", "relative", "--workers", "1"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert "ready" in server.stdout.readline()
            assert len(shardivf.connect(tmp_path / "relative")) == 0
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.mark.parametrize("use_tcp", [False, True])
def test_commands_connect_to_a_running_server_without_importing_numba(
    cli, index_directory, tmp_path, use_tcp
):
    Path("a.csv").write_text("id,x,y,genre\n1,0.5,0,drama\n2,1.5,0,comedy\n")
    create_client_key(index_directory, str(tmp_path / "key"), read_only=False)
    with run_server_in_thread(index_directory, "tcp://127.0.0.1:0") as server:
        location = f"{server.endpoint} --key-file key" if use_tcp else "index"
        assert "metadata from 'genre'" in cli.run_command(f"load {location} a.csv --string-ids")
        assert "has metric='l2'" in cli.get_error(f"load {location} a.csv --metric ip")
        cli.run_command(f"load {location} a.csv")

        search_output = cli.run_command(
            f"""search {location} a.csv --where '{{"genre": "comedy"}}' --metadata --json"""
        )
        first_result = json.loads(search_output.splitlines()[0])
        assert first_result == {"ids": ["2"], "distances": [1], "metadata": [{"genre": "comedy"}]}
        assert "Deleted 1 record." in cli.run_command(f"delete {location} 1")

        arguments = ["-X", "importtime", "-m", "shardivf", "stats", *location.split(), "--json"]
        with PythonProcess(*arguments) as process:
            stats_output, import_log = process.communicate()
    assert json.loads(stats_output)["count"] == 1
    assert "numba" not in import_log
