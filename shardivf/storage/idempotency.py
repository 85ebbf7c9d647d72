"""Deduplication and ordering of the writes that clients retry.

Each write from a client is logged with its token and its result, so the table survives a restart.
A token is a session id followed by a big-endian sequence number.
"""

import struct
from collections import OrderedDict

from shardivf.errors import OutcomeUnknownError, UnavailableError
from shardivf.model.requests import SESSION_ID_BYTES, IdempotencyKey

# The token of a write and its result, as they are stored in a frame.
IDEMPOTENCY_RECORD = struct.Struct("<16sq")
# The number of results that are kept. The oldest is evicted first.
MAX_IDEMPOTENCY_RECORD_COUNT = 1 << 15
# The number of sessions whose latest token is kept. The least recent writer is evicted first.
MAX_SESSION_COUNT = 1 << 16


class IdempotencyTable:
    """The results of recent writes, and the latest token of each session. It is not thread-safe."""

    def __init__(self, first_frame: int) -> None:
        # No record of this frame or of a later one has been evicted.
        self._first_complete_frame = first_frame
        # Maps a token to its frame number and its result, in commit order.
        self._records: OrderedDict[bytes, tuple[int, int]] = OrderedDict()
        self._latest_token_by_session: OrderedDict[bytes, bytes] = OrderedDict()

    def add_records(self, frame_number: int, packed_records: bytes | memoryview) -> None:
        """Add the concatenated `IDEMPOTENCY_RECORD`s of a committed frame."""
        for token, result in IDEMPOTENCY_RECORD.iter_unpack(packed_records):
            self._records[token] = (frame_number, result)
            session_id = token[:SESSION_ID_BYTES]
            previous_token = self._latest_token_by_session.pop(session_id, token)
            self._latest_token_by_session[session_id] = max(token, previous_token)
        while len(self._latest_token_by_session) > MAX_SESSION_COUNT:
            self._latest_token_by_session.popitem(last=False)
        while len(self._records) > MAX_IDEMPOTENCY_RECORD_COUNT:
            _, (evicted_frame, _) = self._records.popitem(last=False)
            self._first_complete_frame = evicted_frame + 1

    def get_result(self, key: IdempotencyKey) -> int | None:
        """Return the result of a write that was already applied, or None if it may be applied now.

        Raises:
            OutcomeUnknownError: The write is a retry, and its record may have been evicted.
            UnavailableError: A later write of the same session was already applied.
        """
        if key.token in self._records:
            _, result = self._records[key.token]
            return result
        first_possible_frame = key.first_send_frame_count
        if first_possible_frame is not None and first_possible_frame < self._first_complete_frame:
            raise OutcomeUnknownError(
                "cannot deduplicate the retried write: it predates the oldest retained idempotency "
                "record. It was applied atomically or not at all; "
                "upsert and delete are idempotent and can be retried"
            )
        if key.token < self._latest_token_by_session.get(key.token[:SESSION_ID_BYTES], b""):
            raise UnavailableError(
                "a later write of this handle was applied first, so this one wrote nothing"
            )
        return None
