"""This module cuts a problem into the Hopper kernel's tiles and stages, and schedules them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div, round_up
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.cuda import tensor_cores

STAGE_SLICES, MAX_STAGES = 4, 16
SPLITS = (2, 3, 4, 6, 8)
SPARE_BYTES = 1024 + 256 + 16 * MAX_STAGES  # for alignment, the ones and the barriers
SYSTEM_BYTES = 1024  # shared memory that CUDA reserves for each block
L2_WEIGHT_BYTES = 20 << 20
# A prologue holds a stage's inputs, and the scales and shifts that are in flight.
PROLOGUE_REGISTERS, MIN_SHIFT_REGISTERS = 28, 104


class Tile(NamedTuple):
    height: int  # pixels
    width: int  # output channels
    warpgroups: int  # in each consumer
    consumers: int
    blocks: int  # the most blocks per SM


class Schedule(NamedTuple):
    splits: int  # blocks that share a tile (split-K)
    occupancy: int  # blocks per SM
    blocks: int
    stages: int
    resident: bool  # whether the weights stay in shared memory from tile to tile
    ring_bytes: int


class Tiling:
    """With several `phases`, each of them has its own tiles, and its share of the taps."""

    def __init__(self, p: Problem, tile: Tile, halo: bool, phases: int = 1) -> None:
        self.problem, self.tile, self.phases = p, tile, phases

        self.line = p.x.padded if halo else p.x.out
        self.pixels = p.planes * p.y.out * self.line
        self.columns = p.groups * ceil_div(p.group_out, tile.width)
        self.tiles = ceil_div(self.pixels, tile.height) * self.columns * phases
        self.surplus = p.x.reach - 1 if halo else 0

        self.slices = tensor_cores.slices_per_tap(p)
        self.slice_bytes = tensor_cores.slice_bytes(p, tile.width)
        self.chunks = ceil_div(self.slices, STAGE_SLICES)
        self.stage_taps = p.x.taps if halo else 1  # taps in a stage
        self.steps = ceil_div(p.taps // self.stage_taps * self.chunks, phases)
        self.rows = tile.height + self.surplus  # pixels in a stage
        self.row_bytes = {1: 32, 2: 64}.get(self.slices, 128)  # TMA swizzles only these sizes.
        self.input_pitch = round_up(self.rows * self.row_bytes, 1024)
        self.weight_pitch = self.stage_taps * min(self.slices, STAGE_SLICES) * self.slice_bytes
        # If the weights overflow the L2 cache, the tiles are visited one group at a time.
        self.weight_bytes = p.taps * self.slices * self.slice_bytes * self.columns
        self.band = self.columns // (p.groups if self.weight_bytes > L2_WEIGHT_BYTES else 1)

        # The producer is two warps, or a whole warpgroup if it must give the consumers registers.
        self.consumer_threads = 128 * tile.warpgroups * tile.consumers
        accumulators = tile.height * tile.width // (128 * tile.warpgroups)
        registers = (
            2 * accumulators + 88 if tensor_cores.is_tf32x3(p) else 3 * accumulators // 2 + 28
        )
        if p.prologue:
            registers = max(
                registers + PROLOGUE_REGISTERS, MIN_SHIFT_REGISTERS * p.prologue.shifted
            )
        self.producer_threads = 64 if registers <= _registers(self.consumer_threads + 64) else 128
        fits = registers <= _registers(tile.blocks * (self.consumer_threads + 64))
        self.occupancy = tile.blocks if fits else 1
        is_tight = p.adds_bytes and tile.warpgroups * tile.blocks > 2  # Its registers would spill.
        self.may_split = tile.consumers == phases == 1 and not is_tight
        # A thread's channels must be one aligned run of bytes, with one bias for every pixel.
        is_run = p.quantised and tile.width == 64 and tensor_cores.Panel(64, 64).in_packs(p)
        self.may_keep_constants = is_run and not tensor_cores.has_border_biases(p)

    def schedules(self, traits: Traits) -> Iterator[Schedule]:
        """Yield every feasible schedule. There is none if two stages do not fit."""
        tiles, steps = max(self.tiles, 1), self.steps
        inputs, weights = self.input_pitch, self.weight_pitch
        for occupancy in range(1, self.occupancy + 1):
            if (space := room(traits, occupancy)) < 2 * (inputs + weights):
                return
            most = occupancy * traits.processors
            blocks, rounds = min(tiles, most), ceil_div(tiles, most)
            if self.phases > 1:
                # Phases differ in their taps, so each block must meet them all in turn.
                while blocks < tiles and math.gcd(blocks, self.phases) > 1:
                    blocks -= 1
                stages = min(space // (inputs + weights), MAX_STAGES)
                yield Schedule(1, occupancy, blocks, stages, False, stages * (inputs + weights))
                continue
            # Resident weights tie each block to one column, which leaves this many blocks unused.
            idle = blocks % self.columns
            resident = (
                rounds > 1
                and self.band == self.columns
                and 30 * idle <= blocks
                and space - steps * weights >= min(steps + 1, 4) * inputs
            )
            kept, stage = (steps * weights, inputs) if resident else (0, inputs + weights)
            stages = min((space - kept) // stage, MAX_STAGES, steps * rounds + (rounds > 1))
            yield Schedule(
                1, occupancy, blocks - idle * resident, stages, resident, kept + stages * stage
            )

            for splits in SPLITS if self.may_split else ():
                stages = min(space // (inputs + weights), MAX_STAGES, ceil_div(steps, splits))
                size = max(stages * (inputs + weights), 4 * self.tile.height * self.tile.width)
                if (
                    splits <= steps
                    and tiles <= clusters(traits, splits, occupancy)
                    and size <= space
                ):
                    yield Schedule(splits, occupancy, splits * tiles, stages, False, size)


def room(traits: Traits, occupancy: int) -> int:
    """Return the shared memory for a block's ring, when so many blocks share an SM."""
    return (traits.shared_bytes + SYSTEM_BYTES) // occupancy - SYSTEM_BYTES - SPARE_BYTES


def _registers(threads: int) -> int:
    """Return the registers per thread when an SM runs this many threads.

    Each of an SM's four partitions has 512 registers for each lane.
    """
    return 512 // ceil_div(threads, 128)


def clusters(traits: Traits, size: int, occupancy: int) -> int:
    """Return how many clusters are certain to run at once.

    A cluster must lie within one GPC, which has 16 or 18 SMs.
    """
    if size <= 2:
        return occupancy * traits.processors // size
    return max(traits.processors // 18, 1) * (16 * occupancy // size)
