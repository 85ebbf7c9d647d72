"""A power loss after, and an error in, each file operation. Acknowledged writes must survive.

A *state* is a dict from id to (vector, metadata). An *image* is the files after a power loss.
"""

import contextlib
import itertools
import random
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from helpers.faulty_filesystem import FaultInjectingFilesystem

import shardivf
from shardivf.maintenance.config import LogSizeLimit
from shardivf.storage import log_segment


class Operation(NamedTuple):
    """`run` takes an index. `get_next_state` takes the state before it and returns the next."""

    run: Callable
    get_next_state: Callable


def make_upsert(numbers, version, replace_where=None):
    records = {
        f"id {number}": ([float(number), float(version), *[0.5] * 30], {"version": version})
        for number in numbers
    }
    vectors, metadata = zip(*records.values(), strict=True)

    def run_upsert(index):
        index.upsert(list(records), vectors, metadata, replace_where=replace_where)

    def get_next_state(state):
        retained = {
            record_id: (vector, fields)
            for record_id, (vector, fields) in state.items()
            if fields != replace_where
        }
        return retained | records

    return Operation(run_upsert, get_next_state)


def make_delete(numbers):
    ids = [f"id {number}" for number in numbers]

    def get_next_state(state):
        return {record_id: state[record_id] for record_id in state.keys() - ids}

    return Operation(lambda index: index.delete(ids), get_next_state)


def make_metadata_update(record_id):
    metadata = {"updated": True}

    def get_next_state(state):
        if record_id not in state:
            return state
        vector, _ = state[record_id]
        return state | {record_id: (vector, metadata)}

    return Operation(lambda index: index.set_metadata(record_id, metadata), get_next_state)


OPTIMIZE = Operation(lambda index: index.optimize(), dict)
REOPEN = None
OPERATIONS = [
    make_upsert(range(8), 1),
    make_delete([0, 1]),
    make_metadata_update("id 2"),
    make_upsert(range(4, 12), 2),
    REOPEN,
    make_upsert(range(20, 50), 2, replace_where={"version": 1}),  # It is split over two segments.
    make_upsert([0, 12], 3, replace_where={"version": 2}),
    OPTIMIZE,
    make_upsert([3], 4),
]


@pytest.fixture(autouse=True)
def small_size_limits(monkeypatch, no_background_maintenance, configure_maintenance):
    """Make `OPERATIONS` fill several segments, compact them, and save checkpoints."""
    monkeypatch.setattr(log_segment, "MIN_SEGMENT_BYTES", 2048)
    unreachable_limit = LogSizeLimit(9, 1 << 30)
    configure_maintenance(
        log_size_limits=(*[unreachable_limit] * 3, LogSizeLimit(1.25, 512)),
        checkpoint_write_ratios=(1, 1, 1, 0),
    )


def read_state(index):
    state = {
        record_id: (vector.tolist(), fields)
        for batch in index.scan()
        for record_id, vector, fields in zip(batch.ids, batch.vectors, batch.metadata, strict=True)
    }
    assert sorted(index.search(np.zeros(32), 100, nprobe=1).ids) == sorted(state)
    return state


def recover_state(image, path):
    """Write the files of `image` to `path`, and return the state of the index that opens there."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    for file_name, data in image:
        (path / file_name).write_bytes(data)
    with shardivf.open(path) as index:
        return read_state(index)


def create_images(filesystem, rng):
    """Return images in which unsynced changes are all lost, all kept, or kept at random."""

    def should_persist(probability):
        return rng.random() < probability

    random_policies = [partial(should_persist, probability) for probability in (0.5, 0.5, 0.85)]
    policies = [lambda: False, lambda: True, *random_policies]
    return {frozenset(filesystem.simulate_power_loss(policy).items()) for policy in policies}


def inject_failure(filesystem, first_operation_number, is_permanent):
    if is_permanent:
        filesystem.should_fail = lambda number: number >= first_operation_number
    else:
        filesystem.should_fail = lambda number: number == first_operation_number


def clear_failure(filesystem):
    filesystem.should_fail = lambda _: False


def test_power_loss_after_any_file_operation_keeps_acknowledged_writes(tmp_path, monkeypatch):
    path = tmp_path / "index"
    filesystem = FaultInjectingFilesystem(path, monkeypatch)
    rng = random.Random(0)
    # The acknowledged state, and during an operation also the state after it.
    allowed_states = [{}]
    allowed_states_by_image = {}

    def record_images():
        # An image that can occur at several times must be correct for all of them.
        for image in create_images(filesystem, rng):
            states = allowed_states_by_image.get(image, allowed_states)
            allowed_states_by_image[image] = [state for state in states if state in allowed_states]

    filesystem.on_change = record_images
    index = shardivf.open(path, nlist=2)
    for operation in [*OPERATIONS, REOPEN]:
        if operation is REOPEN:
            index.close()
            index = shardivf.open(path)
        else:
            allowed_states.append(operation.get_next_state(allowed_states[0]))
            operation.run(index)
            del allowed_states[0]
            record_images()
    index.close()

    file_names = {file_name for image in allowed_states_by_image for file_name, _ in image}
    assert {"checkpoint.new", "log-0000000000000002"} <= file_names
    assert not (path / "log-0000000000000001").exists()
    for image, states in allowed_states_by_image.items():
        assert recover_state(image, tmp_path / "recovered") in states


class OperationRunner:
    """Runs operations while file operations fail, and tracks the states that a crash may leave.

    The first of `allowed_states` is the acknowledged one.
    """

    def __init__(self, filesystem, path, is_failure_permanent):
        self.allowed_states = [{}]
        self._filesystem = filesystem
        self._path = path
        self._is_failure_permanent = is_failure_permanent
        self._index = None
        self._reopen_index()

    def run_operation(self, operation):
        if operation is REOPEN:
            self._reopen_index()
            return
        next_state = operation.get_next_state(self.allowed_states[0])
        try:
            operation.run(self._index)
            self.allowed_states = [next_state]
        except shardivf.StorageError as error:
            if "may still be applied" in str(error):
                self.allowed_states.append(next_state)
            assert read_state(self._index) == self.allowed_states[0]
            if self._is_failure_permanent:
                self._reopen_index()

    def close(self):
        if self._index is not None:
            self._index.close()

    def _reopen_index(self):
        self.close()
        try:
            self._index = shardivf.open(self._path, nlist=2)
        except shardivf.StorageError as error:
            assert not isinstance(error, shardivf.CorruptionError)
            clear_failure(self._filesystem)
            self._index = shardivf.open(self._path, nlist=2)
        state = read_state(self._index)
        assert state in self.allowed_states
        self.allowed_states = [state]


@pytest.mark.parametrize("is_permanent", [False, True], ids=["once", "until reopening"])
def test_error_in_any_file_operation_loses_no_acknowledged_write(
    tmp_path, monkeypatch, is_permanent
):
    """A permanent failure also simulates a kill, after which recovery reads unsynced files."""
    path = tmp_path / "index"
    rng = random.Random(0)
    state_by_image = {}
    for failing_number in itertools.count(1):
        shutil.rmtree(path, ignore_errors=True)
        with monkeypatch.context() as patch:
            filesystem = FaultInjectingFilesystem(path, patch)
            inject_failure(filesystem, failing_number, is_permanent)
            with contextlib.closing(OperationRunner(filesystem, path, is_permanent)) as runner:
                for operation in OPERATIONS:
                    runner.run_operation(operation)
                clear_failure(filesystem)
                operation_count = filesystem.operation_count
                images = create_images(filesystem, rng)
            for image in images:
                if image not in state_by_image:
                    state_by_image[image] = recover_state(image, tmp_path / "recovered")
                assert state_by_image[image] in runner.allowed_states, failing_number
        if operation_count < failing_number:
            break
    assert failing_number > 100


def test_searches_and_deletes_succeed_on_a_full_disk_and_free_space_for_writes(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(log_segment, "MIN_SEGMENT_BYTES", 1 << 16)
    path = tmp_path / "index"
    filesystem = FaultInjectingFilesystem(path, monkeypatch)
    vectors = np.random.default_rng(0).random((4000, 256), np.float32)
    with shardivf.open(path) as index:
        for start in range(0, 4000, 50):
            index.upsert(range(start, start + 50), vectors[start : start + 50])
    filesystem.fill_disk()
    with shardivf.open(path) as index:
        for _ in range(2):
            with pytest.raises(shardivf.StorageError, match="free some space"):
                index.upsert(range(5000, 5500), vectors[:500])
        for first_id in range(19):
            assert index.delete(range(first_id, 4000, 100)) == 40
        assert index.search(vectors[99], 1).ids.tolist() == [99]
        index.optimize()
        index.upsert(range(5000, 5300), vectors[:300])
    with shardivf.open(path) as index:
        assert np.array_equal(index.get(range(4000)).vectors, vectors[np.arange(4000) % 100 >= 19])
        assert len(index) == 3540


def test_snapshot_is_atomic_when_any_file_operation_fails(tmp_path, monkeypatch):
    snapshot_path = tmp_path / "copy"
    with shardivf.open(tmp_path / "index") as index:
        OPERATIONS[0].run(index)
        filesystem = FaultInjectingFilesystem(tmp_path / "unused", monkeypatch)
        for failing_number in itertools.count(1):
            filesystem.operation_count = 0
            inject_failure(filesystem, failing_number, is_permanent=False)
            with contextlib.suppress(shardivf.StorageError):
                index.snapshot(snapshot_path)
            has_failed = filesystem.operation_count >= failing_number
            clear_failure(filesystem)
            if snapshot_path.exists() or not has_failed:
                with shardivf.open(snapshot_path) as snapshot:
                    assert read_state(snapshot) == read_state(index)
                shutil.rmtree(snapshot_path)
            assert [path.name for path in tmp_path.iterdir()] == ["index"]
            if not has_failed:
                break
    assert failing_number > 20
