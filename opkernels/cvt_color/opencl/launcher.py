"""Launch kernels_cl/image/cvt_color.cl."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opkernels._backends.opencl.traits import Traits
from opkernels._core import structs
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.sources import Source
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.accelerators import format_defines, reader_defines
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
        build = Source.of(
            "image/cvt_color.cl", WIDTH=self.words,
            GROUP=GROUP, WHOLE_LINES=self.whole_lines,
            **reader_defines(source.format, source.dtype, p.matrix),
            **format_defines("DST", target.format),
        )  # fmt: skip
        launch = device.launcher(build, self._items(p))
        sizes = structs.pack(p.sizes())
        locate_src, locate_dst = source.locator(), target.locator()

        def bind(src: Array, dst: Array, workspace: None) -> Callable[[], None]:
            (inputs, src_pitches), (outputs, dst_pitches) = locate_src(src), locate_dst(dst)
            return functools.partial(
                launch, device.queue(inputs[0]), outputs, inputs, dst_pitches, src_pitches, sizes
            )

        return Launch(bind)

    def _items(self, p: Problem) -> int:
        steps = ceil_div(p.source.width * p.source.dtype.itemsize, 4 * self.words)
        return p.source.images * p.lines * (1 if self.whole_lines else round_up(steps, GROUP))


KERNELS = (
    Convert(whole_lines=True),
    Convert(whole_lines=False),
)
