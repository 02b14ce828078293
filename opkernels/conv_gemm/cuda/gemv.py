"""Launch the GEMV in kernels_cuda/gemm/conv_gemv.cu."""

from typing import TYPE_CHECKING, NamedTuple

from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.cuda import launcher
from opkernels._kernels.conv.cuda.kernel import CudaKernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.gemv import Gemv

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

THREADS, LANES = 1024, 4  # LANES threads read a row of weights, 16 bytes each.


class Arguments(NamedTuple):
    src: launcher.Src
    layer: launcher.Layer


class CudaGemv(Gemv, CudaKernel):
    name, cost_key, tile = "gemm_row", "row", (1, 8 * LANES, THREADS // LANES)

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        return {
            "serial": {"launch": 1},
            "memory": costs.memory(p, traits, self._weight_bytes(p) / 2),
        }

    def sources(self, problem: Problem) -> tuple[Source]:
        return (launcher.source("gemm/conv_gemv.cu", problem, THREADS=THREADS, LANES=LANES),)

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        p, width = problem, LANES * 16 // problem.dtype.itemsize
        blocks = ceil_div(p.group_out, width)
        launch = device.launcher(*self.sources(p), blocks, THREADS, dependent=True)

        def pack() -> list[Array]:
            layout = packing.gemm_layout(p, width, dtype=p.dtype)
            return packing.constants(p, param, device, layout, width)

        constants = param._pack((self, p.dtype, device), pack)
        return launcher.single(launch, Arguments(PER_CALL, launcher.layer(p, param, constants)))


KERNELS = (CudaGemv(),)
