"""Launch kernels_cuda/gemm/conv_gemm_hopper.cu, the implicit GEMM on Hopper's tensor cores."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from opkernels._backends.cuda.arguments import Divisor, TensorMap, address, divisor, packer
from opkernels._backends.cuda.traits import Traits
from opkernels._core.geometry import Axis
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, Repeated, Unsigned
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs
from opkernels._kernels.conv.cuda import launcher
from opkernels._kernels.conv.cuda.kernel import CudaKernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.cuda import hopper_costs, repack, tensor_cores, tma
from opkernels.conv_gemm.cuda.hopper_tiling import SPARE_BYTES, Schedule, Tile, Tiling
from opkernels.conv_gemm.cuda.tensor_cores import PIECE, SLICE, Panel

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

# Each entry gives the fields of a Tile. TILES are built both with a halo and without, PLAIN_TILES
# only without, and HALO_TILES only with one.
TILES = [
    (64, 32, 1, 1, 2), (64, 64, 1, 1, 2), (64, 128, 1, 1, 2),
    (128, 32, 2, 1, 2), (128, 64, 2, 1, 2), (128, 96, 2, 1, 1),
    (128, 96, 1, 2, 1), (128, 128, 1, 2, 1), (256, 32, 1, 2, 1), (256, 64, 1, 2, 1),
]  # fmt: skip
PLAIN_TILES = [
    (64, 96, 1, 1, 2), (128, 128, 2, 1, 1), (128, 192, 2, 1, 1), (192, 128, 3, 1, 1),
    (64, 128, 1, 2, 1), (64, 256, 1, 2, 1),
]  # fmt: skip
HALO_TILES = [(128, 64, 1, 2, 1)]


class Pipeline(NamedTuple):
    """These sizes drive the kernel's tile scheduler and its pipeline."""

    pixels: Unsigned  # output pixels, with the halo's surplus, as in the layer's `line`
    tiles: Unsigned
    band: Divisor  # columns in a band, whose tiles are all visited before the next band's
    band_tiles: Divisor
    stages: Divisor
    stage_taps: Unsigned  # taps in a stage
    row_bytes: Unsigned  # bytes of one pixel in a stage
    slices: Unsigned  # slices in a tap
    chunks: Unsigned  # stages in a tap
    steps: Unsigned  # stages in a tile
    splits: Unsigned  # blocks that share a tile (split-K)
    resident: Unsigned
    input_bytes: Unsigned
    input_pitch: Unsigned
    weight_pitch: Unsigned
    barriers: Unsigned  # offset in shared memory of the matrix of ones, which the barriers follow
    is_matrix: Unsigned  # whether `src` maps a matrix of pixels, and no windows
    residual_rows: Unsigned  # whole pixels that a tile prefetches, or 0 for its own channels


class Spread(NamedTuple):
    """This is an axis of the result of a transposed convolution."""

    size: int
    before: int
    stride: Divisor

    @classmethod
    def of(cls, axes: Sequence[Axis]) -> list["Spread"]:
        return [cls(a.size, a.before, divisor(a.stride)) for a in reversed(axes)]


class Arguments(NamedTuple):
    src: TensorMap
    prologue: tensor_cores.PrologueOperands
    layer: tensor_cores.TensorLayer
    plan: Pipeline
    spread: Annotated[Sequence[Spread], Repeated(Spread, 3)]  # x, y and z, for a build with PHASED


@dataclass(frozen=True, repr=False)
class Gemm(CudaKernel):
    shape: Tile
    halo: bool
    fixed: Schedule | None = None  # If set, this overrides the cheapest schedule.
    spread: tuple[Axis, ...] = ()  # See conv_transpose/in_place.py.
    cost_key, dtypes = "hopper", launcher.DTYPES
    takes_volumes = True

    @property
    def name(self) -> str:
        pair, halo = "_pair" * (self.shape.consumers > 1), "_halo" * self.halo
        return f"gemm_hopper_{self.shape.height}x{self.shape.width}{pair}{halo}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.shape.height, self.shape.width, 64

    @property
    def takes_prologue(self) -> bool:  # type: ignore[override]
        return self._holds_inputs and not self.halo

    @property
    def _holds_inputs(self) -> bool:
        """Return whether a warpgroup has the registers for its inputs, as well as its tile."""
        height, width, warpgroups, *_ = self.shape
        return height == 64 * warpgroups and max(height, width) <= 128

    @property
    def needs(self) -> dict[str, Any]:
        return {"x": (None, 1, None)} if self.halo else {}

    def unavailable(self, traits: Traits) -> str | None:
        return tma.unavailable(traits)

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p, t = problem, self._tiling(problem)
        if reason := tma.refusal(p, t.surplus):
            return reason
        if self.halo and (p.x.stride > 1 or p.x.taps == 1):
            return "a halo needs a filter wider than 1 and a horizontal stride of 1"
        needs_registers = p.is_volume or (p.adds_bytes and not self._panel.in_packs(p))
        if needs_registers and self.shape.warpgroups > 2:
            return "it has no registers to spare for a third axis or an unaligned residual"
        if max(t.pixels, t.tiles) > tensor_cores.MAX_PIXELS:
            return "it takes fewer than 2**31 pixels"
        if tensor_cores.is_tf32x3(p) and not self._holds_inputs:
            return 'its tile is too large for float32 with precision="exact"'
        if p.prologue and tensor_cores.formats(p) == ("TF32",):
            return "TMA rounds to TF32, which would have to follow the prologue"
        if not any(t.schedules(traits)):
            return "two of its stages do not fit in shared memory"
        reason = tensor_cores.refusal(p, traits, p.taps * t.slices, t.slices // t.chunks)
        return reason or repack.refusal(p, SLICE)

    def variants(self, p: Problem, traits: Traits) -> Iterator["Gemm"]:
        return (replace(self, fixed=schedule) for schedule in self._tiling(p).schedules(traits))

    def launches(self, p: Problem) -> int:
        return repack.launches(p, SLICE)

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        return hopper_costs.count(self._tiling(p), self.schedule(p, traits), traits)

    def schedule(self, p: Problem, traits: Traits) -> Schedule:
        t = self._tiling(p)
        return self.fixed or min(
            t.schedules(traits),
            key=lambda s: self.microseconds(hopper_costs.count(t, s, traits)),
        )

    def sources(self, problem: Problem) -> Iterator[Source]:
        t = self._tiling(problem)
        for form in tensor_cores.formats(problem):
            yield self._source(problem, form)
            yield from [self._source(problem, form, splits=True)] * t.may_split
            yield from [self._source(problem, form, resident=True)] * t.may_keep_constants
        yield repack.source(problem)

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        return repack.before(lambda p: self._prepare(p, param, device), problem, SLICE, device)

    def _prepare(self, p: Problem, param: Param, device: "CudaDevice") -> Launch:
        t, plan = self._tiling(p), self.schedule(p, device.traits)
        form, layer = tensor_cores.tensor_layer(
            p, param, device, self._panel, tensor_cores.by_tap, t.line
        )
        launch = device.launcher(
            self._source(p, form, plan.splits > 1, plan.resident), plan.blocks,
            t.consumer_threads + t.producer_threads, plan.ring_bytes + SPARE_BYTES,
            dependent=True, cluster=plan.splits,
        )  # fmt: skip
        is_matrix = tma.is_matrix(p) and not any(a.before for a in self.spread)
        is_dense = p.channels_last and not p.pixel_stride and t.band == t.columns
        is_dense &= p.out_pixel_stride * p.dtype.itemsize % PIECE == 0
        pipeline = Pipeline(
            pixels=t.pixels, tiles=t.tiles,
            band=divisor(t.band), band_tiles=divisor(t.tiles // t.phases // t.columns * t.band),
            stages=divisor(plan.stages), stage_taps=t.stage_taps, row_bytes=t.row_bytes,
            slices=t.slices, chunks=t.chunks, steps=t.steps,
            splits=plan.splits, resident=plan.resident,
            input_bytes=t.rows * t.row_bytes, input_pitch=t.input_pitch,
            weight_pitch=t.weight_pitch, barriers=plan.ring_bytes, is_matrix=is_matrix,
            residual_rows=ceil_div(self.shape.height, t.columns) * is_dense,
        )  # fmt: skip
        operands = tensor_cores.PrologueOperands(PER_CALL, PER_CALL)
        pack = packer(Arguments(PER_CALL, operands, layer, pipeline, Spread.of(self.spread)))
        # Each group is padded to whole slices. Otherwise a slice would reach into the next group,
        # and a NaN there would survive multiplication by a zero weight.
        tensor_map = tma.mapper(p, SLICE, t.row_bytes, t.rows, is_matrix, t.surplus, form == "TF32")

        def bind(src: Array, dst: Array, _: None, residual: Array = None) -> Callable[[], None]:
            start, scale, shift = tensor_cores.sources_of(src)
            fields = tensor_map(start), scale, shift, dst.data.ptr, address(residual)
            return functools.partial(launch, pack(*fields))

        return Launch(bind)

    def _tiling(self, p: Problem) -> Tiling:
        return Tiling(p, self.shape, self.halo, math.prod(a.stride for a in self.spread))

    @property
    def _panel(self) -> Panel:
        return Panel(self.shape.width, self.shape.width)

    def _source(
        self, p: Problem, form: str, splits: bool = False, resident: bool = False
    ) -> Source:
        t, (height, _, warpgroups, consumers, _) = self._tiling(p), self.shape
        return self._panel.source(
            "gemm/conv_gemm_hopper.cu", p, form, t.line,
            BM=height, HALO=self.halo, SPLIT_K=splits, WARPGROUPS=warpgroups, CONSUMERS=consumers,
            PRODUCER_THREADS=t.producer_threads, BLOCKS=t.occupancy, PHASED=bool(self.spread),
            KEEPS_CONSTANTS=resident and t.may_keep_constants and form == "INT8",
        )  # fmt: skip


KERNELS = (
    *(Gemm(Tile(*tile), halo=False) for tile in TILES + PLAIN_TILES),
    *(Gemm(Tile(*tile), halo=True) for tile in TILES + HALO_TILES),
)
