"""Decides when each write of one connected handle may be sent.

Every write has a sequence number, and the server rejects a write that arrives after a later write
of the same handle was applied. That rule alone keeps writes from being reordered. This queue, with
the server's `WriteSequencer`, keeps writes that a caller still awaits from being rejected by it.

A write names its predecessor, which is the latest earlier write that is unfinished, and the server
does not queue it before that one. A write may be sent:

- at once, if it has no predecessor;
- as soon as a small predecessor has been sent (pipelining), unless this is a retry;
- otherwise, when the server has acknowledged that the predecessor is queued;
- after a disconnect, only when it has no predecessor, since a resent write cannot name one.
"""

import itertools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from shardivf.common.locks import Lock
from shardivf.model.requests import SESSION_ID_BYTES, create_idempotency_token
from shardivf.rpc.protocol import MAX_SMALL_MESSAGE_BYTES


@dataclass(eq=False, slots=True)
class WriteSlot:
    """One unfinished write, as a node of the doubly linked list in `WriteQueue`."""

    thread_id: int = field(default_factory=threading.get_ident)
    sequence_number: int = 0
    token: bytes = b""
    predecessor: WriteSlot | None = None
    successor: WriteSlot | None = None
    # Set while the write waits. It is called, on any thread, when `may_send` may have changed.
    wake: Callable[[], None] | None = None
    # The write is sent, and is small enough that the server queues it on arrival.
    allows_pipelining: bool = False
    # The server has acknowledged that it will apply this write before any later one.
    is_queued: bool = False
    # An earlier attempt ended without a result.
    is_retry: bool = False
    # The connection was lost after the write was sent, so it may have been applied.
    is_outcome_unknown: bool = False
    # Later writes have stopped waiting for this one, so they may have been applied.
    is_overtaken: bool = False

    @property
    def predecessor_offset(self) -> int:
        """The difference from the predecessor's sequence number, or 0 if there is none."""
        predecessor = self.predecessor
        return 0 if predecessor is None else self.sequence_number - predecessor.sequence_number

    def may_send(self) -> bool:
        predecessor = self.predecessor
        if predecessor is None:
            return True
        if self.is_outcome_unknown:
            return False
        return predecessor.is_queued or (predecessor.allows_pipelining and not self.is_retry)

    def mark_sent(self, size_bytes: int) -> None:
        if size_bytes <= MAX_SMALL_MESSAGE_BYTES:
            self.allows_pipelining = True
            _wake_slot(self.successor)

    def mark_queued(self) -> None:
        self.is_queued = True
        _wake_slot(self.successor)

    def mark_for_retry(self, is_outcome_unknown: bool) -> None:
        self.allows_pipelining = False
        self.is_queued = False
        self.is_retry = True
        self.is_outcome_unknown = is_outcome_unknown


class WriteQueue:
    """The unfinished writes of one session, in sequence order. It is thread-safe.

    Attributes:
        last_progress_time: When the server last reported progress on any of the writes.
    """

    def __init__(self) -> None:
        self.last_progress_time = 0.0
        self._session_id = os.urandom(SESSION_ID_BYTES)
        self._sequence_numbers = itertools.count(1)
        self._last_slot: WriteSlot | None = None
        # Guards changes of the links. No call is made between the assignments of one change, so
        # a KeyboardInterrupt cannot leave it half done.
        self._lock = Lock()

    def append(self, slot: WriteSlot) -> None:
        """Assign the sequence number and token of `slot`. The caller must later `remove` it."""
        with self._lock:
            slot.sequence_number = next(self._sequence_numbers)
            slot.token = create_idempotency_token(self._session_id, slot.sequence_number)
            slot.predecessor = self._last_slot
            if self._last_slot is not None:
                self._last_slot.successor = slot
            self._last_slot = slot

    def remove(self, slot: WriteSlot) -> None:
        """Unlink `slot`. This does nothing if it is not in the queue."""
        with self._lock:
            predecessor = slot.predecessor
            successor = slot.successor
            if predecessor is not None:
                predecessor.successor = successor
            if successor is not None:
                successor.predecessor = predecessor
            if self._last_slot is slot:
                self._last_slot = predecessor
            slot.predecessor = None
            slot.successor = None
        _wake_slot(successor)

    def remove_stalled(self, slot: WriteSlot, thread_id: int | None = None) -> None:
        """Stop waiting for the writes before `slot`, or for those of them that `thread_id` runs.

        Such a write belongs to an event loop that is blocked or stopped. If it resumes after a
        later write was applied, the server rejects it.
        """
        stalled_slots = []
        with self._lock:
            earlier_slot = slot.predecessor
            while earlier_slot is not None:
                if thread_id is None or earlier_slot.thread_id == thread_id:
                    stalled_slots.append(earlier_slot)
                earlier_slot = earlier_slot.predecessor
        for stalled_slot in reversed(stalled_slots):
            stalled_slot.is_overtaken = True
            self.remove(stalled_slot)
            _wake_slot(stalled_slot)


def _wake_slot(slot: WriteSlot | None) -> None:
    if slot is not None and (wake := slot.wake) is not None:
        wake()
