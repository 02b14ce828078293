"""A step is one launch of a filter. Each function here gives the step of one device kernel."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.device import Accelerator
from opkernels._core.dtypes import BOOL, FLOAT64, DType
from opkernels._core.geometry import bordered
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.filter.gpu import structs
from opkernels._kernels.filter.gpu.structs import HELD, THREADS, Arrays
from opkernels._kernels.filter.problem import Problem

MAX_STRIP_TAPS, MAX_STRIP_COLUMNS = 33, 49
SHARED_BYTES = 12 << 10, 24 << 10, 47 << 10  # Each is a build. A smaller one fills an SM better.
SPARE, GROUP = 32 * HELD, 128


class Step(NamedTuple):
    source: Source
    prepare: Callable[[Accelerator], Launch]


class Tile(NamedTuple):
    rows: int
    columns: int
    pitch: int
    line_start: int
    size: int  # in numbers


def source(kind: str, name: str, p: Problem, dtype: DType, **defines: object) -> Source:
    result, rounding = p.result.dtype, "TRUNCATE" if p.truncates else "NEAREST"
    if result.is_float or result == BOOL:
        rounding = "TO_FLOAT" if result.is_float else "TO_BOOL"
    return Source.of(
        f"filter/filter_{name}{SUFFIXES[kind]}", SRC=p.source.dtype, DST=result,
        DOUBLES=dtype == FLOAT64, STRICT=p.is_strict, ROUNDING=rounding, **defines,
    )  # fmt: skip


def strips(kind: str, p: Problem) -> Step | None:
    if kind != "cuda" or not _suits_strips(p):
        return None
    (z, y, x), separable = p.axes, len(p.passes) > 1
    rows = 16 if y.taps > 5 and p.accumulator != FLOAT64 else 8
    skips = p.settings.skips_zeros and not p.passes[0].weights.all()
    code = source(
        kind, "strips", p, p.accumulator, ROWS=rows, TAPS_Y=y.taps, SEPARABLE=separable,
        SKIPS_ZEROS=skips,
    )  # fmt: skip

    @np.errstate(over="ignore")
    def prepare(device: Accelerator) -> Launch:
        weights = np.concatenate([each.weights.ravel() for each in p.passes]) * p.headroom
        if not separable:
            weights = weights.reshape(z.taps, y.taps, x.taps).swapaxes(1, 2)
        table = bordered(np.arange(y.padded + rows) - y.before, y.size, p.borders[1])
        headroom = structs.number(p.headroom ** len(p.passes), p.accumulator)
        arguments = structs.Strips(
            PER_CALL, PER_CALL, device.constant(table.astype(np.int32)),
            device.constant(weights.astype(p.accumulator)),
            Arrays.of(p, p.accumulator)._replace(headroom=headroom), _divisor(p),
        )  # fmt: skip
        items = p.outputs_count // y.out * ceil_div(y.out, rows)
        return _launch(device.binder(code, items, GROUP, arguments))

    return Step(code, prepare)


def _suits_strips(p: Problem) -> bool:
    z, y, x = p.axes
    keeps_order = p.rounds_between or p.settings.fill or p.settings.skips_zeros
    if p.is_strict or (len(p.passes) > 1 and keeps_order):
        return False
    # The passes' divisors are applied together, so the undivided sums must be exact.
    if p.has_whole_sums and p.bound * _divisor(p) >= 2 ** (p.accumulator.limits.nmant + 1):
        return False
    # Shared memory serves a long row of taps better than the cache does.
    most = 9 if y.taps < 3 else 17 if len(p.passes) > 1 else MAX_STRIP_COLUMNS
    fits = max(x.size, x.out) * p.inner < 2**31 and y.taps <= MAX_STRIP_TAPS
    return fits and y.out >= 4 and z.taps * x.taps <= most


def _divisor(p: Problem) -> int:
    return math.prod(each.divisor for each in p.passes)


def tiles(kind: str, p: Problem, traits: Any) -> Step | None:
    if not (tile := best_tile(p, traits)):
        return None
    size = next(n for n in SHARED_BYTES if n >= tile.size * p.accumulator.itemsize)
    numbers = min(size // p.accumulator.itemsize, _room(p, traits))
    code = source(
        kind, "tiles", p, p.accumulator, NUMBERS=numbers, ROUNDS_BETWEEN=p.rounds_between,
        APART=1 if getattr(traits, "is_cpu", False) else 32,
    )  # fmt: skip

    def prepare(device: Accelerator) -> Launch:
        (z, y, x), terms = p.axes, list(map(p.terms, p.passes))
        strides = (tile.rows + y.taps - 1) * tile.pitch, tile.pitch, p.inner
        offsets = [(np.stack([t.places, t.mirrors], 1) * strides).sum(2) for t in terms]
        ends = itertools.pairwise(itertools.accumulate(map(len, offsets), initial=0))
        passes = [structs.Pass(*end, e.divisor) for end, e in zip(ends, p.passes, strict=True)]
        down, across = ceil_div(y.out, tile.rows), ceil_div(x.out, tile.columns)
        table = np.concatenate([*offsets, [[0, 0]]]).astype(np.int32)
        arguments = structs.Tiles(
            PER_CALL, PER_CALL, device.constant(table), _weights(p, device),
            Arrays.of(p, p.accumulator), passes[0], passes[-1], tile.rows, tile.columns, down,
            across, tile.pitch, tile.line_start, p.borders[2] == "zeros" and p.settings.fill != 0,
        )  # fmt: skip
        group = 1 if device.is_cpu else device.group_size(code, THREADS)
        items = p.outer * z.out * down * across * group
        return _launch(device.binder(code, items, group, arguments))

    return Step(code, prepare)


def _room(p: Problem, traits: Any) -> int:
    """Return how many numbers a tile may have."""
    size = min(SHARED_BYTES[-1], getattr(traits, "local_bytes", 1 << 20) - 1024)
    return size // p.accumulator.itemsize


def best_tile(p: Problem, traits: Any) -> Tile | None:
    """Return the tile that does the least work for each output, or None if none is worth it."""
    (z, y, x), room = p.axes, _room(p, traits)
    best: tuple[float, Tile | None] = math.inf, None
    for rows, length in itertools.product(
        (1, 4, 8, 16, 32, 64, 128), (32, 64, 128, 256, 1024, 2048)
    ):
        rows, columns = min(rows, y.out), min(ceil_div(length, p.inner), x.out)
        pitch = (columns + x.taps - 1) * p.inner
        inputs = z.taps * (rows + y.taps - 1) * pitch
        line_start = (inputs + SPARE + pitch) * (len(p.passes) > 1)
        size = line_start + (rows * pitch if line_start else inputs) + SPARE + pitch
        summed = ceil_div(rows * pitch, THREADS * HELD) * THREADS * HELD
        work: float = 4 * inputs + summed * (8 + sum(math.prod(each.taps) for each in p.passes))
        work *= ceil_div(y.out, rows) * ceil_div(x.out, columns) * (1 + size / room / 4)
        if size <= room and work < best[0]:
            best = work, Tile(rows, columns, pitch, line_start, size)
    taps = sum(math.prod(each.taps) for each in p.passes)
    return (
        best[1] if best[0] < 8 * max(y.out * x.out * p.inner, THREADS * HELD) * (8 + taps) else None
    )


def direct(kind: str, p: Problem, repairs: bool = False) -> Step:
    code = source(kind, "direct", p, p.accumulator, REPAIRS=repairs)

    def prepare(device: Accelerator) -> Launch:
        places, weights, mirrors, _ = p.terms(p.passes[0])
        table = np.concatenate([np.hstack([places, mirrors]), np.zeros((1, 6))]).astype(np.int32)
        arguments = structs.Direct(
            PER_CALL, PER_CALL, device.constant(table), _weights(p, device),
            Arrays.of(p, p.accumulator), structs.Pass(0, len(weights), p.passes[0].divisor),
        )  # fmt: skip
        return _launch(device.binder(code, p.outputs_count, GROUP, arguments))

    return Step(code, prepare)


def row_box(kind: str, p: Problem) -> Step | None:
    x = p.axes[2]
    pixels = THREADS * HELD // p.inner
    if kind != "cuda" or p.passes[0].axes != (2,) or 2 * x.taps > pixels or 8 * x.out < pixels:
        return None
    code = source(kind, "row_box", p, p.accumulator)
    blocks = p.outputs_count // (x.out * p.inner) * ceil_div(x.out, pixels - x.taps + 1)
    arguments = structs.Box(PER_CALL, PER_CALL, None, Arrays.of(p, p.accumulator), _divisor(p))
    return Step(code, lambda on: _launch(on.binder(code, blocks * THREADS, THREADS, arguments)))


def box(kind: str, problem: Problem) -> Step:
    (each,), (axis,) = problem.passes, problem.passes[0].axes
    sizes = problem.outer, *problem.sizes, problem.inner
    p = replace(
        problem, outer=math.prod(sizes[: axis + 1]), sizes=(1, sizes[axis + 1], 1),
        inner=math.prod(sizes[axis + 2 :]), passes=(each._replace(axes=(1,)),),
    )  # fmt: skip
    arguments = structs.Box(PER_CALL, PER_CALL, PER_CALL, Arrays.of(p, p.accumulator), each.divisor)
    items = p.outer * ceil_div(p.axes[1].out, each.taps[0]) * p.inner
    code = source(kind, "box", p, p.accumulator)
    sums = TensorSpec((p.outputs_count,), p.accumulator)

    def prepare(device: Accelerator) -> Launch:
        bind = device.binder(code, items, GROUP, arguments)
        return Launch(lambda src, dst, raw: bind(dst, src, device.part(raw, 0, sums)), sums.nbytes)

    return Step(code, prepare)


def _launch(bind: Callable[..., Callable[[], None]]) -> Launch:
    return Launch(lambda src, dst, workspace: bind(dst, src))


@np.errstate(over="ignore")
def _weights(p: Problem, device: Accelerator) -> Array:
    """Return the weight and the sign of every pass's terms, and a spare pair for an empty table."""
    pairs = [np.stack([terms.weights, terms.signs], 1) for terms in map(p.terms, p.passes)]
    return device.constant(np.concatenate([*pairs, [[0, 0]]]).astype(p.accumulator))
