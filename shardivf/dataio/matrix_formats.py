"""Files that store a dense matrix: NumPy, the TEXMEX and DiskANN formats, and HDF5."""

import math
import zipfile
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from shardivf.common.optional_imports import import_optional
from shardivf.dataio.parse_errors import ParseError
from shardivf.dataio.source import RowBatch, Source, get_batch_row_count

_DTYPES_BY_SUFFIX = {
    ".fvecs": "<f4",
    ".ivecs": "<i4",
    ".bvecs": "u1",
    ".fbin": "<f4",
    ".u8bin": "u1",
    ".i8bin": "i1",
}
# Each row of a TEXMEX file begins with its dimension as an int32.
_VECS_PREFIX_BYTES = 4
# A DiskANN file begins with its row count and its dimension, each as a uint32.
_BIN_HEADER_BYTES = 8
_ID_ARRAY_NAMES = ("id", "ids")


class VecsSource(Source):
    """A TEXMEX file: .fvecs, .ivecs or .bvecs."""

    def infer_schema(self) -> None:
        self._dtype = _get_dtype(self.path)
        prefix = self.rewind_stream().read(_VECS_PREFIX_BYTES)
        self._dim = int.from_bytes(prefix, "little", signed=True)
        if not 0 < self._dim <= self.size_bytes:
            raise ParseError(
                f"the first row declares {self._dim:,} dimensions, "
                "so the content does not match the file extension"
            )
        row_bytes = _VECS_PREFIX_BYTES + self._dim * self._dtype.itemsize
        # A truncated last row is counted, so that `read_batches` reports it.
        self.row_count = (self.size_bytes + row_bytes - 1) // row_bytes

    def read_batches(self) -> Generator[RowBatch]:
        assert self.row_count is not None
        prefix_length = _VECS_PREFIX_BYTES // self._dtype.itemsize
        row_length = prefix_length + self._dim
        start_row = 0
        for chunk in _read_chunks(self.rewind_stream(), self.row_count, row_length, self._dtype):
            dims = chunk[:, :prefix_length].copy().view("<i4")[:, 0]
            invalid_indices = np.flatnonzero(dims != self._dim)
            if len(invalid_indices):
                index = int(invalid_indices[0])
                raise ParseError(
                    f"the vector has {dims[index]:,} dimensions, but row 0 has {self._dim:,}",
                    start_row + index,
                )
            yield RowBatch(None, chunk[:, prefix_length:])
            start_row += len(chunk)


class BinSource(Source):
    """A DiskANN file: .fbin, .u8bin or .i8bin."""

    def infer_schema(self) -> None:
        self._dtype = _get_dtype(self.path)
        header = self.rewind_stream().read(_BIN_HEADER_BYTES)
        self.row_count = int.from_bytes(header[:4], "little")
        self._dim = int.from_bytes(header[4:], "little")
        expected_bytes = _BIN_HEADER_BYTES + self.row_count * self._dim * self._dtype.itemsize
        if expected_bytes != self.size_bytes:
            raise ParseError(
                f"the header declares {self.row_count:,} x {self._dim:,} values of {self._dtype}, "
                f"which requires {expected_bytes:,} bytes, but the file has {self.size_bytes:,}"
            )

    def read_batches(self) -> Generator[RowBatch]:
        assert self.row_count is not None
        file = self.rewind_stream()
        file.seek(_BIN_HEADER_BYTES)
        for chunk in _read_chunks(file, self.row_count, self._dim, self._dtype):
            yield RowBatch(None, chunk)


class NpySource(Source):
    def infer_schema(self) -> None:
        self._array = _NpyArray(self.rewind_stream())
        self.row_count = _count_vectors(self._array)

    def read_batches(self) -> Generator[RowBatch]:
        for chunk in self._array.read_chunks():
            yield RowBatch(None, chunk)


class _ArrayArchiveSource(Source):
    """A file of several named arrays, each of which has a `shape` and a `dtype`."""

    def _select_arrays(self, arrays: Mapping[str, Any]) -> None:
        """Set `_vector_array`, `_id_array` (None if there are no ids) and the public attributes."""
        vector_name = self._select_vector_array_name(arrays)
        self._vector_array = arrays[vector_name]
        self._id_array = None
        self.row_count = _count_vectors(self._vector_array)
        self.mapping_description = f"vectors from {vector_name!r}"
        id_name = self.options.ids
        if id_name is None:
            id_name = _infer_id_array_name(arrays, self.row_count)
        if not id_name:
            return
        self._id_array = arrays[_find_array_name(arrays, id_name)]
        shape = self._id_array.shape
        if shape[:1] != (self.row_count,) or math.prod(shape) != self.row_count:
            raise ParseError(
                f"{id_name!r} has the shape {shape}, but there are {self.row_count:,} vectors"
            )
        self.has_ids = True
        self.mapping_description += f", ids from {id_name!r}"

    def _select_vector_array_name(self, arrays: Mapping[str, Any]) -> str:
        """Return the `vectors` option, or else the ann-benchmarks matrix, or the only matrix."""
        requested_name = self.options.vectors
        if requested_name is not None:
            if not isinstance(requested_name, str):
                requested_name = ",".join(requested_name)
            return _find_array_name(arrays, requested_name)
        matrix_names = [name for name, array in arrays.items() if len(array.shape) == 2]
        benchmark_name = "test" if self.options.queries else "train"
        benchmark_names = [name for name in matrix_names if name.lower() == benchmark_name]
        candidate_names = benchmark_names or matrix_names
        if len(candidate_names) != 1:
            array_names = ", ".join(map(repr, arrays)) or "none"
            raise ParseError(f"the file's arrays are {array_names}; select one with --vectors")
        return candidate_names[0]


class NpzSource(_ArrayArchiveSource):
    def infer_schema(self) -> None:
        archive = self.exit_stack.enter_context(zipfile.ZipFile(self.rewind_stream()))
        arrays = {}
        for member_name in archive.namelist():
            member_file = self.exit_stack.enter_context(archive.open(member_name))
            arrays[member_name[: -len(".npy")]] = _NpyArray(member_file)
        self._select_arrays(arrays)

    def read_batches(self) -> Generator[RowBatch]:
        start_row = 0
        for chunk in self._vector_array.read_chunks():
            ids = None
            if self._id_array is not None:
                ids = _decode_ids(self._id_array.read_values(start_row, len(chunk)))
            yield RowBatch(ids, chunk)
            start_row += len(chunk)


class Hdf5Source(_ArrayArchiveSource):
    def infer_schema(self) -> None:
        h5py = import_optional("h5py")
        file = self.exit_stack.enter_context(h5py.File(self.path, "r"))
        datasets = {}

        def collect_dataset(name: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset):
                datasets[name] = item

        file.visititems(collect_dataset)
        self._select_arrays(datasets)
        # ann-benchmarks stores the metric in this attribute, as a string, bytes or an array.
        distance_names = np.asarray(file.attrs.get("distance", "")).astype(str).ravel()
        self.metric = ",".join(distance_names) or None

    def read_batches(self) -> Generator[RowBatch]:
        dataset = self._vector_array
        if dataset.ndim == 1:
            yield RowBatch(None, dataset[:][np.newaxis])
            return
        batch_row_count = get_batch_row_count(dataset.shape[1])
        for start_row in range(0, len(dataset), batch_row_count):
            rows = slice(start_row, start_row + batch_row_count)
            ids = None if self._id_array is None else _decode_ids(self._id_array[rows])
            yield RowBatch(ids, dataset[rows])


class _NpyArray:
    """An array in the .npy format, which is read from `file` incrementally."""

    def __init__(self, file: IO[bytes]) -> None:
        if np.lib.format.read_magic(file) == (1, 0):
            header = np.lib.format.read_array_header_1_0(file)
        else:
            header = np.lib.format.read_array_header_2_0(file)
        self.shape, self._is_column_major, self.dtype = header
        self._file = file
        self._data_offset = file.tell()

    def read_chunks(self) -> Iterator[np.ndarray]:
        """Yield the rows of a matrix in chunks. A one-dimensional array is a single row."""
        row_count = _count_vectors(self)
        dim = self.shape[-1]
        if not self._is_column_major:
            yield from _read_chunks(self._file, row_count, dim, self.dtype)
            return
        batch_row_count = get_batch_row_count(dim)
        for start_row in range(0, row_count, batch_row_count):
            chunk_row_count = min(batch_row_count, row_count - start_row)
            columns = [
                self.read_values(column_index * row_count + start_row, chunk_row_count)
                for column_index in range(dim)
            ]
            yield np.column_stack(columns)

    def read_values(self, start_index: int, value_count: int) -> np.ndarray:
        """Return `value_count` values from `start_index`, in storage order."""
        if self.dtype.hasobject:
            raise ParseError(
                "the file holds pickled objects, which are never loaded; save numbers or strings"
            )
        self._file.seek(self._data_offset + start_index * self.dtype.itemsize)
        buffer = self._file.read(value_count * self.dtype.itemsize)
        return np.frombuffer(buffer, self.dtype, value_count)


def _get_dtype(path: str) -> np.dtype:
    return np.dtype(_DTYPES_BY_SUFFIX[Path(path).suffix.lower()])


def _read_chunks(
    file: IO[bytes], row_count: int, row_length: int, dtype: np.dtype
) -> Iterator[np.ndarray]:
    """Yield `row_count` rows of `row_length` values from the current offset of `file`."""
    batch_row_count = get_batch_row_count(row_length)
    for start_row in range(0, row_count, batch_row_count):
        chunk = np.empty((min(batch_row_count, row_count - start_row), row_length), dtype)
        buffer = chunk.reshape(-1).view(np.uint8).data
        byte_count = file.readinto(buffer)  # type: ignore[attr-defined]
        if byte_count < chunk.nbytes:
            raise ParseError("the file is truncated", start_row + byte_count // chunk[0].nbytes)
        yield chunk


def _count_vectors(array: Any) -> int:
    """Return the row count of a numeric matrix, or 1 for a vector. Raises for any other array."""
    if array.dtype.kind not in "fiub" or len(array.shape) not in (1, 2):
        element_type = array.dtype
        if array.dtype.hasobject:
            element_type = "pickled objects, which are never loaded"
        raise ParseError(
            f"the file holds an array of shape {array.shape} of {element_type}; "
            "vectors must be a matrix of numbers"
        )
    return array.shape[0] if len(array.shape) == 2 else 1


def _find_array_name(arrays: Mapping[str, Any], requested_name: str) -> str:
    """Return the key that equals `requested_name`, exactly or else ignoring letter case."""
    if requested_name in arrays:
        return requested_name
    for name in arrays:
        if name.lower() == requested_name.lower():
            return name
    array_names = ", ".join(map(repr, arrays))
    raise ParseError(f"the file has no array {requested_name!r}, only {array_names}")


def _infer_id_array_name(arrays: Mapping[str, Any], row_count: int) -> str | None:
    """Return the name of the id array for a matrix of `row_count` rows, or None.

    An id array that has the row count of a different matrix belongs to that matrix.
    """
    other_row_counts = {array.shape[0] for array in arrays.values() if len(array.shape) == 2}
    other_row_counts.discard(row_count)
    for name, array in arrays.items():
        belongs_to_other_matrix = bool(array.shape) and array.shape[0] in other_row_counts
        if name.lower() in _ID_ARRAY_NAMES and not belongs_to_other_matrix:
            return name
    return None


def _decode_ids(array: np.ndarray) -> Any:
    """Return the flattened ids, with byte strings decoded as UTF-8."""
    if array.dtype.kind in "SO":
        return [encoded_id.decode() for encoded_id in array.ravel()]
    return array.ravel()
