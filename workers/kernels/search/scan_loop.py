"""The inner loops of a posting list scan: dot products, distance bounds and candidate selection.

A list is scanned by a group of queries at a time, in runs of consecutive blocks. Each run is
multiplied by one tile of the group after another while it is in the L1 cache.
"""

from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.quantization import flat, product
from shardivf_workers.kernels.quantization.dot_products import (
    PREFETCHES_PER_CACHE_LINE,
    QUERIES_PER_TILE,
    compute_dot_products,
)
from shardivf_workers.kernels.quantization.encoding import (
    FLAT_BITS,
    PQ_BITS,
    TRAILER_BIAS,
    TRAILER_ERROR,
    TRAILER_ROW,
    TRAILER_SCALE,
    TRAILER_WORDS,
)
from shardivf_workers.kernels.runtime.array_types import (
    Bitmap,
    Float32Array,
    Float32Matrix,
    Int32Array,
    Int32Matrix,
    Int64Array,
    to_int64,
    to_uint32,
)
from shardivf_workers.kernels.runtime.jit import allocating_helper, helper, inline
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.scratch import allocate_array
from shardivf_workers.kernels.runtime.simd import (
    bitcast,
    broadcast,
    compare_less_equal,
    convert_to_float,
    count_trailing_zeros,
    gather,
    load,
    store,
)
from shardivf_workers.kernels.search.candidates import CandidateBuffer, push_candidates
from shardivf_workers.kernels.search.prefetch import (
    MIN_PREFETCH_DISTANCE_WORDS,
    TARGET_PREFETCH_DISTANCE_WORDS,
    advance_cursor,
    create_cursor,
    prefetch_to_distance,
    record_scanned_words,
)
from shardivf_workers.kernels.search.query_quantization import (
    BASE_DISTANCE,
    BIAS_WEIGHT,
    LOWER_ERROR_WEIGHT,
    PRODUCT_GAIN,
    PRODUCT_SHIFT,
    QUERY_BIAS_FACTOR,
    ROUNDING_MARGIN,
    UPPER_ERROR_WEIGHT,
    compute_query_residual,
    quantize_query,
)
from shardivf_workers.kernels.search.scan_types import DistanceBias, ScanParameters
from shardivf_workers.kernels.storage.list_layout import (
    EXTENT_SIZE,
    ListView,
    get_block_count,
    get_block_offset,
)

# The maximum number of queries that share one pass over a list. Their codes fit the L1 cache.
QUERIES_PER_GROUP = 16
# The approximate size of the run of blocks that is multiplied in one step.
WORDS_PER_RUN = 2048

# Consecutive blocks of one list: (offset of the first word, words per block, block count).
type BlockRun = tuple[int, int, int]


class ScanSchedule(NamedTuple):
    """The probes of a batch, in scan order.

    In probe i, query `query_indices[i]` scans the list at word offset `list_offsets[i]`.
    """

    list_offsets: Int64Array
    query_indices: Int32Array


class _GroupState(NamedTuple):
    """The working memory of the group of queries that is scanning one list.

    `codes` and `coefficients` have one row for each query of the group. `products` holds the dot
    products of one tile with one run. `run_row_factors` holds `bias.row_factors` for the entries
    of the current run, and is empty if the bias is disabled.
    """

    codes: Int32Matrix
    coefficients: Float32Matrix
    products: Int32Array
    blocks_per_run: int
    bias: DistanceBias
    run_row_factors: Float32Array
    filter_bitmap: Bitmap


@allocating_helper
def _allocate_aligned_words(scratch: Int64Array, word_count: int) -> Int32Array:
    """Return an array of `word_count` or more words that starts on a cache line boundary."""
    padded = allocate_array(scratch, word_count + LANES, np.int32)
    return padded[-to_int64(padded.ctypes.data) // 4 % LANES :]


@allocating_helper
def create_group_state(
    scratch: Int64Array,
    lists: ListView,
    query_count: int,
    bias: DistanceBias,
    filter_bitmap: Bitmap,
) -> _GroupState:
    """Allocate the working memory that `scan_probes` needs for `query_count` queries."""
    group_size = min(query_count, QUERIES_PER_GROUP)
    code_words = lists.padded_dim if lists.bits == FLAT_BITS else lists.padded_dim // 4
    blocks_per_run = 2 * max(1, WORDS_PER_RUN // (2 * LANES * lists.entry_words))
    entries_per_run = blocks_per_run * LANES
    row_factor_count = entries_per_run if len(bias.query_factors) else 0
    return _GroupState(
        codes=allocate_array(scratch, (group_size, code_words), np.int32),
        coefficients=allocate_array(scratch, (group_size, LANES), np.float32),
        products=_allocate_aligned_words(scratch, QUERIES_PER_TILE * entries_per_run),
        blocks_per_run=blocks_per_run,
        bias=bias,
        run_row_factors=allocate_array(scratch, row_factor_count, np.float32),
        filter_bitmap=filter_bitmap,
    )


@inline
def _apply_bitmap(words: Int32Array, rows_offset: int, lane_mask: int, bitmap: Bitmap) -> int:
    """Return `lane_mask` without the lanes whose rows, at `rows_offset`, are not in `bitmap`."""
    remaining_lanes = lane_mask
    while remaining_lanes:
        lane = count_trailing_zeros(remaining_lanes)
        remaining_lanes &= remaining_lanes - 1
        row = to_int64(words[rows_offset + lane])
        byte_index = row >> 3
        bit = 0
        if byte_index < len(bitmap):
            bit = (to_int64(bitmap[to_uint32(byte_index)]) >> (row & 7)) & 1
        lane_mask ^= (1 - bit) << lane
    return lane_mask


@inline
def _select_candidates(
    words: Int32Array,
    run: BlockRun,
    products: Int32Array,
    group: _GroupState,
    coefficients: Float32Array,
    query_index: int,
    buffer: CandidateBuffer,
) -> None:
    """Convert one query's `products` with `run` to bounds, and push the entries that qualify."""
    run_offset, block_words, block_count = run
    row_factors = group.run_row_factors
    base_distance = broadcast(coefficients[BASE_DISTANCE])
    bias_weight = broadcast(coefficients[BIAS_WEIGHT])
    product_gain = broadcast(coefficients[PRODUCT_GAIN])
    product_shift = broadcast(coefficients[PRODUCT_SHIFT])
    lower_error_weight = broadcast(coefficients[LOWER_ERROR_WEIGHT])
    margin = broadcast(coefficients[ROUNDING_MARGIN])
    distance_limit = buffer.distance_limits[query_index]
    for block in range(block_count):
        trailer_offset = run_offset + (block + 1) * block_words - TRAILER_WORDS * LANES
        rows_offset = trailer_offset + TRAILER_ROW * LANES
        scales = bitcast(load(words, trailer_offset + TRAILER_SCALE * LANES))
        errors = bitcast(load(words, trailer_offset + TRAILER_ERROR * LANES))
        biases = bitcast(load(words, trailer_offset + TRAILER_BIAS * LANES))
        estimates = biases * bias_weight + base_distance
        block_products = convert_to_float(load(products, block * LANES))
        estimates = estimates + (block_products * product_gain + product_shift) * scales
        if len(row_factors):
            block_factors = load(row_factors, block * LANES)
            estimates = estimates + block_factors * coefficients[QUERY_BIAS_FACTOR]
        lower_bounds = estimates - (errors * lower_error_weight + margin)
        # A tombstone has a NaN bias, so it fails this comparison.
        lane_mask = compare_less_equal(lower_bounds, distance_limit)
        if len(group.filter_bitmap):
            lane_mask = _apply_bitmap(words, rows_offset, lane_mask, group.filter_bitmap)
        if lane_mask:
            upper_bounds = estimates + (errors * coefficients[UPPER_ERROR_WEIGHT] + margin)
            distance_limit = push_candidates(
                buffer, query_index, lane_mask, load(words, rows_offset), lower_bounds, upper_bounds
            )


@inline
def _scan_run(
    lists: ListView,
    run: BlockRun,
    prefetch_offset: int,
    prefetch_word_count: int,
    queries: Float32Matrix,
    query_indices: Int32Array,
    group: _GroupState,
    buffer: CandidateBuffer,
) -> None:
    """Scan `run` for the queries of one group.

    Under the sq codec, the dot product loop also prefetches `prefetch_word_count` words from
    `prefetch_offset`, spread evenly over its iterations.
    """
    words = lists.words
    run_offset, block_words, block_count = run
    if len(group.run_row_factors):
        for block in range(block_count):
            block_end = run_offset + (block + 1) * block_words
            rows = load(words, block_end + (TRAILER_ROW - TRAILER_WORDS) * LANES)
            store(group.run_row_factors, block * LANES, gather(group.bias.row_factors, rows))

    code_words = lists.entry_words - TRAILER_WORDS
    prefetches_per_tile = PREFETCHES_PER_CACHE_LINE * block_count * code_words
    tile_count = (len(query_indices) + QUERIES_PER_TILE - 1) // QUERIES_PER_TILE
    # This rounds up in float32, which is faster than an integer division.
    prefetch_stride_bytes = to_int64(
        np.float32(4 * prefetch_word_count) / np.float32(tile_count * prefetches_per_tile)
        + np.float32(0.999)
    )
    for tile_start in range(0, len(query_indices), QUERIES_PER_TILE):
        tile_end = min(tile_start + QUERIES_PER_TILE, len(query_indices))
        if PQ_BITS < lists.bits < FLAT_BITS:
            tile_codes = group.codes[tile_start:tile_end]
            prefetch_plan = (prefetch_offset, prefetch_stride_bytes)
            compute_dot_products(words, run, lists.bits, tile_codes, group.products, prefetch_plan)
            prefetch_offset += prefetch_stride_bytes * prefetches_per_tile // 4
        elif lists.bits == FLAT_BITS:
            tile_codes = group.codes[tile_start:tile_end]
            flat.compute_float_dot_products(words, run, tile_codes, group.products)
        for member in range(tile_start, tile_end):
            products = group.products[(member - tile_start) * block_count * LANES :]
            coefficients = group.coefficients[to_uint32(member)]
            query_index = to_uint32(query_indices[member])
            if lists.bits == PQ_BITS:
                lookup_tables = queries[query_index, lists.padded_dim + LANES :]
                product.compute_lookup_sums(words, run, lookup_tables, products)
            _select_candidates(words, run, products, group, coefficients, query_index, buffer)


@helper
def scan_probes(
    lists: ListView,
    queries: Float32Matrix,
    query_norms: Float32Array,
    schedule: ScanSchedule,
    parameters: ScanParameters,
    group: _GroupState,
    buffer: CandidateBuffer,
) -> None:
    """Scan the probes of `schedule` in order, and push the candidates to `buffer`.

    Up to `QUERIES_PER_GROUP` consecutive probes of the same list share one pass over it.
    """
    list_offsets = schedule.list_offsets
    block_words = lists.entry_words * LANES
    blocks_per_run = group.blocks_per_run
    # Only the sq dot product loop advances the cursor. The other codecs prefetch in bursts.
    prefetch_words_per_block = 0
    if PQ_BITS < lists.bits < FLAT_BITS:
        prefetch_words_per_block = PREFETCHES_PER_CACHE_LINE * (block_words - TRAILER_WORDS * LANES)
    burst_distance = 0 if prefetch_words_per_block else MIN_PREFETCH_DISTANCE_WORDS
    cursor = create_cursor(lists, list_offsets)

    group_start = 0
    while group_start < len(list_offsets):
        list_offset = list_offsets[group_start]
        is_first_pass = group_start == 0 or list_offset != list_offsets[group_start - 1]
        max_group_end = min(group_start + QUERIES_PER_GROUP, len(list_offsets))
        group_end = group_start + 1
        while group_end < max_group_end and list_offsets[group_end] == list_offset:
            group_end += 1
        query_indices = schedule.query_indices[group_start:group_end]
        block_count = get_block_count(lists.words[list_offset + EXTENT_SIZE])

        # Further passes over a list read cached words, so they do not gain on the cursor.
        cursor = record_scanned_words(cursor, LANES + lists.padded_dim if is_first_pass else 0)
        cursor = prefetch_to_distance(lists, list_offsets, cursor, MIN_PREFETCH_DISTANCE_WORDS)
        for member in range(len(query_indices)):
            query = queries[to_uint32(query_indices[member])]
            compute_query_residual(lists, list_offset, query, group.coefficients[to_uint32(member)])
        for member in range(len(query_indices)):
            query_index = to_uint32(query_indices[member])
            quantize_query(
                lists,
                list_offset,
                queries[query_index],
                query_norms[query_index],
                parameters,
                group.codes[member],
                group.coefficients[member],
            )
            if len(group.run_row_factors):
                query_factor = group.bias.query_factors[query_index]
                group.coefficients[member, QUERY_BIAS_FACTOR] = query_factor

        for block in range(0, block_count, blocks_per_run):
            run_block_count = min(blocks_per_run, block_count - block)
            run = (get_block_offset(lists, list_offset, block), block_words, run_block_count)
            run_words = run_block_count * block_words
            cursor = record_scanned_words(cursor, run_words if is_first_pass else 0)
            cursor = prefetch_to_distance(lists, list_offsets, cursor, burst_distance)
            word_count = min(
                cursor.end_offset - cursor.offset,
                max(TARGET_PREFETCH_DISTANCE_WORDS - cursor.distance, 0),
                prefetch_words_per_block * run_block_count,
            )
            _scan_run(lists, run, cursor.offset, word_count, queries, query_indices, group, buffer)
            cursor = advance_cursor(lists, list_offsets, cursor, word_count)
        group_start = group_end
