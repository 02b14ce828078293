"""How a problem falls into the Hopper kernel's tiles and stages, and those onto the processors."""

from collections.abc import Iterator
from typing import NamedTuple

from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div, round_up
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.cuda import tensor_cores

STAGE_SLICES, MOST_STAGES = 4, 16
SPLITS = (2, 3, 4, 6, 8)
SPARE_BYTES = 1024 + 256 + 16 * MOST_STAGES  # alignment, a slice of ones, and the barriers
SYSTEM_BYTES = 1024  # of a processor's shared memory, for each block
L2_WEIGHT_BYTES = 20 << 20


class Tile(NamedTuple):
    height: int  # pixels
    width: int  # output channels
    groups: int  # warpgroups in a team
    teams: int
    blocks: int  # that may share a processor


class Schedule(NamedTuple):
    splits: int
    sharing: int  # blocks on a processor
    blocks: int
    stages: int
    resident: bool  # whether the weights stay
    ring_bytes: int


class Tiling:
    def __init__(self, p: Problem, tile: Tile, halo: bool) -> None:
        self.problem, self.tile = p, tile

        self.line = p.x.padded if halo else p.x.out
        self.pixels = p.batch * p.y.out * self.line
        self.columns = p.groups * ceil_div(p.group_out, tile.width)
        self.tiles = ceil_div(self.pixels, tile.height) * self.columns
        # How far the first and last windows' corners lie from the image's, as TMA wants them
        surplus = p.x.reach - 1 if halo else 0
        self.lower = -p.x.before, -p.y.before
        self.upper = p.x.after - p.x.reach + 1 + surplus, p.y.after - p.y.reach + 1

        self.slices = tensor_cores.slices_of_tap(p)
        self.slice_bytes = tensor_cores.slice_bytes(p, tile.width)
        self.chunks = ceil_div(self.slices, STAGE_SLICES)
        self.run = p.x.taps if halo else 1  # taps in a stage
        self.steps = p.taps // self.run * self.chunks
        self.rows = tile.height + surplus  # pixels in a stage
        self.row_bytes = {1: 32, 2: 64}.get(self.slices, 128)  # the sizes that TMA swizzles
        self.input_pitch = round_up(self.rows * self.row_bytes, 1024)
        self.weight_pitch = self.run * min(self.slices, STAGE_SLICES) * self.slice_bytes
        # Weights too large for the L2 cache are walked through a group at a time.
        self.weight_bytes = p.taps * self.slices * self.slice_bytes * self.columns
        self.band = self.columns // (p.groups if self.weight_bytes > L2_WEIGHT_BYTES else 1)

        # Two warps feed the ring, or a whole warpgroup where that must hand over its registers.
        self.consumers = 128 * tile.groups * tile.teams
        sums = tile.height * tile.width // (128 * tile.groups)
        registers = 2 * sums + 88 if tensor_cores.is_split(p) else 3 * sums // 2 + 28
        self.feeders = 64 if registers <= _registers(self.consumers + 64) else 128
        fits = registers <= _registers(tile.blocks * (self.consumers + 64))
        self.sharing = tile.blocks if fits else 1

    def schedules(self, traits: Traits) -> Iterator[Schedule]:
        """None, if two stages do not fit."""
        tiles, steps = max(self.tiles, 1), self.steps
        inputs, weights = self.input_pitch, self.weight_pitch
        for sharing in range(1, self.sharing + 1):
            room = (traits.shared_bytes + SYSTEM_BYTES) // sharing - SYSTEM_BYTES - SPARE_BYTES
            if room < 2 * (inputs + weights):
                return
            most = sharing * traits.processors
            blocks, rounds = min(tiles, most), ceil_div(tiles, most)
            idle = blocks % self.columns  # if each block is to keep to one column
            resident = (
                rounds > 1
                and self.band == self.columns
                and 30 * idle <= blocks
                and room - steps * weights >= min(steps + 1, 4) * inputs
            )
            kept, stage = (steps * weights, inputs) if resident else (0, inputs + weights)
            stages = min((room - kept) // stage, MOST_STAGES, steps * rounds + (rounds > 1))
            yield Schedule(
                1, sharing, blocks - idle * resident, stages, resident, kept + stages * stage
            )

            for splits in SPLITS if self.tile.teams == 1 else ():
                stages = min(room // (inputs + weights), MOST_STAGES, ceil_div(steps, splits))
                size = max(stages * (inputs + weights), 4 * self.tile.height * self.tile.width)
                if splits <= steps and tiles <= _clusters(traits, splits, sharing) and size <= room:
                    yield Schedule(splits, sharing, splits * tiles, stages, False, size)


def _registers(threads: int) -> int:
    """For each of so many on a processor, whose quarters have 512 for a lane."""
    return 512 // ceil_div(threads, 128)


def _clusters(traits: Traits, size: int, sharing: int) -> int:
    """How many surely run at once. Each must lie in one group of 16 or 18 processors."""
    if size == 2:
        return sharing * traits.processors // 2
    return max(traits.processors // 18, 1) * (16 * sharing // size)
