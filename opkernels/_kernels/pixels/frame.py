"""This module describes frames: the arrays that hold a batch of images, and the planes in them."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

from opkernels._core import structs
from opkernels._core.dtypes import DType
from opkernels._core.structs import Index, Repeated
from opkernels._core.tensor import Array, Shape, TensorSpec
from opkernels._kernels.pixels.formats import PACKED, PAIRS, PLANAR, SEMIPLANAR, Format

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

    def whole(self) -> TensorSpec | None:
        """Return the frame's spec as a single array, or None if an odd size rules that form out."""
        layout, height, width = self.format.layout, self.height, self.width
        if layout == PACKED:
            return self._operand(height, width, len(self.format.channels))
        if width % 2 or height % self.format.rows:
            return None
        if layout == PAIRS:
            return self._operand(height, width, 2)
        operand = self._operand(height * 3 // 2, width, 1)
        # Two chroma rows share a row of the array, so PLANAR rows must be contiguous.
        return operand._replace(pitched=operand.pitched - (layout == PLANAR))

    def planes(self) -> tuple[TensorSpec, ...]:
        if self.format.rows == 1:
            return ()
        chroma = (2,) if self.format.layout == SEMIPLANAR else (1, 1)
        half = (self.height + 1) // 2, (self.width + 1) // 2
        return self._operand(self.height, self.width, 1), *(self._operand(*half, n) for n in chroma)

    def _operand(self, height: int, width: int, channels: int) -> TensorSpec:
        if self.batch is not None:
            return TensorSpec((self.batch, height, width, channels), self.dtype, pitched=2)
        return TensorSpec((height, width, channels)[: 2 + (channels > 1)], self.dtype, pitched=1)

    def pitches(self, strides: Sequence[Shape]) -> bytes:
        """Return the packed `Pitches` of three planes.

        `strides` holds the byte strides of the single array, or of each plane's array. If there are
        fewer than three planes, the last is repeated.
        """
        size, batched = self.dtype.itemsize, self.batch is not None
        planes = [Pitch(0, s[batched] // size, batched * s[0] // size) for s in strides]
        if len(planes) == 1 and self.format.rows == 2:
            _, row, image = planes[0]
            luma = self.height * self.width
            if self.format.layout == SEMIPLANAR:
                planes.append(Pitch(self.height * row, row, image))
            else:
                chroma = [Pitch(at, self.width // 2, image) for at in (luma, luma * 5 // 4)]
                planes += chroma[::-1] if self.format.name == "YV12" else chroma
        return structs.pack(Pitches((planes + planes[-1:] * 2)[:3]))

    def locator(self) -> Callable[[Array], tuple[tuple[Array, ...], bytes]]:
        """Return a function that gives the three planes' arrays and their packed pitches.

        The function takes one array or a tuple of planes. It caches the pitches by stride.
        """
        pitches = functools.lru_cache(8)(lambda *strides: self.pitches(strides))

        def locate(arrays: Array) -> tuple[tuple[Array, ...], bytes]:
            if type(arrays) is tuple:
                return (*arrays[:2], arrays[-1]), pitches(*[array.strides for array in arrays])
            return (arrays, arrays, arrays), pitches(arrays.strides)

        return locate


def parse(
    fmt: Format, shapes: tuple[Shape, ...], dtype: DType
) -> tuple[Frame, tuple[TensorSpec, ...]]:
    """Return the frame and the operand specs for these source shapes, or raise a ValueError."""
    first = shapes[0]
    if 2 <= len(first) <= 4:
        batch = first[0] if len(first) == 4 else None
        rows, width = first[1:3] if len(first) == 4 else first[:2]
        height = rows * 2 // 3 if fmt.rows == 2 and len(shapes) == 1 else rows
        frame = Frame(fmt, dtype, batch, height, width)
        expected = frame.planes() if len(shapes) > 1 else tuple(filter(None, [frame.whole()]))
        if len(expected) == len(shapes) and all(map(_fits, shapes, expected)):
            if not (0 < height <= _LARGEST and 0 < width <= _LARGEST):
                raise ValueError(
                    f"src must be 1 to 2**30 pixels high and wide, not {height}×{width}"
                )
            return frame, tuple(o._replace(shape=s) for o, s in zip(expected, shapes, strict=True))
    given = ", ".join(map(str, shapes))
    raise ValueError(f"src in {fmt.name} must be {_accepted_shapes(fmt)}; not {given}")


def _fits(shape: Shape, operand: TensorSpec) -> bool:
    """Return whether `shape` matches the operand. A channel axis of size 1 is optional."""
    return shape == operand.shape or (len(shape) == 3 and shape == (*operand.shape, 1))


def _accepted_shapes(fmt: Format) -> str:
    if fmt.layout == PAIRS:
        return "of shape (H, W, 2) or (N, H, W, 2), with W even"
    if fmt.layout == PACKED:
        n = len(fmt.channels)
        return f"of shape {'(H, W), ' * (n == 1)}(H, W, {n}) or (N, H, W, {n})"
    planes = "(y, u, v) of shapes (H, W) and twice (ceil(H / 2), ceil(W / 2))"
    if fmt.layout == SEMIPLANAR:
        planes = "(y, uv) of shapes (H, W) and (ceil(H / 2), ceil(W / 2), 2)"
    return f"of shape (H * 3 / 2, W) or (N, H * 3 / 2, W, 1) with H and W even, or planes {planes}"
