"""The options of `open` and `serve`. They are validated before any file is created or changed."""

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardivf.common import cgroups
from shardivf.errors import InvalidInputError
from shardivf.model import limits
from shardivf.model.validation import (
    CODECS,
    METRICS,
    convert_to_real_array,
    validate_dimension,
    validate_float,
    validate_integer,
    validate_recall,
    validate_vectors,
)


@dataclass
class Options:
    """Validated options, as `shardivf.open` documents them.

    None means that the option was not specified, so an existing index keeps its stored value.
    """

    dim: int | None = None
    metric: str | None = None
    workers: int = 0
    nlist: int | None = None
    centroids: NDArray[np.float32] | None = None
    threads: int | None = None
    recall: float | None = None
    copies: int | None = None
    codec: str | None = None
    code_size: int | None = None

    def __post_init__(self) -> None:
        self.workers = validate_worker_count(self.workers)
        if self.recall is not None:
            self.recall = validate_recall(self.recall)
        self.dim = _validate_optional_count("dim", self.dim, limits.MAX_DIM)
        self.nlist = _validate_optional_count("nlist", self.nlist, limits.MAX_NLIST)
        self.threads = _validate_optional_count("threads", self.threads, limits.MAX_THREAD_COUNT)
        self.copies = _validate_optional_count("copies", self.copies, limits.MAX_COPIES)
        self.code_size = _validate_optional_count("code_size", self.code_size, limits.MAX_CODE_SIZE)
        _validate_optional_choice("metric", self.metric, METRICS)
        _validate_optional_choice("codec", self.codec, CODECS)
        if self.code_size and (self.code_size % limits.CODE_WORD_BYTES or self.codec != "pq"):
            raise InvalidInputError(
                f"code_size must be a multiple of {limits.CODE_WORD_BYTES} bytes, "
                "and is valid only with codec='pq'"
            )
        if self.centroids is not None:
            self.centroids = self._validate_centroids()

    def _validate_centroids(self) -> NDArray[np.float32]:
        """Return a float32 copy of `centroids`, if they agree with `metric`, `dim` and `nlist`."""
        matrix = np.atleast_2d(convert_to_real_array(self.centroids, "centroids"))
        validate_integer("the number of centroids", len(matrix), 1, limits.MAX_NLIST)
        centroids = validate_vectors(matrix, self.metric or "l2", "centroids")
        validate_dimension(centroids.shape[1], self.dim, "centroids")
        if self.nlist not in (None, len(centroids)):
            raise InvalidInputError(
                f"nlist is {self.nlist}, but there are {len(centroids)} centroids; "
                "pass only one of the two options"
            )
        return centroids.copy()


def _validate_optional_count(name: str, value: Any, maximum: int) -> int | None:
    return None if value is None else validate_integer(name, value, 1, maximum)


def _validate_optional_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value is not None and (not isinstance(value, str) or value not in choices):
        raise InvalidInputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def validate_worker_count(workers: Any) -> int:
    """Return `workers` as a number of worker processes, which may be 0."""
    return validate_integer("workers", workers, 0, limits.MAX_WORKER_COUNT)


def validate_timeout(timeout: Any) -> float:
    """Return `timeout` as a positive number of seconds, at most `MAX_TIMEOUT_SECONDS`."""
    seconds = validate_float("timeout", timeout)
    if seconds <= 0:
        raise InvalidInputError(f"timeout must be more than 0 seconds, not {seconds}")
    return min(seconds, limits.MAX_TIMEOUT_SECONDS)


def validate_path(path: Any) -> str:
    """Return `path` as an absolute local path, with `~` expanded. It need not exist."""
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not text or "\0" in text:
        raise InvalidInputError(f"expected a path, not {path!r}")
    if "://" in text:
        raise InvalidInputError(
            f"expected a path on this machine, not {text!r}; only shardivf.connect takes an address"
        )
    try:
        return os.fsdecode(os.path.abspath(os.path.expanduser(os.fsencode(text))))
    except UnicodeError:
        raise InvalidInputError(f"{text!r} is not a valid directory name") from None
    except FileNotFoundError:
        raise InvalidInputError(
            f"{text!r} is relative, and the working directory no longer exists"
        ) from None


def get_usable_cpu_count() -> int:
    """Return the CPU count under the affinity mask, `PYTHON_CPU_COUNT` and cgroup quotas."""
    cpu_count = os.process_cpu_count() or 1
    return math.ceil(min(cpu_count, cgroups.read_cpu_quota(), limits.MAX_THREAD_COUNT))
