"""This module defines a resampling problem: the settings, specialised to a source's sizes."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels._core import kernel
from opkernels._core.dtypes import INT64
from opkernels._core.integers import whole
from opkernels._core.param import flag, one_of
from opkernels._core.structs import Repeated
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.pixels.conversion import Conversion
from opkernels._kernels.pixels.formats import ANY_DTYPE
from opkernels._kernels.pixels.frame import Frame
from opkernels._kernels.resample.view import (
    LARGEST,
    METHODS,
    UPRIGHT,
    VIEW_WORDS,
    Filter,
    Orientation,
    View,
)

DTYPES = ANY_DTYPE


@dataclass(frozen=True)
class Problem(kernel.Problem):
    """A problem describes a colour conversion, a resize and a normalisation in one pass.

    Each source pixel goes through `conversion`, exactly as in `cvt_color`. The converted pixels are
    filtered in float32 and saturated if the source holds integers. A gain and an offset follow.

    A plain resize treats the source as gray, with `depth` interleaved samples (its channels) per
    pixel. Its conversion copies a slice of them. A kernel that accepts a problem must also accept
    it with any number of `regions` of any size, and with its axes flipped.

    The views and `size` follow the source's axes. `orientation` applies as the result is written.
    """

    source: Frame
    operands: tuple[TensorSpec, ...]
    depth: int
    conversion: Conversion
    filter: Filter
    view: bytes  # the packed y and x Views that all images share, unless there are `regions`
    size: tuple[int, int]
    result: TensorSpec
    channels_first: bool = False
    gains: tuple[float, ...] = (1.0,)  # one for each channel
    offsets: tuple[float, ...] = (0.0,)
    fills: tuple[float, ...] = (0.0,)
    plain: bool = False  # a plain resize: nothing is filled, and gains and offsets have no effect
    regions: int | None = None  # the number of results cropped from one frame, each with its views
    orientation: Orientation = UPRIGHT

    def __post_init__(self) -> None:
        if max(sides := (self.source.height, self.source.width)) > LARGEST:
            raise ValueError(f"src must be at most {LARGEST} pixels high and wide, not {sides}")

    @property
    def images(self) -> int:
        return self.source.images if self.regions is None else self.regions

    @property
    def views(self) -> list[View]:
        return [
            View(*words) for words in np.frombuffer(self.view, np.int64).reshape(2, -1).tolist()
        ]

    @property
    def samples(self) -> int:
        """Return how many of a pixel's `depth` samples a kernel processes at a time, up to four."""
        return slice_of(self.depth)

    @property
    def slices(self) -> int:
        return self.depth // self.samples

    @property
    def sources(self) -> tuple[TensorSpec, ...]:
        return self.operands

    @property
    def dst(self) -> TensorSpec:
        if self.regions is None:
            return self.result
        return self.result._replace(shape=(self.regions, *self.result.shape[1:]))

    @property
    def extras(self) -> dict[str, TensorSpec]:
        if self.regions is None:
            return {}
        return {"views": TensorSpec((self.regions, 2 * VIEW_WORDS), INT64)}

    def settings(self) -> "Settings":
        sizes = self.images, *self.size, self.depth, self.source.height, self.source.width
        return Settings(self.view, *sizes, *self.orientation[:2], *self.levels().tolist())

    def levels(self) -> np.ndarray:
        """Return the gains, the offsets and the fill values, as three rows of four."""
        return np.array([(v * 4)[:4] for v in (self.gains, self.offsets, self.fills)], np.float32)


class Settings(NamedTuple):
    """This struct holds a problem as the CUDA and OpenCL kernels take it."""

    view: Annotated[bytes, Repeated(View, 2)]
    images: int
    height: int
    width: int
    depth: int
    source_height: int
    source_width: int
    flip_y: bool
    flip_x: bool
    gains: Annotated[Any, Repeated(float, 4)]
    offsets: Annotated[Any, Repeated(float, 4)]
    fills: Annotated[Any, Repeated(float, 4)]


def slice_of(depth: int) -> int:
    return next(n for n in (4, 3, 2, 1) if depth % n == 0)


def checked_size(size: Any) -> tuple[int, int]:
    if not isinstance(size, tuple | list | np.ndarray) or np.shape(size) != (2,):
        raise ValueError(f"size must be a pair (height, width), not {size!r}")
    height, width = (whole("size", side, 1) for side in size)
    if max(height, width) > LARGEST:
        raise ValueError(f"size must be at most {LARGEST} pixels high and wide, not {size!r}")
    return height, width


def checked_filter(method: str, antialias: bool) -> Filter:
    return Filter(one_of("method", method, METHODS), flag("antialias", antialias))
