"""Runs subprocesses in their own mount namespace, as a container does."""

import subprocess
import sys
import textwrap

import pytest


def can_mount():
    try:
        command = ["unshare", "--mount", "mount", "-t", "tmpfs", "none", "/mnt"]
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


requires_mounts = pytest.mark.skipif(not can_mount(), reason="cannot create a mount namespace")


def build_mount_command(mount_commands):
    """Return a command prefix that runs `mount_commands` in a new namespace, then Python."""
    return [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'{mount_commands} && exec "$@"',
        "sh",
        sys.executable,
    ]


def run_with_mounts(mount_commands, source, *arguments, **options):
    """Return the output of the Python `source`, which must succeed."""
    command = [
        *build_mount_command(mount_commands),
        "-c",
        textwrap.dedent(source),
        *map(str, arguments),
    ]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
