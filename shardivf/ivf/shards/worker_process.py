"""One worker process, and the sockets that connect to it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import zmq

import shardivf_workers
from shardivf.errors import translate_resource_error
from shardivf_workers import sockets
from shardivf_workers.kernel_cache import get_worker_variables
from shardivf_workers.shared_memory import create_shared_memory, duplicate_descriptor

# A worker that misses this many consecutive heartbeats is stopped or swapped out, and is killed.
MAX_MISSED_HEARTBEAT_COUNT = 12
# The amount of a worker's stderr that an error message includes.
STDERR_TAIL_BYTES = 2000
# How long `kill` waits for a worker that is already exiting, in order to report its own status.
EXIT_TIMEOUT_SECONDS = 1
# The interval between attempts to connect to a worker that has not bound its socket yet.
RECONNECT_INTERVAL_MILLISECONDS = 10


class WorkerUnavailableError(Exception):
    """A worker cannot serve a request. Callers retry or translate this; users never see it."""


class WorkerExitedError(WorkerUnavailableError):
    """The worker process `pid` exited before it responded."""

    def __init__(self, pid: int, exit_description: str) -> None:
        super().__init__(exit_description)
        self.pid = pid


class WorkerTimeoutError(WorkerUnavailableError):
    """A worker is running, but did not respond within the timeout."""


class WorkerProcess:
    """Starts a worker that binds `socket_path` and inherits `memory_descriptors`.

    Threads may send requests concurrently, because each request takes its own socket from a pool.
    """

    def __init__(
        self, context: zmq.Context, socket_path: str, memory_descriptors: Sequence[int]
    ) -> None:
        self._context = context
        self._socket_path = socket_path
        self._idle_sockets: list[zmq.Socket] = []
        self._is_hung = False
        with contextlib.ExitStack() as cleanup_on_error, contextlib.ExitStack() as child_resources:
            # The worker's heartbeat updates the modification time of its stderr file. That time is
            # 0 until the first heartbeat.
            self._stderr_file = cleanup_on_error.enter_context(
                open(create_shared_memory(), "rb", buffering=0)
            )
            os.utime(self._stderr_file.fileno(), (0, 0))
            # Each process detects the other's exit, whatever its cause, as the end of this stream.
            self._liveness_socket, child_socket = socket.socketpair()
            cleanup_on_error.enter_context(self._liveness_socket)
            child_resources.enter_context(child_socket)
            liveness_descriptor = duplicate_descriptor(child_socket.fileno())
            child_resources.callback(os.close, liveness_descriptor)
            descriptors = [liveness_descriptor, *memory_descriptors]
            interpreter = [sys.executable, "-P", "-X", "faulthandler"]
            self._process = subprocess.Popen(
                [*interpreter, "-m", "shardivf_workers", socket_path, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr_file,
                pass_fds=descriptors,
                env=_create_environment(),
                # Ctrl-C must reach only the program that opened the index.
                start_new_session=True,
            )
            cleanup_on_error.pop_all()
        self.pid = self._process.pid

    def send_request(self, message: bytes) -> zmq.Socket:
        """Send `message`, and return a socket to pass to `receive_response` or else to close."""
        try:
            pooled_socket = self._idle_sockets.pop()
        except IndexError:
            pooled_socket = self._connect_socket()
        try:
            sockets.send_message(pooled_socket, message)
        except BaseException:
            pooled_socket.close()
            raise
        return pooled_socket

    def _connect_socket(self) -> zmq.Socket:
        try:
            new_socket = sockets.create_socket(self._context, zmq.DEALER)
        except zmq.ZMQError as error:
            reason = translate_resource_error(error) or error
            raise WorkerUnavailableError(
                f"worker process {self.pid} cannot be reached: {reason}"
            ) from error
        new_socket.reconnect_ivl = RECONNECT_INTERVAL_MILLISECONDS
        new_socket.connect(f"ipc://{self._socket_path}")
        return new_socket

    def receive_response(self, pooled_socket: zmq.Socket, timeout: float) -> Any:
        """Return the decoded response, and put `pooled_socket` back into the pool.

        Raises `WorkerExitedError` or `WorkerTimeoutError`. After any error the socket is closed,
        so that a late response cannot be mistaken for that of another request.
        """
        try:
            if not self._wait_for_response(pooled_socket, timeout):
                raise WorkerExitedError(self.pid, self._describe_exit("died"))
            response = sockets.receive_response(pooled_socket)
        except BaseException:
            pooled_socket.close()
            raise
        self._idle_sockets.append(pooled_socket)
        return response

    def _wait_for_response(self, pooled_socket: zmq.Socket, timeout: float) -> bool:
        """Return True when a response is readable, or False if the worker exits first.

        Time is measured by counting heartbeat intervals and not by a clock, so a suspension of this
        process or of the machine does not count against the worker.
        """
        interval_seconds = sockets.HEARTBEAT_INTERVAL_SECONDS
        remaining_seconds = timeout
        previous_heartbeat = 0
        missed_heartbeats = 0
        while not sockets.wait_for_message(
            pooled_socket, min(remaining_seconds, interval_seconds), self._liveness_socket.fileno()
        ):
            if self._is_exiting():
                return sockets.is_readable(pooled_socket)
            heartbeat = os.fstat(self._stderr_file.fileno()).st_mtime_ns
            if heartbeat > 0 and heartbeat == previous_heartbeat:
                missed_heartbeats += 1
            else:
                missed_heartbeats = 0
            previous_heartbeat = heartbeat
            if missed_heartbeats >= MAX_MISSED_HEARTBEAT_COUNT:
                self._is_hung = True
                self._process.kill()
                continue
            remaining_seconds -= interval_seconds
            if remaining_seconds <= 0:
                raise WorkerTimeoutError(
                    f"worker process {self.pid} did not respond within {timeout:g} s"
                )
        return True

    def _is_exiting(self) -> bool:
        """Return whether the worker's end of the liveness socket is closed."""
        descriptor = self._liveness_socket.fileno()
        return descriptor >= 0 and bool(zmq.zmq_poll([(descriptor, sockets.ZMQ_POLLIN)], 0))

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> str:
        """Kill the worker if it is running, wait for it, and return a description of its exit.

        There is no graceful shutdown, because a worker holds nothing that is not in the log.
        """
        if self._is_exiting():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_TIMEOUT_SECONDS)
        self._process.kill()
        return_code = self._process.wait()
        if return_code >= 0:
            return self._describe_exit(f"ended (exit status {return_code})")
        return self._describe_exit(f"ended ({signal.strsignal(-return_code)})")

    def _describe_exit(self, outcome: str) -> str:
        if self._is_hung:
            outcome = "hung, and was killed"
        description = f"worker process {self.pid} {outcome}"
        if stderr_tail := self._read_stderr_tail():
            description += f"; the end of its stderr was:\n{stderr_tail}"
        return description

    def _read_stderr_tail(self) -> str:
        if self._stderr_file.closed:
            return ""
        descriptor = self._stderr_file.fileno()
        offset = max(os.fstat(descriptor).st_size - STDERR_TAIL_BYTES, 0)
        return os.pread(descriptor, STDERR_TAIL_BYTES, offset).decode(errors="replace").strip()

    def close(self) -> None:
        """Kill the worker and release its sockets. No request may be in progress."""
        self.kill()
        while self._idle_sockets:
            self._idle_sockets.pop().close()
        self.release_after_fork()
        if os.path.lexists(self._socket_path):
            os.unlink(self._socket_path)

    def release_after_fork(self) -> None:
        """Close this process's descriptors, so that a forked child cannot keep the worker alive."""
        self._liveness_socket.close()
        self._stderr_file.close()


def _create_environment() -> dict[str, str]:
    """Return the environment variables of a worker."""
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(_get_worker_import_path()),
        **get_worker_variables(),
        "OPENBLAS_NUM_THREADS": "1",
        # Without these, glibc unmaps the pages of each large message, and faults them in again for
        # the next one.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    }


def _get_worker_import_path() -> list[str]:
    """Return `sys.path` without the directories whose modules could shadow a worker's imports.

    Those are the script's directory and the working directory, unless `shardivf_workers` itself was
    imported from there.
    """
    excluded_directories = {""}
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    try:
        script_path = os.path.abspath(sys.argv[0] if sys.argv else "")
        excluded_directories.add(os.path.dirname(script_path))
        excluded_directories.add(os.getcwd())
    except FileNotFoundError:
        # The working directory was deleted, and Python cannot start with a relative entry then.
        entries = [entry for entry in entries if os.path.isabs(entry)]
    package_directory = shardivf_workers.__path__[0]
    excluded_directories.discard(os.path.dirname(package_directory))
    return [entry for entry in entries if entry not in excluded_directories]
