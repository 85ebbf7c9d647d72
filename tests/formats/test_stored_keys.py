"""The exact keys of every stored or printed document, and the schema of the metadata files."""

import contextlib
import json
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

import shardivf
from shardivf.common.filesystem import Directory
from shardivf.errors import CorruptionSite
from shardivf.storage import metadata_files
from shardivf.storage.verification import VerificationReport
from shardivf_workers.serialization import decode_message, encode_message

HEADER_BYTES = 16
LOADERS = {
    "settings": metadata_files.load_settings,
    "manifest": metadata_files.load_manifest,
    "checkpoint": metadata_files.load_checkpoint,
}
VALID_CONTENTS = {
    "settings": {
        "metric": "cosine",
        "dim": 2,
        "nlist": 3,
        "centroids": np.ones((3, 2), np.float32),
        "recall": 0.9,
        "copies": 2,
        "codec": "sq",
        "code_size": 8,
    },
    "manifest": {
        "metric": "l2",
        "dim": 2,
        "is_named": False,
        "frames": 7,
        "segments": [[1, 4], [2, 4], [5, 6]],
    },
    "checkpoint": {
        "frames": 7,
        "codec": "sq",
        "centroids": np.ones((3, 2), np.float32),
        "given": np.ones((3, 2), np.float32),
        "ids": np.int64([5, 6]),
        "cells": np.int32([[0, 2, -1, -1], [1, -1, -1, -1]]),
        "history": {"changes": np.zeros(3, np.float32)},
        "regime": {},
        "guide": None,
        "queries": np.empty((0, 0), np.float32),
    },
}
INVALID_VALUES = [
    ("settings", {"unknown": 1}),
    ("settings", {"metric": None}),
    ("settings", {"metric": "manhattan"}),
    ("settings", {"codec": None}),
    ("settings", {"codec": "zip"}),
    ("settings", {"recall": None}),
    ("settings", {"recall": 0.0}),
    ("settings", {"recall": 1.5}),
    ("settings", {"recall": float("nan")}),
    ("settings", {"dim": 0, "centroids": None}),
    ("settings", {"dim": 2.0}),
    ("settings", {"copies": True}),
    ("settings", {"copies": 5}),
    ("settings", {"code_size": 6}),
    ("settings", {"nlist": 4}),
    ("settings", {"centroids": [[1.0, 1.0]] * 3}),
    ("settings", {"centroids": np.ones((3, 2), np.int32)}),
    ("settings", {"centroids": np.ones((3, 3), np.float32)}),
    ("settings", {"centroids": np.zeros((3, 2), np.float32)}),
    ("manifest", {"unknown": 1}),
    ("manifest", {"metric": None}),
    ("manifest", {"metric": ""}),
    ("manifest", {"dim": 1 << 20}),
    ("manifest", {"dim": None}),
    ("manifest", {"is_named": None}),
    ("manifest", {"is_named": 1}),
    ("manifest", {"frames": -1}),
    ("manifest", {"frames": 1 << 62}),
    ("manifest", {"frames": True}),
    ("manifest", {"segments": None}),
    ("manifest", {"segments": np.int64([[0, 0]])}),
    ("manifest", {"segments": [[0]]}),
    ("manifest", {"segments": [[0, 0, 0]]}),
    ("manifest", {"segments": [{"segment_number": 0, "first_frame": 0}]}),
    ("manifest", {"segments": [[-1, 0]]}),
    ("manifest", {"segments": [[0, 0.0]]}),
    ("manifest", {"segments": [[1, 0], [1, 1]]}),
    ("manifest", {"segments": [[0, 2], [1, 1]]}),
    ("checkpoint", {"unknown": 1}),
    ("checkpoint", {"frames": -1}),
    ("checkpoint", {"codec": 1}),
    ("checkpoint", {"centroids": None}),
    ("checkpoint", {"centroids": np.ones(3, np.float32)}),
    ("checkpoint", {"centroids": np.ones((3, 0), np.float32), "given": None}),
    ("checkpoint", {"centroids": np.full((3, 2), np.nan, np.float32)}),
    ("checkpoint", {"centroids": np.full((3, 2), -1e30, np.float32)}),
    ("checkpoint", {"given": np.ones((2, 2), np.float32)}),
    ("checkpoint", {"ids": [5, 6]}),
    ("checkpoint", {"ids": np.int32([5, 6])}),
    ("checkpoint", {"cells": np.int32([0, 1])}),
    ("checkpoint", {"cells": np.int32([[0]])}),
    ("checkpoint", {"cells": np.empty((2, 0), np.int32)}),
    ("checkpoint", {"cells": np.full((2, 5), -1, np.int32)}),
    ("checkpoint", {"cells": np.int32([[0], [-2]])}),
    ("checkpoint", {"cells": np.int32([[0], [3]])}),
    ("checkpoint", {"cells": np.int32([[0, 1], [2, 2]])}),
    ("checkpoint", {"history": []}),
    ("checkpoint", {"history": {"changes": [0.0] * 3}}),
    ("checkpoint", {"history": {"changes": np.zeros(2, np.float32)}}),
    ("checkpoint", {"regime": None}),
    ("checkpoint", {"queries": None}),
    ("checkpoint", {"queries": np.ones((1, 3), np.float32)}),
]


def read_document(path):
    return decode_message([Path(path).read_bytes()[HEADER_BYTES:]])


def write_with_checksum(path, body):
    checksummed_data = struct.pack("<I", 1) + body
    checksum = struct.pack("<I", zlib.crc32(checksummed_data))
    path.write_bytes(b"shardivf" + checksum + checksummed_data)


def load_file(path):
    with contextlib.closing(Directory(str(path.parent))) as directory:
        return LOADERS[path.name](directory)


@pytest.mark.parametrize("file_name", LOADERS)
def test_metadata_file_has_exactly_the_keys_of_format_1(index_directory, file_name):
    with shardivf.open(index_directory) as index:
        index.upsert(1, [1, 2])
    assert list(read_document(Path(index_directory, file_name))) == list(VALID_CONTENTS[file_name])


def test_checkpoint_has_exactly_the_nested_keys_of_format_1(index_directory):
    with shardivf.open(index_directory) as index:
        index.upsert(1, [1, 2])
    checkpoint = read_document(Path(index_directory, "checkpoint"))
    released = read_document(Path(__file__).parent / "1/trained/checkpoint")
    assert list(checkpoint["regime"]) == list(released["regime"])
    assert list(checkpoint["history"]) == list(released["history"])
    assert checkpoint["queries"].shape == (0, 0)


def test_owner_file_has_exactly_the_released_keys(index_directory, open_index):
    open_index(index_directory)
    owner = json.loads(Path(index_directory, "owner.json").read_bytes())
    status = os.stat(index_directory)
    assert list(owner) == ["pid", "sockets", "serving", "folder"]
    assert owner["pid"] == os.getpid()
    assert Path(owner["sockets"]).name.startswith("shardivf-sockets-")
    assert owner["serving"] is False
    assert owner["folder"] == [status.st_dev, status.st_ino]


def test_verification_report_has_exactly_the_released_json_keys():
    site = CorruptionSite("index/manifest", 8, "fails the checksum")
    report = VerificationReport([site], ["A notice."], 3, ["lost", None], is_certain=False)
    assert report.to_json() == {
        "faults": [{"path": "index/manifest", "offset": 8, "fault": "fails the checksum"}],
        "notices": ["A notice."],
        "whole": 3,
        "lost_ids": ["lost", None],
        "is_certain": False,
    }


@pytest.mark.parametrize("file_name", LOADERS)
def test_valid_file_is_loaded_and_encoded_unchanged(tmp_path, file_name):
    path = tmp_path / file_name
    write_with_checksum(path, encode_message(VALID_CONTENTS[file_name]))
    assert metadata_files.encode_metadata_file(load_file(path)) == path.read_bytes()


@pytest.mark.parametrize(("file_name", "invalid_values"), INVALID_VALUES)
def test_schema_violation_is_not_reported_as_a_checksum_failure(
    tmp_path, file_name, invalid_values
):
    path = tmp_path / file_name
    write_with_checksum(path, encode_message(VALID_CONTENTS[file_name] | invalid_values))
    with pytest.raises(shardivf.CorruptionError, match=f"{file_name} has invalid contents"):
        load_file(path)


@pytest.mark.parametrize("body", [b"", b"\xff" * 20, encode_message([1]), encode_message({})])
@pytest.mark.parametrize("file_name", ["manifest", "checkpoint"])
def test_body_that_is_not_a_map_with_the_required_keys_is_invalid(tmp_path, file_name, body):
    write_with_checksum(tmp_path / file_name, body)
    with pytest.raises(shardivf.CorruptionError, match="has invalid contents"):
        load_file(tmp_path / file_name)


@pytest.mark.parametrize("file_name", LOADERS)
def test_modified_file_fails_the_checksum(tmp_path, file_name):
    path = tmp_path / file_name
    write_with_checksum(path, encode_message(VALID_CONTENTS[file_name]))
    path.write_bytes(path.read_bytes() + b"x")
    with pytest.raises(shardivf.CorruptionError, match="fails the checksum"):
        load_file(path)
