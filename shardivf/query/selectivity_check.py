"""The control sample, with which a filtered query tests how dense the matches are near it.

The scan admits the filter's matches and about as many random other records. Its hits then lie
among a known number of the nearest of all records, for which the recall model has a probe budget.
If k of the hits are matches, that budget was sufficient and they are the result.

For example, let 10,000 of 1,000,000 records match, and k be 10. The control sample is one other
record in 128, so the scan admits about 17,700 records, or one in 56. It fetches 26 hits, which lie
among about the 26 * 56 = 1,456 nearest of all records, so it uses the budget for about that k.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.runtime.array_types import Bitmap

# The margin on the number of hits. With evenly spread matches, a few percent of queries fail.
MARGIN_STANDARD_ERRORS = 2.0
# The period of the control sample's bitmap. It is prime, so that it follows no pattern in the rows.
PATTERN_BYTES = 8191
# Neighborhood sizes are rounded to this many steps per doubling.
SIZE_STEPS_PER_DOUBLING = 8


class SelectivityCheck(NamedTuple):
    """The size of a search among a filter's matches and a control sample."""

    hit_count: int  # The hits to fetch, matches and control records together.
    neighborhood_size: int  # They lie among about this many of the nearest of all records.
    log2_sampling_interval: int  # One row in 2 ** this is in the control sample.

    def add_control_sample(self, bitmap: Bitmap) -> Bitmap:
        """Return a copy of `bitmap` in which the control rows are set too."""
        return bitmap | np.resize(_create_pattern(self.log2_sampling_interval), len(bitmap))


@functools.lru_cache(256)
def plan_selectivity_check(match_count: int, row_count: int, k: int) -> SelectivityCheck:
    """Return the check that should find `k` of `match_count` evenly spread matches."""
    log2_sampling_interval = round(math.log2(max(row_count / match_count - 1, 1)))
    admitted_count = match_count + (row_count - match_count) / 2**log2_sampling_interval
    match_fraction = match_count / admitted_count
    margin = MARGIN_STANDARD_ERRORS * math.sqrt(k * (1 - match_fraction))
    hit_count = min(math.ceil((k + margin) / match_fraction), row_count)
    log2_size = math.log2(hit_count * row_count / admitted_count)
    rounded_log2_size = round(SIZE_STEPS_PER_DOUBLING * log2_size) / SIZE_STEPS_PER_DOUBLING
    neighborhood_size = min(math.ceil(2**rounded_log2_size), row_count)
    return SelectivityCheck(hit_count, neighborhood_size, log2_sampling_interval)


@functools.cache
def _create_pattern(log2_sampling_interval: int) -> Bitmap:
    uniform_values = np.random.default_rng(0).random(8 * PATTERN_BYTES)
    return np.packbits(uniform_values < 0.5**log2_sampling_interval)
