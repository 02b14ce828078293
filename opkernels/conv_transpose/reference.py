"""This float64 reference adds each tap's products into a strided view of the result."""

import functools

import numpy as np

from opkernels._core import activations
from opkernels._core.device import Device
from opkernels._core.dtypes import ALL_FLOATS
from opkernels._core.kernel import Kernel, Launch
from opkernels.conv_transpose.param import Param, Problem


@np.errstate(all="ignore")
def scattered(
    p: Problem, src: np.ndarray, weight: np.ndarray, bias: np.ndarray | None
) -> np.ndarray:
    batch, _, height, width = p.maps
    images = src.transpose([p.layout.index(axis) for axis in "NCHW"]).astype(np.float64)
    images = images.reshape(batch, p.groups, -1, height, width)
    filters = weight.astype(p.dtype).astype(np.float64).reshape(p.groups, -1, *weight.shape[1:])
    acc = np.zeros((batch, p.groups, p.group_out, p.y.padded, p.x.padded))
    for r, s in np.ndindex(p.y.taps, p.x.taps):
        lattice = acc[..., r * p.y.dilation :: p.y.stride, s * p.x.dilation :: p.x.stride]
        lattice[..., :height, :width] += np.einsum("ngchw,gck->ngkhw", images, filters[..., r, s])
    y = acc[..., p.y.before :, p.x.before :][..., : p.y.size, : p.x.size]
    y = y.reshape(batch, -1, p.y.size, p.x.size) + (0 if bias is None else bias[:, None, None])
    return y.transpose(["NCHW".index(axis) for axis in p.layout])


def along_channels(p: Problem, values: np.ndarray | None) -> np.ndarray | None:
    return values if values is None or p.layout == "NHWC" else values[:, None, None]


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
