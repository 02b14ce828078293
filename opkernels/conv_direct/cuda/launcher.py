"""Launch the direct convolution in kernels_cuda/conv/conv_direct.cu."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opkernels._backends.cuda.arguments import Divisor, divisor
from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.cuda import launcher
from opkernels._kernels.conv.cuda.kernel import CudaKernel
from opkernels._kernels.conv.layout import Layout, padded
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.conv.structs import CHUNK
from opkernels.conv_direct.window import Window

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

THREADS = 128


class Channels(NamedTuple):
    """A thread takes `ins` input and `outs` output channels at a time. `ins` > 1 needs NHWC."""

    name: str
    ins: int
    outs: int

    @property
    def packed(self) -> bool:
        """Return whether a thread writes a pixel's output channels with one vector store."""
        return self.ins == self.outs > 1

    @property
    def is_depthwise(self) -> bool:
        return self.name == "depthwise"

    def loaded(self, p: Problem) -> int:
        """Return the number of input channels in one load, which has at most 16 bytes."""
        return min(self.ins, 16 // p.dtype.itemsize)


DEPTHWISE, GROUPS = Channels("depthwise", 4, 4), Channels("groups", 4, 4)
ONE, FEW, HEAD = Channels("one", 1, 1), Channels("few", 1, 4), Channels("head", 8, 4)
# Each entry gives the taps (0 for any window), the stride, and a thread's rows and columns of
# output pixels.
WINDOWS = {
    DEPTHWISE: [
        (3, 1, 2, 2), (3, 1, 1, 1), (3, 2, 2, 2), (3, 2, 1, 1),
        (5, 1, 1, 4), (5, 2, 1, 2), (7, 1, 1, 4), (0, 0, 1, 2),
    ],
    GROUPS: [(3, 1, 1, 4), (0, 0, 1, 4)],
    ONE: [(3, 1, 4, 2), (3, 2, 4, 1), (5, 1, 7, 1), (7, 1, 4, 1), (0, 0, 4, 1)],
    FEW: [(3, 1, 4, 1), (0, 0, 2, 1)],
    HEAD: [(0, 0, 2, 1)],
}  # fmt: skip

# Each of these slides along a row or a column of a window, and is built for that side's length.
SLIDING = [(Channels("depthwise", 2, 2), 1, 16), (DEPTHWISE, 1, 8), (ONE, 14, 1), (ONE, 1, 8)]
MAX_SLIDING_TAPS = 64


class Arguments(NamedTuple):
    src: launcher.Src
    layer: launcher.Layer
    panels: Divisor  # panels of OUTS channels, in all the groups
    group_panels: Divisor  # panels in one group
    across: Divisor  # tiles across an image
    down: Divisor  # tiles down an image


@dataclass(frozen=True, repr=False)
class Direct(CudaKernel):
    channels: Channels
    taps: int
    stride: int
    rows: int
    columns: int
    slides: bool = False
    cost_key, dtypes = "direct", launcher.DTYPES
    takes_volumes = True

    @property
    def takes_borders(self) -> bool:  # type: ignore[override]
        return not (self.taps or self.slides)  # An unrolled window would need too many registers.

    @property
    def window(self) -> Window:
        return Window(self.taps, self.stride)

    @property
    def name(self) -> str:
        window = "_sliding" if self.slides else self.window.suffix
        return f"direct_{self.channels.name}{window}_{self.rows}x{self.columns}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return 8 * self.columns, 2 * self.channels.outs, 2 * self.channels.ins

    @property
    def needs(self) -> dict[str, Any]:
        ins, loose = self.channels.ins, not self.channels.packed
        packs = {"packs": ins, "loose_outputs": loose} if ins > 1 else {}
        window = {"xy"[self.rows > 1]: (9, 1, 1)} if self.slides else self.window.needs
        return {"depthwise": self.channels.is_depthwise} | window | packs

    def _sliding_taps(self, p: Problem) -> int:
        return (p.y if self.rows > 1 else p.x).taps * self.slides

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p, pack = problem, self.channels.loaded(problem)
        if self.channels.is_depthwise and (p.group_in > 1 or p.group_out > 1):
            return "it takes groups of one input and one output channel"
        counts = [p.groups] if self.channels.is_depthwise else [p.group_in]
        counts += [p.group_out] * (self.channels == GROUPS)
        if pack > 1 and (not p.channels_last or any(count % pack for count in counts)):
            return f"it takes NHWC, with channels in multiples of {pack}"
        if self.channels.is_depthwise and (self.taps or self.slides) and p.taps > 4 * CHUNK:
            return "its one running sum would be too long to be accurate"
        axis = p.y if self.rows > 1 else p.x
        if self.slides and (axis.stride > 1 or axis.dilation > 1 or axis.taps > MAX_SLIDING_TAPS):
            return f"it slides along up to {MAX_SLIDING_TAPS} taps with no stride or dilation"
        if self.slides and (axis.taps < 3 or (axis.taps <= 7 and p.y.taps > 1 and not p.is_volume)):
            return "windows this small have kernels of their own"
        if self._threads(p) > 2**31 - THREADS:
            return "the result has too many tiles for a 32-bit thread index"
        return self.window.refusal(p)

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        ins, outs, pixels = self.channels.loaded(p), self.channels.outs, self.rows * self.columns
        rounds = ceil_div(self._threads(p), THREADS * traits.processors)
        steps = 1 if self.channels.is_depthwise else p.group_in // ins
        reach = [(n - 1) * self.stride + self.taps for n in (self.rows, self.columns)]
        loads = steps * (p.z.taps * math.prod(reach) if self.taps else pixels * p.taps)
        waits = steps * (p.z.taps if self.taps else p.taps)
        if taps := self._sliding_taps(p):
            waits = steps * p.taps // taps
            loads = waits * (pixels + taps - 1)
        # The distance in elements between neighbouring threads' accesses determines how many cache
        # lines a warp touches.
        if p.channels_last:
            columns = 1 if self.slides and self.channels.is_depthwise else self.columns
            apart_in = p.groups * p.group_in * columns * p.x.stride / self._panels(p)
            apart_out = p.groups * p.group_out * columns / self._panels(p)
        else:
            apart_in, apart_out = self.columns * p.x.stride, self.columns
        lines_in, lines_out = (
            min(max(n * p.dtype.itemsize / 4, 1), 32) for n in (apart_in, apart_out)
        )
        stores = pixels * (1 if self.channels.packed else min(outs, p.group_out))
        each = {
            "thread": 1,
            "products": pixels * outs * p.depth * (1 + p.quantised),
            "loads": loads,
            "tested": loads * (not (self.taps or self.slides)),
            "widened": loads * ins * (p.dtype.itemsize < 4),
            "stores": stores,
            "activation": pixels * outs * costs.activation_size(p.activation),
        }
        lines = {
            "lines_in": loads * lines_in,
            "lines_out": stores * lines_out,
            "weights": p.depth * outs,
        }
        turns = ceil_div(rounds, 4 if pixels * outs > 8 else 8)
        return {
            "serial": {"launch": 1, "first_loads": loads / waits, "first_stores": stores},
            "issue": {name: rounds * count for name, count in each.items()},
            "cache": {name: rounds * count for name, count in lines.items()},
            "chain": {
                "turn": turns,
                "waits": turns * waits,
                "own_loads": turns * loads,
                "own": turns * each["products"],
                "own_tested": turns * each["tested"],
                "own_lines": turns * lines["lines_in"],
                "own_stores": turns * stores,
            },
            "memory": costs.memory(p, traits),
        }

    def sources(self, problem: Problem) -> tuple[Source]:
        ins, outs = self.channels.loaded(problem), self.channels.outs
        return (
            launcher.source(
                "conv/conv_direct.cu", problem, INS=ins, OUTS=outs,
                DEPTHWISE=self.channels.is_depthwise, TAPS=self.taps, STRIDE=self.stride,
                ROWS=self.rows, COLUMNS=self.columns, CHANNELS_LAST=problem.channels_last,
                LANES=self._lanes(problem), PACKED_OUTS=self.channels.packed,
                SLIDING_TAPS=self._sliding_taps(problem),
            ),
        )  # fmt: skip

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        p, outs = problem, self.channels.outs
        blocks = ceil_div(self._threads(p), THREADS)
        launch = device.launcher(*self.sources(p), blocks, THREADS, dependent=True)

        def upload() -> list[Array]:
            return packing.constants(self._as_panelled(p), param, device, self._layout(p), outs)

        layer = launcher.layer(p, param, param._pack((self.channels, p.dtype, device), upload))
        counts = self._panels(p), ceil_div(p.group_out, outs), *self._grid(p)
        return launcher.single(launch, Arguments(PER_CALL, layer, *map(divisor, counts)))

    def _layout(self, p: Problem) -> Layout:
        """Return the layout of the weights that the kernel's contract gives."""
        ins, outs = 1 if self.channels.is_depthwise else self.channels.loaded(p), self.channels.outs
        rows = padded(packing.panel_rows(self._as_panelled(p), outs), self._lanes(p), 0)
        depth = np.arange(p.depth).reshape(-1, ins, p.taps).swapaxes(1, 2)
        dtype = np.int32 if p.quantised else np.float32
        return Layout.of_panels(rows.reshape(-1, self._lanes(p) * outs), depth, dtype)

    def _lanes(self, p: Problem) -> int:
        """Return how many panels have interleaved weights, for neighbouring threads in NHWC."""
        return 32 // self.channels.outs if p.channels_last else 1

    def _as_panelled(self, p: Problem) -> Problem:
        """Return the problem as it is cut into panels: a depthwise layer counts as one group."""
        return replace(p, groups=1, group_out=p.groups) if self.channels.is_depthwise else p

    def _panels(self, p: Problem) -> int:
        whole = self._as_panelled(p)
        return whole.groups * ceil_div(whole.group_out, self.channels.outs)

    def _grid(self, p: Problem) -> tuple[int, int]:
        """Return the number of tiles across and down an image."""
        return ceil_div(p.x.out, self.columns), ceil_div(p.y.out, self.rows)

    def _threads(self, p: Problem) -> int:
        across, down = self._grid(p)
        return p.planes * across * down * self._panels(p)


KERNELS = tuple(Direct(kind, *w) for kind, windows in WINDOWS.items() for w in windows)
KERNELS += tuple(Direct(kind, 0, 0, rows, columns, True) for kind, rows, columns in SLIDING)
