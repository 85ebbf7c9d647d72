"""Shared parts of the stress tests: a server process, and clients that verify every response.

Each client has a `run_step` method, and counts its operations in `operation_counts`.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import shardivf

DIM = 32
# The static records have the ids below this number, and are never modified.
STATIC_ROW_COUNT = 6000
# The `k` of each search among the static records.
NEIGHBOR_COUNT = 100
IDS_PER_WRITER = 400
ROWS_PER_WRITE = 20
# A `VerifyingWriter` reads all of its records back once per this many writes.
WRITES_PER_VERIFICATION = 5
# The number of ids on which an `AbandoningWriter` checks the order of writes.
CHECKED_ID_COUNT = 20
# A suspended or restarting server exceeds the short timeout, but not the long one.
SHORT_TIMEOUT_SECONDS = 0.1
LONG_TIMEOUT_SECONDS = 120
# Added to every coordinate of a writer's vectors, so that searches for static records exclude them.
WRITER_VECTOR_OFFSET = 100
# Stored in the metadata of written records, to make the log grow faster.
PADDING_TEXT = "x" * 500


class RecordBatch(NamedTuple):
    """The positional arguments of `insert` and `upsert`."""

    ids: np.ndarray
    vectors: np.ndarray
    metadata: list[dict[str, Any]]


class ServerProcess:
    """A restartable `shardivf serve` process that keeps all of its files in `work_directory`."""

    def __init__(self, work_directory: Path, worker_count: int) -> None:
        self.index_directory = work_directory / "index"
        self.temporary_directory = work_directory / "tmp"
        self.stderr_path = work_directory / "stderr"
        self._worker_count = worker_count
        self.temporary_directory.mkdir()
        self.start()

    def start(self) -> None:
        arguments = ["serve", str(self.index_directory), "--workers", str(self._worker_count)]
        overrides = {"TMPDIR": str(self.temporary_directory), "OPENBLAS_NUM_THREADS": "1"}
        with self.stderr_path.open("a") as stderr:
            self.process = psutil.Popen(
                [sys.executable, "-m", "shardivf", *arguments],
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=os.environ | overrides,
            )

    def wait_until_ready(self) -> None:
        if b"ready" not in self.process.stdout.readline():
            raise SystemExit(f"the server did not start:\n{self.stderr_path.read_text()[-2000:]}")

    def terminate(self) -> None:
        """Shut the server down with SIGTERM, and wait for it to exit."""
        self.process.terminate()
        self._wait_for_exit()

    def kill(self) -> None:
        """Kill the server, but not its workers, with SIGKILL, and wait for it to exit."""
        self.process.kill()
        self._wait_for_exit()

    def _wait_for_exit(self) -> None:
        self.process.wait()
        self.process.stdout.close()


def make_static_vectors() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((STATIC_ROW_COUNT, DIM), np.float32)


def make_versioned_vectors(ids: np.ndarray, versions: np.ndarray) -> np.ndarray:
    """Return one vector per id that is a deterministic function of the id and its version."""
    frequencies = ids * 7.1 + versions * 1.3
    vectors = WRITER_VECTOR_OFFSET + np.sin(frequencies[:, None] * np.arange(1, DIM + 1))
    return vectors.astype(np.float32)


def make_records(ids: np.ndarray, version: int) -> RecordBatch:
    vectors = make_versioned_vectors(ids, np.full(len(ids), version))
    return RecordBatch(ids, vectors, [{"version": version, "text": PADDING_TEXT}] * len(ids))


def get_writer_ids(writer_index: int) -> np.ndarray:
    """Return the ids that only the writer with `writer_index` modifies."""
    return STATIC_ROW_COUNT + writer_index * IDS_PER_WRITER + np.arange(IDS_PER_WRITER)


def check_invariant(condition: object, message: str) -> None:
    """Raise `AssertionError` unless `condition` is true, even under `python -O`."""
    if not condition:
        raise AssertionError(message)


def wait_for_exit(process: psutil.Process, timeout: float = 10) -> bool:
    """Return whether `process`, which need not be a child, exits within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.02)
    return True


class VerifyingSearcher:
    """Compares exhaustive searches with brute force, which detects a shard that was skipped."""

    def __init__(self, index: shardivf.Index, seed: int) -> None:
        self.operation_counts = Counter[str]()
        self._index = index
        self._rng = np.random.default_rng(seed)
        self._static_vectors = make_static_vectors()

    def run_step(self) -> None:
        query = self._rng.standard_normal(DIM, np.float32)
        hits = self._index.search(query, NEIGHBOR_COUNT, recall=1)
        all_distances = ((self._static_vectors - query) ** 2).sum(axis=1)
        expected_distances = np.sort(all_distances)[:NEIGHBOR_COUNT]
        check_invariant(
            len(hits.ids) == NEIGHBOR_COUNT
            and np.allclose(hits.distances, expected_distances, rtol=1e-4),
            "a search returned an incomplete result",
        )
        self.operation_counts["searches"] += 1


class VerifyingWriter:
    """Writes random batches of its own ids, and checks the index against its acknowledged writes.

    A write that is applied twice shows as a `DuplicateIdError` or as a wrong delete count.
    """

    def __init__(self, index: shardivf.Index, writer_index: int) -> None:
        self.operation_counts = Counter[str]()
        self._index = index
        self._rng = np.random.default_rng([1, writer_index])
        self._ids = get_writer_ids(writer_index)
        self._version = 0
        # The acknowledged version of each of `_ids`, or 0 if the record does not exist.
        self._expected_versions = np.zeros(IDS_PER_WRITER, int)

    def run_step(self) -> None:
        self._version += 1
        indices = self._rng.permutation(IDS_PER_WRITER)[:ROWS_PER_WRITE]
        previous_versions = self._expected_versions.copy()
        operations = (self._insert_records, self._upsert_records, self._delete_records)
        run_operation = operations[self._rng.integers(len(operations))]
        try:
            run_operation(indices)
            self.operation_counts["writes"] += 1
        except shardivf.OutcomeUnknownError:
            self.operation_counts["writes with unknown outcome"] += 1
            if np.array_equal(self._read_stored_versions(), previous_versions):
                self._expected_versions = previous_versions
        if self._version % WRITES_PER_VERIFICATION == 0:
            self.verify_records()

    def verify_records(self) -> None:
        check_invariant(
            np.array_equal(self._read_stored_versions(), self._expected_versions),
            "an acknowledged write is lost or partially applied",
        )
        indices = np.flatnonzero(self._expected_versions)[:ROWS_PER_WRITE]
        if len(indices):
            queries = make_versioned_vectors(self._ids[indices], self._expected_versions[indices])
            hits = self._index.search(queries, 1, recall=1)
            check_invariant(not hits.distances.any(), "a search misses an acknowledged record")

    def _insert_records(self, indices: np.ndarray) -> None:
        absent_indices = indices[self._expected_versions[indices] == 0]
        self._expected_versions[absent_indices] = self._version
        self._index.insert(*make_records(self._ids[absent_indices], self._version))

    def _upsert_records(self, indices: np.ndarray) -> None:
        self._expected_versions[indices] = self._version
        self._index.upsert(*make_records(self._ids[indices], self._version))

    def _delete_records(self, indices: np.ndarray) -> None:
        expected_count = np.count_nonzero(self._expected_versions[indices])
        self._expected_versions[indices] = 0
        deleted_count = self._index.delete(self._ids[indices])
        check_invariant(deleted_count == expected_count, "a delete returned a wrong count")

    def _read_stored_versions(self) -> np.ndarray:
        """Return the stored version of each of `_ids`, and check that its vector matches."""
        records = self._index.get(self._ids)
        record_versions = np.array([fields["version"] for fields in records.metadata or ()], int)
        expected_vectors = make_versioned_vectors(records.ids, record_versions)
        check_invariant(
            records.vectors is not None and np.array_equal(records.vectors, expected_vectors),
            "a stored vector does not match the version in its metadata",
        )
        stored_versions = np.zeros(IDS_PER_WRITER, int)
        stored_versions[records.ids - self._ids[0]] = record_versions
        return stored_versions


class AbandoningWriter:
    """Abandons a large upsert, and then overwrites or deletes one of the records in it.

    The upsert is canceled or times out. Each step checks another record, so an abandoned write that
    is applied late is detected by any later `verify_records`.
    """

    def __init__(self, index_directory: Path, writer_index: int) -> None:
        self.operation_counts = Counter[str]()
        self._index = shardivf.connect(index_directory, timeout=LONG_TIMEOUT_SECONDS)
        self._short_timeout_index = shardivf.connect(index_directory, timeout=SHORT_TIMEOUT_SECONDS)
        self._rng = np.random.default_rng([2, writer_index])
        self._ids = get_writer_ids(writer_index)
        self._step_count = 0
        # The acknowledged version of each checked id, or None if the record was deleted.
        self._expected_versions: dict[int, int | None] = {}

    def run_step(self) -> None:
        self._step_count += 1
        cycle_index, checked_index = divmod(self._step_count, CHECKED_ID_COUNT)
        checked_id = int(self._ids[checked_index])
        abandoned_version = 2 * self._step_count
        # Writes of different handles are not ordered, so each checked id always uses the same one.
        should_cancel = checked_id % 2 == 0
        index = self._index if should_cancel else self._short_timeout_index
        records = make_records(
            np.append(self._ids[CHECKED_ID_COUNT:], checked_id), abandoned_version
        )
        self._expected_versions.pop(checked_id, None)
        try:
            if should_cancel:
                timeout = self._rng.uniform(0.001, 0.01)
                asyncio.run(asyncio.wait_for(shardivf.aio(index).upsert(*records), timeout))
            else:
                index.upsert(*records)
        except TimeoutError:
            self.operation_counts["canceled writes"] += 1
        except shardivf.OutcomeUnknownError:
            self.operation_counts["timed-out writes"] += 1
        except shardivf.UnavailableError:
            pass
        should_delete = cycle_index % 2 == 0
        final_version = None if should_delete else abandoned_version + 1
        self._write_checked_record(index, checked_id, final_version)
        self.verify_records()

    def verify_records(self) -> None:
        records = self._index.get(list(self._expected_versions))
        stored_versions = {
            int(record_id): fields["version"]
            for record_id, fields in zip(records.ids, records.metadata or (), strict=True)
        }
        expected_versions = {
            record_id: version
            for record_id, version in self._expected_versions.items()
            if version is not None
        }
        check_invariant(
            stored_versions == expected_versions, "an abandoned write was applied after a later one"
        )

    def _write_checked_record(
        self, index: shardivf.Index, record_id: int, version: int | None
    ) -> None:
        """Upsert the record, or delete it if `version` is None, until that is acknowledged."""
        deadline = time.monotonic() + LONG_TIMEOUT_SECONDS
        while record_id not in self._expected_versions:
            check_invariant(time.monotonic() < deadline, "a write was never acknowledged")
            with contextlib.suppress(shardivf.OutcomeUnknownError, shardivf.UnavailableError):
                if version is None:
                    index.delete(record_id)
                else:
                    vectors = make_versioned_vectors(np.array([record_id]), np.array([version]))
                    index.upsert(record_id, vectors, {"version": version})
                self._expected_versions[record_id] = version
