"""Serialization of messages that contain NumPy arrays.

A message consists of the size of its header in 8 bytes, the header in msgpack, and the data of each
numeric array, all padded to multiples of 8 bytes. In the header, an array is an extension value
whose code identifies the dtype and whose content is the shape.

A message is a single buffer, to be sent as one ZeroMQ frame. libzmq 4.3 aborts the process if a
socket is closed just as its peer exits while a multipart message is partly sent.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

# A worker reports a failed operation as a dict with the error message under this key.
ERROR_KEY = "error"

# The dtypes of numeric arrays, indexed by msgpack extension code.
_DTYPES = [np.dtype(name) for name in ("<f4", "<i4", "<i8", "u1")]
# The extension code of an object array, whose shape and elements are both in the header.
_OBJECT_ARRAY_CODE = len(_DTYPES)
# The size of the length field, and the alignment of each part of a message.
_ALIGNMENT_BYTES = 8
# The padding for a part, indexed by its size modulo `_ALIGNMENT_BYTES`.
_PADDING = [bytes(-size % _ALIGNMENT_BYTES) for size in range(_ALIGNMENT_BYTES)]

# Msgpack data up to this size cannot allocate much memory, so it is unpacked without limits.
_MAX_UNCHECKED_BYTES = 4096
# The limit on the number of lists and maps in an untrusted message.
_MAX_CONTAINER_COUNT = 100_000
# The same limit for an object array, which needs a pair, a shape and a list of elements.
_MAX_OBJECT_ARRAY_CONTAINER_COUNT = 3
# The limit on the number of arrays in an untrusted message.
_MAX_ARRAY_COUNT = 64
# The limit on the length of any axis of an empty array in an untrusted message.
_MAX_EMPTY_AXIS_LENGTH = 1 << 20
# The limit on the number of axes of a numeric array.
_MAX_AXIS_COUNT = 8


class MalformedMessageError(ValueError):
    """The bytes are not a valid message, or they exceed a limit for untrusted messages."""


@functools.lru_cache
def _get_array_descriptor(dtype: np.dtype[Any], shape: tuple[int, ...]) -> msgpack.ExtType:
    return msgpack.ExtType(_DTYPES.index(dtype), msgpack.packb(shape))


def encode_message(message: Any, envelope: bytes = b"") -> bytes:
    """Return `envelope` and then `message`. The size of `envelope` must be a multiple of 8."""
    array_parts: list[Any] = []

    def encode_array(array: np.ndarray) -> msgpack.ExtType:
        if array.dtype.hasobject:
            content = msgpack.packb((array.shape, array.ravel().tolist()))
            return msgpack.ExtType(_OBJECT_ARRAY_CODE, content)
        array_parts.extend((array.ravel(), _PADDING[array.nbytes % _ALIGNMENT_BYTES]))
        return _get_array_descriptor(array.dtype, array.shape)

    header = msgpack.packb(message, default=encode_array)
    header_size = len(header).to_bytes(_ALIGNMENT_BYTES, "little")
    header_padding = _PADDING[len(header) % _ALIGNMENT_BYTES]
    return b"".join([envelope, header_size, header, header_padding, *array_parts])


def unpack_untrusted(packed: Any, max_containers: int | None = None, **options: Any) -> Any:
    """Unpack msgpack data with bounded memory use. `options` are those of `msgpack.unpackb`.

    A few bytes can declare a huge list, so the data is first checked to be complete. One byte can
    create an empty list, so `max_containers` limits the number of lists and maps. Raises
    `ValueError` if either check fails.
    """
    if len(packed) <= _MAX_UNCHECKED_BYTES:
        return msgpack.unpackb(packed, **options)
    _raise_if_truncated(packed)
    if max_containers is None:
        return msgpack.unpackb(packed, **options)
    container_count = 0

    def count_container(container: Any) -> Any:
        nonlocal container_count
        container_count += 1
        if container_count > max_containers:
            raise ValueError(f"the data has too many lists and maps (limit {max_containers:,})")
        return container

    return msgpack.unpackb(
        packed, list_hook=count_container, object_hook=count_container, **options
    )


def _raise_if_truncated(packed: Any) -> None:
    unpacker = msgpack.Unpacker(max_buffer_size=len(packed))
    unpacker.feed(packed)
    try:
        unpacker.skip()
    except msgpack.OutOfData:
        raise ValueError("the msgpack data is truncated") from None


def decode_message(frames: Sequence[Any], trusted: bool = True) -> Any:
    """Decode the message in `frames`, which must contain exactly one buffer.

    Arrays are aligned and writable, and share the memory of the buffer if it allows that. Unless
    `trusted`, the number of containers and arrays is limited. Raises `MalformedMessageError`.
    """
    read_offset = 0
    array_index = 0

    def decode_array(code: int, content: bytes) -> np.ndarray:
        nonlocal read_offset, array_index
        if code == _OBJECT_ARRAY_CODE:
            max_containers = None if trusted else _MAX_OBJECT_ARRAY_CONTAINER_COUNT
            shape, elements = unpack_untrusted(content, max_containers)
            array = np.fromiter(elements, object, len(elements)).reshape(shape)
        else:
            shape = msgpack.unpackb(content, max_array_len=_MAX_AXIS_COUNT, max_map_len=0)
            element_count = math.prod(map(int, shape))
            data_offset = read_offset + -read_offset % _ALIGNMENT_BYTES
            array = np.frombuffer(frame, _DTYPES[code], element_count, data_offset).reshape(shape)
            read_offset = data_offset + array.nbytes
        if not trusted:
            if array_index > _MAX_ARRAY_COUNT:
                raise ValueError("the message has too many arrays")
            if not array.size and max(array.shape) > _MAX_EMPTY_AXIS_LENGTH:
                raise ValueError(f"an empty array has an axis above {_MAX_EMPTY_AXIS_LENGTH:,}")
            array_index += 1
        return array if array.flags.behaved else array.copy()

    try:
        (buffer,) = frames
        frame = memoryview(buffer)
        read_offset = _ALIGNMENT_BYTES + int.from_bytes(frame[:_ALIGNMENT_BYTES], "little")
        header = frame[_ALIGNMENT_BYTES:read_offset]
        return unpack_untrusted(
            header, None if trusted else _MAX_CONTAINER_COUNT, ext_hook=decode_array
        )
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise MalformedMessageError(f"malformed message: {error!r}") from error
