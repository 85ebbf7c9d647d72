"""The `load` command."""

import shlex
import time
from typing import Annotated, Any

from typer import Argument, Option

from shardivf.cli.arguments import (
    DateOrderOption,
    EncodingOption,
    HeaderOption,
    IdsOption,
    JsonOption,
    KeyFileOption,
    LocationArgument,
    MetricOption,
    NoIdsOption,
    TextColumnsOption,
    VectorsOption,
    build_read_options,
    is_remote,
)
from shardivf.cli.output import (
    format_count,
    print_json,
    print_message,
    print_warning,
    show_progress,
)
from shardivf.client import factory
from shardivf.client.handles import Index
from shardivf.dataio.loader import LoadProgress, load_file
from shardivf.dataio.reader import Reader, read
from shardivf.errors import Error, InvalidInputError


def load_files(
    location: LocationArgument,
    paths: Annotated[
        list[str],
        Argument(
            metavar="FILE",
            help="Files or directories of Parquet parts. The extension determines the format.",
        ),
    ],
    metric: MetricOption = None,
    string_ids: Annotated[
        bool, Option("--string-ids", help="Store ids as strings, even if they are integers.")
    ] = False,
    first_id: Annotated[
        int | None,
        Option(help="The id of row 0 of a file without ids.", show_default="the largest id + 1"),
    ] = None,
    skip: Annotated[
        int, Option(min=0, help="The number of rows to skip in the first file, to resume a load.")
    ] = 0,
    ids: IdsOption = None,
    no_ids: NoIdsOption = False,
    vectors: VectorsOption = None,
    header: HeaderOption = None,
    encoding: EncodingOption = None,
    date_order: DateOrderOption = None,
    text_columns: TextColumnsOption = None,
    key_file: KeyFileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Upsert the records in files into an index, which is created if necessary."""
    start_time = time.monotonic()
    read_options = build_read_options(ids, no_ids, vectors, header, encoding)
    read_options.update(
        date_order=date_order, text_columns=text_columns, metric=metric, string_ids=string_ids
    )
    paths_by_metric = _inspect_files(paths, read_options)
    progress = LoadProgress(file_row_count=skip)
    with _open_target_index(location, key_file, metric, paths_by_metric) as index:
        index_metric = index.metric
        if not as_json:
            print_message(f"Metric: {index_metric}")
        for declared_metric, path in paths_by_metric.items():
            if declared_metric != index_metric:
                print_warning(
                    f"{path} declares the metric {declared_metric}, "
                    f"but the existing index uses {index_metric}."
                )
        initial_count = index.stats().count
        try:
            _upsert_files(index, paths, read_options, first_id, progress, is_verbose=not as_json)
        except (Error, KeyboardInterrupt) as error:
            _add_resume_instructions(error, paths, progress)
            raise
        final_count = len(index)
        elapsed_seconds = time.monotonic() - start_time

    if as_json:
        print_json(
            {
                "loaded": progress.record_count,
                "count": final_count,
                "seconds": elapsed_seconds,
                "metric": index_metric,
            }
        )
        return
    print_message(
        f"Loaded {format_count(progress.record_count, 'record')} in {elapsed_seconds:.1f} s. "
        f"The index has {final_count:,}."
    )
    replaced_count = progress.record_count - (final_count - initial_count)
    if replaced_count > 0:
        print_warning(f"{replaced_count:,} of them replaced a record with the same id.")


def _inspect_files(paths: list[str], read_options: dict[str, Any]) -> dict[str, str]:
    """Validate the start of every file, and return the first path that declares each metric."""
    paths_by_metric: dict[str, str] = {}
    has_content = False
    for path in paths:
        with read(path, **read_options) as reader:
            if reader.metric is not None:
                paths_by_metric.setdefault(reader.metric, path)
            # An export with no records is valid input: it declares the metric of an empty index.
            if reader.total != 0 or reader.declares_metric:
                has_content = True
    if not has_content:
        raise InvalidInputError(f"there are no records in {', '.join(paths)}")
    return paths_by_metric


def _open_target_index(
    location: str, key_file: str | None, metric: str | None, paths_by_metric: dict[str, str]
) -> Index:
    """Connect to, open or create the index. A new index gets `metric` or the declared metric."""
    if is_remote(location, key_file):
        index = factory.connect(location, key_file=key_file)
        if metric not in (None, index.metric):
            index.close()
            raise InvalidInputError(
                f"metric={metric!r} was specified, but the index has metric={index.metric!r}"
            )
        return index
    if factory.contains_index(location):
        return factory.open(location, metric=metric)
    if len(paths_by_metric) > 1:
        declarations = ", ".join(f"{name} in {path}" for name, path in paths_by_metric.items())
        raise InvalidInputError(
            f"the files declare different metrics ({declarations}); pass --metric"
        )
    declared_metric = next(iter(paths_by_metric), None)
    return factory.open(location, metric=metric or declared_metric)


def _upsert_files(
    index: Index,
    paths: list[str],
    read_options: dict[str, Any],
    first_id: int | None,
    progress: LoadProgress,
    is_verbose: bool,
) -> None:
    """Load `paths` in order. `first_id` and the skipped rows apply only to the first file."""
    for file_index, path in enumerate(paths):
        file_options: dict[str, Any] = read_options | {"skip": progress.file_row_count}
        if index.stats().has_string_ids:
            file_options["string_ids"] = True
        with read(path, **file_options) as reader:
            if file_index == 0 and first_id is not None:
                reader.first_id = first_id
            elif not reader.has_ids:
                reader.first_id = _get_next_id(index, reader) - progress.file_row_count
            if is_verbose and reader.layout:
                print_message(f"{path}: {reader.layout}")
            remaining_file_count = len(paths) - file_index - 1
            with show_progress("Loading", "records") as report_progress:
                load_file(index, reader, progress, remaining_file_count, report_progress)


def _get_next_id(index: Index, reader: Reader) -> int:
    """Return the largest id in `index` plus 1, for the first loaded row of a file without ids."""
    stats = index.stats()
    if stats.has_string_ids:
        raise InvalidInputError(
            f"{reader.path} has no ids, and the index has string ids; pass --ids or --first-id"
        )
    return 0 if stats.largest_id is None else stats.largest_id + 1


def _add_resume_instructions(
    error: BaseException, paths: list[str], progress: LoadProgress
) -> None:
    """Add the options that resume the load to `error`, unless rerunning the command is enough.

    The options are safe even if the last batch was committed without an acknowledgment.
    """
    # Invalid input is never written, but after any other error the first batch may have been.
    # A rerun would then give its rows new ids.
    may_duplicate_rows = progress.first_id is not None and not isinstance(error, ValueError)
    if not (progress.record_count or progress.file_row_count or may_duplicate_rows):
        return
    arguments = f"--skip {progress.file_row_count}"
    if progress.first_id is not None:
        arguments += f" --first-id {progress.first_id}"
    if progress.completed_file_count:
        current_path = shlex.quote(paths[progress.completed_file_count])
        arguments = f"only the files from {current_path} onward, and {arguments}"
    instructions = (
        f"Loaded {format_count(progress.record_count, 'record')}. "
        f"To resume, run the command again with {arguments}"
    )
    error.add_note(instructions)
    if isinstance(error, KeyboardInterrupt):
        # Typer handles KeyboardInterrupt, so `main` never prints its notes.
        print_warning(f"shardivf: interrupted. {instructions}")
