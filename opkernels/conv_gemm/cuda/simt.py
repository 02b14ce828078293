"""Launch kernels_cuda/gemm/conv_gemm.cu, the implicit GEMM on any GPU's CUDA cores."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np

from opkernels._backends.cuda.traits import Traits
from opkernels._core import structs
from opkernels._core.dtypes import FLOAT64
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.cuda import launcher
from opkernels._kernels.conv.cuda.kernel import CudaKernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.conv.structs import CHUNK

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

TILES = [(64, 64), (128, 32), (32, 32), (128, 16)]  # pixels by output channels
STEP = 16  # products of the reduction dimension in one step (BK)
THREADS = 256


class Product(NamedTuple):
    """An entry of the im2col table locates a product's input, relative to its window's corner."""

    channel: int  # -1 past the last product
    dy: int
    dx: int
    dz: int


class Arguments(NamedTuple):
    src: launcher.Src
    layer: launcher.Layer
    products: Annotated[Array, CType.pointer("const Product")]


@dataclass(frozen=True, repr=False)
class Gemm(CudaKernel):
    height: int
    width: int
    cost_key, dtypes = "general", (*launcher.DTYPES, FLOAT64)
    takes_volumes = takes_borders = True

    @property
    def name(self) -> str:
        return f"gemm_general_{self.height}x{self.width}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.height, self.width, STEP

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if self._blocks(problem) >= 2**31:
            return "the result has more tiles than a grid has blocks"
        return None

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        rounds, steps = ceil_div(self._blocks(p), traits.processors), ceil_div(p.depth, STEP)
        each = {"step": 1, "products": self.height * self.width, "gathers": self.height}
        return {
            "serial": {"launch": 1, "latency": steps, "round": rounds},
            "issue": {name: rounds * steps * count for name, count in each.items()},
            "memory": costs.memory(p, traits),
        }

    def sources(self, problem: Problem) -> tuple[Source]:
        tile = {"BM": self.height, "BN": self.width, "BK": STEP, "CHUNK": CHUNK}
        return (
            launcher.source(
                "gemm/conv_gemm.cu", problem, CHANNELS_LAST=problem.channels_last, **tile
            ),
        )

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        p = problem
        launch = device.launcher(*self.sources(p), self._blocks(p), THREADS, dependent=True)

        def pack() -> list[Array]:
            kind = np.int32 if p.quantised else np.float64 if p.dtype == FLOAT64 else np.float32
            layout = packing.gemm_layout(p, self.width, STEP, kind)
            constants = packing.constants(p, param, device, layout, self.width)
            return [*constants, device.constant(_products(p))]

        *constants, products = param._pack((self, p.dtype, device), pack)
        return launcher.single(
            launch, Arguments(PER_CALL, launcher.layer(p, param, constants), products)
        )

    def _blocks(self, p: Problem) -> int:
        return ceil_div(p.pixels, self.height) * p.groups * ceil_div(p.group_out, self.width)


def _products(p: Problem) -> np.ndarray:
    """Return the im2col table, which has a `Product` for each row of the weights."""
    plane, row, column, channel = packing.tap_major_indices(p)
    table = np.full(round_up(p.depth, STEP), -1, structs.numpy_fields(Product))
    used = table[: p.depth]
    used["channel"], used["dy"], used["dx"] = channel, row * p.y.dilation, column * p.x.dilation
    used["dz"] = plane * p.z.dilation
    return table.view(np.int32)


KERNELS = tuple(Gemm(*tile) for tile in TILES)
