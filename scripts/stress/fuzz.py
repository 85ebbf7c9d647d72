"""Fuzz one parser of untrusted bytes with atheris. Any error that is not shardivf's is a failure.

    pip install atheris
    python scripts/stress/fuzz.py wire --seconds 600

The checksums in each input are recomputed, so that it reaches the code behind them. Whatever a
parser accepts is then used on a real index. An input may take 20 seconds, and the process may
grow by 2 GiB of address space.
"""

import argparse
import contextlib
import logging
import resource
import shutil
import struct
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import atheris
import msgpack
import numpy as np
import psutil

from shardivf_workers import serialization

# `shardivf_workers` is excluded, because Numba cannot compile instrumented kernels.
with atheris.instrument_imports(include=["shardivf"]):
    import shardivf
    from shardivf.common.filesystem import Directory
    from shardivf.ivf import rebalance_policy
    from shardivf.ivf.calibration import evaluator
    from shardivf.ivf.checkpoint import load_checkpoint
    from shardivf.model.request_table import Permission, encode_response, validate_request
    from shardivf.model.requests import Request, ResizeRequest
    from shardivf.rpc import protocol
    from shardivf.server.authorization import authorize_request
    from shardivf.storage import metadata_files
    from shardivf.storage.log_format import HEADER_FIELDS, FrameHeader
    from shardivf.storage.log_segment import get_segment_name
    from shardivf.storage.space_reserve import RESERVE_FILE
    from shardivf.storage.verification import verify_index

INPUT_TIMEOUT_SECONDS = 20
MAX_INPUT_BYTES = 16_384
MAX_ADDRESS_SPACE_GROWTH_BYTES = 2 << 30

CHECKSUM = struct.Struct("<I")
FRAME_HEADER_BYTES = 64
# The offsets of the three checksums in a frame header.
ID_SECTION_CHECKSUM_OFFSET = 52
DATA_CHECKSUM_OFFSET = 56
HEADER_CHECKSUM_OFFSET = 60
# A metadata file has this magic, a checksum of the remainder, the format version and the content.
METADATA_FILE_MAGIC = b"shardivf"
METADATA_VERSION_OFFSET = 12
METADATA_CONTENT_OFFSET = 16

SAMPLE_FILTERS: list[dict[str, Any]] = [
    {"n": 1, "tags": {"$in": ["a", 2.5, None]}},
    {
        "$or": [{"n": {"$gte": 3, "$lt": 2**63}}, {"$not": {"tags": {"$exists": True}}}],
        "$id": {"$ne": "id 2"},
    },
    {"$and": [{"text": {"$not": {"$gt": "é"}}}, {"n": {"$nin": [True, -1]}}]},
]
SAMPLE_IDS = [f"id {i}" for i in range(12)]
SAMPLE_VECTORS = np.random.default_rng(0).random((12, 3), np.float32)


class FuzzTarget(NamedTuple):
    run_input: Callable[[bytes], None]
    seed_inputs: list[bytes]


def write_sample_records(index: shardivf.Index) -> None:
    """Apply one write of each type."""
    metadata = [{"n": i, "tags": ["a", i], "text": "é" * i} for i in range(8)]
    index.upsert(SAMPLE_IDS[:8], SAMPLE_VECTORS[:8], metadata)
    index.delete(SAMPLE_IDS[0])
    index.set_metadata(SAMPLE_IDS[1], {"outer": {"inner": [1.5, None]}})
    index.upsert(SAMPLE_IDS[7:], SAMPLE_VECTORS[7:], replace_where={"n": 6})


@contextlib.contextmanager
def suppress_expected_errors() -> Iterator[None]:
    """Suppress shardivf's errors, except for exhausted memory and a failure to apply a write."""
    try:
        yield
    except shardivf.Error as error:
        message = str(error)
        if "memory" in message[:20].lower() or "must replay its log" in message:
            raise


def open_and_read_index(index_directory: Path) -> None:
    with shardivf.open(index_directory, threads=1) as index:
        index.search(np.ones((2, index.dim or 1)), 3, with_metadata=True)
        index.count(SAMPLE_FILTERS[1])
        list(index.scan())


def prepare_request(body: memoryview, permission: Permission) -> Request:
    """Decode, authorize and validate a request body, as a server does."""
    request = protocol.decode_request(body)
    authorize_request(request, permission)
    return validate_request(request, "l2")


def replace_directory_contents(directory: Path, contents_by_name: dict[str, bytes]) -> None:
    shutil.rmtree(directory)
    directory.mkdir()
    for file_name, contents in contents_by_name.items():
        (directory / file_name).write_bytes(contents)


def recompute_frame_checksums(data: bytes) -> bytes:
    """Return the log segment `data` with valid checksums in every frame header."""
    segment = bytearray(data)

    def write_checksum(checksum_offset: int, start: int, end: int) -> None:
        CHECKSUM.pack_into(segment, checksum_offset, zlib.crc32(segment[start:end]))

    frame_offset = 0
    while frame_offset + FRAME_HEADER_BYTES <= len(segment):
        _, *fields = HEADER_FIELDS.unpack_from(segment, frame_offset)
        offsets = FrameHeader(*fields)._replace(offset=frame_offset).compute_offsets()
        write_checksum(
            frame_offset + ID_SECTION_CHECKSUM_OFFSET, offsets.ids_offset, offsets.vectors_offset
        )
        write_checksum(
            frame_offset + DATA_CHECKSUM_OFFSET, offsets.vectors_offset, offsets.end_offset
        )
        header_checksum_offset = frame_offset + HEADER_CHECKSUM_OFFSET
        write_checksum(header_checksum_offset, frame_offset, header_checksum_offset)
        frame_offset = offsets.end_offset
    return bytes(segment)


def create_wire_target(_: Path) -> FuzzTarget:
    """Each input is a request message. The seeds are the requests of ordinary calls."""
    index = shardivf.open(None, nlist=2, threads=1)
    write_sample_records(index)
    execute_request = index._transport.call
    envelope = protocol.Envelope(1, 5.0, b"0123456789abcdef", first_send_frame_count=0)
    seed_inputs = []

    def record_request(request: Request) -> Any:
        seed_inputs.append(protocol.encode_request(envelope, request))
        return execute_request(request)

    index._transport.call = record_request  # type: ignore[method-assign]
    write_sample_records(index)
    index.search(
        SAMPLE_VECTORS[:2],
        2,
        nprobe=1,
        where=SAMPLE_FILTERS[:2],
        exclude=[SAMPLE_IDS[:1], SAMPLE_IDS[2:5]],
        with_metadata=True,
    )
    index.range_search(SAMPLE_VECTORS[0], 0.5, probe_radius=1.0)
    index.explain(SAMPLE_VECTORS[0])
    index.tune(SAMPLE_VECTORS[0])
    list(index.scan(where=SAMPLE_FILTERS[2]))

    def run_input(data: bytes) -> None:
        message = memoryview(data)
        with suppress_expected_errors():
            protocol.decode_envelope(message)
            request = prepare_request(message[protocol.ENVELOPE_BYTES :], Permission.WRITE)
            if not isinstance(request, ResizeRequest):  # That would start worker processes.
                value = encode_response(request, execute_request(request))
                protocol.encode_reply(1, protocol.ReplyStatus.DONE, value)

    return FuzzTarget(run_input, seed_inputs)


def create_filter_target(_: Path) -> FuzzTarget:
    """Each input is the packed filter of a count request."""
    index = shardivf.open(None, threads=1)
    write_sample_records(index)

    def run_input(data: bytes) -> None:
        body = memoryview(serialization.encode_message(("Count", [data])))
        with suppress_expected_errors():
            index._transport.call(prepare_request(body, Permission.READ))

    return FuzzTarget(run_input, [msgpack.packb(where) for where in SAMPLE_FILTERS])


def create_log_target(index_directory: Path) -> FuzzTarget:
    """Each input is the only log segment of an index."""
    with shardivf.open(index_directory, nlist=2) as index:
        write_sample_records(index)
    segment_name = get_segment_name(0)
    manifest = metadata_files.Manifest("l2", segments=[metadata_files.ManifestEntry(0, 0)])
    fixed_files = {
        metadata_files.SETTINGS_FILE: (index_directory / metadata_files.SETTINGS_FILE).read_bytes(),
        metadata_files.MANIFEST_FILE: metadata_files.encode_metadata_file(manifest),
    }

    def run_input(data: bytes) -> None:
        segment = recompute_frame_checksums(data)
        replace_directory_contents(index_directory, fixed_files | {segment_name: segment})
        with suppress_expected_errors():
            if not verify_index(str(index_directory), load_checkpoint).corruption_sites:
                open_and_read_index(index_directory)

    return FuzzTarget(run_input, [(index_directory / segment_name).read_bytes()])


def create_checkpoint_target(index_directory: Path) -> FuzzTarget:
    """Each input is one byte that selects a metadata file, followed by that file's content.

    The byte 0 selects the settings, 1 the manifest, and any other the checkpoint.
    """
    # With these limits, even the sample index is calibrated.
    rebalance_policy.SMALL_INDEX_ROW_COUNT = 8
    rebalance_policy.MIN_RECORDS_PER_CELL = 2
    evaluator.MIN_QUERY_COUNT = 1
    with shardivf.open(index_directory, nlist=3, copies=2) as index:
        write_sample_records(index)
        index.optimize()
    original_files = {
        path.name: path.read_bytes()
        for path in index_directory.iterdir()
        if path.name != RESERVE_FILE
    }
    loaders: dict[str, Callable[[Directory], object]] = {
        metadata_files.SETTINGS_FILE: metadata_files.load_settings,
        metadata_files.MANIFEST_FILE: metadata_files.load_manifest,
        metadata_files.CHECKPOINT_FILE: load_checkpoint,
    }
    file_names = list(loaders)
    settings = original_files[metadata_files.SETTINGS_FILE]
    format_version = settings[METADATA_VERSION_OFFSET:METADATA_CONTENT_OFFSET]

    def run_input(data: bytes) -> None:
        file_name = file_names[data[0]] if data and data[0] < len(file_names) else file_names[-1]
        remainder = format_version + data[1:]
        contents = METADATA_FILE_MAGIC + CHECKSUM.pack(zlib.crc32(remainder)) + remainder
        replace_directory_contents(index_directory, original_files | {file_name: contents})
        with (
            suppress_expected_errors(),
            contextlib.closing(Directory(str(index_directory))) as directory,
        ):
            loaders[file_name](directory)
            open_and_read_index(index_directory)

    seed_inputs = [
        bytes([file_index]) + original_files[file_name][METADATA_CONTENT_OFFSET:]
        for file_index, file_name in enumerate(file_names)
    ]
    return FuzzTarget(run_input, seed_inputs)


# Each function takes an empty directory that the target may use.
TARGET_FACTORIES: dict[str, Callable[[Path], FuzzTarget]] = {
    "wire": create_wire_target,
    "log": create_log_target,
    "checkpoint": create_checkpoint_target,
    "filter": create_filter_target,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", choices=TARGET_FACTORIES)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("bench-results/fuzz"),
        help="the output directory for the corpus and for failing inputs",
    )
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    # These are instrumented in place, which also affects the modules that imported them by name.
    atheris.instrument_func(serialization.decode_message)
    atheris.instrument_func(serialization.unpack_untrusted)
    output_directory = arguments.out / arguments.target
    corpus_directory = output_directory / "inputs"
    corpus_directory.mkdir(parents=True, exist_ok=True)
    target = TARGET_FACTORIES[arguments.target](Path(tempfile.mkdtemp(dir=output_directory)))
    for seed_index, seed_input in enumerate(target.seed_inputs):
        (corpus_directory / f"seed-{seed_index}").write_bytes(seed_input)
    max_address_space_bytes = psutil.Process().memory_info().vms + MAX_ADDRESS_SPACE_GROWTH_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (max_address_space_bytes, resource.RLIM_INFINITY))
    fuzzer_flags = [
        f"-max_total_time={arguments.seconds}",
        f"-timeout={INPUT_TIMEOUT_SECONDS}",
        f"-max_len={MAX_INPUT_BYTES}",
        f"-artifact_prefix={output_directory}/",
    ]
    atheris.Setup([sys.argv[0], *fuzzer_flags, str(corpus_directory)], target.run_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
