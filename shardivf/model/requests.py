"""The requests that a handle sends to a collection.

A request is serialized by position, so the field order of each class is part of the wire format.
`request_validation` creates requests from a caller's arguments, and `request_table` defines
their wire tags and permissions. `where` fields contain results of `pack_filter`, and `metadata`
fields results of `pack_metadata`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardivf.model.exclusions import Exclusions
from shardivf.model.ids import IdArray


class UpsertRequest(NamedTuple):
    """Write one atomic batch of records. The response carries no information."""

    ids: IdArray
    vectors: NDArray[np.float32]
    is_insert_only: bool
    """Whether an id that exists is an error, as in `insert`."""
    first_row: int
    """The offset of this batch in the caller's input (one call or load). It is not a table row."""
    remaining_row_count: int
    """The approximate number of rows that follow this batch in the same call or load."""
    metadata: list[bytes] | None = None
    where: bytes | None = None
    """The other records that match this filter are deleted in the same batch."""


class UpdateMetadataRequest(NamedTuple):
    """Replace or merge metadata. The response is the number of records that have these ids."""

    ids: IdArray
    metadata: list[bytes]
    merge: bool
    """Whether to replace only the given top-level fields, and keep the record's other fields."""
    first_row: int
    """The offset of this batch in the caller's input. It is not a table row."""


class DeleteRequest(NamedTuple):
    """Delete the records that match both `ids` and `where`. The response is their number."""

    ids: IdArray | None
    where: bytes | None = None


class GetRequest(NamedTuple):
    """Read the records that have these ids and match `where`. Returns a `GetResponse`."""

    ids: IdArray
    with_vectors: bool
    with_metadata: bool
    where: bytes | None


class SearchRequest(NamedTuple):
    """Find the `k` nearest records to each row of `queries`. Returns a `SearchResponse`.

    `recall`, `nprobe`, `probe_radius` and `exact` are mutually exclusive, except that `nprobe` may
    limit the cells within `probe_radius`. If none is set, the index's recall target applies.
    """

    queries: NDArray[np.float32]
    k: int
    recall: float | None
    nprobe: int | None
    probe_radius: float | None
    """Every cell whose centroid is within this distance of the query is probed."""
    exact: bool
    max_distance: float | None
    where: list[bytes | None] | None = None
    """One filter for all queries, or one for each query."""
    exclude: Exclusions | None = None
    with_metadata: bool = False

    @property
    def probe_options(self) -> tuple[float | None, int | None, float | None, bool, float | None]:
        """The options that determine which cells are probed, in field order."""
        return self.recall, self.nprobe, self.probe_radius, self.exact, self.max_distance

    @property
    def uses_recall_target(self) -> bool:
        """Whether a recall target, as opposed to an explicit option, limits the probing."""
        return self.nprobe is None and self.probe_radius is None and not self.exact

    def select_queries(self, query_slice: slice) -> SearchRequest:
        """Return a request of the same type for `queries[query_slice]`.

        Neither `query_slice.start` nor `query_slice.stop` may be None.
        """
        where = self.where
        if where is not None and len(where) > 1:
            where = where[query_slice]
        exclude = self.exclude
        if exclude is not None:
            exclude = exclude.select_queries(query_slice)
        return self._replace(queries=self.queries[query_slice], where=where, exclude=exclude)


class RangeSearchRequest(SearchRequest):
    """Find up to `k` records within `max_distance` per query. Returns a `RangeSearchResponse`."""

    __slots__ = ()


class ExplainRequest(SearchRequest):
    """Plan the search for one query without executing it. Returns an `ExplainResponse`."""

    __slots__ = ()


class TuneRequest(NamedTuple):
    """Measure recall against `nprobe`. Returns a `TuneResponse`."""

    queries: NDArray[np.float32] | None
    """If None, a sample of the records serves as the queries."""
    k: int


class DescribeRequest(NamedTuple):
    """Read the metric and the dimension. Returns a `DescribeResponse`."""


class CountRequest(NamedTuple):
    """Count the records that match `where`. The response is an integer."""

    where: bytes | None


class ListIdsRequest(NamedTuple):
    """List the ids that match `where`: integers in ascending order, strings in insertion order."""

    where: bytes | None


class GetStatsRequest(NamedTuple):
    """Read counts and sizes. Returns a `StatsResponse`."""


class GetCentroidsRequest(NamedTuple):
    """Read the centroids. The response is a matrix of shape (nlist, dim)."""


class OptimizeRequest(NamedTuple):
    """Run maintenance until no task is due. The response is None."""


class PurgeRequest(NamedTuple):
    """Erase the deleted and replaced record versions from all files. The response is None."""


class ResizeRequest(NamedTuple):
    """Change the number of worker processes. It returns None when they can serve searches."""

    workers: int


class SnapshotRequest(NamedTuple):
    """Copy the index to a new directory. It returns None when the copy is complete."""

    path: bytes


WriteRequest = UpsertRequest | UpdateMetadataRequest | DeleteRequest
ReadRequest = (
    GetRequest
    | SearchRequest
    | RangeSearchRequest
    | ExplainRequest
    | TuneRequest
    | DescribeRequest
    | CountRequest
    | ListIdsRequest
    | GetStatsRequest
    | GetCentroidsRequest
)
Request = (
    WriteRequest | ReadRequest | OptimizeRequest | PurgeRequest | ResizeRequest | SnapshotRequest
)

# The size of an idempotency token.
TOKEN_BYTES = 16
# The size of a token's prefix that identifies the client session. A sequence number follows it.
SESSION_ID_BYTES = 10


class IdempotencyKey(NamedTuple):
    """Identifies a remote client's write, so that a retry is applied only once."""

    token: bytes
    """A result of `create_idempotency_token`."""
    first_send_frame_count: int | None
    """For a retry, a lower bound of the log's frame count at the first attempt; otherwise None."""


def create_idempotency_token(session_id: bytes, sequence_number: int) -> bytes:
    """Return the token of a write. The tokens of one session sort in the order of its writes."""
    return session_id + sequence_number.to_bytes(TOKEN_BYTES - SESSION_ID_BYTES, "big")
