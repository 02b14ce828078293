"""This module compares a result with its exact values, element by element."""

import numpy as np

from opkernels._core.dtypes import DType


def assert_within(
    result: np.ndarray, exact: np.ndarray, dtype: DType, tolerance: np.ndarray | float
) -> np.ndarray:
    """Assert that each element is within `tolerance`, and return where finite ones are expected."""
    if (result.shape, result.dtype) != (exact.shape, dtype.numpy):
        raise AssertionError(f"got {result.dtype} {result.shape}, not {dtype} {exact.shape}")
    with np.errstate(all="ignore"):
        rounded = exact.astype(dtype)
        finite = np.isfinite(rounded)
        same = (result == rounded) | (np.isnan(result) & np.isnan(rounded))
        # The tolerance is infinite where an accumulator is. If the activation then made the value
        # finite, the result must be exact.
        allowed = np.where(np.isfinite(tolerance), tolerance, 0)
        wrong = ~same & ~(finite & (np.abs(result.astype(np.float64) - exact) <= allowed))
    if wrong.any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements are wrong: at {first},"
            f" got {result[first]}, not {exact[first]}"
        )
    return finite


def rounding(exact: np.ndarray | float, dtype: DType) -> np.ndarray:
    """Return a bound on the error of rounding `exact` to `dtype`."""
    limits = dtype.limits
    return np.abs(exact) * float(limits.eps) / 2 + float(limits.smallest_subnormal)
