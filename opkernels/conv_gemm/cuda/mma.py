"""Launch kernels_cuda/gemm/conv_gemm_mma.cu, the implicit GEMM on any GPU's tensor cores."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np

from opkernels._backends.cuda.arguments import Divisor, address, divisor, packer
from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs
from opkernels._kernels.conv.cuda import launcher
from opkernels._kernels.conv.cuda.kernel import CudaKernel, tensor_slowness
from opkernels._kernels.conv.layout import padded
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.cuda import repack, tensor_cores
from opkernels.conv_gemm.cuda.tensor_cores import PIECE, SLICE, Panel

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

# Each entry gives a tile's pixels and output channels, and its warps down and across.
TILES = [(32, 64, 2, 2), (64, 32, 4, 1), (64, 64, 2, 2), (128, 64, 4, 1), (128, 128, 2, 2)]
STEP = 4  # slices in a pipeline stage


class Arguments(NamedTuple):
    src: Annotated[Array, CType.pointer("const char")]
    prologue: tensor_cores.PrologueOperands
    layer: tensor_cores.TensorLayer
    group_bytes: int
    pixel_bytes: int
    steps: int
    columns: Divisor


@dataclass(frozen=True, repr=False)
class Gemm(CudaKernel):
    height: int
    width: int
    down: int
    across: int
    cost_key, dtypes = "mma", launcher.DTYPES
    takes_volumes = takes_borders = True

    @property
    def name(self) -> str:
        return f"gemm_mma_{self.height}x{self.width}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.height, self.width, 64

    @property
    def takes_prologue(self) -> bool:  # type: ignore[override]
        return self.height * self.width <= 128 * 64  # A larger tile has no registers to spare.

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if tensor_cores.is_tf32x3(problem) and self.height * self.width > 64 * 64:
            return 'its tile is too large for float32 with precision="exact"'
        if self._shared_bytes(problem, traits) > traits.shared_bytes:
            return "its stages do not fit in shared memory"
        if self._blocks(problem) >= 2**31:
            return "the result has more tiles than a grid has blocks"
        reason = tensor_cores.refusal(problem, traits, STEP * _steps(problem))
        return reason or repack.refusal(problem, PIECE)

    def launches(self, p: Problem) -> int:
        return repack.launches(p, PIECE)

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        rounds, steps = ceil_div(self._blocks(p), traits.processors), _steps(p)
        area, weights = self.height * self.width, STEP * tensor_cores.slice_bytes(p, self.width)
        occupancy = min(traits.shared_bytes // self._shared_bytes(p, traits), 2 + 8192 // area)
        products = area * tensor_cores.products(p) * tensor_slowness(traits)
        turns = ceil_div(rounds, occupancy)
        transformed = bool(p.prologue) * steps * self.height * self.across
        splitting = tensor_cores.is_tf32x3(p) * steps * self.height * self.across
        return {
            "serial": {"launch": 1} | repack.cost_features(p, traits, PIECE),
            "issue": {
                "products": rounds * steps * products,
                "gathers": rounds * steps * self.height,
                "splitting": rounds * splitting,
                "prologues": rounds * transformed,
                "weights": rounds * steps * weights,
            }
            | tensor_cores.epilogue(p, "issue", rounds * area),
            "chain": {
                "turn": turns,
                "step": turns * steps,
                "own": turns * steps * products,
                "own_splitting": turns * splitting,
                "prologue": turns * transformed,
            }
            | tensor_cores.epilogue(p, "chain", turns * area),
            "memory": costs.memory(p, traits, self._columns(p) * steps * weights),
        }

    def sources(self, problem: Problem) -> Iterator[Source]:
        yield from (self._source(problem, form) for form in tensor_cores.formats(problem))
        yield repack.source(problem)

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        return repack.before(lambda p: self._prepare(p, param, device), problem, PIECE, device)

    def _prepare(self, p: Problem, param: Param, device: "CudaDevice") -> Launch:
        form, layer = tensor_cores.tensor_layer(p, param, device, self._panel, _by_step, p.x.out)
        launch = device.launcher(
            self._source(p, form), self._blocks(p), 32 * self.down * self.across,
            self._shared_bytes(p, device.traits), dependent=True,
        )  # fmt: skip
        sizes = repack.group_bytes(p, PIECE), repack.pixel_bytes(p, PIECE), _steps(p)
        operands = tensor_cores.PrologueOperands(PER_CALL, PER_CALL)
        pack = packer(Arguments(PER_CALL, operands, layer, *sizes, divisor(self._columns(p))))

        def bind(src: Array, dst: Array, _: None, residual: Array = None) -> Callable[[], None]:
            fields = *tensor_cores.sources_of(src), dst.data.ptr, address(residual)
            return functools.partial(launch, pack(*fields))

        return Launch(bind)

    def _blocks(self, p: Problem) -> int:
        return ceil_div(p.pixels, self.height) * self._columns(p)

    def _columns(self, p: Problem) -> int:
        return p.groups * ceil_div(p.group_out, self.width)

    def _shared_bytes(self, p: Problem, traits: Traits) -> int:
        stages = 3 if traits.capability >= 80 else 1
        return stages * STEP * (self.height * SLICE + tensor_cores.slice_bytes(p, self.width))

    @property
    def _panel(self) -> Panel:
        return Panel(self.width, self.width // self.across)

    def _source(self, p: Problem, form: str) -> Source:
        return self._panel.source(
            "gemm/conv_gemm_mma.cu", p, form,
            BM=self.height, DOWN=self.down, ACROSS=self.across,
        )  # fmt: skip


def _by_step(taps: np.ndarray, itemsize: int) -> np.ndarray:
    return padded(tensor_cores.by_tap(taps, itemsize), STEP * SLICE // itemsize)


def _steps(p: Problem) -> int:
    return ceil_div(p.taps * tensor_cores.slices_per_tap(p), STEP)


KERNELS = tuple(Gemm(*tile) for tile in TILES)
