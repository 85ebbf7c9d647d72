"""Kill workers, the server or both at random under a mixed load. Exit with 1 on any violation.

    python scripts/stress/kills.py --kills 1000

Two writers compare the index with their acknowledged writes, and a searcher compares it with brute
force. A third writer cancels writes, or lets them time out while the server is suspended, and
checks that none is applied late. One kill in five is followed by another during recovery. At the
end, no process, socket or unexpected file may remain, and `shardivf check` must find no corruption.
"""

import argparse
import contextlib
import enum
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from harness import (
    LONG_TIMEOUT_SECONDS,
    SHORT_TIMEOUT_SECONDS,
    STATIC_ROW_COUNT,
    AbandoningWriter,
    ServerProcess,
    VerifyingSearcher,
    VerifyingWriter,
    check_invariant,
    make_static_vectors,
    wait_for_exit,
)

import shardivf

type Writer = VerifyingWriter | AbandoningWriter
type Client = Writer | VerifyingSearcher

EXPECTED_FILE_NAME_REGEX = re.compile(r"log-\d{16}|settings|manifest|checkpoint|reserve|lock")
# The delay between two steps of a client.
STEP_INTERVAL_SECONDS = 0.01
# The probability that the next kill does not wait for the recovery from the previous one.
KILL_DURING_RECOVERY_PROBABILITY = 0.2
KILLS_PER_PROGRESS_REPORT = 100


class KillTarget(enum.StrEnum):
    WORKER = "kills of one worker"
    SERVER = "kills of the server"
    ALL = "kills of all processes"


def choose_target(server: ServerProcess, rng: random.Random) -> KillTarget:
    """Choose a worker half of the time, if the server has started any."""
    targets = [KillTarget.SERVER, KillTarget.ALL]
    if server.process.children():
        targets = [KillTarget.WORKER, KillTarget.WORKER, *targets]
    return rng.choice(targets)


def kill_target(server: ServerProcess, target: KillTarget, rng: random.Random) -> None:
    """Send SIGKILL to `target`. If that includes the server, start a new one."""
    workers = server.process.children()
    match target:
        case KillTarget.WORKER:
            workers_to_kill = rng.sample(workers, min(len(workers), 1))
        case KillTarget.SERVER:
            workers_to_kill = []
        case KillTarget.ALL:
            workers_to_kill = workers
    for worker in workers_to_kill:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
    if target is not KillTarget.WORKER:
        server.kill()
        check_invariant(all(map(wait_for_exit, workers)), "a worker did not exit with its server")
        server.start()


def suspend_server_briefly(server: ServerProcess) -> None:
    """Suspend the server until writes time out, so that it receives them along with later ones."""
    server.process.suspend()
    time.sleep(4 * SHORT_TIMEOUT_SECONDS)
    server.process.resume()


def run_kill_loop(
    server: ServerProcess, index: shardivf.Index, kill_count: int, seed: int
) -> Counter[str]:
    """Kill processes `kill_count` times under load, and return the counts of all operations."""
    rng = random.Random(seed)
    should_stop = threading.Event()
    kill_counts = Counter[str]()
    writers: list[Writer] = [
        VerifyingWriter(index, writer_index=0),
        VerifyingWriter(index, writer_index=1),
        AbandoningWriter(server.index_directory, writer_index=2),
    ]
    clients: list[Client] = [*writers, VerifyingSearcher(index, seed=2)]
    recovery_searcher = VerifyingSearcher(index, seed=1)

    def run_client(client: Client) -> None:
        while not should_stop.wait(STEP_INTERVAL_SECONDS):
            client.run_step()

    with ThreadPoolExecutor(len(clients)) as pool:
        futures = [pool.submit(run_client, client) for client in clients]
        is_server_starting = False
        try:
            while kill_counts.total() < kill_count and not any(future.done() for future in futures):
                if is_server_starting:
                    time.sleep(rng.uniform(0, 1))
                else:
                    time.sleep(rng.uniform(0, 0.4))
                    suspend_server_briefly(server)
                    time.sleep(rng.uniform(0, 0.1))
                target = choose_target(server, rng)
                kill_target(server, target, rng)
                kill_counts[target] += 1
                if target is not KillTarget.WORKER:
                    is_server_starting = True
                is_last_kill = kill_counts.total() == kill_count
                if rng.random() > KILL_DURING_RECOVERY_PROBABILITY or is_last_kill:
                    if is_server_starting:
                        server.wait_until_ready()
                        is_server_starting = False
                    recovery_searcher.run_step()
                if kill_counts.total() % KILLS_PER_PROGRESS_REPORT == 0:
                    descriptor_count = server.process.num_fds()
                    progress = f"{kill_counts.total()} kills; {descriptor_count} descriptors"
                    print(progress, file=sys.stderr)
        finally:
            should_stop.set()
    for future in futures:
        future.result()
    for writer in writers:
        writer.verify_records()
    return sum((client.operation_counts for client in clients), kill_counts)


def verify_clean_shutdown(server: ServerProcess, workers: list[psutil.Process]) -> None:
    check_invariant(
        all(map(wait_for_exit, workers)) and server.process.returncode == 0,
        "the server did not shut down cleanly",
    )
    leaked_paths = list(server.temporary_directory.iterdir())
    for path in server.index_directory.iterdir():
        if not EXPECTED_FILE_NAME_REGEX.fullmatch(path.name):
            leaked_paths.append(path)
    check_invariant(not leaked_paths, f"unexpected files remain: {leaked_paths}")
    stderr = server.stderr_path.read_text()
    traceback_offset = stderr.find("Traceback")
    check_invariant(traceback_offset < 0, stderr[traceback_offset:][:3000])
    subprocess.run([sys.executable, "-m", "shardivf", "check", server.index_directory], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # The path must be short enough for the Unix sockets in it.
    with tempfile.TemporaryDirectory(dir="/tmp") as work_directory:
        server = ServerProcess(Path(work_directory), worker_count=2)
        try:
            server.wait_until_ready()
            with shardivf.connect(server.index_directory, timeout=LONG_TIMEOUT_SECONDS) as index:
                index.upsert(range(STATIC_ROW_COUNT), make_static_vectors())
                operation_counts = run_kill_loop(server, index, arguments.kills, arguments.seed)
            workers = server.process.children()
        finally:
            server.terminate()
        verify_clean_shutdown(server, workers)
    summary = ", ".join(f"{count:,} {name}" for name, count in operation_counts.items())
    print(f"{arguments.kills} kills violated no guarantee: {summary}")


if __name__ == "__main__":
    main()
