"""Launch the resize with few taps, opkernels/_kernels/resample/cpu/narrow_kernel.py."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import abi, compiler
from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu, aligned_empty
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.cpu.frame import packer
from opkernels._kernels.resample.problem import DTYPES, Problem
from opkernels._kernels.resample.view import ONE

FACTORY = "opkernels._kernels.resample.cpu.narrow_kernel:resizer"
DIRECT_FACTORY = "opkernels._kernels.resample.cpu.narrow_kernel:direct_resizer"
DIRECT_STEP = 0.62  # Beyond this step, in taps, too few source rows are shared to pay for a ring.
GROUP_LANES = 8  # the samples that are filtered horizontally at once
TASKS_PER_THREAD, LEAST_ROWS, MOST_ROWS = 4, 8, 256


class Arguments(NamedTuple):
    rows: Longs  # for each result row, each tap's source row
    row_weights: Floats
    columns: Longs  # likewise
    column_weights: Floats
    starts: Longs  # the offset of each column's first tap in a source row
    weights: Floats  # for each group of columns, each tap and each lane
    irregular: Longs  # the columns that their group gets wrong
    irregular_count: int
    groups: int
    out_height: int
    out_width: int
    pitch: int  # of the filtered rows in the workspace
    task_rows: int
    image_tasks: int


class Narrow(Kernel):
    family, device, name = "resample", "cpu", "resample_narrow"
    dtypes, tile = DTYPES, (LEAST_ROWS, 8)

    @property
    def needs(self) -> dict[str, Any]:
        return {"resize": ("linear", "cubic")}

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        able = problem.plain and problem.depth <= 4 and problem.filter.most_taps in (2, 4)
        return None if able else "it only does a linear or cubic resize of up to four channels"

    def cost(self, problem: Problem, traits: Any) -> float:
        """The general kernel, whose cost is 0, filters vertically first.

        That is quicker for uint16 if the image shrinks a little, and for floats that lie on
        pixel centres, whose columns would all be irregular here.
        """
        (down, across), dtype = problem.views, problem.source.dtype
        on_centres = dtype.kind == "f" and across.origin % ONE == across.step % ONE == 0
        return 1.0 if on_centres or (dtype.itemsize == 2 and ONE < down.step <= 2 * ONE) else -1.0

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        p, threads, taps = problem, device.traits.threads, problem.filter.most_taps or 0
        task_rows = ceil_div(p.images * p.size[0], threads * TASKS_PER_THREAD)
        task_rows = min(max(task_rows, LEAST_ROWS), MOST_ROWS)
        down, across = _taps(p, 0), _taps(p, 1)
        pitch, tasks_down = round_up(p.size[1] * p.depth + 64, 16), ceil_div(p.size[0], task_rows)
        arguments = Arguments._make(
            (*down, *across, *_groups(p, *across), *p.size, pitch, task_rows, tasks_down)
        )
        direct = p.source.dtype.kind == "f" and p.views[0].step > DIRECT_STEP * taps * ONE
        kernel = compiler.function(
            DIRECT_FACTORY if direct else FACTORY, p.source.dtype, p.depth, taps, device.traits.isa
        )
        tasks = Parallel(kernel, arguments, p.images * arguments.image_tasks, threads)
        pack = packer(p.source)

        def bind(src: Array, dst: Array, workspace: Array) -> Callable[[], None]:
            return tasks.bind_words(pack(src) + abi.pack((dst, workspace)))

        return Launch(bind, workspace=4 * taps * arguments.pitch * tasks.threads)


def pixels_of(depth: int) -> int:
    """Return the pixels in a group. Three channels take four lanes."""
    return GROUP_LANES >> (depth - 1).bit_length()


def _taps(p: Problem, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels and the weights of each output's `most_taps`.

    For floats no weight is 0, which would let in a NaN. Such a tap shares the nearest one's
    instead.
    """
    view = p.views[axis]
    centres, reach = view.origin + np.arange(p.size[axis])[:, None] * view.step, view.radius // ONE
    pixels = centres // ONE + np.arange(1 - reach, 1 + reach)
    weights = p.filter.weight(np.abs(pixels * ONE - centres) / ONE, reach)
    if p.source.dtype.kind == "f":
        pixels = np.where(abs(weights) < 1e-6, (centres + ONE // 2) // ONE, pixels)
    pixels = np.clip(pixels, view.first, view.last)
    same = pixels[:, :, None] == pixels[:, None]
    return pixels, ((same * weights[:, None]).sum(2) / same.sum(2)).astype(np.float32)


def _groups(p: Problem, columns: np.ndarray, weights: np.ndarray) -> tuple[Any, ...]:
    """Return the fields of Arguments from `starts` to `groups`."""
    pixels, taps, ratio = pixels_of(p.depth), columns.shape[1], 4 // p.source.dtype.itemsize
    reach = (taps - 1) // ratio * ratio * p.depth + GROUP_LANES // pixels * ratio
    starts = columns[:, 0] * p.depth
    groups = int((starts[:-1] + reach <= p.source.width * p.depth).sum()) // pixels
    regular = (np.diff(columns) == 1).all(1) & (np.arange(len(starts)) < groups * pixels)
    by_lane = aligned_empty((groups, taps, GROUP_LANES), np.float32)
    by_pixel = weights[: groups * pixels].reshape(groups, pixels, taps).swapaxes(1, 2)
    by_lane[...] = by_pixel.repeat(GROUP_LANES // pixels, 2)
    return starts, by_lane, np.flatnonzero(~regular), int((~regular).sum()), groups


KERNELS = (Narrow(),)
