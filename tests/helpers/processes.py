"""Helpers that start Python subprocesses and wait for conditions."""

import subprocess
import sys
import textwrap
import time

import psutil

POLL_INTERVAL_SECONDS = 0.02
PROCESS_TIMEOUT_SECONDS = 200
SERVER_SHUTDOWN_TIMEOUT_SECONDS = 30


def wait_until(condition, timeout=30):
    """Poll `condition` until it returns a true value, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} s"
        time.sleep(POLL_INTERVAL_SECONDS)


def has_exited(pid):
    """Return whether the process has exited, even if its parent has not reaped it."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class PythonProcess(subprocess.Popen):
    """Runs `python *arguments` with text pipes. Leaving its `with` block kills it."""

    def __init__(self, *arguments, **options):
        super().__init__(
            [sys.executable, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    def read_line(self):
        """Return the next line of stdout, stripped. At end of file, fail with the stderr text."""
        line = self.stdout.readline()
        assert line, self.stderr.read()
        return line.strip()

    def __exit__(self, *exception_info):
        self.kill()
        return super().__exit__(*exception_info)


class ServerProcess(PythonProcess):
    """Runs `shardivf serve *arguments`, and waits for its first output line, `ready_line`."""

    def __init__(self, *arguments, **options):
        super().__init__("-m", "shardivf", "serve", *arguments, **options)
        self.ready_line = self.read_line()

    def __exit__(self, *exception_info):
        self.terminate()
        try:
            self.wait(SERVER_SHUTDOWN_TIMEOUT_SECONDS)
        finally:
            super().__exit__(*exception_info)


def start_script(source, *arguments, **options):
    """Return a `PythonProcess` that runs the dedented `source`, with `arguments` in `sys.argv`."""
    return PythonProcess("-c", textwrap.dedent(source), *arguments, **options)


def get_output(process, stdin_text=None):
    """Wait for `process`, assert that it succeeded, and return its stripped stdout."""
    with process:
        stdout, stderr = process.communicate(stdin_text, timeout=PROCESS_TIMEOUT_SECONDS)
    assert process.returncode == 0, stderr
    return stdout.strip()
