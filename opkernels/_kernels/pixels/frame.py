"""This module describes frames: the arrays that hold a batch of images, and the planes in them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

from opkernels._core import structs
from opkernels._core.dtypes import DType
from opkernels._core.structs import Index, Repeated
from opkernels._core.tensor import Array, Shape, TensorSpec
from opkernels._kernels.pixels.formats import Format

_LARGEST = 2**30  # pixels per side; offsets are 64-bit in every kernel


class Pitch(NamedTuple):
    """A pitch holds a plane's offset in its array and its row and image strides, in elements."""

    offset: Index
    row: Index
    image: Index


class Pitches(NamedTuple):
    of: Annotated[Any, Repeated(Pitch, 3)]


class Frame(NamedTuple):
    format: Format
    dtype: DType
    batch: int | None  # None for a single image with no batch axis
    height: int
    width: int

    @property
    def images(self) -> int:
        return 1 if self.batch is None else self.batch

    @property
    def nbytes(self) -> int:
        """Return the bytes of its samples. Chroma at an odd edge counts only in part."""
        pixels = self.images * self.height * self.width
        return pixels * quarters(self.format) * self.dtype.itemsize // 4

    def whole(self) -> TensorSpec | None:
        """Return the frame's spec as a single array, or None if an odd size rules that form out."""
        fmt, planes = self.format, self.format.planes
        if self.width & fmt.x_shift or self.height & fmt.y_shift:
            return None
        if len(planes) == 1:
            return self._operand(self.height, self.width, planes[0].step)
        operand = self._operand(self.height * quarters(fmt) // 4, self.width, 1)
        return operand._replace(pitched=operand.pitched - (not self._shares_pitch))

    def planes(self) -> tuple[TensorSpec, ...]:
        """Return the spec of each plane as an array of its own, if there are several."""
        planes = self.format.planes
        sizes = ((p.rows(self.height), p.columns(self.width), p.step) for p in planes)
        return tuple(itertools.starmap(self._operand, sizes)) if len(planes) > 1 else ()

    @property
    def _shares_pitch(self) -> bool:
        """Return whether a chroma row is a row of the single array, which may then have a pitch."""
        return len(self.format.planes) == 2 and self.format.x_shift == 1

    def _operand(self, height: int, width: int, channels: int) -> TensorSpec:
        if self.batch is not None:
            return TensorSpec((self.batch, height, width, channels), self.dtype, pitched=2)
        return TensorSpec((height, width, channels)[: 2 + (channels > 1)], self.dtype, pitched=1)

    def pitches(self, strides: Sequence[Shape]) -> list[Pitch]:
        """Return each plane's pitch, from the byte strides of the single array or of each plane."""
        size, batched = self.dtype.itemsize, self.batch is not None
        found = [Pitch(0, s[batched] // size, batched * s[0] // size) for s in strides]
        if len(found) == len(self.format.planes):
            return found
        (_, row, image), start = found.pop(), 0
        for plane in self.format.planes:
            step = row if self._shares_pitch else plane.columns(self.width) * plane.step
            found.append(Pitch(start, step, image))
            start += step * plane.rows(self.height)
        return [found[0], found[2], found[1]] if self.format.name == "YV12" else found

    def locator(self, near: bool = False) -> Callable[[Array], tuple[tuple[Array, ...], bytes]]:
        """Return a function that gives three planes' arrays and their packed `Pitches`.

        The function takes one array or a tuple of planes. If there are fewer than three planes, the
        last is repeated. With `near`, offsets within an image must fit in 32 bits.
        """

        @functools.lru_cache(8)
        def pitches(*strides: Shape) -> bytes:
            found = self.pitches(strides)
            if near and max(abs(pitch.row) for pitch in found) * (self.height + 2) >= 1 << 31:
                raise ValueError(
                    "an image's rows must span fewer than 2**31 samples, with their pitch"
                )
            return structs.pack(Pitches((found + found[-1:] * 2)[:3]))

        def locate(arrays: Array) -> tuple[tuple[Array, ...], bytes]:
            if type(arrays) is tuple:
                return (*arrays[:2], arrays[-1]), pitches(*[array.strides for array in arrays])
            return (arrays, arrays, arrays), pitches(arrays.strides)

        return locate


def quarters(fmt: Format) -> int:
    """Return the samples of four pixels, over all planes."""
    return sum(4 * plane.step >> plane.x_shift + plane.y_shift for plane in fmt.planes)


def parse(
    fmt: Format, shapes: tuple[Shape, ...], dtype: DType
) -> tuple[Frame, tuple[TensorSpec, ...]]:
    """Return the frame and the operand specs for these source shapes, or raise a ValueError."""
    first, stacked = shapes[0], len(shapes) == 1 and len(fmt.planes) > 1
    given = shapes
    if stacked and len(first) == 3 and first[0] == 3 == len(fmt.planes) and not fmt.x_shift:
        shapes = (first := (3 * first[1], first[2]),)  # This is how PyAV gives three full planes.
    if 2 <= len(first) <= 4:
        batch = first[0] if len(first) == 4 else None
        rows, width = first[1:3] if len(first) == 4 else first[:2]
        height = rows * 4 // quarters(fmt) if stacked else rows
        frame = Frame(fmt, dtype, batch, height, width)
        expected = frame.planes() if len(shapes) > 1 else tuple(filter(None, [frame.whole()]))
        if len(expected) == len(shapes) and all(map(_fits, shapes, expected)):
            least = 3 if fmt.mosaic else 1
            if not (least <= height <= _LARGEST and least <= width <= _LARGEST):
                raise ValueError(
                    f"src must be {least} to 2**30 pixels high and wide, not {height}×{width}"
                )
            return frame, tuple(o._replace(shape=s) for o, s in zip(expected, given, strict=True))
    listed = ", ".join(map(str, given))
    raise ValueError(f"src in {fmt.name} must be {_accepted_shapes(fmt)}; not {listed}")


def image_sizes(shapes: tuple[Shape, ...]) -> tuple[int | None, int, int, int]:
    """Return the batch, height, width and channels of an image with any number of channels."""
    shape, lead = shapes[0], int(len(shapes[0]) == 4)
    if len(shapes) > 1 or not 2 <= len(shape) <= 4 or 0 in shape[lead:]:
        raise ValueError(
            "src must be one array of shape (H, W), (H, W, C) or (N, H, W, C), with pixels in"
            f" it (H, W and C at least 1); not {', '.join(map(str, shapes))}"
        )
    height, width, channels = (*shape[lead:], 1)[:3]
    return shape[0] if lead else None, height, width, channels


def _fits(shape: Shape, operand: TensorSpec) -> bool:
    """Return whether `shape` matches the operand. A channel axis of size 1 is optional."""
    return shape == operand.shape or (len(shape) == 3 and shape == (*operand.shape, 1))


def _accepted_shapes(fmt: Format) -> str:
    even = ["", " with W even", " with H and W even"][fmt.x_shift + fmt.y_shift]
    if len(fmt.planes) == 1:
        n = fmt.planes[0].step
        shapes = f"of shape {'(H, W), ' * (n == 1)}(H, W, {n}) or (N, H, W, {n})"
        return f"{shapes},{even}" if even else shapes
    height, width = ("ceil(H / 2)" if fmt.y_shift else "H"), ("ceil(W / 2)" if fmt.x_shift else "W")
    planes = f"({', '.join(fmt.channels.lower())}) of shapes (H, W) and twice ({height}, {width})"
    if len(fmt.planes) == 2:
        planes = f"(y, uv) of shapes (H, W) and ({height}, {width}, 2)"
    rows = {6: "H * 3 / 2", 8: "H * 2", 12: "H * 3"}[quarters(fmt)]
    return f"of shape ({rows}, W) or (N, {rows}, W, 1){even}, or planes {planes}"
