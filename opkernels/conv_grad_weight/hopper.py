"""Launch kernels_cuda/conv/grad_hopper.cu, which sums a weight gradient with TMA and `wgmma`."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from opkernels._backends.cuda.arguments import Divisor, TensorMap, divisor, packer
from opkernels._backends.cuda.traits import Traits
from opkernels._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from opkernels._core.integers import ceil_div
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType, Unsigned
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs
from opkernels._kernels.conv.cuda.formats import PIECE, formats_of
from opkernels._kernels.conv.problem import Problem as Forward
from opkernels._kernels.conv.structs import Axis
from opkernels.conv_gemm.cuda import hopper_tiling, tma
from opkernels.conv_gemm.cuda.hopper_tiling import MAX_STAGES, SPARE_BYTES
from opkernels.conv_grad_weight import tensor_cores
from opkernels.conv_grad_weight.param import Problem, over_result
from opkernels.conv_grad_weight.tensor_cores import MAX_SLICES, PartialSums, padded_channels

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

STEP = 64  # pixels in a stage
SPARE_SUMS = 8  # in each row of shared memory, against bank conflicts
CLUSTERS = (1, 2, 4)


class Arguments(NamedTuple):
    src: TensorMap
    gradient: TensorMap
    dst: Annotated[Array, CType.pointer("DST")]
    z: Axis
    y: Axis
    x: Axis
    is_matrix: bool  # whether `src` maps a matrix of pixels, and no windows
    taps: int
    ins: int
    outs: int
    padded_ins: int  # In the arrays, this and the next are whole pieces.
    padded_outs: int
    steps: int  # in a split
    longer: int  # The first splits have one more step.
    rows: int  # pixels in a copy of inputs
    stages: Unsigned
    barriers: Unsigned  # their offset in shared memory
    tap_boxes: Divisor
    x_taps: Divisor
    y_taps: Divisor
    out_x: Divisor
    out_y: Divisor
    out_z: Divisor
    across: Divisor  # tiles
    down: Divisor
    groups: Divisor


class Schedule(NamedTuple):
    clusters: int  # for each tile
    cluster: int  # blocks
    occupancy: int  # blocks that fit in an SM


@dataclass(frozen=True, repr=False)
class Hopper(tensor_cores.OnTensorCores):
    halo: int = 1  # the taps of a row that share a copy
    fixed: Schedule | None = None  # If set, this overrides the cheapest schedule.
    dtypes = FLOAT16, BFLOAT16

    @property
    def name(self) -> str:
        return f"grad_weight_hopper_{self.height}x{self.width}{'_halo' * (self.halo > 1)}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return STEP, self.height, 16

    @property
    def needs(self) -> dict[str, Any]:
        return {"depthwise": False, "halo": self.halo > 1}

    def unavailable(self, traits: Traits) -> str | None:
        return tma.unavailable(traits)

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p, x = problem.layer, problem.layer.x
        if p.border != "zeros":
            return "it pads only with zeros"
        if self.halo > 1 and ((x.taps, x.stride) != (self.halo, 1) or x.out % 8):
            return "a halo needs 3 taps and no stride along x, and a multiple of 8 outputs there"
        if self._rows(p) > self.halo * STEP:
            return "its halo is too wide"
        return super().refusal(problem, traits) or tma.refusal(p, self._surplus(p))

    def variants(self, problem: Problem, traits: Traits) -> Iterator["Hopper"]:
        return (replace(self, fixed=each) for each in self._schedules(problem.layer, traits))

    def microseconds(self, problem: Problem, traits: Traits) -> float:
        return self._time(problem, self.schedule(problem, traits), traits)

    def schedule(self, problem: Problem, traits: Traits) -> Schedule:
        return self.fixed or min(
            self._schedules(problem.layer, traits), key=lambda s: self._time(problem, s, traits)
        )

    def is_one_launch(self, problem: Problem, traits: Traits) -> bool:
        return tensor_cores.can_be_final(problem) and self.schedule(problem, traits).clusters == 1

    def sources(self, problem: Problem) -> Iterator[Source]:
        yield from (self._source(problem.layer, size, FLOAT32) for size in CLUSTERS)
        yield from super().sources(problem)

    def partial_sums(self, problem: Problem, device: "CudaDevice", dtype: DType) -> PartialSums:
        p, plan = problem.layer, self.schedule(problem, device.traits)
        clusters, cluster, _ = plan
        each, longer = divmod(ceil_div(p.pixels, STEP), clusters * cluster)
        stages = min(self._stages(device.traits, plan), each + 1)
        size, (down, across) = max(stages * self._stage_bytes, self._sums_bytes), self._grid(p)
        launch = device.launcher(
            self._source(p, cluster, dtype), p.groups * down * across * clusters * cluster,
            32 + 2 * self.height, size + SPARE_BYTES, dependent=True, cluster=cluster,
        )  # fmt: skip
        (z, y, x), result = map(Axis.of, (p.z, p.y, p.x)), over_result(p)
        counts = self._tap_boxes(p), x.taps, y.taps, x.out, y.out, z.out, across, down, p.groups
        arguments = Arguments(
            PER_CALL, PER_CALL, PER_CALL, z, y, x, tma.is_matrix(p), p.taps, p.group_in,
            p.group_out, padded_channels(p), padded_channels(result), each, longer, self._rows(p),
            stages, size, *map(divisor, counts),
        )  # fmt: skip
        pack = packer(arguments)
        inputs = tma.mapper(
            p, PIECE, 2 * self._box(p), self._rows(p), tma.is_matrix(p), self._surplus(p)
        )
        gradients = tma.mapper(result, PIECE, 128, STEP, as_matrix=True)

        def bind(sums: int, src: int, gradient: int) -> Callable[[], None]:
            return functools.partial(launch, pack(inputs(src), gradients(gradient), sums))

        return PartialSums(bind, clusters)

    def _schedules(self, p: Forward, traits: Traits) -> Iterator[Schedule]:
        """Yield the splits that fill a whole number of rounds of the SMs, or half of one."""
        tiles, steps = p.groups * math.prod(self._grid(p)), ceil_div(p.pixels, STEP)
        for occupancy, cluster in itertools.product(range(1, self._blocks + 1), CLUSTERS):
            least = ceil_div(steps * STEP, 16 * MAX_SLICES * cluster)
            counts = {least}
            for share in {1, occupancy}:
                fit = hopper_tiling.clusters(traits, cluster, share)
                rounds = ceil_div(least * tiles, fit)
                counts |= {rounds * fit // tiles, (rounds + 1) * fit // tiles, fit // tiles // 2}
            for count in sorted({min(max(n, least), steps // cluster) for n in counts}):
                if count >= least:
                    yield Schedule(count, cluster, occupancy)

    def _time(self, problem: Problem, plan: Schedule, traits: Traits) -> float:
        """Estimate microseconds. The constants are fitted to the times of `variants` on an H200."""
        p, (clusters, cluster, occupancy), box = problem.layer, plan, self._box(problem.layer)
        count, area = p.groups * math.prod(self._grid(p)) * clusters, self.height * self.width
        steps, stages = ceil_div(p.pixels, STEP * clusters * cluster), self._stages(traits, plan)
        # The busiest SM runs so many blocks, in so many turns.
        rounds, turns = (
            ceil_div(count, hopper_tiling.clusters(traits, cluster, n)) for n in (1, occupancy)
        )
        inputs = min(self.width // box, p.taps * self._tap_boxes(p)) // self.halo
        gradients = ceil_div(min(self.height, p.group_out), 64)
        copied = inputs * self._rows(p) * 2 * box + gradients * STEP * 128
        size = sum(spec.nbytes for spec in problem.sources)
        times = (
            rounds * steps * (9.5e-6 * area + 5.3e-4 * (self.height + self.width)),
            rounds * steps * 1.4e-3 * inputs * self._rows(p) * (not tma.is_matrix(p)),
            turns * steps * (1 / stages + 0.021 * (inputs + gradients)),
            count * cluster * steps * copied * 6.9e-8,
            costs.uncached(size) * 2.4e-7,
        )
        is_final = tensor_cores.can_be_final(problem) and clusters == 1
        finish = 0 if is_final else 1.7 + clusters * problem.weights * 1.2e-6
        sums = turns * area * (1.1e-4 + 8.2e-5 * (cluster > 1))
        return 1.1 + costs.soft_maximum(times) + sums + finish

    def _stages(self, traits: Traits, plan: Schedule) -> int:
        return min(hopper_tiling.room(traits, plan.occupancy) // self._stage_bytes, MAX_STAGES)

    def _source(self, p: Forward, cluster: int, dtype: DType) -> Source:
        return Source.of(
            "conv/grad_hopper.cu", FORMAT=formats_of(p.dtype, p.precision)[0], DST=dtype,
            BM=self.height, BN=self.width, BOX=self._box(p), VOLUME=p.is_volume, CLUSTER=cluster,
            BLOCKS=self._blocks, HALO=self.halo,
        )  # fmt: skip

    def _grid(self, p: Forward) -> tuple[int, int]:
        columns = p.taps * self._tap_boxes(p) * self._box(p)
        return ceil_div(p.group_out, self.height), ceil_div(columns, self.width)

    def _box(self, p: Forward) -> int:
        """Return the input channels that one copy takes."""
        sizes = (32, 64) if self.halo > 1 else (16, 32, 64)
        # Each copy is charged 24 channels more than it moves, which favours few large ones.
        return min(sizes, key=lambda size: ceil_div(p.group_in, size) * (size + 24))

    def _tap_boxes(self, p: Forward) -> int:
        return ceil_div(p.group_in, self._box(p))

    def _surplus(self, p: Forward) -> int:
        return (self.halo - 1) * p.x.dilation

    def _rows(self, p: Forward) -> int:
        """Return the pixels in a copy, with the surplus of every line that it may touch."""
        return STEP + self._surplus(p) * (2 + (STEP - 16) // p.x.out)

    @property
    def _blocks(self) -> int:
        return 2 if self.height * self.width <= 128 * 128 else 1

    @property
    def _stage_bytes(self) -> int:
        return 2 * STEP * (self.height + self.width)

    @property
    def _sums_bytes(self) -> int:
        return 4 * self.height * (self.width + SPARE_SUMS)


TILES = list(itertools.product((64, 128), (64, 128, 192, 256)))
KERNELS = tuple(Hopper(*tile) for tile in TILES) + tuple(Hopper(n, 192, halo=3) for n in (64, 128))
