"""The `check` command."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

from shardivf.cli.arguments import DirectoryArgument
from shardivf.cli.output import format_count, print_json, print_message
from shardivf.model.options import validate_path

if TYPE_CHECKING:
    from shardivf.storage.verification import VerificationReport

# The text report lists at most this many corruption sites, and at most this many lost ids.
_MAX_LISTED_ITEM_COUNT = 20


def check_index(
    index_directory: DirectoryArgument,
    salvage: Annotated[
        str | None, Option(metavar="NEW_DIR", help="Save the intact records as a new index.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print JSON, with every corruption site and lost id.")
    ] = False,
) -> None:
    """Verify the files of an open or closed index, read-only. Exit with status 1 on corruption."""
    from shardivf.ivf.checkpoint import load_checkpoint
    from shardivf.storage.verification import verify_index
    from shardivf_workers.kernels.runtime.jit import load_kernels

    index_path = validate_path(index_directory)
    salvage_path = None if salvage is None else validate_path(salvage)
    load_kernels()
    report = verify_index(index_path, load_checkpoint, salvage_path)
    if as_json:
        print_json(report.to_json())
    else:
        _print_report(report, salvage_path)
    if report.corruption_sites and salvage_path is None:
        sys.exit(1)


def _print_report(report: VerificationReport, salvage_path: str | None) -> None:
    for site in report.corruption_sites[:_MAX_LISTED_ITEM_COUNT]:
        print_message(f"{site.path} {site.problem} at offset {site.offset}")
    for notice in report.notices:
        print_message(notice)
    summary = f"Intact: {format_count(report.intact_count, 'record')}."
    if not report.corruption_sites:
        summary += " No corruption was found."
    print_message(summary)
    if report.lost_ids:
        lost_count = format_count(len(report.lost_ids), "record")
        print_message(f"Lost: {lost_count}: {_format_lost_ids(report.lost_ids)}")
    if not report.is_certain:
        print_message(
            "The ids of some lost writes are unknown, "
            "so other records may be missing, stale, or no longer deleted."
        )
    if max(len(report.corruption_sites), len(report.lost_ids)) > _MAX_LISTED_ITEM_COUNT:
        print_message("--json lists all corruption sites and lost ids.")
    if salvage_path is not None:
        print_message(f"The intact records were saved to {salvage_path}.")
    elif report.corruption_sites:
        print_message("--salvage NEW_DIR saves the intact records.")


def _format_lost_ids(lost_ids: list[int | str | None]) -> str:
    texts = [
        "(unreadable)" if record_id is None else repr(record_id)
        for record_id in lost_ids[:_MAX_LISTED_ITEM_COUNT]
    ]
    if len(lost_ids) > _MAX_LISTED_ITEM_COUNT:
        texts.append("...")
    return ", ".join(texts)
