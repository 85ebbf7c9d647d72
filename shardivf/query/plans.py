"""The types that describe one round of a search.

Most searches take one round. `widening` explains when they take more.
"""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from shardivf.ivf.partial_index import PartialIndex
from shardivf_workers.kernels.runtime.array_types import Bitmap, Int32Array
from shardivf_workers.kernels.search.fused import FusedSearch
from shardivf_workers.kernels.search.probe_convergence import ConvergenceParameters
from shardivf_workers.kernels.search.route import ProbeParameters
from shardivf_workers.kernels.search.scan_types import FULL_SCAN, ScanParameters


class SearchRound(NamedTuple):
    """How widely a group of queries is searched. Rounds run in the order of these fields."""

    k: int  # The requested hit count. It grows in a range search.
    overfetch_count: int  # Extra hits, fetched in case some are excluded.
    nprobe: int  # 0 in a first round, which probes as the request's options say.


class RoundOptions(NamedTuple):
    """A request's options as they apply to one round."""

    k: int  # Including the overfetched hits.
    recall: float
    uses_recall_target: bool
    nprobe: int | None
    probe_radius: float | None
    max_distance: float  # Infinite if the request has none.
    ensure_k_results: bool  # Whether to probe until k records are found. Range searches do not.


class ProbeCheck(enum.Enum):
    """How each query of a round shows that it has probed enough cells."""

    NONE = enum.auto()
    HIT_COUNT = enum.auto()  # It found k records within `max_distance`.
    SELECTIVITY = enum.auto()  # Enough of its hits match the filter; see `selectivity_check`.
    CONVERGENCE = enum.auto()  # Few of its hits came from the last cells that it probed.


class ScanPlan(NamedTuple):
    """Which posting lists to scan, and with which error bounds."""

    probe_parameters: ProbeParameters | None  # None scans `cells` without routing.
    scan_parameters: ScanParameters
    cells: Int32Array
    filter_bitmap: Bitmap = FULL_SCAN.filter_bitmap
    partial_index: PartialIndex | None = None  # Scanned in place of the shards' lists.


@dataclass(slots=True, eq=False)
class SearchPlan:
    """One round of a search, for any queries. It is valid for the view that it was made for.

    Attributes:
        fetch_count: The hits that the executor returns for each query.
        max_distance: The inclusive limit on their distances, as a float32 value or infinity.
        scan: The lists to scan, or None for an exact search of `rows`.
        rows: For an exact search, the rows to compare, or None for all live rows.
        check: How to tell whether a query needs another round with more cells.
        required_hit_count: The hits that `check` requires.
        retry_nprobe: The next round's nprobe after a failed `HIT_COUNT` or `SELECTIVITY` check.
        match_bitmap: For `SELECTIVITY`, the rows that match the filter.
        convergence: The parameters of a `CONVERGENCE` check.
        partial_index_savings: The cost that a partial index would save each time the plan runs.
        samples_queries: Whether the queries are recorded for recall calibration.
        seconds_per_query: The estimated cost of `scan` on one core, for the read budget.
        max_fused_queries: The largest batch that the fused executor runs faster than the shards.
        fused_search: The packed arguments of that executor, once it has run.
    """

    fetch_count: int
    max_distance: float
    scan: ScanPlan | None = None
    rows: Int32Array | None = None
    check: ProbeCheck = ProbeCheck.NONE
    required_hit_count: int = 0
    retry_nprobe: int = 0
    match_bitmap: Bitmap | None = None
    convergence: ConvergenceParameters | None = None
    partial_index_savings: float = 0.0
    samples_queries: bool = True
    seconds_per_query: float = 0.0
    max_fused_queries: int = 0
    fused_search: FusedSearch | None = None
