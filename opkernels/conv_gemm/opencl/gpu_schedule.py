"""Implicit GEMM for OpenCL's GPUs: the launcher of kernels_cl/gemm/conv_gemm_gpu.cl."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from opkernels._backends.opencl.traits import Traits
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.opencl import kernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice

# A work-group's pixels, channels and products in a step; an item's pixels and channels; and slices
TILES = [
    (128, 128, 16, 8, 8, 1),
    (64, 64, 16, 8, 4, 1),
    (64, 32, 32, 8, 4, 2),
    (32, 32, 32, 4, 4, 2),
    (16, 16, 64, 4, 4, 16),
    (64, 16, 16, 4, 4, 1),
    (32, 32, 16, 4, 4, 1),
]
DESKTOP_LOCAL = 48 << 10  # GPUs with less are phones', which lack the registers for 8 × 8 sums
PRODUCT = np.dtype([("offset", np.int64), ("dy", np.int32), ("dx", np.int32)])


@dataclass(frozen=True, repr=False)
class Gemm(kernel.OpenClKernel):
    height: int
    width: int
    step: int
    rows: int
    columns: int
    slices: int
    algorithm, schedule, dtypes = "gemm", kernel.GPU, kernel.DTYPES

    @property
    def name(self) -> str:
        return f"gemm_gpu_{self.height}x{self.width}_by_{self.least_items}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.height, self.width, self.step

    @property
    def least_items(self) -> int:
        return self.height // self.rows * self.width // self.columns * self.slices

    @property
    def least_local(self) -> int:
        staged = 2 * self.step * (self.height + 4 + self.width)
        results = self.slices * self.height // self.rows * 16 * (self.width // self.columns + 1)
        return 4 * (max(staged, results) + 2 * self.width)

    def largest_buffer(self, p: Problem, traits: Traits) -> int:
        return 4 * p.groups * round_up(p.group_out, self.width) * round_up(p.depth, self.step)

    def unavailable(self, traits: Traits) -> str | None:
        if self.rows * self.columns > 32 and traits.local_bytes < DESKTOP_LOCAL:
            return "a GPU with so little local memory lacks the registers for it"
        return super().unavailable(traits)

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if problem.pixels >= 2**31 or self._groups(problem) >= 2**31:
            return "the result has more pixels or tiles than it can count"
        if traits.unfit and self._build(problem, traits) in traits.unfit:
            return f"the device lacks the registers for work-groups of {self.least_items}"
        return None

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        rounds, steps = ceil_div(self._groups(p), traits.processors), ceil_div(p.depth, self.step)
        outputs, own = self.height * self.width, self.rows * self.columns
        gathers = self.height * self.step / (_pack(p) if p.channels_last else 1)
        resident = max(32768 // (self.least_items * (own + 24)), 1)
        turns, scalar = ceil_div(rounds, resident), not p.channels_last or p.group_out % 4 > 0
        return {
            "serial": {"launch": 1, "squares": own},
            "issue": {
                "products": rounds * steps * outputs * self.step,
                "reads": rounds * steps * outputs * self.step * (1 / self.rows + 1 / self.columns),
                "gathers": rounds * steps * gathers,
                "tested": rounds * steps * gathers * (_pack(p) == 1),
                "apart": rounds * steps * gathers * (p.channels_last and _pack(p) == 1),
                "staged": rounds * steps * self.step * (self.height + self.width),
                "steps": rounds * steps * self.least_items,
                "items": rounds * self.least_items,
                "outputs": rounds * outputs,
                "scalar": rounds * outputs * scalar,
            },
            "chain": {
                "turn": turns,
                "own_outputs": turns * own / self.slices,
                "waits": turns * steps,
                "own": turns * steps * own * self.step / self.slices,
                "own_gathers": turns * steps * gathers / self.least_items,
            },
            "memory": costs.memory(p, traits, self.largest_buffer(p, traits)),
        }

    def prepare(self, problem: Problem, param: Param, device: "OpenClDevice") -> Launch:
        p, items = problem, self.least_items
        layer = kernel.layer(
            p, param, device, (Gemm, self.step),
            lambda: packing.panels(packing.tap_major(p, param), self.width, self.step), self.width,
        )  # fmt: skip
        launch = device.launcher(
            self._build(p, device.traits), self._groups(p) * items,
            *layer, device.constant(self._products(p)), group=items, exact=True,
        )  # fmt: skip
        return kernel.single(launch, device)

    def _build(self, p: Problem, traits: Traits) -> Source:
        return self._source(
            "gemm/conv_gemm_gpu.cl", p, traits, WIDTH=4, BM=self.height, BN=self.width, BK=self.step,
            TM=self.rows, TN=self.columns, SLICES=self.slices, PACK=_pack(p),
            ADJACENT=_pack(p) == 4 and p.channels_last,
        )  # fmt: skip

    def _groups(self, p: Problem) -> int:
        return p.groups * ceil_div(p.pixels, self.height) * ceil_div(p.group_out, self.width)

    def _products(self, p: Problem) -> np.ndarray:
        pack, channels = _pack(p), p.groups * p.group_in
        row, column, channel = np.indices((p.y.taps, p.x.taps, p.group_in)).reshape(3, -1)[
            :, ::pack
        ]
        table = np.zeros((round_up(p.depth, self.step) + self.step) // pack, PRODUCT)
        real, dy, dx = table[: len(row)], row * p.y.dilation, column * p.x.dilation
        pixel = dy * p.x.size + dx
        offset = (
            pixel * channels + channel if p.channels_last else channel * p.y.size * p.x.size + pixel
        )
        # From any corner, this far up is outside.
        table["dy"] = p.y.before - p.y.padded
        real["offset"], real["dy"], real["dx"] = offset, dy, dx
        return table


def _pack(p: Problem) -> int:
    return 4 if p.group_in % 4 == 0 else 1


KERNELS = tuple(Gemm(*tile) for tile in TILES)
