"""Launch kernel.py, the CPU's batched matrix product."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import workspace_layout
from opkernels._backends.cpu.target import Traits
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.dtypes import FLOAT32
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.gemm.cpu.abi import Arguments
from opkernels._kernels.gemm.problem import CHUNK, Batch, Gemm, Problem

# A register tile is rows by columns. The narrow ones serve results with few columns.
TILES = {"avx512": [(6, 64), (10, 16)], "avx2": [(6, 16)], "neon": [(6, 16)], "generic": [(6, 8)]}
MAX_ROWS, MAX_COLUMNS = 240, 256  # These limits keep a block in the L2 cache.
# Packing a panel costs about as much as so many more rows, and reading `a` as so many more columns.
PACKING_ROWS, READING_COLUMNS = 12, 8
MIN_TASK_PRODUCTS = 1 << 17  # Fewer multiply-adds do not repay waking another thread.
FACTORY = "opkernels._kernels.gemm.cpu.kernel:matmul"


@dataclass(frozen=True, repr=False)
class Blocked(Gemm):
    isa: str
    height: int
    width: int
    device = "cpu"

    @property
    def name(self) -> str:
        return f"matmul_{self.isa}_{self.height}x{self.width}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.height, self.width, CHUNK

    def unavailable(self, traits: Traits) -> str | None:
        return None if traits.isa == self.isa else f"it is for {self.isa}, not {traits.isa}"

    def cost(self, problem: Problem, traits: Traits) -> float:
        """Count a step's loads and multiplies. Each panel broadcasts the elements of `a` again."""
        return ceil_div(problem.batch.product.columns, self.width) * (self.width + LINE)

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        batch, dtype = problem.batch, problem.a.dtype
        p, steps = batch.product, min(batch.product.depth, CHUNK)
        products = batch.tiles(1, self.width) * self.width * p.depth
        threads = min(device.traits.threads, 1 + products // MIN_TASK_PRODUCTS)
        rows, columns = self._block(batch, threads)
        lines, length = (rows, steps) if p.a.along_depth else (steps, rows)
        in_place = dtype == FLOAT32 and p.a.along_depth and p.a.step == 1
        # An odd number of cache lines keeps the staged lines out of each other's cache sets.
        pitch = 0 if in_place else (ceil_div(length, LINE) | 1) * LINE
        arguments = Arguments(
            p, np.array(batch.axes, np.int64), len(batch.axes), np.array([problem.scale], "f"),
            rows, columns, ceil_div(p.rows, rows), ceil_div(p.columns, columns), pitch,
            np.arange(steps, dtype=np.int64) * (1 if p.a.along_depth else pitch),
            **workspace_layout(
                panel=steps * self.width, staged=lines * pitch,
                totals=rows * columns * (p.depth > CHUNK),
            ),
        )  # fmt: skip
        kernel = compiler.function(FACTORY, self.height, self.width, self.isa, dtype, problem.dtype)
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


KERNELS = tuple(Blocked(isa, *tile) for isa, tiles in TILES.items() for tile in tiles)
