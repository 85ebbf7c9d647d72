"""Coordinate descent over a grid of `TerminationParameters`."""

from collections.abc import Callable
from typing import NamedTuple

from shardivf.ivf.calibration.recall_model import TerminationParameters

# The values that each parameter can take.
SPREAD_WEIGHT_GRID = (-1.5, -1.0, -0.75, -0.5, -0.25, -0.125, 0.0, 0.125, 0.25, 0.5, 0.75, 1.0, 1.5)
GAP_EXPONENT_GRID = (0.0, 1.0, 2.5, 4.0, 6.0, 9.0)
COARSE_PROBE_FACTOR_GRID = (0.7, 1.0, 1.4, 2.0, 3.0, 5.0, 10.0)
# A parameter changes only if that reduces the cost to less than this ratio of the best so far.
MAX_COST_RATIO_FOR_CHANGE = 0.97
# The search in one direction stops when the cost exceeds this ratio of the best so far.
MAX_COST_RATIO_TO_CONTINUE = 1.001

type CostFunction = Callable[[TerminationParameters], float]


class _GridPoint(NamedTuple):
    termination: TerminationParameters
    cost: float


def is_on_tuning_grid(termination: TerminationParameters) -> bool:
    """Return whether `minimize_cost` can start from `termination`."""
    return (
        termination.spread_weight in SPREAD_WEIGHT_GRID
        and termination.gap_exponent in GAP_EXPONENT_GRID
        and termination.coarse_probe_factor in COARSE_PROBE_FACTOR_GRID
    )


def minimize_cost(
    measure_cost: CostFunction, initial: TerminationParameters, has_coarse_clusters: bool
) -> TerminationParameters:
    """Optimize each parameter once, starting from `initial`, which must be on the grid.

    `coarse_probe_factor` has no effect, and is not changed, unless `has_coarse_clusters`.
    """
    best = _GridPoint(initial, measure_cost(initial))
    axis = [best.termination._replace(spread_weight=value) for value in SPREAD_WEIGHT_GRID]
    best = _search_axis(measure_cost, best, axis)
    axis = [best.termination._replace(gap_exponent=value) for value in GAP_EXPONENT_GRID]
    best = _search_axis(measure_cost, best, axis)
    if has_coarse_clusters:
        axis = [
            best.termination._replace(coarse_probe_factor=value)
            for value in COARSE_PROBE_FACTOR_GRID
        ]
        best = _search_axis(measure_cost, best, axis)
    return best.termination


def _search_axis(
    measure_cost: CostFunction, start: _GridPoint, axis: list[TerminationParameters]
) -> _GridPoint:
    """Search `axis` upward from `start`, and then downward if that found no better point."""
    start_index = axis.index(start.termination)
    best = start
    for candidates in (axis[start_index + 1 :], reversed(axis[:start_index])):
        for candidate in candidates:
            cost = measure_cost(candidate)
            if cost < MAX_COST_RATIO_FOR_CHANGE * best.cost:
                best = _GridPoint(candidate, cost)
            elif cost > MAX_COST_RATIO_TO_CONTINUE * best.cost:
                break
        if best is not start:
            break
    return best
