"""A resampling with its sizes settled."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels._core import kernel
from opkernels._core.dtypes import FLOAT32, INT64, UINT8, UINT16
from opkernels._core.integers import whole
from opkernels._core.param import flag, one_of
from opkernels._core.structs import Repeated
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.pixels.frame import Frame
from opkernels._kernels.pixels.matrix import Matrix
from opkernels._kernels.resample.view import LARGEST, METHODS, VIEW_WORDS, Filter, View

DTYPES = (UINT8, UINT16, FLOAT32)


@dataclass(frozen=True)
class Problem(kernel.Problem):
    """Each source pixel goes through `matrix`, just as in `cvt_color`. Those are filtered in
    float32, saturated if they were integers, and then multiplied by a gain and given an offset.

    For a plain resize the source counts as gray, with `depth` samples side by side in each pixel.
    A kernel that takes a problem must also take it with `regions`, of any size.
    """

    source: Frame
    operands: tuple[TensorSpec, ...]
    depth: int
    matrix: Matrix
    filter: Filter
    view: bytes  # of every image, unless each has its own
    size: tuple[int, int]
    result: TensorSpec
    channels_first: bool = False
    gains: tuple[float, ...] = (1.0,)  # one for each row of the matrix
    offsets: tuple[float, ...] = (0.0,)
    fills: tuple[float, ...] = (0.0,)
    plain: bool = False  # a resize: nothing is filled, and the levels change nothing
    regions: int | None = None  # results that are cut from one frame, each with its own view

    def __post_init__(self) -> None:
        if max(sides := (self.source.height, self.source.width)) > LARGEST:
            raise ValueError(f"src must be at most {LARGEST} pixels high and wide, not {sides}")

    @property
    def images(self) -> int:
        return self.source.images if self.regions is None else self.regions

    @property
    def samples(self) -> int:
        """Kernels take up to four of a pixel's `depth` samples at a time: so many."""
        return next(n for n in (4, 3, 2, 1) if self.depth % n == 0)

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
        return {"views": TensorSpec((self.regions, 2, VIEW_WORDS), INT64)}

    def settings(self) -> "Settings":
        return Settings(self.view, self.images, *self.size, self.depth, *self.levels().tolist())

    def levels(self) -> np.ndarray:
        """The gains, the offsets and the fills, four of each."""
        return np.array([(v * 4)[:4] for v in (self.gains, self.offsets, self.fills)], np.float32)


class Settings(NamedTuple):
    """A problem as the CUDA and OpenCL kernels take it."""

    view: Annotated[bytes, Repeated(View, 2)]
    images: int
    height: int
    width: int
    depth: int
    gains: Annotated[Any, Repeated(float, 4)]
    offsets: Annotated[Any, Repeated(float, 4)]
    fills: Annotated[Any, Repeated(float, 4)]


def checked_size(size: Any) -> tuple[int, int]:
    if not isinstance(size, tuple | list | np.ndarray) or np.shape(size) != (2,):
        raise ValueError(f"size must be a pair (height, width), not {size!r}")
    height, width = (whole("size", side, 1) for side in size)
    if max(height, width) > LARGEST:
        raise ValueError(f"size must be at most {LARGEST} pixels high and wide, not {size!r}")
    return height, width


def checked_filter(method: str, antialias: bool) -> Filter:
    return Filter(one_of("method", method, METHODS), flag("antialias", antialias))
