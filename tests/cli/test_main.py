"""Help, error reporting and terminal output, which all commands share."""

import os
import pty
import subprocess
import sys

import numpy as np
import pytest
from helpers.datasets import make_collinear_vectors
from helpers.processes import PythonProcess
from helpers.server import run_server_in_thread
from rich.console import Console

import shardivf
from shardivf.cli.main import COMMANDS
from shardivf.cli.output import Bar

# This text has Rich markup, an ANSI escape, a bidirectional override and an emoji code.
ADVERSARIAL_TEXT = "[bold]x[/] \x1b[31m\u202e:smile:"


@pytest.mark.parametrize(
    ("command_line", "exit_status", "message"),
    [
        ("lode", 2, "No such command"),
        ("load index", 2, "Missing argument"),
        ("load new absent.csv", 1, "absent.csv: No such file"),
        ("load index q.npy --ids a --no-ids", 1, "not both"),
        ("search new q.npy", 1, "contains no shardivf index"),
        ("search index q.npy -k many", 2, "Invalid value for '-k'"),
        ("search index q.npy -k 0", 1, "k must be"),
        ("search index q.npy", 1, "q.npy, row 0: the vector has 3 dimensions, but the index has 2"),
        ("search index q.npy --where year=3", 1, "must be JSON"),
        ("delete index", 1, "pass the ids"),
        ("delete index --where {}", 1, "every record"),
        ("delete index abc", 1, "'abc'"),
        ("export index out.csv", 1, "must end in"),
        ("export index nowhere/out.npy", 1, "No such file"),
        ("resize index 2", 1, "no server is serving"),
        ("stats tcp://127.0.0.1:1", 1, "needs key_file"),
        ("check new", 1, "No such file"),
    ],
)
def test_invalid_command_prints_one_line_and_changes_nothing(
    cli, command_line, exit_status, message
):
    with shardivf.open("index") as index:
        index.upsert(1, [1, 2])
    np.save("q.npy", [[1, 2, 3]])

    assert message in cli.get_error(command_line, exit_status)

    assert sorted(os.listdir()) == ["index", "q.npy"]
    with shardivf.open("index") as index:
        assert [records.ids.tolist() for records in index.scan()] == [[1]]


def test_help_of_every_command_has_an_example(cli):
    for command in COMMANDS:
        help_text = " ".join(cli.run_command(f"{command.name} --help").split())
        assert f"Example: shardivf {command.name} " in help_text


def test_no_arguments_print_the_help(cli):
    assert "--install-completion" in cli.run_command("")


def test_version_option_prints_the_package_name(cli):
    assert cli.run_command("--version").split()[0] == "shardivf"


def test_help_does_not_import_numba_or_zeromq():
    with PythonProcess("-X", "importtime", "-m", "shardivf", "--help") as process:
        help_text, import_log = process.communicate()
    assert "Usage" in help_text
    assert "numba" not in import_log
    assert "zmq" not in import_log


def test_markup_and_control_characters_in_ids_metadata_and_paths_are_escaped(cli):
    with shardivf.open("index") as index:
        index.upsert(ADVERSARIAL_TEXT, [1], {ADVERSARIAL_TEXT: ADVERSARIAL_TEXT})
    np.save("q.npy", [[1]])

    output = cli.run_command("search index q.npy --metadata")
    output += cli.get_error(f"load index '{ADVERSARIAL_TEXT}.npy'")

    assert output.count("[bold]x[/] \\") == 4
    assert output.count(":smile:") == 4
    assert output.replace("\n", "").isprintable()


def test_bar_of_a_tiny_fraction_is_visible():
    (line,) = Console(width=20).render_lines(Bar(np.float64(1e-6)), pad=False)
    assert [segment.text for segment in line] == ["▏"]


def test_terminal_shows_progress_and_closed_pipe_prints_nothing(index_directory, tmp_path):
    path = tmp_path / "a.npy"
    _, vectors = make_collinear_vectors(3000)
    np.save(path, vectors)
    with run_server_in_thread(index_directory):
        controller_descriptor, terminal_descriptor = pty.openpty()
        subprocess.run(
            [sys.executable, "-m", "shardivf", "load", index_directory, path],
            stderr=terminal_descriptor,
            stdout=subprocess.DEVNULL,
            env=os.environ | {"TERM": "xterm"},
            check=True,
        )
        assert b"records/s" in os.read(controller_descriptor, 1 << 16)
        os.close(controller_descriptor)
        os.close(terminal_descriptor)

        with PythonProcess("-m", "shardivf", "search", index_directory, path, "--json") as process:
            process.read_line()
            process.stdout.close()
            assert process.stderr.read() == ""
