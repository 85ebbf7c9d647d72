"""Validation and conversion of scalars and vectors.

Every function raises `InvalidInputError` with the argument's `name` and, for an array, the row.
No function modifies a caller's array.
"""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardivf.errors import InvalidInputError
from shardivf.model.formatting import format_value
from shardivf.model.limits import MAX_DIM, MAX_NORM
from shardivf.model.values import convert_value, is_arrow_scalar

METRICS = ("l2", "cosine", "ip")
CODECS = ("sq", "flat", "pq")

_REAL_TYPES = (float, numbers.Real)  # Testing for `float` first avoids the slow abstract class.
_FLOAT32 = np.dtype(np.float32)
# A float32 squared norm below this value proves that the norm is within `MAX_NORM`.
_SAFE_SQUARED_NORM = MAX_NORM**2 / 2
# The relative amount by which a norm may exceed `MAX_NORM` because of float32 rounding.
_NORM_TOLERANCE = 1e-6
# Python integers are clamped to this magnitude, so that converting them to float cannot overflow.
_MAX_CONVERTIBLE_INTEGER = 2**1000
# The same bound for the elements of an object array.
_MAX_CONVERTIBLE_ELEMENT = 1e300


class LazySequence:
    """A list whose elements are converted during iteration.

    A server passes packed metadata and filters to the validators in this form, so that only one
    element at a time exists in unpacked form.
    """

    def __init__(self, elements: Sequence[Any], convert: Callable[[Any], Any]) -> None:
        self._elements = elements
        self._convert = convert

    def __len__(self) -> int:
        return len(self._elements)

    def __iter__(self) -> Iterator[Any]:
        return map(self._convert, self._elements)


def validate_integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an `int`, if it is an integer within the inclusive bounds."""
    is_integer = type(value) is int or (
        isinstance(value, numbers.Integral) and not isinstance(value, bool | np.timedelta64)
    )
    if not is_integer or value < minimum or (maximum is not None and value > maximum):
        bounds = f"of {minimum} or more" if maximum is None else f"from {minimum} to {maximum:,}"
        raise InvalidInputError(f"{name} must be an integer {bounds}, not {format_value(value)}")
    return int(value)


def validate_float(name: str, value: Any) -> float:
    """Return `value` as a `float`. Infinities are accepted, and NaN is not."""
    if not isinstance(value, _REAL_TYPES) or isinstance(value, bool) or value != value:
        raise InvalidInputError(f"{name} must be a number, not {format_value(value)}")
    if isinstance(value, int):
        return float(max(-_MAX_CONVERTIBLE_INTEGER, min(value, _MAX_CONVERTIBLE_INTEGER)))
    return float(value)


def validate_recall(value: Any) -> float:
    """Return `value` as a recall target in the interval (0, 1]."""
    recall = validate_float("recall", value)
    if not 0 < recall <= 1:
        raise InvalidInputError(
            "recall must be a fraction above 0 and at most 1, such as 0.95, "
            f"not {format_value(value)}"
        )
    return recall


def validate_boolean(name: str, value: Any) -> bool:
    """Return `value` as a `bool`, if it is a Python or NumPy boolean."""
    if type(value) is bool:
        return value
    if not isinstance(value, np.bool_):
        raise InvalidInputError(f"{name} must be True or False, not {format_value(value)}")
    return bool(value)


def convert_to_real_array(vectors: Any, name: str) -> NDArray[Any]:
    """Return one vector or a matrix as an array of any real dtype, without a copy if possible."""
    if type(vectors) is np.ndarray and vectors.dtype.kind == "f":
        array = vectors
    else:
        array = _read_real_numbers(vectors, name)
    if array.ndim not in (1, 2):
        raise InvalidInputError(
            f"{name} must be one vector or a matrix with one vector per row, "
            f"not of shape {array.shape}"
        )
    return array


def _read_real_numbers(vectors: Any, name: str) -> NDArray[Any]:
    try:
        vectors = _unwrap_vectors(vectors, name)
        array = convert_to_unmasked_array(vectors, name)
        if array.dtype.kind == "O" and array.ndim:  # For example, a column of arrays.
            vectors = _unwrap_vectors(array.tolist(), name)
            array = np.asarray(vectors)
    except InvalidInputError:
        raise
    except Exception as error:
        message = _describe_invalid_row(vectors, name)
        raise InvalidInputError(message or f"{name} cannot be read as numbers: {error}") from None
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.kind != "O" or not all(map(_is_real_number, array.flat)):
        message = _describe_invalid_row(vectors, name)
        raise InvalidInputError(
            message or f"{name} must be real numbers, not {format_value(vectors)}"
        )
    return np.clip(array, -_MAX_CONVERTIBLE_ELEMENT, _MAX_CONVERTIBLE_ELEMENT).astype(np.float64)


def _unwrap_vectors(vectors: Any, name: str) -> Any:
    """Unwrap Arrow scalars. Raise if `np.asarray` would read a mapping's keys or drop a mask."""
    if not isinstance(vectors, list | tuple):
        return _unwrap_vector(vectors, name)
    if (
        not vectors
        or isinstance(vectors[0], numbers.Real)
        or set(map(type, vectors)) <= {list, tuple, np.ndarray}
    ):
        return vectors
    for row, vector in enumerate(vectors):
        if np.ma.is_masked(vector):
            raise InvalidInputError(f"row {row} of {name} has a masked value")
    return [_unwrap_vector(vector, f"row {row} of {name}") for row, vector in enumerate(vectors)]


def _unwrap_vector(vector: Any, name: str) -> Any:
    if is_arrow_scalar(vector):
        vector = convert_value(vector)
    if isinstance(vector, Mapping):
        raise InvalidInputError(
            f"{name} must be real numbers, not a mapping: {format_value(vector)}"
        )
    return vector


def _is_real_number(value: Any) -> bool:
    # NumPy registers timedelta64, and therefore its NaT, as an integer type.
    return isinstance(value, numbers.Real) and not isinstance(value, np.timedelta64)


def _has_elements(value: Any) -> bool:
    """Return whether `value` is a list, a tuple or an array with one or more dimensions."""
    return isinstance(value, list | tuple | np.ndarray) and np.iterable(value)


def _describe_invalid_row(vectors: Any, name: str) -> str | None:
    """Return an error message for the first row that is not a vector with row 0's dimension.

    Return None if `vectors` has no rows, or if no single row explains the failure.
    """
    if not _has_elements(vectors):
        return None
    for row, vector in enumerate(vectors):
        if not _has_elements(vector) and isinstance(vectors[0], numbers.Real):
            return None
        if not _has_elements(vector) or not all(map(_is_real_number, vector)):
            return f"row {row} of {name} is not a vector of real numbers: {format_value(vector)}"
        if len(vector) != len(vectors[0]):
            return (
                f"row {row} of {name} has {len(vector)} dimensions, but row 0 has {len(vectors[0])}"
            )
    return None


def convert_to_unmasked_array(values: Any, name: str) -> NDArray[Any]:
    """Return `np.asarray(values)`, unless `values` is a masked array with a masked element."""
    if isinstance(values, np.ndarray) and np.any(mask := getattr(values, "mask", False)):
        row = np.argwhere(np.atleast_1d(mask))[0, 0]
        raise InvalidInputError(f"row {row} of {name} has a masked value")
    return np.asarray(values)


def convert_to_float32(matrix: NDArray[Any]) -> NDArray[np.float32]:
    """Return `matrix` as an aligned, C-contiguous float32 array, without a copy if it is one."""
    flags = matrix.flags
    if matrix.dtype == _FLOAT32 and flags.c_contiguous and flags.aligned:
        return matrix
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(matrix, np.float32, order="C")


def validate_vectors(
    matrix: NDArray[Any], metric: str, name: str, first_row: int = 0
) -> NDArray[np.float32]:
    """Return `matrix` as float32, if every row is a valid vector under `metric`.

    Error messages number the rows from `first_row`.
    """
    shape = matrix.shape
    if len(shape) != 2 or not 1 <= shape[1] <= MAX_DIM:
        raise InvalidInputError(
            f"row {first_row} of {name} has {shape[-1]:,} dimensions; it must have 1 to {MAX_DIM:,}"
        )
    vectors = convert_to_float32(matrix)
    # For a single query, `vdot` is several times faster than the general check below.
    if shape[0] == 1 and 0 < float(np.vdot(vectors, vectors)) < _SAFE_SQUARED_NORM:
        return vectors
    squared_norms = np.einsum("ij,ij->i", vectors, vectors)
    needs_exact_check = ~(squared_norms < _SAFE_SQUARED_NORM)  # This includes NaN.
    if metric == "cosine":
        needs_exact_check |= squared_norms == 0
    for row in np.flatnonzero(needs_exact_check):
        if not np.isfinite(matrix[row]).all():
            problem = "contains NaN or infinity"
        elif np.linalg.norm(vectors[row].astype(np.float64)) > MAX_NORM * (1 + _NORM_TOLERANCE):
            problem = f"has a norm above {MAX_NORM:g}; scale the data down"
        elif not vectors[row].any():
            problem = "is a zero vector, which has no cosine distance"
        else:
            continue
        raise InvalidInputError(f"row {first_row + row} of {name} {problem}")
    return vectors


def validate_dimension(actual_dim: int, index_dim: int | None, name: str) -> None:
    """Raise if the index has a fixed dimension, `index_dim`, that differs from `actual_dim`."""
    if index_dim is not None and actual_dim != index_dim:
        raise InvalidInputError(
            f"row 0 of {name} has {actual_dim} dimensions, but the index has {index_dim}"
        )
