"""Launch matmul_mma.cu and matmul_simt.cu in kernels_cuda/gemm."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opkernels._backends.cuda.arguments import address, packer
from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.tensor import Array
from opkernels._kernels.conv.cuda.formats import SLICE, formats_of, why_not
from opkernels._kernels.gemm.problem import Arguments, Gemm, Problem

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

STAGES, ROW = 3, 4 * SLICE  # the steps that shared memory holds, and the bytes of depth in each


@dataclass(frozen=True, repr=False)
class Simt(Gemm):
    """A block computes a tile of `height` rows by `width` columns."""

    height: int
    width: int
    device = "cuda"

    @property
    def name(self) -> str:
        return f"matmul_simt_{self.height}x{self.width}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.height, self.width, 64

    @property
    def threads(self) -> int:
        return self.height * self.width // 16

    def shared_bytes(self, p: Problem) -> int:
        return 0

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        too_many = problem.batch.tiles(self.height, self.width) >= 2**31
        return "the result has more tiles than a grid has blocks" if too_many else None

    def cost(self, problem: Problem, traits: Traits) -> float:
        """Estimate the busiest SM's microseconds for a unit of depth, at 128 FMAs a cycle."""
        return self._rounds(problem, traits) * self.height * self.width / 128e3

    def _rounds(self, p: Problem, traits: Traits) -> int:
        return ceil_div(p.batch.tiles(self.height, self.width), traits.processors)

    def sources(self, problem: Problem) -> tuple[Source]:
        return (self._source("gemm/matmul_simt.cu", problem),)

    def _source(self, file: str, p: Problem, **defines: object) -> Source:
        a, b = p.batch.product.a, p.batch.product.b
        return Source.of(
            file, SRC=p.a.dtype, DST=p.dtype, BM=self.height, BN=self.width,
            A_ALONG_DEPTH=a.along_depth, B_ALONG_DEPTH=b.along_depth, **defines,
        )  # fmt: skip

    def prepare(self, problem: Problem, param: Any, device: "CudaDevice") -> Launch:
        batch, (source,), pack = problem.batch, self.sources(problem), packer(Arguments.of(problem))
        blocks, shared = batch.tiles(self.height, self.width), self.shared_bytes(problem)
        launch = device.launcher(source, blocks, self.threads, shared, dependent=True)

        def bind(src: tuple[Array, Array], dst: Array, workspace: None) -> functools.partial:
            return functools.partial(launch, pack(*map(address, (dst, *batch.operands(src)))))

        return Launch(bind)


@dataclass(frozen=True, repr=False)
class Mma(Simt):
    """The block has `down` by `across` warps, which multiply on the tensor cores."""

    down: int
    across: int

    @property
    def name(self) -> str:
        return f"matmul_mma_{self.height}x{self.width}"

    @property
    def threads(self) -> int:
        return 32 * self.down * self.across

    def shared_bytes(self, p: Problem) -> int:
        """A shallow product leaves stages unused, and so lets more blocks share an SM."""
        steps = ceil_div(p.batch.product.depth * p.a.dtype.itemsize, ROW)
        return min(max(steps, 1), STAGES) * (self.height + self.width) * ROW

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p, dtype = problem, problem.a.dtype
        if formats_of(dtype, p.precision) == ("TF32X3",) and self.height * self.width > 64 * 64:
            return 'its tile is too large for float32 with precision="exact"'
        if self.shared_bytes(p) > traits.shared_bytes:
            return "its stages do not fit in shared memory"
        slices = ceil_div(p.batch.product.depth * dtype.itemsize, SLICE)
        return why_not(dtype, p.precision, traits, slices, 1) or super().refusal(p, traits)

    def cost(self, problem: Problem, traits: Traits) -> float:
        """Count the multiplies, and the copies into shared memory."""
        work = self.height * self.width + 64 * (self.height + self.width)
        return self._rounds(problem, traits) * work / 1024e3

    def sources(self, problem: Problem) -> tuple[Source]:
        (form,) = formats_of(problem.a.dtype, problem.precision)
        warps = {"DOWN": self.down, "ACROSS": self.across}
        return (self._source("gemm/matmul_mma.cu", problem, FORMAT=form, **warps),)


KERNELS = (Mma(64, 64, 2, 2), Mma(128, 128, 2, 4), Simt(64, 64))
