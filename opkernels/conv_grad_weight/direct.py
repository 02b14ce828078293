"""Launch grad_direct, which sums a weight gradient on a GPU's ordinary cores."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from opkernels._backends.cuda.arguments import Divisor, divisor
from opkernels._core.device import Accelerator
from opkernels._core.dtypes import FLOAT64
from opkernels._core.geometry import BORDERS
from opkernels._core.integers import ceil_div, even_part
from opkernels._core.kernel import Launch, unpacked
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array
from opkernels._kernels.conv.problem import Problem as Forward
from opkernels._kernels.conv.structs import Axis
from opkernels.conv_grad_weight import splits
from opkernels.conv_grad_weight.param import Gradient, Problem, over_result

GROUP = 128
FLUSHED_SEGMENTS = 256  # A thread's sums go to memory this often, to limit their rounding error.
MIN_SEGMENTS, THREADS_EACH = 4, 1536  # for a thread; and threads for each multiprocessor


class Strides(NamedTuple):
    image: Index
    channel: Index
    pixel: Index

    @classmethod
    def of(cls, p: Forward) -> "Strides":
        area = math.prod(a.size for a in p.axes)
        return cls(area * p.src_channels, *((1, p.src_channels) if p.channels_last else (area, 1)))


class Arguments(NamedTuple):
    sums: Annotated[Array, CType.pointer("Real")]
    src: Annotated[Array, CType.pointer("const ELEMENT")]
    gradient: Annotated[Array, CType.pointer("const ELEMENT")]
    src_strides: Strides
    gradient_strides: Strides
    z: Axis
    y: Axis
    x: Axis
    border: int
    groups: int
    ins: int
    outs: int
    segments: int  # in the whole batch
    split_segments: int
    splits: int
    across: Divisor  # segments in a row
    down: Divisor
    deep: Divisor


class Tile(NamedTuple):
    """A thread sums `taps` taps of a row, for `outs` by `ins` channels, a `segment` at a time."""

    outs: int
    ins: int
    taps: int
    segment: int


@dataclass(frozen=True, repr=False)
class Direct(Gradient):
    device: str
    name, tile = "grad_weight_direct", (16, 4, 4)

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        too_many = _segments(problem, self._tile(problem)) >= 2**30
        return "it takes fewer than 2**30 runs of pixels" if too_many else None

    def cost(self, problem: Problem, traits: Any) -> float:
        """Return rough microseconds on an H100."""
        tile, p = self._tile(problem), problem.layer
        loads = (tile.outs + tile.ins) / (
            tile.outs * tile.taps * (1 if problem.is_depthwise else tile.ins)
        )
        return 5 + p.pixels * problem.weights * (1 + 4 * loads) / 8e6

    def sources(self, problem: Problem) -> tuple[Source, Source]:
        p, tile = problem.layer, self._tile(problem)
        counts = (p.groups,) * 2 if problem.is_depthwise else (p.group_out, p.group_in)
        own = Source.of(
            f"conv/grad_direct{SUFFIXES[self.device]}", ELEMENT=p.dtype, DOUBLES=p.dtype == FLOAT64,
            OUTS=tile.outs, INS=tile.ins, TAPS=tile.taps, SEGMENT=tile.segment,
            X_STRIDE=p.x.stride if tile.taps > 1 else 1, DEPTHWISE=problem.is_depthwise,
            ONES=problem.of_bias, LANES=self._lanes(p), BORDERED=p.border != "zeros",
            IN_PACKS=p.channels_last and counts[0] % tile.outs == counts[1] % tile.ins == 0,
        )  # fmt: skip
        return own, splits.source(self.device, problem)

    def prepare(self, problem: Problem, param: Any, device: Accelerator) -> Launch:
        p, tile = problem.layer, self._tile(problem)
        tiles = p.groups * ceil_div(p.group_out, tile.outs) * ceil_div(p.group_in, tile.ins)
        tiles = ceil_div(p.groups, tile.outs) if problem.is_depthwise else tiles
        threads = self._lanes(p) * tiles * p.z.taps * p.y.taps * ceil_div(p.x.taps, tile.taps)
        wanted = 4096 if device.is_cpu else THREADS_EACH * device.traits.processors
        segments = _segments(problem, tile)
        each = max(ceil_div(segments, ceil_div(wanted, threads)), MIN_SEGMENTS * self._lanes(p))
        count = ceil_div(segments, each)
        counts = ceil_div(p.x.out, tile.segment), p.y.out, p.z.out
        (z, y, x), (across, down, deep) = map(Axis.of, (p.z, p.y, p.x)), map(divisor, counts)
        arguments = Arguments(
            PER_CALL, PER_CALL, PER_CALL, Strides.of(p), Strides.of(over_result(p)), z, y, x,
            BORDERS.index(p.border), p.groups, p.group_in, p.group_out, segments, each, count,
            across, down, deep,
        )  # fmt: skip
        bind = device.binder(self.sources(problem)[0], threads * max(count, 1), GROUP, arguments)
        first = Launch(lambda src, sums, workspace: bind(sums, unpacked(src)[0], unpacked(src)[-1]))
        return splits.then_added(first, count, problem, device)

    def _lanes(self, p: Forward) -> int:
        """Return how many neighbouring threads take neighbouring segments."""
        return 32 if self.device == "cuda" and not p.channels_last else 1

    def _tile(self, problem: Problem) -> Tile:
        p, x = problem.layer, problem.layer.x
        slides, is_wide = x.dilation == 1 and x.stride <= 2, p.dtype == FLOAT64
        segment = 7 if x.out % 7 == 0 and self.device == "cuda" else 8
        if not problem.is_depthwise:
            outs, ins = (min(n, 2 if is_wide or n < 4 else 4) for n in (p.group_out, p.group_in))
            return Tile(outs, ins, even_part(x.taps, 3) if slides else 1, 4)
        taps = even_part(x.taps, 8 if is_wide else 16) if slides else 1
        channels = 1 if is_wide or not p.channels_last else 4 if taps <= 3 else 2
        return Tile(channels, channels, taps, segment)


def _segments(problem: Problem, tile: Tile) -> int:
    p = problem.layer
    return p.planes * p.y.out * ceil_div(p.x.out, tile.segment)


KERNELS = tuple(map(Direct, SUFFIXES))
