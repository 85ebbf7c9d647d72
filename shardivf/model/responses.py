"""The compound responses that a collection returns, and their wire encodings.

Every transport gives these types to the handle's methods, which convert them to the public types
of `results`. A response is serialized by position unless it has a `to_wire` method, so the field
order of each class is part of the wire format.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardivf.model.ids import IdArray


def _create_object_array(values: Iterable[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Return metadata in its wire representation, which is an object array shaped like the ids."""
    return np.fromiter(values, object).reshape(shape)


class SearchResponse(NamedTuple):
    """The results of a `SearchRequest`. The fields are those of `Hits` for a matrix of queries."""

    ids: IdArray
    """Shape (query_count, k), padded with -1, or with None for string ids."""
    distances: NDArray[np.float32]
    """Shape (query_count, k), padded with infinity."""
    counts: NDArray[np.int64]
    scanned: NDArray[np.int64]
    metadata: list[list[dict[str, Any] | None]] | None = None
    """If requested, one list of k elements per query, padded with None."""

    def select_queries(self, query_slice: slice) -> SearchResponse:
        """Return the results of a slice of the queries. The arrays are views."""
        return SearchResponse(
            self.ids[query_slice],
            self.distances[query_slice],
            self.counts[query_slice],
            self.scanned[query_slice],
            None if self.metadata is None else self.metadata[query_slice],
        )

    def to_wire(self) -> Sequence[Any]:
        """Return four columns, or five with metadata."""
        columns = self[:4]
        if self.metadata is None:
            return columns
        flat_metadata = itertools.chain.from_iterable(self.metadata)
        return (*columns, _create_object_array(flat_metadata, self.ids.shape))

    @classmethod
    def from_wire(cls, columns: Sequence[Any]) -> SearchResponse:
        if len(columns) == 4:
            return cls(*columns)
        ids, distances, counts, scanned, metadata = columns
        return cls(ids, distances, counts, scanned, metadata.tolist())


class RangeSearchResponse(NamedTuple):
    """The results of a `RangeSearchRequest`, concatenated in query order."""

    ids: IdArray
    distances: NDArray[np.float32]
    counts: NDArray[np.int64]
    """The number of results of each query."""
    truncated: NDArray[np.bool_]
    """For each query, whether more than `k` records were within `max_distance`."""
    scanned: NDArray[np.int64]
    metadata: list[dict[str, Any]] | None = None
    """If requested, one dict per element of `ids`."""

    def to_wire(self) -> Sequence[Any]:
        """Return five columns, or six with metadata. The wire format has no boolean arrays."""
        truncated = self.truncated.view(np.uint8)
        columns = (self.ids, self.distances, self.counts, truncated, self.scanned)
        if self.metadata is None:
            return columns
        return (*columns, _create_object_array(self.metadata, self.ids.shape))

    @classmethod
    def from_wire(cls, columns: Sequence[Any]) -> RangeSearchResponse:
        ids, distances, counts, truncated, scanned = columns[:5]
        metadata = columns[5].tolist() if len(columns) > 5 else None
        return cls(ids, distances, counts, truncated.astype(bool), scanned, metadata)


def concatenate_responses[Response: (SearchResponse, RangeSearchResponse)](
    parts: Sequence[Response],
) -> Response:
    """Combine the responses to consecutive slices of one request. `parts` must not be empty."""
    first_part = parts[0]
    if len(parts) == 1:
        return first_part
    *array_columns, metadata_column = zip(*parts, strict=True)
    fields: list[Any] = [np.concatenate(column) for column in array_columns]
    if first_part.metadata is None:
        fields.append(None)
    else:
        fields.append(list(itertools.chain.from_iterable(metadata_column)))
    return type(first_part)(*fields)


class GetResponse(NamedTuple):
    """The records that exist and match the filter, in the order of the request."""

    ids: IdArray
    vectors: NDArray[np.float32] | None
    metadata: list[dict[str, Any]] | None
    processed_id_count: int
    """How many leading ids of the request this covers: fewer than all if it would be too large."""

    def to_wire(self) -> Sequence[Any]:
        if self.metadata is None:
            return self
        metadata = _create_object_array(self.metadata, self.ids.shape)
        return self.ids, self.vectors, metadata, self.processed_id_count

    @classmethod
    def from_wire(cls, columns: Sequence[Any]) -> GetResponse:
        ids, vectors, metadata, processed_id_count = columns
        if metadata is not None:
            metadata = metadata.tolist()
        return cls(ids, vectors, metadata, processed_id_count)


class ExplainResponse(NamedTuple):
    """The fields of `Plan`."""

    cells: NDArray[np.int32]
    workers: list[int]
    centroid_comparisons: int
    entry_comparisons: int
    size_bytes: int


class TuneResponse(NamedTuple):
    """The columns of `Curve`, with one element per measured `nprobe`."""

    nprobe: list[int]
    recall: list[float]
    scanned: list[float]
    seconds: list[float]


class DescribeResponse(NamedTuple):
    """The metric, and the dimension, which is None until an option or the first write sets it."""

    metric: str
    dim: int | None


class WorkerStatsResponse(NamedTuple):
    """The fields of `WorkerStats`."""

    pid: int
    cell_count: int
    entry_count: int
    restart_count: int


class StatsResponse(NamedTuple):
    """The fields of `Stats`, which documents them. On the wire this is a map."""

    record_count: int
    nlist: int
    copies: int
    codec: str
    cell_sizes: NDArray[np.int64]
    tombstone_count: int
    memory_bytes: int
    centroid_bytes: int
    table_bytes: int
    filter_bytes: int
    disk_bytes: int
    recall_target: float
    estimated_recall: float
    has_string_ids: bool | None
    largest_id: int | None
    maintenance_backlog_seconds: float
    workers: list[WorkerStatsResponse]

    def to_wire(self) -> dict[str, Any]:
        return {key: getattr(self, field) for key, field in _STATS_FIELDS_BY_WIRE_KEY.items()}

    @classmethod
    def from_wire(cls, values: dict[str, Any]) -> StatsResponse:
        fields = {field: values[key] for key, field in _STATS_FIELDS_BY_WIRE_KEY.items()}
        fields["workers"] = [WorkerStatsResponse(*worker) for worker in fields["workers"]]
        return cls(**fields)


_STATS_FIELDS_BY_WIRE_KEY = {
    "count": "record_count",
    "nlist": "nlist",
    "copies": "copies",
    "codec": "codec",
    "cell_sizes": "cell_sizes",
    "tombstones": "tombstone_count",
    "memory_bytes": "memory_bytes",
    "centroid_bytes": "centroid_bytes",
    "table_bytes": "table_bytes",
    "filter_bytes": "filter_bytes",
    "disk_bytes": "disk_bytes",
    "recall": "recall_target",
    "estimated_recall": "estimated_recall",
    "has_string_ids": "has_string_ids",
    "largest_id": "largest_id",
    "upkeep_seconds": "maintenance_backlog_seconds",
    "workers": "workers",
}
