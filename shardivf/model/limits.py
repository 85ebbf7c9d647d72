"""The documented limits. docs/operations.md lists them for users."""

# The largest integer id.
MAX_ID = 2**63 - 1
# The maximum length of a string id.
MAX_ID_CHARACTERS = 4096
# The maximum msgpack size of one record's metadata.
MAX_METADATA_BYTES = 16 << 20
# The maximum nesting depth of one record's metadata.
MAX_METADATA_DEPTH = 64
# The maximum msgpack size of one filter.
MAX_FILTER_BYTES = 64 << 20
# The maximum nesting depth of one filter.
MAX_FILTER_DEPTH = 32
# The maximum number of conditions in one filter.
MAX_FILTER_TERM_COUNT = 2048
# The maximum number of `$in` and `$nin` operands in one filter.
MAX_FILTER_VALUE_COUNT = 1_000_000
# The maximum number of ids that one query excludes.
MAX_EXCLUDED_ID_COUNT = 1_000_000
# The maximum value of the `code_size` option, in bytes.
MAX_CODE_SIZE = 1024
# `code_size` must be a multiple of this, because a pq code consists of whole 32-bit words.
CODE_WORD_BYTES = 4
# The maximum vector dimension.
MAX_DIM = 16_384
# The maximum number of results for one query.
MAX_K = 100_000
# The maximum number of cells.
MAX_NLIST = 1 << 20
# The maximum number of cells that one record is assigned to.
MAX_COPIES = 4
# The maximum number of frames that a log can receive in its lifetime.
MAX_FRAME_COUNT = 1 << 62
# `tune` takes an evenly spaced sample if it receives more queries than this.
MAX_TUNING_QUERY_COUNT = 1000
# The maximum value of `k` in `tune`.
MAX_TUNING_K = 10_000
# The maximum Euclidean norm of a vector. It keeps squared distances within the float32 range.
MAX_NORM = 1e15
# The maximum number of worker processes.
MAX_WORKER_COUNT = 64
# The maximum size of the thread pool.
MAX_THREAD_COUNT = 1024
# Longer timeouts, including infinity, are reduced to this value.
MAX_TIMEOUT_SECONDS = 1e6
# One atomic write holds this many bytes of float32 vectors, and as many of string ids and metadata.
MAX_BATCH_BYTES = 64 << 20
# The maximum total size of the metadata in one search response.
MAX_RESPONSE_METADATA_BYTES = 512 << 20
# The maximum size of one message from a client.
MAX_MESSAGE_BYTES = 512 << 20
# A search of up to this many queries is never split, so all its queries see the same records.
MAX_UNSPLIT_QUERY_COUNT = 100

# A search of more than `MAX_UNSPLIT_QUERY_COUNT` is split into requests of at most this many
# queries,
_MAX_REQUEST_QUERY_COUNT = 4096
# of at most this many query components (queries times `dim`),
_MAX_REQUEST_COMPONENT_COUNT = 1 << 22
# and of at most this many results (queries times `k`).
_MAX_REQUEST_RESULT_COUNT = 1 << 19


def get_max_batch_rows(dim: int) -> int:
    """Return the number of float32 vectors of dimension `dim` that fit in one atomic write."""
    return MAX_BATCH_BYTES // (4 * dim)


def get_max_request_queries(dim: int, k: int) -> int:
    """Return the maximum number of queries in one search request.

    It is large enough for the queries to share posting list scans, and small enough to bound the
    request's memory and the time for which it holds the read lock.
    """
    query_count = min(
        _MAX_REQUEST_QUERY_COUNT,
        _MAX_REQUEST_COMPONENT_COUNT // dim,
        _MAX_REQUEST_RESULT_COUNT // k,
    )
    return max(MAX_UNSPLIT_QUERY_COUNT, query_count)
