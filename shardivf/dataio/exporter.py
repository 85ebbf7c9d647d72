"""Export of records to a Parquet, JSON Lines or NumPy file."""

import contextlib
import gzip
import json
import os
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np

from shardivf.common.filesystem import translate_storage_errors
from shardivf.common.optional_imports import import_optional
from shardivf.dataio.row_metadata import METADATA_COLUMN_NAME
from shardivf.dataio.source import METRIC_KEY
from shardivf.errors import InvalidInputError
from shardivf.model.results import Records

# NumPy pads the header of a matrix to this size, which suffices for any row count.
_NPY_HEADER_BYTES = 128
_GZIP_COMPRESSION_LEVEL = 3


class ExportSchema(NamedTuple):
    """The properties of the exported index. `dim` is at least 1."""

    dim: int
    has_string_ids: bool
    metric: str


def _encode_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_parquet(file: IO[bytes], batches: Iterable[Records], schema: ExportSchema) -> None:
    pa = import_optional("pyarrow")
    parquet = import_optional("pyarrow.parquet")
    column_types = {
        "id": pa.string() if schema.has_string_ids else pa.int64(),
        "vector": pa.list_(pa.float32(), schema.dim),
        # Metadata is stored as JSON text, because records can have different fields.
        METADATA_COLUMN_NAME: pa.string(),
    }
    arrow_schema = pa.schema(column_types, metadata={METRIC_KEY: schema.metric})
    with parquet.ParquetWriter(file, arrow_schema, use_dictionary=False) as writer:
        for records in batches:
            values = np.asarray(records.vectors).ravel()
            vectors = pa.FixedSizeListArray.from_arrays(values, schema.dim)
            metadata = [_encode_json(fields) for fields in records.metadata]
            writer.write_batch(pa.record_batch([records.ids, vectors, metadata], arrow_schema))


def _write_json_lines(file: IO[bytes], batches: Iterable[Records], schema: ExportSchema) -> None:
    for records in batches:
        assert records.vectors is not None
        rows = zip(records.ids.tolist(), records.vectors, records.metadata, strict=True)
        for record_id, vector, fields in rows:
            record = {"id": record_id, "vector": vector.tolist(), METADATA_COLUMN_NAME: fields}
            # Every line has the metric, so that splitting or filtering the file preserves it.
            # The default metric is omitted.
            if schema.metric != "l2":
                record[METRIC_KEY] = schema.metric
            file.write(_encode_json(record).encode() + b"\n")


def _write_gzipped_json_lines(
    file: IO[bytes], batches: Iterable[Records], schema: ExportSchema
) -> None:
    # The empty file name keeps the temporary name out of the gzip header.
    with gzip.GzipFile("", "wb", _GZIP_COMPRESSION_LEVEL, file) as gzip_file:
        _write_json_lines(cast(IO[bytes], gzip_file), batches, schema)


def _write_npy(file: IO[bytes], batches: Iterable[Records], schema: ExportSchema) -> None:
    # The header is written last, because it contains the row count.
    file.seek(_NPY_HEADER_BYTES)
    file.writelines(np.asarray(records.vectors).data for records in batches)
    row_bytes = schema.dim * np.dtype(np.float32).itemsize
    row_count = (file.tell() - _NPY_HEADER_BYTES) // row_bytes
    file.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (row_count, schema.dim)}
    np.lib.format.write_array_header_1_0(file, header)


_WRITERS_BY_SUFFIX: dict[str, Callable[[IO[bytes], Iterable[Records], ExportSchema], None]] = {
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
    ".jsonl.gz": _write_gzipped_json_lines,
    ".npy": _write_npy,
}


def validate_export_path(path: str) -> str:
    """Return the lowercase suffix that selects the format of `path`.

    Raises `InvalidInputError` if the suffix is unsupported or `path` already exists.
    """
    suffix = next((suffix for suffix in _WRITERS_BY_SUFFIX if path.lower().endswith(suffix)), None)
    if suffix is None:
        raise InvalidInputError(f"{path} must end in one of {' '.join(_WRITERS_BY_SUFFIX)}")
    if os.path.lexists(path):
        raise InvalidInputError(f"{path} already exists; remove it, or choose another name")
    return suffix


def write_export(path: str, batches: Iterable[Records], schema: ExportSchema) -> None:
    """Write `batches` to a temporary file, and rename it to `path` when it is complete."""
    write_file = _WRITERS_BY_SUFFIX[validate_export_path(path)]
    temporary_path = Path(path).with_name(f".shardivf-export-{secrets.token_hex(4)}")
    with translate_storage_errors(f"write {path}"), contextlib.ExitStack() as exit_stack:
        exit_stack.callback(temporary_path.unlink, missing_ok=True)
        with temporary_path.open("xb") as file:
            write_file(file, batches, schema)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.rename(path)
