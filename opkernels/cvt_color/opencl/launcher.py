"""Launch kernels_cl/image/cvt_color.cl."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opkernels._backends.opencl.traits import Traits
from opkernels._core import structs
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Kernel, Launch, in_sequence
from opkernels._core.sources import Source
from opkernels._core.tensor import Array
from opkernels._kernels.pixels import cell
from opkernels._kernels.pixels.accelerators import border_defines, cell_defines
from opkernels._kernels.pixels.conversion import Conversion
from opkernels.cvt_color.param import DTYPES, Param, Problem

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice

GROUP = 64  # the largest work-group size


@dataclass(frozen=True, repr=False)
class Convert(Kernel):
    whole_lines: bool  # whether a work-item converts a whole line (for CPUs) or a single step
    family, device = "cvt_color", "opencl"
    dtypes = DTYPES

    @property
    def name(self) -> str:
        return "cvt_color_lines" if self.whole_lines else "cvt_color_groups"

    @property
    def words(self) -> int:
        """Return the number of 32-bit words of each channel that one step converts."""
        return 8 if self.whole_lines else 4

    @property
    def tile(self) -> tuple[int, int]:
        return 2, 4 * self.words * (1 if self.whole_lines else GROUP)

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        return None if self._items(problem) < 2**31 else "it takes fewer than 2**31 work-items"

    def cost(self, problem: Problem, traits: Traits) -> float:
        return float(self.whole_lines != traits.is_cpu)

    def prepare(self, problem: Problem, param: Param, device: "OpenClDevice") -> Launch:
        p, source, target = problem, problem.source, problem.target
        launch = device.launcher(
            _source(p.conversion, self.words, self.whole_lines), self._items(p)
        )
        sizes = structs.pack(p.sizes())
        locate_src, locate_dst = source.locator(), target.locator()
        repeat_border = None
        if source.format.mosaic:
            border = Source.of("image/repeat_border.cl", **border_defines(p.conversion))
            repeat_border = device.launcher(border, p.border_pixels)

        def bind(src: Array, dst: Array, workspace: None) -> Callable[[], None]:
            (inputs, src_pitches), (outputs, dst_pitches) = locate_src(src), locate_dst(dst)
            queue = device.queue(inputs[0])
            convert = functools.partial(
                launch, queue, outputs, inputs, dst_pitches, src_pitches, sizes
            )
            if repeat_border is None:
                return convert
            return in_sequence(
                convert, functools.partial(repeat_border, queue, outputs, (), dst_pitches, sizes)
            )

        return Launch(bind)

    def _items(self, p: Problem) -> int:
        sizes = p.sizes()
        steps = ceil_div(sizes.cells, self.words * _lane_cells(p.conversion))
        return sizes.images * sizes.lines * (1 if self.whole_lines else round_up(steps, GROUP))


def _lane_cells(c: Conversion) -> int:
    """Return a lane's cells, which have one word of a channel in the narrower of the two dtypes."""
    return 4 // min(c.dtype.itemsize, c.result.itemsize) // cell.size_of(c)[1]


@functools.lru_cache(64)
def _source(c: Conversion, words: int, whole_lines: bool) -> Source:
    traced, cells = cell.traced(c), _lane_cells(c)
    staged = max(ceil_div(cells * row.step * c.result.itemsize, 4) for row in traced.outputs)
    return Source.of(
        "image/cvt_color.cl", WIDTH=words, GROUP=GROUP, WHOLE_LINES=whole_lines, CELLS=cells,
        STAGED_WORDS=staged, **cell_defines(c, traced),
    )  # fmt: skip


KERNELS = (
    Convert(whole_lines=True),
    Convert(whole_lines=False),
)
