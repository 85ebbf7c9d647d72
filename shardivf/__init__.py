"""A vector index that supports concurrent inserts, deletes and searches.

Only the names in `__all__` are public.
"""

from shardivf.client.factory import aio, connect, connect_async, open
from shardivf.client.handles import AsyncIndex, Index
from shardivf.dataio.reader import Reader, read
from shardivf.errors import (
    AuthenticationError,
    CorruptionError,
    DuplicateIdError,
    Error,
    InvalidInputError,
    OutcomeUnknownError,
    StorageError,
    UnavailableError,
)
from shardivf.model.results import Curve, Hits, Plan, RangeHits, Records, Stats, WorkerStats

__all__ = [
    "AsyncIndex",
    "AuthenticationError",
    "CorruptionError",
    "Curve",
    "DuplicateIdError",
    "Error",
    "Hits",
    "Index",
    "InvalidInputError",
    "OutcomeUnknownError",
    "Plan",
    "RangeHits",
    "Reader",
    "Records",
    "Stats",
    "StorageError",
    "UnavailableError",
    "WorkerStats",
    "aio",
    "connect",
    "connect_async",
    "open",
    "read",
]


def _set_public_module_names() -> None:
    """Make `help()`, tracebacks and pickles refer to the public names, not to internal modules."""
    for name in __all__:
        globals()[name].__module__ = __name__


_set_public_module_names()
