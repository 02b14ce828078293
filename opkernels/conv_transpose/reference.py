"""This float64 reference adds each tap's products into a strided view of the result."""

import functools

import numpy as np

from opkernels._core import activations
from opkernels._core.device import Device
from opkernels._core.dtypes import ALL_FLOATS
from opkernels._core.geometry import bordered
from opkernels._core.kernel import Kernel, Launch
from opkernels.conv_transpose.param import Param, Problem


@np.errstate(all="ignore")
def scattered(
    p: Problem, src: np.ndarray, weight: np.ndarray, bias: np.ndarray | None
) -> np.ndarray:
    images = (np.moveaxis(src, -1, 1) if p.channels_last else src).astype(np.float64)
    images = images.reshape(p.batch, p.groups, p.channels // p.groups, *p.sizes)
    filters = weight.astype(p.dtype).astype(np.float64).reshape(p.groups, -1, *weight.shape[1:])
    acc = np.zeros((p.batch, p.groups, p.group_out, *(axis.padded for axis in p.axes)))
    whole = (slice(None),) * 3
    for tap in np.ndindex(weight.shape[2:]):
        lattice = (
            slice(i * a.dilation, i * a.dilation + size * a.stride, a.stride)
            for i, a, size in zip(tap, p.axes, p.sizes, strict=True)
        )
        acc[(*whole, *lattice)] += np.einsum("ngc...,gck->ngk...", images, filters[..., *tap])
    for i, a in enumerate(p.axes, 3):  # Each padded place adds to the pixel that it repeats.
        repeated = bordered(np.arange(a.padded) - a.before, a.size, p.border)
        sums = np.zeros((a.size + 1, *np.delete(acc.shape, i)))
        np.add.at(sums, repeated, np.moveaxis(acc, i, 0))
        acc = np.moveaxis(sums[:-1], 0, i)
    y = acc.reshape(p.batch, p.groups * p.group_out, *acc.shape[3:])
    y = np.moveaxis(y, 1, -1) if p.channels_last else y
    return y if bias is None else y + np.asarray(along_channels(p, bias))


def along_channels(p: Problem, values: np.ndarray | None) -> np.ndarray | None:
    return values if values is None or p.channels_last else values.reshape(-1, *[1] * len(p.axes))


class Reference(Kernel):
    family, device, name = "conv_transpose", "reference", "conv_transpose_reference"
    dtypes = ALL_FLOATS

    def prepare(self, problem: Problem, param: Param, device: Device) -> Launch:
        weight, bias, slope = param.weight, param.bias, along_channels(problem, param.slope)

        @np.errstate(over="ignore")
        def run(src: np.ndarray, dst: np.ndarray, workspace: None) -> None:
            before = scattered(problem, src, weight, bias)
            dst[...] = activations.evaluate(problem.activation, before, slope)

        return Launch(lambda *arrays: functools.partial(run, *arrays))


KERNELS = (Reference(),)
