"""Launch kernels_cl/conv/conv_depthwise.cl, the depthwise convolution in NHWC for OpenCL."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from opkernels._backends.opencl.traits import Traits
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import costs
from opkernels._kernels.conv.layout import Layout
from opkernels._kernels.conv.opencl import kernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_direct.window import Window

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice

# Each is (taps, stride, pixels in a tile, channels in a vector). 0 taps means any window.
TILES = {
    kernel.CPU: [(3, 1, 7, 8), (3, 2, 2, 16), (0, 0, 7, 8)],
    kernel.GPU: [(3, 1, 4, 4), (3, 2, 2, 4), (0, 0, 2, 4), (0, 0, 4, 1)],
}


@dataclass(frozen=True, repr=False)
class Depthwise(kernel.OpenClKernel):
    schedule: str
    taps: int
    stride: int
    columns: int
    lanes: int
    algorithm, dtypes = "depthwise", kernel.DTYPES

    @property
    def window(self) -> Window:
        return Window(self.taps, self.stride)

    @property
    def name(self) -> str:
        return f"direct_{self.schedule}_depthwise{self.window.suffix}_{self.columns}x{self.lanes}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return 2 * self.columns, 2 * self.lanes, 1

    @property
    def needs(self) -> dict[str, Any]:
        packs = self.lanes if self.on_gpu else 1
        return self.window.needs | {"depthwise": True, "packs": packs}

    def largest_buffer(self, p: Problem, traits: Traits) -> int:
        return 4 * p.groups * p.taps

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p = problem
        if p.group_in > 1 or p.group_out > 1 or not p.channels_last:
            return "it takes NHWC, with groups of one input and one output channel"
        if p.groups % self.lanes if self.on_gpu else p.groups < self.lanes:
            return f"the channels do not fill whole vectors of {self.lanes}"
        if self._tiles(p) >= 2**31:
            return "the result has too many tiles for 32-bit indices"
        return self.window.refusal(p)

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        reach = (self.columns - 1) * self.stride + self.taps
        loads = self.taps * reach if self.taps else self.columns * p.taps
        if not self.on_gpu:
            each = {
                "outputs": self.columns * self.lanes,
                "loads": loads * self.lanes,
                "tested": loads * (not self.taps),
            }
            counts = {name: self._tiles(p) * n for name, n in each.items()}
            return {"serial": {"launch": 1, "moved": p.sources[0].nbytes + p.dst.nbytes, **counts}}
        rounds = ceil_div(self._tiles(p), 128 * traits.processors)
        waves = ceil_div(rounds, 6)
        return {
            "serial": {"launch": 1},
            "issue": {
                "item": rounds,
                "loads": rounds * loads,
                "lanes": rounds * loads * self.lanes,
            },
            "chain": {"turn": waves, "waits": waves * p.taps * (not self.taps)},
            "memory": costs.memory(p, traits),
        }

    def prepare(self, problem: Problem, param: Param, device: "OpenClDevice") -> Launch:
        p = problem
        source = self._source(
            "conv/conv_depthwise.cl", p, device.traits,
            WIDTH=self.lanes, COLUMNS=self.columns, TAPS=self.taps, STRIDE=self.stride,
        )  # fmt: skip

        def layout() -> Layout:
            return Layout.of_panels(np.arange(p.groups)[None], np.arange(p.taps))

        layer = kernel.layer(p, param, device, Depthwise, layout, 1)
        items, group = (self._tiles(p), 128) if self.on_gpu else (p.batch * p.y.out, 1)
        return kernel.single(device.launcher(source, items, *layer, group=group), device)

    def _tiles(self, p: Problem) -> int:
        return p.batch * p.y.out * ceil_div(p.x.out, self.columns) * ceil_div(p.groups, self.lanes)


KERNELS = tuple(Depthwise(s, *tile) for s, tiles in TILES.items() for tile in tiles)
