"""Estimated durations of reads, which are charged to the `ReadBudget` before the work is done.

The constants are for one core of a current server. They need only be right within a factor of two.
"""

import math

from shardivf.ivf.index import IvfIndex
from shardivf.query.plans import ScanPlan
from shardivf.query.scan_planning import EXACT_SIGMAS
from shardivf_workers.kernels.search.route import PROBE_COST_ENTRIES

SECONDS_PER_ROUND = 5e-5  # The Python overhead of one round of a search.
SECONDS_PER_QUERY = 1e-5  # Rotation and routing.
SECONDS_PER_HIT = 3e-7  # Keeping the nearest hits in order.
SECONDS_PER_PADDED_HIT = 1e-8  # Allocating, filling and masking one element of the results.
SECONDS_PER_RECORD = 4e-8  # Locating one float32 vector.
SECONDS_PER_ENTRY = 2e-9  # Testing one distance against a bound.
SECONDS_PER_WORD = 3e-10  # Reading 32 bits from memory.
SECONDS_PER_PRODUCT = 4e-11  # One multiplication in an exact search of a batch.
SECONDS_PER_ID_LOOKUP = 2e-7
SECONDS_PER_DECODED_PAYLOAD = 4e-7
SECONDS_PER_DECODED_BYTE = 5e-9
# The fraction of scanned records that exact bounds leave to be re-ranked. Unclustered data
# reaches twice this.
EXACT_RERANK_FRACTION = 0.25


def estimate_probe_count(scan: ScanPlan) -> int:
    """Return roughly how many lists `scan` reads for each query."""
    if scan.probe_parameters and scan.probe_parameters.radius == math.inf:
        return scan.probe_parameters.initial_nprobe
    return len(scan.cells)


def estimate_scan_words(index: IvfIndex, scan: ScanPlan) -> float:
    """Return roughly how many 32-bit words one query reads, in lists and in re-ranked vectors."""
    if scan.partial_index:
        list_words = scan.partial_index.nbytes / 4
    else:
        entry_count = estimate_probe_count(scan) * index.mean_list_size
        list_words = entry_count * index.space.codec_parameters.entry_words
    return list_words + scan.scan_parameters.candidate_count * index.space.dim


def estimate_scan_seconds(index: IvfIndex, scan: ScanPlan, k: int) -> float:
    """Return the time to scan and re-rank for one query."""
    space = index.space
    if scan.partial_index:
        entry_bytes = 4 * scan.partial_index.codec_parameters.entry_words
        entry_count = scan.partial_index.nbytes / entry_bytes
    else:
        entry_count = estimate_probe_count(scan) * (index.mean_list_size + PROBE_COST_ENTRIES)
    rerank_count = float(scan.scan_parameters.candidate_count)
    if scan.scan_parameters.lower_sigmas >= EXACT_SIGMAS.lower_sigmas:
        rerank_count += EXACT_RERANK_FRACTION * entry_count / index.max_copies
    entry_seconds = SECONDS_PER_ENTRY + space.codec_parameters.entry_words * SECONDS_PER_WORD
    record_seconds = SECONDS_PER_RECORD + space.dim * SECONDS_PER_WORD
    return (
        SECONDS_PER_QUERY
        + entry_count * entry_seconds
        + rerank_count * record_seconds
        + k * SECONDS_PER_HIT
    )


def estimate_exact_seconds(row_count: int, query_count: int, dim: int, k: int) -> float:
    """Return the time to compare `query_count` queries with `row_count` records."""
    read_seconds = row_count * (SECONDS_PER_RECORD + dim * SECONDS_PER_WORD)
    multiply_seconds = row_count * (SECONDS_PER_ENTRY + dim * SECONDS_PER_PRODUCT)
    query_seconds = multiply_seconds + k * SECONDS_PER_HIT
    return SECONDS_PER_ROUND + read_seconds + query_count * query_seconds


def estimate_decoding_seconds(payload_count: int, size_bytes: int) -> float:
    """Return the time to turn string ids or metadata into Python objects."""
    return payload_count * SECONDS_PER_DECODED_PAYLOAD + size_bytes * SECONDS_PER_DECODED_BYTE
