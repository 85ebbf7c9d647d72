"""The columns that a Parquet or Arrow file stores outside its data: in its schema and its path."""

import urllib.parse
from pathlib import Path
from typing import Any, NamedTuple

from shardivf.dataio.parse_errors import FieldError
from shardivf.dataio.source import METRIC_KEY, ReadOptions
from shardivf.dataio.text_types import KEEP_TEXT, infer_field_parser

# pyarrow gives this column name to a pandas index that has no name.
UNNAMED_INDEX_NAME = "__index_level_0__"
_HIVE_NULL_MARKER = "__HIVE_DEFAULT_PARTITION__"
_PANDAS_STRING_TYPES = frozenset(["unicode", "string", "str"])

# The text of each partition column in the path of one part, or None for a null.
type PartitionKeys = dict[str, str | None]


class PartSchema(NamedTuple):
    """The schema of one file, including what pandas records in the schema's metadata."""

    column_names: list[str]
    metric: str | None
    # pandas stores a RangeIndex only in the schema's metadata, which pyarrow copies unchanged to
    # every partition, slice and filtered table. It is stale if its length is not the row count.
    range_indexes: dict[str, range]
    stale_indexes: dict[str, range]
    # These columns are in pandas's metadata but not in the file, as partition columns are.
    omitted_columns: set[str]
    omitted_string_columns: set[str]

    @classmethod
    def from_arrow(cls, schema: Any, row_count: int) -> PartSchema:
        pandas_metadata = schema.pandas_metadata or {}
        column_names = schema.names
        range_indexes = {}
        stale_indexes = {}
        for index in pandas_metadata.get("index_columns", ()):
            if not isinstance(index, dict) or index["kind"] != "range":
                continue
            name = str(index["name"] or UNNAMED_INDEX_NAME)
            if name in column_names:
                continue
            index_range = range(index["start"], index["stop"], index["step"])
            if len(index_range) == row_count:
                range_indexes[name] = index_range
            else:
                stale_indexes[name] = index_range
        omitted_columns = set()
        omitted_string_columns = set()
        for column in pandas_metadata.get("columns", ()):
            if column["name"] in column_names:
                continue
            omitted_columns.add(column["name"])
            if {column.get("pandas_type"), column.get("numpy_type")} & _PANDAS_STRING_TYPES:
                omitted_string_columns.add(column["name"])
        encoded_metric = (schema.metadata or {}).get(METRIC_KEY.encode())
        return cls(
            column_names,
            encoded_metric.decode() if encoded_metric else None,
            range_indexes,
            stale_indexes,
            omitted_columns,
            omitted_string_columns,
        )


def parse_partition_keys(path: Path) -> PartitionKeys:
    """Return the names and values in the `name=value` directories of `path`."""
    keys: PartitionKeys = {}
    for directory_name in path.parent.parts:
        quoted_name, separator, quoted_value = directory_name.partition("=")
        if quoted_name and separator:
            is_null = quoted_value == _HIVE_NULL_MARKER
            name = urllib.parse.unquote(quoted_name)
            keys[name] = None if is_null else urllib.parse.unquote(quoted_value)
    return keys


def convert_partition_column(
    name: str, texts: list[str | None], is_string: bool, options: ReadOptions
) -> list[Any]:
    """Return the typed values of the partition column `name`, given its text in each part."""
    if is_string or options.is_text_column(name):
        return list(texts)
    non_null_texts = [text for text in texts if text is not None]
    try:
        parse_field = infer_field_parser(
            sample=non_null_texts,
            scan_column=lambda: non_null_texts,
            decimal_separator=".",
            date_order=options.date_order,
        )
        values = [None if text is None else parse_field(text) for text in texts]
    except FieldError as error:
        raise error.to_parse_error(name) from None
    return [
        text if value is KEEP_TEXT else value for text, value in zip(texts, values, strict=True)
    ]
