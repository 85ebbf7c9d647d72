import json
import shlex
import sys

import pytest

from shardivf.cli.main import main


class CommandRunner:
    """Runs `shardivf` commands in this process. `stderr` is that of the latest command."""

    def __init__(self, capsys, monkeypatch):
        self._capsys = capsys
        self._monkeypatch = monkeypatch
        self.stderr = ""

    def run_command(self, command_line, expected_status=0):
        """Assert the exit status of the command, and return its standard output."""
        self._monkeypatch.setattr(sys, "argv", ["shardivf", *shlex.split(command_line)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, self.stderr = self._capsys.readouterr()
        assert (exit_info.value.code or 0) == expected_status, self.stderr
        return stdout

    def get_json(self, command_line, expected_status=0):
        """Run the command with --json, and return the decoded output."""
        return json.loads(self.run_command(f"{command_line} --json", expected_status))

    def get_error(self, command_line, expected_status=1):
        """Assert that the command fails with a one-line message, and return that message."""
        self.run_command(command_line, expected_status)
        assert self.stderr.startswith("shardivf: ")
        assert self.stderr.count("\n") == 1
        return self.stderr


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Return a `CommandRunner`, with `tmp_path` as the working directory."""
    monkeypatch.chdir(tmp_path)
    return CommandRunner(capsys, monkeypatch)
