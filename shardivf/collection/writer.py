"""The write path: validate against the table, append to the log, encode, and publish."""

from collections import deque
from typing import NamedTuple

import numpy as np

from shardivf.collection.write_batch import create_batch, merge_batches
from shardivf.common.executor import Future, ProgressMonitor, SerialExecutor
from shardivf.common.publisher import Publisher
from shardivf.errors import OutcomeUnknownError, StorageError, UnavailableError
from shardivf.filtering.cache import FilterCache
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.maintenance.activity import ActivityTracker
from shardivf.model import limits
from shardivf.model.ids import find_last_occurrences
from shardivf.model.requests import (
    IdempotencyKey,
    UpdateMetadataRequest,
    UpsertRequest,
    WriteRequest,
)
from shardivf.storage.idempotency import IDEMPOTENCY_RECORD
from shardivf.storage.log_format import BatchAddresses, WriteBatch
from shardivf.storage.record_store import RecordStore

# No further write joins a group commit of this size.
MAX_GROUP_BYTES = limits.MAX_BATCH_BYTES // 4


class PendingWrite(NamedTuple):
    request: WriteRequest
    idempotency_key: IdempotencyKey | None
    result: Future[int]  # The number of changed records.


class BatchWriter:
    """Commits writes on the writer thread, in the order of `submit`, which any thread may call."""

    def __init__(
        self,
        store: RecordStore,
        filter_cache: FilterCache,
        index_set: IvfIndexSet,
        publisher: Publisher,
        writer_thread: SerialExecutor,
        progress: ProgressMonitor,
        activity: ActivityTracker,
    ) -> None:
        self._store = store
        self._filter_cache = filter_cache
        self._index_set = index_set
        self._publisher = publisher
        self._writer_thread = writer_thread
        self._progress = progress
        self._activity = activity
        self._queue: deque[PendingWrite] = deque()

    @property
    def queued_write_count(self) -> int:
        return len(self._queue)

    def submit(self, request: WriteRequest, idempotency_key: IdempotencyKey | None) -> Future[int]:
        """Queue a write. Claiming the returned future before the writer does cancels the write."""
        write = PendingWrite(request, idempotency_key, Future())
        try:
            self._queue.append(write)
            self._writer_thread.submit(self._commit_queued_writes)
        except BaseException as error:
            # If the claim fails, the write was committed together with an earlier one.
            if write.result.try_claim() or not isinstance(error, UnavailableError):
                raise
        return write.result

    def _commit_queued_writes(self) -> None:
        """Commit writes from the front of the queue. Independent ones share a frame and a sync."""
        group = []
        group_bytes = 0
        while self._queue and group_bytes < MAX_GROUP_BYTES:
            write = self._queue.popleft()
            if write.result.try_claim():
                group.append(write)
                group_bytes += _get_request_bytes(write.request)
        try:
            if len(group) > 1 and self._can_share_frame([write.request for write in group]):
                self._commit_group(group)
            else:
                for write in group:
                    self._commit_group([write])
        except Exception as error:
            for write in group:
                write.result.set_exception(error)

    def _can_share_frame(self, requests: list[WriteRequest]) -> bool:
        """Return whether no request can change the effect or the success of another."""
        if self._store.table.has_string_ids is None:  # The first write fixes the type of id.
            return False
        if self._store.log.is_disk_full:  # A delete must not fail together with an upsert.
            return False
        if any(isinstance(request, UpdateMetadataRequest) or request.where for request in requests):
            return False
        ids = np.concatenate([request.ids for request in requests])
        return len(find_last_occurrences(ids)) == len(ids)

    def _commit_group(self, group: list[PendingWrite]) -> None:
        """Commit the valid writes of `group` as one batch, and complete all their futures."""
        writes = []
        batches = []
        for write in group:
            batch = self._create_batch(write)
            if batch is not None:
                writes.append(write)
                batches.append(batch)
        idempotency_records = b"".join(
            IDEMPOTENCY_RECORD.pack(write.idempotency_key.token, batch.change_count)
            for write, batch in zip(writes, batches, strict=True)
            if write.idempotency_key
        )
        try:
            if any(batch.change_count for batch in batches):
                merged = merge_batches(batches)
                self._apply_batch(merged._replace(idempotency_records=idempotency_records))
            elif idempotency_records:
                # A delete that removed nothing must still exclude an earlier upsert that is late.
                self._store.append(WriteBatch(idempotency_records=idempotency_records))
                self._activity.record_commit(0)
        except Exception as error:
            self._activity.record_commit(0)  # A full disk can make log compaction due.
            is_disk_full = self._store.log.is_disk_full and isinstance(error, StorageError)
            for write in writes:
                if is_disk_full and len(group) > 1:
                    self._commit_group([write])  # A delete can succeed alone, from the reserve.
                else:
                    write.result.set_exception(error)
        else:
            for write, batch in zip(writes, batches, strict=True):
                write.result.set_result(batch.change_count)

    def _create_batch(self, write: PendingWrite) -> WriteBatch | None:
        """Return the write's batch, or complete its future if it is invalid or already applied."""
        try:
            self._publisher.raise_if_unavailable()
            if write.idempotency_key:
                earlier_result = self._store.log.idempotency_table.get_result(write.idempotency_key)
                if earlier_result is not None:
                    write.result.set_result(earlier_result)
                    return None
            return create_batch(self._store, self._filter_cache, write.request)
        except Exception as error:
            write.result.set_exception(error)
            return None

    def _apply_batch(self, batch: WriteBatch) -> None:
        """Append `batch` to the log, and then make it visible to readers."""
        table = self._store.table
        changed_row_count = 0
        try:
            addresses = self._store.append(batch)
            self._progress.record_heartbeat()
            with self._publisher.fail_stop_on_error():
                # This copies before the write lock is taken, so that searches need not wait.
                table.copy_arrays_if_shared()
                if len(batch.updated_ids):
                    with self._publisher.publish_change():
                        table.set_payloads(
                            table.find_rows_by_internal_id(batch.updated_ids), addresses.payloads
                        )
                else:
                    changed_row_count = self._publish_records(batch, addresses)
        except Exception as error:
            if not self._publisher.needs_recovery:
                raise
            raise OutcomeUnknownError(
                f"the write is in the log, but {error!r} prevented publishing it; "
                "the next call replays the log"
            ) from error
        self._activity.record_commit(changed_row_count)
        self._progress.record_heartbeat()

    def _publish_records(self, batch: WriteBatch, addresses: BatchAddresses) -> int:
        """Apply deletes and upserts to the table and the indexes. Return the rows that changed."""
        table = self._store.table
        prepared = self._index_set.prepare_write(
            batch.deleted_ids, batch.upserted_ids, addresses.vectors
        )
        with self._publisher.publish_change():
            table.has_string_ids = self._store.log.has_string_ids
            table.remove_rows(prepared.deleted_rows)
            rows = table.put_records(batch.upserted_ids, addresses.vectors, addresses.payloads)
            self._index_set.apply_write(prepared, rows)
        return len(prepared.old_rows) + len(rows)


def _get_request_bytes(request: WriteRequest) -> int:
    size_bytes = 0 if request.ids is None else request.ids.nbytes
    if isinstance(request, UpsertRequest):
        size_bytes += request.vectors.nbytes + sum(map(len, request.metadata or ()))
    return size_bytes
