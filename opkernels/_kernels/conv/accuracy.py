"""The promise on a convolution's accuracy, as an assertion."""

import dataclasses

import numpy as np

from opkernels._core.compare import assert_within
from opkernels._core.device import Array
from opkernels._core.integers import ceil_div
from opkernels._kernels.conv import reference
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._runtime.arrays import to_host

WORST_ELEMENT = 2  # in bounds, of the element's own sum of magnitudes
SAMPLED_INPUTS = 2_000_000
FEW = 256  # with fewer results than this, their norm is too uncertain to measure against


def bound_for(p: Problem, kernel: str | None) -> tuple[float, bool]:
    """The relative L2 error that a kernel may have, and whether it works on whole tiles.

    With no kernel's name, it is that of any kernel that could take the problem.
    """
    tiled = p.dense and p.taps > 1 if kernel is None else kernel.startswith(("winograd", "fft"))
    if p.dtype == np.float16 or p.precision == "fast":
        return 4e-3 if tiled else 1e-3, tiled
    return 1e-5 if tiled else 3e-6, tiled


def assert_conv_close(
    result: Array,
    src: Array,
    param: Param,
    residual: Array = None,
    *,
    cancelling: bool = False,
    kernel: str | None = None,
) -> float:
    """Check a convolution against float64, and give its relative L2 error.

    `kernel` is the `plan.kernel` that made the result. The error must be at most 3e-6 of the norm
    before the activation, or 1e-3 for float16 and for precision="fast". Winograd and FFT may have
    1e-5 and 4e-3, and so may an unnamed kernel on a problem that they could take. uint8 is exact.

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
    p = param._problem((src.shape,), src.dtype)
    if param.quant:
        exact = reference.convolve_bytes(p, src, param.weight, param.bias, param.quant)
        assert_within(result, exact, p.dtype, 0)
        return 0.0
    bound, tiled = bound_for(p, kernel)
    bare = dataclasses.replace(p, activation=None)
    before = reference.convolve(bare, src, param.weight, param.bias, None, residual)
    exact = reference.activate(p, before, param.slope)
    sizes = [
        None if a is None else np.abs(a) for a in (src, param.weight, param.bias, None, residual)
    ]
    magnitude = reference.convolve(bare, *sizes)  # type: ignore[arg-type]
    if param.slope is not None:  # a slope above 1 magnifies the error with the result
        gain = reference.along_channels(p, np.maximum(np.abs(param.slope), 1))
        before, magnitude = before * gain, magnitude * gain

    # Below its smallest normal number, a format has a fixed step.
    floor = float(np.finfo(p.dtype).smallest_subnormal)
    worst = magnitude
    if tiled:  # a transform shares its rounding errors among the pixels of a tile
        pixels = (p.layout.index("H"), p.layout.index("W"))
        worst = magnitude.max(pixels, keepdims=True, initial=0, where=np.isfinite(magnitude))
        if not (worst.all() or np.isfinite(src).all()):  # NaNs have left only sums of padding
            plain = reference.convolve(bare, np.nan_to_num(np.abs(src), posinf=0), *sizes[1:])  # type: ignore[arg-type]
            worst = np.where(worst == 0, plain.max(pixels, keepdims=True, initial=0), worst)
    finite = assert_within(result, exact, p.dtype, WORST_ELEMENT * bound * worst + floor)
    finite &= np.isfinite(before)
    scale = magnitude if cancelling or np.count_nonzero(finite) < FEW else before
    error, norm = (
        np.sqrt(np.square(a).sum()) for a in (result[finite] - exact[finite], scale[finite])
    )
    if norm and error > bound * norm + floor * np.sqrt(finite.sum()):
        raise AssertionError(f"the relative L2 error is {error / norm:.3g}, above {bound:g}")
    return float(error / norm) if norm else 0.0


def assert_samples_close(result: np.ndarray, src: np.ndarray, param: Param, kernel: str) -> None:
    """The same check on as many pixels as the reference does in a moment, corners among them."""
    p = param._problem((src.shape,), src.dtype)
    count = SAMPLED_INPUTS // (p.groups * p.depth * ceil_div(p.group_out, 32))
    sizes, rng = (p.batch, p.y.out, p.x.out), np.random.default_rng(0)
    # The window on the image's middle is there too, since padding may hold all the others.
    middles = (0, *((a.before + (a.size - a.reach) // 2) // a.stride for a in (p.y, p.x)))
    ends = ([0, middle, size - 1] for middle, size in zip(middles, sizes, strict=True))
    corners = np.ravel_multi_index(np.ix_(*ends), sizes, mode="clip")
    pixels = np.union1d(corners, rng.choice(p.pixels, min(count, p.pixels), replace=False))
    n, y, x = np.unravel_index(pixels, sizes)

    # The windows lie side by side in one image, which the kernel crosses a window at a time.
    rows, columns = (
        np.add.outer(at * a.stride - a.before, np.arange(a.taps) * a.dilation)
        for at, a in ((y, p.y), (x, p.x))
    )
    rows, columns = rows.T[:, :, None], columns[None]
    if not p.channels_last:
        result, src = result.transpose(0, 2, 3, 1), src.transpose(0, 2, 3, 1)
    windows = src[n[:, None], rows.clip(0, p.y.size - 1), columns.clip(0, p.x.size - 1)]
    outside = (rows < 0) | (rows >= p.y.size) | (columns < 0) | (columns >= p.x.size)
    windows[outside] = param.quant.src[1] if param.quant else 0
    settings = param.__getstate__() | {
        "stride": (1, p.x.taps),
        "padding": 0,
        "dilation": 1,
        "layout": "NHWC",
    }
    image = windows.reshape(1, p.y.taps, -1, src.shape[-1])
    assert_conv_close(result[n, y, x][None, None], image, Param(**settings), kernel=kernel)  # type: ignore[arg-type]
