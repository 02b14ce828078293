"""Launch kernels_cuda/conv/grad_depthwise.cu, which sums a depthwise layer's weight gradient."""

import math
from typing import Annotated, Any, NamedTuple

from opkernels._backends.cuda.arguments import Divisor, divisor
from opkernels._core.device import Accelerator
from opkernels._core.dtypes import FLOATS
from opkernels._core.integers import ceil_div, even_part
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType
from opkernels._core.tensor import Array
from opkernels._kernels.conv.problem import Problem as Forward
from opkernels._kernels.conv.structs import Axis
from opkernels.conv_grad_weight import splits
from opkernels.conv_grad_weight.param import Gradient, Problem

WARPS, BLOCKS = 4, 3  # in a block, and on a multiprocessor
MAX_PIXELS = 2048  # in a thread's sums, which limits the rounding error


class Arguments(NamedTuple):
    sums: Annotated[Array, CType.pointer("float")]
    src: Annotated[Array, CType.pointer("const ELEMENT")]
    gradient: Annotated[Array, CType.pointer("const ELEMENT")]
    z: Axis
    y: Axis
    x: Axis
    channels: int
    height: int  # of a band
    bands: int  # in the whole batch
    split_bands: int
    panels: Divisor
    taps_across: Divisor  # tiles of the window
    taps_down: Divisor
    taps_deep: Divisor
    across: Divisor  # bands of a plane
    down: Divisor
    deep: Divisor


class Tile(NamedTuple):
    channels: int
    rows: int
    taps: int
    segment: int


class Depthwise(Gradient):
    device, name, tile, dtypes = "cuda", "grad_weight_depthwise", (8, 1, 1), FLOATS

    @property
    def needs(self) -> dict[str, Any]:
        return {"depthwise": True, "sliding": True}

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        p = problem.layer
        if problem.of_bias or not (problem.is_depthwise and p.channels_last and p.batch):
            return "it takes the weights of depthwise layers, and channels-last maps"
        if p.border != "zeros" or any(a.dilation > 1 or a.stride > 3 for a in (p.y, p.x)):
            return "it takes strides up to 3 and no dilation, and pads only with zeros"
        if max(p.pixels * math.prod(_grid(p)), 128 * p.groups) >= 2**31:
            return "it takes fewer than 2**31 bands"
        return None

    def cost(self, problem: Problem, traits: Any) -> float:
        """Return rough microseconds on an H100."""
        p, tile = problem.layer, _tile(problem.layer)
        instructions = tile.rows * tile.taps * tile.channels + 14
        return 5 + p.pixels * math.prod(_grid(p)) * instructions / 4.3e5

    def sources(self, problem: Problem) -> tuple[Source, Source]:
        p, tile = problem.layer, _tile(problem.layer)
        own = Source.of(
            "conv/grad_depthwise.cu", ELEMENT=p.dtype, CHANNELS=tile.channels, ROWS=tile.rows,
            TAPS=tile.taps, SEGMENT=tile.segment, RAGGED=p.x.out % tile.segment > 0,
            X_STRIDE=p.x.stride,
        )  # fmt: skip
        return own, splits.source(self.device, problem)

    def prepare(self, problem: Problem, param: Any, device: Accelerator) -> Launch:
        p, tile, grid = problem.layer, _tile(problem.layer), _grid(problem.layer)
        across = ceil_div(p.x.out, tile.segment)
        warps = WARPS * max(BLOCKS * device.traits.processors // math.prod(grid), 1)
        tallest = max(ceil_div(p.y.out, max(warps // (p.planes * across), 1)), 2 * tile.rows)
        height = even_part(p.y.out, min(tallest, MAX_PIXELS // tile.segment))
        bands = p.planes * across * (down := ceil_div(p.y.out, height))
        each = WARPS * min(ceil_div(bands, warps), MAX_PIXELS // (height * tile.segment))
        (z, y, x), count = map(Axis.of, (p.z, p.y, p.x)), ceil_div(bands, each)
        arguments = Arguments(
            PER_CALL, PER_CALL, PER_CALL, z, y, x, p.groups, height, bands, each,
            *map(divisor, (*grid, across, down, z.out)),
        )  # fmt: skip
        threads = count * math.prod(grid) * 32 * WARPS
        bind = device.binder(self.sources(problem)[0], threads, 32 * WARPS, arguments)
        first = Launch(lambda src, sums, workspace: bind(sums, *src))
        return splits.then_added(first, count, problem, device)


def _tile(p: Forward) -> Tile:
    rows = even_part(ceil_div(p.y.taps, p.y.stride), 7)
    taps = even_part(ceil_div(p.x.taps, p.x.stride), 7 if rows > 1 else 32)
    segment = 7 if p.x.out % 7 == 0 else 8 if rows > 1 else 16
    in_pairs = rows * taps <= 9 and p.groups % 2 == 0 and p.groups > 32
    return Tile(1 + in_pairs, rows, taps, segment)


def _grid(p: Forward) -> tuple[int, int, int, int]:
    """Return the panels of channels, and the tiles across, down and into the window."""
    tile = _tile(p)
    across, down = (
        a.stride * ceil_div(a.taps, a.stride * n) for a, n in [(p.x, tile.taps), (p.y, tile.rows)]
    )
    return ceil_div(p.groups, 32 * tile.channels), across, down, p.z.taps


KERNELS = (Depthwise(),)
