"""Messages, JSON, tables and progress bars.

User-supplied text is never interpreted as Rich markup, and its control characters are escaped.
Rich is imported lazily, because commands that print only messages or JSON do not need it.
"""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

# The character at index N fills N eighths of a terminal column.
_BLOCK_CHARACTERS = " ▏▎▍▌▋▊▉█"
_MIN_BAR_WIDTH = 4
_MAX_BAR_WIDTH = 50
# Redirected output uses this console width, so that table rows are never wrapped.
_UNLIMITED_CONSOLE_WIDTH = 1 << 20
# This lower bound on the elapsed time prevents a division by zero in a progress rate.
_MIN_ELAPSED_SECONDS = 1e-3

# The arguments are the number of items completed and the fraction of the total.
type ProgressCallback = Callable[[int, float], None]


def escape_text(value: object) -> str:
    """Return `str(value)` with escape sequences in place of non-printable characters."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def print_message(text: str) -> None:
    print(escape_text(text), flush=True)


def print_warning(text: str) -> None:
    print(escape_text(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    """Print `value` on one line. NumPy arrays and scalars are converted to Python values."""
    print(json.dumps(value, default=lambda array: array.tolist()))


def format_count(count: int, noun: str, plural_suffix: str = "s") -> str:
    """Return text such as "1 record" or "2,000 records"."""
    suffix = "" if count == 1 else plural_suffix
    return f"{count:,} {noun}{suffix}"


class Bar:
    """A table cell that draws a horizontal bar across `fraction` of its column."""

    def __init__(self, fraction: float) -> None:
        self._fraction = float(fraction)

    def __rich_console__(self, console: Any, options: Any) -> Iterator[str]:
        width = min(options.max_width, _MAX_BAR_WIDTH)
        full_block_count, eighth_count = divmod(round(8 * self._fraction * width), 8)
        if options.ascii_only:
            yield "#" * full_block_count
            return
        if full_block_count == 0 and self._fraction > 0:
            # A nonzero value is always visible.
            eighth_count = max(eighth_count, 1)
        yield _BLOCK_CHARACTERS[-1] * full_block_count + _BLOCK_CHARACTERS[eighth_count]

    def __rich_measure__(self, console: Any, options: Any) -> Any:
        from rich.measure import Measurement

        return Measurement(_MIN_BAR_WIDTH, _MAX_BAR_WIDTH)


class TableColumn(NamedTuple):
    """A numeric column is right-aligned. Other columns wrap to fit the terminal."""

    title: str = ""
    is_numeric: bool = False


def print_table(
    columns: Sequence[TableColumn], rows: Iterable[Sequence[Any]], show_header: bool = True
) -> None:
    """Print `rows`, whose cells are `Bar` objects or values to format with `str`."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=show_header)
    for column in columns:
        if column.is_numeric:
            table.add_column(column.title, justify="right", no_wrap=True)
        else:
            table.add_column(column.title, overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Bar) else Text(escape_text(cell)) for cell in row))
    width = None if sys.stdout.isatty() else _UNLIMITED_CONSOLE_WIDTH
    console = Console(width=width, highlight=False)
    # Rich would exit by itself, but `main` determines the exit status for a closed pipe.
    console.on_broken_pipe = _raise_broken_pipe  # type: ignore[method-assign]
    console.print(table)


def _raise_broken_pipe() -> None:
    raise BrokenPipeError


@contextlib.contextmanager
def show_progress(
    description: str, item_name: str, is_enabled: bool = True
) -> Iterator[ProgressCallback]:
    """Show a progress bar on standard error if it is a terminal. `item_name` is a plural noun."""
    if not (is_enabled and sys.stderr.isatty()):
        yield lambda completed_count, completed_fraction: None
        return
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        Progress,
        TaskProgressColumn,
        TextColumn,
        TimeRemainingColumn,
    )

    progress_bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[rate]}", markup=False),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    with progress_bar:
        task_id = progress_bar.add_task(escape_text(description), total=1, rate="")

        def report_progress(completed_count: int, completed_fraction: float) -> None:
            elapsed_seconds = max(progress_bar.tasks[0].elapsed or 0, _MIN_ELAPSED_SECONDS)
            rate = f"{completed_count / elapsed_seconds:,.0f} {item_name}/s"
            progress_bar.update(task_id, completed=completed_fraction, rate=rate)

        yield report_progress
