"""The curve of recall against nprobe. It takes many short reads, so that writes go on meanwhile."""

import time
from typing import NamedTuple

import numpy as np

from shardivf.common.read_budget import ReadBudget
from shardivf.errors import InvalidInputError
from shardivf.ivf.calibration.calibrator import sample_held_out_records
from shardivf.model import limits
from shardivf.model.requests import SearchRequest, TuneRequest
from shardivf.model.responses import SearchResponse, TuneResponse, concatenate_responses
from shardivf.model.validation import validate_dimension
from shardivf.query.executor import find_neighbors
from shardivf.query.view import CollectionView, RunRead
from shardivf.storage.record_reader import read_vectors
from shardivf_workers.kernels.runtime.array_types import Float32Matrix, Int64Array, Int64Matrix

# The records that serve as queries when the request has none.
SAMPLE_QUERY_COUNT = 300
# The entries that one search may scan for all its queries together.
MAX_ENTRIES_PER_SEARCH = 1 << 24
# The curve ends at this recall.
FINAL_RECALL = 0.998
NPROBE_GROWTH_FACTOR = 1.5


class _TuningInput(NamedTuple):
    queries: Float32Matrix
    source_ids: Int64Array | None  # The record that each query is, if they are records.
    nlist: int
    entry_count: int


class _Measurement(NamedTuple):
    ids: Int64Matrix
    mean_scanned: float


def measure_recall_curve(run_read: RunRead, request: TuneRequest) -> TuneResponse:
    """Return the recall, scanned entries and time of the mean query, for growing nprobe values."""
    tuning_input: _TuningInput = run_read(_read_tuning_input, request)
    nlist = tuning_input.nlist
    expected_ids = _search_all(
        run_read, tuning_input, request.k, nlist, tuning_input.entry_count
    ).ids
    expected_count = int((expected_ids >= 0).sum())

    curve = TuneResponse([], [], [], [])
    nprobe = 1
    mean_scanned = tuning_input.entry_count / nlist
    while True:
        start_time = time.perf_counter()
        ids, mean_scanned = _search_all(
            run_read, tuning_input, request.k, nprobe, NPROBE_GROWTH_FACTOR * mean_scanned
        )
        elapsed_seconds = time.perf_counter() - start_time
        found_count = sum(
            len(np.intersect1d(found, expected[expected >= 0]))
            for found, expected in zip(ids, expected_ids, strict=True)
        )
        recall = found_count / expected_count if expected_count else 1.0
        curve.nprobe.append(nprobe)
        curve.recall.append(recall)
        curve.scanned.append(mean_scanned)
        curve.seconds.append(elapsed_seconds / len(ids))
        if recall >= FINAL_RECALL or nprobe == nlist:
            return curve
        nprobe = min(max(round(nprobe * NPROBE_GROWTH_FACTOR), nprobe + 1), nlist)


def _read_tuning_input(view: CollectionView, request: TuneRequest, _: ReadBudget) -> _TuningInput:
    index = view.ivf_index
    if index is None or not view.table.row_count:
        raise InvalidInputError("tune measures searches, and the index is empty; add records first")
    entry_count = int(index.statistics.entry_counts.sum())
    if request.queries is not None:
        validate_dimension(request.queries.shape[1], view.settings.dim, "queries")
        return _TuningInput(request.queries, None, index.nlist, entry_count)
    ids, addresses = view.table.columns
    rows: np.ndarray = sample_held_out_records(ids, addresses, index.space.dim).rows
    if not len(rows):
        rows = view.table.get_live_rows()
    rows = rows[:SAMPLE_QUERY_COUNT]
    queries = read_vectors(addresses[rows], index.space.dim)
    return _TuningInput(queries, ids[rows], index.nlist, entry_count)


def _search_all(
    run_read: RunRead, tuning_input: _TuningInput, k: int, nprobe: int, expected_scanned: float
) -> _Measurement:
    """Return `k` hits for each query, not counting the record that the query itself is."""
    queries, source_ids, _, _ = tuning_input
    fetch_count = k if source_ids is None else k + 1
    batch_size = min(
        int(MAX_ENTRIES_PER_SEARCH / (expected_scanned + 1)) + 1,
        limits.get_max_request_queries(queries.shape[1], fetch_count),
    )
    responses = []
    for start in range(0, len(queries), batch_size):
        batch = queries[start : start + batch_size]
        request = SearchRequest(batch, fetch_count, None, nprobe, None, False, None)
        responses.append(run_read(_search_without_sampling, request))
    response = concatenate_responses(responses)
    ids = response.ids
    if source_ids is not None:
        source_last_order = np.argsort(ids == source_ids[:, None], axis=1, kind="stable")
        ids = np.take_along_axis(ids, source_last_order, axis=1)[:, :k]
    return _Measurement(ids, float(response.scanned.mean()))


def _search_without_sampling(
    view: CollectionView, request: SearchRequest, budget: ReadBudget
) -> SearchResponse:
    return SearchResponse(*find_neighbors(view, request, budget, samples_queries=False))
