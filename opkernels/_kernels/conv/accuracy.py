"""This module asserts that a convolution's result meets the documented accuracy."""

import dataclasses
import functools

import numpy as np

from opkernels._core import activations
from opkernels._core.activations import Activation
from opkernels._core.compare import assert_within
from opkernels._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from opkernels._core.geometry import bordered
from opkernels._core.integers import ceil_div
from opkernels._core.maps import LAYOUTS_BY_RANK
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.conv import reference
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._runtime.arrays import to_host

# Each pair bounds the relative L2 error: first of direct summation, then of Winograd and FFT.
BOUNDS = {
    FLOAT64: (1e-14, 1e-13),
    FLOAT32: (3e-6, 1e-5),
    FLOAT16: (1e-3, 4e-3),
    BFLOAT16: (4e-3, 4e-3),
}
# One element may be off by this many times the bound, relative to its own sum of magnitudes.
WORST_ELEMENT = 2
SAMPLED_INPUTS = 2_000_000
FEW_RESULTS = 256  # The norm of fewer results than this is too noisy to measure against.


def bound_for(p: Problem, kernel: str | None) -> tuple[float, bool]:
    """Return the relative L2 error that a kernel may have, and whether it transforms whole tiles.

    If `kernel` is None, return the loosest bound of any kernel that could run the problem.
    """
    may_tile = p.taps > 1 and p.as_planes().has_phases
    tiled = may_tile if kernel is None else kernel.startswith(("winograd", "fft"))
    if p.quantised:
        return 0, False
    counted_as = FLOAT16 if p.precision == "fast" and p.dtype == FLOAT32 else p.dtype
    return BOUNDS[counted_as][tiled], tiled


def assert_conv_close(
    result: Array,
    src: Array,
    param: Param,
    residual: Array = None,
    *,
    cancelling: bool = False,
    kernel: str | None = None,
) -> float:
    """Check a convolution against the float64 reference, and return its relative L2 error.

    `kernel` is the `plan.kernel` that made the result. The error must be at most 3e-6 of the norm
    before the activation, or 1e-3 for float16 and for precision="fast". Winograd and FFT may have
    1e-5 and 4e-3, and so may an unnamed kernel on a problem that they could take. bfloat16 may have
    4e-3, float64 1e-14 (or 1e-13), and uint8 is exact.

    With `cancelling`, as for an edge filter on a photograph, or with only a few results, the norm
    is that of conv(|src|, |weight|) + |bias|. No single element may be off by more than twice the
    bound times that sum (for Winograd and FFT, the largest such sum in its image and channel), and
    NaN and Inf must be where the reference has them.

    >>> from opkernels import conv2d
    >>> x, param = np.ones((1, 1, 4, 4), np.float32), Param(np.ones((1, 1, 3, 3)))
    >>> assert_conv_close(conv2d.op(x, param), x, param)
    0.0
    """
    result, src = to_host(result), to_host(src)
    residual = None if residual is None else to_host(residual)
    p = param._problem(TensorSpec.of(src))
    if param.quant:
        exact = reference.convolve_bytes(p, src, param, residual)
        assert_within(result, exact, p.dtype, 0)
        return 0.0
    bound, tiled = bound_for(p, kernel)
    bare, added = dataclasses.replace(p, activation=None), np.zeros(())
    if p.residual_last and residual is not None:
        residual, added = None, residual.astype(float)
    before = reference.convolve(bare, src, param.weight, param.bias, None, residual)
    sizes = [
        None if a is None else np.abs(a) for a in (src, param.weight, param.bias, None, residual)
    ]
    worst = magnitude = reference.convolve(bare, *sizes)  # type: ignore[arg-type]
    if tiled:  # A transform shares its rounding errors among the pixels of a tile.
        pixels = tuple(i for i, axis in enumerate(p.layout) if axis in "DHW")
        worst = magnitude.max(pixels, keepdims=True, initial=0, where=np.isfinite(magnitude))
        # Where NaN or Inf reaches every window but those wholly in the padding, the maximum is 0.
        # The scale then comes from the finite inputs alone.
        if not (worst.all() or np.isfinite(src).all()):
            finite_src = np.nan_to_num(np.abs(src.astype(float)), posinf=0)
            plain = reference.convolve(bare, finite_src, *sizes[1:])  # type: ignore[arg-type]
            worst = np.where(worst == 0, plain.max(pixels, keepdims=True, initial=0), worst)

    slope = None if param.slope is None else reference.along_channels(p, param.slope)
    margin = WORST_ELEMENT * bound * worst
    exact, gain, finite = assert_activated(
        result, p.dtype, p.activation, slope, before, margin, bound, added
    )

    # Errors are measured relative to the activation's input, or to its output if that is larger.
    finite &= np.isfinite(before)
    scale = magnitude if cancelling or np.count_nonzero(finite) < FEW_RESULTS else np.abs(before)
    exact, gain = exact[finite], gain[finite]
    errors, scale = (result[finite] - exact) / gain, np.maximum(scale[finite], np.abs(exact) / gain)
    error, norm = (np.sqrt(np.square(a).sum()) for a in (errors, scale))
    if norm and error > bound * norm + float(p.dtype.limits.smallest_subnormal) * errors.size**0.5:
        raise AssertionError(f"the relative L2 error is {error / norm:.3g}, above {bound:g}")
    return float(error / norm) if norm else 0.0


@np.errstate(all="ignore")
def assert_activated(
    result: np.ndarray,
    dtype: DType,
    activation: Activation,
    slope: np.ndarray | None,
    before: np.ndarray,
    margin: np.ndarray,
    bound: float,
    added: np.ndarray | float = 0.0,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Check each element of a result whose value `before` the activation may be off by `margin`.

    An activation passes that error on, with a gain where its slope is above 1, and may add a
    relative error of `bound`. `added` is added after it. Return the exact results, the gains, and a
    mask of the elements that were finite and could be checked.
    """
    exact, low, high = (
        activations.evaluate(activation, x, slope)
        for x in (before, before - margin, before + margin)
    )
    gain = np.fmax(np.abs(low - exact), np.abs(high - exact)) / margin
    gain = np.where(np.isfinite(gain), np.maximum(gain, 1), 1)
    tolerance = np.maximum(gain * margin, bound * (np.abs(exact) + np.abs(added)))
    exact, low, high = exact + added, low + added, high + added

    # Near a pole, an overflow or the edge of the activation's domain, any result is acceptable.
    unsure = np.zeros(exact.shape, bool)
    if activation not in activations.BASIC:
        at_zero = activations.evaluate(activation, np.zeros(()))
        unsure = np.isfinite(low.astype(dtype)) != np.isfinite(high.astype(dtype))
        unsure |= (np.abs(before) <= margin) & ~np.isfinite(at_zero)
        unsure &= np.isfinite(before) & np.isfinite(margin)
        if result.shape == exact.shape:
            exact = np.where(unsure, result, exact)
    # Subnormal numbers have a fixed spacing, so the tolerance includes one such step.
    finite = assert_within(result, exact, dtype, tolerance + float(dtype.limits.smallest_subnormal))
    return exact, gain, finite & ~unsure


def assert_samples_close(result: np.ndarray, src: np.ndarray, param: Param, kernel: str) -> None:
    """Run `assert_conv_close` on a sample of the output pixels, including the corners.

    The sample is small enough for the reference to compute quickly.
    """
    p = param._problem(TensorSpec.of(src))
    count = SAMPLED_INPUTS // (p.groups * p.depth * ceil_div(p.group_out, 32))
    sizes, rng = (p.batch, *(a.out for a in p.axes)), np.random.default_rng(0)
    # The window at the image's centre is sampled too, since all the others may lie in the padding.
    middles = (0, *((a.before + (a.size - a.reach) // 2) // a.stride for a in p.axes))
    ends = ([0, middle, size - 1] for middle, size in zip(middles, sizes, strict=True))
    corners = np.ravel_multi_index(np.ix_(*ends), sizes, mode="clip")
    pixels = np.union1d(corners, rng.choice(p.pixels, min(count, p.pixels), replace=False))
    n, *places = np.unravel_index(pixels, sizes)

    # The sampled windows are stacked in one image, with a stride of one window.
    rank, reads = len(p.axes), []
    for i, (at, a) in enumerate(zip(places, p.axes, strict=True)):
        taps = bordered(a.reads(a.out)[at], a.size, p.border)
        reads.append(np.expand_dims(taps, [1 + j for j in range(rank) if j != i]))
    if not p.channels_last:
        result, src = np.moveaxis(result, 1, -1), np.moveaxis(src, 1, -1)
    windows = src[n.reshape(-1, *[1] * rank), *reads]
    windows[functools.reduce(np.minimum, reads) < 0] = param.quant.src[1] if param.quant else 0
    stacked = param._replace(
        padding=((0, 0),) * rank, dilation=(1,) * rank, stride=param.weight.shape[2:],
        layout=LAYOUTS_BY_RANK[rank][1],
    )  # fmt: skip
    image = windows.reshape(1, -1, *windows.shape[2:])
    samples = result[n, *places].reshape(1, len(n), *[1] * (rank - 1), -1)
    assert_conv_close(samples, image, stacked, kernel=kernel)
