"""Conversion of the metadata fields of delimited text."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from shardivf.dataio.csv_dialect import Dialect
from shardivf.dataio.parse_errors import FieldError
from shardivf.dataio.source import SAMPLE_CHARACTER_COUNT, TextSource
from shardivf.dataio.text_types import KEEP_TEXT, FieldParser


class PaddingRemover:
    """Removes whitespace around unquoted text, and retains it in quoted text."""

    def __init__(self, source: TextSource, dialect: Dialect, is_enabled: bool) -> None:
        self._source = source
        self._dialect = dialect
        self._is_enabled = is_enabled

    def remove_padding(self, text: str) -> str:
        stripped_text = text.strip()
        if len(stripped_text) == len(text) or not self._is_enabled or self._is_quoted(text):
            return text
        has_quotes = len(stripped_text) > 1 and stripped_text[0] == stripped_text[-1] == '"'
        if has_quotes and self._dialect.has_quoting and text[0] == " ":
            # pyarrow does not recognize an opening quote that follows padding.
            return stripped_text[1:-1].replace('""', '"')
        return stripped_text

    def _is_quoted(self, text: str) -> bool:
        """Return whether the parsed field `text` is enclosed in quotes in the file."""
        if self._dialect.delimiter in text or "\n" in text or "\r" in text:
            return True
        return self._dialect.has_quoting and hash(text) in self._quoted_text_hashes

    @functools.cached_property
    def _quoted_text_hashes(self) -> set[int]:
        """The hashes of the single-line fields that are quoted with whitespace at either end.

        pyarrow does not report which fields were quoted, so this takes another pass over the file.
        """
        boundary = re.escape(self._dialect.delimiter) + r"\r\n"
        quoted_field = re.compile(
            rf'"(?<![^{boundary}]")((?:[^"{boundary}]++|"")*+)"(?![^{boundary}])'
        )
        hashes: set[int] = set()
        with self._source.open_text(newline="") as file:
            while lines := file.readlines(SAMPLE_CHARACTER_COUNT):
                for text in quoted_field.findall("".join(lines)):
                    if text != text.strip():
                        hashes.add(hash(text.replace('""', '"')))
        return hashes


class MetadataColumn:
    """Converts the fields of one column with the parser that `infer_parser` returns.

    `infer_parser` is called on first use, because it scans the whole file if the sampled fields
    of the column are empty.
    """

    def __init__(self, name: str, infer_parser: Callable[[], FieldParser]) -> None:
        self.name = name
        self._infer_parser = infer_parser
        self._parser: FieldParser | None = None

    def resolve_parser(self) -> FieldParser:
        """Return the cached parser, or infer it. Raises `ParseError` if the type is ambiguous."""
        if self._parser is None:
            try:
                self._parser = self._infer_parser()
            except FieldError as error:
                raise error.to_parse_error(self.name) from None
        return self._parser

    def convert_fields(
        self, texts: list[str], start_row: int, padding_remover: PaddingRemover
    ) -> list[Any]:
        """Return the value of each field in `texts`, or None where it is missing."""
        if not any(texts):
            return [None] * len(texts)
        parse_field = self.resolve_parser()
        values: list[Any] = []
        try:
            for text in texts:
                value = parse_field(text.strip())
                if value is KEEP_TEXT:
                    unpadded_text = padding_remover.remove_padding(text)
                    value = unpadded_text if unpadded_text else None
                values.append(value)
        except FieldError as error:
            raise error.to_parse_error(self.name, start_row + len(values)) from None
        return values


def make_names_unique(names: list[str]) -> list[str]:
    """Rename the duplicates of a name to NAME.1, NAME.2 and so on, as pandas does."""
    unique_names: list[str] = []
    duplicate_counts = Counter[str]()
    for name in names:
        unique_name = name
        while unique_name in unique_names or (unique_name != name and unique_name in names):
            duplicate_counts[name] += 1
            unique_name = f"{name}.{duplicate_counts[name]}"
        unique_names.append(unique_name)
    return unique_names
