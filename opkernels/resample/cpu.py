"""Resampling on the CPU: the launcher of cpu_kernel.py."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels.image.cpu_frame import packer
from opkernels.image.formats import Format
from opkernels.image.matrix import Matrix
from opkernels.resample.problem import DTYPES, Problem
from opkernels.resample.view import FRACTION, RADIUS, VIEW_WORDS, Filter
from opkernels.runtime.cpu import abi, compiler
from opkernels.runtime.cpu.abi import Floats, Longs
from opkernels.runtime.cpu.threads import Parallel
from opkernels.runtime.device import Array
from opkernels.runtime.integers import ceil_div, round_up
from opkernels.runtime.kernel import Kernel, Launch, register

FACTORY = "opkernels.resample.cpu_kernel:resampler"
ROWS = 16  # of the result, in the lanes of one vector
SQUARE = 8  # the side of a transpose
STRIP = 2048  # samples of a row that are worked on together, so that a block's stay in L2
SLACK = 64  # samples that a row's last vector may overhang


class Build(NamedTuple):
    """What a kernel is compiled for."""

    format: Format
    dtype: str
    matrix: Matrix
    filter: Filter
    result: str  # its dtype
    channels_first: bool
    plain: bool
    isa: str


class Arguments(NamedTuple):
    common_view: Longs
    levels: Floats  # as Problem.levels()
    width: int  # of the source
    out_height: int
    out_width: int
    depth: int
    task_rows: int
    image_tasks: int

    # The most that a strip may have
    most_columns: int
    most_pixels: int  # of the source
    most_weights: int
    pitch: int  # of a row of source samples in the workspace

    # One thread's workspace, in floats, and where its parts start
    share: int
    units_at: int
    weights_at: int
    row_weights_at: int
    compact_at: int
    sums_at: int
    turned_at: int
    results_at: int


class Resample(Kernel):
    family, device, name = "resample", "cpu", "resample_strips"
    dtypes, tile = DTYPES, (ROWS, SQUARE)

    def prepare(self, problem: Problem, param: Any, device: Any) -> Launch:
        p, source, threads = problem, problem.source, device.traits.threads
        build = Build(
            source.format, source.dtype.name, p.matrix, p.filter, p.dst.dtype.name,
            p.channels_first, p.plain, device.traits.isa,
        )  # fmt: skip
        kernel = compiler.function(FACTORY, build)
        view = np.frombuffer(p.view, np.int64).reshape(2, VIEW_WORDS)
        # A strip must hold the taps of at least one pixel. A region may be the whole frame.
        taps_y, taps_x = np.minimum(
            (2 * view[:, RADIUS] >> FRACTION) + 2, (source.height, source.width)
        ).tolist()
        if p.regions is not None and (p.filter.antialias or p.filter.method == "area"):
            taps_y, taps_x = source.height, source.width
        planes = len(p.matrix.rows)
        columns = max(STRIP // (planes * p.depth), 1)
        pixels = max(columns, taps_x + 2)
        weights = 4 * pixels
        pitch = (ceil_div(pixels * p.depth + SLACK, 16) | 1) * 16  # odd lines spread over the cache
        parts = [
            4 * columns, 2 * pixels, weights, taps_y, 4 * pitch, SQUARE * planes * pitch,
            ROWS * planes * pitch, ROWS * planes * (columns * p.depth + ROWS),
        ]  # fmt: skip
        *starts, share = np.cumsum([round_up(part, 32) for part in parts]).tolist()

        blocks = ceil_div(p.size[0], ROWS)
        # Each task works out the columns' weights anew, at about a fifth of the cost of a block.
        task_blocks = min(
            range(1, 9), key=lambda n: ceil_div(p.images * ceil_div(blocks, n), threads) * (n + 0.2)
        )
        image_tasks = ceil_div(blocks, task_blocks)
        arguments = Arguments(
            view, p.levels(), source.width, *p.size, p.depth, task_blocks * ROWS, image_tasks,
            columns, pixels, weights, pitch, share, *starts,
        )  # fmt: skip
        tasks, pack = Parallel(kernel, arguments, p.images * image_tasks, threads), packer(source)

        def bind(
            src: Array, dst: Array, workspace: Array, views: Array = None
        ) -> Callable[[], None]:
            return tasks.bind_words(pack(src) + abi.pack((dst, workspace, views)))

        return Launch(bind, workspace=4 * share * tasks.threads)


KERNELS = register(Resample())
