"""Restores the order of pipelined writes. `shardivf.client.write_queue` is the client's side.

A client may send a write before it knows that the previous one is queued. The two can arrive on
different connections in either order, or the first can be rejected for overload. The server holds
the later write until its predecessor is queued, and rejects it if that takes too long.
"""

from typing import NamedTuple

from cachetools import LRUCache

from shardivf.model.requests import SESSION_ID_BYTES
from shardivf.server.request_context import RequestContext

# A held write is rejected after this time. The client then waits for the predecessor and resends.
MAX_HOLD_SECONDS = 0.1
# The number of sessions whose latest queued write is tracked. Evicting one causes at most retries.
MAX_TRACKED_SESSION_COUNT = 4096


class _WriteId(NamedTuple):
    session_id: bytes
    sequence_number: int


class _HeldWrite(NamedTuple):
    sequence_number: int
    context: RequestContext


class WriteSequencer:
    """Holds admitted writes until their predecessors are queued. It is not thread-safe.

    Every context passed to it must have an idempotency key.
    """

    def __init__(self) -> None:
        # The highest queued sequence number, by session id.
        self._latest_queued: LRUCache[bytes, int] = LRUCache(MAX_TRACKED_SESSION_COUNT)
        self._held_writes: dict[bytes, list[_HeldWrite]] = {}

    def hold_write_if_out_of_order(self, context: RequestContext) -> bool:
        """Hold the write and return True if it has a predecessor that is not queued yet."""
        if not context.predecessor_offset:
            return False
        session_id, sequence_number = _get_write_id(context)
        if sequence_number - context.predecessor_offset <= self._latest_queued.get(session_id, 0):
            return False
        self._held_writes.setdefault(session_id, []).append(_HeldWrite(sequence_number, context))
        return True

    def record_queued(self, context: RequestContext) -> list[RequestContext]:
        """Record that a write is queued, and return the writes that this unblocks, in order."""
        session_id, sequence_number = _get_write_id(context)
        latest_queued = max(sequence_number, self._latest_queued.get(session_id, 0))
        self._latest_queued[session_id] = latest_queued
        if session_id not in self._held_writes:
            return []
        unblocked_writes = []
        for write in self._held_writes.pop(session_id):
            if write.sequence_number - write.context.predecessor_offset <= latest_queued:
                unblocked_writes.append(write)
            else:
                self._held_writes.setdefault(session_id, []).append(write)
        unblocked_writes.sort(key=lambda write: write.sequence_number)
        return [write.context for write in unblocked_writes]

    def pop_expired_writes(self, now: float) -> list[RequestContext]:
        """Remove and return the writes that have been held for `MAX_HOLD_SECONDS`."""
        expired_writes = []
        for session_id in list(self._held_writes):
            for write in self._held_writes.pop(session_id):
                if now - write.context.arrival_time >= MAX_HOLD_SECONDS:
                    expired_writes.append(write.context)
                else:
                    self._held_writes.setdefault(session_id, []).append(write)
        return expired_writes


def _get_write_id(context: RequestContext) -> _WriteId:
    """Split the token that `create_idempotency_token` created."""
    assert context.idempotency_key is not None
    token = context.idempotency_key.token
    return _WriteId(token[:SESSION_ID_BYTES], int.from_bytes(token[SESSION_ID_BYTES:], "big"))
