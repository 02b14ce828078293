"""This module is the reference for every convolution algorithm: the definition, in float64."""

import functools
from typing import Any

import numpy as np

from opkernels._core import activations
from opkernels._core.device import Device
from opkernels._core.dtypes import ALL_FLOATS, UINT8
from opkernels._core.kernel import Launch
from opkernels._core.tensor import Quantisation
from opkernels._kernels.conv import quant
from opkernels._kernels.conv.kernel import ConvKernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem


def correlate(p: Problem, src: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the cross-correlation with no epilogue, as float64 in NCHW."""
    images = src.transpose(0, 3, 1, 2) if p.channels_last else src
    padding = ((0, 0), (0, 0), (p.y.before, p.y.after), (p.x.before, p.x.after))
    images = np.pad(images.astype(np.float64), padding)
    filters = weight.astype(np.float64).reshape(p.groups, p.group_out, *weight.shape[1:])
    acc = np.zeros((p.batch, p.groups, p.group_out, p.y.out * p.x.out))
    for r, s in np.ndindex(p.y.taps, p.x.taps):
        seen = images[:, :, r * p.y.dilation :: p.y.stride, s * p.x.dilation :: p.x.stride]
        seen = seen[:, :, : p.y.out, : p.x.out].reshape(
            p.batch, p.groups, p.group_in, acc.shape[-1]
        )
        acc += np.einsum("ngcp,gkc->ngkp", seen, filters[..., r, s])
    return acc.reshape(p.batch, p.groups * p.group_out, p.y.out, p.x.out)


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
        if p.channels_last:
            y = y.transpose(0, 2, 3, 1)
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
    p: Problem, src: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, scales: quant.Quant
) -> np.ndarray:
    """Return the requantized uint8 result. Float64 is exact here, since the sums fit int32."""
    acc = correlate(p, src.astype(np.int16) - scales.src[1], quant.centred(scales, weight))
    if p.channels_last:
        acc = acc.transpose(0, 2, 3, 1)
    if bias is not None:
        acc += along_channels(p, bias)
    with np.errstate(over="ignore"):
        y = acc.astype(np.float32) * along_channels(p, quant.multipliers(scales, len(weight)))
    return np.clip(
        np.rint(y) + scales.dst[1], *quant.limits(Quantisation(*scales.dst), p.activation)
    ).astype(np.uint8)


def activate(p: Problem, y: np.ndarray, slope: np.ndarray | None) -> np.ndarray:
    return activations.evaluate(
        p.activation, y, None if slope is None else along_channels(p, slope)
    )


def along_channels(p: Problem, values: np.ndarray) -> np.ndarray:
    return values if p.channels_last else values[:, None, None]


class Reference(ConvKernel):
    device, name, takes_prologue = "reference", "conv_reference", True
    dtypes = (*ALL_FLOATS, UINT8)

    def prepare(self, problem: Problem, param: Param, device: Device) -> Launch:
        weight, bias, slope, scales = param.weight, param.bias, param.slope, param.quant

        def run(src: Any, dst: np.ndarray, workspace: None, residual: Any = None) -> None:
            if problem.prologue:
                src = problem.prologue.apply(src, (problem.y.stride, problem.x.stride))
            if scales:
                dst[...] = convolve_bytes(problem, src, weight, bias, scales)
                return
            with np.errstate(over="ignore"):
                dst[...] = convolve(problem, src, weight, bias, slope, residual)

        return Launch(lambda *arrays: functools.partial(run, *arrays))


KERNELS = (Reference(),)
