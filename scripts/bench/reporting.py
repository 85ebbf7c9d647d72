"""Command-line parsing and Markdown table output that the benchmarks share."""

import argparse


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose positional argument `sets` names one or more data sets."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "sets", nargs="+", help="ann-benchmarks HDF5 files, or names from make_data.py"
    )
    return parser


def format_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_header(*column_names: str) -> str:
    return f"{format_row(*column_names)}\n{format_row(*['---'] * len(column_names))}"


def print_row(*cells: object) -> None:
    print(format_row(*cells), flush=True)


def print_header(*column_names: str) -> None:
    print(format_header(*column_names), flush=True)
