"""Growth, concatenation and deduplication of NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# An array with dtype object, whose elements are Python values such as strings or dicts.
ObjectArray = NDArray[np.object_]

NO_ROWS: NDArray[np.int32] = np.empty(0, np.int32)


def grow_array(array: NDArray[Any], min_length: int, fill_value: int = -1) -> NDArray[Any]:
    """Return `array` if it has `min_length` rows, and otherwise a copy padded with `fill_value`.

    A copy is at least 1.5 times as long as `array`, so repeated growth takes amortized linear time.
    """
    if len(array) >= min_length:
        return array
    new_length = max(min_length, len(array) * 3 // 2)
    new_array = np.full((new_length, *array.shape[1:]), fill_value, array.dtype)
    new_array[: len(array)] = array
    return new_array


def concatenate_columns[Columns: tuple[Any, ...]](parts: Sequence[Columns]) -> Columns:
    """Concatenate one or more named tuples of arrays, field by field."""
    if len(parts) == 1:
        return parts[0]
    columns = map(np.concatenate, zip(*parts, strict=True))
    return type(parts[0])(*columns)


def deduplicate_sorted(values: NDArray[Any]) -> NDArray[Any]:
    """Return the ascending `values` without duplicates. The result may be `values` itself."""
    is_duplicate = values[1:] == values[:-1]
    if not np.count_nonzero(is_duplicate):
        return values
    return values[np.append(True, ~is_duplicate)]


def find_unique_rows(vectors: NDArray[Any]) -> list[int]:
    """Return the index of the last occurrence of each bytewise distinct row of `vectors`."""
    index_by_content = {vector.tobytes(): index for index, vector in enumerate(vectors)}
    return list(index_by_content.values())
