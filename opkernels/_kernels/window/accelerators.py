"""Launch kernels_cuda/ops/window.cu and kernels_cl/ops/window.cl."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels._core.device import Accelerator
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch, unpacked
from opkernels._core.quantised import Arithmetic
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array
from opkernels._kernels.window.problem import MAX_EXACT_TAPS, Problem, Window
from opkernels._kernels.window.sizes import Sizes

GROUP_SIZE, SPLIT = 128, 8
FEW_ITEMS = 1 << 16  # Fewer work-items than this cannot fill a GPU.


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("void")]
    src: Annotated[Array, CType.pointer("const Src")]
    indices: Annotated[Array, CType.pointer("const Index")]
    y: Annotated[Array, CType.pointer("const Tap")]
    x: Annotated[Array, CType.pointer("const Tap")]
    items: Index
    sizes: Sizes
    fill: float
    arithmetic: Arithmetic


@dataclass(frozen=True, repr=False)
class Runs(Window):
    """A thread handles a run of channels of one pixel. `split` threads share a window's rows."""

    device: str
    split: int = 1
    tile = (8,)

    @property
    def name(self) -> str:
        return "window_runs" if self.split == 1 else f"window_runs_split_{self.split}"

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        if self.split > 1 and problem.mode not in ("max", "sum"):
            return "it supports only the modes max and sum"
        if (
            self.split > 1
            and problem.arithmetic
            and problem.y.taps * problem.x.taps > MAX_EXACT_TAPS
        ):
            return "it would add these bytes in another order than other devices do"
        return None

    def cost(self, problem: Problem, traits: Any) -> float:
        worth_splitting = problem.y.taps > 4 and _items(problem, 8) < FEW_ITEMS
        return (self.split > 1) != worth_splitting

    def sources(self, problem: Problem, on_cpu: bool = False) -> tuple[Source]:
        p, size = problem, problem.source.dtype.itemsize
        width = 16 if on_cpu else min(16 // size, 8)
        in_pieces = p.channels % 16 == (p.pixel_stride or 0) % 16 == 0
        if self.device == "cuda" and size == 1 and p.mode == "max" and in_pieces:
            width = 16  # Bytes are compared in pairs, so these fit in few registers.
        aligned = (
            self.device == "opencl" or p.channels % width == (p.pixel_stride or 0) % width == 0
        )
        return (
            Source.of(
                f"ops/window{SUFFIXES[self.device]}", MODE=p.mode.upper(),
                QUANTISED=bool(p.arithmetic),
                SRC=p.source.dtype, DST=p.floats, WIDTH=width if aligned else 1,
                SPLIT=self.split, ONE_TAP=self.device == "cuda" and p.y.taps == p.x.taps == 1,
            ),
        )  # fmt: skip

    def prepare(self, problem: Problem, param: Any, device: Accelerator) -> Launch:
        p, (source,) = problem, self.sources(problem, device.is_cpu)
        width = source.constant("WIDTH")
        items = _items(p, width)
        arrays = np.frombuffer(p.y.entries, np.uint8), np.frombuffer(p.x.entries, np.uint8)
        y, x = map(device.constant, arrays)
        with np.errstate(over="ignore"):
            fill = float(np.float32(p.fill))
        arguments = Arguments(
            PER_CALL, PER_CALL, PER_CALL, y, x, items, p.sizes(), fill, p.arithmetic or Arithmetic()
        )
        bind = device.binder(source, ceil_div(items, 32) * 32 * self.split, GROUP_SIZE, arguments)
        return Launch(lambda src, dst, workspace: bind(dst, *(*unpacked(src), None)[:2]))


def _items(p: Problem, width: int) -> int:
    return p.images * p.y.outputs * p.x.outputs * ceil_div(p.channels, width)


KERNELS = (
    Runs("opencl"),
    Runs("cuda"),
    Runs("cuda", SPLIT),
)
