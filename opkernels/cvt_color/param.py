"""This module defines a colour conversion's settings, and the problem they give for a source."""

from dataclasses import dataclass
from typing import NamedTuple

from opkernels._core import kernel
from opkernels._core.dtypes import FLOAT32, UINT8, UINT16
from opkernels._core.param import BaseParam
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.pixels import frame, matrix
from opkernels._kernels.pixels.frame import Frame
from opkernels._kernels.pixels.matrix import Matrix, checked_standard
from opkernels.cvt_color import modes

DTYPES = (UINT8, UINT16, FLOAT32)


@dataclass(frozen=True)
class Problem(kernel.Problem):
    source: Frame
    target: Frame
    matrix: Matrix
    operands: tuple[TensorSpec, ...]

    @property
    def sources(self) -> tuple[TensorSpec, ...]:
        return self.operands

    @property
    def dst(self) -> TensorSpec | None:
        return self.target.whole()

    @property
    def dst_planes(self) -> tuple[TensorSpec, ...]:
        return self.target.planes()

    @property
    def rows(self) -> int:
        """Return the number of rows in a line: the rows that share chroma and convert together."""
        return max(self.source.format.rows, self.target.format.rows)

    @property
    def lines(self) -> int:
        """Return the number of lines in one image."""
        return (self.source.height + self.rows - 1) // self.rows

    def sizes(self) -> "Sizes":
        return Sizes(self.source.images, self.source.height, self.source.width, self.lines)


class Sizes(NamedTuple):
    """These are a problem's sizes, as the CUDA and OpenCL kernels take them."""

    images: int
    height: int
    width: int
    lines: int


class Param(BaseParam):
    """A Param holds the immutable settings of a colour conversion.

    mode: OpenCV's name, in any letter case, with or without "COLOR_"; or its constant.
    matrix: "bt601", "bt709" or "bt2020".
    range: "limited" or "full".

    Without `matrix` and `range`, a mode means what it does in OpenCV. Naming either selects the
    standard's YCbCr. The defaults are then BT.601, with limited range for subsampled formats and
    full range otherwise.

    >>> Param("color_yuv2bgr_yu12", matrix="bt709")
    Param(mode='YUV2BGR_I420', matrix='bt709', range=None)
    """

    mode: str
    matrix: str | None
    range: str | None

    def __init__(
        self, mode: str | int, *, matrix: str | None = None, range: str | None = None
    ) -> None:
        name = modes.canonical(mode)
        self._freeze(mode=name, **checked_standard(*modes.MODES[name], matrix, range))

    def _problem(self, *sources: TensorSpec) -> Problem:
        shapes, dtype = tuple(source.shape for source in sources), sources[0].dtype
        src, dst = modes.MODES[self.mode]
        allowed = dst.dtypes if dst.subsampled else src.dtypes
        if dtype not in allowed:
            raise TypeError(
                f"src must have dtype {' or '.join(allowed)} for {self.mode}, not {dtype}"
            )
        source, operands = frame.parse(src, shapes, dtype)
        target = source._replace(format=dst)
        if not (target.whole() or target.planes()):
            raise ValueError(f"src must have an even width for {dst.name}, not {source.width}")
        return Problem(
            source, target, matrix.between(src, dst, dtype, self.matrix, self.range), operands
        )
