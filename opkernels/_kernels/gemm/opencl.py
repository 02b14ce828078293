"""Launch matmul_cpu.cl and matmul_gpu.cl in kernels_cl/gemm.

Either schedule runs on any device with enough resources, but is fast only on its own kind.
"""

import functools
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opkernels._backends.opencl.traits import Traits
from opkernels._core import structs
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._kernels.conv.opencl.kernel import RESERVED_LOCAL_BYTES
from opkernels._kernels.gemm.problem import CHUNK, Arguments, Gemm, Problem

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice


@dataclass(frozen=True, repr=False)
class Tiled(Gemm):
    """A work-group computes `height` rows by `width` columns, `steps` of the depth at a time."""

    height: int
    width: int
    steps: int
    device = "opencl"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.height, self.width, self.steps

    @property
    def items(self) -> int:
        return 1

    @property
    @abstractmethod
    def local_floats(self) -> int: ...

    @abstractmethod
    def source(self, p: Problem) -> Source: ...

    def unavailable(self, traits: Traits) -> str | None:
        if self.items > traits.max_group_size:
            return f"it needs work-groups of {self.items}, and the limit is {traits.max_group_size}"
        if (size := 4 * self.local_floats) + RESERVED_LOCAL_BYTES > traits.local_bytes:
            return f"it needs {size} bytes of local memory, of {traits.local_bytes}"
        return None

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        unfit = self.source(problem) in traits.unfit
        return "it needs more registers than the device has" if unfit else None

    def _source(self, file: str, p: Problem, **defines: object) -> Source:
        sizes = {"BM": self.height, "BN": self.width, "BK": self.steps}
        return Source.of(file, SRC=p.a.dtype, DST=p.dtype, **sizes, **defines)

    def prepare(self, problem: Problem, param: Any, device: "OpenClDevice") -> Launch:
        batch, arguments = problem.batch, structs.pack(Arguments.of(problem))
        items = batch.tiles(self.height, self.width) * self.items
        launch = device.launcher(
            self.source(problem), items, arguments, group=self.items, exact=True
        )
        return Launch(
            lambda src, dst, workspace: functools.partial(
                launch, device.queue(dst), (dst,), batch.operands(src)
            )
        )


@dataclass(frozen=True, repr=False)
class CpuSchedule(Tiled):
    """The register tile is 6 rows by `vectors` vectors of `lanes`."""

    lanes: int
    vectors: int

    @property
    def name(self) -> str:
        return f"matmul_cpu_{self.height}x{self.width}"

    @property
    def local_floats(self) -> int:
        staged = round_up(self.height, self.lanes) + self.lanes * self.vectors
        return staged * self.steps + self.height * self.width

    def cost(self, problem: Problem, traits: Traits) -> float:
        """Prefer the widest register tile that does not spill."""
        spills = self.lanes * self.vectors > 2 * traits.lanes
        return (1 + 2 * spills) / self.vectors if traits.is_cpu else math.inf

    def source(self, p: Problem) -> Source:
        return self._source("gemm/matmul_cpu.cl", p, ROWS=6, WIDTH=self.lanes, VECTORS=self.vectors)


@dataclass(frozen=True, repr=False)
class GpuSchedule(Tiled):
    """A work-item computes 4 rows by 4 columns."""

    @property
    def name(self) -> str:
        return f"matmul_gpu_{self.height}x{self.width}"

    @property
    def items(self) -> int:
        return self.height * self.width // 16

    @property
    def local_floats(self) -> int:
        return self.steps * (self.height + self.width + 8)

    def cost(self, problem: Problem, traits: Traits) -> float:
        """Count the multiplies and the loads of the busiest compute unit."""
        rounds = ceil_div(problem.batch.tiles(self.height, self.width), traits.processors)
        return math.inf if traits.is_cpu else rounds * self.items * (1 + 64 / self.height)

    def source(self, p: Problem) -> Source:
        return self._source("gemm/matmul_gpu.cl", p, WIDTH=4)


KERNELS = (
    CpuSchedule(96, 128, CHUNK, 16, 2),
    CpuSchedule(24, 64, CHUNK // 2, 16, 1),  # This one fits in 32 KB of local memory.
    GpuSchedule(64, 64, 16),
    GpuSchedule(32, 32, 16),
)
