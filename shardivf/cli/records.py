"""The commands that read or remove records: `search`, `delete` and `export`."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from shardivf.cli.arguments import (
    EncodingOption,
    HeaderOption,
    IdsOption,
    JsonOption,
    KeyFileOption,
    KOption,
    LocationArgument,
    NoIdsOption,
    VectorsOption,
    WhereOption,
    build_read_options,
    connect_or_open,
    open_query_file,
    parse_filter_option,
)
from shardivf.cli.output import (
    TableColumn,
    format_count,
    print_json,
    print_message,
    print_table,
    show_progress,
)
from shardivf.dataio.exporter import ExportSchema, validate_export_path, write_export
from shardivf.dataio.scalar_parsing import is_integer_id
from shardivf.dataio.source import get_batch_row_count
from shardivf.errors import InvalidInputError
from shardivf.model.options import validate_path
from shardivf.model.results import Hits, Records

# One search call returns at most this many hits for JSON output.
_MAX_JSON_BATCH_HIT_COUNT = 100_000
# One search call returns at most this many hits for text output, which is one table per call.
_MAX_TABLE_HIT_COUNT = 1000
# An export reads at most this many records per batch.
_MAX_EXPORT_BATCH_ROW_COUNT = 100_000


def search_records(
    location: LocationArgument,
    query_path: Annotated[
        str, Argument(metavar="QUERIES", help="A file of vectors, in any format that load reads.")
    ],
    k: KOption = 10,
    where: WhereOption = None,
    with_metadata: Annotated[
        bool, Option("--metadata", help="Show the metadata of each hit.")
    ] = False,
    recall: Annotated[
        float | None, Option(help="The recall target.", show_default="that of the index")
    ] = None,
    nprobe: Annotated[
        int | None, Option(help="The number of cells to probe, instead of a recall target.")
    ] = None,
    exact: Annotated[
        bool, Option("--exact", help="Compare every record, instead of probing cells.")
    ] = False,
    max_distance: Annotated[
        float | None, Option(help="Omit records that are farther than this distance.")
    ] = None,
    ids: IdsOption = None,
    no_ids: NoIdsOption = False,
    vectors: VectorsOption = None,
    header: HeaderOption = None,
    encoding: EncodingOption = None,
    key_file: KeyFileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the nearest records to each vector in a file. --json prints one line per query."""
    search_options: dict[str, Any] = {
        "recall": recall,
        "nprobe": nprobe,
        "exact": exact,
        "max_distance": max_distance,
        "where": parse_filter_option(where),
        "with_metadata": with_metadata,
    }
    read_options = build_read_options(ids, no_ids, vectors, header, encoding)
    max_hit_count = _MAX_JSON_BATCH_HIT_COUNT if as_json else _MAX_TABLE_HIT_COUNT
    queries_per_call = max(max_hit_count // max(k, 1), 1)
    with (
        open_query_file(query_path, read_options) as reader,
        connect_or_open(location, key_file) as index,
        # A progress bar would interleave with results that are printed to the terminal.
        show_progress("Searching", "queries", not sys.stdout.isatty()) as report_progress,
    ):
        for queries in reader:
            assert queries.vectors is not None
            for start_row in range(0, len(queries), queries_per_call):
                rows = slice(start_row, start_row + queries_per_call)
                try:
                    hits = index.search(queries.vectors[rows], k, **search_options)
                except InvalidInputError as error:
                    raise reader.locate_error(error, start_row) from None
                if as_json:
                    _print_hits_as_json(hits)
                else:
                    _print_hits_as_table(queries.ids[rows].tolist(), hits)
            report_progress(reader.rows_read, reader.share_read)


def _print_hits_as_json(hits: Hits) -> None:
    for query_hits in hits:
        result: dict[str, Any] = {"ids": query_hits.ids, "distances": query_hits.distances}
        if hits.metadata:
            result["metadata"] = query_hits.metadata
        print_json(result)


def _print_hits_as_table(query_ids: list[Any], hits: Hits) -> None:
    columns = [
        TableColumn("query"),
        TableColumn("rank", is_numeric=True),
        TableColumn("id"),
        TableColumn("distance", is_numeric=True),
    ]
    if hits.metadata:
        columns.append(TableColumn("metadata"))
    rows = []
    for query_id, query_hits in zip(query_ids, hits, strict=True):
        if not len(query_hits):
            rows.append([query_id, "", "(no hits)"])
        for hit_index, record_id in enumerate(query_hits.ids):
            query_label = query_id if hit_index == 0 else ""
            row = [query_label, hit_index + 1, record_id, f"{query_hits.distances[hit_index]:.6g}"]
            if hits.metadata:
                row.append(json.dumps(query_hits.metadata[hit_index], ensure_ascii=False))
            rows.append(row)
    print_table(columns, rows)


def delete_records(
    location: LocationArgument,
    id_texts: Annotated[
        list[str] | None, Argument(metavar="ID", help="The ids. Unknown ids are ignored.")
    ] = None,
    where: WhereOption = None,
    key_file: KeyFileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete the records that have these ids, or match a filter, or both."""
    record_filter = parse_filter_option(where)
    if record_filter is None and not id_texts:
        raise InvalidInputError("pass the ids to delete, or a filter with --where")
    with connect_or_open(location, key_file) as index:
        ids: Any
        if not id_texts:
            ids = None
        elif index.stats().has_string_ids:
            ids = id_texts
        else:
            # Any other text stays a string, so that `delete` names it in its error.
            ids = [int(text) if is_integer_id(text) else text for text in id_texts]
        deleted_count = index.delete(ids, where=record_filter)
        remaining_count = len(index)
    if as_json:
        print_json({"deleted": deleted_count, "count": remaining_count})
    else:
        print_message(
            f"Deleted {format_count(deleted_count, 'record')}. The index has {remaining_count:,}."
        )


def export_records(
    location: LocationArgument,
    output_file: Annotated[
        str, Argument(metavar="FILE", help="A new .parquet, .jsonl, .jsonl.gz or .npy file.")
    ],
    where: WhereOption = None,
    key_file: KeyFileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write records to a file. Parquet and JSON Lines are lossless; .npy has only the vectors."""
    record_filter = parse_filter_option(where)
    output_path = validate_path(output_file)
    is_vectors_only = validate_export_path(output_path) == ".npy"
    exported_count = 0
    with (
        connect_or_open(location, key_file) as index,
        show_progress("Exporting", "records") as report_progress,
    ):
        has_string_ids = bool(index.stats().has_string_ids)
        expected_count = index.count(record_filter)
        # An index has no dimension before its first write, but a file schema requires one.
        schema = ExportSchema(index.dim or 1, has_string_ids, index.metric)

        def scan_batches() -> Iterator[Records]:
            nonlocal exported_count
            batch_size = min(get_batch_row_count(schema.dim), _MAX_EXPORT_BATCH_ROW_COUNT)
            for records in index.scan(
                where=record_filter, batch_size=batch_size, with_metadata=not is_vectors_only
            ):
                yield records
                exported_count += len(records)
                report_progress(exported_count, exported_count / max(expected_count, 1))

        write_export(output_path, scan_batches(), schema)
    if as_json:
        print_json({"exported": exported_count})
    elif is_vectors_only:
        print_message(
            f"Wrote {format_count(exported_count, 'vector')} to {output_file}. "
            f"The format stores no metric, so load it with --metric {schema.metric}."
        )
    else:
        print_message(f"Wrote {format_count(exported_count, 'record')} to {output_file}.")
