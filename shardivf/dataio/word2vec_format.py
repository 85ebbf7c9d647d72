"""The text formats of word2vec, fastText and GloVe."""

import itertools
from collections.abc import Generator

import numpy as np

from shardivf.dataio.parse_errors import ParseError
from shardivf.dataio.scalar_parsing import NUMBER_TYPES, ValueType, classify_text
from shardivf.dataio.source import (
    SAMPLE_CHARACTER_COUNT,
    SAMPLE_ROW_COUNT,
    RowBatch,
    TextSource,
    batch_lines,
    get_text_batch_size,
)
from shardivf.dataio.vector_conversion import convert_python_vectors


class Word2VecSource(TextSource):
    """An optional header with the row count and the dimension, and then one record per line.

    A record is a token, which is the id and may contain spaces, followed by its vector. If
    `infer_schema` sets `matches_format` to False, the caller reads the file as delimited text.
    """

    def infer_schema(self) -> None:
        lines = next(
            batch_lines(self.read_nonblank_lines(), SAMPLE_CHARACTER_COUNT, SAMPLE_ROW_COUNT)
        )
        rows = [line.split() for line in lines]
        self.has_ids = True
        if _has_header(rows):
            self._header_line_count = 1
            self.row_count, self._dim = map(int, rows[0])
            has_tokens = True
        else:
            self._header_line_count = 0
            # The first word is always a token, even if it is a number.
            dims = [min(_count_trailing_numbers(words), len(words) - 1) for words in rows]
            self._dim = int(np.median(dims))
            has_tokens = any(_count_trailing_numbers(words) < len(words) for words in rows)
        table_options = (self.options.ids, self.options.vectors, self.options.header)
        self.matches_format = (
            has_tokens
            and all(option is None for option in table_options)
            and _count_trailing_numbers(rows[0]) > 0
            and self._dim > 1
            and "\t" not in lines[-1].strip()
        )

    def read_batches(self) -> Generator[RowBatch]:
        start_row = 0
        record_lines = itertools.islice(self.read_nonblank_lines(), self._header_line_count, None)
        for lines in batch_lines(record_lines, get_text_batch_size()):
            rows = [line.rstrip(" \t\n").rsplit(" ", self._dim) for line in lines]
            tokens = [words[0] for words in rows]
            for row_index, token in enumerate(tokens, start_row):
                if " " in token and classify_text(token.rpartition(" ")[2]) is ValueType.FLOAT:
                    raise ParseError(
                        f"the vector has more than {self._dim:,} dimensions", row_index
                    )
            vectors = convert_python_vectors([words[1:] for words in rows], self._dim, start_row)
            yield RowBatch(tokens, vectors)
            start_row += len(lines)
        if self.row_count not in (None, start_row):
            raise ParseError(
                f"the header declares {self.row_count:,} vectors, but the file has {start_row:,}"
            )

    def format_location(self, row_index: int) -> str:
        return self.format_line_location(row_index + self._header_line_count)


def _has_header(rows: list[list[str]]) -> bool:
    """Return whether the first row is two integers, and the next row, if any, is longer."""
    is_integer_pair = len(rows[0]) == 2 and all(map(str.isdecimal, rows[0]))
    return is_integer_pair and (len(rows) == 1 or len(rows[1]) > 2)


def _count_trailing_numbers(words: list[str]) -> int:
    for number_count, word in enumerate(reversed(words)):
        if classify_text(word) not in NUMBER_TYPES:
            return number_count
    return len(words)
