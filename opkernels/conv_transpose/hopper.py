"""Run all the phases of a strided transposed convolution in one launch of Hopper's GEMM."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from opkernels._backends.cuda.traits import Traits
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels.conv_gemm.cuda import hopper, tma
from opkernels.conv_gemm.cuda.hopper_tiling import Tile
from opkernels.conv_transpose import in_place
from opkernels.conv_transpose.in_place import forward
from opkernels.conv_transpose.param import Param, Problem

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

TILES = [
    (64, 64, 1, 1, 2), (64, 128, 1, 1, 2), (128, 128, 1, 2, 1), (256, 32, 1, 2, 1),
    (256, 64, 1, 2, 1),
]  # fmt: skip


@dataclass(frozen=True, repr=False)
class Phased(in_place.InPlace):
    gemm: hopper.Gemm

    @property
    def name(self) -> str:
        return f"conv_transpose_{self.gemm.name}"

    @property
    def tile(self) -> tuple[int, ...]:
        return self.gemm.tile

    def unavailable(self, traits: Traits) -> str | None:
        return tma.unavailable(traits)

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if reason := super().refusal(problem, traits):
            return reason
        if self.gemm.launches(p := forward(problem)) > 1:
            return "it takes groups of channels that are aligned"
        if any(a.before >= a.stride * tma.reach(p) - a.taps for a in problem.axes):
            return "TMA cannot reach past so much padding"
        return self._spreading(problem).why_unsupported(p, traits)

    def cost(self, problem: Problem, traits: Traits) -> float:
        return self._spreading(problem).cost(forward(problem), traits)

    def sources(self, problem: Problem) -> Iterator[Source]:
        return self._spreading(problem).sources(forward(problem))

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        return self._spreading(problem).prepare(forward(problem), in_place.layer(param), device)

    def _spreading(self, p: Problem) -> hopper.Gemm:
        return replace(self.gemm, spread=in_place.result_axes(p))


KERNELS = tuple(Phased(hopper.Gemm(Tile(*tile), halo=False)) for tile in TILES)
