"""This module cuts a weight gradient into tasks and splits, and launches a CPU kernel on them.

Nothing here depends on the number of threads, so neither does the order of the additions.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.dtypes import DType
from opkernels._core.geometry import Axis
from opkernels._core.integers import ceil_div, even_part
from opkernels._core.kernel import Launch, unpacked
from opkernels._core.pipeline import chain
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.conv.cpu.blocks import Patch, Window
from opkernels._kernels.conv.cpu.costs import Features, copy_features
from opkernels._kernels.conv.cpu.launcher import make_layer
from opkernels._kernels.conv.problem import ONE_PIXEL
from opkernels._kernels.conv.problem import Problem as Forward
from opkernels.conv_grad_weight.cpu.abi import Finish, Tasks
from opkernels.conv_grad_weight.param import Problem, over_result

FINISH = f"{__package__}.kernel:finish"
WANTED_TASKS = 32
MAX_SPLIT_BLOCKS = 512  # This limits the rounding error.
FINISHED_WEIGHTS = 4096  # in a task


class Blocking(NamedTuple):
    """A blocking gives the sizes of a task. A depthwise layer counts as one group."""

    problem: Problem
    layer: Forward  # from `as_one_group`
    block: tuple[int, int, int]  # from `block_of`
    slab: int  # input channels
    block_outs: int
    min_split_blocks: int

    @property
    def taps(self) -> int:
        """Return the taps in a plane."""
        return self.layer.y.taps * self.layer.x.taps

    @property
    def pixels(self) -> int:
        return math.prod(self.block)

    @property
    def pixel_blocks(self) -> int:
        q = self.layer
        return math.prod(map(ceil_div, (q.batch, q.y.out, q.x.out), self.block))

    @property
    def outs(self) -> int:
        p = self.problem.layer
        return p.groups if self.problem.is_depthwise else p.group_out

    @property
    def grid(self) -> tuple[int, int, int, int]:
        """Return a split's counts of groups, of taps along z, of slabs and of output blocks."""
        p = self.problem.layer
        groups = 1 if self.problem.is_depthwise else p.groups
        return (
            groups,
            p.z.taps,
            ceil_div(p.group_in, self.slab),
            ceil_div(self.outs, self.block_outs),
        )

    @property
    def split_blocks(self) -> int:
        wanted = ceil_div(self.pixel_blocks, ceil_div(WANTED_TASKS, math.prod(self.grid)))
        most = min(max(wanted, self.min_split_blocks), MAX_SPLIT_BLOCKS)
        return even_part(self.pixel_blocks, most)

    def staging_features(self, isa: str, *, planar_patch: bool, planar_gradient: bool) -> Features:
        """Return the cost features of staging both operands in every task of a dense layer."""
        q, (images, rows, columns) = self.layer, self.block
        groups, planes, slabs, out_blocks = self.grid
        y, x = Window.of(q.y, rows), Window.of(q.x, columns)
        runs = groups * planes * slabs * self.pixel_blocks * images
        lines = runs * out_blocks * y.size * x.bands
        inputs = copy_features(q, isa, lines, x.length, self.slab, planar_patch, x.step)
        return inputs.plus(copy_features(q, isa, runs, rows * columns, self.outs, planar_gradient))

    def tasks(
        self, isa: str, staged: DType, patch: Patch, *, planar_patch: bool, planar_gradient: bool
    ) -> Tasks:
        """Return the struct, and compile the routines that stage both operands as `staged`."""
        p, q, taps = self.problem.layer, self.layer, self.taps
        in_step, tap_step = (1, p.group_in) if self.problem.inputs_last else (p.taps, 1)
        places = np.add.outer(np.arange(self.slab) * in_step, np.arange(taps) * tap_step)
        rows = replace(over_result(q), y=ONE_PIXEL, x=Axis(q.y.out * q.x.out))
        src, gradient = (
            make_layer(x, None, isa, planar_patch=planar, planar_acc=None, patch_dtype=staged)
            for x, planar in [(q, planar_patch), (rows, planar_gradient)]
        )
        groups, planes, slabs, out_blocks = self.grid
        return Tasks(
            src, gradient, patch.blocks, 1 if planar_patch else patch.blocks.pitch,
            places.astype(np.int64), taps, planes, p.group_in, self.outs, in_step, taps * tap_step,
            p.depth, self.slab, slabs, self.block_outs, out_blocks, groups, self.pixel_blocks,
            self.split_blocks, self.problem.weights,
        )  # fmt: skip

    def launch(self, kernel: int, arguments: Any, device: Cpu) -> Launch:
        """Run every task, and add the splits. A thread has `arguments.share` floats of its own."""
        p, splits = self.problem, ceil_div(self.pixel_blocks, self.split_blocks)
        tasks, products = splits * math.prod(self.grid), p.layer.pixels * p.weights
        parallel = Parallel(kernel, arguments, tasks, device.traits.threads, products)

        def bind(src: Any, dst: np.ndarray, workspace: np.ndarray) -> Callable[[], None]:
            return parallel.bind(unpacked(src)[0], dst, workspace, unpacked(src)[-1])

        first = Launch(bind, 4 * arguments.share * parallel.threads)
        if splits == 1 and p.result_dtype == p.accumulator:
            return first
        sums = TensorSpec((splits, p.weights), p.accumulator)
        return chain([first, _finish(p, splits, device)], [sums], device)


def as_one_group(p: Forward) -> Forward:
    """Return the layer that is staged, which has a copy of its channels for each tap along z."""
    whole = replace(p, groups=1, group_in=p.src_channels, group_out=p.groups * p.group_out)
    return whole.as_planes().flattened()


def block_of(p: Forward, pixels: int) -> tuple[int, int, int]:
    """Return the images, rows and columns of a block, whose pixels are consecutive in an image."""
    rows, columns = p.y.out, p.x.out
    if rows * columns <= pixels:
        return even_part(p.batch, pixels // (rows * columns)), rows, columns
    return 1, even_part(rows, max(pixels // columns, 1)), even_part(columns, pixels)


def slab_of(p: Forward, weights: int) -> int:
    """Return the input channels of a slab that has about so many weights in each filter."""
    taps = p.y.taps * p.x.taps
    return even_part(p.group_in, weights // taps, LINE if taps <= 64 else 1)


def zeros(p: Problem, device: Cpu) -> Launch:
    """Return the launch for an empty batch."""
    finish = _finish(p, 0, device)
    return Launch(lambda src, dst, workspace: finish.bind(None, dst, None))


def _finish(p: Problem, splits: int, device: Cpu) -> Launch:
    (isa, threads, _), sizes = device.traits, Finish(p.weights, splits, FINISHED_WEIGHTS)
    kernel = compiler.function(FINISH, isa, p.accumulator, p.result_dtype)
    return Launch(Parallel(kernel, sizes, ceil_div(p.weights, FINISHED_WEIGHTS), threads).bind)
