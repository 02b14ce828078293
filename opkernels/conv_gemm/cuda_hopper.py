"""Implicit GEMM on Hopper's tensor cores: the launcher of kernels_cuda/conv_gemm_hopper.cu."""

import functools
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from opkernels.conv.cuda import costs, launcher
from opkernels.conv.param import Param
from opkernels.conv.problem import Problem
from opkernels.conv_gemm import cuda_repack, cuda_slices
from opkernels.conv_gemm.cuda_slices import SLICE, Panel
from opkernels.runtime.cuda import driver
from opkernels.runtime.cuda.arguments import divisor, ints
from opkernels.runtime.cuda.traits import Traits
from opkernels.runtime.device import Array
from opkernels.runtime.integers import ceil_div, round_up
from opkernels.runtime.kernel import Launch, register
from opkernels.runtime.sources import Source

# Pixels by output channels, warpgroups in a team, teams, and blocks that may share a processor
HALO_TILES = [
    (64, 32, 1, 1, 2), (64, 64, 1, 1, 2), (64, 128, 1, 1, 2),
    (128, 32, 2, 1, 2), (128, 64, 2, 1, 2), (128, 96, 2, 1, 1), (128, 128, 2, 1, 1),
    (64, 128, 1, 2, 1), (128, 64, 1, 2, 1), (128, 96, 1, 2, 1), (128, 128, 1, 2, 1),
    (256, 32, 1, 2, 1), (256, 64, 1, 2, 1),
]  # fmt: skip
TILES = [
    *HALO_TILES,
    (64, 96, 1, 1, 2),
    (128, 192, 2, 1, 1),
    (192, 128, 3, 1, 1),
    (64, 256, 1, 2, 1),
]
STAGE_SLICES, MOST_STAGES = 4, 16
SPLITS = (2, 3, 4, 6, 8)
SPARE_BYTES = 256 + 16 * MOST_STAGES  # a slice of ones, and the barriers
L2_WEIGHT_BYTES = 20 << 20
_RESULTS = struct.Struct("2Q")


class Schedule(NamedTuple):
    """How a problem lies on the processors and in their shared memory."""

    splits: int
    sharing: int  # blocks on a processor
    blocks: int
    stages: int
    resident: bool  # whether the weights stay
    ring_bytes: int


@dataclass(frozen=True, repr=False)
class Gemm(costs.CudaKernel):
    height: int
    width: int
    groups: int
    teams: int
    blocks: int
    halo: bool
    fixed: Schedule | None = None  # in place of the cheapest
    prices, dtypes = "hopper", tuple(launcher.ELEMENTS)

    @property
    def name(self) -> str:
        teams, halo = "_pair" * (self.teams > 1), "_halo" * self.halo
        return f"gemm_hopper_{self.height}x{self.width}{teams}{halo}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.height, self.width, 64

    @property
    def needs(self) -> dict[str, Any]:
        return {"x": (None, 1, None)} if self.halo else {}

    def unavailable(self, traits: Traits) -> str | None:
        return None if traits.capability == 90 else f"it needs Hopper, not {traits.architecture}"

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p = problem
        if max(p.y.stride, p.x.stride) > 8:
            return "TMA takes strides up to 8"
        if self.halo and (p.x.stride > 1 or p.x.taps == 1):
            return "a halo is for kernels wider than 1, with no stride across"
        lower, upper = self._corners(p)
        if not all(-128 <= c <= 127 for c in (*lower, *upper)) or max(p.y.reach, p.x.reach) > 256:
            return "TMA takes windows and padding that reach about 128 pixels at most"
        if max(self._pixels(p), self._tiles(p)) > cuda_slices.MOST_PIXELS:
            return "it takes fewer than 2**31 pixels"
        if cuda_slices.is_split(p) and (
            self.height != 64 * self.groups or self.height > 128 or self.width > 128
        ):
            return "its tile leaves no registers for true float32"
        if not any(self._schedules(p, traits)):
            return "two of its stages do not fit in shared memory"
        return cuda_slices.refusal(p, traits, self._steps(p) * self._run(p))

    def variants(self, p: Problem, traits: Traits) -> Iterator["Gemm"]:
        return (replace(self, fixed=schedule) for schedule in self._schedules(p, traits))

    def work(self, p: Problem, traits: Traits) -> costs.Work:
        return self._work(p, traits, self._schedule(p, traits))

    def sources(self, problem: Problem) -> Iterator[Source]:
        yield from (self._source(problem, form) for form in cuda_slices.formats(problem))
        yield cuda_repack.source(problem)

    def prepare(self, problem: Problem, param: Param, device: Any) -> Launch:
        p, plan = problem, self._schedule(problem, device.traits)
        form, layer = cuda_slices.tensor_layer(
            p, param, device, self._panel, cuda_slices.by_tap, self._line(p)
        )
        launch = device.launcher(
            self._source(p, form), plan.blocks, self._consumers + self._feeders(p),
            1024 + plan.ring_bytes + SPARE_BYTES, dependent=True, cluster=plan.splits,
        )  # fmt: skip
        rows, slices, band = self._rows(p), cuda_slices.slices_of_tap(p), self._band(p)
        fixed = layer + ints(
            self._pixels(p), self._tiles(p), *divisor(band),
            *divisor(band * ceil_div(self._pixels(p), self.height)), *divisor(plan.stages),
            self._run(p), _row_bytes(p), slices, ceil_div(slices, STAGE_SLICES), self._steps(p),
            plan.splits, plan.resident,
            rows * _row_bytes(p), *self._pitches(p), plan.ring_bytes,
        )  # fmt: skip
        fixed += bytes(64)  # the struct is filled up to the map's alignment
        shape = (p.groups * _group_bytes(p) // p.dtype.itemsize, p.x.size, p.y.size, p.batch)
        corners, strides = self._corners(p), (p.x.stride, p.y.stride)

        @functools.lru_cache(64)
        def tensor_map(address: int) -> bytes:
            return driver.im2col_map(
                address, p.dtype, form == "TF32", shape, *corners, strides, _row_bytes(p), rows
            )

        def bind(
            src: Array, dst: Array, workspace: None, residual: Array = None
        ) -> Callable[[], None]:
            results = _RESULTS.pack(dst.data.ptr, 0 if residual is None else residual.data.ptr)
            return functools.partial(launch, tensor_map(src.data.ptr) + results + fixed)

        return cuda_repack.before(Launch(bind), p, _group_bytes(p), device)

    def _schedule(self, p: Problem, traits: Traits) -> Schedule:
        return self.fixed or min(
            self._schedules(p, traits),
            key=lambda plan: costs.microseconds(self.prices, self._work(p, traits, plan)),
        )

    def _schedules(self, p: Problem, traits: Traits) -> Iterator[Schedule]:
        tiles, steps = max(self._tiles(p), 1), self._steps(p)
        columns, (inputs, weights) = self._columns(p), self._pitches(p)
        for sharing in range(1, self._sharing(p) + 1):
            # The system takes 1 KiB of each block, and alignment another.
            room = (traits.shared_bytes + 1024) // sharing - 2048 - SPARE_BYTES
            if room < 2 * (inputs + weights):
                return
            most = sharing * traits.processors
            blocks, rounds = min(tiles, most), ceil_div(tiles, most)
            even = blocks - blocks % columns  # so that a block keeps to one column
            resident = (
                rounds > 1
                and self._band(p) == columns
                and 30 * (blocks - even) <= blocks
                and room - steps * weights >= min(steps + 1, 4) * inputs
            )
            kept, stage = (steps * weights, inputs) if resident else (0, inputs + weights)
            stages = min((room - kept) // stage, MOST_STAGES, steps * rounds + (rounds > 1))
            blocks = even if resident else blocks
            yield Schedule(1, sharing, blocks, stages, resident, kept + stages * stage)
            for splits in SPLITS if self.teams == 1 else ():
                stages = min(room // (inputs + weights), MOST_STAGES, ceil_div(steps, splits))
                size = max(stages * (inputs + weights), 4 * self.height * self.width)
                if splits <= steps and tiles <= _clusters(traits, splits, sharing) and size <= room:
                    yield Schedule(splits, sharing, splits * tiles, stages, False, size)

    def _work(self, p: Problem, traits: Traits, plan: Schedule) -> costs.Work:
        busy = self._tiles(p) * plan.splits / traits.processors
        rounds, area, split = math.ceil(busy), self.height * self.width, cuda_slices.is_split(p)
        turns, clustered = ceil_div(rounds, plan.sharing * self.teams), plan.splits > 1
        exposed = rounds if plan.sharing * self.teams == 1 else 1  # epilogues that nothing overlaps
        # Blocks that start beside the previous kernel's may pair up, though processors are free.
        paired = plan.sharing > 1 and 1 / 3 < busy <= 1

        # Of one tile in one block
        steps = ceil_div(self._steps(p), plan.splits)
        slices = p.taps * cuda_slices.slices_of_tap(p) * steps / self._steps(p)
        products, taps = slices * cuda_slices.products(p), steps * self._run(p)
        rows, weights = steps * self._rows(p), slices * cuda_slices.slice_bytes(p, self.width)
        inputs, own = rows * _row_bytes(p), area / self.groups
        copied = weights / max(rounds / plan.sharing, 1) if plan.resident else weights
        written = own * min(p.group_out / self.width, 1)
        return {
            "serial": {
                "launch": 1,
                "crowded": plan.sharing * traits.processors < 2 * plan.blocks,
                "cluster": clustered,
                "splits": clustered * plan.splits,
                "shared_sums": clustered * area,
                "crowded_cluster": clustered * busy * (plan.splits > 2),
                "shared_cluster": clustered * (rounds > 1),
                "first_stage": sum(self._pitches(p)),
                "exposed": exposed,
            }
            | cuda_slices.epilogue(p, "last", exposed * own)
            | cuda_repack.work(p, _group_bytes(p)),
            "tensor": {
                "products": rounds * products * area,
                "paired_products": paired * products * area,
                "power": busy * products * area,
                "gaps": rounds * taps / (self.groups * plan.sharing),
                "two_stages": rounds * steps * (plan.stages < 3),
                "handover": rounds * (self.teams > 1),
            },
            "shared": {
                "inputs_read": rounds * slices * self.height,
                "weights_read": rounds * products * area,
                "paired_reads": paired * slices * self.height,
                "filled": rounds * (inputs + copied),
            },
            "copies": {
                "rows": rounds * rows,
                "inputs": rounds * inputs,
                "weights": rounds * copied,
                "paired_copies": paired * (inputs + copied),
                "all_inputs": busy * inputs,
                "all_weights": busy * copied,
            },
            "chain": {
                "turn": turns,
                "step": turns * steps,
                "tap": turns * taps,
                "latency": turns * steps / plan.stages,
                "instruction": turns * products * self.height / self.groups,
                "own": turns * products * own,
                "splitting": turns * taps * split,
                "settling": turns * taps * split * own,
            }
            | cuda_slices.epilogue(p, "chain", turns * own),
            "stores": cuda_slices.epilogue(p, "stores", rounds * written * self.groups),
            "memory": costs.memory(p, self._columns(p) * weights * plan.splits),
        }

    def _run(self, p: Problem) -> int:
        """The taps in a stage."""
        return p.x.taps if self.halo else 1

    def _rows(self, p: Problem) -> int:
        """The pixels in a stage."""
        return self.height + (p.x.reach - 1 if self.halo else 0)

    def _pitches(self, p: Problem) -> tuple[int, int]:
        """The bytes of a stage's inputs, and of its weights."""
        slices = self._run(p) * min(cuda_slices.slices_of_tap(p), STAGE_SLICES)
        inputs = round_up(self._rows(p) * _row_bytes(p), 1024)
        return inputs, slices * cuda_slices.slice_bytes(p, self.width)

    def _steps(self, p: Problem) -> int:
        return p.taps // self._run(p) * ceil_div(cuda_slices.slices_of_tap(p), STAGE_SLICES)

    def _line(self, p: Problem) -> int:
        return p.x.padded if self.halo else p.x.out

    def _pixels(self, p: Problem) -> int:
        return p.batch * p.y.out * self._line(p)

    def _columns(self, p: Problem) -> int:
        return p.groups * ceil_div(p.group_out, self.width)

    def _tiles(self, p: Problem) -> int:
        return ceil_div(self._pixels(p), self.height) * self._columns(p)

    def _band(self, p: Problem) -> int:
        """Weights too large for the L2 cache are walked through a group at a time."""
        slices = p.taps * cuda_slices.slices_of_tap(p) * self._columns(p)
        large = slices * cuda_slices.slice_bytes(p, self.width) > L2_WEIGHT_BYTES
        return self._columns(p) // (p.groups if large else 1)

    def _corners(self, p: Problem) -> tuple[tuple[int, int], tuple[int, int]]:
        """How far the first and last windows' corners lie from the image's, as TMA wants them."""
        across = p.x.after - (0 if self.halo else p.x.reach - 1)
        return (-p.x.before, -p.y.before), (across, p.y.after - p.y.reach + 1)

    def _registers(self, p: Problem) -> int:
        """About what a thread needs."""
        sums = self.height * self.width // (128 * self.groups)
        return 2 * sums + 88 if cuda_slices.is_split(p) else sums + 48

    def _sharing(self, p: Problem) -> int:
        warps = ceil_div(self.blocks * (self._consumers + 64), 128)  # on a quarter of a processor
        return self.blocks if self._registers(p) <= 512 // warps else 1

    def _feeders(self, p: Problem) -> int:
        """Two warps, or a whole warpgroup where that must hand over its registers."""
        warps = ceil_div(self._consumers + 64, 128)
        return 64 if self._registers(p) <= 512 // warps else 128

    @property
    def _consumers(self) -> int:
        return 128 * self.groups * self.teams

    @property
    def _panel(self) -> Panel:
        return Panel(self.width, self.width)

    def _source(self, p: Problem, form: str) -> Source:
        return Source.of(
            "conv_gemm_hopper.cu", **self._panel.defines(p, form), BM=self.height,
            GROUPS=self.groups, TEAMS=self.teams, FEEDERS=self._feeders(p), BLOCKS=self._sharing(p),
        )  # fmt: skip


def _clusters(traits: Traits, size: int, sharing: int) -> int:
    """How many surely run at once. Each must lie in one group of 16 or 18 processors."""
    if size == 2:
        return sharing * traits.processors // 2
    return max(traits.processors // 18, 1) * (16 * sharing // size)


def _group_bytes(p: Problem) -> int:
    """A slice must not reach into the next group, where a NaN could lie."""
    return cuda_repack.group_bytes(p, SLICE)


def _row_bytes(p: Problem) -> int:
    """Of a pixel in a stage: one of the sizes that TMA swizzles."""
    return {1: 32, 2: 64}.get(cuda_slices.slices_of_tap(p), 128)


KERNELS = register(
    *(Gemm(*tile, halo) for halo, tiles in ((False, TILES), (True, HALO_TILES)) for tile in tiles)
)
