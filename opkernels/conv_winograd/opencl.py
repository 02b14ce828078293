"""Winograd convolution on OpenCL: kernels_cl/conv_winograd.cl, round the schedule's best GEMM."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opkernels.conv import costs
from opkernels.conv.opencl import kernel
from opkernels.conv.param import Param
from opkernels.conv.problem import Problem
from opkernels.conv_gemm import opencl_cpu, opencl_gpu
from opkernels.conv_winograd.filtering import pairs
from opkernels.conv_winograd.matrices import Filter
from opkernels.conv_winograd.staged import Staged
from opkernels.runtime.device import Array
from opkernels.runtime.integers import ceil_div, round_up
from opkernels.runtime.kernel import Kernel, Launch, register
from opkernels.runtime.opencl.arguments import Floats, ints
from opkernels.runtime.opencl.traits import Traits

SQUARES = [Filter(2, 3), Filter(4, 3), Filter(2, 5)]
ROWS = [Filter(4, 3), Filter(4, 5), Filter(4, 7)]
# A CPU's batch of tiles stays in its last cache, unless it would read the weights too often.
CACHE_BYTES, LEAST_TILES = 3 << 20, 96


@dataclass(frozen=True, repr=False)
class Winograd(Staged, kernel.OpenClKernel):
    schedule: str
    algorithm = "winograd"

    @property
    def name(self) -> str:
        return super().name.replace("winograd", self.prices)

    @property
    def lanes(self) -> int:
        return 1 if self.on_gpu else 16

    @property
    def run(self) -> int:
        """Vectors for an item."""
        return 1 if self.on_gpu else 8

    @property
    def tile(self) -> tuple[int, int, int]:
        return 8 * self.x.outputs, 32, 32

    def unavailable(self, traits: Traits) -> str | None:
        reasons = [gemm.unavailable(traits) for gemm in self._gemms()]
        return reasons[-1] if all(reasons) else None

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if reason := super().refusal(problem, traits):
            return reason
        inner = self._inner(problem, traits)
        reasons = [gemm.refuses(inner, traits) for gemm in self._gemms()]
        return reasons[-1] if all(reasons) else None

    def largest_buffer(self, p: Problem, traits: Traits) -> int:
        inner = self._inner(p, traits)
        return _boundary(inner) + inner.dst.nbytes

    def work(self, p: Problem, traits: Traits) -> costs.Work:
        inner = self._inner(p, traits)
        batches, gemm = ceil_div(self._tiles(p), inner.pixels), self._gemm(inner, traits)
        each = {"launches": 1, "gemm": gemm.microseconds(gemm.work(inner, traits))}
        planar: float = (p.sources[0].nbytes + p.dst.nbytes) * (not p.channels_last)
        if self.on_gpu:
            each |= {f"points_{name}": n for name, n in costs.memory(inner, traits).items()}
            each["points"], planar = self.points, planar * costs.slowness(traits)
        else:
            points = inner.pixels * inner.groups
            each["forward"] = points * round_up(p.group_in, self.lanes)
            each["ragged"] = points * (p.group_in % self.lanes > 0)
            each["inverse"] = points * inner.group_out
            each["written"] = p.dst.nbytes / max(batches, 1)
        return {"serial": {name: batches * n for name, n in each.items()} | {"planar": planar}}

    def prepare(self, problem: Problem, param: Param, device: Any) -> Launch:
        p, traits = problem, device.traits
        inner = self._inner(p, traits)
        gemm = self._gemm(inner, traits).prepare(inner, self._inner_param(p, param, inner), device)
        layer = kernel.repairable_layer(p, param, device, self._packs[1])

        def transform(inverse: bool, padded: int) -> Callable[..., None]:
            source = self._source(
                "conv_winograd.cl", p, traits, WIDTH=self.lanes, RUN=self.run,
                **self._defines(inverse),
            )  # fmt: skip
            runs = ceil_div(padded, self.lanes * self.run)
            tiles = ints(inner.pixels, *self._grid(p), padded, runs, p.few_products)
            items, group = inner.pixels * p.groups * runs, 128 if self.on_gpu else 1
            return device.launcher(source, items, *layer, tiles, group=group)

        forward, inverse = transform(False, inner.group_in), transform(True, inner.group_out)
        firsts, boundary = list(map(ints, range(0, self._tiles(p), inner.pixels))), _boundary(inner)

        def bind(src: Array, dst: Array, workspace: Array, residual: Array) -> Callable[[], None]:
            inputs, sums = Floats.within(workspace, 0), Floats.within(workspace, boundary)
            queue, multiply = device.queue(src), gemm.bind(inputs, sums, None, None)

            def run() -> None:
                for first in firsts:
                    forward(queue, (inputs, dst), (src, None), first)
                    multiply()
                    inverse(queue, (sums, dst), (src, residual), first)

            return run

        return Launch(bind, workspace=self.largest_buffer(p, traits))

    @property
    def _packs(self) -> tuple[int, int]:
        """What a group's input and output channels are filled up to a multiple of."""
        return (4, 4) if self.on_gpu else (1, self.lanes)

    def _inner(self, p: Problem, traits: Traits) -> Problem:
        ins, outs = map(round_up, (p.group_in, p.group_out), self._packs)
        cached = max(CACHE_BYTES, 4 * LEAST_TILES * self.points * p.groups * (ins + outs))
        room = traits.buffer_bytes // 4 if self.on_gpu else min(traits.buffer_bytes // 4, cached)
        return self._products(p, ins, outs, "exact", room)

    def _gemms(self) -> tuple[Any, ...]:
        return (opencl_gpu if self.on_gpu else opencl_cpu).KERNELS

    def _gemm(self, inner: Problem, traits: Traits) -> Any:
        able: list[Kernel] = [gemm for gemm in self._gemms() if not gemm.refuses(inner, traits)]
        return min(able, key=lambda gemm: gemm.cost(inner, traits))


def _boundary(inner: Problem) -> int:
    """Where the sums start in the workspace."""
    return round_up(inner.sources[0].nbytes, 64)


KERNELS = register(
    *(Winograd(y, x, s) for s in (kernel.CPU, kernel.GPU) for y, x in pairs(SQUARES, ROWS))
)
