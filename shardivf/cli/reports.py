"""The reporting commands: `stats` and `tune`."""

import math
from typing import Annotated, Any

import numpy as np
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
    build_read_options,
    connect_or_open,
    open_query_file,
)
from shardivf.cli.output import Bar, TableColumn, print_json, print_message, print_table
from shardivf.errors import InvalidInputError
from shardivf.model.results import Curve

# The histogram of cell sizes has at most this many bins.
_MAX_HISTOGRAM_BIN_COUNT = 12


def show_stats(
    location: LocationArgument, key_file: KeyFileOption = None, as_json: JsonOption = False
) -> None:
    """Show the statistics of an index, and a histogram of its cell sizes."""
    with connect_or_open(location, key_file) as index:
        stats = index.stats()
        dim = index.dim
        metric = index.metric
    if as_json:
        print_json({"dim": dim, "metric": metric} | stats.to_json())
        return
    rows = [("vectors", f"{dim or 'no'} dimensions, {metric}"), *stats.get_summary().items()]
    print_table([TableColumn(), TableColumn()], rows, show_header=False)
    if stats.nlist > 1:
        print_message("")
        _print_histogram(stats.cell_sizes)


def _print_histogram(cell_sizes: np.ndarray) -> None:
    min_size = int(cell_sizes.min())
    max_size = int(cell_sizes.max())
    bin_width = math.ceil((max_size - min_size + 1) / _MAX_HISTOGRAM_BIN_COUNT)
    cell_counts = np.bincount((cell_sizes - min_size) // bin_width)
    rows = []
    for bin_index, cell_count in enumerate(cell_counts):
        bin_start = min_size + bin_index * bin_width
        label = f"{bin_start:,}"
        if bin_width > 1:
            label += f" to {bin_start + bin_width - 1:,}"
        rows.append((label, f"{cell_count:,}", Bar(cell_count / cell_counts.max())))
    columns = [
        TableColumn("entries", is_numeric=True),
        TableColumn("cells", is_numeric=True),
        TableColumn(),
    ]
    print_table(columns, rows)


def show_tuning_curve(
    location: LocationArgument,
    query_path: Annotated[
        str | None,
        Argument(metavar="QUERIES", help="A file of vectors.", show_default="sampled records"),
    ] = None,
    k: KOption = 10,
    plot: Annotated[
        str | None, Option(metavar="FILE", help="Also plot the curve to a file, such as curve.png.")
    ] = None,
    ids: IdsOption = None,
    no_ids: NoIdsOption = False,
    vectors: VectorsOption = None,
    header: HeaderOption = None,
    encoding: EncodingOption = None,
    key_file: KeyFileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show recall and cost by nprobe, and mark the knee. This is a read-only diagnostic."""
    queries = None
    if query_path is not None:
        read_options = build_read_options(ids, no_ids, vectors, header, encoding)
        queries = _read_first_query_batch(query_path, read_options)
    with connect_or_open(location, key_file) as index:
        curve = index.tune(queries, k)
    if as_json:
        print_json(curve.to_json())
    else:
        _print_curve(curve)
    if plot is not None:
        curve.plot(plot)


def _read_first_query_batch(path: str, read_options: dict[str, Any]) -> np.ndarray | None:
    with open_query_file(path, read_options) as reader:
        records = next(iter(reader), None)
    if records is None:
        raise InvalidInputError(f"{reader.path} has no vectors")
    return records.vectors


def _print_curve(curve: Curve) -> None:
    rows = []
    points = zip(curve.nprobe, curve.scanned, curve.seconds, curve.recall, strict=True)
    for nprobe, scanned, seconds, recall in points:
        label = f"knee  {nprobe}" if nprobe == curve.knee else str(nprobe)
        rows.append(
            (label, f"{scanned:,.0f}", f"{1e6 * seconds:,.0f}", f"{recall:.3f}", Bar(recall))
        )
    titles = ("nprobe", "scanned", "µs", f"recall@{curve.k}")
    numeric_columns = [TableColumn(title, is_numeric=True) for title in titles]
    print_table([*numeric_columns, TableColumn()], rows)
