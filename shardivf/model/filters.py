"""The syntax tree of a `where` filter, and the parser that builds it from a packed filter.

`filter_validation.pack_filter` produces the packed form, which is what requests contain.
"""

from typing import Any, NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray

# The name under which a filter refers to a record's id.
ID_FIELD = "$id"
# For each comparison operator, the minimum and maximum sign of (value - operand) that matches.
COMPARISON_SIGNS = {"$lt": (-1, -1), "$lte": (-1, 0), "$gte": (0, 1), "$gt": (1, 1)}


class In(NamedTuple):
    """The field, or one of its elements, equals an element of the msgpack array `operands`."""

    field: str
    operands: NDArray[np.uint8]


class Comparison(NamedTuple):
    """The sign of (field - operand) is from `min_sign` to `max_sign`.

    `operands` is a msgpack array with one element.
    """

    field: str
    operands: NDArray[np.uint8]
    min_sign: int
    max_sign: int


class Exists(NamedTuple):
    """The record has the field."""

    field: str


class Not(NamedTuple):
    """The record does not match `operand`."""

    operand: Predicate


class And(NamedTuple):
    """The record matches all `clauses`."""

    clauses: list[Predicate]


class Or(NamedTuple):
    """The record matches at least one of `clauses`."""

    clauses: list[Predicate]


Predicate = In | Comparison | Exists | Not | And | Or


def parse_filter(packed_filter: bytes) -> Predicate:
    """Return the syntax tree of a result of `pack_filter`. The input is not validated again."""
    return _parse_clauses(msgpack.unpackb(packed_filter))


def get_field_names(predicate: Predicate) -> set[str]:
    """Return the names of all fields that `predicate` reads."""
    if isinstance(predicate, And | Or):
        return set().union(*map(get_field_names, predicate.clauses))
    if isinstance(predicate, Not):
        return get_field_names(predicate.operand)
    return {predicate.field}


def _create_conjunction(clauses: list[Predicate]) -> Predicate:
    return clauses[0] if len(clauses) == 1 else And(clauses)


def _parse_clauses(where: dict[str, Any]) -> Predicate:
    return _create_conjunction([_parse_clause(key, value) for key, value in where.items()])


def _parse_clause(key: str, value: Any) -> Predicate:
    if key == "$and":
        return And([_parse_clauses(where) for where in value])
    if key == "$or":
        return Or([_parse_clauses(where) for where in value])
    if key == "$not":
        return Not(_parse_clauses(value))
    return _create_conjunction(
        [_parse_condition(key, operator, operand) for operator, operand in value.items()]
    )


def _parse_condition(field: str, operator: str, operand: Any) -> Predicate:
    if operator == "$not":
        return Not(_parse_clause(field, operand))
    if operator == "$exists":
        return Exists(field) if operand else Not(Exists(field))
    operand_list = operand if operator in ("$in", "$nin") else [operand]
    operands = np.frombuffer(msgpack.packb(operand_list), np.uint8)
    if operator in COMPARISON_SIGNS:
        return Comparison(field, operands, *COMPARISON_SIGNS[operator])
    if operator in ("$eq", "$in"):
        return In(field, operands)
    return Not(In(field, operands))
