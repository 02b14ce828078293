"""This module defines a warping problem: the settings, specialised to a source's sizes."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from opkernels._core import kernel
from opkernels._core.dtypes import FLOAT32, DType
from opkernels._core.structs import Repeated
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.pixels.conversion import Conversion
from opkernels._kernels.pixels.formats import ANY_DTYPE
from opkernels._kernels.pixels.frame import Frame
from opkernels._kernels.resample.view import LARGEST

DTYPES = ANY_DTYPE
METHODS = ("nearest", "linear", "cubic")
BORDERS = ("constant", "replicate", "reflect", "reflect_101", "wrap", "transparent")
COORDINATES = ("affine", "perspective", "map", "two_maps")
MATRIX_WORDS = 18  # a row of the table: the high parts of a 3×3 matrix, and then the low parts


class Build(NamedTuple):
    """A build holds the compile-time parameters of a kernel."""

    conversion: Conversion  # Its result has the channels of one slice.
    method: str
    border: str
    coordinates: str
    result: DType
    normalises: bool = False  # whether gains and offsets apply
    channels_first: bool = False
    slices: int = 1  # The source's pixel has this many times the conversion's channels.

    @property
    def channels(self) -> int:
        return len(self.conversion.dst.channels)

    @property
    def is_mapped(self) -> bool:
        return self.coordinates.endswith(("map", "maps"))


@dataclass(frozen=True)
class Problem(kernel.Problem):
    """Each result pixel interpolates the source where a matrix or a map puts it.

    The source has one image or one for each result, and so have the coordinates. Those are given as
    the keyword input `coordinates`: a table from matrices.py, a map of x and y, or a map of x
    beside the input `map_y`. With a transparent border, `background` takes the place of `fills`.
    """

    source: Frame
    operands: tuple[TensorSpec, ...]
    build: Build
    size: tuple[int, int]
    result: TensorSpec
    images: int
    coordinates: TensorSpec
    own_coordinates: bool  # whether each result has its own
    gains: tuple[float, ...] = (1.0,)
    offsets: tuple[float, ...] = (0.0,)
    fills: tuple[float, ...] = (0.0,)

    def __post_init__(self) -> None:
        if max(sides := (self.source.height, self.source.width)) > LARGEST:
            raise ValueError(f"src must be at most {LARGEST} pixels high and wide, not {sides}")

    @property
    def sources(self) -> tuple[TensorSpec, ...]:
        return self.operands

    @property
    def dst(self) -> TensorSpec:
        return self.result

    @property
    def extras(self) -> dict[str, TensorSpec]:
        return {
            "coordinates": self.coordinates,
            "map_y": self.coordinates,
            "background": self.result,
        }

    def settings(self) -> "Settings":
        source, steps = self.source, (self.source.images > 1, self.own_coordinates)
        levels = ((each * 4)[:4] for each in (self.gains, self.offsets, self.fills))
        return Settings(self.images, *self.size, source.height, source.width, *steps, *levels)


class Settings(NamedTuple):
    images: int
    height: int
    width: int
    source_height: int
    source_width: int
    own_source: bool
    own_coordinates: bool
    gains: Annotated[Any, Repeated(float, 4)]
    offsets: Annotated[Any, Repeated(float, 4)]
    fills: Annotated[Any, Repeated(float, 4)]


def table_spec(matrices: int) -> TensorSpec:
    return TensorSpec((matrices, MATRIX_WORDS), FLOAT32)
