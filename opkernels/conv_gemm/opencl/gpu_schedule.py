"""Launch kernels_cl/gemm/conv_gemm_gpu.cl, the implicit GEMM for OpenCL's GPUs."""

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

# Each is (BM, BN, BK, TM, TN, SLICES), which are the fields of `Gemm`.
TILES = [
    (128, 128, 16, 8, 8, 1),
    (64, 64, 16, 8, 4, 1),
    (64, 32, 32, 8, 4, 2),
    (32, 32, 32, 4, 4, 2),
    (16, 16, 64, 4, 4, 16),
    (64, 16, 16, 4, 4, 1),
    (32, 32, 16, 4, 4, 1),
]
# GPUs with less local memory are mobile ones, which lack the registers for 8 × 8 accumulators.
DESKTOP_LOCAL_BYTES = 48 << 10
IM2COL_ENTRY = np.dtype([("offset", np.int64), ("dy", np.int32), ("dx", np.int32)])


@dataclass(frozen=True, repr=False)
class Gemm(kernel.OpenClKernel):
    height: int  # BM: a work-group's pixels
    width: int  # BN: a work-group's output channels
    step: int  # BK: the elements of K, the reduction dimension, in one step
    rows: int  # TM: a work-item's pixels
    columns: int  # TN: a work-item's output channels
    slices: int  # This many work-items split each step of K.
    algorithm, schedule, dtypes = "gemm", kernel.GPU, kernel.DTYPES
    takes_prologue = takes_volumes = takes_borders = True

    @property
    def name(self) -> str:
        return f"gemm_gpu_{self.height}x{self.width}_by_{self.min_group_size}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.height, self.width, self.step

    @property
    def min_group_size(self) -> int:
        return self.height // self.rows * self.width // self.columns * self.slices

    @property
    def min_local_bytes(self) -> int:
        staged = 2 * self.step * (self.height + 4 + self.width)
        results = self.slices * self.height // self.rows * 16 * (self.width // self.columns + 1)
        return 4 * (max(staged, results) + 2 * self.width)

    def largest_buffer(self, p: Problem, traits: Traits) -> int:
        return 4 * p.groups * round_up(p.group_out, self.width) * round_up(p.depth, self.step)

    def unavailable(self, traits: Traits) -> str | None:
        if self.rows * self.columns > 32 and traits.local_bytes < DESKTOP_LOCAL_BYTES:
            return "a GPU with so little local memory lacks the registers for it"
        return super().unavailable(traits)

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if problem.pixels >= 2**31 or self._work_groups(problem) >= 2**31:
            return "the result has too many pixels or tiles for 32-bit indices"
        if problem.prologue and _pack(problem) == 1:
            return "a prologue needs channels in multiples of 4"
        if traits.unfit and self._build(problem, traits) in traits.unfit:
            return f"the device lacks the registers for work-groups of {self.min_group_size}"
        return None

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        rounds = ceil_div(self._work_groups(p), traits.processors)
        steps = ceil_div(p.depth, self.step)
        outputs, accumulators = self.height * self.width, self.rows * self.columns
        gathers = self.height * self.step / (_pack(p) if p.channels_last else 1)
        resident = max(32768 // (self.min_group_size * (accumulators + 24)), 1)
        waves, scalar = ceil_div(rounds, resident), not p.channels_last or p.group_out % 4 > 0
        return {
            "serial": {"launch": 1, "squares": accumulators},
            "issue": {
                "products": rounds * steps * outputs * self.step,
                "reads": rounds * steps * outputs * self.step * (1 / self.rows + 1 / self.columns),
                "gathers": rounds * steps * gathers,
                "tested": rounds * steps * gathers * (_pack(p) == 1),
                "apart": rounds * steps * gathers * (p.channels_last and _pack(p) == 1),
                "staged": rounds * steps * self.step * (self.height + self.width),
                "steps": rounds * steps * self.min_group_size,
                "items": rounds * self.min_group_size,
                "outputs": rounds * outputs,
                "scalar": rounds * outputs * scalar,
            },
            "chain": {
                "turn": waves,
                "own_outputs": waves * accumulators / self.slices,
                "waits": waves * steps,
                "own": waves * steps * accumulators * self.step / self.slices,
                "own_gathers": waves * steps * gathers / self.min_group_size,
            },
            "memory": costs.memory(p, traits, self.largest_buffer(p, traits)),
        }

    def prepare(self, problem: Problem, param: Param, device: "OpenClDevice") -> Launch:
        p, items = problem, self.min_group_size
        layer = kernel.layer(
            p, param, device, (Gemm, self.step),
            lambda: packing.gemm_layout(p, self.width, self.step), self.width,
        )  # fmt: skip
        launch = device.launcher(
            self._build(p, device.traits), self._work_groups(p) * items,
            *layer, *map(device.constant, self._im2col_tables(p)), group=items, exact=True,
        )  # fmt: skip
        return kernel.single(launch, device)

    def _build(self, p: Problem, traits: Traits) -> Source:
        return self._source(
            "gemm/conv_gemm_gpu.cl", p, traits, WIDTH=4, BM=self.height, BN=self.width,
            BK=self.step, TM=self.rows, TN=self.columns, SLICES=self.slices, PACK=_pack(p),
            ADJACENT=_pack(p) == 4 and p.channels_last,
        )  # fmt: skip

    def _work_groups(self, p: Problem) -> int:
        return p.groups * ceil_div(p.pixels, self.height) * ceil_div(p.group_out, self.width)

    def _im2col_tables(self, p: Problem) -> tuple[np.ndarray, np.ndarray]:
        """Build the tables that locate each pack of K relative to a window's first corner."""
        pack, volume = _pack(p), p.z.size * p.y.size * p.x.size
        plane, row, column, channel = packing.tap_major_indices(p)[:, ::pack]
        table = np.zeros((round_up(p.depth, self.step) + self.step) // pack, IM2COL_ENTRY)
        real, depths = table[: len(row)], np.full(len(table), -1, np.int32)
        dz, dy, dx = plane * p.z.dilation, row * p.y.dilation, column * p.x.dilation
        pixel = (dz * p.y.size + dy) * p.x.size + dx
        offset = (
            pixel * p.src_pixel_stride + channel if p.channels_last else channel * volume + pixel
        )
        # Entries past the end of K point above the image from every window, so they load zeros.
        table["dy"] = p.y.before - p.y.padded
        real["offset"], real["dy"], real["dx"], depths[: len(row)] = offset, dy, dx, dz
        return table, depths


def _pack(p: Problem) -> int:
    """Return how many input channels the kernel gathers at once."""
    return 4 if p.group_in % 4 == p.src_pixel_stride % 4 == 0 else 1


KERNELS = tuple(Gemm(*tile) for tile in TILES)
