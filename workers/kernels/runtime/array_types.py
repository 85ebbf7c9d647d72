"""Annotations for C-contiguous arrays. Each carries the Numba type that `jit` compiles for."""

from collections.abc import Callable
from typing import Annotated, Any, cast

import numpy as np
from numba import types
from numpy.typing import NDArray

# An `Array` has one dimension, a `Matrix` has two, and a `Tensor` has three.
Float32Array = Annotated[NDArray[np.float32], types.float32[::1]]
Float32Matrix = Annotated[NDArray[np.float32], types.float32[:, ::1]]
Float64Array = Annotated[NDArray[np.float64], types.float64[::1]]
Float64Matrix = Annotated[NDArray[np.float64], types.float64[:, ::1]]
Float64Tensor = Annotated[NDArray[np.float64], types.float64[:, :, ::1]]
Int32Array = Annotated[NDArray[np.int32], types.int32[::1]]
Int32Matrix = Annotated[NDArray[np.int32], types.int32[:, ::1]]
Int32Tensor = Annotated[NDArray[np.int32], types.int32[:, :, ::1]]
Int64Array = Annotated[NDArray[np.int64], types.int64[::1]]
Int64Matrix = Annotated[NDArray[np.int64], types.int64[:, ::1]]
Int64Tensor = Annotated[NDArray[np.int64], types.int64[:, :, ::1]]
BoolArray = Annotated[NDArray[np.bool_], types.boolean[::1]]
BoolMatrix = Annotated[NDArray[np.bool_], types.boolean[:, ::1]]
Bitmap = Annotated[NDArray[np.uint8], types.uint8[::1]]

# These accept read-only arrays as well as writable ones, so a user's array needs no copy.
ReadOnlyVectors = Annotated[NDArray[np.float32], types.Array(types.float32, 2, "C", readonly=True)]
ReadOnlyIds = Annotated[NDArray[np.int64], types.Array(types.int64, 1, "C", readonly=True)]
ReadOnlyBytes = Annotated[NDArray[np.uint8], types.Array(types.uint8, 1, "C", readonly=True)]

# Integer casts for kernels. An unsigned index skips Numba's wraparound test for negative values.
to_int64 = cast(Callable[[Any], int], np.int64)
to_uint32 = cast(Callable[[Any], int], np.uint32)
