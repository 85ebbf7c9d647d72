"""From a round's options to the kernels' parameters: which cells to probe, and which bounds."""

import math
from typing import NamedTuple

import numpy as np

from shardivf.ivf.calibration.recall_model import HIGH_RECALL
from shardivf.ivf.index import IvfIndex
from shardivf.query.plans import RoundOptions, ScanPlan
from shardivf_workers.kernels.search.route import ProbeParameters
from shardivf_workers.kernels.search.scan_types import ScanParameters


class BoundWidths(NamedTuple):
    """The distances from an estimate to its error bounds, in standard deviations."""

    lower_sigmas: float
    upper_sigmas: float


# `recall_model.get_scan_miss_rate` has the recall that the first two lose. With the third, a scan
# of all cells returns the result of an exact search.
DEFAULT_SIGMAS = BoundWidths(2.5, 0.75)
HIGH_RECALL_SIGMAS = BoundWidths(3.3, 1.5)
EXACT_SIGMAS = BoundWidths(6.0, 3.0)
# The width of the centroids' bounds under `probe_radius`, which must miss no cell.
RADIUS_SIGMAS = 5.0
# The cells that are ranked first under `probe_radius`.
RADIUS_INITIAL_NPROBE = 32
# Above this recall target, a scan of all cells uses `EXACT_SIGMAS`.
MAX_APPROXIMATE_RECALL = 0.999
# The scan's estimates are rounded in float32, so its `max_distance` is larger by this fraction.
MAX_DISTANCE_TOLERANCE = 1e-5

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def round_to_float32(distance: float) -> float:
    """Return the nearest finite float32 value."""
    return float(np.float32(max(-_FLOAT32_MAX, min(distance, _FLOAT32_MAX))))


def allows_approximate_full_scan(index: IvfIndex, row_count: int, recall: float) -> bool:
    """Return whether a scan of all cells may use error bounds narrower than `EXACT_SIGMAS`.

    Narrower bounds can drop a true neighbor. But unclustered data needs a scan of all cells for
    any high `recall`, and the exact bounds would leave half of its records to be re-ranked.
    """
    return recall <= MAX_APPROXIMATE_RECALL and index.is_calibrated(row_count)


def plan_scan(index: IvfIndex, row_count: int, options: RoundOptions, k: int) -> ScanPlan:
    """Return the unfiltered scan that finds `k` hits, which must be at most `row_count`."""
    probe_parameters = _get_probe_parameters(index, row_count, options, k)
    if probe_parameters is None and _needs_exact_bounds(index, row_count, options):
        widths = EXACT_SIGMAS
    elif options.recall > HIGH_RECALL:
        widths = HIGH_RECALL_SIGMAS
    else:
        widths = DEFAULT_SIGMAS
    max_distance = options.max_distance + MAX_DISTANCE_TOLERANCE * abs(options.max_distance)
    scan_parameters = ScanParameters(k * index.max_copies, max_distance, *widths)
    return ScanPlan(probe_parameters, scan_parameters, index.active_cells)


def make_scan_exhaustive(scan: ScanPlan) -> ScanPlan:
    """Return `scan` without routing and with exact bounds, so that it misses no record."""
    scan_parameters = scan.scan_parameters._replace(
        lower_sigmas=EXACT_SIGMAS.lower_sigmas, upper_sigmas=EXACT_SIGMAS.upper_sigmas
    )
    return scan._replace(probe_parameters=None, scan_parameters=scan_parameters)


def _needs_exact_bounds(index: IvfIndex, row_count: int, options: RoundOptions) -> bool:
    """Return whether a scan of all cells must miss no record."""
    if options.ensure_k_results and options.max_distance < math.inf:
        return True
    if not options.uses_recall_target:
        return True
    return not allows_approximate_full_scan(index, row_count, options.recall)


def _get_probe_parameters(
    index: IvfIndex, row_count: int, options: RoundOptions, k: int
) -> ProbeParameters | None:
    """Return how to choose each query's cells, or None to scan all of them."""
    max_nprobe = min(options.nprobe or index.nlist, index.nlist)
    parameters: ProbeParameters | None = None
    if options.probe_radius is not None:
        parameters = ProbeParameters(
            initial_nprobe=min(max_nprobe, RADIUS_INITIAL_NPROBE),
            max_nprobe=max_nprobe,
            exact_nprobe=max_nprobe if options.nprobe else 0,
            sigmas=RADIUS_SIGMAS,
            coarse_probe_factor=math.inf,
            radius=round_to_float32(options.probe_radius),
        )
    elif options.nprobe is None:
        parameters = index.get_probe_parameters(row_count, k, options.recall)
    elif max_nprobe < index.nlist:
        parameters = ProbeParameters(max_nprobe, max_nprobe, exact_nprobe=max_nprobe)
    if parameters is None:
        return None
    min_row_count = k if options.ensure_k_results else 0
    return parameters._replace(min_row_count=min_row_count, copies=index.max_copies)
