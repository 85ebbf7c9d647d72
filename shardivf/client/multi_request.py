"""Request generators for validated calls that can exceed the size limit of one request."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardivf.errors import Error
from shardivf.model import limits
from shardivf.model.batching import split_evenly, split_into_batches
from shardivf.model.ids import raise_if_ids_exist
from shardivf.model.request_validation import ValidatedUpsert
from shardivf.model.requests import (
    DeleteRequest,
    DescribeRequest,
    GetRequest,
    Request,
    SearchRequest,
    UpdateMetadataRequest,
    WriteRequest,
)
from shardivf.model.responses import GetResponse, concatenate_responses
from shardivf.model.results import Records

# A generator that yields requests, receives their responses or errors, and returns a `Result`.
type RequestGenerator[Result] = Generator[Request, Any, Result]

# The size of an int64 id.
_ID_BYTES = 8
# The number of int64 ids that fill one batch.
_MAX_IDS_PER_REQUEST = limits.MAX_BATCH_BYTES // _ID_BYTES


def write_records(
    upsert: ValidatedUpsert, preceding_row_count: int = 0, following_row_count: int = 0
) -> RequestGenerator[None]:
    """Write the batches of `upsert`. The counts are of the same load's rows in other calls."""
    if not upsert.batches:
        # A request is sent even without rows, so that a closed handle raises an error.
        yield DescribeRequest() if upsert.where is None else DeleteRequest(None, upsert.where)
        return
    if upsert.is_insert_only and len(upsert.batches) > 1:
        # The collection checks one batch at a time, which is too late to write nothing.
        existing = yield from read_records(GetRequest(upsert.ids, False, False, None))
        if len(existing):
            raise_if_ids_exist(upsert.ids, upsert.ids == existing.ids[:1], 0)
    for batch in upsert.batches:
        request = upsert.create_request(batch, preceding_row_count, following_row_count)
        yield from _write_batch(request, batch.start)


def update_metadata(request: UpdateMetadataRequest) -> RequestGenerator[int]:
    """Send `request` in batches, and return the number of updated records."""
    updated_count = 0
    for batch in split_into_batches(request.ids, _MAX_IDS_PER_REQUEST, request.metadata):
        batch_request = UpdateMetadataRequest(
            request.ids[batch], request.metadata[batch], request.merge, batch.start
        )
        updated_count += yield from _write_batch(batch_request, batch.start)
    return updated_count


def delete_records(request: DeleteRequest) -> RequestGenerator[int]:
    """Send `request` in batches, and return the number of deleted records."""
    if request.ids is None:
        return (yield request)
    deleted_count = 0
    for batch in split_into_batches(request.ids, _MAX_IDS_PER_REQUEST):
        batch_request = DeleteRequest(request.ids[batch], request.where)
        deleted_count += yield from _write_batch(batch_request, batch.start)
    return deleted_count


def _write_batch(request: WriteRequest, written_row_count: int) -> RequestGenerator[Any]:
    """Send one batch. If it fails, record in the error how many rows the earlier batches wrote."""
    try:
        return (yield request)
    except Error as error:
        error.written = written_row_count
        if written_row_count:
            error.add_note(f"The first {written_row_count:,} rows were written.")
        raise


def read_records(request: GetRequest) -> RequestGenerator[Records]:
    """Send `request` in as many parts as the request and response size limits require."""
    ids, with_vectors, with_metadata, where = request
    responses: list[GetResponse] = []
    for batch in split_into_batches(ids, _MAX_IDS_PER_REQUEST):
        remaining_ids = ids[batch]
        max_id_count = _MAX_IDS_PER_REQUEST
        # A call without ids sends one request too, which determines the shape of the result.
        while len(remaining_ids) or not responses:
            requested_ids = remaining_ids[:max_id_count]
            response = yield GetRequest(requested_ids, with_vectors, with_metadata, where)
            responses.append(response)
            remaining_ids = remaining_ids[response.processed_id_count :]
            # Avoid resending many more ids than the next response is likely to cover.
            max_id_count = 2 * response.processed_id_count
    id_parts, vector_parts, metadata_parts, _ = zip(*responses, strict=True)
    return Records(
        _concatenate_arrays(id_parts),
        _concatenate_arrays(vector_parts) if with_vectors else None,
        [fields for part in metadata_parts for fields in part] if with_metadata else None,
    )


def _concatenate_arrays(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def search_in_batches(request: SearchRequest) -> RequestGenerator[Any]:
    """Send a search or a range search in batches of queries, and return the combined response."""
    query_count, dim = request.queries.shape
    responses = []
    for batch in split_evenly(query_count, limits.get_max_request_queries(dim, request.k)):
        response = yield request.select_queries(batch)
        responses.append(response)
    return concatenate_responses(responses)
