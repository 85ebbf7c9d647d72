"""Anonymous shared memory and file mappings.

Shared memory is a memfd where libc supports one, and an unlinked temporary file elsewhere.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import tempfile

_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1
# The lowest descriptor that is not a standard stream.
_MIN_PRIVATE_DESCRIPTOR = 3
_NO_SPACE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A signal makes tmpfs undo a whole `fallocate` call, so each call covers at most this size.
_RESERVATION_STEP_BYTES = 1 << 20

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
)
libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class SharedMemoryError(MemoryError):
    """The file system that backs the shared memory is full. The message is meant for users."""


def map_file(descriptor: int, size_bytes: int, protection: int, address: int | None = None) -> int:
    """Create a shared mapping and return its address. It replaces any mapping at `address`.

    Python's `mmap` can neither extend past the end of a file nor map at a given address.
    """
    flags = mmap.MAP_SHARED
    if address:
        flags |= _MAP_FIXED
    mapped_address = libc.mmap(address, size_bytes, protection, flags, descriptor, 0)
    if mapped_address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(mapped_address)


def create_shared_memory() -> int:
    """Return a descriptor of empty shared memory, which its last descriptor or mapping frees."""
    memfd = -1
    # Some Linux builds of Python lack `os.memfd_create`, although libc has the function.
    if hasattr(libc, "memfd_create"):
        memfd = libc.memfd_create(b"shardivf-lists", _MFD_CLOEXEC)
    with open(memfd, "rb") if memfd >= 0 else tempfile.TemporaryFile() as file:
        return duplicate_descriptor(file.fileno())


def duplicate_descriptor(descriptor: int) -> int:
    """Return a duplicate that can be passed to a worker, because it is not a standard stream.

    If this process has closed a standard stream, a new descriptor can take its number, and a
    worker's own streams would replace it.
    """
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _MIN_PRIVATE_DESCRIPTOR)


def resize_shared_memory(descriptor: int, size_bytes: int) -> None:
    """Set the size, and reserve any added range. On `SharedMemoryError` the size is unchanged."""
    previous_size = os.fstat(descriptor).st_size
    try:
        reserve_range(descriptor, previous_size, size_bytes)
    except SharedMemoryError:
        os.ftruncate(descriptor, previous_size)
        raise
    os.ftruncate(descriptor, size_bytes)


def reserve_range(descriptor: int, start: int, end: int) -> None:
    """Allocate storage for the unused bytes `start:end`, so that a store there cannot raise SIGBUS.

    Raises `SharedMemoryError` if the file system is full.
    """
    if start >= end or not os.fstatvfs(descriptor).f_blocks:  # A memfd has no size limit.
        return
    try:
        for offset in range(start, end, _RESERVATION_STEP_BYTES):
            _allocate_blocks(descriptor, offset, min(offset + _RESERVATION_STEP_BYTES, end))
    except OSError as error:
        if error.errno not in _NO_SPACE_ERRORS:
            raise
        raise SharedMemoryError(
            f"cannot reserve {end - start:,} bytes for posting lists in the temporary directory: "
            f"{error.strerror}; free some space there, or set TMPDIR to a larger file system"
        ) from error


def _allocate_blocks(descriptor: int, start: int, end: int) -> None:
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, start, end - start)
            return
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise
    while start < end:
        start += os.pwrite(descriptor, bytes(end - start), start)
