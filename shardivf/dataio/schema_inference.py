"""Selection of a table's id, vector and metadata columns from a sample of its first rows."""

import shlex
from collections.abc import Sequence
from typing import Any

from shardivf.dataio.columns import (
    EXACT_ID_NAME_REGEX,
    FRAME_INDEX_NAME_REGEX,
    ID_LIKE_NAME_REGEX,
    Column,
    find_column_index,
    find_column_indices,
    format_column_names,
)
from shardivf.dataio.parse_errors import ParseError
from shardivf.dataio.scalar_parsing import ValueType
from shardivf.dataio.source import ColumnMapping, ReadOptions
from shardivf.dataio.vector_columns import infer_vector_indices
from shardivf.model.formatting import format_value


def infer_column_mapping(
    columns: list[Column], options: ReadOptions, has_header: bool = True
) -> ColumnMapping:
    """Return the mapping that `options` specify, with the unspecified parts inferred.

    If `has_header` is False, the names of `columns` must be "1", "2" and so on. Raises
    `ParseError` if an option names a missing column, or if the mapping is ambiguous.
    """
    for name in options.text_columns:
        # The lookup raises an error for a misspelled name.
        find_column_index(columns, name)
    id_index = find_column_index(columns, options.ids) if isinstance(options.ids, str) else None
    candidate_indices = [index for index in range(len(columns)) if index != id_index]

    if options.vectors is None:
        vector_indices = infer_vector_indices(columns, candidate_indices, options, has_header)
    else:
        vector_indices = find_column_indices(columns, options.vectors)
    if not vector_indices or id_index in vector_indices:
        raise ParseError(
            f"no vectors were found among the columns {format_column_names(columns)}; "
            "select the columns with --vectors"
        )

    metadata_indices = []
    ignored_indices = []
    for index in sorted(set(candidate_indices).difference(vector_indices)):
        if _is_ignored_column(columns[index], has_header):
            ignored_indices.append(index)
        else:
            metadata_indices.append(index)

    is_id_inferred = False
    row_number_index = None
    if options.ids is None:
        find_id_column = _find_named_id_column if has_header else _find_unnamed_id_column
        id_index = find_id_column(columns, metadata_indices)
        if id_index is None:
            row_number_index = next(
                (index for index in ignored_indices if columns[index].is_row_number), None
            )
        else:
            metadata_indices.remove(id_index)
            is_id_inferred = not EXACT_ID_NAME_REGEX.fullmatch(columns[id_index].name)

    description = _describe_mapping(columns, id_index, vector_indices, metadata_indices)
    # A column that is empty in the sample can have values in later rows.
    metadata_indices += [
        index for index in ignored_indices if columns[index].value_type is ValueType.NULL
    ]
    return ColumnMapping(
        id_index, vector_indices, metadata_indices, description, is_id_inferred, row_number_index
    )


def _describe_mapping(
    columns: list[Column],
    id_index: int | None,
    vector_indices: list[int],
    metadata_indices: list[int],
) -> str:
    indices_by_role = {
        "ids": [] if id_index is None else [id_index],
        "vectors": vector_indices,
        "metadata": metadata_indices,
    }
    return ", ".join(
        f"{role} from {format_column_names(columns[index] for index in indices)}"
        for role, indices in indices_by_role.items()
        if indices
    )


def _is_ignored_column(column: Column, has_header: bool) -> bool:
    """Return whether `column` only numbers the rows, or results from a trailing delimiter."""
    if column.value_type is ValueType.NULL:
        return not (has_header and column.name)
    return (
        has_header and column.is_row_number and bool(FRAME_INDEX_NAME_REGEX.fullmatch(column.name))
    )


def _find_named_id_column(columns: list[Column], candidate_indices: list[int]) -> int | None:
    """Return the candidate with the most specific id name. Raises `ParseError` for a tie."""
    for name_pattern in (EXACT_ID_NAME_REGEX, ID_LIKE_NAME_REGEX, FRAME_INDEX_NAME_REGEX):
        matching_indices = [
            index
            for index in candidate_indices
            if name_pattern.fullmatch(columns[index].name)
            and (name_pattern is EXACT_ID_NAME_REGEX or columns[index].is_distinct)
        ]
        if len(matching_indices) > 1:
            names = format_column_names(columns[index] for index in matching_indices)
            raise ParseError(f"{names} could all be ids; pass --ids NAME or --no-ids")
        if matching_indices:
            return matching_indices[0]
    return None


def _find_unnamed_id_column(columns: list[Column], candidate_indices: list[int]) -> int | None:
    """Return 0 if the first column is a candidate with distinct values, and None otherwise.

    Raises `ParseError` if that column only numbers the rows and distinct strings follow it.
    """
    if (
        candidate_indices[:2] == [0, 1]
        and columns[0].is_row_number
        and columns[1].value_type is ValueType.STRING
        and columns[1].is_distinct
    ):
        raise ParseError(
            "the file has no header, and either of its first two columns may be ids; "
            "pass --ids 1 or --ids 2"
        )
    return 0 if 0 in candidate_indices and columns[0].is_distinct else None


class RowNumberValidator:
    """Verifies that a pandas index, which numbered the sampled rows, also numbers the later rows.

    After a gap, the index holds the ids of a filtered data frame, and numbering the rows would
    pair those ids with other vectors. After a duplicate, as in concatenated data frames, the index
    cannot hold ids, so validation ends.
    """

    def __init__(self, column_name: str) -> None:
        self._column_name = column_name
        # The value of the index minus the row index, as in row 0.
        self._expected_offset: int | None = None
        self._has_duplicate = False

    def validate_values(self, values: Sequence[Any], start_row: int) -> None:
        """Raise `ParseError` at a gap in `values`, which begin at row `start_row` of the file."""
        if self._has_duplicate:
            return
        for row_index, value in enumerate(values, start_row):
            try:
                offset = int(float(value)) - row_index
            except ValueError, TypeError, OverflowError:
                offset = None
            if row_index == 0:
                self._expected_offset = offset
            expected_offset = self._expected_offset
            if offset == expected_offset:
                continue
            if offset is not None and expected_offset is not None and offset < expected_offset:
                self._has_duplicate = True
                return
            raise ParseError(
                f"column {format_value(self._column_name)} numbers the earlier rows but is "
                f"{format_value(value)} here, so it may hold ids; load all rows again with "
                f"--ids {shlex.quote(self._column_name)} or --no-ids",
                row_index,
            )
