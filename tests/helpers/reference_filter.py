"""A reference implementation of the `where` filter language, in plain Python."""

import operator

COMPARISON_OPERATORS = {
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}
# The value of a field that a record does not have.
ABSENT = object()


def get_comparison_type(value):
    """Return the type under which `value` is compared. Integers compare with floats, not bools."""
    return float if type(value) is int else type(value)


def is_comparable(left, right):
    return get_comparison_type(left) is get_comparison_type(right)


def wrap_in_list(value):
    return value if type(value) is list else [value]


def evaluate_condition(value, condition):
    """Return whether a field with one `value`, which may be `ABSENT`, satisfies `condition`."""
    return evaluate_condition_on_values([] if value is ABSENT else [value], condition)


def evaluate_condition_on_values(values, condition):
    """Return whether a field satisfies `condition`, which is a scalar or a dict of operators.

    A field has several `values` if its path leads through a list, and none if it is missing.
    """
    if isinstance(condition, dict):
        return all(evaluate_operator(values, name, operand) for name, operand in condition.items())
    elements = [element for value in values for element in wrap_in_list(value)]
    return any(is_comparable(element, condition) and element == condition for element in elements)


def evaluate_operator(values, name, operand):
    match name:
        case "$eq":
            return evaluate_condition_on_values(values, operand)
        case "$ne" | "$not":
            return not evaluate_condition_on_values(values, operand)
        case "$in":
            return any(evaluate_condition_on_values(values, element) for element in operand)
        case "$nin":
            return not evaluate_operator(values, "$in", operand)
        case "$exists":
            return bool(values) == operand
        case _:
            compare = COMPARISON_OPERATORS[name]
            return any(
                is_comparable(value, operand) and compare(value, operand) for value in values
            )


def find_path_values(value, segments):
    """Return every value at the key path `segments`, which descends into all elements of a list."""
    if not segments:
        return [value]
    if type(value) is list:
        return [match for element in value for match in find_path_values(element, segments)]
    if type(value) is dict and segments[0] in value:
        return find_path_values(value[segments[0]], segments[1:])
    return []


def evaluate_filter(where, metadata):
    """Return whether a record with `metadata` matches the filter `where`."""
    return all(evaluate_clause(key, operand, metadata) for key, operand in where.items())


def evaluate_clause(key, operand, metadata):
    match key:
        case "$and":
            return all(evaluate_filter(where, metadata) for where in wrap_in_list(operand))
        case "$or":
            return any(evaluate_filter(where, metadata) for where in wrap_in_list(operand))
        case "$not":
            return not evaluate_clause("$and", operand, metadata)
        case _ if key in metadata:
            return evaluate_condition_on_values([metadata[key]], operand)
        case _:
            return evaluate_condition_on_values(find_path_values(metadata, key.split(".")), operand)
