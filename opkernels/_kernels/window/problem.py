"""Each output combines a window of taps: those of its row, crossed with those of its column.

The host lists the taps of each axis in a table, so kernels know nothing of strides, padding or
coordinates. NCHW is a batch of images with one channel.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkernels._core import kernel, structs
from opkernels._core.activations import Activation
from opkernels._core.dtypes import FLOATS, INT64, DType
from opkernels._core.maps import Maps
from opkernels._core.structs import Index
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.window.sizes import Sizes

# max: `fill` if there is no tap.
# argmax: the index of the first greatest tap, or -1.
# sum: of weight × value, over the product of the axes' numbers, or else `fill`. The bias and the
#     activation follow.
# match: the last tap whose index, in the second source, is the tap's own; or else `fill`.
# A tap's index is the sum of its two numbers, plus `area` for each plane before its own.
MODES = ("max", "argmax", "sum", "match")
LARGEST = 2**31 - 1  # of a number


class Tap(NamedTuple):
    offset: Index
    weight: float
    number: int


TAP = np.dtype(structs.numpy_fields(Tap), align=True)


class Table(NamedTuple):
    """The taps of one axis. Those that an output lacks come last, with a negative offset."""

    outputs: int
    taps: int
    entries: bytes

    @classmethod
    def of(cls, present: np.ndarray, offsets: Any, weights: Any = 1, numbers: Any = 1) -> "Table":
        """From arrays that broadcast to (outputs, taps). Offsets count elements."""
        table = np.empty(present.shape, TAP)
        table["offset"] = np.where(present, offsets, -1)
        table["weight"], table["number"] = weights, np.where(present, numbers, 1)
        order = np.argsort(~present, axis=1, kind="stable")[:, : present.sum(1).max(initial=1)]
        return cls(len(order), order.shape[1], np.take_along_axis(table, order, 1).tobytes())

    def array(self) -> np.ndarray:
        return np.frombuffer(self.entries, TAP).reshape(self.outputs, self.taps)

    def scaled(self, step: int) -> "Table":
        table = self.array().copy()
        table["offset"] = np.where(table["offset"] < 0, -1, table["offset"] * step)
        return self._replace(entries=table.tobytes())


@dataclass(frozen=True)
class Problem(kernel.Problem):
    """The offsets of `y` and `x` lead from the start of an image, and channels are contiguous."""

    mode: str
    source: TensorSpec
    batch: int
    planes: int  # in each of the batch
    layout: str
    y: Table
    x: Table
    area: int = 0
    fill: float = 0.0
    bias: bytes = b""  # of float32, for each of `planes`
    activation: Activation = None
    slopes: bytes = b""  # These are like the bias.
    pixel_stride: int | None = None

    @classmethod
    def over(
        cls, mode: str, maps: Maps, dtype: DType, layout: str, y: Table, x: Table, **rest: Any
    ) -> "Problem":
        """From tables whose offsets count the rows and the columns of `maps`."""
        pixel = maps.channels if layout == "NHWC" else 1
        tables = y.scaled(maps.width * pixel), x.scaled(pixel)
        return cls(mode, TensorSpec(maps.shape(layout), dtype), *maps[:2], layout, *tables, **rest)

    @property
    def takes_pixel_stride(self) -> bool:
        return self.layout == "NHWC"

    @property
    def channels(self) -> int:
        return self.planes if self.layout == "NHWC" else 1

    @property
    def images(self) -> int:
        return self.batch * (1 if self.layout == "NHWC" else self.planes)

    @property
    def sources(self) -> tuple[TensorSpec, ...]:
        indices = self.source._replace(dtype=INT64)
        return (self.source, indices) if self.mode == "match" else (self.source,)

    @property
    def dst(self) -> TensorSpec:
        maps = Maps(self.batch, self.planes, self.y.outputs, self.x.outputs)
        return TensorSpec(
            maps.shape(self.layout), INT64 if self.mode == "argmax" else self.source.dtype
        )

    def sizes(self) -> Sizes:
        image = self.source.nbytes // self.source.dtype.itemsize // self.images
        return Sizes(
            self.images, self.channels, self.pixel_stride or self.channels, image, self.area,
            self.planes // self.channels, *self.y[:2], *self.x[:2],
        )  # fmt: skip

    def per_plane(self, spare: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the bias and the slopes, each with `spare` zeros after it."""
        size = 4 * (self.planes + spare)
        bias, slopes = (
            np.frombuffer(v.ljust(size, b"\0"), np.float32) for v in (self.bias, self.slopes)
        )
        return bias, slopes


class Window(kernel.Kernel):
    """The base of the family's kernels. A `tile` is the channels that go together."""

    family = "window"
    dtypes: tuple[DType, ...] = FLOATS


def checked_area(height: int, width: int) -> int:
    if height * width > LARGEST:
        raise ValueError(f"a plane with indices may have {LARGEST} pixels, not {height}×{width}")
    return height * width
