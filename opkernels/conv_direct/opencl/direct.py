"""Launch kernels_cl/conv/conv_direct.cl, the direct convolution for OpenCL."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from opkernels._backends.opencl.traits import Traits
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.layout import Layout
from opkernels._kernels.conv.opencl import kernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_direct.window import Window

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice

# Each has the taps (0 for any window) and the stride; a tile's rows, columns (SIMD lanes) and
# output channels; and the work-group size.
TILES = {
    kernel.CPU: [
        (3, 1, 7, 8, 1, 1), (3, 2, 7, 8, 1, 1),
        (0, 0, 4, 16, 1, 1), (0, 0, 7, 8, 1, 1), (0, 0, 3, 8, 4, 1),
    ],
    kernel.GPU: [
        (3, 1, 7, 1, 1, 128), (3, 2, 4, 1, 1, 128),
        (0, 0, 4, 1, 1, 64), (0, 0, 4, 1, 1, 256), (0, 0, 2, 1, 4, 64), (0, 0, 2, 1, 4, 256),
    ],
}  # fmt: skip


@dataclass(frozen=True, repr=False)
class Direct(kernel.OpenClKernel):
    schedule: str
    taps: int
    stride: int
    rows: int
    lanes: int
    outs: int
    group: int
    algorithm, dtypes = "direct", kernel.DTYPES

    @property
    def takes_volumes(self) -> bool:  # type: ignore[override]
        return not self.taps

    takes_borders = takes_volumes

    @property
    def window(self) -> Window:
        return Window(self.taps, self.stride)

    @property
    def name(self) -> str:
        tile = f"direct_{self.schedule}{self.window.suffix}_{self.rows}x{self.lanes}x{self.outs}"
        return f"{tile}_by_{self.group}" if self.on_gpu else tile

    @property
    def tile(self) -> tuple[int, int, int]:
        return max(self.lanes, 8), 2 * self.outs, 2

    @property
    def needs(self) -> dict[str, Any]:
        return self.window.needs | {"depthwise": self.taps > 0}

    def largest_buffer(self, p: Problem, traits: Traits) -> int:
        return 4 * p.groups * round_up(p.group_out, self.outs) * p.depth

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p = problem
        if self.taps and (
            p.group_in * p.group_out > 1 or (p.channels_last and p.out_pixel_stride > 1)
        ):
            return "it takes NCHW, with groups of one input and one output channel"
        if self._items(problem) >= 2**31:
            return "the result has too many tiles for 32-bit indices"
        return self.window.refusal(problem)

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        # These are the strides, in elements, between neighbouring lanes' loads and their stores.
        load_stride, store_stride = (
            p.groups * n if p.channels_last else 1 for n in (p.group_in, p.group_out)
        )
        load_stride, stores = load_stride * p.x.stride, self.rows * self.outs
        down = (self.rows - 1) * self.stride + self.taps if self.taps else self.rows * p.y.taps
        loads, products = down * p.x.taps * p.z.taps * p.group_in, stores * p.depth
        if not self.on_gpu:
            tiles = self._items(p) * ceil_div(p.x.out, self.lanes)
            inner = [
                max(axis.size - axis.reach + 1 - side * (axis.padded > axis.size), 0) / axis.out
                for axis, side in ((p.y, self.rows), (p.x, 2 * self.lanes))
            ]
            each = {
                "tile": 1,
                "columns": p.group_in * p.x.taps,
                "products": products * self.lanes,
                "loads": loads * self.lanes,
                "tested": loads * (1 - min(inner[0] * inner[1], 1) * (load_stride == 1)),
                "halved": loads * self.lanes * (load_stride == 2),
                "gathered": loads * self.lanes * (load_stride > 2),
                "steps": p.depth * (not self.taps),
                "stores": stores,
                "scattered": stores * self.lanes * (store_stride > 1 or p.x.out < self.lanes),
            }
            counts = {name: tiles * n for name, n in each.items()}
            return {"serial": {"launch": 1, "items": self._items(p)} | counts}
        rounds = ceil_div(self._items(p), self.group * traits.processors)
        waves, warps = ceil_div(rounds * self.group, 1024), rounds * self.group / 32
        return {
            "serial": {"launch": 1, "groups": rounds},
            "issue": {
                "item": warps,
                "loads": warps * loads,
                "products": warps * products,
                "stores": warps * stores,
            },
            "cache": {
                "lines_in": warps * loads * min(load_stride, 32),
                "lines_out": warps * stores * min(store_stride, 32),
            },
            "chain": {"turn": waves, "waits": waves * (1 if self.taps else p.depth)},
            "memory": costs.memory(p, traits),
        }

    def prepare(self, problem: Problem, param: Param, device: "OpenClDevice") -> Launch:
        p = problem
        source = self._source(
            "conv/conv_direct.cl", p, device.traits, WIDTH=self.lanes, ROWS=self.rows,
            OUTS=self.outs, TAPS=self.taps, STRIDE=self.stride,
        )  # fmt: skip

        def layout() -> Layout:
            by_column = np.arange(p.depth).reshape(-1, p.y.taps, p.x.taps).swapaxes(1, 2)
            return Layout.of_panels(packing.panel_rows(p, self.outs), by_column)

        layer = kernel.layer(p, param, device, Direct, layout, self.outs)
        launch = device.launcher(source, self._items(p), *layer, group=self.group)
        return kernel.single(launch, device)

    def _items(self, p: Problem) -> int:
        rows = p.planes * p.groups * ceil_div(p.group_out, self.outs) * ceil_div(p.y.out, self.rows)
        return rows * p.x.out if self.on_gpu else rows


KERNELS = tuple(Direct(s, *tile) for s, tiles in TILES.items() for tile in tiles)
