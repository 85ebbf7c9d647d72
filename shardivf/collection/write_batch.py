"""Turning a write request into a batch for the log, given the current contents of the table."""

from typing import Any

import msgpack
import numpy as np

from shardivf.common.arrays import NO_ROWS
from shardivf.filtering.cache import FilterCache
from shardivf.model.ids import IdArray, find_last_occurrences, raise_if_ids_exist
from shardivf.model.metadata import EMPTY_METADATA, pack_metadata
from shardivf.model.requests import (
    DeleteRequest,
    UpdateMetadataRequest,
    UpsertRequest,
    WriteRequest,
)
from shardivf.model.validation import validate_dimension
from shardivf.storage.log_format import EMPTY_PAYLOAD, WriteBatch
from shardivf.storage.record_store import RecordStore
from shardivf.storage.row_table import RowTable
from shardivf_workers.kernels.runtime.array_types import Int32Array

_NO_STRING_ID = msgpack.packb(None)


def create_batch(
    store: RecordStore, filter_cache: FilterCache, request: WriteRequest
) -> WriteBatch:
    """For the writer thread. Raises `InvalidInputError` if the request does not fit the index."""
    if isinstance(request, UpsertRequest):
        validate_dimension(request.vectors.shape[1], store.settings.dim, "vectors")
        return _create_upsert_batch(store.table, filter_cache, request)
    if isinstance(request, UpdateMetadataRequest):
        return _create_metadata_batch(store.table, request)
    return _create_delete_batch(store.table, filter_cache, request)


def merge_batches(batches: list[WriteBatch]) -> WriteBatch:
    """Combine batches that share no id. Of several, none may update only metadata."""
    if len(batches) == 1:
        return batches[0]
    deleted_ids = np.concatenate([batch.deleted_ids for batch in batches])
    upserts = [batch for batch in batches if len(batch.upserted_ids)]
    if not upserts:
        return WriteBatch(deleted_ids)
    payloads: list[bytes] = []
    if any(batch.payloads for batch in upserts):
        for batch in upserts:
            payloads += batch.payloads or [EMPTY_PAYLOAD] * len(batch.upserted_ids)
    return WriteBatch(
        deleted_ids=deleted_ids,
        upserted_ids=np.concatenate([batch.upserted_ids for batch in upserts]),
        vectors=np.concatenate([batch.vectors for batch in upserts]),
        payloads=tuple(payloads),
        has_string_ids=upserts[0].has_string_ids,
    )


def _create_upsert_batch(
    table: RowTable, filter_cache: FilterCache, request: UpsertRequest
) -> WriteBatch:
    ids = request.ids
    vectors = request.vectors
    metadata = request.metadata
    rows = table.find_rows_by_user_id(ids)
    if request.is_insert_only:
        raise_if_ids_exist(ids, rows >= 0, request.first_row)
    last_indices = find_last_occurrences(ids)
    if len(last_indices) < len(ids):
        ids = ids[last_indices]
        rows = rows[last_indices]
        vectors = vectors[last_indices]
        if metadata:
            metadata = [metadata[index] for index in last_indices]

    has_string_ids = ids.dtype.hasobject
    payloads: tuple[bytes, ...] = ()
    if metadata or has_string_ids:
        payloads = _create_payloads(ids, metadata or [EMPTY_METADATA] * len(ids))
    replaced_rows = NO_ROWS
    if request.where:
        replaced_rows = np.setdiff1d(filter_cache.find_rows_for_write(request.where), rows)
    return WriteBatch(
        deleted_ids=table.columns.ids[replaced_rows],
        upserted_ids=table.allocate_internal_ids(rows) if has_string_ids else ids,
        vectors=vectors,
        payloads=payloads,
        has_string_ids=has_string_ids,
    )


def _create_payloads(ids: IdArray, metadata: list[bytes]) -> tuple[bytes, ...]:
    """Return each record's packed string id, or nil, followed by its packed metadata."""
    packed_ids = (
        map(msgpack.Packer().pack, ids) if ids.dtype.hasobject else [_NO_STRING_ID] * len(ids)
    )
    return tuple(map(bytes.__add__, packed_ids, metadata, strict=True))


def _create_metadata_batch(table: RowTable, request: UpdateMetadataRequest) -> WriteBatch:
    rows = table.find_rows_by_user_id(request.ids)
    indices = find_last_occurrences(rows)
    indices = indices[rows[indices] >= 0]
    metadata = _merge_metadata(table, request, rows) if request.merge else request.metadata
    payloads = _create_payloads(request.ids[indices], [metadata[index] for index in indices])
    return WriteBatch(updated_ids=table.columns.ids[rows[indices]], payloads=payloads)


def _merge_metadata(
    table: RowTable, request: UpdateMetadataRequest, rows: Int32Array
) -> list[bytes]:
    """Return, for each of `rows`, its stored metadata with all of the request's updates applied."""
    live_rows = np.unique(rows[rows >= 0])
    fields_by_row: dict[int, dict[str, Any]] = dict(
        zip(live_rows.tolist(), table.read_metadata(live_rows), strict=True)
    )
    for row, packed_fields in zip(rows.tolist(), request.metadata, strict=True):
        if row >= 0:
            fields_by_row[row].update(msgpack.unpackb(packed_fields))
    return pack_metadata(map(fields_by_row.get, rows.tolist()), len(rows), request.first_row)


def _create_delete_batch(
    table: RowTable, filter_cache: FilterCache, request: DeleteRequest
) -> WriteBatch:
    if request.ids is None:
        assert request.where is not None
        return WriteBatch(table.columns.ids[filter_cache.find_rows_for_write(request.where)])
    rows = table.find_rows_by_user_id(request.ids)
    rows = np.unique(rows[rows >= 0])
    if request.where:
        rows = filter_cache.find_rows_for_write(request.where, rows)
    return WriteBatch(table.columns.ids[rows])
