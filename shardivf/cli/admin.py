"""The administration commands: `keygen`, `snapshot`, `optimize`, `purge` and `resize`."""

from typing import Annotated

from typer import Argument, Option

from shardivf.cli.arguments import (
    DirectoryArgument,
    JsonOption,
    KeyFileOption,
    LocationArgument,
    connect_or_open,
    is_remote,
)
from shardivf.cli.output import format_count, print_json, print_message
from shardivf.client.factory import connect
from shardivf.common.owner_file import describe_missing_server
from shardivf.errors import UnavailableError
from shardivf.model.options import validate_path


def generate_key(
    index_directory: DirectoryArgument,
    key_file: Annotated[
        str, Argument(metavar="KEY_FILE", help="The key file to create for the client.")
    ],
    read_only: Annotated[
        bool, Option("--read-only", help="The client may not modify the index.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Generate a key for a client of serve --listen. A running server accepts it immediately."""
    from shardivf.rpc.keys import create_client_key

    authorization_path = create_client_key(
        validate_path(index_directory), validate_path(key_file), read_only
    )
    if as_json:
        print_json({"key_file": key_file, "allowed_by": authorization_path, "read_only": read_only})
    else:
        key_type = "read-only key" if read_only else "key"
        print_message(
            f"Wrote the {key_type} {key_file}. To revoke it, remove {authorization_path}."
        )


def create_snapshot(
    index_directory: DirectoryArgument,
    output_directory: Annotated[
        str, Argument(metavar="NEW_DIR", help="The directory to create for the copy.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Write a point-in-time copy of an index, while writes and searches continue."""
    with connect_or_open(index_directory) as index:
        index.snapshot(output_directory)
    if as_json:
        print_json({"snapshot": output_directory})
    else:
        print_message(f"Wrote the snapshot {output_directory}.")


def optimize_index(
    location: LocationArgument, key_file: KeyFileOption = None, as_json: JsonOption = False
) -> None:
    """Run all pending background maintenance to completion, which makes searches fastest."""
    with connect_or_open(location, key_file) as index:
        index.optimize()
        stats = index.stats()
    if as_json:
        print_json({"nlist": stats.nlist, "copies": stats.copies})
    else:
        print_message(f"The index now has {format_count(stats.nlist, 'cell')}.")


def purge_index(
    location: LocationArgument, key_file: KeyFileOption = None, as_json: JsonOption = False
) -> None:
    """Erase deleted and replaced records from the index files. This rewrites the entire log."""
    with connect_or_open(location, key_file) as index:
        index.purge()
        disk_bytes = index.stats().disk_bytes
    if as_json:
        print_json({"disk_bytes": disk_bytes})
    else:
        print_message(
            "Erased all deleted and replaced records. "
            f"The index now uses {disk_bytes / 1e6:,.1f} MB."
        )


def resize_worker_pool(
    location: LocationArgument,
    worker_count: Annotated[
        int, Argument(metavar="WORKERS", help="The new number of worker processes.")
    ],
    key_file: KeyFileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change the number of worker processes of a running server, without downtime."""
    # Without this check, `connect` would wait for a server to start.
    if not is_remote(location, key_file):
        raise UnavailableError(describe_missing_server(validate_path(location)))
    with connect(location, key_file=key_file) as index:
        index.resize(worker_count)
    if as_json:
        print_json({"workers": worker_count})
    else:
        print_message(f"The server has {format_count(worker_count, 'worker')}.")
