"""FFT convolution on CUDA: the launcher of kernels_cuda/conv_fft.cu and conv_fft_product.cu."""

import functools
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkernels.conv import packing
from opkernels.conv.cuda import costs, launcher
from opkernels.conv.param import Param
from opkernels.conv.problem import Axis, Problem
from opkernels.conv_fft import limits, roots
from opkernels.runtime.cuda.arguments import ints, pointers
from opkernels.runtime.cuda.traits import Traits
from opkernels.runtime.device import Array
from opkernels.runtime.integers import ceil_div
from opkernels.runtime.kernel import Launch, register
from opkernels.runtime.sources import Source

LEVELS = (9, 11, 12, 13, 14)
HELD = 16  # points in a thread
PRODUCT, PRODUCT_THREADS, PRODUCT_SIDE = Source.of("conv_fft_product.cu"), 128, 4


class Side(NamedTuple):
    """As in the kernel."""

    piece: int
    pieces: int
    step: int
    tiles: int

    @classmethod
    def of(cls, axis: Axis, length: int) -> "Side":
        """The kernel whole, or in pieces of half the tile, whichever takes fewer transforms."""
        counts = (ceil_div(axis.taps, length), ceil_div(axis.taps, ceil_div(length, 2)))
        pieces = [ceil_div(axis.taps, count) for count in counts]
        sides = (
            cls(n, ceil_div(axis.taps, n), length - n + 1, ceil_div(axis.out, length - n + 1))
            for n in pieces
        )
        return min(sides, key=lambda side: side.tiles * (side.pieces + 1))


class Tiling(NamedTuple):
    y: Side
    x: Side
    column_bits: int

    @property
    def pieces(self) -> int:
        return self.y.pieces * self.x.pieces

    @property
    def tiles(self) -> int:
        return self.y.tiles * self.x.tiles


@dataclass(frozen=True, repr=False)
class OverlapSave(costs.CudaKernel):
    """A tile has twice as many pixels as the FFT has points, in whatever shape suits."""

    levels: int
    prices, dtypes = "fft", ("float32",)

    @property
    def name(self) -> str:
        return f"fft_{2 * self.points}"

    @property
    def points(self) -> int:
        return 1 << self.levels

    @property
    def tile(self) -> tuple[int, int, int]:
        return 1 << (self.levels + 1) // 2, PRODUCT_SIDE, 2

    @property
    def needs(self) -> dict[str, Any]:
        return {"y": (None, 1, 1), "x": (None, 1, 1)}

    def unavailable(self, traits: Traits) -> str | None:
        return (
            "its tile does not fit in shared memory"
            if 8 * self.points > traits.shared_bytes
            else None
        )

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if (
            problem.batch * self._tiling(problem).tiles * problem.groups * problem.group_out
            >= 2**31
        ):
            return "the result has more tiles than a grid has blocks"
        return limits.refusal(problem, self._weight_bytes(problem))

    def launches(self, p: Problem) -> int:
        return len(list(self.sources(p)))

    def work(self, p: Problem, traits: Traits) -> costs.Work:
        tiling = self._tiling(p)
        tiles, terms = p.batch * p.groups * tiling.tiles, p.group_in * tiling.pieces
        stages = [tiles * p.group_out, tiles * (p.group_out if terms == 1 else terms)]
        rounds = sum(ceil_div(blocks, traits.processors) for blocks in stages)
        points = self.points * costs.slowness(traits)
        staged = (terms > 1) * points
        squares = ceil_div(tiles, PRODUCT_SIDE) * ceil_div(p.group_out, PRODUCT_SIDE)
        strides = [min(p.groups * n, 8) * p.channels_last for n in (p.group_out, p.group_in)]
        return {
            "serial": {
                "launch": 1,
                "launches": terms > 1,
                "latency": terms * (terms > 1),
                "tile": self.points,
                "transforms": rounds * self.points,
                "alone": rounds * self.points * (self.levels == 14),
                "spectra": sum(stages) * staged,
                "products": squares * terms * staged,
                "strided": points * (stages[0] * strides[0] + stages[1] * strides[1]),
            },
            "memory": costs.memory(p, traits, self._weight_bytes(p)),
        }

    def cost(self, problem: Problem, traits: Traits) -> float:
        return super().cost(problem, traits) * limits.penalty(self._weight_bytes(problem))

    def sources(self, problem: Problem) -> Iterator[Source]:
        if problem.group_in * self._tiling(problem).pieces == 1:
            yield self._source(forward=True, inverse=True)
        else:
            yield from (self._source(True, False), PRODUCT, self._source(False, True))

    def prepare(self, problem: Problem, param: Param, device: Any) -> Launch:
        p, tiling = problem, self._tiling(problem)
        y, x, bits = tiling

        def upload() -> list[Array]:
            factors = roots.factors(self.points).astype(np.complex64)
            return [device.constant(a) for a in (factors, self._filters(p, param, tiling))]

        factors, filters = param._pack((self, y.piece, x.piece, bits, device), upload)
        layer = launcher.repairable_layer(p, param, device)
        fixed = layer + pointers(factors) + ints(*y, *x, bits, p.few_products)
        tiles, terms = p.batch * tiling.tiles, p.group_in * tiling.pieces

        def transform(source: Source, blocks: int) -> Callable[[bytes], None]:
            threads = self.points // HELD
            return device.launcher(source, blocks, threads, 8 * self.points, dependent=True)

        if terms == 1:
            launch = transform(next(self.sources(p)), tiles * p.groups * p.group_out)
            return launcher.single(launch, fixed + pointers(filters) + bytes(8))

        spectrum = 8 * self.points * p.groups
        most = launcher.batch_of(tiles, spectrum * (terms + p.group_out))
        first, _, last = self.sources(p)

        @functools.cache
        def launches(count: int) -> list[Callable[[bytes], None]]:
            squares = ceil_div(count, PRODUCT_SIDE) * ceil_div(p.group_out, PRODUCT_SIDE)
            blocks = squares * p.groups * self.points // PRODUCT_THREADS
            return [
                transform(first, count * p.groups * terms),
                device.launcher(PRODUCT, blocks, PRODUCT_THREADS, dependent=True),
                transform(last, count * p.groups * p.group_out),
            ]

        counts = {start: min(most, tiles - start) for start in range(0, tiles, most)}
        batches = [(start, count, launches(count)) for start, count in counts.items()]

        def bind(src: Array, dst: Array, workspace: Array, residual: Array) -> Callable[[], None]:
            inputs, outputs = workspace, workspace[most * spectrum * terms :]
            head, steps = launcher.arrays(src, dst, residual) + fixed, []
            for start, count, (forward, product, inverse) in batches:
                sizes = ints(count, p.groups, terms, p.group_out, self.points)
                steps += [
                    functools.partial(forward, head + pointers(inputs) + struct.pack("q", start)),
                    functools.partial(product, pointers(inputs, filters, outputs) + sizes),
                    functools.partial(inverse, head + pointers(outputs) + struct.pack("q", start)),
                ]
            return launcher.in_turn(*steps)

        return Launch(bind, workspace=most * spectrum * (terms + p.group_out))

    def _source(self, forward: bool, inverse: bool) -> Source:
        return Source.of(
            "conv_fft.cu", ELEMENT="float", LEVELS=self.levels, FORWARD=forward, INVERSE=inverse
        )

    def _tiling(self, p: Problem) -> Tiling:
        """The shape that takes fewest transforms, and of those the widest."""
        shapes = (
            Tiling(Side.of(p.y, 2 * self.points >> bits), Side.of(p.x, 1 << bits), bits)
            for bits in range(self.levels + 1, -1, -1)
        )
        return min(shapes, key=lambda t: t.tiles * (t.pieces + 1) * (1 + (t.column_bits < 5)))

    def _weight_bytes(self, p: Problem) -> int:
        return 8 * self.points * p.groups * p.group_out * p.group_in * self._tiling(p).pieces

    def _filters(self, p: Problem, param: Param, tiling: Tiling) -> np.ndarray:
        """The spectra of the pieces: conjugated to correlate, and scaled for the inverse."""
        y, x, bits = tiling
        weight = packing.rounded_weight(p, param).reshape(-1, p.y.taps, p.x.taps)
        spare = ((0, 0), (0, -p.y.taps % y.piece), (0, -p.x.taps % x.piece))
        pieces = np.pad(weight, spare).reshape(-1, y.pieces, y.piece, x.pieces, x.piece)
        pieces = pieces.swapaxes(2, 3).reshape(-1, y.piece, x.piece)
        packed = np.empty((len(pieces), HELD, self.points // HELD), np.complex64)
        batch = (1 << 16) // self.points  # so that it stays in the cache
        for start in range(0, len(pieces), batch):
            part = pieces[start : start + batch]
            tiles = np.zeros((len(part), 2 * self.points >> bits, 1 << bits))
            tiles[:, : y.piece, : x.piece] = part
            with np.errstate(all="ignore"):
                leaves = roots.spectra(tiles.reshape(len(part), -1)).conj() / self.points
                packed[start : start + batch] = leaves.reshape(len(part), -1, HELD).swapaxes(1, 2)
        return packed


KERNELS = register(*map(OverlapSave, LEVELS))
