"""Launch kernels_cuda/conv/conv_diagonal.cu, which convolves small groups on tensor cores."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opkernels._backends.cuda.arguments import Divisor, divisor
from opkernels._backends.cuda.traits import Traits
from opkernels._core.dtypes import BFLOAT16, FLOAT16
from opkernels._core.integers import ceil_div, even_part
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.cuda import formats, launcher
from opkernels._kernels.conv.cuda.kernel import CudaKernel, tensor_slowness
from opkernels._kernels.conv.layout import PADDING, Layout
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

THREADS, PANEL = 256, 64
PIXEL_BYTES = 2 * PANEL + 16  # The padding puts eight adjacent pixels in different banks.
GROUP_SIZES, MAX_TAPS = (2, 4, 8, 16), 15
PATCH_PIXELS = 400  # Three blocks then fit on a multiprocessor.


class Arguments(NamedTuple):
    src: launcher.Src
    layer: launcher.Layer
    panels: Divisor
    down: Divisor  # tiles down an image
    across: Divisor
    height: int  # of a tile
    width: Divisor
    patch_width: Divisor
    patch_pixels: int


@dataclass(frozen=True, repr=False)
class Diagonal(CudaKernel):
    pixels: int  # the most in a tile
    cost_key, dtypes, takes_borders = "diagonal", (FLOAT16, BFLOAT16), True

    @property
    def name(self) -> str:
        return f"direct_diagonal_{self.pixels}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.pixels, 16, 16

    @property
    def needs(self) -> dict[str, Any]:
        return {"group_sizes": GROUP_SIZES, "layout": "NHWC", "y": (3,), "x": (3,)}

    def unavailable(self, traits: Traits) -> str | None:
        return None if traits.capability >= 80 else f"it needs Ampere, not {traits.architecture}"

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p = problem
        if p.group_in != p.group_out or p.group_in not in GROUP_SIZES or p.groups == 1:
            return "it takes groups of 2, 4, 8 or 16 inputs and as many outputs"
        if not p.channels_last or p.src_channels % 16:
            return "it takes NHWC, with channels in multiples of 16"
        if p.taps > MAX_TAPS:
            return f"it takes up to {MAX_TAPS} taps"
        if math.prod(_patch(p, *self._tile(p))) * PIXEL_BYTES > traits.shared_bytes:
            return "the patch does not fit in shared memory"
        if max(self._blocks(p), 16 * p.src_channels * p.taps) >= 2**31:
            return "the count of tiles or of weights is too large for 32-bit indices"
        return None

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        rounds, tile = ceil_div(self._blocks(p), traits.processors), self._tile(p)
        fragments = ceil_div(math.prod(tile), 16)
        each = {
            "weights": p.taps,
            "inputs": math.prod(_patch(p, *tile)),
            "products": fragments * p.taps * tensor_slowness(traits),
            "outputs": fragments,
            "activated": fragments * costs.activation_size(p.activation),
        }
        return {
            "serial": {"launch": 1, "last_block": fragments},
            "issue": {name: rounds * count for name, count in each.items()},
            "memory": costs.memory(p, traits),
        }

    def sources(self, problem: Problem) -> tuple[Source]:
        p = problem
        return (
            launcher.source(
                "conv/conv_diagonal.cu", p, FORMAT=formats.formats_of(p.dtype, p.precision)[0],
                TAPS_Y=p.y.taps, TAPS_X=p.x.taps,
            ),
        )  # fmt: skip

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        p, (height, width) = problem, self._tile(problem)

        def upload() -> list[Array]:
            whole = replace(p, groups=1, group_out=p.src_channels)
            weights = param._constant(device, "weight", _layout(p), p)
            return [weights, *packing.channel_constants(whole, param, device, 16)]

        patch, (panels, down, across) = _patch(p, height, width), map(divisor, self._grid(p))
        arguments = Arguments(
            PER_CALL, launcher.layer(p, param, param._pack((Diagonal, p.dtype, device), upload)),
            panels, down, across, height, divisor(width), divisor(patch[1]),
            math.prod(patch),
        )  # fmt: skip
        shared_bytes = math.prod(patch) * PIXEL_BYTES
        launch = device.launcher(
            *self.sources(p), self._blocks(p), THREADS, shared_bytes, dependent=True
        )
        return launcher.single(launch, arguments)

    def _tile(self, p: Problem) -> tuple[int, int]:
        """Return the largest height and width that cut an image evenly, and have a small patch."""
        widest = self.pixels if p.y.out == 1 else min(self.pixels // 4, 32)
        width = even_part(p.x.out, max(widest // p.x.stride, 1))
        rows = (PATCH_PIXELS // _patch(p, 1, width)[1] - p.y.reach) // p.y.stride + 1
        return even_part(p.y.out, max(min(rows, self.pixels // width), 1)), width

    def _grid(self, p: Problem) -> tuple[int, int, int]:
        """Return the number of panels, and of tiles down and across an image."""
        height, width = self._tile(p)
        return ceil_div(p.src_channels, PANEL), ceil_div(p.y.out, height), ceil_div(p.x.out, width)

    def _blocks(self, p: Problem) -> int:
        return p.batch * math.prod(self._grid(p))


def _patch(p: Problem, height: int, width: int) -> tuple[int, int]:
    return (height - 1) * p.y.stride + p.y.reach, (width - 1) * p.x.stride + p.x.reach


def _layout(p: Problem) -> Layout:
    """Return the layout (slices, taps, 16, 16 / group, group), with zeros off the diagonal."""
    size, channel = p.group_in, np.arange(p.src_channels)[:, None]
    rows = np.where(channel % 16 // size == np.arange(16 // size), channel, PADDING)
    return Layout(rows.reshape(p.src_channels // 16, 1, -1), packing.tap_major(p)[:, None], p.dtype)


KERNELS = (Diagonal(256), Diagonal(64))
