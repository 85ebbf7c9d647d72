"""Decorators that declare kernels, and the loader that compiles them or reads them from cache."""

import hashlib
import inspect
import logging
import pickle
import sys
import threading
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import llvmlite
import numba
from numba import types
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

from shardivf_workers.kernel_cache import KernelCache

# The directory that contains every source file on which compiled code depends.
KERNEL_SOURCE_DIRECTORY = Path(__file__).parents[1]

# Full fastmath would remove comparisons with NaN, which marks a tombstone.
_COMMON_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
}
# Functions that only kernels call need no wrappers, which take time to compile.
_HELPER_OPTIONS = {**_COMMON_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_SCALAR_TYPES = {int: types.int64, float: types.float64, bool: types.boolean}

_unloaded_kernels: list[Any] = []
_load_lock = threading.Lock()
_logger = logging.getLogger("shardivf")


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Declare a function that Python can call after `load_kernels`.

    It accepts only the annotated types, so a call never triggers compilation. It may return one
    scalar or one new array: with a signal pending, Numba crashes when it boxes a tuple of arrays,
    and raises `SystemError` when it returns an argument.
    """
    dispatcher = numba.njit(no_cfunc_wrapper=True, **_COMMON_OPTIONS)(function)
    _unloaded_kernels.append(dispatcher)
    return cast(Function, dispatcher)


def allocating_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Declare a function that only compiled code can call, and that may allocate arrays."""
    return cast(Function, numba.njit(**_HELPER_OPTIONS)(function))


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Declare a function that only compiled code can call.

    It cannot allocate arrays, and therefore has no reference counting overhead.
    """
    return cast(Function, numba.njit(_nrt=False, **_HELPER_OPTIONS)(function))


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Declare a `helper` that is always inlined."""
    return cast(Function, numba.njit(_nrt=False, forceinline=True, **_HELPER_OPTIONS)(function))


def load_kernels() -> None:
    """Load every imported kernel from the cache, and compile those that are missing from it."""
    with _load_lock:
        if not _unloaded_kernels:
            return
        cache = KernelCache(_compute_build_name())
        _load_cached_kernels(cache)
        if not _unloaded_kernels:
            return
        with cache.lock_for_writing():
            _load_cached_kernels(cache)  # The previous holder of the lock may have added entries.
            if _unloaded_kernels:
                _logger.warning("compiling kernels for shardivf, once for this version")
            while _unloaded_kernels:
                _load_kernel(_unloaded_kernels[0], cache, payload=None)


def get_numba_type(annotation: Any) -> Any:
    """Return the Numba type of an array annotation, a scalar type, or a `NamedTuple` of those."""
    if typing.get_origin(annotation) is typing.Annotated:
        return annotation.__metadata__[0]
    if annotation in _SCALAR_TYPES:
        return _SCALAR_TYPES[annotation]
    fields = typing.get_type_hints(annotation, include_extras=True).values()
    return types.BaseTuple.from_types([get_numba_type(field) for field in fields], annotation)


def hash_source_tree(root: Path) -> bytes:
    """Return a digest of the relative path and the content of every Python file under `root`."""
    digest = hashlib.sha256()
    for source_path in sorted(root.rglob("*.py")):
        digest.update(bytes(source_path.relative_to(root)) + b"\0")
        digest.update(hashlib.sha256(source_path.read_bytes()).digest())
    return digest.digest()


def _compute_build_name() -> str:
    """Return a hash of the toolchain, the target processor and the kernel source files."""
    target_processor = cpu_target.target_context.codegen().magic_tuple()
    build_configuration = (
        sys.version,
        numba.__version__,
        llvmlite.__version__,
        target_processor,
        numba.config.BOUNDSCHECK,
    )
    digest = hashlib.sha256(repr(build_configuration).encode())
    digest.update(hash_source_tree(KERNEL_SOURCE_DIRECTORY))
    return digest.hexdigest()[:20]


def _get_entry_name(dispatcher: Any) -> str:
    return f"{dispatcher.py_func.__module__}.{dispatcher.py_func.__qualname__}.kernel"


class _DispatcherCache(NullCache):
    """Connects a dispatcher to one `KernelCache` entry, instead of Numba's `FunctionCache`.

    `FunctionCache` detects changes only in a function's own file, and it neither syncs nor
    verifies its entries.
    """

    def __init__(self, cache: KernelCache, entry_name: str, payload: bytes | None) -> None:
        self._cache = cache
        self._entry_name = entry_name
        self._payload = payload

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        if self._payload is None:
            return None
        target_context.refresh()
        return CompileResult._rebuild(target_context, *pickle.loads(self._payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # Their addresses are valid in one process only.
            self._cache.write_entry(self._entry_name, serialize.dumps(result._reduce()))


def _load_cached_kernels(cache: KernelCache) -> None:
    for dispatcher in _unloaded_kernels.copy():
        if payload := cache.read_entry(_get_entry_name(dispatcher)):
            _load_kernel(dispatcher, cache, payload)


def _load_kernel(dispatcher: Any, cache: KernelCache, payload: bytes | None) -> None:
    """Load the kernel from `payload`, or compile and cache it if `payload` is None."""
    annotations = typing.get_type_hints(dispatcher.py_func, include_extras=True)
    parameter_names = inspect.signature(dispatcher.py_func).parameters
    dispatcher._cache = _DispatcherCache(cache, _get_entry_name(dispatcher), payload)
    dispatcher.compile(tuple(get_numba_type(annotations[name]) for name in parameter_names))
    dispatcher._cache = NullCache()  # This releases the payload.
    _unloaded_kernels.remove(dispatcher)
    dispatcher.disable_compile()
