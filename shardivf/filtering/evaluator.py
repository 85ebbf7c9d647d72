"""Evaluation of a predicate over field indexes."""

from functools import partial
from typing import NamedTuple

import numpy as np

from shardivf.common.arrays import deduplicate_sorted
from shardivf.common.read_budget import ReadBudget
from shardivf.filtering.field_cache import FieldCache
from shardivf.filtering.field_index import SECONDS_PER_CALL, SECONDS_PER_TEST, FieldIndex
from shardivf.filtering.match_set import MatchSet
from shardivf.model.filters import And, Comparison, Exists, In, Not, Or, Predicate
from shardivf.storage.row_table import RowTable
from shardivf_workers.kernels.runtime.array_types import BoolArray, Int32Array, ReadOnlyBytes
from shardivf_workers.kernels.storage import columns

# Postings select the rows to test only if the table has at least this many rows per posting.
# Otherwise it is faster to test every row.
MIN_ROWS_PER_POSTING = 8


class _IndexedClause(NamedTuple):
    """An `In` clause, whose postings give a superset of its matches."""

    field: FieldIndex
    operands: ReadOnlyBytes
    posting_count: int


def _count_postings(clauses: list[_IndexedClause]) -> int:
    return sum([clause.posting_count for clause in clauses])


class FilterEvaluator:
    """Tests rows of `table`, which must not change during a call. It is not thread-safe.

    The caller must call `field_cache.evict_fields` after each filter. Both public methods charge
    `budget` before they do the work, and so may raise `ReadTooLongError`.
    """

    def __init__(self, table: RowTable, field_cache: FieldCache) -> None:
        self.field_cache = field_cache
        self._table = table

    def find_matches(self, predicate: Predicate, budget: ReadBudget) -> MatchSet:
        """Evaluate `predicate` over the entire table."""
        candidate_rows = self._find_candidate_rows(predicate, budget)
        matching_rows = self.filter_rows(predicate, candidate_rows, budget)
        return MatchSet(predicate, matching_rows, len(candidate_rows), self._table)

    def filter_rows(self, predicate: Predicate, rows: Int32Array, budget: ReadBudget) -> Int32Array:
        """Return those of `rows` that are live and match `predicate`, in the same order."""
        rows = rows[self._evaluate_predicate(predicate, rows, budget)]
        return rows[self._table.columns.ids[rows] >= 0]

    def _find_candidate_rows(self, predicate: Predicate, budget: ReadBudget) -> Int32Array:
        """Return distinct ascending rows that include every match."""
        row_limit = self._table.row_limit
        clauses = self._choose_indexed_clauses(predicate, budget)
        if clauses is None or _count_postings(clauses) * MIN_ROWS_PER_POSTING > row_limit:
            budget.charge_seconds(row_limit * SECONDS_PER_TEST)
            return np.arange(row_limit, dtype=np.int32)
        parts = [
            clause.field.get_candidate_rows(clause.operands, clause.posting_count)
            for clause in clauses
        ]
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
        rows.sort()
        return deduplicate_sorted(rows)

    def _choose_indexed_clauses(
        self, predicate: Predicate, budget: ReadBudget
    ) -> list[_IndexedClause] | None:
        """Return the clauses with the fewest postings that together include every match.

        The result is None if there are no such clauses, and is never empty.
        """
        if type(predicate) is In:
            field = self.field_cache.get_field(predicate.field, budget)
            posting_count = field.estimate_cardinality(predicate.operands, budget)
            return [_IndexedClause(field, predicate.operands, posting_count)]
        if not isinstance(predicate, And | Or):
            return None
        choices = [self._choose_indexed_clauses(clause, budget) for clause in predicate.clauses]
        indexed_choices = [choice for choice in choices if choice]
        if not indexed_choices:
            return None
        if type(predicate) is And:
            return min(indexed_choices, key=_count_postings)
        if len(indexed_choices) < len(choices):
            return None
        return [clause for choice in indexed_choices for clause in choice]

    def _evaluate_predicate(
        self, predicate: Predicate, rows: Int32Array, budget: ReadBudget
    ) -> BoolArray:
        """Return whether each row matches. The result for a free row is unspecified."""
        if isinstance(predicate, Not):
            return ~self._evaluate_predicate(predicate.operand, rows, budget)
        if isinstance(predicate, And | Or):
            combine = np.logical_and if type(predicate) is And else np.logical_or
            is_match = self._evaluate_predicate(predicate.clauses[0], rows, budget)
            for clause in predicate.clauses[1:]:
                combine(is_match, self._evaluate_predicate(clause, rows, budget), out=is_match)
            return is_match
        field = self.field_cache.get_field(predicate.field, budget)
        budget.charge_seconds(SECONDS_PER_CALL + len(rows) * SECONDS_PER_TEST)
        if isinstance(predicate, Exists):
            return field.has_values(rows)
        return field.evaluate_condition(rows, partial(_evaluate_on_column, predicate), budget)


def _evaluate_on_column(
    predicate: In | Comparison, column: columns.Column, indices: Int32Array, is_match: BoolArray
) -> None:
    if isinstance(predicate, Comparison):
        columns.evaluate_comparison(
            column, indices, predicate.operands, predicate.min_sign, predicate.max_sign, is_match
        )
    else:
        columns.evaluate_membership(column, indices, predicate.operands, is_match)
