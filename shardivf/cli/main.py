"""Command registration, and the mapping from errors to exit statuses."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, NamedTuple, NoReturn

import typer

from shardivf.cli import admin, check, demo, load, records, reports, serve
from shardivf.cli.output import print_warning
from shardivf.errors import Error, translate_resource_error

EXIT_FAILURE = 1
EXIT_USAGE_ERROR = 2
# A shell reports this status for a process that SIGPIPE terminated.
EXIT_BROKEN_PIPE = 128 + signal.SIGPIPE


class Command(NamedTuple):
    """A subcommand. The signature and the docstring of `function` define its options and help."""

    name: str
    function: Callable[..., None]
    example_arguments: str


COMMANDS = (
    Command("load", load.load_files, "products embeddings.parquet --metric cosine"),
    Command(
        "search", records.search_records, """products queries.npy -k 5 --where '{"year": 2024}'"""
    ),
    Command("delete", records.delete_records, "products 17 18"),
    Command("export", records.export_records, "products products.parquet"),
    Command("stats", reports.show_stats, "products"),
    Command("tune", reports.show_tuning_curve, "products queries.npy --plot curve.png"),
    Command("serve", serve.run_server, "products --workers 4"),
    Command("optimize", admin.optimize_index, "products"),
    Command("purge", admin.purge_index, "products"),
    Command("resize", admin.resize_worker_pool, "products 8"),
    Command("keygen", admin.generate_key, "products app.key"),
    Command("snapshot", admin.create_snapshot, "products backups/monday"),
    Command("check", check.check_index, "products --salvage recovered"),
    Command("demo", demo.run_demo, "--records 50000"),
)

app = typer.Typer(
    pretty_exceptions_enable=False, context_settings={"help_option_names": ["--help", "-h"]}
)
for command in COMMANDS:
    example = f"Example: shardivf {command.name} {command.example_arguments}"
    app.command(command.name, epilog=example)(command.function)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        # This import is lazy because it slows down the start of every command.
        from importlib.metadata import version

        print("shardivf", version("shardivf"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    show_version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A vector index that supports concurrent inserts, deletes and searches."""


def _exit_with_error(message: str, error: BaseException, exit_status: int) -> NoReturn:
    """Print `message` and the exception notes of `error` on one line, and exit."""
    print_warning(". ".join([f"shardivf: {message}", *getattr(error, "__notes__", ())]))
    sys.exit(exit_status)


def main() -> None:
    """Run the command in `sys.argv` and exit. Only an unexpected error prints a traceback."""
    logging.basicConfig(format="shardivf: %(message)s")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        exit_status = app(sys.argv[1:] or ["--help"], prog_name="shardivf", standalone_mode=False)
        sys.stdout.flush()
        sys.exit(exit_status)
    except BrokenPipeError:
        # Without this redirection, the interpreter's flush at exit would report the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(EXIT_BROKEN_PIPE)
    except typer.TyperException as usage_error:
        message = usage_error.format_message().rstrip(".")
        _exit_with_error(f"{message}. See --help.", usage_error, EXIT_USAGE_ERROR)
    except Exception as error:
        reported_error = translate_resource_error(error) or error
        if not isinstance(reported_error, Error | OSError):
            raise
        _exit_with_error(str(reported_error), error, EXIT_FAILURE)
