"""Parameters of routing. Code outside this package imports them from `route`."""

from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.runtime.array_types import Float32Array, Float32Matrix, Int64Array
from shardivf_workers.kernels.storage.list_layout import ListView


class CentroidIndex(NamedTuple):
    """The quantized centroids of one routing level.

    Each of the `centroid_count` centroids has an entry in `copies` of the posting lists. The row
    stored in an entry is an index into `centroids`.
    """

    lists: ListView
    centroids: Float32Matrix
    centroid_count: int
    copies: int


class RoutingStatistics(NamedTuple):
    """The cell statistics that the stop rule uses.

    Attributes:
        list_sizes: The entry count of each cell. If it is empty, only `max_nprobe` limits probing.
        cell_dispersions: The mean squared residual of each cell, in the units of the metric's
            distances. Under ip it is the root of that value.
        typical_dispersion: The median of the dispersions.
        list_size_cap: The maximum number of entries that one cell counts toward the budget.
    """

    list_sizes: Int64Array
    cell_dispersions: Float32Array
    typical_dispersion: float
    list_size_cap: int


class ProbeParameters(NamedTuple):
    """The rule that selects the cells that a query probes.

    Cells are taken in ascending order of `distance + spread_weight * dispersion`, until
    `max_nprobe`, `radius` or `budget` is reached. None of these limits applies before the selected
    cells hold `min_row_count` records.

    Attributes:
        initial_nprobe: The number of cells that the first ranking pass returns.
        max_nprobe: The limit on the number of cells.
        exact_nprobe: The number of nearest cells that are identified exactly, though not
            necessarily in order.
        sigmas: The half-width of the bounds on a centroid's distance, in standard deviations.
        coarse_probe_factor: The number of coarse clusters to search, per square root of the number
            of cells to rank.
        min_row_count: The number of records that the selected cells must hold.
        copies: The maximum number of cells that one record is assigned to.
        radius: The limit on a centroid's distance.
        budget: The limit on `cost * (1 + gap) ** gap_exponent`. The cost is that of the cells
            selected so far, in entries, and the gap is how much farther the next cell is than the
            nearest, in relative terms.
        gap_exponent: A multiple of 0.5; see `budget`.
        spread_weight: The weight of a cell's dispersion in its rank.
        out_of_distribution_threshold: A query whose nearest centroid is farther than this
            gets a larger budget.
    """

    initial_nprobe: int
    max_nprobe: int
    exact_nprobe: int = 0
    sigmas: float = 2.0
    coarse_probe_factor: float = 3.0
    min_row_count: int = 0
    copies: int = 1
    radius: float = np.inf
    budget: float = np.inf
    gap_exponent: float = 0.0
    spread_weight: float = 0.0
    out_of_distribution_threshold: float = np.inf
