"""The choice of `copies` and `nlist` from measured search costs."""

import pytest

from shardivf.ivf.cost_model import SearchCost, choose_copies, choose_nlist_factor
from shardivf.ivf.rebalance_policy import MAX_NLIST_FACTOR


@pytest.mark.parametrize(
    ("entry_counts", "current_copies", "expected_copies"),
    [
        ([9000, 3000, 2900], 1, 2),
        ([9000, 8500], 1, 1),
        ([900, 300], 1, 1),
        ([9000, 9500], 3, 1),
        ([9000, 7900], 1, 1),
    ],
)
def test_extra_copy_is_chosen_only_for_significant_gain(
    entry_counts, current_copies, expected_copies
):
    costs = [SearchCost(entry_count, 0, 0) for entry_count in entry_counts]
    assert choose_copies(costs, current_copies) == expected_copies


def test_nlist_grows_only_if_scanning_dominates_cost_and_more_cells_reduce_it():
    def choose_factor(entry_count, row_count, nlist):
        cost = SearchCost(entry_count, entry_count * nlist / row_count, 0)
        return choose_nlist_factor(cost, row_count, nlist, current_factor=4.0)

    assert choose_factor(entry_count=9000, row_count=10**6, nlist=4000) > MAX_NLIST_FACTOR / 2
    assert choose_factor(entry_count=200, row_count=60_000, nlist=980) <= 4
    assert choose_factor(entry_count=500_000, row_count=10**6, nlist=4000) <= 4


def test_smaller_gain_justifies_larger_nlist_when_retraining_is_due():
    # This cost was measured on minilm-384 after a sliding-window workload.
    cost = SearchCost(7734, 29.4, 1407)
    assert choose_nlist_factor(cost, 200_000, 1597, 4.0) == 4
    assert choose_nlist_factor(cost, 200_000, 1597, 4.0, is_retraining_due=True) > 10
