"""Run all the phases of a strided transposed convolution in one launch of Hopper's GEMM.

The GEMM is given a layer with every tap, and one window for each output of a phase. So the weights
are packed once, and each tile takes its own phase's taps from them and writes the result in place.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from opkernels._backends.cuda.traits import Traits
from opkernels._core.dtypes import FLOATS
from opkernels._core.geometry import Axis
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.param import BorrowedWeights
from opkernels._core.sources import Source
from opkernels._kernels.conv import live
from opkernels._kernels.conv.param import Param as Layer
from opkernels._kernels.conv.problem import ONE_PIXEL
from opkernels._kernels.conv.problem import Problem as Forward
from opkernels.conv_gemm.cuda import hopper, tensor_cores, tma
from opkernels.conv_gemm.cuda.hopper_tiling import Tile
from opkernels.conv_transpose.param import Param, Problem

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

TILES = [
    (64, 64, 1, 1, 2),
    (64, 128, 1, 1, 2),
    (128, 128, 1, 2, 1),
    (256, 32, 1, 2, 1),
    (256, 64, 1, 2, 1),
]


@dataclass(frozen=True, repr=False)
class Phased(Kernel):
    gemm: hopper.Gemm
    family, device, dtypes = "conv_transpose", "cuda", FLOATS

    @property
    def name(self) -> str:
        return f"conv_transpose_{self.gemm.name}"

    @property
    def tile(self) -> tuple[int, ...]:
        return self.gemm.tile

    @property
    def needs(self) -> dict[str, Any]:
        return {"in_place": True}

    def unavailable(self, traits: Traits) -> str | None:
        return tma.unavailable(traits)

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p = problem
        if max(a.stride for a in p.axes) == 1 or any(a.reach > a.taps for a in p.axes):
            return "it takes strides, and no dilation"
        forward = _forward(p)
        if p.border != "zeros" or self.gemm.launches(forward) > 1:
            return "it takes channels-last arrays with aligned pixels, and zeros as padding"
        most = 16 if forward.is_volume else 128
        if any(a.before >= a.stride * most - a.taps for a in p.axes):
            return "TMA cannot reach past so much padding"
        if p.batch * math.prod(a.size + a.stride for a in p.axes) > tensor_cores.MAX_PIXELS:
            return "it takes fewer than 2**31 pixels"
        return self._spreading(p).why_unsupported(forward, traits)

    def cost(self, problem: Problem, traits: Traits) -> float:
        return self._spreading(problem).cost(_forward(problem), traits)

    def sources(self, problem: Problem) -> Iterator[Source]:
        return self._spreading(problem).sources(_forward(problem))

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        layer = param._pack(Phased, lambda: _layer(param))
        return self._spreading(problem).prepare(_forward(problem), layer, device)

    def _spreading(self, p: Problem) -> hopper.Gemm:
        return replace(self.gemm, spread=(ONE_PIXEL, ONE_PIXEL, *p.axes)[-3:])


def _forward(p: Problem) -> Forward:
    z, y, x = (ONE_PIXEL, ONE_PIXEL, *map(_windows, p.axes, p.sizes))[-3:]
    # A third axis is needed for its phases, even if each has a single window.
    planes = z.out if len(p.axes) == 3 else None
    return Forward(
        p.batch, y, x, p.groups, p.channels // p.groups, p.group_out, p.dtype, p.layout,
        p.activation, p.precision, pixel_stride=p.pixel_stride, z=z, result_planes=planes,
    )  # fmt: skip


def _windows(a: Axis, size: int) -> Axis:
    """Return an axis of the source whose windows start at the first input that any phase reads."""
    before = max((a.taps - 1 - a.before) // a.stride, 0)
    return Axis(size, a.taps, 1, 1, before, ceil_div(a.size, a.stride) + a.taps - 1 - before - size)


def _layer(param: Param) -> Layer:
    weight = param.weight.reshape(param.groups, -1, *param.weight.shape[1:]).swapaxes(1, 2)
    settings: dict[str, Any] = {"groups": param.groups, "activation": param.activation}
    filters = BorrowedWeights(weight.reshape(-1, *weight.shape[2:]))
    layer = Layer(filters, param.bias, slope=param.slope, **settings)
    return live.LiveParam(layer, param._live) if param._live else layer


KERNELS = tuple(Phased(hopper.Gemm(Tile(*tile), halo=False)) for tile in TILES)
