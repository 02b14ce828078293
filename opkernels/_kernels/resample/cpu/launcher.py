"""Resampling on the CPU: the launcher of cpu_kernel.py."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import abi, compiler
from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.target import LANES
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.dtypes import DType
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.cpu.frame import packer
from opkernels._kernels.pixels.formats import Format
from opkernels._kernels.pixels.matrix import Matrix
from opkernels._kernels.resample.problem import DTYPES, Problem
from opkernels._kernels.resample.view import FRACTION, RADIUS, VIEW_WORDS, Filter

FACTORY = "opkernels._kernels.resample.cpu.kernel:resampler"
ROWS = 16  # of the result, in the lanes of one vector
STRIP = 2048  # columns, at most
COPIED = 2048  # samples of a row of a sparse strip, at most, so that a block's stay in L2
GROUP = 192  # samples of a row of the result that are written together, about
WIDEST = 64  # samples in a vector
PLANNING = 0.5  # what each task pays to work out the columns' weights, in blocks


class Build(NamedTuple):
    """What a kernel is compiled for."""

    format: Format
    dtype: DType
    matrix: Matrix
    filter: Filter
    result: DType
    channels_first: bool
    plain: bool
    samples: int  # as in Problem
    isa: str

    @property
    def chunk(self) -> int:
        """The pixels that are filtered down together; for a plain resize, the samples."""
        return 4 * LANES[self.isa] // (1 if self.plain else np.dtype(self.dtype).itemsize)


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
    most_weights: int
    most_copied: int  # pixels, before its last run

    compact_pitch: int  # samples of a plane's row in a sparse strip's copy
    window: int  # samples of a plane that it has room for
    group: int  # columns

    # One thread's workspace, in floats, and where its parts start
    share: int
    places_start: int
    weights_start: int
    rows_start: int
    row_weights_start: int
    compact_start: int
    sums_start: int
    window_start: int
    results_start: int


class Resample(Kernel):
    family, device, name = "resample", "cpu", "resample_strips"
    dtypes, tile = DTYPES, (ROWS, 16)

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        p, source, threads = problem, problem.source, device.traits.threads
        build = Build(
            source.format, source.dtype, p.matrix, p.filter, p.dst.dtype,
            p.channels_first, p.plain, p.samples, device.traits.isa,
        )  # fmt: skip
        kernel = compiler.function(FACTORY, build)
        layout = _workspace(p, build)
        blocks = ceil_div(p.size[0], ROWS)
        task_blocks = min(
            range(1, 17),
            key=lambda n: ceil_div(p.images * ceil_div(blocks, n), threads) * (n + PLANNING),
        )
        image_tasks = ceil_div(blocks, task_blocks)
        arguments = Arguments(
            np.frombuffer(p.view, np.int64), p.levels(), source.width, *p.size, p.depth,
            task_blocks * ROWS, image_tasks, **layout,
        )  # fmt: skip
        tasks, pack = Parallel(kernel, arguments, p.images * image_tasks, threads), packer(source)

        def bind(
            src: Array, dst: Array, workspace: Array, views: Array = None
        ) -> Callable[[], None]:
            return tasks.bind_words(pack(src) + abi.pack((dst, workspace, views)))

        return Launch(bind, workspace=4 * arguments.share * tasks.threads)


def _workspace(p: Problem, build: Build) -> dict[str, int]:
    """The fields of Arguments from `most_columns` on."""
    source, planes, chunk = p.source, len(p.matrix.rows), build.chunk
    taps_y, taps_x = source.height, source.width  # a region may be the whole frame
    if p.regions is None or p.filter.most_taps:
        radii = np.frombuffer(p.view, np.int64)[RADIUS::VIEW_WORDS]
        taps_y, taps_x = np.minimum((2 * radii >> FRACTION) + 2, (taps_y, taps_x)).tolist()
    columns, weights = min(STRIP, p.size[1]), max(4 * STRIP, taps_x)
    block_taps, copied = min(ROWS, p.size[0]) * taps_y, COPIED // (planes * p.samples)
    # A copy has room for its last run, of at most 16 pixels, and for a chunk that overhangs it.
    compact_pitch = round_up((copied + 16 + chunk) * p.samples * source.format.row_samples, 64)
    copies = ROWS * (p.filter.most_taps or 0) * (3 if source.format.rows == 2 else 1)
    window = round_up(taps_x * p.depth + 1 + chunk, 16)  # which may start a pixel early, for chroma
    group = max(GROUP // (planes * p.depth), 1)
    parts = abi.share_out(
        taps=4 * columns,
        places=4 * columns,
        weights=weights,
        rows=2 * (ROWS + 1 + 3 * block_taps),
        row_weights=block_taps,
        compact=copies * compact_pitch * source.dtype.itemsize // 4,
        sums=ROWS * planes * chunk,
        window=ROWS * planes * window,
        results=ROWS * (planes * group * p.depth + WIDEST),
    )
    return {
        "most_columns": columns, "most_weights": weights, "most_copied": copied,
        "compact_pitch": compact_pitch, "window": window, "group": group, **parts,
    }  # fmt: skip


KERNELS = (Resample(),)
