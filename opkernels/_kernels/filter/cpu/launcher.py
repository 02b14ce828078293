"""This module launches kernel.py, and turns a filter's passes into the steps that it calls."""

import math
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import abi as native
from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.target import LANES
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.dtypes import FLOAT32, INT16, UINT8, UINT16, DType
from opkernels._core.geometry import BORDERS
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._core.tensor import Shape
from opkernels._kernels.filter.cpu import abi
from opkernels._kernels.filter.problem import CHUNK, Filter, Pass, Problem, is_whole
from opkernels._kernels.filter.reference import saturation

ROUTINES, KERNEL = f"{__package__}.routines", f"{__package__}.kernel:lines"
RING_BYTES, MIN_ROW_BYTES, MAX_ROW_BYTES = 28 << 10, 2 << 10, 12 << 10  # The ring should fit L1.
TASK_OUTPUTS, MAX_TASK_PRODUCTS = 1 << 16, 1 << 28
MAX_PLAIN_BOX, RADIX = 7, 4  # A longer box is summed in blocks, or in sums of RADIX sums.
_NO_WRAP = 1 << 62


class Lines(Filter):
    device, name, tile = "cpu", "filter_lines", (8, 128)

    def cost(self, problem: Problem, traits: Any) -> float:
        taps = sum(len(problem.terms(each).weights) for each in problem.passes)
        return problem.outputs_count * taps * problem.accumulator.itemsize

    def prepare(self, problem: Problem, param: Any, device: Cpu, repairs: bool = False) -> Launch:
        """With `repairs`, the launch computes only the lines in which the result has a NaN."""
        p, (isa, threads, _) = problem, device.traits
        program = _Program(p, isa)
        has_nan = repairs and compiler.function(f"{ROUTINES}:nan_finder", isa, p.result.dtype)
        arguments = program.arguments(int(has_nan))
        _, y, x, *_ = arguments.source
        tasks = p.outer * p.axes[0].out * y.tasks * x.tasks
        loads = int(self.cost(p, None)) // (4 * LANES[isa])
        parallel = Parallel(compiler.function(KERNEL), arguments, tasks, threads, loads=loads)

        # The arguments hold the addresses of the program's steps, so `bind` keeps it alive.
        def bind(src: np.ndarray, dst: np.ndarray, workspace: Any, kept: Any = program) -> Any:
            return parallel.bind(src, dst, workspace)

        return Launch(bind, arguments.share * parallel.threads)


def source(p: Problem, isa: str, dtype: DType, steps: Shape, factor: float = 1) -> abi.Source:
    """Describe the arrays, for tasks of so many outputs along each axis and lines of `dtype`."""
    z, y, x = (
        abi.Axis(
            a.size, a.taps, a.before, a.out, BORDERS.index(border), step, ceil_div(a.out, step)
        )
        for a, border, step in zip(p.axes, p.borders, steps, strict=True)
    )
    return abi.Source(
        z, y, x, p.inner, p.source.dtype.itemsize, p.result.dtype.itemsize,
        np.array([p.settings.fill, factor], float),
        compiler.function(f"{ROUTINES}:loader", isa, p.source.dtype, dtype),
    )  # fmt: skip


class _Stage(NamedTuple):
    """A stage is a pass with its accumulator's dtype, and a factor that makes its weights whole."""

    of: Pass
    dtype: DType
    factor: float = 1
    range: tuple[int, int] = (0, 0)  # of its sums, if they are integers


@np.errstate(all="ignore")  # Weights may be huge or infinite.
def _stages(p: Problem) -> list[_Stage]:
    """Sum bytes in 16-bit integers, which doubles the lanes, for as long as that is exact."""
    is_narrow = p.source.dtype == UINT8 and p.accumulator == FLOAT32 and not p.settings.fill
    stages, low, high = [], 0, 255
    for each in p.passes:
        factor = next((2**n for n in range(9) if is_whole(each.weights * 2**n)), 0)
        weights = each.weights * factor
        gains, losses = (weights[side].sum() for side in (weights > 0, weights < 0))
        low, high = low * gains + high * losses, high * gains + low * losses
        fits = [d for d in (UINT16, INT16) if d.limits.min <= low and high <= d.limits.max]
        is_narrow = is_narrow and bool(factor and fits)
        if is_narrow:
            stages.append(_Stage(each, fits[0], factor, (int(low), int(high))))
        else:
            stages.append(_Stage(each, p.accumulator))
    return stages


class _Program:
    """A program lays out a thread's workspace, and lists the steps that make a result's row."""

    def __init__(self, p: Problem, isa: str) -> None:
        self._p, self._isa, self._kept = p, isa, list[Any]()
        stages, (z, y, _) = _stages(p), p.axes
        self._first, self._size = stages[0].dtype, 0
        is_deep = len(stages) > 1 and stages[0].of.axes == (0,)
        self._planes = 1 if is_deep else z.taps
        self._rows, self._columns = self._task(is_deep)
        self._pitch = self._line_bytes(
            max(stages[: 1 + is_deep], key=lambda s: s.dtype.itemsize).dtype
        )
        self._allocate(y.taps * self._planes * self._pitch)
        self._range, self._divisor = stages[-1].range, 1.0  # that the sums still need
        self._deep, self._planes_start = abi.Call(0, 0, 0, 0), self._size
        self._box, self._line_start, self._refills = abi.Box(0, 0, 0, 0), 0, -1
        self._calls: list[abi.Call] = []
        if stages[-1].of.is_box and stages[-1].of.axes == (1,) and y.taps > MAX_PLAIN_BOX:
            stages.append(stages[-1]._replace(of=Pass((2,), (1,), ((0, 0),), "zeros")))
        for stage, following in zip(stages, [*stages[1:], None], strict=True):
            self._divisor *= stage.factor * stage.of.divisor
            out, (axis, *others) = following and following.dtype, stage.of.axes
            if is_deep and axis == 0:
                start = self._allocate(z.taps * self._pitch)
                self._deep = self._weighted(stage, out, start, (self._pitch, 0))
            elif axis == 2 and not others:
                self._across(stage, refills=len(stages) > 1)
            elif stage.of.is_box and not others and y.taps > MAX_PLAIN_BOX and out:
                self._down_a_box(stage, out)
            else:
                steps = self._pitch, self._planes * self._pitch
                wrap = y.taps * self._planes * self._pitch
                self._calls.append(self._weighted(stage, out, 0, steps, wrap))
                self._line_start = self._calls[-1].start

    def arguments(self, has_nan: int) -> abi.Lines:
        p = self._p
        return abi.Lines(
            source(p, self._isa, self._first, (1, self._rows, self._columns), p.headroom),
            self._planes, self._pitch, self._first.itemsize, self._deep, self._planes_start,
            self._box, np.array(self._calls, np.int64), len(self._calls), self._refills,
            self._line_start, has_nan, round_up(self._size, 128),
        )  # fmt: skip

    def _task(self, is_deep: bool) -> tuple[int, int]:
        """Return a task's rows and columns. They fix a box's sums, so threads do not count."""
        (z, y, x), pixel = self._p.axes, self._p.inner * self._first.itemsize
        lines = y.taps * self._planes + z.taps * is_deep
        most = max(
            min(RING_BYTES // lines, MAX_ROW_BYTES) // pixel, MIN_ROW_BYTES // pixel, 6 * x.taps
        )
        block = abi.VECTORS * 4 * LANES[self._isa]
        unit = block // math.gcd(block, pixel)
        columns = min(round_up(ceil_div(x.out, ceil_div(x.out, most)), unit), x.out)
        length, taps = columns * self._p.inner, max(math.prod(each.taps) for each in self._p.passes)
        rows = min(
            max(TASK_OUTPUTS // length, 6 * y.taps), max(MAX_TASK_PRODUCTS // (length * taps), 1)
        )
        return ceil_div(y.out, ceil_div(y.out, rows)), columns

    def _line_bytes(self, dtype: DType) -> int:
        """Return an odd number of cache lines, with room for a block that runs past the end."""
        block = abi.VECTORS * 4 * LANES[self._isa] // min(dtype.itemsize, self._first.itemsize)
        length = (self._columns + self._p.axes[2].taps - 1) * self._p.inner + block
        return (ceil_div(length * dtype.itemsize, 64) | 1) * 64

    def _allocate(self, size: int) -> int:
        self._size += size
        return self._size - size

    def _down_a_box(self, stage: _Stage, out: DType) -> None:
        add, for_line = (
            compiler.function(f"{ROUTINES}:adder", self._isa, stage.dtype, d)
            for d in (stage.dtype, out)
        )
        self._line_start = self._allocate(self._line_bytes(out))
        self._box = abi.Box(add, for_line, self._allocate(self._pitch), self._line_start)
        if self._scaling(stage.dtype, out):  # The next pass needs the sums to be finished.
            one = np.array([self._line_start])
            self._calls.append(self._step(out, one, one, np.ones(1), np.zeros(1), out))
            self._line_start = self._calls[-1].start

    def _across(self, stage: _Stage, refills: bool) -> None:
        """Add the pass along x. A wide box first sums runs of RADIX pixels, then runs of those."""
        p, (taps,), line = self._p, stage.of.taps, self._line_start
        if refills and p.settings.fill and stage.of.border == "zeros":
            self._refills = len(self._calls)
        if not stage.of.is_box or taps <= MAX_PLAIN_BOX:
            self._calls.append(self._weighted(stage, None, line, (0, 0)))
            return
        pixel, runs = p.inner * stage.dtype.itemsize, [(1, line)]
        while taps // runs[-1][0] > MAX_PLAIN_BOX:
            width, line = runs[-1]
            offsets = line + np.arange(RADIX) * width * pixel
            halo = (taps - RADIX * width) * p.inner
            self._calls.append(self._sum(stage.dtype, offsets, stage.dtype, halo))
            runs.append((RADIX * width, self._calls[-1].start))
        places, done = [], 0
        for width, line in reversed(runs):
            while done + width <= taps:
                places.append(line + done * pixel)
                done += width
        self._calls.append(self._sum(stage.dtype, np.array(places), None))

    def _sum(self, dtype: DType, offsets: np.ndarray, out: DType | None, halo: int = 0) -> abi.Call:
        ones = np.ones(len(offsets))
        return self._step(
            dtype, offsets, offsets, ones, 0 * ones, out, halo=halo, is_partial=bool(out)
        )

    def _weighted(
        self, stage: _Stage, out: DType | None, start: int, steps: Shape, wrap: int = _NO_WRAP
    ) -> abi.Call:
        """Return the call of a pass whose inputs are `steps` apart along z and y."""
        places, weights, mirrors, signs = self._p.terms(stage.of)
        strides = [*steps, self._p.inner * stage.dtype.itemsize]
        first, second = (start + (each * strides).sum(1) for each in (places, mirrors))
        return self._step(stage.dtype, first, second, weights * stage.factor, signs, out, wrap)

    def _scaling(self, dtype: DType, out: DType | None) -> str:
        """Say how a pass ends. Its divisor waits for the last pass, where nothing depends on it."""
        p = self._p
        if out:
            waits = not (p.rounds_between or p.settings.fill or p.source.dtype.is_float)
            return "" if waits or self._divisor == 1 else "divide"
        if self._divisor * p.headroom == 1 and not p.settings.delta:
            return ""
        is_hidden = not (p.result.dtype.is_float or p.truncates)
        return "multiply" if is_hidden or math.frexp(self._divisor)[0] == 0.5 else "divide"

    def _in_integers(self, dtype: DType, divisor: float) -> list[float] | None:
        """Return the numbers that let 16-bit sums become the result without passing through floats.

        A sum plus the second, times the first, is shifted right by 16 plus the third.
        """
        p, (low, high), whole = self._p, self._range, int(divisor)
        if (
            dtype.is_float
            or p.result.dtype.is_float
            or p.settings.delta
            or p.result.dtype.itemsize > 2
        ):
            return None
        limits = p.result.dtype.limits
        if not p.truncates and not limits.min <= low / whole <= high / whole <= limits.max:
            return None
        if whole == 1 or low < 0 or high + whole // 2 > 0xFFFF:
            return [1, 0] if whole == 1 else None
        sums, shift = np.arange(high + 1) + whole // 2, (whole - 1).bit_length() - 1
        multiplier = ceil_div(1 << 16 + shift, whole)
        is_exact = np.array_equal(sums * multiplier >> 16 + shift, sums // whole)
        return [multiplier, whole // 2, shift] if is_exact else None

    def _step(
        self, dtype: DType, offsets: np.ndarray, mirrors: np.ndarray, weights: np.ndarray,
        signs: np.ndarray, out: DType | None, wrap: int = _NO_WRAP, halo: int | None = None,
        is_partial: bool = False,
    ) -> abi.Call:  # fmt: skip
        """Return a call that makes a line of dtype `out`, or with None the result's row."""
        p, scaling = self._p, "" if is_partial else self._scaling(dtype, out)
        divisor = self._divisor * (1 if out else p.headroom)
        self._divisor = 1 if scaling else self._divisor
        numbers = [
            1 / divisor if scaling == "multiply" else divisor,
            0 if out else p.settings.delta,
        ]
        if whole := not out and self._in_integers(dtype, divisor):
            scaling, numbers = "whole" * (divisor > 1), whole
        rounds = (not out and not whole) or (p.rounds_between and not is_partial)
        is_long = dtype == FLOAT32 and len(offsets) > CHUNK
        summation = "strict" if p.is_strict else "chunked" if is_long else "plain"
        is_triple = summation == "plain" and len(offsets) == 3
        name, *how = ("triple_combiner",) if is_triple else ("combiner", summation)
        routine = compiler.function(
            f"{ROUTINES}:{name}", self._isa, dtype, *how, scaling,
            (p.result.dtype, p.truncates) if rounds else None, out or p.result.dtype, not out,
        )  # fmt: skip
        with np.errstate(over="ignore"):
            wide = dtype if dtype.is_float else int
            weights, signs = (a.astype(wide).astype(dtype) for a in (weights, signs))
        step = abi.Step(
            len(offsets), offsets.astype(np.int64), mirrors.astype(np.int64), weights, signs, wrap,
            np.array([*numbers, *saturation(p)], float),
        )  # fmt: skip
        self._kept += step, (packed := native.pack(step))
        start = self._allocate(self._line_bytes(out)) if out else 0
        halo = (p.axes[2].taps - 1) * p.inner * bool(out) if halo is None else halo
        return abi.Call(routine, native.address_of_bytes(packed), start, halo)
