"""Launch kernel.py and amx_kernel.py, the CPU's batched matrix products."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import LANES, SHARED_AMX, Traits
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.dtypes import FLOAT16, FLOAT32
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.conv.cpu.blocks import odd_line_pitch
from opkernels._kernels.conv.cpu.costs import HYPERTHREAD_SLOWDOWN
from opkernels._kernels.conv.cpu.tile_formats import CYCLES, SIDE, SIX_PRODUCTS, Format, format_of
from opkernels._kernels.gemm.cpu.abi import Arguments
from opkernels._kernels.gemm.problem import CHUNK, Batch, Gemm, Problem

# A register tile is rows by columns. The narrow ones serve results with few columns.
TILES = {"avx512": [(6, 64), (10, 16)], "avx2": [(6, 16)], "neon": [(6, 16)], "generic": [(6, 8)]}
MAX_ROWS, MAX_COLUMNS = 240, 256  # These limits keep a block in the L2 cache.
# Packing a panel costs about as much as so many more rows, and reading `a` as so many more columns.
PACKING_ROWS, READING_COLUMNS = 12, 8
MIN_TASK_PRODUCTS = 1 << 17  # Fewer multiply-adds do not repay waking another thread.
FACTORY = "opkernels._kernels.gemm.cpu.kernel:matmul"
AMX_FACTORY = "opkernels._kernels.gemm.cpu.amx_kernel:matmul"


class Staging(NamedTuple):
    """This describes how a kernel keeps a chunk of its operands. The sizes count floats."""

    pitch: int
    offsets: np.ndarray | None
    a_size: int
    panel_size: int


class Blocked(Gemm):
    """This is the base class of the kernels whose tasks each compute a block of one product."""

    device = "cpu"
    height: int
    width: int

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.height, self.width, CHUNK

    @abstractmethod
    def _staging(self, problem: Problem, rows: int) -> Staging: ...

    @abstractmethod
    def _compiled(self, problem: Problem, traits: Traits) -> int: ...

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        batch, p = problem.batch, problem.batch.product
        products = batch.tiles(1, self.width) * self.width * p.depth
        threads = min(device.traits.threads, 1 + products // MIN_TASK_PRODUCTS)
        rows, columns = self._block(batch, threads)
        pitch, offsets, a_size, panel_size = self._staging(problem, rows)
        arguments = Arguments(
            p, np.array(batch.axes, np.int64), len(batch.axes), np.array([problem.scale], "f"),
            rows, columns, ceil_div(p.rows, rows), ceil_div(p.columns, columns), pitch, offsets,
            **workspace_layout(
                panel=panel_size, staged=a_size, totals=rows * columns * (p.depth > CHUNK)
            ),
        )  # fmt: skip
        kernel = self._compiled(problem, device.traits)
        parallel = Parallel(kernel, arguments, batch.tiles(rows, columns), threads, products)
        return Launch(
            lambda src, dst, workspace: parallel.bind(*batch.operands(src), dst, workspace),
            4 * arguments.share * parallel.threads,
        )

    def _block(self, batch: Batch, threads: int) -> tuple[int, int]:
        """Choose the rows and columns of a task that let the threads finish soonest."""

        def even_sizes(total: int, most: int, multiple: int) -> set[int]:
            fewest = ceil_div(total, most)
            counts = {
                round_up(fewest, threads),
                *(fewest << n for n in range(threads.bit_length())),
            }
            return {round_up(ceil_div(total, count), multiple) for count in counts}

        def time(block: tuple[int, int]) -> int:
            rounds = ceil_div(batch.tiles(*block), threads)
            return rounds * (block[0] + PACKING_ROWS) * (block[1] + READING_COLUMNS)

        blocks = (
            (rows, columns)
            for rows in even_sizes(batch.product.rows, MAX_ROWS, self.height)
            for columns in even_sizes(batch.product.columns, MAX_COLUMNS, self.width)
        )
        return min(blocks, key=time)


@dataclass(frozen=True, repr=False)
class OnVectors(Blocked):
    isa: str
    height: int
    width: int

    @property
    def name(self) -> str:
        return f"matmul_{self.isa}_{self.height}x{self.width}"

    def unavailable(self, traits: Traits) -> str | None:
        return None if traits.isa == self.isa else f"it is for {self.isa}, not {traits.isa}"

    def cost(self, problem: Problem, traits: Traits) -> float:
        """Return one product's cycles. Each panel broadcasts the elements of `a` again."""
        rows, columns, depth = problem.batch.product[:3]
        step = ceil_div(columns, self.width) * (self.width + LINE) / (2.5 * LANES[self.isa])
        return (rows + PACKING_ROWS) * (depth + LINE) * step

    def _staging(self, problem: Problem, rows: int) -> Staging:
        a, steps = problem.batch.product.a, min(problem.batch.product.depth, CHUNK)
        lines, length = (rows, steps) if a.along_depth else (steps, rows)
        in_place = problem.a.dtype == FLOAT32 and a.along_depth and a.step == 1
        pitch = 0 if in_place else odd_line_pitch(length)
        offsets = np.arange(steps, dtype=np.int64) * (1 if a.along_depth else pitch)
        return Staging(pitch, offsets, lines * pitch, steps * self.width)

    def _compiled(self, problem: Problem, traits: Traits) -> int:
        dtypes = problem.a.dtype, problem.dtype
        return compiler.function(FACTORY, self.height, self.width, self.isa, *dtypes)


class OnTiles(Blocked):
    name, height, width = "matmul_amx", SIDE, SIDE

    def unavailable(self, traits: Traits) -> str | None:
        return traits.lacks_matrix_unit

    def cost(self, problem: Problem, traits: Traits) -> float:
        """Return one product's cycles, from the squares that it packs, multiplies and writes."""
        rows, columns, depth = problem.batch.product[:3]
        form = _format(problem)
        m, n, k = (ceil_div(size, SIDE) for size in (rows, columns, depth))
        packed = k * (m * ceil_div(columns, MAX_COLUMNS) + n * ceil_div(rows, MAX_ROWS))
        products: float = m * n * k * 4 * len(form.terms) * CYCLES
        products *= HYPERTHREAD_SLOWDOWN if SHARED_AMX in traits.features else 1
        return 1000 + 1.2 * products + packed * (250 + 130 * form.pieces) + 350 * m * n

    def _staging(self, problem: Problem, rows: int) -> Staging:
        form, pitch = _format(problem), odd_line_pitch(rows * LINE)
        steps = ceil_div(min(problem.batch.product.depth, CHUNK), form.depth)
        return Staging(pitch, None, steps * form.pieces * pitch, steps * form.step_bytes // 4)

    def _compiled(self, problem: Problem, traits: Traits) -> int:
        constants = problem.a.dtype, problem.dtype, _format(problem), traits.emulates_tiles
        return compiler.function(AMX_FACTORY, traits.isa, *constants)


def _format(problem: Problem) -> Format:
    """Four products would serve float16 only if one operand were finite and split beforehand."""
    dtype = problem.a.dtype
    return SIX_PRODUCTS if dtype == FLOAT16 else format_of(dtype, problem.precision)


KERNELS = (*(OnVectors(isa, *tile) for isa, tiles in TILES.items() for tile in tiles), OnTiles())
