"""Formatting of values, tables and plots, for error messages and for the results' `repr`.

The output is plain text, which looks the same in a terminal and in a notebook.
"""

import os
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardivf.common.optional_imports import import_optional
from shardivf.errors import InvalidInputError

# The number of table rows in the `repr` of a result.
MAX_DISPLAYED_ROWS = 12
# The number of elements that `format_list` prints before an ellipsis.
_MAX_DISPLAYED_ELEMENT_COUNT = 5
# Larger integers are described by their size, because Python refuses to print very long ones.
_MAX_DISPLAYED_INTEGER_BITS = 256
# A table column is left-aligned if its first value starts with one of these characters.
_LEFT_ALIGNED_PREFIXES = ("[", "{", "'", '"')
_ABBREVIATED_REPR = reprlib.Repr(maxstring=80, maxother=60, maxlevel=2)


def format_value(value: Any) -> str:
    """Return a `repr` of bounded length, in which a NumPy number appears as a Python number."""
    if isinstance(value, int) and value.bit_length() > _MAX_DISPLAYED_INTEGER_BITS:
        return f"a number of {value.bit_length()} bits"
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    return _ABBREVIATED_REPR.repr(value)


def format_list(values: Any, format_spec: str = "") -> str:
    """Return the first elements of `values` in brackets, and an ellipsis if there are more."""
    elements = [
        format(value, format_spec) if format_spec else format_value(value)
        for value in values[:_MAX_DISPLAYED_ELEMENT_COUNT]
    ]
    if len(values) > _MAX_DISPLAYED_ELEMENT_COUNT:
        elements.append("...")
    return f"[{', '.join(elements)}]"


def format_summary(title: str, summary: Mapping[str, str]) -> str:
    """Return `title`, followed by one aligned line for each label and value of `summary`."""
    label_width = max(map(len, summary))
    lines = [f"  {label:<{label_width}}  {value}" for label, value in summary.items()]
    return "\n".join([title, *lines])


def format_table(
    title: str, header: Sequence[str], rows: Sequence[Sequence[Any]], total_row_count: int
) -> str:
    """Return `title` and a table of `rows`, which are the first of `total_row_count` rows.

    Columns of lists, dicts and quoted strings are left-aligned, and all others right-aligned.
    """
    if not rows:
        return title
    columns = [_align_column(column) for column in zip(header, *rows, strict=True)]
    lines = ["  " + "  ".join(row).rstrip() for row in zip(*columns, strict=True)]
    if total_row_count > len(rows):
        lines.append(f"  and {total_row_count - len(rows):,} more")
    return "\n".join([title, *lines])


def _align_column(column: Sequence[Any]) -> list[str]:
    """Pad a column to a uniform width. Its first element is the header."""
    texts = [str(value) for value in column]
    width = max(map(len, texts))
    if texts[1].startswith(_LEFT_ALIGNED_PREFIXES):
        return [text.ljust(width) for text in texts]
    return [text.rjust(width) for text in texts]


def save_nprobe_plot(
    path: str | os.PathLike[str],
    nprobe: NDArray[Any],
    series_by_label: Mapping[str, NDArray[Any]],
    knee: int,
) -> None:
    """Plot each series against `nprobe` in its own panel, mark `knee`, and save it to `path`."""
    figure = import_optional("matplotlib.figure").Figure(figsize=(11, 3.4), layout="constrained")
    panels = figure.subplots(1, len(series_by_label))
    for axes, (label, values) in zip(panels, series_by_label.items(), strict=True):
        axes.semilogx(nprobe, values, marker="o")
        axes.axvline(knee, color="gray", linestyle="--", label=f"knee, at {knee}")
        axes.set(xlabel="nprobe", ylabel=label)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    panels[-1].legend()
    try:
        figure.savefig(path, dpi=100)
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"cannot save the plot as {os.fspath(path)!r}: {error}") from error
