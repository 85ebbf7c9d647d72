"""The integer dot products are exact on every instruction set, and use the intended opcodes."""

import itertools

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from shardivf_workers.kernels.quantization import dot_products
from shardivf_workers.kernels.runtime import llvm_ir

TARGET_FEATURES = llvm_ir.get_target_features(cpu_target.target_context)
# Each of these selects a different code path.
FEATURE_SETS = [{"avx512vnni", "avx512bw"}, {"avx512bw"}, {"avxvnni"}, {"avx2"}, {"dotprod"}, set()]
OPCODES = ("sdot", "tbl", "vpdpbusd", "vpmaddubsw", "vpshufb")


def pack_blocks(codes, bits, trailer_words):
    """Pack `codes[block, entry, dimension]` into one row of int32 words per block."""
    block_count = len(codes)
    fields_per_byte = 8 // bits
    fields = codes.astype(np.uint8).reshape(block_count, 16, -1, fields_per_byte, 4)
    code_bytes = sum(fields[:, :, :, i] << (i * bits) for i in range(fields_per_byte))
    transposed = np.ascontiguousarray(code_bytes.transpose(0, 2, 1, 3))
    words = transposed.view(np.int32).reshape(block_count, -1)
    return np.pad(words, ((0, 0), (0, 16 * trailer_words)), constant_values=-1)


def assert_products_are_exact():
    # This is compiled on every call, so that it uses the patched features.
    @numba.njit
    def compute_products(words, block_range, bits, query_codes, products):
        dot_products.compute_dot_products(words, block_range, bits, query_codes, products, (0, 64))

    rng = np.random.default_rng(0)
    for bits, padded_dim, block_count, query_count in itertools.product(
        dot_products.CODE_BITS, (16, 48, 4096), (1, 2, 5), (1, 2, 3, 4)
    ):
        codes = rng.integers(0, 2**bits, (block_count, 16, padded_dim))
        queries = rng.integers(-127, 128, (query_count, padded_dim)).astype(np.int8)
        # The first code and the first query give the sum with the largest magnitude.
        codes[0, 0] = 2**bits - 1
        queries[0] = -127 if block_count == 1 else 127
        words = pack_blocks(codes, bits, trailer_words=4)
        block_range = (0, words.shape[1], block_count)
        products = np.empty(query_count * block_count * 16, np.int32)
        compute_products(words.ravel(), block_range, bits, queries.view(np.int32), products)
        expected = np.einsum("qd,bed->qbe", queries.astype(int), codes)
        assert products.tolist() == expected.ravel().tolist()


@pytest.mark.parametrize(
    "features",
    [features for features in FEATURE_SETS if features <= TARGET_FEATURES],
    ids=lambda features: "+".join(sorted(features)),
)
def test_products_are_exact_for_every_instruction_set_of_this_target(features, monkeypatch):
    monkeypatch.setattr(dot_products, "get_target_features", lambda _: features)
    assert_products_are_exact()


def test_products_are_exact_for_avx512_tiles_with_generic_instructions(monkeypatch):
    monkeypatch.setattr(dot_products, "get_target_features", lambda _: {"avx512vnni", "avx512bw"})
    monkeypatch.setattr(dot_products, "_select_instruction", lambda instructions, features: None)
    assert_products_are_exact()


@pytest.mark.parametrize(
    ("triple", "processor", "flags", "expected_opcodes"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+crc", {"sdot", "tbl"}),
        ("arm64-apple-darwin", "apple-m1", "", {"sdot", "tbl"}),
        ("aarch64-unknown-linux-gnu", "cortex-a72", "+neon", {"tbl"}),
        ("x86_64-unknown-linux-gnu", "znver4", "+avx512vnni,+avx512bw", {"vpdpbusd", "vpshufb"}),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512bw", {"vpmaddubsw", "vpshufb"}),
    ],
)
def test_cross_compiled_code_uses_the_expected_opcodes(triple, processor, flags, expected_opcodes):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        target = llvm.Target.from_triple(triple)
        machine = target.create_target_machine(cpu=processor, features=flags)
    except RuntimeError:
        pytest.skip(f"this build of llvmlite does not support {triple}")
    features = llvm_ir.detect_instruction_sets(triple, processor, flags)
    byte_vector = llvm_ir.VectorType(llvm_ir.I8, 64)
    int_vector = llvm_ir.INT_LANES.llvm_type
    function_type = ir.FunctionType(int_vector, [byte_vector, byte_vector])
    function = ir.Function(ir.Module(), function_type, "dots")
    builder = ir.IRBuilder(function.append_basic_block())
    accumulator = cgutils.alloca_once_value(builder, int_vector(None))
    codes = dot_products.emit_table_lookup(builder, features, *function.args)
    operand_pairs = [(codes, function.args[1])]
    dot_products.emit_dot_accumulation(builder, features, [accumulator], operand_pairs, bits=4)
    builder.ret(builder.load(accumulator))

    assembly = machine.emit_assembly(llvm.parse_assembly(str(function.module)))
    assert {opcode for opcode in OPCODES if opcode in assembly} == expected_opcodes
    assert assembly.count("sdot") == (4 if "sdot" in expected_opcodes else 0)
