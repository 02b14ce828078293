"""This module has what the CUDA kernels that write a strided result in place share.

They are given a forward layer with every tap, and one window for each output of a phase. So the
weights are packed once, and each output takes its own phase's taps from them.
"""

import math
from typing import Any

from opkernels._backends.cuda.traits import Traits
from opkernels._core.dtypes import FLOATS
from opkernels._core.geometry import Axis
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel
from opkernels._core.param import BorrowedWeights
from opkernels._kernels.conv import live
from opkernels._kernels.conv.param import Param as Layer
from opkernels._kernels.conv.problem import ONE_PIXEL
from opkernels._kernels.conv.problem import Problem as Forward
from opkernels.conv_gemm.cuda.tensor_cores import MAX_PIXELS
from opkernels.conv_transpose.param import Param, Problem


class InPlace(Kernel):
    family, device, dtypes = "conv_transpose", "cuda", FLOATS

    @property
    def needs(self) -> dict[str, Any]:
        return {"in_place": True}

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p = problem
        if max(a.stride for a in p.axes) == 1 or any(a.reach > a.taps for a in p.axes):
            return "it takes strides, and no dilation"
        if p.border != "zeros" or not p.channels_last:
            return "it takes channels-last arrays, and zeros as padding"
        if max(p.batch, 1) * math.prod(a.padded + a.stride for a in p.axes) > MAX_PIXELS:
            return "it takes fewer than 2**31 pixels"
        return None


def result_axes(p: Problem) -> tuple[Axis, ...]:
    return (ONE_PIXEL, ONE_PIXEL, *p.axes)[-3:]


def forward(p: Problem) -> Forward:
    z, y, x = (ONE_PIXEL, ONE_PIXEL, *map(_windows, p.axes, p.sizes))[-3:]
    # A third axis is needed for its phases, even if each has a single window.
    planes = z.out if len(p.axes) == 3 else None
    return Forward(
        p.batch, y, x, p.groups, p.channels // p.groups, p.group_out, p.dtype, p.layout,
        p.activation, p.precision, pixel_stride=p.pixel_stride, z=z, result_planes=planes,
    )  # fmt: skip


def layer(param: Param) -> Layer:
    def make() -> Layer:
        weight = param.weight.reshape(param.groups, -1, *param.weight.shape[1:]).swapaxes(1, 2)
        settings: dict[str, Any] = {"groups": param.groups, "activation": param.activation}
        filters = BorrowedWeights(weight.reshape(-1, *weight.shape[2:]))
        plain = Layer(filters, param.bias, slope=param.slope, **settings)
        return live.LiveParam(plain, param._live) if param._live else plain

    return param._pack(InPlace, make)


def _windows(a: Axis, size: int) -> Axis:
    """Return an axis of the source whose windows start at the first input that any phase reads."""
    before = max((a.taps - 1 - a.before) // a.stride, 0)
    return Axis(size, a.taps, 1, 1, before, ceil_div(a.size, a.stride) + a.taps - 1 - before - size)
