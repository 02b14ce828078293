"""Launch the transforms in kernels_cuda/conv/conv_winograd.cu, with the best GEMM between them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, NamedTuple

from opkernels import conv_gemm
from opkernels._backends.cuda.arguments import Divisor, address, divisor, packer
from opkernels._backends.cuda.traits import Traits
from opkernels._core.dtypes import FLOAT32
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Kernel, Launch, choose
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType, Unsigned
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs
from opkernels._kernels.conv.cuda import launcher
from opkernels._kernels.conv.cuda.kernel import CudaKernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_winograd.filtering import pairs
from opkernels.conv_winograd.matrices import Filter, gain
from opkernels.conv_winograd.staged import Staged

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

SQUARES = [Filter(2, 3), Filter(4, 3), Filter(2, 5)]
ROWS = [Filter(4, 3), Filter(4, 5), Filter(4, 7)]
THREADS = 128
# Channels are padded to a multiple of PACK, so that no GEMM has to repack its source.
PACK = 8
# A TF32 GEMM meets the looser error bound only if the transforms amplify its errors little, and
# there are enough channels for the errors to average out.
MAX_TF32_GAIN, MIN_TF32_CHANNELS = 2.5, 16


class Arguments(NamedTuple):
    first: Unsigned  # The launch handles `tiles` tiles, starting with this one.
    points: Annotated[Array, CType.pointer("float")]
    nans: Annotated[Array, CType.pointer("unsigned")]
    src: launcher.Src
    layer: launcher.Layer
    tiles: Unsigned
    direct: bool  # whether to sum every output directly
    across: Divisor  # tiles across an image
    down: Divisor  # tiles down an image
    padded: Divisor  # channels in a group, with padding
    all_channels: Divisor  # channels in all the groups, with padding


@dataclass(frozen=True, repr=False)
class Winograd(Staged, CudaKernel):
    cost_key = "winograd"

    @property
    def tile(self) -> tuple[int, int, int]:
        return 8 * self.x.outputs, 32, 32

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if self._tiles(problem) >= 2**30:
            return "it takes fewer than 2**30 tiles"
        return super().refusal(problem, traits)

    def launches(self, p: Problem) -> int:
        return 3

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        inner = self._inner(p)
        batches, moved = ceil_div(self._tiles(p), inner.pixels), costs.memory(inner, traits)
        each = {"launches": 1, "gemm": _gemm(inner, traits).cost(inner, traits)}
        each |= {f"points_{name}": count for name, count in moved.items()}
        planar = (p.sources[0].nbytes + p.dst.nbytes) * (not p.channels_last)
        return {"serial": {name: batches * n for name, n in each.items()} | {"planar": planar}}

    def sources(self, problem: Problem) -> Iterator[Source]:
        problem = problem.as_planes()
        for inverse in (False, True):
            down, across = self._matrices(inverse)
            yield launcher.source(
                "conv/conv_winograd.cu", problem if inverse else replace(problem, activation=None),
                INVERSE=inverse, **self._sizes,
                DOWN=down, ACROSS=across,
            )  # fmt: skip

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        p, inner = problem.as_planes(), self._inner(problem.as_planes())
        weights = self._inner_param(p, param, inner)
        gemm = _gemm(inner, device.traits).prepare(inner, weights, device)
        layer, count = launcher.repairable_layer(p, param, device), inner.pixels
        across, down = ceil_div(p.x.out, self.x.outputs), ceil_div(p.y.out, self.y.outputs)

        def transform(source: Source, width: int) -> Callable[..., None]:
            """Return the launch, as a function of the PER_CALL fields."""
            blocks = ceil_div(count * p.groups * width, THREADS)
            launch = device.launcher(source, blocks, THREADS, dependent=True)
            counts = map(divisor, (across, down, width, p.groups * width))
            per_call = PER_CALL, PER_CALL, PER_CALL, PER_CALL
            pack = packer(Arguments(*per_call, layer, count, p.few_products, *counts))
            return lambda *fields: launch(pack(*fields))

        forward, inverse = map(transform, self.sources(p), (inner.group_in, inner.group_out))
        firsts = range(0, self._tiles(p), count)
        boundary = inner.sources[0].nbytes
        nans_start = boundary + inner.dst.nbytes

        def bind(src: Array, dst: Array, workspace: Array, residual: Array) -> Callable[[], None]:
            inputs, outputs = workspace, workspace[boundary:]
            arrays = workspace.data.ptr + nans_start, *map(address, (src, dst, residual))
            multiply = gemm.bind(inputs, outputs, None, None)

            def run() -> None:
                for first in firsts:
                    forward(first, inputs.data.ptr, *arrays)
                    multiply()
                    inverse(first, outputs.data.ptr, *arrays)

            return run

        assert not gemm.workspace
        return Launch(bind, workspace=nans_start + boundary // self.points // PACK)

    def _inner(self, p: Problem) -> Problem:
        ins, outs = round_up(p.group_in, PACK), round_up(p.group_out, PACK)
        loose = p.dtype != FLOAT32 or p.precision == "fast"
        stable = gain(self.y) * gain(self.x) < MAX_TF32_GAIN and p.group_in >= MIN_TF32_CHANNELS
        return self._products(p, ins, outs, "fast" if loose and stable else "exact")


def _gemm(inner: Problem, traits: Traits) -> Kernel:
    return choose(conv_gemm._KERNELS, inner, "cuda", traits)


KERNELS = tuple(Winograd(y, x) for y, x in pairs(SQUARES, ROWS))
