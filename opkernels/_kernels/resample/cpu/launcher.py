"""Launch the CPU resampling kernel, opkernels/_kernels/resample/cpu/kernel.py."""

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
from opkernels._kernels.pixels.conversion import Conversion, unchanged
from opkernels._kernels.pixels.cpu.frame import packer
from opkernels._kernels.resample.problem import DTYPES, Problem
from opkernels._kernels.resample.view import FRACTION, RADIUS, VIEW_WORDS, Filter

FACTORY = "opkernels._kernels.resample.cpu.kernel:resampler"
ROWS = 16  # result rows in a block, one in each lane of a vector
MAX_COLUMNS = 2048  # the most result columns in a strip
MAX_COPIED = 2048  # the most samples in a compacted row, so that a block's rows stay in L2
GROUP = 192  # roughly how many samples of a result row are written together
MAX_LANES = 64  # the most samples in a vector
PLANNING_COST = 0.5  # a task's cost of computing its columns' weights, relative to one block


class Build(NamedTuple):
    """A build holds the compile-time parameters of a kernel."""

    conversion: Conversion
    filter: Filter
    result: DType
    channels_first: bool
    plain: bool
    transposed: bool
    isa: str

    @property
    def read(self) -> Conversion:
        """Return the conversion that the vertical filter applies to the rows that it reads."""
        c = self.conversion
        if self.plain or c.has_neighbours:  # The second kind of row has been converted already.
            return unchanged(1 if self.plain else len(c.dst.channels), c.dtype)
        return c

    @property
    def planes(self) -> int:
        return len(self.read.dst.channels)

    @property
    def samples(self) -> int:
        """Return `Problem.samples`."""
        return len(self.conversion.dst.channels) if self.plain else 1

    @property
    def chunk(self) -> int:
        """Return how many pixels (samples, in a plain resize) are filtered vertically at once."""
        c = self.read
        return LANES[self.isa] * (4 if self.plain or c.src.x_shift else 4 // c.dtype.itemsize)


class Arguments(NamedTuple):
    common_view: Longs
    levels: Floats  # from Problem.levels()
    height: int  # of the source
    width: int
    flip_y: int
    flip_x: int
    out_height: int
    out_width: int
    depth: int
    task_rows: int
    image_tasks: int

    # These fields limit the size of a strip.
    most_columns: int
    most_weights: int
    most_copied: int  # compacted pixels, not counting the strip's last run

    compact_pitch: int  # samples per row of a plane in a sparse strip's compacted copy
    window: int  # the sliding window's capacity, in samples per plane
    group: int  # result columns that are written together

    # These are the size of one thread's workspace and the offsets of its parts, in floats.
    share: int
    places_start: int
    weights_start: int
    rows_start: int
    row_weights_start: int
    compact_start: int
    slots_start: int
    filtered_start: int
    window_start: int
    results_start: int


class Resample(Kernel):
    family, device, name = "resample", "cpu", "resample_strips"
    dtypes, tile = DTYPES, (ROWS, 16)

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        p, source, threads = problem, problem.source, device.traits.threads
        build = Build(
            p.conversion, p.filter, p.dst.dtype, p.channels_first, p.plain,
            p.orientation.transposed, device.traits.isa,
        )  # fmt: skip
        kernel = compiler.function(FACTORY, build)
        layout = _workspace(p, build)
        blocks = ceil_div(p.size[0], ROWS)
        task_blocks = min(
            range(1, 17),
            key=lambda n: ceil_div(p.images * ceil_div(blocks, n), threads) * (n + PLANNING_COST),
        )
        image_tasks = ceil_div(blocks, task_blocks)
        arguments = Arguments(
            np.frombuffer(p.view, np.int64), p.levels(), source.height, source.width,
            *p.orientation[:2], *p.size, p.depth, task_blocks * ROWS, image_tasks, **layout,
        )  # fmt: skip
        rows_read = min(source.height, p.size[0] * (p.filter.most_taps or source.height))
        loads = p.images * (rows_read * source.width + p.size[0] * p.size[1])
        tasks = Parallel(kernel, arguments, p.images * image_tasks, threads, loads=loads)
        pack = packer(source)

        def bind(
            src: Array, dst: Array, workspace: Array, views: Array = None
        ) -> Callable[[], None]:
            return tasks.bind_words(pack(src) + abi.pack((dst, workspace, views)))

        return Launch(bind, workspace=4 * arguments.share * tasks.threads)


def _workspace(p: Problem, build: Build) -> dict[str, int]:
    """Lay out the workspace, and return the fields of Arguments from `most_columns` on."""
    source, planes, chunk, layouts = p.source, build.planes, build.chunk, build.read.src.planes
    taps_y, taps_x = source.height, source.width  # A region may span the whole frame.
    if p.regions is None or p.filter.most_taps:
        radii = np.frombuffer(p.view, np.int64)[RADIUS::VIEW_WORDS]
        taps_y, taps_x = np.minimum((2 * radii >> FRACTION) + 2, (taps_y, taps_x)).tolist()
    columns, weights = min(MAX_COLUMNS, p.size[1]), max(4 * MAX_COLUMNS, taps_x)
    block_taps, copied = min(ROWS, p.size[0]) * taps_y, MAX_COPIED // (planes * p.samples)
    # A compacted row has room for its last run, of at most 16 pixels, and for an overhanging chunk.
    compact_pitch = round_up(
        (copied + 16 + chunk) * p.samples * max(plane.step for plane in layouts), 64
    )
    copies = ROWS * (p.filter.most_taps or 0) * len(layouts)
    # Each of a block's rows may begin and end in the middle of a line.
    slots = min(block_taps + 2 * ROWS, source.height + 1) * p.conversion.has_neighbours
    # The window may start one pixel early, to align with subsampled chroma.
    window = round_up(taps_x * p.depth + 1 + chunk, 16)
    group = max(GROUP // (planes * p.depth), 1)
    parts = abi.workspace_layout(
        taps=4 * columns,
        places=4 * columns,
        weights=weights,
        rows=2 * (ROWS + 1 + 3 * block_taps),
        row_weights=block_taps,
        compact=copies * compact_pitch * source.dtype.itemsize // 4,
        slots=ceil_div(slots * source.width * planes * source.dtype.itemsize, 4),
        filtered=ROWS * planes * chunk,
        window=ROWS * planes * window,
        results=ROWS * (planes * group * p.depth + MAX_LANES),
    )
    return {
        "most_columns": columns, "most_weights": weights, "most_copied": copied,
        "compact_pitch": compact_pitch, "window": window, "group": group, **parts,
    }  # fmt: skip


KERNELS = (Resample(),)
