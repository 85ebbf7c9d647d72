"""Input that exceeds a limit, and a process that runs out of memory or file descriptors."""

import sys

import numpy as np
import pytest
from helpers.datasets import make_collinear_vectors
from helpers.processes import get_output, start_script
from helpers.server import run_server_in_thread

import shardivf
from shardivf.ivf.posting_lists import ShardedPostingLists
from shardivf.storage.log_format import FrameBuffer

requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="other systems do not enforce these resource limits"
)


@requires_linux
def test_input_beyond_each_limit_is_rejected_with_bounded_memory_and_time():
    source = """
        import resource, numpy as np, psutil, shardivf

        def create_virtual_array(*shape):
            return np.broadcast_to(np.float32(1), shape)

        def create_nested_dict(key, depth, branching_factor=1):
            value = {"a": 1}
            for _ in range(depth):
                value = {key: [value] * branching_factor}
            return value

        index = shardivf.open(None, dim=2)
        index.upsert(1, [1, 1])
        cyclic_dict = {}
        cyclic_dict["a"] = cyclic_dict
        process = psutil.Process()
        cpu_seconds = int(process.cpu_times().user + process.cpu_times().system)
        resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + (600 << 20), -1))
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds + 60, -1))
        invalid_calls = {
            "dimension": lambda: index.upsert(range(1000), create_virtual_array(1000, 10**9)),
            "query dimension": lambda: index.search(create_virtual_array(10**10)),
            "k": lambda: index.search([0, 0], 10**12),
            "limit": lambda: index.range_search([0, 0], 1, limit=10**12),
            "id": lambda: index.upsert("x" * 10**7, [1, 1]),
            "metadata size": lambda: index.upsert(2, [1, 1], {"a": "x" * (17 << 20)}),
            "metadata repeats": lambda: index.upsert(2, [1, 1], {"a": ["x" * (1 << 20)] * 10_000}),
            "metadata array": lambda: index.upsert(2, [1, 1], {"a": create_virtual_array(10**10)}),
            "metadata depth": lambda: index.upsert(2, [1, 1], create_nested_dict("a", 10_000)),
            "metadata cycle": lambda: index.upsert(2, [1, 1], cyclic_dict),
            "filter depth": lambda: index.count(create_nested_dict("$and", 10_000)),
            "filter terms": lambda: index.count(create_nested_dict("$or", 20, 10)),
            "filter values": lambda: index.count({"a": {"$in": range(10**12)}}),
            "filter size": lambda: index.count({"a": {"$in": ["x" * (1 << 20)] * 10_000}}),
            "exclude": lambda: index.search([0, 0], exclude=range(10**12)),
            "atomic batch": lambda: index.upsert(
                np.arange(9 << 20), create_virtual_array(9 << 20, 2), replace_where={"a": 1}
            ),
            "workers": lambda: index.resize(10**6),
        }
        # This prints the name of each call that succeeds or runs out of memory.
        for name, invalid_call in invalid_calls.items():
            try:
                invalid_call()
            except shardivf.InvalidInputError:
                continue
            except shardivf.UnavailableError:
                pass
            print(name, end="; ")
        print(len(index))
    """
    assert get_output(start_script(source)) == "1"


@requires_linux
def test_write_without_enough_memory_fails_atomically_and_later_writes_succeed(
    index_directory, open_index
):
    source = """
        import resource, sys, numpy as np, psutil, shardivf
        index = shardivf.open(sys.argv[1], nlist=1)
        vectors = np.ones((2000, 1000), np.float32)
        index.upsert(range(2000), vectors)
        failure_count = 0
        for batch_index, free_mebibytes in enumerate(range(0, 64, 4), 1):
            first_id = 2000 * batch_index
            max_bytes = psutil.Process().memory_info().vms + (free_mebibytes << 20)
            resource.setrlimit(resource.RLIMIT_AS, (max_bytes, -1))
            try:
                index.upsert(range(first_id, first_id + 2000), vectors)
                allowed_counts = (2000,)
            except shardivf.OutcomeUnknownError:
                allowed_counts = (0, 2000)
                failure_count += 1
            except shardivf.Error:
                allowed_counts = (0,)
                failure_count += 1
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
            assert index.count({"$id": {"$gte": first_id}}) in allowed_counts
            assert index.search(vectors[0], 1).ids.tolist() == [0]
        print(failure_count, len(index))
    """
    failure_count, row_count = map(int, get_output(start_script(source, index_directory)).split())
    assert failure_count > 0
    assert len(open_index(index_directory)) == row_count


@pytest.mark.parametrize("is_temporary", [True, False])
@pytest.mark.parametrize(
    ("failing_method", "expected_error", "expected_row_count"),
    [
        ((FrameBuffer, "write_header"), shardivf.UnavailableError, 100),
        ((FrameBuffer, "get_addresses"), shardivf.OutcomeUnknownError, 101),
        ((ShardedPostingLists, "send_changes"), shardivf.OutcomeUnknownError, 101),
    ],
    ids=["before the append", "during the append", "after the append"],
)
@pytest.mark.usefixtures("no_background_maintenance")
def test_handle_stays_usable_after_a_memory_error_in_a_write(
    index_directory,
    open_index,
    monkeypatch,
    is_temporary,
    failing_method,
    expected_error,
    expected_row_count,
):
    index = open_index(None if is_temporary else index_directory, nlist=4)
    index.upsert(*make_collinear_vectors(100))
    with monkeypatch.context() as patch, pytest.raises(expected_error, match=r"[Mm]emory"):
        patch.setattr(*failing_method, lambda *_: np.empty(1 << 55))
        index.upsert(100, [100, 0])
    assert index.search([0, 0], 200).ids.tolist() == list(range(expected_row_count))
    assert index.delete(0) == 1
    assert index.stats().nlist == 4


@requires_linux
def test_open_and_connect_raise_a_descriptive_error_without_enough_descriptors(
    index_directory, tmp_path
):
    source = """
        import contextlib, os, resource, sys, time, shardivf, shardivf.client.remote
        shardivf.open(None).close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

        def write_and_search(create_handle):
            with create_handle() as index:
                index.upsert(1, [1])
                assert index.search([1]).ids.tolist() == [1]

        for create_handle in (
            lambda: shardivf.connect(sys.argv[1], timeout=1),
            lambda: shardivf.open(sys.argv[2], timeout=5),
            lambda: shardivf.open(sys.argv[2], workers=1, timeout=5),
        ):
            # Take all descriptors, and release one after each failure.
            descriptors = []
            with contextlib.suppress(OSError):
                while True:
                    descriptors.append(os.dup(0))
            failure_count = 0
            while True:
                try:
                    write_and_search(create_handle)
                    break
                except shardivf.Error as error:
                    assert "file descriptors" in str(error), error
                    failure_count += 1
                    os.close(descriptors.pop())
                    time.sleep(0.05)  # ZeroMQ closes the attempt's sockets asynchronously.
            print(0 < failure_count < 30)
            for descriptor in descriptors:
                os.close(descriptor)
    """
    with run_server_in_thread(index_directory):
        output = get_output(start_script(source, index_directory, tmp_path / "embedded"))
    assert output.split() == ["True"] * 3
