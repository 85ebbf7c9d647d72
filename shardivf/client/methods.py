"""The methods of `Index` and `AsyncIndex`, each defined once.

A method is a generator that yields requests, receives their responses, and returns the
result. `handles` runs the generator over a blocking or an asynchronous transport. The docstrings
are the public documentation of the methods, and `Index` documents the exceptions common to all.
"""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardivf.client import multi_request
from shardivf.client.multi_request import RequestGenerator
from shardivf.model import limits, request_validation
from shardivf.model.ids import EMPTY_IDS
from shardivf.model.request_validation import create_search_request
from shardivf.model.requests import (
    GetCentroidsRequest,
    GetStatsRequest,
    ListIdsRequest,
    OptimizeRequest,
    PurgeRequest,
)
from shardivf.model.results import Curve, Hits, Plan, RangeHits, Records, Stats
from shardivf.model.validation import convert_to_real_array, validate_integer

type StringId = str | uuid.UUID | os.PathLike[str]
type IdsLike = (
    SupportsIndex | StringId | Iterable[SupportsIndex] | Iterable[StringId] | NDArray[Any]
)
type MetadataLike = Mapping[str, Any] | Iterable[Mapping[str, Any] | None]
type Filter = Mapping[str, Any]
type FiltersLike = Filter | Sequence[Filter | None]
type ExclusionsLike = IdsLike | Iterable[IdsLike]


class HasMetric(Protocol):
    """The part of a transport that the methods need in order to validate vectors."""

    @property
    def metric(self) -> str: ...


def upsert(
    self: HasMetric,
    ids: IdsLike,
    vectors: ArrayLike,
    metadata: MetadataLike | None = None,
    replace_where: Filter | None = None,
) -> RequestGenerator[None]:
    """Add records, or replace the vector and metadata of those whose ids exist.

    The records are on disk when the call returns. Up to 64 MiB of vectors, and as much metadata,
    form one atomic batch. A larger call is validated completely and then written in batches.

    Args:
        ids: One id or a sequence of ids, all integers or all strings. If an id repeats, its last
            occurrence wins.
        vectors: One vector, or a matrix with one row per id.
        metadata: A dict or None for each id, or one dict for one id.
        replace_where: A filter. The other records that match it are deleted in the same batch.

    Raises:
        InvalidInputError: An argument is invalid, or `replace_where` is empty or is combined with
            more than one batch. Nothing was written.
    """
    validated = request_validation.validate_upsert(
        self.metric, ids, vectors, metadata, replace_where, is_insert_only=False
    )
    yield from multi_request.write_records(validated)


def upsert_load_batch(
    self: HasMetric, records: Records, first_row: int, remaining_row_count: int
) -> RequestGenerator[None]:
    """Upsert `records` as one part of a bulk load. This is not a public method.

    `first_row` rows were loaded before them, and approximately `remaining_row_count` will follow.
    """
    validated = request_validation.validate_upsert(
        self.metric, records.ids, records.vectors, records.metadata, None, is_insert_only=False
    )
    yield from multi_request.write_records(validated, first_row, remaining_row_count)


def insert(
    self: HasMetric, ids: IdsLike, vectors: ArrayLike, metadata: MetadataLike | None = None
) -> RequestGenerator[None]:
    """Add records whose ids are new. Durability and batching are as in `upsert`.

    Args:
        ids: One id or a sequence of ids, all integers or all strings.
        vectors: One vector, or a matrix with one row per id.
        metadata: A dict or None for each id, or one dict for one id.

    Raises:
        DuplicateIdError: An id exists in the index or repeats in `ids`. Nothing was written.
        InvalidInputError: An argument is invalid. Nothing was written.
    """
    validated = request_validation.validate_upsert(
        self.metric, ids, vectors, metadata, None, is_insert_only=True
    )
    yield from multi_request.write_records(validated)


def set_metadata(
    self: HasMetric, ids: IdsLike, metadata: MetadataLike, merge: bool = False
) -> RequestGenerator[int]:
    """Change the metadata of existing records, and keep their vectors.

    Args:
        ids: One id or a sequence of ids. Unknown ids are ignored.
        metadata: A dict or None for each id, or one dict for one id.
        merge: If True, set only the given top-level keys. If False, replace all metadata.

    Returns:
        The number of records that exist among `ids`.

    Raises:
        InvalidInputError: An argument is invalid, or the merged metadata exceeds 16 MiB.
    """
    request = request_validation.create_update_metadata_request(ids, metadata, merge)
    return (yield from multi_request.update_metadata(request))


def delete(
    self: HasMetric, ids: IdsLike | None = None, where: Filter | None = None
) -> RequestGenerator[int]:
    """Delete records by id or by filter. With both arguments, a record must match both.

    Args:
        ids: One id or a collection of ids. Unknown ids are ignored.
        where: A filter with at least one condition.

    Returns:
        The number of deleted records.

    Raises:
        InvalidInputError: An argument is invalid, both are None, or `where` is empty.
    """
    request = request_validation.create_delete_request(ids, where)
    return (yield from multi_request.delete_records(request))


def get(
    self: HasMetric, ids: IdsLike, with_vectors: bool = True, with_metadata: bool = True
) -> RequestGenerator[Records]:
    """Read records by id.

    Args:
        ids: One id or a collection of ids. Unknown ids are omitted from the result.
        with_vectors: Whether to read the vectors.
        with_metadata: Whether to read the metadata.

    Returns:
        The records that exist, in the order of `ids`.

    Raises:
        InvalidInputError: An argument is invalid.
    """
    request = request_validation.create_get_request(ids, with_vectors, with_metadata)
    return (yield from multi_request.read_records(request))


def scan(
    self: HasMetric,
    where: Filter | None = None,
    batch_size: int = 10_000,
    with_vectors: bool = True,
    with_metadata: bool = True,
) -> RequestGenerator[Iterator[RequestGenerator[Records]]]:
    """Iterate over the records in batches.

    A record that exists and matches `where` throughout the iteration is yielded exactly once.

    Args:
        where: A filter, or None for all records.
        batch_size: The maximum number of records in a batch.
        with_vectors: Whether to read the vectors.
        with_metadata: Whether to read the metadata.

    Returns:
        An iterator over non-empty batches of records.

    Raises:
        InvalidInputError: An argument is invalid.
    """
    batch_size = validate_integer("batch_size", batch_size, 1)
    request = request_validation.create_get_request(EMPTY_IDS, with_vectors, with_metadata, where)
    ids = yield ListIdsRequest(request.where)
    return (
        multi_request.read_records(request._replace(ids=ids[start : start + batch_size]))
        for start in range(0, len(ids), batch_size)
    )


def count(self: HasMetric, where: Filter | None = None) -> RequestGenerator[int]:
    """Count the live records.

    Args:
        where: A filter, or None for all records.

    Returns:
        The number of records that match `where`.

    Raises:
        InvalidInputError: `where` is invalid.
    """
    return (yield request_validation.create_count_request(where))


def contains(self: HasMetric, id: SupportsIndex | StringId) -> RequestGenerator[bool]:
    """Check whether a record exists.

    Args:
        id: One id.

    Returns:
        True if a live record has this id.

    Raises:
        InvalidInputError: `id` is invalid, or its type differs from that of the index's ids.
    """
    response = yield request_validation.create_get_request([id], False, False)
    return len(response.ids) > 0


def search(
    self: HasMetric,
    queries: ArrayLike,
    k: int = 10,
    *,
    recall: float | None = None,
    nprobe: int | None = None,
    probe_radius: float | None = None,
    exact: bool = False,
    max_distance: float | None = None,
    where: FiltersLike | None = None,
    exclude: ExclusionsLike | None = None,
    with_metadata: bool = False,
) -> RequestGenerator[Hits]:
    """Find the `k` nearest records to one query, or to each row of a matrix.

    By default, the search probes as many cells as the index's recall target requires. `recall`,
    `nprobe`, `probe_radius` and `exact` override that, and are mutually exclusive, except that
    `nprobe` can limit `probe_radius`. More cells are probed if the selected ones contain fewer
    than `k` matching records. Distances are in the units of `Hits.distances`.

    Args:
        queries: One vector, or a matrix of shape (query_count, dim).
        k: The number of results per query.
        recall: The recall target of this search, above 0 and at most 1.
        nprobe: The number of nearest cells to probe.
        probe_radius: Probe the cells whose centroids are within this inclusive distance.
        exact: Compare the query with every record.
        max_distance: Omit records beyond this inclusive distance.
        where: A filter for all queries, or a list with a filter or None for each query.
        exclude: Ids to omit for all queries, or one sequence of ids for each query.
        with_metadata: Whether to return the metadata of the hits.

    Returns:
        The hits, nearest first: flat for one vector, and with one row per query for a matrix.

    Raises:
        InvalidInputError: An argument is invalid, or the options conflict.
    """
    query_array = convert_to_real_array(queries, "queries")
    options = (k, recall, nprobe, probe_radius, exact, max_distance)
    request = create_search_request(
        self.metric, query_array, options, where, exclude, with_metadata
    )
    if query_array.ndim == 1:
        ids, distances, counts, scanned, metadata = yield request
        hit_count = counts[0]
        if metadata is not None:
            metadata = metadata[0][:hit_count]
        hit_index = 0 if counts.item() == request.k else (0, slice(hit_count))
        return Hits(ids[hit_index], distances[hit_index], hit_count, scanned[0], metadata)
    if len(query_array) <= limits.MAX_UNSPLIT_QUERY_COUNT:
        response = yield request
    else:
        response = yield from multi_request.search_in_batches(request)
    return Hits(*response)


def range_search(
    self: HasMetric,
    queries: ArrayLike,
    max_distance: float,
    limit: int = 10_000,
    *,
    recall: float | None = None,
    nprobe: int | None = None,
    probe_radius: float | None = None,
    exact: bool = False,
    where: FiltersLike | None = None,
    exclude: ExclusionsLike | None = None,
    with_metadata: bool = False,
) -> RequestGenerator[RangeHits]:
    """Find the records within `max_distance` of each query.

    Args:
        queries: One vector, or a matrix of shape (query_count, dim).
        max_distance: The inclusive radius, in the units of `RangeHits.distances`.
        limit: The maximum number of results per query.
        recall: The target fraction of the records within `max_distance` that are found.
        nprobe, probe_radius, exact, where, exclude, with_metadata: As in `search`.

    Returns:
        The hits of all queries, concatenated, and nearest first within each query.

    Raises:
        InvalidInputError: An argument is invalid, or the options conflict.
    """
    query_array = convert_to_real_array(queries, "queries")
    options = (limit, recall, nprobe, probe_radius, exact, max_distance)
    request = request_validation.create_range_search_request(
        self.metric, query_array, options, where, exclude, with_metadata
    )
    response = yield from multi_request.search_in_batches(request)
    ids, distances, counts, truncated, scanned, metadata = response
    offsets = np.append(0, np.cumsum(counts))
    return RangeHits(ids, distances, offsets, truncated, scanned, metadata)


def explain(
    self: HasMetric,
    query: ArrayLike,
    k: int = 10,
    *,
    recall: float | None = None,
    nprobe: int | None = None,
    probe_radius: float | None = None,
    exact: bool = False,
    max_distance: float | None = None,
    where: FiltersLike | None = None,
    exclude: ExclusionsLike | None = None,
) -> RequestGenerator[Plan]:
    """Describe the first round of a search without scanning any posting list.

    Args:
        query: One vector, or a matrix with one row.
        k, recall, nprobe, probe_radius, exact, max_distance, where, exclude: As in `search`.

    Returns:
        The cells that the search would probe, and the cost of probing them.

    Raises:
        InvalidInputError: An argument is invalid, or the options conflict.
    """
    query_array = convert_to_real_array(query, "queries")
    options = (k, recall, nprobe, probe_radius, exact, max_distance)
    response = yield request_validation.create_explain_request(
        self.metric, query_array, options, where, exclude
    )
    return Plan(*response)


def tune(self: HasMetric, queries: ArrayLike | None = None, k: int = 10) -> RequestGenerator[Curve]:
    """Measure recall, scanned entries and search time as functions of `nprobe`.

    This changes nothing, and is optional: a search without options meets the recall target.

    Args:
        queries: One vector or a matrix, of which at most 1,000 evenly spaced rows are used. By
            default, a sample of the records serves as the queries.
        k: The number of neighbors at which recall is measured.

    Returns:
        The measurements, with one element per `nprobe`.

    Raises:
        InvalidInputError: An argument is invalid, or the index is empty.
    """
    request = request_validation.create_tune_request(self.metric, queries, k)
    response = yield request
    return Curve(request.k, *map(np.array, response))


def optimize(self: HasMetric) -> RequestGenerator[None]:
    """Run all pending background maintenance now, and wait for it. Correctness never needs it."""
    yield OptimizeRequest()


def purge(self: HasMetric) -> RequestGenerator[None]:
    """Erase from the index's files every record version deleted or replaced before this call.

    This rewrites the entire log and recomputes the centroids, concurrently with writes and
    searches. Snapshots and other copies are not changed.
    """
    yield PurgeRequest()


def resize(self: HasMetric, workers: int) -> RequestGenerator[None]:
    """Change the number of worker processes while the index keeps serving.

    Args:
        workers: The new number. With 0, the process that owns the index holds the posting lists.

    Raises:
        InvalidInputError: `workers` is not an integer from 0 to 64.
    """
    yield request_validation.create_resize_request(workers)


def snapshot(self: HasMetric, path: str | os.PathLike[str]) -> RequestGenerator[None]:
    """Copy the current state of the index, concurrently with writes and searches.

    Args:
        path: A new directory, which `open` accepts afterwards.

    Raises:
        InvalidInputError: `path` cannot be used, or the handle is connected over TCP.
    """
    yield request_validation.create_snapshot_request(path)


def stats(self: HasMetric) -> RequestGenerator[Stats]:
    """Read the index's statistics.

    Returns:
        The current counts and sizes.
    """
    response = yield GetStatsRequest()
    return Stats.from_response(response)


def centroids(self: HasMetric) -> RequestGenerator[NDArray[np.float32]]:
    """Read the centroids.

    Returns:
        A copy of the centroids, of shape (nlist, dim).
    """
    return (yield GetCentroidsRequest())
