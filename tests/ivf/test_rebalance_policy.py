"""The choice of cells to split, merge, recenter and reassign."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardivf.ivf.rebalance_policy import (
    CellCountTarget,
    compute_cell_count,
    has_split_backlog,
    plan_optional_rebalance,
    plan_reassignment,
    plan_required_rebalance,
)
from shardivf.ivf.statistics import CellStatistics

WORK_BUDGET = 10**6


def make_statistics(cell_sizes, **columns):
    """Return statistics for `cell_sizes`. Each keyword is a column, as {cell: value}."""
    row_cells = np.repeat(np.arange(len(cell_sizes), dtype=np.int32), cell_sizes)[:, None]
    statistics = CellStatistics.from_row_cells(row_cells, len(cell_sizes))
    for column_name, values_by_cell in columns.items():
        getattr(statistics, column_name)[list(values_by_cell)] = list(values_by_cell.values())
    return statistics


def get_nonempty_fields(plan):
    return {name: values.tolist() for name, values in plan._asdict().items() if len(values)}


@pytest.mark.parametrize(
    ("row_count", "nlist_factor", "current_nlist", "expected_cell_count"),
    [
        (0, 4, 1, 1),
        (4000, 4, 1, 1),
        (3000, 1, 99, 55),
        (2000, 4, 99, 1),
        (10**6, 4, 1, 4000),
        (10**6, 20, 9, 20_000),
    ],
)
def test_cell_count_is_proportional_to_square_root_of_row_count(
    row_count, nlist_factor, current_nlist, expected_cell_count
):
    assert compute_cell_count(row_count, nlist_factor, current_nlist) == expected_cell_count


def test_balanced_cells_need_no_maintenance():
    statistics = make_statistics([90, 110] * 50)
    target = CellCountTarget(10_000, 100)
    assert plan_required_rebalance(statistics, target, WORK_BUDGET) is None
    assert plan_optional_rebalance(statistics, target, WORK_BUDGET) is None
    assert plan_reassignment(statistics, 0, WORK_BUDGET) is None
    assert not has_split_backlog(statistics, target)


def test_oversized_cells_are_split_before_nearly_empty_cells_are_merged():
    cell_sizes = [500, 2, 3000, *[50] * 197]
    target = CellCountTarget(10_000, 200)

    plan = plan_required_rebalance(make_statistics(cell_sizes), target, WORK_BUDGET)
    assert get_nonempty_fields(plan) == {"split_cells": [2, 0], "child_counts": [60, 10]}

    plan = plan_required_rebalance(make_statistics(cell_sizes), target, work_budget=1000)
    assert get_nonempty_fields(plan) == {"split_cells": [2], "child_counts": [60]}

    statistics = make_statistics(cell_sizes, split_failed={0: True, 2: True})
    plan = plan_required_rebalance(statistics, target, WORK_BUDGET)
    assert get_nonempty_fields(plan) == {"merge_cells": [1]}


def test_huge_cell_stalls_writes_unless_its_split_failed_and_it_is_unchanged():
    cell_sizes = [5000, *[25] * 200]
    target = CellCountTarget(10_000, 200)
    assert has_split_backlog(make_statistics(cell_sizes), target)
    assert not has_split_backlog(make_statistics(cell_sizes, split_failed={0: True}), target)
    updated = make_statistics(cell_sizes, split_failed={0: True}, update_counts={0: 2000})
    assert has_split_backlog(updated, target)


@pytest.mark.parametrize("target_cell_count", [50, 85, 120, 400])
def test_cell_count_reaches_target_without_overshooting(target_cell_count):
    statistics = make_statistics([80, 120] * 50)
    target = CellCountTarget(10_000, target_cell_count)
    plan = plan_optional_rebalance(statistics, target, WORK_BUDGET)
    assert 100 + (plan.child_counts - 1).sum() - len(plan.merge_cells) == target_cell_count
    # The cells with even ids are the smaller ones.
    assert (plan.merge_cells % 2 == 0).all()


@given(st.lists(st.integers(0, 3000), min_size=2, max_size=40), st.integers(1, 5000))
def test_every_plan_preserves_fixed_nlist(cell_sizes, work_budget):
    statistics = make_statistics(cell_sizes)
    target = CellCountTarget(sum(cell_sizes), len(cell_sizes), is_fixed=True)
    for plan_rebalance in (plan_required_rebalance, plan_optional_rebalance):
        plan = plan_rebalance(statistics, target, work_budget)
        if plan is not None:
            assert (plan.child_counts - 1).sum() == len(plan.merge_cells)
            assert not set(plan.split_cells) & set(plan.merge_cells)


def test_most_updated_cells_are_recentered_first():
    statistics = make_statistics([100] * 100, update_counts={3: 1, 5: 40, 7: 90})
    plan = plan_optional_rebalance(statistics, CellCountTarget(10_000, 100), WORK_BUDGET)
    assert get_nonempty_fields(plan) == {"recenter_cells": [7, 5]}


@pytest.mark.parametrize(("min_score", "expected_cells"), [(1, [2]), (0, [2, 1])])
def test_cells_above_min_score_are_reassigned_by_descending_score(min_score, expected_cells):
    statistics = make_statistics([100] * 100, reassignment_scores={1: 0.1, 2: 3})
    plan = plan_reassignment(statistics, min_score, WORK_BUDGET)
    assert get_nonempty_fields(plan) == {"reassign_cells": expected_cells}


@pytest.mark.parametrize(("min_score", "expected_cells"), [(1, [6, 4, 2]), (math.inf, [6, 4])])
def test_cells_with_stale_copy_count_are_reassigned_first(min_score, expected_cells):
    statistics = make_statistics(
        [100] * 100,
        reassignment_scores={1: 0.1, 2: 3, 6: 0.5},
        has_stale_copy_count={4: True, 6: True},
    )
    plan = plan_reassignment(statistics, min_score, WORK_BUDGET)
    assert get_nonempty_fields(plan) == {"reassign_cells": expected_cells}
    statistics.record_reassignment(plan.reassign_cells)
    assert plan_reassignment(statistics, min_score, WORK_BUDGET) is None
