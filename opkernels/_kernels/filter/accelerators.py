"""Launch the kernels of kernels_cuda/filter and kernels_cl/filter."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.device import Accelerator
from opkernels._core.dtypes import BOOL, FLOAT64, DType
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.pipeline import DST, SRC, Stage, chain, pipeline
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.fft import roots
from opkernels._kernels.filter import spectra, structs
from opkernels._kernels.filter.param import Param
from opkernels._kernels.filter.problem import Filter, Pass, Problem
from opkernels._kernels.filter.structs import HELD, STAGES, THREADS, Arrays

MAX_PLAIN_BOX = 15  # A longer box has a kernel of its own.
SHARED_BYTES = (
    12 << 10,
    24 << 10,
    47 << 10,
)  # Each is a build, and a smaller one fills an SM better.
SPARE, GROUP = 32 * HELD, 128
SWEEP_LEVELS, BATCH_BYTES = 4, 24 << 20  # A batch of tiles should stay in the L2 cache.


class Tile(NamedTuple):
    rows: int
    columns: int
    pitch: int
    line_start: int
    size: int  # in numbers


@dataclass(frozen=True, repr=False)
class Passes(Filter):
    """This kernel runs the passes along y and x together, and each other pass on its own."""

    device: str
    name, tile = "filter_passes", (16, 64)

    def cost(self, problem: Problem, traits: Any) -> float:
        taps = sum(len(problem.terms(each).weights) for each in problem.passes)
        slowness = 1 if len(problem.passes) > 1 or _tile(problem, traits) else 8
        return problem.outputs_count * taps * problem.accumulator.itemsize * slowness

    def sources(self, problem: Problem) -> Iterator[Source]:
        for p in _parts(problem, None):
            if _is_long_box(p):
                yield _source(self.device, "box", p, p.accumulator)
            elif tile := _tile(p, None):
                yield _tiles_source(self.device, p, tile, None)
            else:
                yield _source(self.device, "direct", p, p.accumulator, REPAIRS=False)

    def prepare(self, problem: Problem, param: Any, device: Accelerator) -> Launch:
        parts = _parts(problem, device.traits)
        launches = [_launch(p, device) for p in parts]
        return chain(launches, [p.result for p in parts[:-1]], device) if parts[1:] else launches[0]


def _launch(p: Problem, device: Accelerator) -> Launch:
    if _is_long_box(p):
        return _box(p, device)
    return _tiles(p, tile, device) if (tile := _tile(p, device.traits)) else _direct(p, device)


def _parts(p: Problem, traits: Any) -> list[Problem]:
    """Split a problem into those that take one launch each."""
    if len(p.passes) == 1:
        return [p]
    parts, spec = [], TensorSpec((p.outer, *p.sizes, p.inner), p.source.dtype)
    between = p.result.dtype if p.rounds_between else p.accumulator
    remaining = [each._replace(axes=(each.axes[0] + 1,)) for each in p.passes]
    while remaining:
        together = _fits_one_tile(Param(remaining, p.settings)._problem(spec), traits)
        own, remaining = (remaining, []) if together else (remaining[:1], remaining[1:])
        settings = p.settings._replace(dtype=between, delta=0.0) if remaining else p.settings
        parts.append(
            Param(own, settings._replace(peak=math.inf) if parts else settings)._problem(spec)
        )
        spec = parts[-1].result
    return parts


def _fits_one_tile(p: Problem, traits: Any) -> bool:
    in_plane = [each.axes for each in p.passes] == [(1,), (2,)]
    return in_plane and not any(map(_needs_box_kernel, p.passes)) and bool(_tile(p, traits))


def _needs_box_kernel(each: Pass) -> bool:
    return each.is_box and len(each.axes) == 1 and each.taps[0] > MAX_PLAIN_BOX


def _is_long_box(p: Problem) -> bool:
    return len(p.passes) == 1 and _needs_box_kernel(p.passes[0])


def _tile(p: Problem, traits: Any) -> Tile | None:
    """Return the tile that does the least work for each output, or None if none is worth it."""
    (z, y, x), best = p.axes, (math.inf, None)
    room = (
        min(SHARED_BYTES[-1], getattr(traits, "local_bytes", 1 << 20) - 1024)
        // p.accumulator.itemsize
    )
    for rows, length in itertools.product(
        (1, 4, 8, 16, 32, 64, 128), (32, 64, 128, 256, 1024, 2048)
    ):
        rows, columns = min(rows, y.out), min(ceil_div(length, p.inner), x.out)
        pitch = (columns + x.taps - 1) * p.inner
        inputs = z.taps * (rows + y.taps - 1) * pitch
        line_start = (inputs + SPARE + pitch) * (len(p.passes) > 1)
        size = line_start + (rows * pitch if line_start else inputs) + SPARE + pitch
        summed = ceil_div(rows * pitch, THREADS * HELD) * THREADS * HELD
        work = 4 * inputs + summed * (8 + sum(math.prod(each.taps) for each in p.passes))
        work *= ceil_div(y.out, rows) * ceil_div(x.out, columns) * (1 + size / room / 4)
        if size <= room and work < best[0]:
            best = work, Tile(rows, columns, pitch, line_start, size)
    taps = sum(math.prod(each.taps) for each in p.passes)
    return (
        best[1] if best[0] < 8 * max(y.out * x.out * p.inner, THREADS * HELD) * (8 + taps) else None
    )


def _source(kind: str, name: str, p: Problem, dtype: DType, **defines: object) -> Source:
    result = p.result.dtype
    rounding = (
        "to_float"
        if result.is_float
        else "to_bool"
        if result == BOOL
        else "truncate"
        if p.truncates
        else "nearest"
    )
    return Source.of(
        f"filter/filter_{name}{SUFFIXES[kind]}", SRC=p.source.dtype, DST=result,
        DOUBLES=dtype == FLOAT64, STRICT=p.is_strict, ROUNDING=rounding.upper(), **defines,
    )  # fmt: skip


def _tiles_source(kind: str, p: Problem, tile: Tile, traits: Any) -> Source:
    sizes = (size // p.accumulator.itemsize for size in SHARED_BYTES)
    most = (getattr(traits, "local_bytes", 1 << 20) - 1024) // p.accumulator.itemsize
    return _source(
        kind, "tiles", p, p.accumulator, NUMBERS=min(next(n for n in sizes if n >= tile.size), most),
        ROUNDS_BETWEEN=p.rounds_between, APART=1 if getattr(traits, "is_cpu", False) else 32,
    )  # fmt: skip


@np.errstate(over="ignore")
def _weights(p: Problem, device: Accelerator) -> Array:
    """Return the weight and the sign of every pass's terms, and a spare pair for an empty table."""
    pairs = [np.stack([terms.weights, terms.signs], 1) for terms in map(p.terms, p.passes)]
    return device.constant(np.concatenate([*pairs, [[0, 0]]]).astype(p.accumulator))


def _tiles(p: Problem, tile: Tile, device: Accelerator) -> Launch:
    (z, y, x), terms = p.axes, list(map(p.terms, p.passes))
    strides = (tile.rows + y.taps - 1) * tile.pitch, tile.pitch, p.inner
    offsets = [(np.stack([t.places, t.mirrors], 1) * strides).sum(2) for t in terms]
    ends = itertools.pairwise(itertools.accumulate(map(len, offsets), initial=0))
    passes = [structs.Pass(*end, each.divisor) for end, each in zip(ends, p.passes, strict=True)]
    down, across = ceil_div(y.out, tile.rows), ceil_div(x.out, tile.columns)
    arguments = structs.Tiles(
        PER_CALL, PER_CALL, device.constant(np.concatenate([*offsets, [[0, 0]]]).astype(np.int32)),
        _weights(p, device), Arrays.of(p, p.accumulator), passes[0], passes[-1], tile.rows,
        tile.columns, down, across, tile.pitch, tile.line_start,
        p.borders[2] == "zeros" and p.settings.fill != 0,
    )  # fmt: skip
    source = _tiles_source(device.kind, p, tile, device.traits)
    group = 1 if device.is_cpu else device.group_size(source, THREADS)
    bind = device.binder(source, p.outer * z.out * down * across * group, group, arguments)
    return Launch(lambda src, dst, workspace: bind(dst, src))


def _direct(p: Problem, device: Accelerator, repairs: bool = False) -> Launch:
    places, weights, mirrors, _ = p.terms(p.passes[0])
    table = np.concatenate([np.hstack([places, mirrors]), np.zeros((1, 6))]).astype(np.int32)
    arguments = structs.Direct(
        PER_CALL, PER_CALL, device.constant(table), _weights(p, device), Arrays.of(p, p.accumulator),
        structs.Pass(0, len(weights), p.passes[0].divisor),
    )  # fmt: skip
    source = _source(device.kind, "direct", p, p.accumulator, REPAIRS=repairs)
    bind = device.binder(source, p.outputs_count, GROUP, arguments)
    return Launch(lambda src, dst, workspace: bind(dst, src))


def _box(problem: Problem, device: Accelerator) -> Launch:
    (each,), (axis,) = problem.passes, problem.passes[0].axes
    sizes = problem.outer, *problem.sizes, problem.inner
    p = replace(
        problem, outer=math.prod(sizes[: axis + 1]), sizes=(1, sizes[axis + 1], 1),
        inner=math.prod(sizes[axis + 2 :]), passes=(each._replace(axes=(1,)),),
    )  # fmt: skip
    arguments = structs.Box(PER_CALL, PER_CALL, PER_CALL, Arrays.of(p, p.accumulator), each.divisor)
    items = p.outer * ceil_div(p.axes[1].out, each.taps[0]) * p.inner
    bind = device.binder(_source(device.kind, "box", p, p.accumulator), items, GROUP, arguments)
    sums = TensorSpec((p.outputs_count,), p.accumulator)
    return Launch(
        lambda src, dst, workspace: bind(dst, src, device.part(workspace, 0, sums)), sums.nbytes
    )


@dataclass(frozen=True, repr=False)
class Fft(spectra.Spectral):
    device: str
    name, level_cost, least_cost = "filter_fft", 2, 2e9

    def sources(self, problem: Problem) -> Iterator[Source]:
        p, guarded = problem, spectra.is_guarded(problem)
        yield _source(self.device, "fft", p, spectra.precision(p), GUARDED=guarded)
        if guarded:
            yield _source(self.device, "direct", p, p.accumulator, REPAIRS=True)

    def prepare(self, problem: Problem, param: Any, device: Accelerator) -> Launch:
        p, tiling, dtype = problem, spectra.Tiling.of(problem), spectra.precision(problem)
        tiles, source = p.outer * math.prod(tiling.counts) * p.inner, next(self.sources(p))
        batch = ceil_div(
            tiles, ceil_div(tiles, max(BATCH_BYTES // (tiling.size * dtype.itemsize), 1))
        )
        twiddles = roots.factors(tiling.size // 2).view(float)
        constants = (
            device.constant(a.astype(dtype)) for a in (spectra.flipped_weights(p), twiddles)
        )
        shared = structs.Spectra(
            PER_CALL, PER_CALL, PER_CALL, *constants, Arrays.of(p, dtype),
            *(structs.number(n, dtype) for n in (spectra.noise(p), spectra.MARGIN)),
            p.has_whole_weights, tiling.levels, *tiling.sides, batch,
        )  # fmt: skip
        last = tiling.levels - 1 - SWEEP_LEVELS
        *upper, lowest = (
            (min(i, last), max(i - last, 0)) for i in range(0, tiling.levels - 1, SWEEP_LEVELS)
        )

        def binder(stage: str, levels: tuple[int, int] = (0, 0), **fields: Any) -> Any:
            arguments = shared._replace(
                stage=STAGES.index(stage), level=levels[0], skipped=levels[1], **fields
            )
            return device.binder(
                source, arguments.count * tiling.size >> SWEEP_LEVELS + 1, GROUP, arguments
            )

        binders = [binder("weights"), *(binder("forward", levels) for levels in (*upper, lowest))]
        stages = [("clear",)] * spectra.is_guarded(p) + [
            ("gather",), *(("forward", levels) for levels in upper), ("multiply", lowest),
            *(("inverse", levels) for levels in reversed(upper)), ("scatter",),
        ]  # fmt: skip
        for first, stage in itertools.product(range(0, tiles, batch), stages):
            binders.append(binder(*stage, first=first, count=min(batch, tiles - first), slot=1))
        scratch = TensorSpec(((1 + batch) * tiling.size + 2 * batch,), dtype)

        def bind(src: Array, dst: Array, workspace: Array) -> Callable[[], None]:
            numbers = device.part(workspace, 0, scratch)
            return in_sequence(*(each(dst, src, numbers) for each in binders))

        launches = [Launch(bind, scratch.nbytes)]
        launches += [_direct(p, device, repairs=True)] if spectra.is_guarded(p) else []
        return pipeline([Stage(launch, SRC, DST) for launch in launches], device)


KERNELS = (*map(Passes, SUFFIXES), *map(Fft, SUFFIXES))
