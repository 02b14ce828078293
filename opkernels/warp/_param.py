"""This module defines the settings of a warp."""

from collections.abc import Sequence

import numpy as np

from opkernels._core.param import BaseParam, flag, one_of, real
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.pixels.conversion import unchanged
from opkernels._kernels.pixels.frame import Frame, image_sizes
from opkernels._kernels.resample.problem import checked_size, slice_of
from opkernels._kernels.warp.problem import BORDERS, METHODS, Build, Problem, table_spec


class Param(BaseParam):
    """A Param holds the immutable settings of a warp to `size`, which is (height, width).

    method: "nearest", "linear" or "cubic".
    border: what lies outside the source, by OpenCV's names: "constant", which is `fill`;
        "replicate" (aa|abc); "reflect" (ba|abc); "reflect_101" (cb|abc); "wrap" (bc|abc); or
        "transparent", which is what `out` already holds.
    fill: one value, or one for each of up to four channels.
    inverse: whether a matrix goes from the result to the source, as with WARP_INVERSE_MAP.

    >>> Param((112, 112), border="replicate")
    Param(size=(112, 112), method='linear', border='replicate', fill=(0.0,), inverse=False)
    """

    size: tuple[int, int]
    method: str
    border: str
    fill: tuple[float, ...]
    inverse: bool

    def __init__(
        self,
        size: Sequence[int],
        *,
        method: str = "linear",
        border: str = "constant",
        fill: float | Sequence[float] = 0,
        inverse: bool = False,
    ) -> None:
        values = np.atleast_1d(np.asarray(fill, object))
        if values.shape[1:] or not 1 <= len(values) <= 4:
            raise ValueError(f"fill must be a number, or up to four of them; not {fill!r:.60}")
        self._freeze(
            size=checked_size(size),
            method=one_of("method", method, METHODS),
            border=one_of("border", border, BORDERS),
            fill=tuple(real("fill", value) for value in values),
            inverse=flag("inverse", inverse),
        )

    def _problem(self, src: TensorSpec) -> Problem:
        batch, height, width, depth = image_sizes((src.shape,))
        if len(self.fill) not in (1, depth):
            raise ValueError(f"fill has {len(self.fill)} values, but src has {depth} channels")
        if src.dtype.kind == "u" and not all(0 <= x <= src.dtype.limits.max for x in self.fill):
            raise ValueError(f"fill must lie within the range of {src.dtype}, not {self.fill}")
        c = unchanged(channels := slice_of(depth), src.dtype)
        parts = tuple(part._replace(step=depth) for part in c.src.components)
        c = c._replace(src=c.src._replace(components=parts))
        lead = int(batch is not None)
        with np.errstate(over="ignore"):  # A fill beyond float32's range is an infinity.
            fills = tuple(np.array(self.fill, np.float32).tolist())
        return Problem(
            source=Frame(c.src, src.dtype, batch, height, width),
            operands=(src._replace(pitched=1 + lead),),
            build=Build(c, self.method, self.border, "affine", src.dtype, slices=depth // channels),
            size=self.size,
            result=TensorSpec((*src.shape[:lead], *self.size, *src.shape[lead + 2 :]), src.dtype),
            images=1 if batch is None else batch,
            coordinates=table_spec(1),
            own_coordinates=False,
            fills=fills,
        )
