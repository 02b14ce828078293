"""The comparison of a result with its exact values, element by element."""

import numpy as np

from opkernels._core.dtypes import DType


def assert_within(
    result: np.ndarray, exact: np.ndarray, dtype: DType, tolerance: np.ndarray | float
) -> np.ndarray:
    """Check each element, and say which are finite."""
    if (result.shape, result.dtype) != (exact.shape, dtype.numpy):
        raise AssertionError(f"got {result.dtype} {result.shape}, not {dtype} {exact.shape}")
    with np.errstate(all="ignore"):
        rounded = exact.astype(dtype)
        finite = np.isfinite(rounded)
        same = (result == rounded) | (np.isnan(result) & np.isnan(rounded))
        # An infinite sum that the activation made finite leaves no room for error.
        room = np.where(np.isfinite(tolerance), tolerance, 0)
        wrong = ~same & ~(finite & (np.abs(result.astype(np.float64) - exact) <= room))
    if wrong.any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements are wrong: at {first},"
            f" got {result[first]}, not {exact[first]}"
        )
    return finite


def rounding(exact: np.ndarray | float, dtype: DType) -> np.ndarray:
    """How far rounding to `dtype` may move a value."""
    limits = dtype.limits
    return np.abs(exact) * float(limits.eps) / 2 + float(limits.smallest_subnormal)
