"""Launch the CPU kernel for windowed reductions, which is in kernel.py."""

import math
from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import ByteConstants
from opkernels._backends.cpu.target import LANES as REGISTER_FLOATS
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch, unpacked
from opkernels._core.quantised import Arithmetic, Rounding
from opkernels._kernels.window.cpu.abi import LANES, Arguments, Taps
from opkernels._kernels.window.problem import Problem, Table, Window

# These count vector loads. The upper limit splits a long row, so that Ctrl-C need not wait for it.
LOADS_PER_TASK, MAX_LOADS_PER_TASK = 2048, 1 << 18
MODULE = "opkernels._kernels.window.cpu.kernel"


class Vectors(Window):
    device, name, tile = "cpu", "window_vectors", (LANES,)

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        p, (isa, threads, _) = problem, device.traits
        rows, loads = p.images * p.y.outputs, p.x.outputs * p.y.taps * p.x.taps
        block_rows = ceil_div(LOADS_PER_TASK, loads * ceil_div(p.channels, LANES))
        few_rows = rows < 4 * threads
        channels = round_up(ceil_div(LOADS_PER_TASK, loads), 4) * LANES if few_rows else p.channels
        vectors = ceil_div(MAX_LOADS_PER_TASK, p.y.taps * p.x.taps)
        channels = min(channels, vectors * LANES)
        columns = ceil_div(vectors, ceil_div(min(channels, p.channels), LANES))
        with np.errstate(over="ignore"):
            arguments = Arguments(
                p.sizes(), _taps(p.y), _taps(p.x),
                np.array([p.fill], np.float32), np.arange(LANES) * p.area,
                block_rows, columns, channels, ByteConstants.of(p.arithmetic or Arithmetic()),
            )  # fmt: skip
        kernel = _kernel(p, isa)
        box, block = (rows, p.x.outputs, p.channels), (block_rows, columns, channels)
        tasks = math.prod(map(ceil_div, box, block))
        total = rows * loads * ceil_div(p.channels, LANES)
        parallel = Parallel(kernel, arguments, tasks, threads, loads=total)
        return Launch(lambda src, dst, workspace: parallel.bind(dst, *unpacked(src)))


def _kernel(p: Problem, isa: str) -> int:
    mode, lanes = p.mode, LANES
    if p.arithmetic and all((t.array()["offset"][:, 0] >= 0).all() for t in (p.y, p.x)):
        zero = p.arithmetic.x_zero
        if mode == "max" and p.arithmetic == Arithmetic(zero, rounding=Rounding(zero)):
            mode, lanes = "select", 4 * REGISTER_FLOATS[isa]
            lanes = lanes if p.channels >= lanes else LANES
        elif mode == "sum" and all(map(_blends, (p.y, p.x))):
            return compiler.function(f"{MODULE}:blend_bytes")
    return compiler.function(f"{MODULE}:windows", isa, p.source.dtype, p.floats, mode, lanes)


def _blends(table: Table) -> bool:
    return table.taps <= 2 and table.array()["number"][:, 0].max() <= 1


def _taps(table: Table) -> Taps:
    taps = table.array()
    offsets, numbers = (taps[name].astype(np.int64) for name in ("offset", "number"))
    return Taps((offsets >= 0).sum(1, np.int64), offsets, taps["weight"].copy(), numbers)


KERNELS = (Vectors(),)
