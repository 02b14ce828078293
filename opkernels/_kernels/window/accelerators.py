"""Windows on CUDA and OpenCL: the launcher of window.cu and window.cl."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch, each_source, register
from opkernels._core.sources import SUFFIXES, Source
from opkernels._kernels.window.problem import MODES, Problem, Window

GROUP, SPLIT = 128, 8
FEW_ITEMS = 1 << 16  # too few to fill a GPU


@dataclass(frozen=True, repr=False)
class Runs(Window):
    """An item takes a run of channels. With `split`, that many share the rows of its window."""

    device: str
    split: int = 1
    tile = (8,)

    @property
    def name(self) -> str:
        return "window_runs" if self.split == 1 else f"window_runs_split_{self.split}"

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        if self.split > 1 and problem.mode not in ("max", "sum"):
            return "it takes only maxima and sums"
        return None

    def cost(self, problem: Problem, traits: Any) -> float:
        worth_splitting = problem.y.taps > 4 and _items(problem, 8) < FEW_ITEMS
        return (self.split > 1) != worth_splitting

    def sources(self, problem: Problem, on_cpu: bool = False) -> tuple[Source]:
        p, size = problem, problem.source.dtype.itemsize
        width = 16 if on_cpu else 16 // size
        aligned = self.device == "opencl" or p.channels % width == p.gap % width == 0
        return (
            Source.of(
                f"ops/window{SUFFIXES[self.device]}", MODE=MODES.index(p.mode), BYTES=size,
                WIDTH=width if aligned else 1, SPLIT=self.split,
            ),
        )  # fmt: skip

    def prepare(self, problem: Problem, param: Any, device: Any) -> Launch:
        p, (source,) = problem, self.sources(problem, device.is_cpu)
        width = source.constant("WIDTH")
        items = _items(p, width)
        arrays = np.frombuffer(p.y.entries, np.uint8), np.frombuffer(p.x.entries, np.uint8)
        constants = [device.constant(array) for array in (*arrays, p.biases(width))]
        with np.errstate(over="ignore"):
            fill = np.array([p.fill, 0], np.float32)
        settings = np.array([items, *p.sizes()], np.int64).tobytes() + fill.tobytes()
        bind = device.binder(
            source, ceil_div(items, 32) * 32 * self.split, GROUP, constants, settings
        )
        return Launch(lambda src, dst, workspace: bind(dst, *(*each_source(src), None)[:2]))


def _items(p: Problem, width: int) -> int:
    return p.images * p.y.outputs * p.x.outputs * ceil_div(p.channels, width)


KERNELS = register(Runs("opencl"), Runs("cuda"), Runs("cuda", SPLIT))
