"""This module is the reference for colour conversion, in naive NumPy."""

import functools

import numpy as np

from opkernels._core.device import Device
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.tensor import Array
from opkernels._kernels.pixels import reference
from opkernels._runtime.plan import as_list
from opkernels.cvt_color.param import DTYPES, Param, Problem


def convert(p: Problem, src: Array, dst: Array) -> None:
    channels = reference.colours(p.conversion, p.source, src)
    dense = [np.empty(array.shape, array.dtype) for array in as_list(dst)]
    views = reference.samples(p.target, tuple(dense) if isinstance(dst, tuple) else dense[0])
    for part, view, channel in zip(p.target.format.components, views, channels, strict=True):
        view[...] = channel[:, :: 1 + part.y_shift, :: 1 + part.x_shift]
    for array, result in zip(as_list(dst), dense, strict=True):
        array[...] = result


class Reference(Kernel):
    family, device, name = "cvt_color", "reference", "cvt_color_reference"
    dtypes = DTYPES

    def prepare(self, problem: Problem, param: Param, device: Device) -> Launch:
        return Launch(lambda src, dst, workspace: functools.partial(convert, problem, src, dst))


KERNELS = (Reference(),)
