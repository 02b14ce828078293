"""This module defines the settings of a resize."""

from collections.abc import Sequence

import numpy as np

from opkernels._core.param import BaseParam, one_of
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.pixels import matrix
from opkernels._kernels.pixels.formats import FORMATS
from opkernels._kernels.pixels.frame import Frame
from opkernels._kernels.resample import view
from opkernels._kernels.resample.problem import Problem, checked_filter, checked_size


class Param(BaseParam):
    """A Param holds the immutable settings of a resize to `size`, which is (height, width).

    method: "nearest", "linear", "cubic" or "area".
    antialias: widen the linear or cubic filter when shrinking, as Pillow does.
    coordinates: "half_pixel", "align_corners" or "asymmetric". The "area" method ignores it.

    >>> Param((224, 224), antialias=True)
    Param(size=(224, 224), method='linear', antialias=True, coordinates='half_pixel')
    """

    size: tuple[int, int]
    method: str
    antialias: bool
    coordinates: str

    def __init__(
        self,
        size: Sequence[int],
        *,
        method: str = "linear",
        antialias: bool = False,
        coordinates: str = "half_pixel",
    ) -> None:
        self._freeze(
            size=checked_size(size),
            **checked_filter(method, antialias)._asdict(),
            coordinates=one_of("coordinates", coordinates, view.COORDINATES),
        )

    def _problem(self, *sources: TensorSpec) -> Problem:
        shapes, dtype = tuple(source.shape for source in sources), sources[0].dtype
        shape, gray = shapes[0], FORMATS["GRAY"]
        if dtype not in gray.dtypes:
            raise TypeError(f"src must have dtype uint8 or float32, not {dtype}")
        lead = int(len(shape) == 4)
        if len(shapes) > 1 or not 2 <= len(shape) <= 4 or 0 in shape[lead:]:
            raise ValueError(
                "src must be one array of shape (H, W), (H, W, C) or (N, H, W, C), with pixels in"
                f" it (H, W and C at least 1); not {', '.join(map(str, shapes))}"
            )
        height, width, *channels = shape[lead:]
        kind = view.Filter(self.method, self.antialias)
        placement = view.place(np.zeros((1, 2)), np.array([[height, width]], float), self.size)
        return Problem(
            source=Frame(gray, dtype, shape[0] if lead else None, height, width),
            operands=(TensorSpec(shape, dtype, pitched=1 + lead),),
            depth=channels[0] if channels else 1,
            matrix=matrix.between(gray, gray, dtype, None, None),
            filter=kind,
            view=view.views(placement, (height, width), kind, self.coordinates).tobytes(),
            size=self.size,
            result=TensorSpec((*shape[:lead], *self.size, *channels), dtype),
            plain=True,
        )
