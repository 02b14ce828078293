"""Launch kernels_cuda/conv/conv_transpose_depthwise.cu."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from opkernels._backends.cuda.arguments import Divisor, divisor
from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, Repeated, Unsigned
from opkernels._core.tensor import Array
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.cuda import launcher
from opkernels._kernels.conv.cuda.formats import PIECE
from opkernels._kernels.conv.structs import CHUNK
from opkernels.conv_gemm.cuda.hopper import Spread
from opkernels.conv_transpose import in_place
from opkernels.conv_transpose.param import Param, Problem

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

THREADS = 256


class Arguments(NamedTuple):
    src: launcher.Src
    layer: launcher.Layer
    items: Unsigned
    runs: Divisor  # in a pixel
    sizes: Annotated[Sequence[Divisor], Repeated(Divisor, 3)]  # the result's, along x, y and z
    spread: Annotated[Sequence[Spread], Repeated(Spread, 3)]


class Depthwise(in_place.InPlace):
    name = "conv_transpose_depthwise"

    @property
    def needs(self) -> dict[str, Any]:
        return super().needs | {"depthwise": True}

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p = problem
        if p.channels > p.groups or p.group_out > 1 or p.groups * p.dtype.itemsize % PIECE:
            return f"it takes depthwise layers whose pixels are a multiple of {PIECE} bytes"
        if p.dst.nbytes >= PIECE * (2**31 - THREADS):
            return "it takes results of less than 32 GiB"
        if math.prod(ceil_div(a.taps, a.stride) for a in p.axes) > CHUNK:
            return "one running sum of so many taps would not be accurate"
        return super().refusal(problem, traits)

    def sources(self, problem: Problem) -> tuple[Source]:
        return (launcher.source("conv/conv_transpose_depthwise.cu", in_place.forward(problem)),)

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        p, layer = in_place.forward(problem), in_place.layer(param)
        axes = in_place.result_axes(problem)
        whole, items = replace(p, groups=1, group_out=p.groups), problem.dst.nbytes // PIECE

        def upload() -> list[Array]:
            layout = packing.gemm_layout(whole, p.groups, dtype=p.dtype)
            return packing.constants(whole, layer, device, layout, p.groups)

        constants = layer._pack((Depthwise, p.dtype, device), upload)
        arguments = Arguments(
            PER_CALL, launcher.layer(p, layer, constants), items,
            divisor(p.groups * p.dtype.itemsize // PIECE), [divisor(a.size) for a in axes[::-1]],
            Spread.of(axes),
        )  # fmt: skip
        blocks = ceil_div(items, THREADS)
        launch = device.launcher(*self.sources(problem), blocks, THREADS, dependent=True)
        return launcher.single(launch, arguments)


KERNELS = (Depthwise(),)
