"""This module defines the arguments of the CUDA and OpenCL filter kernels."""

from typing import Annotated, NamedTuple, TypeAlias

import numpy as np

from opkernels._core.dtypes import DType
from opkernels._core.geometry import BORDERS
from opkernels._core.structs import CType, Index
from opkernels._core.tensor import Array
from opkernels._kernels.filter.problem import CHUNK as CHUNK
from opkernels._kernels.filter.problem import Problem
from opkernels._kernels.filter.reference import saturation

THREADS, HELD = 256, 8  # in filter_tiles
ROUNDINGS = ("to_float", "nearest", "truncate", "to_bool")
# The FFT's stages up to "multiply" go down the tree, and those from it on go back up.
STAGES = ("clear", "weights", "gather", "forward", "spectrum", "multiply", "inverse", "scatter")

# A number is the bits of a `Real`, since a struct cannot hold a double on every OpenCL device.
Number: TypeAlias = Index
Dst: TypeAlias = Annotated[Array, CType.pointer("Dst")]
Src: TypeAlias = Annotated[Array, CType.pointer("const Src")]
Ints: TypeAlias = Annotated[Array, CType.pointer("const int")]
Reals: TypeAlias = Annotated[Array, CType.pointer("const Real")]
Scratch: TypeAlias = Annotated[Array, CType.pointer("Real")]


@np.errstate(over="ignore")
def number(value: float, dtype: DType) -> int:
    return int(np.array(value, dtype).view(f"i{dtype.itemsize}"))


class Axis(NamedTuple):
    size: int
    taps: int
    before: int
    out: int
    border: int


class Arrays(NamedTuple):
    z: Axis
    y: Axis
    x: Axis
    outer: Index
    inner: Index
    headroom: Number
    fill: Number
    delta: Number
    least: Number  # This and the next limit an integer that is rounded to the nearest.
    most: Number

    @classmethod
    def of(cls, p: Problem, dtype: DType) -> "Arrays":
        z, y, x = (
            Axis(a.size, a.taps, a.before, a.out, BORDERS.index(border))
            for a, border in zip(p.axes, p.borders, strict=True)
        )
        numbers = p.headroom, p.settings.fill, p.settings.delta, *saturation(p)
        return cls(z, y, x, p.outer, p.inner, *(number(value, dtype) for value in numbers))


class Pass(NamedTuple):
    """A pass is a range of the tables, which have two items for each term: see `Terms`."""

    first: int
    end: int
    divisor: Index


class Tiles(NamedTuple):
    dst: Dst
    src: Src
    offsets: Ints  # in shared memory
    weights: Reals
    arrays: Arrays
    down_pass: Pass
    last_pass: Pass
    rows: int
    columns: int
    down: int  # tiles down a plane
    across: int
    pitch: int  # between rows in shared memory
    line_start: int  # 0 if there is only one pass
    refills: bool  # whether the second pass needs its border to be filled again


class Strips(NamedTuple):
    dst: Dst
    src: Src
    rows: Ints
    weights: Reals
    arrays: Arrays
    divisor: Index


class Direct(NamedTuple):
    dst: Dst
    src: Src
    places: Ints
    weights: Reals
    arrays: Arrays
    only_pass: Pass


class Box(NamedTuple):
    dst: Dst
    src: Src
    suffixes: Scratch
    arrays: Arrays
    divisor: Index


class Spectra(NamedTuple):
    dst: Dst
    src: Src
    tiles: Scratch
    weights: Reals  # flipped, and scaled for the inverse
    twiddles: Reals
    arrays: Arrays
    noise: Number  # for inputs up to 1
    margin: Number
    whole_weights: bool
    levels: int  # A tile has 2 ** levels numbers, and holds a box of the next three sides.
    depth: int
    height: int
    width: int
    batch: int  # the tiles that the workspace has room for
    stage: int = 0
    first: Index = 0  # the number of the launch's first tile
    tile_count: int = 1
    slot: int = 0  # where that tile lies in the workspace
    level: int = 0  # the first of a sweep's four, of which some may be done already
    skipped: int = 0
