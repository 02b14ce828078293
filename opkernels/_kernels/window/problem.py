"""In a window problem, each output reduces the cross product of its row taps and column taps.

A tap is one input position in a window. The host lists each axis's taps in a table, so kernels need
not know about strides, padding or coordinates. NCHW is treated as a batch of one-channel images.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opkernels._core import kernel, structs
from opkernels._core.dtypes import ALL_FLOATS, FLOATS, INT64, UINT8, DType, listed
from opkernels._core.maps import Maps
from opkernels._core.quantised import Arithmetic
from opkernels._core.structs import Index
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.window.sizes import Sizes

# The mode says what each output is:
#   max: the greatest value, or `fill` if the window has no taps.
#   argmax: the index of the first greatest tap, or -1 if the window has no taps.
#   sum: the sum of weight × value, divided by the product of the two axes' `number`s, or `fill` if
#       the window has no taps.
#   match (unpooling): the value of the last tap whose index equals the index that the second source
#       holds at that tap, or `fill` if none does.
# A tap's index is the sum of its two `number`s, plus `area` for each plane before its own.
MODES = ("max", "argmax", "sum", "match")
# With `arithmetic`, the arrays are uint8. Its x_zero is subtracted from each value, and the result
# is multiplied by its x_factor and rounded. Weights are then multiples of 1/256, so a sum of up to
# MAX_EXACT_TAPS is exact, in any order.
MAX_EXACT_TAPS = 2**24 // 255
MAX_TAP_NUMBER = 2**31 - 1  # A tap's `number` is an int32.


class Tap(NamedTuple):
    offset: Index
    weight: float
    number: int  # this axis's factor of the divisor in "sum", or else its term of the index


TAP = np.dtype(structs.numpy_fields(Tap), align=True)


class Table(NamedTuple):
    """A table lists one axis's taps for each output. Absent taps come last, with offset -1."""

    outputs: int
    taps: int
    entries: bytes

    @classmethod
    def of(cls, present: np.ndarray, offsets: Any, weights: Any = 1, numbers: Any = 1) -> "Table":
        """Build a table from arrays that broadcast to (outputs, taps). Offsets are in elements."""
        table = np.empty(present.shape, TAP)
        table["offset"] = np.where(present, offsets, -1)
        table["weight"], table["number"] = weights, np.where(present, numbers, 1)
        order = np.argsort(~present, axis=1, kind="stable")[:, : present.sum(1).max(initial=1)]
        return cls(len(order), order.shape[1], np.take_along_axis(table, order, 1).tobytes())

    def array(self) -> np.ndarray:
        return np.frombuffer(self.entries, TAP).reshape(self.outputs, self.taps)

    def for_bytes(self) -> "Table":
        table = self.array().copy()
        table["weight"] = np.rint(table["weight"] * 256) / 256
        return self._replace(entries=table.tobytes())

    def scaled(self, step: int, old_step: int = 1) -> "Table":
        table = self.array().copy()
        table["offset"] = np.where(table["offset"] < 0, -1, table["offset"] // old_step * step)
        return self._replace(entries=table.tobytes())


@dataclass(frozen=True)
class Problem(kernel.Problem):
    """The offsets in `y` and `x` are relative to an image's start. Channels are contiguous."""

    mode: str
    source: TensorSpec
    batch: int
    planes: int  # feature maps per batch item
    layout: str
    y: Table
    x: Table
    area: int = 0
    fill: float = 0.0
    pixel_stride: int | None = None
    result_dtype: DType | None = None  # None is the source's
    source_stride: int | None = None
    arithmetic: Arithmetic | None = None

    @classmethod
    def over(
        cls, mode: str, maps: Maps, dtype: DType, layout: str, y: Table, x: Table, **rest: Any
    ) -> "Problem":
        """Build a problem from tables whose offsets are row and column indices into `maps`."""
        pixel = maps.channels if layout == "NHWC" else 1
        if rest.get("arithmetic"):
            y, x = y.for_bytes(), x.for_bytes()
        elif not dtype.is_float:
            raise TypeError(f"src must have dtype {listed(ALL_FLOATS)}, not {dtype}")
        tables = y.scaled(maps.width * pixel), x.scaled(pixel)
        return cls(mode, TensorSpec(maps.shape(layout), dtype), *maps[:2], layout, *tables, **rest)

    @property
    def takes_pixel_stride(self) -> bool:
        return self.layout == "NHWC"

    def takes_source_stride(self, source: int) -> bool:
        return self.layout == "NHWC" and self.mode != "match" and self.planes > 0

    def with_source_strides(self, strides: tuple[int | None, ...]) -> "Problem":
        if (stride := strides[0]) == self.source_stride:
            return self
        steps = stride or self.planes, self.source_stride or self.planes
        y, x = (table.scaled(*steps) for table in (self.y, self.x))
        return replace(self, y=y, x=x, source_stride=stride)

    @property
    def table_bytes(self) -> int:
        return 3 * (len(self.y.entries) + len(self.x.entries))  # A launch has copies of its own.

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
        return TensorSpec(maps.shape(self.layout), INT64 if self.mode == "argmax" else self.floats)

    @property
    def floats(self) -> DType:
        """Return the dtype of the result, unless that holds indices."""
        return self.result_dtype or self.source.dtype

    def sizes(self) -> Sizes:
        image = self.source.nbytes // self.source.dtype.itemsize // self.images
        if self.source_stride:
            image = image // self.planes * self.source_stride
        return Sizes(
            self.images, self.channels, self.pixel_stride or self.channels, image, self.area,
            *self.y[:2], *self.x[:2],
        )  # fmt: skip


class Window(kernel.Kernel):
    """This is the base class of the window kernels. `tile` is the channels handled at once."""

    family = "window"
    dtypes: tuple[DType, ...] = (*FLOATS, UINT8)

    def why_unsupported(self, problem: Any, traits: Any) -> str | None:
        if not isinstance(problem, Problem):
            return "global pooling is a reduction"
        if problem.floats not in self.dtypes and problem.result_dtype:
            return f"{problem.floats} is for the reference device"
        return super().why_unsupported(problem, traits)


def checked_area(height: int, width: int) -> int:
    if height * width > MAX_TAP_NUMBER:
        raise ValueError(
            f"a plane with indices may have at most {MAX_TAP_NUMBER} pixels, not {height}×{width}"
        )
    return height * width
