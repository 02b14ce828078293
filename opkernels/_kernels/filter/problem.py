"""A filter correlates every channel of an array with the same weights, in one pass or several.

Kernels see the array as (outer, z, y, x, inner). Either one pass has a window on any of z, y and x,
or each pass runs along one of them, in that order.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkernels._core import kernel
from opkernels._core.dtypes import ALL_FLOATS, BOOL, FLOAT32, FLOAT64, INTEGERS, DType
from opkernels._core.geometry import Axis, Pair
from opkernels._core.tensor import Shape, TensorSpec

DTYPES = (*ALL_FLOATS, *INTEGERS, BOOL)
CHUNK = 64  # A float32 sum is split into runs of this many terms, to limit its rounding error.
MAX_FLOAT32_TAPS = 4096  # A longer sum is float64.


class Terms(NamedTuple):
    """An output is the sum of `weights` × (x[places] + `signs` × x[mirrors]), in this order.

    Places are (terms, 3), from the window's corner. Only a problem that `is_strict` has signs.
    """

    places: np.ndarray
    weights: np.ndarray
    mirrors: np.ndarray
    signs: np.ndarray


class Pass(NamedTuple):
    """A pass has a number of `taps` and a `padding`, which may be negative, for each of `axes`."""

    axes: Shape
    taps: Shape
    padding: tuple[Pair, ...]
    border: str  # With "zeros", the padding holds the problem's `fill`.
    values: bytes = b""  # the weights in float64; none for a box, whose weights are all 1
    divisor: int = 1

    @property
    def is_box(self) -> bool:
        return not self.values

    @property
    def weights(self) -> np.ndarray:
        return np.ones(self.taps) if self.is_box else np.frombuffer(self.values).reshape(self.taps)


class Settings(NamedTuple):
    dtype: DType  # of the result
    fill: float = 0.0
    delta: float = 0.0  # This is added to the result.
    # An integer result is rounded to the nearest and saturated, as in OpenCV. If this is set, it is
    # truncated and wrapped round after each pass instead, as in SciPy.
    truncates: bool = False
    skips_zeros: bool = False  # If so, a weight of 0 ignores NaN and Inf.
    # If so, sums are float64 and each pass is rounded to the result's dtype, as in SciPy.
    is_wide: bool = False
    method: str = "auto"  # "direct" forbids FFT, and "fft" lets it spread its errors.
    peak: float = math.inf  # No input is larger than this, whatever its dtype allows.


@dataclass(frozen=True)
class Problem(kernel.Problem):
    source: TensorSpec
    result: TensorSpec
    outer: int
    sizes: Shape  # z, y and x
    inner: int
    passes: tuple[Pass, ...]
    settings: Settings

    @property
    def sources(self) -> tuple[TensorSpec]:
        return (self.source,)

    @property
    def dst(self) -> TensorSpec:
        return self.result

    @functools.cached_property
    def axes(self) -> tuple[Axis, ...]:
        axes = list(map(Axis, self.sizes))
        for each in self.passes:
            for i, taps, padding in zip(*each[:3], strict=True):
                axes[i] = Axis(self.sizes[i], taps, 1, 1, *padding)
        return tuple(axes)

    @property
    def borders(self) -> tuple[str, ...]:
        given = {i: each.border for each in self.passes for i in each.axes}
        return tuple(given.get(i, "zeros") for i in range(3))

    @property
    def outputs_count(self) -> int:
        return math.prod(self.result.shape)

    @functools.cached_property
    def has_whole_weights(self) -> bool:
        return all(each.is_box or is_whole(each.weights) for each in self.passes)

    @functools.cached_property
    def has_whole_sums(self) -> bool:
        """Return whether every sum is a whole number, apart from the passes' divisors."""
        return (
            not self.source.dtype.is_float
            and self.has_whole_weights
            and is_whole(self.settings.fill)
        )

    @property
    def truncates(self) -> bool:
        return self.settings.truncates and not self.result.dtype.is_float

    @property
    def is_strict(self) -> bool:
        """Return whether the sums follow SciPy's own order, with no fused multiply-add.

        Truncation turns the last bit of 99.999… into a whole step, so nothing else gives its bytes.
        """
        return self.truncates and not self.has_whole_sums

    @property
    def rounds_between(self) -> bool:
        """Return whether each pass rounds. Whole numbers wrap alike if only the last does."""
        divides = any(each.divisor > 1 for each in self.passes)
        if self.result.dtype.is_float:
            return self.settings.is_wide and self.result.dtype != FLOAT64
        return self.truncates and (self.is_strict or divides or self.result.dtype == BOOL)

    @functools.cached_property
    def bound(self) -> float:
        """Return a bound on the size of every sum."""
        dtype, settings = self.source.dtype, self.settings
        limit = 1 if dtype == BOOL else max(-float(dtype.limits.min), float(dtype.limits.max))
        most = bound = max(min(limit, settings.peak), abs(settings.fill))
        for each in self.passes:
            most = max(most, total := bound * float(np.abs(each.weights).sum()))
            bound = max(total / each.divisor, abs(settings.fill))
        return most

    @functools.cached_property
    def accumulator(self) -> DType:
        src, dst = self.source.dtype, self.result.dtype
        is_wide = any(d == FLOAT64 or (d.kind in "iu" and d.itemsize > 2) for d in (src, dst))
        is_long = any(math.prod(each.taps) > MAX_FLOAT32_TAPS for each in self.passes)
        is_inexact = self.has_whole_sums and self.bound >= 2**24 and self.settings.truncates
        return FLOAT64 if is_wide or is_long or is_inexact or self.rounds_between else FLOAT32

    @property
    def headroom(self) -> float:
        """Return the power of two that scales the inputs, so that a box's sum cannot overflow."""
        most = max(each.divisor for each in self.passes)
        may_overflow = self.source.dtype.is_float and self.accumulator == FLOAT32
        return 2.0 ** -(most - 1).bit_length() if may_overflow else 1.0

    def terms(self, each: Pass) -> Terms:
        weights = each.weights.ravel()
        order = np.flatnonzero(weights) if self.settings.skips_zeros else np.arange(len(weights))
        mirrors, signs = order, np.zeros(len(order))
        if self.is_strict and not self.settings.skips_zeros:
            order, mirrors, signs = _in_scipys_order(weights)

        def places(taps: np.ndarray) -> np.ndarray:
            found = np.zeros((len(taps), 3), np.int64)
            found[:, each.axes] = np.transpose(np.unravel_index(taps, each.taps))
            return found

        return Terms(places(order), weights[order], places(mirrors), signs)


def is_whole(values: Any) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.all(np.mod(values, 1) == 0))


def _in_scipys_order(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """SciPy folds a symmetric or antisymmetric line, and starts any other at its last tap."""
    half, last = len(weights) // 2, len(weights) - 1
    for sign in (1, -1) if len(weights) % 2 else ():
        if (np.abs(weights[:half] - sign * weights[:half:-1]) <= np.finfo(float).eps).all():
            order = np.roll(np.arange(half + 1), 1)
            return order, last - order, sign * (order != half) * 1.0
    order = np.roll(np.arange(len(weights)), 1)
    return order, order, np.zeros(len(order))


class Filter(kernel.Kernel):
    """This is the base class of the filter kernels. `tile` is their rows and their columns."""

    family, dtypes = "filter", DTYPES
    transforms = False  # whether it is an FFT

    def why_unsupported(self, problem: Any, traits: Any) -> str | None:
        if max(axis.size + max(axis.before, 0) + axis.taps for axis in problem.axes) >= 2**31:
            return "each axis must be shorter than 2**31, with its padding"
        if problem.accumulator == FLOAT64 and not getattr(traits, "has_float64", True):
            return "it needs float64, which the device lacks"
        return super().why_unsupported(problem, traits)
