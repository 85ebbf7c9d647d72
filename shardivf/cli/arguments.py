"""The arguments and options that several commands share, and their interpretation."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from shardivf.client import factory
from shardivf.client.handles import Index
from shardivf.common.owner_file import find_server_socket
from shardivf.dataio.reader import Reader, read
from shardivf.errors import InvalidInputError, StorageError
from shardivf.model.options import get_usable_cpu_count, validate_path

# By default, `serve` and `demo` start one worker per CPU, up to this limit.
MAX_DEFAULT_WORKER_COUNT = 8
# `--help` groups the file parsing options under this title.
_FILE_PANEL_TITLE = "File parsing (for ambiguous files)"

DirectoryArgument = Annotated[str, Argument(metavar="DIR", help="The index directory.")]
LocationArgument = Annotated[
    str, Argument(metavar="DIR", help="The index directory, or tcp://HOST:PORT with --key-file.")
]
KeyFileOption = Annotated[
    str | None, Option(metavar="FILE", help="The key file from keygen, for a tcp:// endpoint.")
]
JsonOption = Annotated[bool, Option("--json", help="Print machine-readable JSON.")]
MetricOption = Annotated[
    str | None, Option(metavar="NAME", help="l2, cosine or ip.", show_default="l2 for a new index")
]
WhereOption = Annotated[
    str | None, Option(metavar="JSON", help='A filter, such as \'{"year": {"$gte": 2020}}\'.')
]
KOption = Annotated[int, Option("-k", help="The number of neighbors per query.")]
WorkersOption = Annotated[
    int | None,
    Option(
        help="The number of worker processes.",
        show_default=f"one per CPU, at most {MAX_DEFAULT_WORKER_COUNT}",
    ),
]

IdsOption = Annotated[
    str | None,
    Option(
        metavar="COLUMN",
        help="The id column, by name or number.",
        rich_help_panel=_FILE_PANEL_TITLE,
    ),
]
NoIdsOption = Annotated[
    bool, Option("--no-ids", help="The file has no id column.", rich_help_panel=_FILE_PANEL_TITLE)
]
VectorsOption = Annotated[
    str | None,
    Option(
        metavar="COLUMNS",
        help="The vector column, or one column per dimension, as A,B,C or A:C.",
        rich_help_panel=_FILE_PANEL_TITLE,
    ),
]
HeaderOption = Annotated[
    bool | None,
    Option(
        help="Whether the file has a header row.",
        show_default=False,
        rich_help_panel=_FILE_PANEL_TITLE,
    ),
]
EncodingOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The text encoding if it is not UTF-8, such as cp1252.",
        rich_help_panel=_FILE_PANEL_TITLE,
    ),
]
DateOrderOption = Annotated[
    str | None,
    Option(
        metavar="ORDER",
        help="dmy, mdy or ymd, for dates such as 01/02/2016.",
        rich_help_panel=_FILE_PANEL_TITLE,
    ),
]
TextColumnsOption = Annotated[
    str | None,
    Option(
        metavar="COLUMNS",
        help="The metadata columns to keep as text, as A,B,C.",
        rich_help_panel=_FILE_PANEL_TITLE,
    ),
]


def build_read_options(
    ids: str | None, no_ids: bool, vectors: str | None, header: bool | None, encoding: str | None
) -> dict[str, Any]:
    """Return the keyword arguments of `shardivf.read` for the common file parsing options."""
    if no_ids and ids is not None:
        raise InvalidInputError("pass --ids or --no-ids, not both")
    return {
        "ids": False if no_ids else ids,
        "vectors": vectors,
        "header": header,
        "encoding": encoding,
    }


def open_query_file(path: str, read_options: dict[str, Any]) -> Reader:
    """Open a file of queries. Its metadata remains text, so an ambiguous date is not an error."""
    return read(path, queries=True, text_columns=True, **read_options)


def parse_filter_option(where: str | None) -> Any:
    """Return the decoded JSON of `--where`, or None if the option is absent."""
    if where is None:
        return None
    try:
        return json.loads(where)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(
            f"""--where must be JSON, such as '{{"genre": "drama"}}': {error}"""
        ) from None


def resolve_worker_count(workers: int | None) -> int:
    """Return the value of `--workers`, or its default."""
    if workers is None:
        return min(get_usable_cpu_count(), MAX_DEFAULT_WORKER_COUNT)
    return workers


def is_remote(location: str, key_file: str | None) -> bool:
    """Return whether the arguments refer to a server: by endpoint, by key or by its directory."""
    if key_file is not None or "://" in location:
        return True
    return bool(find_server_socket(validate_path(location)))


def connect_or_open(location: str, key_file: str | None = None) -> Index:
    """Connect to the server of `location` if there is one, or else open the existing index."""
    if is_remote(location, key_file):
        return factory.connect(location, key_file=key_file)
    if not factory.contains_index(location):
        raise StorageError(
            f"{validate_path(location)} contains no shardivf index; `shardivf load` creates one"
        )
    return factory.open(location)
