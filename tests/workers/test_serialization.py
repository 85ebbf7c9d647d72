"""Messages with arrays survive serialization, and malformed ones are rejected."""

import numpy as np
import pytest
from helpers.processes import get_output, start_script

from shardivf_workers.serialization import MalformedMessageError, decode_message, encode_message


def encode_misaligned_frame(message):
    """Return `message` in a buffer that is read-only and misaligned."""
    return memoryview(b"\0" + encode_message(message))[1:]


VALID_FRAME = encode_misaligned_frame([np.arange(4)])


@pytest.mark.parametrize(
    "array",
    [np.arange(6, dtype=np.float32).reshape(2, 3).T, np.arange(9)[::2], np.empty((0, 4), np.int32)],
    ids=["transposed", "strided", "empty"],
)
def test_decoded_arrays_are_equal_aligned_and_writable(array):
    frame = encode_misaligned_frame(("name", {"array": array, "none": None}))
    name, fields = decode_message([frame])
    assert name == "name"
    assert fields["none"] is None
    assert fields["array"].dtype == array.dtype
    assert np.array_equal(fields["array"], array)
    assert fields["array"].flags.carray


@pytest.mark.parametrize(
    "frames",
    [
        pytest.param([], id="no frame"),
        pytest.param([VALID_FRAME, VALID_FRAME], id="two frames"),
        pytest.param([VALID_FRAME[:-4]], id="truncated array"),
        pytest.param([VALID_FRAME[:10]], id="truncated header"),
        pytest.param([b"\xff" * 8 + VALID_FRAME[8:]], id="huge header size"),
    ],
)
def test_malformed_message_is_rejected(frames):
    with pytest.raises(MalformedMessageError):
        decode_message(frames)


def test_serialization_imports_neither_zeromq_nor_numba():
    source = """
        import sys
        import shardivf_workers.serialization
        print(sorted({"zmq", "numba"} & set(sys.modules)))
    """
    assert get_output(start_script(source)) == "[]"
