"""Errors in the content of a file, and the translation of library errors into messages."""

import csv
import os
import shlex
import sys
import zipfile
import zlib

from shardivf.model.formatting import format_value

# The exceptions that parsers raise for content that is not in the expected format.
_FORMAT_ERROR_TYPES = (
    OSError,
    ValueError,
    LookupError,
    EOFError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
)


class ParseError(Exception):
    """A file is invalid or ambiguous.

    `row_index` is the zero-based index of the record that caused the error, or None if the error
    concerns the whole file. `Reader` adds the path and the line number to the message.
    """

    def __init__(self, message: str, row_index: int | None = None) -> None:
        super().__init__(message)
        self.row_index = row_index


class FieldError(Exception):
    """A text field, or a column of text fields, cannot be converted to its inferred type."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(f"{message}; {hint}")

    def to_parse_error(self, column_name: str, row_index: int | None = None) -> ParseError:
        return ParseError(
            f"column {format_value(column_name)}: {self}, "
            f"or keep the column as text with --text-columns {shlex.quote(column_name)}",
            row_index,
        )


def describe_library_error(error: Exception) -> str | None:
    """Return a one-line message for an error that a library raised while it read a file.

    Returns None if the file cannot be the cause of `error`.
    """
    first_line = str(error).partition("\n")[0]
    if isinstance(error, UnicodeError) or "UTF8" in first_line:
        return (
            "the file is not UTF-8 text; save it as UTF-8, "
            "or specify its encoding, as in --encoding cp1252"
        )
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    if isinstance(error, _FORMAT_ERROR_TYPES):
        return f"the content does not match the file extension: {first_line}"
    # pyarrow is optional, and it can have raised the error only if it is already imported.
    pyarrow = sys.modules.get("pyarrow")
    if pyarrow is not None and isinstance(error, pyarrow.ArrowException):
        return f"a column has a type that cannot be converted: {first_line}"
    return None
