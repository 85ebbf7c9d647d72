"""The stored options of an index, and how the options of a later `open` change them."""

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardivf.errors import InvalidInputError
from shardivf.model.options import Options
from shardivf.model.validation import validate_dimension, validate_vectors

# An `open` that gives a different value for one of these options is rejected.
_IMMUTABLE_OPTIONS = ("dim", "metric")
# A value given for one of these options is stored. `dim` can only replace None.
_SCALAR_OPTIONS = ("dim", "recall", "copies", "codec", "code_size")


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of the file `settings`. Each `name` is an on-disk key and must not change.

    None means that the option was never given. If the first write determined `dim`, the file may
    lack it, and it is recovered from the log.
    """

    metric: str = msgspec.field(default="l2", name="metric")
    dim: int | None = msgspec.field(default=None, name="dim")
    nlist: int | None = msgspec.field(default=None, name="nlist")
    centroids: NDArray[np.float32] | None = msgspec.field(default=None, name="centroids")
    recall: float = msgspec.field(default=0.95, name="recall")
    copies: int | None = msgspec.field(default=None, name="copies")
    codec: str = msgspec.field(default="sq", name="codec")
    code_size: int | None = msgspec.field(default=None, name="code_size")

    @property
    def codec_config(self) -> tuple[str, int | None]:
        """The codec and the code size that applies to it, which is None except under `pq`."""
        code_size = self.code_size if self.codec == "pq" else None
        return self.codec, code_size

    @property
    def fixed_copies(self) -> int | None:
        """The number of cells per record, or None if the index may choose it.

        It chooses only under `sq`. More copies would cancel the memory saving of `pq`, and would
        take too much memory under `flat`.
        """
        if self.copies is not None:
            return self.copies
        return None if self.codec == "sq" else 1

    def apply_options(self, options: Options) -> Settings:
        """Return the settings with `options` applied, or `self` if they change nothing.

        New `centroids` replace `nlist`, and a new `nlist` discards `centroids`.

        Raises `InvalidInputError` if `options` conflict with the stored `dim` or `metric`.
        """
        for name in _IMMUTABLE_OPTIONS:
            requested = getattr(options, name)
            stored = getattr(self, name)
            if None not in (requested, stored) and requested != stored:
                raise InvalidInputError(
                    f"{name}={requested!r} was given, but the index has {name}={stored!r}"
                )
        changes = {}
        for name in _SCALAR_OPTIONS:
            requested = getattr(options, name)
            if requested not in (None, getattr(self, name)):
                changes[name] = requested
        if options.centroids is not None:
            nlist, dim = options.centroids.shape
            validate_dimension(dim, self.dim, "centroids")
            validate_vectors(options.centroids, self.metric, "centroids")
            if self.centroids is None or not np.array_equal(self.centroids, options.centroids):
                changes.update(dim=dim, nlist=nlist, centroids=options.centroids)
        elif options.nlist not in (None, self.nlist):
            changes.update(nlist=options.nlist, centroids=None)
        return replace(self, **changes) if changes else self
