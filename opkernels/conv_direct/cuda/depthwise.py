"""Launch kernels_cuda/conv/conv_depthwise.cu, which may expand its input and pool its result."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np

from opkernels._backends import scalar_code
from opkernels._backends.cuda.arguments import Divisor, address, divisor, packer
from opkernels._backends.cuda.traits import Traits
from opkernels._core import activations
from opkernels._core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from opkernels._core.integers import ceil_div, even_part, round_up
from opkernels._core.kernel import Launch, choose, in_sequence, unpacked
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels import reduce
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.cuda import formats, launcher
from opkernels._kernels.conv.cuda.kernel import CudaKernel
from opkernels._kernels.conv.layout import Layout, padded
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.reduce.problem import Problem as Reduction
from opkernels.conv_direct.window import Window

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

PANEL, MAX_THREADS = 32, 256
CHUNK = 32  # input channels of the expansion, which take two MMA instructions
CHUNK_BYTES, PIXEL_BYTES = 2 * CHUNK * PANEL, 2 * PANEL
MAX_EXPANDED, MAX_SHARED_BYTES = 512, 100 << 10
# Each entry gives the taps, the stride, and a strip's rows and columns. Most maps are a multiple of
# 7 or of 4 pixels wide.
STRIPS = [
    (taps, stride, *strip)
    for taps, stride in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
    for strip in [(1, 7), (2, 7), (2, 4)]
]


class Arguments(NamedTuple):
    src: launcher.Src
    means: Annotated[Array, CType.pointer("void")]  # float32 shares if an image has several tiles
    layer: launcher.Layer
    expansion_weights: Annotated[Array, CType.pointer("const char")]  # See `_expansion_layout`.
    expansion_bias: Annotated[Array, CType.pointer("const float")]
    ins: int  # input channels of the expansion
    chunks: int
    panels: Divisor
    down: Divisor  # tiles down an image
    across: Divisor
    strips_down: Divisor  # strips down a tile
    strips_across: int
    patch_height: int
    patch_width: int
    row_pitch: int  # of the patch, in bytes


class Tile(NamedTuple):
    """A tile is this many strips."""

    down: int
    across: int


@dataclass(frozen=True, repr=False)
class Depthwise(CudaKernel):
    taps: int
    stride: int
    rows: int
    columns: int
    fixed: Tile | None = None  # If set, this overrides the cheapest tile.
    cost_key, dtypes, takes_neighbours = "depthwise", (FLOAT16, BFLOAT16), True

    @property
    def window(self) -> Window:
        return Window(self.taps, self.stride)

    @property
    def name(self) -> str:
        return f"direct_strips{self.window.suffix}_{self.rows}x{self.columns}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return 2 * self.columns, PANEL, CHUNK

    @property
    def needs(self) -> dict[str, Any]:
        return {"depthwise": True, "packs": 8} | self.window.needs

    def unavailable(self, traits: Traits) -> str | None:
        return None if traits.capability >= 80 else f"it needs Ampere, not {traits.architecture}"

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p = problem
        if p.group_in > 1 or p.group_out > 1:
            return "it takes groups of one input and one output channel"
        if not p.channels_last or p.groups % 8 or p.src_channels % 8:
            return "it takes NHWC, with channels in multiples of 8"
        if p.expansion and p.expansion.channels > MAX_EXPANDED:
            return f"it expands at most {MAX_EXPANDED} channels"
        sizes = p.y.size * p.x.size * p.src_pixel_stride, p.y.out * p.x.out * p.out_pixel_stride
        if max(*sizes, self._blocks(p, Tile(1, 1))) >= 2**31:
            return "an image, or the count of tiles, is too large for 32-bit indices"
        return self.window.refusal(p)

    def variants(self, p: Problem, traits: Traits) -> Iterator["Depthwise"]:
        return (replace(self, fixed=tile) for tile in self._tiles(p, traits))

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        return self._features(p, traits, self._best_tile(p, traits))

    def sources(self, problem: Problem) -> tuple[Source]:
        p, chunks = problem, _chunks(problem)
        chain = activations.chain_of(p.expansion and p.expansion.activation)
        return (
            launcher.source(
                "conv/conv_depthwise.cu", p, FORMAT=formats.formats_of(p.dtype, p.precision)[0],
                TAPS=self.taps, STRIDE=self.stride, ROWS=self.rows, COLUMNS=self.columns,
                GROUP=3 if chunks > 1 else chunks, POOLED=bool(p.means), MEAN=p.means or FLOAT32,
                EXPANSION_CASES=scalar_code.cases("cuda", (chain,), fast=True),
            ),
        )  # fmt: skip

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        p, tile = problem, self._best_tile(problem, device.traits)
        whole, grid = replace(p, groups=1, group_out=p.groups), self._grid(p, tile)

        def upload() -> list[Array]:
            return packing.constants(whole, param, device, packing.gemm_layout(whole, PANEL), PANEL)

        def upload_expansion() -> list[Array]:
            assert param.expansion
            with np.errstate(over="ignore"):
                matrix = param.expansion.weight[..., 0, 0].astype(p.dtype)
            bias = packing.per_channel(whole, param.expansion.bias, PANEL)
            return list(map(device.constant, (_expansion_layout(whole).pack(matrix), bias)))

        layer = launcher.layer(p, param, param._pack((Depthwise, p.dtype, device), upload))
        key = _expansion_layout, p.dtype, device
        weights, bias = param._pack(key, upload_expansion) if p.expansion else (None, None)
        panels, down, across = map(divisor, (ceil_div(p.groups, PANEL), *grid))
        pack = packer(
            Arguments(
                PER_CALL, PER_CALL, layer, weights, bias, p.src_channels, _chunks(p),
                panels, down, across, divisor(tile.down), tile.across, *self._patch(tile),
            )
        )  # fmt: skip
        launch = device.launcher(
            *self.sources(p), self._blocks(p, tile), _threads(tile), self._shared_bytes(p, tile),
            dependent=True,
        )  # fmt: skip

        def bind(src: Array, dst: Array, _: None, residual: Array = None) -> Callable[[], None]:
            y, means = (*unpacked(dst), None)[:2]
            fields = map(address, (src, means, y, residual))
            return functools.partial(launch, pack(*fields))

        tiles = math.prod(grid)
        return _then_summed(bind, p, tiles, device) if p.means and tiles > 1 else Launch(bind)

    def _best_tile(self, p: Problem, traits: Traits) -> Tile:
        return self.fixed or min(
            self._tiles(p, traits), key=lambda t: self.microseconds(self._features(p, traits, t))
        )

    def _tiles(self, p: Problem, traits: Traits) -> list[Tile]:
        """Return tiles that cut an image evenly, and are about as wide as they are high."""
        down, across = self._grid(p, Tile(1, 1))
        tiles = {
            Tile(even_part(down, strips // width), width)
            for most in (1, 2, 4)
            for width in [even_part(across, most)]
            for strips in (8, 16, 32, 64)
            if strips * self.rows <= 8 * most * most * self.columns
        }
        most = min(MAX_SHARED_BYTES, traits.shared_bytes)
        return sorted(t for t in tiles if self._shared_bytes(p, t) <= most) or [Tile(1, 1)]

    def _features(self, p: Problem, traits: Traits, tile: Tile) -> costs.Features:
        blocks, warps = self._blocks(p, tile), _threads(tile) // 32
        height, width, _ = self._patch(tile)
        rounds, tiles = ceil_div(blocks, traits.processors), math.prod(self._grid(p, tile))
        resident = min(
            traits.shared_bytes // self._shared_bytes(p, tile),
            (16 if p.expansion or self.taps > 5 else 24) // warps,
        )
        waves, chunks = ceil_div(rounds, resident), _chunks(p)
        # The following counts are for one warp.
        strips = ceil_div(tile.down * tile.across, 2 * warps)
        outputs = strips * self.rows * self.columns
        reach = [(n - 1) * self.stride + self.taps for n in (self.rows, self.columns)]
        pixels = min(height, p.y.size) * min(width, p.x.size)
        fragments = ceil_div(pixels, 16 * warps)
        expansion_activation = p.expansion.activation if p.expansion else None
        each = {
            "start": 1,
            "products": outputs * p.taps,
            "loads": strips * math.prod(reach),
            "outputs": outputs,
            "activated": outputs * costs.activation_size(p.activation),
            "copied": fragments * (not chunks),
            "expanded": fragments * bool(chunks),
            "expanded_activated": fragments * costs.activation_size(expansion_activation),
            "chunks": fragments * chunks,
            "pooled": bool(p.means),
        }
        fetched = pixels * (2 * p.src_channels if chunks else PIXEL_BYTES) + self._constant_bytes(p)
        return {
            # Blocks that run together overlap their loads with each other's arithmetic.
            "serial": {
                "launch": 1,
                "second_launch": bool(p.means) and tiles > 1,
                "expansion": bool(chunks),
                "waves": rounds / resident,
                "last_block": outputs * p.taps * warps,
                "last_patch": pixels * max(chunks, 1),
            },
            "issue": {name: rounds * warps * count for name, count in each.items()},
            "chain": {f"own_{name}": waves * count for name, count in each.items()},
            "cache": {"fetched": rounds * fetched},
            "memory": costs.memory(p, traits),
        }

    def _grid(self, p: Problem, tile: Tile) -> tuple[int, int]:
        """Return the number of tiles down and across an image."""
        height, width = tile.down * self.rows, tile.across * self.columns
        return ceil_div(p.y.out, height), ceil_div(p.x.out, width)

    def _blocks(self, p: Problem, tile: Tile) -> int:
        return p.batch * math.prod(self._grid(p, tile)) * ceil_div(p.groups, PANEL)

    def _patch(self, tile: Tile) -> tuple[int, int, int]:
        """Return the patch's height and width, and a row pitch that avoids bank conflicts.

        A strip then starts 64 bytes, modulo 128, after the strip above it.
        """
        outputs = tile.down * self.rows, tile.across * self.columns
        height, width = ((n - 1) * self.stride + self.taps for n in outputs)
        period = 128 // (self.rows * self.stride)
        return height, width, round_up(width * PIXEL_BYTES - period // 2, period) + period // 2

    def _constant_bytes(self, p: Problem) -> int:
        return 4 * PANEL * (p.taps + 2) + _chunks(p) * CHUNK_BYTES

    def _shared_bytes(self, p: Problem, tile: Tile) -> int:
        height, _, row_pitch = self._patch(tile)
        return self._constant_bytes(p) + height * row_pitch


def _chunks(p: Problem) -> int:
    return ceil_div(p.expansion.channels, CHUNK) if p.expansion else 0


def _threads(tile: Tile) -> int:
    """Return the fewest threads that take a tile's strips in the fewest passes."""
    return round_up(16 * even_part(tile.down * tile.across, MAX_THREADS // 16), 32)


def _expansion_layout(whole: Problem) -> Layout:
    """Return the layout (panels, chunks, 4, 8, CHUNK), in which each lane's MMA operands adjoin.

    Column n of the j-th MMA is channel n // 2 * 8 + 2 j + n % 2, so each thread gets 8 neighbours.
    """
    assert whole.expansion
    rows = packing.panel_rows(whole, PANEL).reshape(-1, 4, 4, 2).swapaxes(1, 2).reshape(-1, 4, 8)
    depth = padded(np.arange(whole.expansion.channels), CHUNK).reshape(-1, 1, CHUNK)
    return Layout(rows, depth, whole.dtype)


def _then_summed(bind: Callable[..., Any], p: Problem, tiles: int, device: "CudaDevice") -> Launch:
    """Return a launch that puts each tile's share of the means in the workspace, and adds them."""
    shares = TensorSpec((p.batch, tiles, 1, p.groups), FLOAT32)
    total, size = Reduction.of("sum", shares, (1,), p.means), round_up(shares.nbytes, 256)
    add = choose(reduce.KERNELS, total, device.kind, device.traits).prepare(total, None, device)

    def both(src: Array, dst: Any, workspace: Array, residual: Array = None) -> Callable[[], None]:
        (y, means), stored = dst, device.part(workspace, 0, shares)
        rest = device.part(workspace, size, TensorSpec.bytes(add.workspace))
        return in_sequence(bind(src, (y, stored), None, residual), add.bind(stored, means, rest))

    return Launch(both, size + add.workspace)


KERNELS = tuple(Depthwise(*strip) for strip in STRIPS)
