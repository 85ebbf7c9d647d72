"""Parquet and Arrow IPC files."""

from abc import abstractmethod
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardivf.common.optional_imports import import_optional
from shardivf.dataio import source
from shardivf.dataio.arrow_values import convert_ids, list_metadata_values, list_sample_values
from shardivf.dataio.columns import Column
from shardivf.dataio.parse_errors import ParseError
from shardivf.dataio.part_schema import (
    UNNAMED_INDEX_NAME,
    PartitionKeys,
    PartSchema,
    convert_partition_column,
    parse_partition_keys,
)
from shardivf.dataio.row_metadata import build_metadata_from_columns
from shardivf.dataio.scalar_parsing import ValueType, classify_value, get_majority_type
from shardivf.dataio.schema_inference import RowNumberValidator, infer_column_mapping
from shardivf.dataio.source import SAMPLE_ROW_COUNT, RowBatch, Source
from shardivf.dataio.vector_conversion import convert_arrow_vectors
from shardivf.model.formatting import format_value

_ARROW_FILE_MAGIC = b"ARROW1"
# With a read buffer, pyarrow does not load a whole column chunk of a Parquet file at once.
_PARQUET_BUFFER_BYTES = 1 << 20


class ArrowTableSource(Source):
    """A table in one or more parts, each of which is a sequence of Arrow record batches."""

    @abstractmethod
    def read_part_schemas(self) -> None:
        """Set `row_count`, and call `apply_part_schemas`."""

    @abstractmethod
    def read_parts(self, max_row_count: int) -> Iterator[Iterator[Any]]:
        """Yield an iterator for each part, over batches of 1 to `max_row_count` rows."""

    def apply_part_schemas(
        self, schemas: list[PartSchema], partition_keys: list[PartitionKeys]
    ) -> None:
        """Set the metric and the union of the columns. Both lists have one element per part."""
        metrics = {schema.metric for schema in schemas if schema.metric}
        if len(metrics) > 1:
            raise ParseError(f"the parts have different metrics: {', '.join(sorted(metrics))}")
        self.metric = next(iter(metrics), None)
        self._part_schemas = schemas
        # Each partition column has one value per part.
        self._partition_columns = {}
        for name in dict.fromkeys(name for keys in partition_keys for name in keys):
            is_string = any(name in schema.omitted_string_columns for schema in schemas)
            texts = [keys.get(name) for keys in partition_keys]
            self._partition_columns[name] = convert_partition_column(
                name, texts, is_string, self.options
            )
        stored_names = [
            name for schema in schemas for name in (*schema.column_names, *schema.range_indexes)
        ]
        self._column_names = list(dict.fromkeys([*stored_names, *self._partition_columns]))

    def infer_schema(self) -> None:
        self.read_part_schemas()
        sample_batches = self._read_sample()
        if not sample_batches:
            return
        columns = [self._describe_column(sample_batches, name) for name in self._column_names]
        mapping = infer_column_mapping(columns, self.options)
        self.apply_mapping(mapping)
        if mapping.id_index is None and self.options.ids is None:
            self._reject_stale_id_index()
        if mapping.row_number_index is not None:
            row_number_name = self._column_names[mapping.row_number_index]
            self._row_number_validator = RowNumberValidator(row_number_name)
        sample_row_count = sum(map(len, sample_batches))
        sample_bytes = sum(batch.nbytes for batch in sample_batches)
        self._batch_row_count = source.BATCH_BYTES * sample_row_count // (sample_bytes + 1) + 1

    def read_batches(self) -> Generator[RowBatch]:
        if not self.row_count:
            return
        mapping = self.mapping
        metadata_names = [self._column_names[index] for index in mapping.metadata_indices]
        start_row = 0
        dim = None
        for batch in self._read_aligned_batches(self._batch_row_count):
            vectors = convert_arrow_vectors(batch, mapping.vector_indices, dim, start_row)
            ids = None
            if mapping.id_index is not None:
                ids = convert_ids(batch.column(mapping.id_index), start_row)
            if mapping.row_number_index is not None:
                row_numbers = batch.column(mapping.row_number_index).to_pylist()
                self._row_number_validator.validate_values(row_numbers, start_row)
            value_columns = [
                list_metadata_values(batch.column(index)) for index in mapping.metadata_indices
            ]
            metadata = build_metadata_from_columns(metadata_names, value_columns, start_row)
            yield RowBatch(ids, vectors, metadata if metadata_names else None)
            start_row += len(vectors)
            dim = vectors.shape[1]

    def _read_aligned_batches(self, max_row_count: int) -> Iterator[Any]:
        """Yield batches that all have `_column_names`. Column types can differ between parts."""
        for part_index, batches in enumerate(self.read_parts(max_row_count)):
            part_start_row = 0
            for batch in batches:
                yield self._align_batch(batch, part_index, part_start_row)
                part_start_row += len(batch)

    def _align_batch(self, batch: Any, part_index: int, part_start_row: int) -> Any:
        """Add range indexes, partition columns, and nulls for the columns of other parts."""
        pa = import_optional("pyarrow")
        row_count = len(batch)
        columns = dict(zip(batch.schema.names, map(_unwrap_tensors, batch.columns), strict=True))
        if len(columns) < batch.num_columns:
            raise ParseError("two columns have the same name; rename one of them")
        for name, index_range in self._part_schemas[part_index].range_indexes.items():
            part_rows = np.arange(part_start_row, part_start_row + row_count)
            columns[name] = pa.array(index_range.start + index_range.step * part_rows)
        for name, part_values in self._partition_columns.items():
            if name not in columns:
                columns[name] = _repeat_value(part_values[part_index], row_count)
        arrays = [
            columns[name] if name in columns else pa.nulls(row_count) for name in self._column_names
        ]
        return pa.RecordBatch.from_arrays(arrays, self._column_names)

    def _read_sample(self) -> list[Any]:
        """Return batches with the first `SAMPLE_ROW_COUNT` rows, which can span several parts."""
        batches = []
        remaining_row_count = SAMPLE_ROW_COUNT
        for batch in self._read_aligned_batches(SAMPLE_ROW_COUNT):
            batches.append(batch.slice(0, remaining_row_count))
            remaining_row_count -= len(batches[-1])
            if remaining_row_count == 0:
                break
        return batches

    def _describe_column(self, sample_batches: list[Any], name: str) -> Column:
        types = import_optional("pyarrow").types
        if name in self._partition_columns:
            # A partition column is never a dimension, and only its name can make it the id column.
            return Column(name, ValueType.OTHER)
        values: list[Any] = []
        for batch in sample_batches:
            array = batch.column(name)
            # All of Arrow's list types have this attribute.
            if hasattr(array.type, "value_field"):
                element_type = array.type.value_type
                is_numeric = types.is_floating(element_type) or types.is_integer(element_type)
                if is_numeric or (types.is_null(element_type) and len(self._column_names) == 1):
                    return Column(name.strip(), ValueType.NUMBER_LIST)
            values += list_sample_values(array)
        return Column.from_sample(name, get_majority_type(map(classify_value, values)), values)

    def _reject_stale_id_index(self) -> None:
        """Raise if a stale RangeIndex held the ids, because the id of each row is then unknown."""
        for schema in self._part_schemas:
            for name, index_range in schema.stale_indexes.items():
                is_row_number = index_range.start in (0, 1) and index_range.step == 1
                if name != UNNAMED_INDEX_NAME or not is_row_number:
                    raise ParseError(
                        f"pandas stored the index {format_value(name)} only as {index_range}, "
                        "which does not match the rows after partitioning or filtering, "
                        "so the ids are lost; write the table again with index=True, "
                        "or pass --ids NAME or --no-ids"
                    )


class ParquetSource(ArrowTableSource):
    def read_part_schemas(self) -> None:
        with import_optional("pyarrow.parquet").ParquetFile(self.path) as file:
            row_count = file.metadata.num_rows
            schema = PartSchema.from_arrow(file.schema_arrow, row_count)
        self.row_count = row_count
        # In the path of a single file, only pandas's metadata identifies a partition directory.
        partition_keys = {
            name: text
            for name, text in parse_partition_keys(Path(self.path)).items()
            if name in schema.omitted_columns
        }
        self.apply_part_schemas([schema], [partition_keys])

    def read_parts(self, max_row_count: int) -> Iterator[Iterator[Any]]:
        yield read_parquet_batches(self.path, max_row_count)


class ArrowIpcSource(ArrowTableSource):
    """Arrow's file format, which is also Feather, or its stream format."""

    def read_part_schemas(self) -> None:
        ipc = import_optional("pyarrow.ipc")
        magic = self.rewind_stream().read(len(_ARROW_FILE_MAGIC))
        self._is_file_format = magic == _ARROW_FILE_MAGIC
        if self._is_file_format:
            dataset = import_optional("pyarrow.dataset").dataset(self.path, format="ipc")
            schema = dataset.schema
            row_count = dataset.count_rows()
        else:
            # In a mapped file, counting rows reads only the headers of uncompressed batches.
            with import_optional("pyarrow").memory_map(self.path) as file:
                reader = ipc.open_stream(file)
                schema = reader.schema
                row_count = sum(map(len, reader))
        self.row_count = row_count
        self.apply_part_schemas([PartSchema.from_arrow(schema, row_count)], [{}])

    def read_parts(self, max_row_count: int) -> Iterator[Iterator[Any]]:
        yield self._read_sliced_batches(max_row_count)

    def _read_sliced_batches(self, max_row_count: int) -> Iterator[Any]:
        ipc = import_optional("pyarrow.ipc")
        if self._is_file_format:
            file = ipc.open_file(self.rewind_stream())
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = ipc.open_stream(self.rewind_stream())
        for batch in batches:
            for start_row in range(0, len(batch), max_row_count):
                yield batch.slice(start_row, max_row_count)


def read_parquet_batches(path: str | Path, max_row_count: int) -> Iterator[Any]:
    """Yield the record batches of a Parquet file, each with 1 to `max_row_count` rows."""
    parquet = import_optional("pyarrow.parquet")
    with parquet.ParquetFile(path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False) as file:
        for batch in file.iter_batches(max_row_count):
            if len(batch):
                yield batch


def _unwrap_tensors(array: Any) -> Any:
    """Return a `fixed_shape_tensor` column as lists, with each tensor in storage order."""
    if isinstance(array.type, import_optional("pyarrow").FixedShapeTensorType):
        return array.storage
    return array


def _repeat_value(value: Any, row_count: int) -> Any:
    pa = import_optional("pyarrow")
    exceeds_int64 = isinstance(value, int) and value >= 2**63
    return pa.repeat(pa.scalar(value, pa.uint64() if exceeds_int64 else None), row_count)
