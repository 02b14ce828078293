"""Launch kernels_cuda/conv/conv_banded.cu, the depthwise convolution on tensor cores."""

import collections
import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opkernels._backends.cuda.arguments import Divisor, divisor
from opkernels._backends.cuda.traits import Traits
from opkernels._core.dtypes import BFLOAT16, FLOAT16
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.cuda import formats, launcher
from opkernels._kernels.conv.cuda.kernel import CudaKernel, tensor_slowness
from opkernels._kernels.conv.layout import PADDING, Layout
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

THREADS, CELLS, PAIRS = 256, 16, 23
MIN_TAPS, MAX_TAPS, MAX_ROWS_OF_TAPS = 9, 4096, 63
Triple = tuple[int, int, int]  # along z, y and x


class Arguments(NamedTuple):
    src: launcher.Src
    layer: launcher.Layer
    steps: int
    panels: Divisor
    deep: Divisor  # This and the next two count the tiles along each axis.
    down: Divisor
    across: Divisor
    cells_deep: int  # This and the next two count a tile's cells.
    cells_down: Divisor
    cells_across: Divisor
    cells: int
    patch_height: Divisor
    row_pairs: Divisor  # pairs of pixels in a row of the patch
    patch_pairs: int
    plane_pitch: int  # in bytes
    row_pitch: int
    slot_bytes: int


class Tile(NamedTuple):
    cells: Triple
    grid: Triple  # the tiles that cover a volume, or a batch of images
    patch: Triple


@dataclass(frozen=True, repr=False)
class Banded(CudaKernel):
    rows: int
    spans: int  # Both counts are odd, so that cells can start in different banks.
    channels: int
    cost_key, dtypes = "banded", (FLOAT16, BFLOAT16)
    takes_volumes = takes_borders = True

    @property
    def name(self) -> str:
        return f"direct_banded_{self.rows}x{8 * self.spans}x{self.channels}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return 16 * self.spans, self.channels, 16

    @property
    def needs(self) -> dict[str, Any]:
        packs = {"packs": 8} if self.channels > 8 else {}
        y, x = ((3, 1, 1), (None, 1, 1)) if self.rows > 1 else ((1, 1, 1), (27, 1, 1))
        return {"depthwise": True, "z": (1, 1), "y": y, "x": x} | packs

    def unavailable(self, traits: Traits) -> str | None:
        return None if traits.capability >= 80 else f"it needs Ampere, not {traits.architecture}"

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p = problem
        if p.group_in > 1 or p.group_out > 1:
            return "it takes groups of one input and one output channel"
        if not p.dense:
            return "it takes no stride or dilation"
        if self.channels > 8 and not _is_packed(p):
            return "it takes NHWC, with channels in multiples of 8"
        if p.taps < MIN_TAPS or (p.y.taps > 1 and self.rows == 1):
            return "other kernels suit this window"
        if p.y.taps > MAX_ROWS_OF_TAPS or p.taps > MAX_TAPS:
            return f"it takes up to {MAX_TAPS} taps, in up to {MAX_ROWS_OF_TAPS} rows"
        if self._shared_bytes(p) > traits.shared_bytes:
            return "the patch does not fit in shared memory"
        if max(self._blocks(p), p.groups * p.z.taps * p.y.taps * _steps(p) * PAIRS) >= 2**31:
            return "the count of tiles or of weights is too large for 32-bit indices"
        return None

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        rounds, tile = ceil_div(self._blocks(p), traits.processors), self._tile(p)
        resident = min(traits.shared_bytes // self._shared_bytes(p), 2)
        access = "scattered" if p.channels_last else "planar"
        if _is_packed(p):
            access = "sectors" if self.channels > 8 else "half_sectors"
        outputs = CELLS * self.rows * self.spans * 8
        each = {
            f"{access}_inputs": math.prod(tile.patch),
            f"{access}_outputs": outputs,
            "activated": outputs * costs.activation_size(p.activation),
            "products": outputs * p.z.taps * p.y.taps * _steps(p) * tensor_slowness(traits),
        }
        # Blocks that run together overlap their loads with each other's arithmetic.
        work = rounds * self.channels * (1 + 1 / resident)
        return {
            "serial": {"launch": 1},
            "issue": {name: work * count for name, count in each.items()},
            "memory": costs.memory(p, traits),
        }

    def sources(self, problem: Problem) -> tuple[Source]:
        p = problem
        return (
            launcher.source(
                "conv/conv_banded.cu", p, FORMAT=formats.formats_of(p.dtype, p.precision)[0],
                ROWS=self.rows, SPANS=self.spans, CHANNELS=self.channels, TAPS_Y=p.y.taps,
                IN_OCTETS=_is_packed(p),
            ),
        )  # fmt: skip

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        p, tile = problem, self._tile(problem)

        def upload() -> list[Array]:
            whole = replace(p, groups=1, group_out=p.groups)
            return packing.constants(whole, param, device, _layout(p), 8)

        (deep, down, across), (_, height, width) = tile.cells, tile.patch
        panels, *grid = map(divisor, (ceil_div(p.groups, self.channels), *tile.grid))
        plane_pitch, row_pitch = _pitches(tile.cells, tile.patch, self.rows, self.spans)
        layer = launcher.layer(p, param, param._pack((Banded, p.dtype, device), upload))
        arguments = Arguments(
            PER_CALL, layer, _steps(p),
            panels, grid[0], grid[1], grid[2],
            deep, divisor(down), divisor(across), math.prod(tile.cells),
            divisor(height), divisor(width // 2), math.prod(tile.patch) // 2,
            plane_pitch, row_pitch, self._slot_bytes(p),
        )  # fmt: skip
        launch = device.launcher(
            *self.sources(p), self._blocks(p), THREADS, self._shared_bytes(p), dependent=True
        )
        return launcher.single(launch, arguments)

    def _tile(self, p: Problem) -> Tile:
        extent = (p.z.out if p.is_volume else p.batch), p.y.out, p.x.out
        halo = p.z.taps - 1, p.y.taps - 1, 16 * _steps(p) - 8
        return _best_tile(extent, (1, self.rows, 8 * self.spans), halo)

    def _blocks(self, p: Problem) -> int:
        volumes = p.batch if p.is_volume else 1
        return volumes * math.prod(self._tile(p).grid) * ceil_div(p.groups, self.channels)

    def _slot_bytes(self, p: Problem) -> int:
        cells, _, patch = self._tile(p)
        plane_pitch, _ = _pitches(cells, patch, self.rows, self.spans)
        return round_up(max(patch[0] * plane_pitch, 32 * CELLS * self.rows * self.spans), 16)

    def _shared_bytes(self, p: Problem) -> int:
        return self.channels * (self._slot_bytes(p) + 8)


def _is_packed(p: Problem) -> bool:
    return p.channels_last and p.groups % 8 == 0


def _steps(p: Problem) -> int:
    """Return the MMA instructions that cover the inputs of 8 adjacent outputs."""
    return ceil_div(p.x.taps + 7, 16)


def _layout(p: Problem) -> Layout:
    z, step, y, pair, half = np.indices((p.z.taps, _steps(p), p.y.taps, PAIRS, 2))
    x = 16 * step + pair - 7 + half
    depth = np.where((x >= 0) & (x < p.x.taps), (z * p.y.taps + y) * p.x.taps + x, PADDING)
    return Layout.of_panels(np.arange(p.groups)[:, None], depth, p.dtype)


@functools.lru_cache(256)
def _best_tile(extent: Triple, cell: Triple, halo: Triple) -> Tile:
    """Return the arrangement of cells that stages and computes the fewest pixels in all."""

    def tile(cells: Any) -> Tile:
        sizes = [count * size for count, size in zip(cells, cell, strict=True)]
        grid: Any = tuple(map(ceil_div, extent, sizes))
        patch: Any = tuple(size + more for size, more in zip(sizes, halo, strict=True))
        return Tile(cells, grid, patch)

    counts = itertools.product(range(1, CELLS + 1), repeat=3)
    tiles = (tile(cells) for cells in counts if math.prod(cells) <= CELLS)
    computed = 2 * CELLS * math.prod(cell)
    return min(tiles, key=lambda t: math.prod(t.grid) * (math.prod(t.patch) + computed))


@functools.lru_cache(256)
def _pitches(cells: Triple, patch: Triple, rows: int, spans: int) -> tuple[int, int]:
    """Return the bytes between a patch's planes and rows, padded against bank conflicts."""

    def conflicts(pitches: tuple[int, int]) -> int:
        plane, row = pitches
        starts = [
            (z * plane + y * rows * row + 16 * spans * x) % 128 for z, y, x in np.ndindex(cells)
        ]
        return sum(
            max(collections.Counter(s).values(), default=0) for s in (starts[:8], starts[8:])
        )

    _, height, width = patch
    choices = [
        (height * row + spare, row)
        for row in (2 * width, 2 * width + 16)
        for spare in range(0, 128, 16)
    ]
    return min(choices, key=conflicts)


KERNELS = (Banded(7, 1, 16), Banded(7, 1, 8), Banded(1, 7, 8))
