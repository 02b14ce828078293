"""Launch kernels_cl/gemm/conv_gemm_float64.cl."""

from typing import TYPE_CHECKING

from opkernels._backends.opencl.traits import Traits
from opkernels._core.dtypes import FLOAT64
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.opencl import kernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice

WIDTH, GROUP = 8, 64


class Float64Gemm(kernel.OpenClKernel):
    name, dtypes, tile = "gemm_float64", (FLOAT64,), (GROUP, WIDTH, 4)
    algorithm, schedule = "gemm", kernel.GPU
    takes_volumes = takes_borders = True

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        return None if traits.has_float64 else "the device has no float64"

    def largest_buffer(self, p: Problem, traits: Traits) -> int:
        return 8 * p.groups * round_up(p.group_out, WIDTH) * p.depth

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        return {"serial": {"launch": 1}, "issue": {"products": self._items(p) * WIDTH * p.depth}}

    def prepare(self, problem: Problem, param: Param, device: "OpenClDevice") -> Launch:
        p = problem
        source = self._source("gemm/conv_gemm_float64.cl", p, device.traits, WIDTH=WIDTH)
        layer = kernel.layer(
            p, param, device, self, lambda: packing.gemm_layout(p, WIDTH, dtype=FLOAT64), WIDTH
        )
        return kernel.single(device.launcher(source, self._items(p), *layer, group=GROUP), device)

    def _items(self, p: Problem) -> int:
        return p.pixels * p.groups * ceil_div(p.group_out, WIDTH)


KERNELS = (Float64Gemm(),)
