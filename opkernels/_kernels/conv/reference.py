"""This module is the reference for every convolution algorithm: the definition, in float64."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opkernels._core import activations
from opkernels._core.device import Device
from opkernels._core.dtypes import ALL_FLOATS, INT8, UINT8
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import quant
from opkernels._kernels.conv.kernel import ConvKernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem

_NUMPY_MODES: dict[str, Any] = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}


def inputs_by_tap(p: Problem, src: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield each tap, and what it reads as float64 (batch, groups, channels, outputs)."""
    images = np.moveaxis(src, -1, 1) if p.channels_last else src
    padding = ((0, 0), (0, 0), *((a.before, a.after) for a in p.axes))
    images = np.pad(images.astype(np.float64), padding, _NUMPY_MODES.get(p.border, p.border))
    outputs = math.prod(a.out for a in p.axes)
    for tap in np.ndindex(*(a.taps for a in p.axes)):
        lattice = (
            slice(i * a.dilation, i * a.dilation + a.out * a.stride, a.stride)
            for i, a in zip(tap, p.axes, strict=True)
        )
        yield tap, images[:, :, *lattice].reshape(p.batch, p.groups, p.group_in, outputs)


def correlate(p: Problem, src: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the cross-correlation with no epilogue, as float64 in the problem's layout."""
    filters = weight.astype(np.float64).reshape(p.groups, p.group_out, *weight.shape[1:])
    sizes = [a.out for a in p.axes]
    acc = np.zeros((p.batch, p.groups, p.group_out, math.prod(sizes)))
    for tap, seen in inputs_by_tap(p, src):
        acc += np.einsum("ngcp,gkc->ngkp", seen, filters[..., *tap])
    acc = acc.reshape(p.batch, p.groups * p.group_out, *sizes)
    return np.moveaxis(acc, 1, -1) if p.channels_last else acc


def convolve(
    p: Problem,
    src: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    slope: np.ndarray | None = None,
    residual: np.ndarray | None = None,
) -> np.ndarray:
    """Convolve in float64, in the problem's layout, with the weights rounded to its dtype first."""
    with np.errstate(all="ignore"):  # NaN and Inf are valid results.
        y = correlate(p, src, weight.astype(p.dtype))
        if bias is not None:
            y += along_channels(p, bias)
        if residual is None:
            return activate(p, y, slope)
        return (
            activate(p, y, slope) + residual
            if p.residual_last
            else activate(p, y + residual, slope)
        )


def convolve_bytes(
    p: Problem, src: np.ndarray, param: Param, residual: np.ndarray | None = None
) -> np.ndarray:
    """Return the requantized result. Float64 is exact here, since the sums fit int32."""
    assert param.quant
    if p.dtype == INT8:
        src = src.view(UINT8) ^ 128
        residual = None if residual is None else residual.view(UINT8) ^ 128
    acc = correlate(p, src.astype(np.int16) - p.src_zero, quant.centred(param.quant, param.weight))
    if param.bias is not None:
        acc += along_channels(p, param.bias)
    multipliers = along_channels(p, quant.multipliers(param.quant, len(param.weight)))
    with np.errstate(over="ignore"):
        y = acc.astype(np.float32) * multipliers
    return param._epilogue(p.dtype)(y, residual, p.residual_last).view(p.dtype)


def activate(p: Problem, y: np.ndarray, slope: np.ndarray | None) -> np.ndarray:
    return activations.evaluate(
        p.activation, y, None if slope is None else along_channels(p, slope)
    )


def along_channels(p: Problem, values: np.ndarray) -> np.ndarray:
    return values if p.channels_last else values.reshape(-1, *[1] * len(p.axes))


class Reference(ConvKernel):
    device, name, takes_prologue = "reference", "conv_reference", True
    dtypes, takes_volumes, takes_borders = (*ALL_FLOATS, UINT8), True, True

    def prepare(self, problem: Problem, param: Param, device: Device) -> Launch:
        weight, bias, slope = param.weight, param.bias, param.slope
        layer = param._replace() if param.quant else None  # A launch must not refer to `param`.

        def run(src: Any, dst: np.ndarray, workspace: None, residual: Any = None) -> None:
            if problem.prologue:
                src = problem.prologue.apply(src, (problem.y.stride, problem.x.stride))
            if layer:
                dst[...] = convolve_bytes(problem, src, layer, residual)
                return
            with np.errstate(over="ignore"):
                dst[...] = convolve(problem, src, weight, bias, slope, residual)

        return Launch(lambda *arrays: functools.partial(run, *arrays))


KERNELS = (Reference(),)
