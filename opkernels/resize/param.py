"""This module defines the settings of a resize."""

from collections.abc import Sequence

from opkernels._core.param import BaseParam, one_of
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.pixels.conversion import unchanged
from opkernels._kernels.pixels.formats import FORMATS
from opkernels._kernels.pixels.frame import Frame, image_sizes
from opkernels._kernels.resample import view
from opkernels._kernels.resample.problem import Problem, checked_filter, checked_size, slice_of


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
        batch, height, width, depth = image_sizes(tuple(source.shape for source in sources))
        shape, dtype, lead = sources[0].shape, sources[0].dtype, int(batch is not None)
        kind, sides = view.Filter(self.method, self.antialias), (float(height), float(width))
        placements = zip(view.place((0.0, 0.0), sides, self.size), sides, strict=True)
        return Problem(
            source=Frame(FORMATS["GRAY"], dtype, batch, height, width),
            operands=(TensorSpec(shape, dtype, pitched=1 + lead),),
            depth=depth,
            conversion=unchanged(slice_of(depth), dtype),
            filter=kind,
            view=view.packed([view.view_of(*each, kind, self.coordinates) for each in placements]),
            size=self.size,
            result=TensorSpec((*shape[:lead], *self.size, *shape[lead + 2 :]), dtype),
            plain=True,
        )
