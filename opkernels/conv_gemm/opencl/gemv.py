"""Launch kernels_cl/gemm/conv_gemv.cl, the GEMV for OpenCL."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from opkernels._backends.opencl.traits import Traits
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.opencl import kernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.gemv import Gemv

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice


@dataclass(frozen=True, repr=False)
class OpenClGemv(Gemv, kernel.OpenClKernel):
    schedule: str
    lanes: int
    vectors: int
    items: int  # At most this many work-items split K, the reduction dimension.
    algorithm = "row"

    @property
    def name(self) -> str:
        return f"gemm_{self.schedule}_row"

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    @property
    def tile(self) -> tuple[int, int, int]:
        return 1, self.panel, 256

    @property
    def min_local_bytes(self) -> int:
        return 4 * self.items * self.panel

    def largest_buffer(self, p: Problem, traits: Traits) -> int:
        return p.group_in * round_up(p.group_out, self.panel) * p.dtype.itemsize

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        return {"serial": {"launch": 1, "weights": self._weight_bytes(p) / 2}}

    def prepare(self, problem: Problem, param: Param, device: "OpenClDevice") -> Launch:
        p, panel = problem, self.panel
        source = self._source(
            "gemm/conv_gemv.cl",
            p,
            device.traits,
            WIDTH=self.lanes,
            VECTORS=self.vectors,
            ITEMS=self.items,
        )
        layer = kernel.layer(
            p, param, device, Gemv, lambda: packing.gemm_layout(p, panel, dtype=p.dtype), panel
        )
        group = device.group_size(source, self.items)
        launch = device.launcher(source, ceil_div(p.group_out, panel) * group, *layer, group=group)
        return kernel.single(launch, device)


KERNELS = (
    OpenClGemv(kernel.CPU, 16, 16, 1),
    OpenClGemv(kernel.GPU, 4, 2, 256),
)
