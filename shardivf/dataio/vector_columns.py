"""Inference of the columns that hold a table's vectors.

`candidate_indices` always lists the indices of all columns except an explicit id column.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardivf.dataio.columns import (
    EXACT_ID_NAME_REGEX,
    FRAME_INDEX_NAME_REGEX,
    ID_LIKE_NAME_REGEX,
    Column,
    format_column_names,
)
from shardivf.dataio.parse_errors import ParseError
from shardivf.dataio.scalar_parsing import ValueType
from shardivf.dataio.source import ReadOptions
from shardivf.model.formatting import format_value

_VECTOR_NAME_REGEX = re.compile(
    r"(.*[\s_.-])?(vec(tor)?|emb(edding)?|value|feature)s?", re.IGNORECASE
)
_NUMBERED_NAME_REGEX = re.compile(r"(?P<prefix>.*?)(?P<number>[0-9]{1,6})\W?")
_AXIS_NAMES = ("x", "y", "z", "w")


class _NumberedColumn(NamedTuple):
    number: int
    column_index: int


def infer_vector_indices(
    columns: list[Column], candidate_indices: list[int], options: ReadOptions, has_header: bool
) -> list[int]:
    """Return the index of one list column, or one index per dimension, or [] if there is neither.

    Raises `ParseError` if the choice is ambiguous.
    """
    vector_indices = _find_list_column(columns, candidate_indices, has_header)
    if not vector_indices:
        if has_header:
            vector_indices = _find_named_dimensions(columns, candidate_indices, options)
        else:
            vector_indices = _find_unnamed_dimensions(columns, candidate_indices, options)
    dimensions = [columns[index] for index in vector_indices]
    _reject_leading_integer_column(dimensions, options)
    if not has_header:
        _reject_outer_integer_columns(dimensions, options)
    return vector_indices


def is_additional_dimension(name: str, dimension_names: Sequence[str]) -> bool:
    """Return whether `name` continues numbered `dimension_names`, as v2 continues v0 and v1."""
    match = _NUMBERED_NAME_REGEX.fullmatch(name)
    last_match = _NUMBERED_NAME_REGEX.fullmatch(dimension_names[-1])
    return (
        len(dimension_names) > 1
        and match is not None
        and last_match is not None
        and match["prefix"] == last_match["prefix"]
    )


def _find_list_column(
    columns: list[Column], candidate_indices: list[int], has_header: bool
) -> list[int]:
    """Return the index of the only list column, or of the only one with a typical vector name."""
    matching_indices = [
        index for index in candidate_indices if columns[index].value_type is ValueType.NUMBER_LIST
    ]
    vector_name_indices = [
        index for index in matching_indices if _VECTOR_NAME_REGEX.fullmatch(columns[index].name)
    ]
    if has_header and matching_indices and not vector_name_indices:
        # Three or more numbered columns are as plausible as a list column with another name.
        numbered_indices = _find_numbered_columns(columns, candidate_indices)
        if len(numbered_indices) > 2:
            matching_indices += numbered_indices
    selected_indices = vector_name_indices or matching_indices
    if len(selected_indices) > 1:
        names = format_column_names(columns[index] for index in matching_indices)
        raise ParseError(f"{names} could all hold vectors; select the columns with --vectors")
    return selected_indices


def _find_numbered_columns(columns: list[Column], candidate_indices: list[int]) -> list[int]:
    """Return the largest group of columns with names such as v0, v1, v2, sorted by that number.

    A group needs two columns, and at least half of its columns must be numeric.
    """
    groups_by_prefix = defaultdict[str, list[_NumberedColumn]](list)
    for index in candidate_indices:
        name = columns[index].name
        if match := _NUMBERED_NAME_REGEX.fullmatch(name):
            prefix = match["prefix"].casefold()
            groups_by_prefix[prefix].append(_NumberedColumn(int(match["number"]), index))
        elif columns[index].is_numeric:
            # pandas renames duplicates of the name V to V.1, V.2 and so on, so V has number 0.
            groups_by_prefix[f"{name.casefold()}."].append(_NumberedColumn(0, index))
    numeric_groups = []
    for group in groups_by_prefix.values():
        numeric_count = sum(columns[member.column_index].is_numeric for member in group)
        if len(group) > 1 and 2 * numeric_count >= len(group):
            numeric_groups.append(group)
    largest_group = max(numeric_groups, key=len, default=[])
    return [member.column_index for member in sorted(largest_group)]


def _has_id_name(column: Column) -> bool:
    patterns = (EXACT_ID_NAME_REGEX, ID_LIKE_NAME_REGEX, FRAME_INDEX_NAME_REGEX)
    return any(pattern.fullmatch(column.name) for pattern in patterns)


def _find_named_dimensions(
    columns: list[Column], candidate_indices: list[int], options: ReadOptions
) -> list[int]:
    """Return the numbered columns, or else all numeric columns that do not have an id name."""
    numeric_indices = [
        index
        for index in candidate_indices
        if columns[index].is_numeric and not _has_id_name(columns[index])
    ]
    numbered_indices = _find_numbered_columns(columns, candidate_indices)
    ambiguous_indices = _find_ambiguous_columns(columns, numeric_indices, numbered_indices, options)
    if ambiguous_indices:
        names = format_column_names(columns[index] for index in ambiguous_indices)
        raise ParseError(
            f"{names} may be metadata or dimensions; select the dimensions with --vectors"
        )
    return numbered_indices or numeric_indices


def _find_ambiguous_columns(
    columns: list[Column],
    numeric_indices: list[int],
    numbered_indices: list[int],
    options: ReadOptions,
) -> list[int]:
    """Return the numeric columns that are equally plausible as dimensions and as metadata."""
    if numbered_indices:
        other_float_indices = [
            index
            for index in numeric_indices
            if index not in numbered_indices and columns[index].value_type is ValueType.FLOAT
        ]
        return other_float_indices if len(other_float_indices) > len(numbered_indices) else []
    axis_indices = [
        index for index in numeric_indices if columns[index].name.lower() in _AXIS_NAMES
    ]
    if len(axis_indices) > 1:
        return [index for index in numeric_indices if index not in axis_indices]
    integer_indices = [
        index for index in numeric_indices if columns[index].value_type is ValueType.INTEGER
    ]
    has_mixed_types = len(integer_indices) < len(numeric_indices)
    if has_mixed_types or _has_possible_id_column(columns, integer_indices, options):
        return integer_indices
    return []


def _has_possible_id_column(
    columns: list[Column], indices: list[int], options: ReadOptions
) -> bool:
    """Return whether `indices` begin with column 0, and that column may hold integer ids."""
    return (
        indices[:1] == [0]
        and columns[0].value_type is ValueType.INTEGER
        and columns[0].is_distinct
        and options.ids is None
    )


def _find_unnamed_dimensions(
    columns: list[Column], candidate_indices: list[int], options: ReadOptions
) -> list[int]:
    """Return the longest run of consecutive numeric columns."""
    numeric_indices = {index for index in candidate_indices if columns[index].is_numeric}
    runs = itertools.groupby(range(len(columns)), lambda index: index in numeric_indices)
    numeric_runs = [list(run) for is_numeric, run in runs if is_numeric]
    longest_run = max(numeric_runs, key=len, default=[])
    if len(longest_run) > 1 and _has_possible_id_column(columns, longest_run, options):
        raise ParseError(
            "the file has no header, and the distinct integers in its first column may be ids "
            "or a dimension; pass --ids 1 or --no-ids"
        )
    return longest_run


def _reject_leading_integer_column(dimensions: list[Column], options: ReadOptions) -> None:
    """Raise if one integer column precedes the floats: it is more often an id or a year."""
    if len(dimensions) < 2 or options.ids is False or dimensions[0].name.lower() == "x":
        return
    first_column, *later_columns = dimensions
    is_first_integer = first_column.is_row_number or (
        first_column.value_type is ValueType.INTEGER and first_column.has_multiple_values
    )
    are_later_floats = all(
        column.value_type is ValueType.FLOAT and not column.is_row_number
        for column in later_columns
    )
    if is_first_integer and are_later_floats:
        raise ParseError(
            f"the integers in column {format_value(first_column.name)} may be ids or a dimension; "
            f"pass --ids {first_column.name} or --no-ids, or select the dimensions with --vectors"
        )


def _reject_outer_integer_columns(dimensions: list[Column], options: ReadOptions) -> None:
    """Raise if unnamed integer columns precede or follow the floats: they can be labels."""
    float_indices = [
        index for index, column in enumerate(dimensions) if not column.has_integer_values
    ]
    if len(float_indices) < 2:
        return
    start = float_indices[0]
    stop = float_indices[-1] + 1
    if len(float_indices) < stop - start:
        # Integer columns between the floats are dimensions, so the outer ones are too.
        return
    if start == 1 and options.ids is False and dimensions[0].name == "1":
        # With --no-ids, the user has declared the first column to be a dimension.
        start = 0
    ambiguous_columns = dimensions[:start] + dimensions[stop:]
    if ambiguous_columns:
        raise ParseError(
            "the file has no header, and the integers in column "
            f"{format_column_names(ambiguous_columns)} may be metadata or a dimension; "
            f"pass --vectors {dimensions[start].name}:{dimensions[stop - 1].name} "
            f"or --vectors {dimensions[0].name}:{dimensions[-1].name}"
        )
