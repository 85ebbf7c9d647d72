"""The public types that the handle's methods return."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardivf.model.formatting import (
    MAX_DISPLAYED_ROWS,
    format_list,
    format_summary,
    format_table,
    format_value,
    save_nprobe_plot,
)
from shardivf.model.responses import StatsResponse


@dataclass(eq=False, slots=True, repr=False)
class Hits:
    """The result of `search`: the nearest records, in ascending order of distance.

    For a matrix of queries, `ids` and `distances` have one row per query, and `hits[i]` is the
    result of query i. For one flat query, they are flat and unpadded, and `counts` and `scanned`
    are integers.

    Attributes:
        ids: The record ids. Rows are padded with -1, or with None for string ids.
        distances: The distances under the index's metric. Rows are padded with infinity.
        counts: The number of records that each query found.
        scanned: The number of posting list entries that each query compared.
        metadata: With `with_metadata=True`, lists shaped like `ids`, with a dict for each hit and
            None for padding. Otherwise None.
    """

    ids: NDArray[Any]
    distances: NDArray[np.float32]
    counts: Any
    scanned: Any
    metadata: Any = None

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, query_index: int | slice) -> Hits:
        if self.ids.ndim == 1:
            raise TypeError("these are the hits of one query; read their .ids and .distances")
        counts = self.counts[query_index]
        scanned = self.scanned[query_index]
        metadata = None if self.metadata is None else self.metadata[query_index]
        ids = self.ids[query_index]
        distances = self.distances[query_index]
        if isinstance(query_index, slice):
            return Hits(ids, distances, counts, scanned, metadata)
        if metadata is not None:
            metadata = metadata[:counts]
        return Hits(ids[:counts], distances[:counts], counts, scanned, metadata)

    def __iter__(self) -> Iterator[Hits]:
        return (self[query_index] for query_index in range(len(self)))

    def __repr__(self) -> str:
        if self.ids.ndim == 2:
            return _format_query_table(f"Hits of {len(self):,} queries", self)
        title = f"{len(self):,} hits, from {self.scanned:,} entries"
        distances = [f"{distance:.6g}" for distance in self.distances[:MAX_DISPLAYED_ROWS]]
        return _format_record_table(title, self, {"distance": distances})


@dataclass(eq=False, slots=True, repr=False)
class RangeHits:
    """The result of `range_search`: the hits of all queries, concatenated.

    `hits[i]` is the result of query i, as `Hits`.

    Attributes:
        ids: The record ids. Those of query i are `ids[offsets[i] : offsets[i + 1]]`.
        distances: The distance of each hit, ascending within a query.
        offsets: The index of each query's first hit, followed by the total number of hits.
        truncated: For each query, whether more than `limit` records were within `max_distance`.
        scanned: The number of posting list entries that each query compared.
        metadata: With `with_metadata=True`, a dict for each hit. Otherwise None.
    """

    ids: NDArray[Any]
    distances: NDArray[np.float32]
    offsets: NDArray[np.int64]
    truncated: NDArray[np.bool_]
    scanned: NDArray[np.int64]
    metadata: Any = None

    def __len__(self) -> int:
        return len(self.truncated)

    def __getitem__(self, query_index: int) -> Hits:
        query_index = range(len(self))[query_index]  # This checks bounds and resolves negatives.
        start, stop = self.offsets[query_index : query_index + 2]
        return Hits(
            self.ids[start:stop],
            self.distances[start:stop],
            stop - start,
            self.scanned[query_index],
            None if self.metadata is None else self.metadata[start:stop],
        )

    def __iter__(self) -> Iterator[Hits]:
        return (self[query_index] for query_index in range(len(self)))

    def __repr__(self) -> str:
        truncated_count = self.truncated.sum()
        title = f"{len(self.ids):,} hits of {len(self):,} queries, {truncated_count:,} truncated"
        return _format_query_table(title, self)


@dataclass(eq=False, slots=True, repr=False)
class Records:
    """A batch of records, from `get`, `scan` or `read`.

    Attributes:
        ids: The record ids.
        vectors: One float32 row per id, bit for bit as stored. None if not requested.
        metadata: A dict for each id. None if not requested.
    """

    ids: NDArray[Any]
    vectors: NDArray[np.float32] | None
    metadata: Any

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        columns = {}
        if self.vectors is not None:
            vectors = self.vectors[:MAX_DISPLAYED_ROWS]
            columns["vector"] = [format_list(vector, ".4g") for vector in vectors]
        return _format_record_table(f"{len(self):,} records", self, columns)


def _format_query_table(title: str, hits: Hits | RangeHits) -> str:
    """Return a table with one row per query."""
    rows = []
    for query_index, query_hits in enumerate(itertools.islice(hits, MAX_DISPLAYED_ROWS)):
        scanned = f"{query_hits.scanned:,}"
        min_distance = f"{query_hits.distances[0]:.6g}" if len(query_hits) else ""
        ids = format_list(query_hits.ids)
        rows.append((query_index, len(query_hits), scanned, min_distance, ids))
    return format_table(title, ("query", "hits", "scanned", "nearest", "ids"), rows, len(hits))


def _format_record_table(
    title: str, records: Hits | Records, extra_columns: dict[str, list[str]]
) -> str:
    """Return a table with one row per record: its id, `extra_columns`, and any metadata."""
    columns = {"id": [format_value(id) for id in records.ids[:MAX_DISPLAYED_ROWS]], **extra_columns}
    metadata = (records.metadata or [])[:MAX_DISPLAYED_ROWS]
    if any(metadata):
        columns["metadata"] = [format_value(fields) for fields in metadata]
    rows = list(zip(*columns.values(), strict=True))
    return format_table(title, list(columns), rows, len(records))


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The result of `explain`: the first round of a search.

    Only `max_distance`, `where` and `exclude` can cause further rounds.

    Attributes:
        cells: The probed cells, as row indices of `centroids()`, approximately nearest first.
        workers: The workers that own those cells, as indices of `stats().workers`.
        centroid_comparisons: The number of centroids that routing compares.
        entry_comparisons: The number of entries compared, which a search reports as `scanned`.
        bytes: The size of the codes and residual origins that those comparisons read.
    """

    cells: NDArray[np.int32]
    workers: list[int]
    centroid_comparisons: int
    entry_comparisons: int
    bytes: int

    @property
    def comparisons(self) -> int:
        """The total number of centroid and entry comparisons."""
        return self.centroid_comparisons + self.entry_comparisons

    def __repr__(self) -> str:
        summary = {
            "cells": f"{len(self.cells):,} {format_list(self.cells)}",
            "workers": format_list(self.workers) if self.workers else "none",
            "centroid comparisons": f"{self.centroid_comparisons:,}",
            "entry comparisons": f"{self.entry_comparisons:,}",
            "bytes": f"{self.bytes:,}",
        }
        return format_summary("Plan", summary)


@dataclass(frozen=True, eq=False, repr=False)
class Curve:
    """The result of `tune`: recall and cost as functions of `nprobe`.

    Attributes:
        k: The number of neighbors at which recall was measured.
        nprobe: The measured values of `nprobe`, in ascending order.
        recall: The recall for each `nprobe`.
        scanned: The mean number of entries that a query compared, for each `nprobe`.
        seconds: The mean time per query in a batch, for each `nprobe`.
    """

    k: int
    nprobe: NDArray[np.int64]
    recall: NDArray[np.float64]
    scanned: NDArray[np.float64]
    seconds: NDArray[np.float64]

    @property
    def knee(self) -> int:
        """The `nprobe` beyond which normalized recall grows more slowly than normalized cost."""
        net_gain = _normalize_column(self.recall) - _normalize_column(self.scanned)
        return int(self.nprobe[np.argmax(net_gain)])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the curve into an image file. This requires matplotlib.

        Args:
            path: The file to write. Its extension selects the image format.

        Raises:
            InvalidInputError: The file cannot be written, or its format is unknown.
        """
        series_by_label = {
            f"recall@{self.k}": self.recall,
            "entries scanned": self.scanned,
            "microseconds": 1e6 * self.seconds,
        }
        save_nprobe_plot(path, self.nprobe, series_by_label, self.knee)

    def to_json(self) -> dict[str, Any]:
        """Return the object that `shardivf tune --json` prints, in built-in types."""
        return {
            "k": self.k,
            "nprobe": self.nprobe.tolist(),
            "recall": self.recall.tolist(),
            "scanned": self.scanned.tolist(),
            "seconds": self.seconds.tolist(),
            "knee": self.knee,
        }

    def __repr__(self) -> str:
        knee = self.knee
        rows = []
        for nprobe, recall, scanned, seconds in zip(
            self.nprobe, self.recall, self.scanned, self.seconds, strict=True
        ):
            marker = "knee" if nprobe == knee else ""
            microseconds = f"{1e6 * seconds:,.1f}"
            rows.append((nprobe, f"{recall:.3f}", f"{scanned:,.0f}", microseconds, marker))
        header = ("nprobe", "recall", "scanned", "microseconds", "")
        return format_table(f"Recall@{self.k} against nprobe", header, rows, len(rows))


def _normalize_column(column: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the change since the first element, as a fraction of the column's range."""
    return (column - column[0]) / (np.ptp(column) or 1)


@dataclass(frozen=True)
class WorkerStats:
    """The state of one worker process.

    Attributes:
        pid: The process id.
        cells: The number of posting lists that the worker holds.
        entries: The number of entries in those lists.
        restarts: How often the worker was replaced since the index was opened or resized.
    """

    pid: int
    cells: int
    entries: int
    restarts: int

    def to_json(self) -> dict[str, Any]:
        """Return one element of `workers` in the output of `shardivf stats --json`."""
        return {
            "pid": self.pid,
            "cells": self.cells,
            "entries": self.entries,
            "restarts": self.restarts,
        }


@dataclass(frozen=True, eq=False, repr=False)
class Stats:
    """The result of `stats`: the counts and sizes of an index.

    Attributes:
        count: The number of live records.
        nlist: The number of cells.
        copies: The number of cells that each record is assigned to.
        codec: The encoding of posting list entries.
        cell_sizes: The number of entries in each cell. A record has one entry per copy.
        tombstones: The number of deleted entries that still occupy memory.
        memory_bytes: The memory allocated to posting lists.
        centroid_bytes: The size of the centroids' codes, which every query reads.
        table_bytes: The size of the id maps. String ids and metadata themselves stay on disk.
        filter_bytes: The size of the indexed metadata fields and of the cached filter matches.
        disk_bytes: The size of the index's files.
        recall: The recall target.
        estimated_recall: The recall of a search without options, as last measured on samples.
        workers: The worker processes. The list is empty if there are none.
        has_string_ids: Whether ids are strings. None until the first write.
        largest_id: The largest live id, if ids are integers. Otherwise None.
        upkeep_seconds: How long background maintenance has had unfinished work; 0 when idle.
    """

    count: int
    nlist: int
    copies: int
    codec: str
    cell_sizes: NDArray[np.int64]
    tombstones: int
    memory_bytes: int
    centroid_bytes: int
    table_bytes: int
    filter_bytes: int
    disk_bytes: int
    recall: float
    estimated_recall: float
    workers: list[WorkerStats]
    has_string_ids: bool | None
    largest_id: int | None
    upkeep_seconds: float

    @classmethod
    def from_response(cls, response: StatsResponse) -> Stats:
        """Convert a collection's response."""
        return cls(
            count=response.record_count,
            nlist=response.nlist,
            copies=response.copies,
            codec=response.codec,
            cell_sizes=response.cell_sizes,
            tombstones=response.tombstone_count,
            memory_bytes=response.memory_bytes,
            centroid_bytes=response.centroid_bytes,
            table_bytes=response.table_bytes,
            filter_bytes=response.filter_bytes,
            disk_bytes=response.disk_bytes,
            recall=response.recall_target,
            estimated_recall=response.estimated_recall,
            workers=[WorkerStats(*worker) for worker in response.workers],
            has_string_ids=response.has_string_ids,
            largest_id=response.largest_id,
            upkeep_seconds=response.maintenance_backlog_seconds,
        )

    @property
    def imbalance(self) -> float:
        """The expected size of a random entry's cell, divided by the mean cell size; at least 1."""
        sizes = self.cell_sizes.astype(np.float64)
        if not sizes.any():
            return 1.0
        return float(len(sizes) * (sizes**2).sum() / sizes.sum() ** 2)

    def to_json(self) -> dict[str, Any]:
        """Return what `shardivf stats --json` prints after `dim` and `metric`."""
        return {
            "count": self.count,
            "nlist": self.nlist,
            "copies": self.copies,
            "codec": self.codec,
            "cell_sizes": self.cell_sizes.tolist(),
            "tombstones": self.tombstones,
            "memory_bytes": self.memory_bytes,
            "centroid_bytes": self.centroid_bytes,
            "table_bytes": self.table_bytes,
            "filter_bytes": self.filter_bytes,
            "disk_bytes": self.disk_bytes,
            "recall": self.recall,
            "estimated_recall": self.estimated_recall,
            "workers": [worker.to_json() for worker in self.workers],
            "has_string_ids": self.has_string_ids,
            "largest_id": self.largest_id,
            "upkeep_seconds": self.upkeep_seconds,
            "imbalance": self.imbalance,
        }

    def get_summary(self) -> dict[str, str]:
        """Return the labeled lines of text that `repr` and `shardivf stats` print."""
        sizes = self.cell_sizes if self.nlist else np.zeros(1, np.int64)
        copies_noun = "copy" if self.copies == 1 else "copies"
        summary = {
            "records": f"{self.count:,}, with {self.copies} {copies_noun} each",
            "codec": self.codec,
            "cells": (
                f"{self.nlist:,}, of {sizes.min():,} to {sizes.max():,} entries, "
                f"mean {sizes.mean():,.1f}"
            ),
            "imbalance": f"{self.imbalance:.2f}",
            "recall": f"{self.estimated_recall:.3f} estimated, for a target of {self.recall:g}",
            "tombstones": f"{self.tombstones:,}",
            "memory": (
                f"{_format_megabytes(self.memory_bytes)} of lists, "
                f"{_format_megabytes(self.centroid_bytes)} of centroids"
            ),
            "": (
                f"{_format_megabytes(self.table_bytes)} for ids, "
                f"{_format_megabytes(self.filter_bytes)} for filters"
            ),
            "disk": _format_megabytes(self.disk_bytes),
        }
        for worker_index, worker in enumerate(self.workers):
            summary[f"worker {worker_index}"] = (
                f"pid {worker.pid}, {worker.cells:,} cells, {worker.entries:,} entries, "
                f"{worker.restarts} restarts"
            )
        return summary

    def __repr__(self) -> str:
        return format_summary("Stats", self.get_summary())


def _format_megabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.1f} MB"
