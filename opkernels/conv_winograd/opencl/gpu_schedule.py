"""Launch kernels_cl/conv/conv_winograd_gpu.cl before and after the best GEMM, for OpenCL's GPUs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from opkernels._backends.opencl.arguments import Region, scalar
from opkernels._backends.opencl.traits import Traits
from opkernels._core import structs
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import Unsigned
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs
from opkernels._kernels.conv.opencl import kernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.opencl import gpu_schedule
from opkernels.conv_winograd.filtering import pairs
from opkernels.conv_winograd.matrices import Filter
from opkernels.conv_winograd.opencl.base import OpenClWinograd
from opkernels.conv_winograd.staged import Staged

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice

SQUARES = [Filter(2, 3), Filter(4, 3), Filter(2, 5)]
ROWS = [Filter(4, 3), Filter(4, 5), Filter(4, 7)]
PACK, ITEMS = 4, 128  # the channels that the GEMM gathers at once, and the work-group size


class Batch(NamedTuple):
    tiles: Unsigned
    padded: Unsigned  # This is a group's channel count, padded to a multiple of PACK.
    direct: bool  # This says whether to recompute every output by direct convolution.
    padded_inputs: Unsigned  # This is the input transform's `padded`.
    input_items: Unsigned  # This is the size of the input transform's work-groups.


@dataclass(frozen=True, repr=False)
class Winograd(Staged, OpenClWinograd):
    schedule = kernel.GPU

    @property
    def tile(self) -> tuple[int, int, int]:
        return 8 * self.x.outputs, 32, 32

    def unavailable(self, traits: Traits) -> str | None:
        reasons = [gemm.unavailable(traits) for gemm in gpu_schedule.KERNELS]
        return reasons[-1] if all(reasons) else None

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if reason := super().refusal(problem, traits):
            return reason
        inner = self._inner(problem, traits)
        reasons = [gemm.why_unsupported(inner, traits) for gemm in gpu_schedule.KERNELS]
        return reasons[-1] if all(reasons) else None

    def largest_buffer(self, p: Problem, traits: Traits) -> int:
        inner = self._inner(p, traits)
        masks = inner.sources[0].nbytes // self.points
        return inner.sources[0].nbytes + inner.dst.nbytes + masks

    def launches(self, p: Problem, traits: Traits) -> int:
        return 3 * ceil_div(self._tiles(p), self._inner(p, traits).pixels)

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        inner = self._inner(p, traits)
        batches, gemm = ceil_div(self._tiles(p), inner.pixels), self._gemm(inner, traits)
        each = {"launches": 1, "points": self.points, "gemm": gemm.device_time(inner, traits)}
        each |= {f"points_{name}": n for name, n in costs.memory(inner, traits).items()}
        planar = (
            (p.sources[0].nbytes + p.dst.nbytes)
            * (not p.channels_last)
            * costs.relative_time(traits)
        )
        return {"serial": {name: batches * n for name, n in each.items()} | {"planar": planar}}

    def prepare(self, problem: Problem, param: Param, device: "OpenClDevice") -> Launch:
        p, traits = problem.as_planes(), device.traits
        inner = self._inner(p, traits)
        gemm = self._gemm(inner, traits).prepare(inner, self._inner_param(p, param, inner), device)
        layer = kernel.repairable_layer(p, param, device, 1)

        def source(inverse: bool) -> Source:
            return self._build("conv/conv_winograd_gpu.cl", p, traits, WIDTH=1, INVERSE=inverse)

        def transform(inverse: bool, padded: int) -> Callable[..., None]:
            input_items = device.group_size(source(False), ITEMS)
            batch = Batch(inner.pixels, padded, p.few_products, inner.group_in, input_items)
            items = inner.pixels * p.groups * padded
            return device.launcher(source(inverse), items, *layer, structs.pack(batch), group=ITEMS)

        forward, inverse = transform(False, inner.group_in), transform(True, inner.group_out)
        firsts = list(map(scalar, range(0, self._tiles(p), inner.pixels)))
        boundary = inner.sources[0].nbytes

        def bind(src: Array, dst: Array, workspace: Array, residual: Array) -> Callable[[], None]:
            inputs, products = Region.within(workspace, 0), Region.within(workspace, boundary)
            nans = Region.within(workspace, boundary + inner.dst.nbytes)
            queue, multiply = device.queue(src), gemm.bind(inputs, products, None, None)

            def run() -> None:
                for first in firsts:
                    forward(queue, (inputs, nans, dst), (src, None), first)
                    multiply()
                    inverse(queue, (products, nans, dst), (src, residual), first)

            return run

        return Launch(bind, workspace=self.largest_buffer(p, traits))

    def _inner(self, p: Problem, traits: Traits) -> Problem:
        ins, outs = round_up(p.group_in, PACK), round_up(p.group_out, PACK)
        return self._products(p, ins, outs, "exact", traits.buffer_bytes // 4)

    def _gemm(self, inner: Problem, traits: Traits) -> gpu_schedule.Gemm:
        eligible = (
            gemm for gemm in gpu_schedule.KERNELS if not gemm.why_unsupported(inner, traits)
        )
        return min(eligible, key=lambda gemm: gemm.device_time(inner, traits))


KERNELS = tuple(Winograd(y, x) for y, x in pairs(SQUARES, ROWS))
