"""The inner loops of the scan: integer dot products and table lookups on blocks of 16 codes.

Apart from `simd.compress_store`, this is the only code that differs by instruction set.

A cache line of a block holds one 4-byte word of each of its 16 codes. A byte holds 8 // bits
fields, and the same field of a word's four bytes covers four adjacent dimensions.
"""

import functools
import itertools
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from shardivf_workers.kernels.runtime.llvm_ir import (
    I8,
    I16,
    I32,
    I64,
    INT_LANES,
    LANES,
    VectorType,
    emit_broadcast,
    emit_call,
    emit_element_pointer,
    emit_prefetch,
    emit_shuffle,
    get_target_features,
    intrinsic,
)

# The supported bits per dimension. With 8, a pair of products would saturate at 2^15 on x86
# processors that lack VNNI.
CODE_BITS = (2, 4, 7)
# Up to this many queries share the unpacking of a cache line of codes.
QUERIES_PER_TILE = 4
# The number of prefetches that are issued for each cache line of codes that is read.
PREFETCHES_PER_CACHE_LINE = 2
# One iteration of the inner loop covers this many fields, which are 16 dimensions.
_FIELDS_PER_STEP = 4

_BYTE_VECTOR = VectorType(I8, 4 * LANES)
_SHORT_VECTOR = VectorType(I16, 2 * LANES)
_INT_VECTOR = INT_LANES.llvm_type


class _Instruction(NamedTuple):
    """An LLVM intrinsic, the processor feature that it needs, and its width in 32-bit lanes."""

    feature: str
    name: str
    lane_count: int


# Each table lists the fastest instruction first.
_BYTE_DOT_PRODUCT_INSTRUCTIONS = (
    _Instruction("avx512vnni", "llvm.x86.avx512.vpdpbusd.512", 16),
    _Instruction("avxvnni", "llvm.x86.avx512.vpdpbusd.256", 8),
    _Instruction("dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8", 4),
)
_BYTE_MULTIPLY_ADD_INSTRUCTIONS = (
    _Instruction("avx512bw", "llvm.x86.avx512.pmaddubs.w.512", 16),
    _Instruction("avx2", "llvm.x86.avx2.pmadd.ub.sw", 8),
)
_SHORT_MULTIPLY_ADD_INSTRUCTIONS = (
    _Instruction("avx512bw", "llvm.x86.avx512.pmaddw.d.512", 16),
    _Instruction("avx2", "llvm.x86.avx2.pmadd.wd", 8),
)
_TABLE_LOOKUP_INSTRUCTIONS = (
    _Instruction("avx512bw", "llvm.x86.avx512.pshuf.b.512", 16),
    _Instruction("avx2", "llvm.x86.avx2.pshuf.b", 8),
    _Instruction("neon", "llvm.aarch64.neon.tbl1.v16i8", 4),
)


def _select_instruction(
    instructions: tuple[_Instruction, ...], features: set[str]
) -> _Instruction | None:
    """Return the first of `instructions` that a processor with `features` supports."""
    for instruction in instructions:
        if instruction.feature in features:
            return instruction
    return None


def _emit_full_width(
    builder: Any, instruction: _Instruction, result_type: Any, *operands: Any
) -> Any:
    """Apply `instruction` to each register-sized chunk of `operands`, and join the results."""
    chunk_count = LANES // instruction.lane_count
    chunk_type = VectorType(result_type.element, result_type.count // chunk_count)
    results = []
    for chunk in range(chunk_count):
        chunk_operands = []
        for operand in operands:
            element_count = operand.type.count // chunk_count
            indices = range(chunk * element_count, (chunk + 1) * element_count)
            chunk_operands.append(emit_shuffle(builder, operand, indices))
        results.append(emit_call(builder, instruction.name, chunk_type, *chunk_operands))
    while len(results) > 1:
        results = [
            emit_shuffle(builder, low, range(2 * low.type.count), high)
            for low, high in itertools.batched(results, 2, strict=True)
        ]
    return results[0]


def _emit_split_elements(builder: Any, vector: Any, vector_type: Any) -> tuple[Any, Any]:
    """View `vector` as `vector_type`, and return the sign-extended low and high element halves."""
    elements = builder.bitcast(vector, vector_type)
    shift = vector_type(vector_type.element.width // 2)
    return builder.ashr(builder.shl(elements, shift), shift), builder.ashr(elements, shift)


def _emit_byte_multiply_add(builder: Any, features: set[str], codes: Any, query: Any) -> Any:
    """Multiply two byte vectors, and return the 16-bit sums of adjacent pairs of products."""
    if instruction := _select_instruction(_BYTE_MULTIPLY_ADD_INSTRUCTIONS, features):
        return _emit_full_width(builder, instruction, _SHORT_VECTOR, codes, query)
    low_codes, high_codes = _emit_split_elements(builder, codes, _SHORT_VECTOR)
    low_query, high_query = _emit_split_elements(builder, query, _SHORT_VECTOR)
    return builder.add(builder.mul(low_codes, low_query), builder.mul(high_codes, high_query))


def _emit_pairwise_add(builder: Any, features: set[str], shorts: Any) -> Any:
    """Return the 32-bit sums of adjacent pairs of 16-bit elements."""
    if instruction := _select_instruction(_SHORT_MULTIPLY_ADD_INSTRUCTIONS, features):
        return _emit_full_width(builder, instruction, _INT_VECTOR, shorts, _SHORT_VECTOR(1))
    return builder.add(*_emit_split_elements(builder, shorts, _INT_VECTOR))


def emit_dot_accumulation(
    builder: Any,
    features: set[str],
    accumulators: list[Any],
    operand_pairs: list[tuple[Any, Any]],
    bits: int,
) -> None:
    """Add the per-lane dot products of each (codes, query) pair of byte vectors to `accumulators`.

    `accumulators` are pointers to int32 vectors, and the result is their sum.
    """
    if instruction := _select_instruction(_BYTE_DOT_PRODUCT_INSTRUCTIONS, features):
        # Independent accumulators hide the latency of the instruction.
        for accumulator, operands in zip(itertools.cycle(accumulators), operand_pairs):
            sums = builder.load(accumulator)
            sums = _emit_full_width(builder, instruction, _INT_VECTOR, sums, *operands)
            builder.store(sums, accumulator)
        return
    partial_sums = [
        _emit_byte_multiply_add(builder, features, codes, query) for codes, query in operand_pairs
    ]
    if bits <= 4:  # The sum of all products of one step then fits in 16 bits.
        partial_sums = [functools.reduce(builder.add, partial_sums)]
    for shorts in partial_sums:
        sums = builder.load(accumulators[0])
        sums = builder.add(sums, _emit_pairwise_add(builder, features, shorts))
        builder.store(sums, accumulators[0])


class _TileEmitter:
    """Emits the loops of `compute_dot_products`. A tile is a few queries by one or two blocks.

    Parameters annotated with `int` are compile-time constants, and the others are LLVM values.
    """

    def __init__(
        self,
        builder: Any,
        features: set[str],
        query_words: Any,
        entry_words: Any,
        prefetch_pointer: Any,
        prefetch_stride_bytes: Any,
    ) -> None:
        self._builder = builder
        self._features = features
        self._query_words = query_words
        self._entry_words = entry_words
        self._prefetch_stride_bytes = prefetch_stride_bytes
        self._prefetch_cursor = cgutils.alloca_once_value(builder, prefetch_pointer)

    def emit_block_loop(
        self, bits: int, query_count: int, blocks: Any, block_count: Any, queries: Any, output: Any
    ) -> None:
        """Multiply `block_count` blocks by `query_count` queries, given pointers to the first."""
        builder = self._builder
        # AVX-512 has 32 registers, enough for two blocks to share each load of a query word.
        tile_widths = (2, 1) if "avx512bw" in self._features else (1,)
        next_block = I64(0)
        for tile_width in tile_widths:
            tile_count = builder.udiv(builder.sub(block_count, next_block), I64(tile_width))
            with cgutils.for_range(builder, tile_count) as loop:
                first_block = builder.add(next_block, builder.mul(loop.index, I64(tile_width)))
                block_indices = [builder.add(first_block, I64(i)) for i in range(tile_width)]
                block_pointers = [
                    self._emit_strided_pointer(blocks, block_index, self._entry_words)
                    for block_index in block_indices
                ]
                tile_sums = self._emit_tile(bits, query_count, block_pointers, queries)
                for (query, block), sums in tile_sums.items():
                    query_output = self._emit_strided_pointer(output, I64(query), block_count)
                    builder.store(sums, builder.gep(query_output, [block_indices[block]]), align=1)
            next_block = builder.add(next_block, builder.mul(tile_count, I64(tile_width)))

    def _emit_strided_pointer(self, base: Any, index: Any, stride: Any) -> Any:
        return self._builder.gep(base, [self._builder.mul(index, stride)])

    def _emit_tile(
        self, bits: int, query_count: int, block_pointers: list[Any], queries: Any
    ) -> dict[tuple[int, int], Any]:
        """Return the vector of 16 dot products for each (query, block) pair of the tile."""
        builder = self._builder
        pairs = list(itertools.product(range(query_count), range(len(block_pointers))))
        pipeline_depth = 8 if "avx512vnni" in self._features else 4
        accumulator_count = min(_FIELDS_PER_STEP, (pipeline_depth + len(pairs) - 1) // len(pairs))
        zeros = _INT_VECTOR(None)
        accumulators = {
            pair: [cgutils.alloca_once_value(builder, zeros) for _ in range(accumulator_count)]
            for pair in pairs
        }
        step_count = builder.udiv(self._query_words, I64(_FIELDS_PER_STEP))
        with cgutils.for_range(builder, step_count) as loop:
            fields = [self._emit_field_loads(block, loop.index, bits) for block in block_pointers]
            for query, block in pairs:
                query_vectors = self._emit_query_loads(queries, query, loop.index)
                operand_pairs = list(zip(fields[block], query_vectors, strict=True))
                emit_dot_accumulation(
                    builder, self._features, accumulators[query, block], operand_pairs, bits
                )
        return {
            pair: functools.reduce(builder.add, map(builder.load, pair_accumulators))
            for pair, pair_accumulators in accumulators.items()
        }

    def _emit_query_loads(self, queries: Any, query: int, step: Any) -> list[Any]:
        """Return the words of one query for one step, each broadcast to a byte vector."""
        builder = self._builder
        query_pointer = self._emit_strided_pointer(queries, I64(query), self._query_words)
        step_pointer = self._emit_strided_pointer(query_pointer, step, I64(_FIELDS_PER_STEP))
        vectors = []
        for i in range(_FIELDS_PER_STEP):
            word = builder.load(builder.gep(step_pointer, [I64(i)]))
            vectors.append(builder.bitcast(emit_broadcast(builder, word), _BYTE_VECTOR))
        return vectors

    def _emit_field_loads(self, block_pointer: Any, step: Any, bits: int) -> list[Any]:
        """Return the fields of one block for one step, each unpacked to a byte vector."""
        builder = self._builder
        fields_per_byte = 8 // bits
        cache_line_count = _FIELDS_PER_STEP // fields_per_byte
        fields = []
        for cache_line in range(cache_line_count):
            self._emit_prefetches()
            step_pointer = self._emit_strided_pointer(block_pointer, step, I64(cache_line_count))
            packed = builder.load(builder.gep(step_pointer, [I64(cache_line)]), align=1)
            for field_index in range(fields_per_byte):
                field = builder.lshr(packed, _INT_VECTOR(field_index * bits))
                if fields_per_byte > 1:
                    field = builder.and_(field, _INT_VECTOR((2**bits - 1) * 0x01010101))
                fields.append(builder.bitcast(field, _BYTE_VECTOR))
        return fields

    def _emit_prefetches(self) -> None:
        builder = self._builder
        for _ in range(PREFETCHES_PER_CACHE_LINE):
            address = builder.load(self._prefetch_cursor)
            emit_prefetch(builder, address)
            next_address = builder.gep(address, [self._prefetch_stride_bytes])
            builder.store(next_address, self._prefetch_cursor)


@intrinsic
def compute_dot_products(
    _: Any,
    words: Any,
    block_range: Any,
    bits: Any,
    query_codes: Any,
    products: Any,
    prefetch_range: Any,
) -> Any:
    """Multiply consecutive blocks of `words` by up to `QUERIES_PER_TILE` rows of `query_codes`.

    `block_range` is (first word offset, words per block, block count). Each word of `query_codes`
    holds four int8 values. `products` receives shape (query count, block count, LANES), flattened.
    `prefetch_range` is (first word offset, stride in bytes); `PREFETCHES_PER_CACHE_LINE` of its
    addresses are prefetched for each cache line of codes that is read.
    """

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first_offset, block_words, block_count = cgutils.unpack_tuple(builder, args[1])
        prefetch_offset, prefetch_stride_bytes = cgutils.unpack_tuple(builder, args[5])
        query_shape = context.make_array(query_codes)(context, builder, args[3]).shape
        query_count, query_words = cgutils.unpack_tuple(builder, query_shape)

        emit_pointer = functools.partial(emit_element_pointer, context, builder)
        input_words = builder.mul(block_words, block_count)
        blocks = emit_pointer(words, args[0], first_offset, _INT_VECTOR, input_words)
        queries = emit_pointer(query_codes, args[3], I64(0), I32)
        output_words = builder.mul(builder.mul(query_count, block_count), I64(LANES))
        output = emit_pointer(products, args[4], I64(0), _INT_VECTOR, output_words)
        prefetch_pointer = emit_pointer(words, args[0], prefetch_offset, I8)

        emitter = _TileEmitter(
            builder,
            get_target_features(context),
            query_words,
            builder.udiv(block_words, I64(LANES)),
            prefetch_pointer,
            prefetch_stride_bytes,
        )
        # Each combination of code width and query count gets its own specialized loop.
        for code_bits, tile_height in itertools.product(CODE_BITS, range(1, QUERIES_PER_TILE + 1)):
            bits_match = builder.icmp_signed("==", args[2], I64(code_bits))
            query_count_matches = builder.icmp_signed("==", query_count, I64(tile_height))
            with builder.if_then(builder.and_(bits_match, query_count_matches)):
                emitter.emit_block_loop(
                    code_bits, tile_height, blocks, block_count, queries, output
                )

    block_range_type = types.UniTuple(types.intp, 3)
    prefetch_range_type = types.UniTuple(types.intp, 2)
    signature = types.void(
        words, block_range_type, types.intp, query_codes, products, prefetch_range_type
    )
    return signature, codegen


def emit_table_lookup(builder: Any, features: set[str], tables: Any, indices: Any) -> Any:
    """Look up each group of 16 bytes of `indices` in the corresponding 16 bytes of `tables`."""
    if instruction := _select_instruction(_TABLE_LOOKUP_INSTRUCTIONS, features):
        return _emit_full_width(builder, instruction, _BYTE_VECTOR, tables, indices)
    table_variable = cgutils.alloca_once_value(builder, tables)
    result_variable = cgutils.alloca_once_value(builder, indices)
    table_bytes = builder.bitcast(table_variable, I8.as_pointer())
    result_bytes = builder.bitcast(result_variable, I8.as_pointer())
    with cgutils.for_range(builder, I64(_BYTE_VECTOR.count)) as loop:
        element = builder.gep(result_bytes, [loop.index])
        table_offset = builder.and_(loop.index, I64(-LANES))
        index = builder.add(table_offset, builder.zext(builder.load(element), I64))
        builder.store(builder.load(builder.gep(table_bytes, [index])), element)
    return builder.load(result_variable)


@intrinsic
def sum_table_lookups(_: Any, words: Any, block_offset: Any, code_words: Any, tables: Any) -> Any:
    """Return, for each entry of a block, the sum of the table bytes that its 4-bit fields select.

    Each of the `code_words` words of a code uses two cache lines of `tables`: first the tables for
    the low nibbles of its four bytes, then those for the high nibbles.
    """

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        features = get_target_features(context)
        emit_pointer = functools.partial(emit_element_pointer, context, builder)
        input_words = builder.mul(args[2], I64(LANES))
        code_pointer = emit_pointer(words, args[0], args[1], _BYTE_VECTOR, input_words)
        table_words = builder.mul(input_words, I64(2))
        table_pointer = emit_pointer(tables, args[3], I64(0), _BYTE_VECTOR, table_words)
        # The first accumulates the entries with even indices, and the second those with odd ones.
        accumulators = [cgutils.alloca_once_value(builder, _SHORT_VECTOR(None)) for _ in range(2)]
        transposition = [4 * entry + byte for byte in range(4) for entry in range(LANES)]
        with cgutils.for_range(builder, args[2]) as loop:
            codes = builder.load(builder.gep(code_pointer, [loop.index]), align=1)
            codes = emit_shuffle(builder, codes, transposition)
            nibbles = (builder.and_(codes, _BYTE_VECTOR(15)), builder.lshr(codes, _BYTE_VECTOR(4)))
            lookups = []
            for nibble_index, indices in enumerate(nibbles):
                table_index = builder.add(builder.mul(loop.index, I64(2)), I64(nibble_index))
                table = builder.load(builder.gep(table_pointer, [table_index]), align=1)
                lookups.append(emit_table_lookup(builder, features, table, indices))
            byte_pairs = builder.bitcast(builder.add(*lookups), _SHORT_VECTOR)
            even_bytes = builder.and_(byte_pairs, _SHORT_VECTOR(255))
            odd_bytes = builder.lshr(byte_pairs, _SHORT_VECTOR(8))
            for accumulator, addend in zip(accumulators, (even_bytes, odd_bytes), strict=True):
                builder.store(builder.add(builder.load(accumulator), addend), accumulator)
        even_sums, odd_sums = map(builder.load, accumulators)
        sums_by_byte = []
        for byte in range(4):
            interleaving = [8 * byte + entry // 2 + 32 * (entry & 1) for entry in range(LANES)]
            shorts = emit_shuffle(builder, even_sums, interleaving, odd_sums)
            sums_by_byte.append(builder.zext(shorts, _INT_VECTOR))
        return functools.reduce(builder.add, sums_by_byte)

    return INT_LANES(words, types.intp, types.intp, tables), codegen
