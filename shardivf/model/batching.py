"""Division of a call's rows into batches that fit the limits of one request."""

import numpy as np

from shardivf.model import limits
from shardivf.model.ids import IdArray, get_id_sizes


def split_evenly(row_count: int, max_rows: int) -> list[slice]:
    """Return consecutive slices of `max_rows` rows. There is one slice if `row_count` is 0."""
    return [slice(start, start + max_rows) for start in range(0, max(row_count, 1), max_rows)]


def split_into_batches(
    ids: IdArray, max_rows: int, packed_metadata: list[bytes] | None = None
) -> list[slice]:
    """Return consecutive slices of at most `max_rows` rows that cover `ids`.

    The string ids and metadata of a slice take at most `MAX_BATCH_BYTES`, unless it has one row.
    The `stop` of the last slice can exceed `len(ids)`.
    """
    if not packed_metadata and not ids.dtype.hasobject:
        return split_evenly(len(ids), max_rows)
    row_sizes = get_id_sizes(ids)
    if packed_metadata:
        row_sizes += np.fromiter(map(len, packed_metadata), np.int64, len(packed_metadata))
    cumulative_sizes = np.cumsum(row_sizes)
    batches = []
    start = 0
    while start < len(ids):
        preceding_bytes = cumulative_sizes[start - 1] if start else 0
        stop = int(cumulative_sizes.searchsorted(preceding_bytes + limits.MAX_BATCH_BYTES, "right"))
        stop = min(max(stop, start + 1), start + max_rows)
        batches.append(slice(start, stop))
        start = stop
    return batches
