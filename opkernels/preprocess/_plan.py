"""A preprocessing plan keeps a compiled plan for each kind of call: boxes, transforms and views."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.cache import BoundedCache
from opkernels._core.device import Device
from opkernels._core.entries import entry
from opkernels._core.kernel import Kernel, choose
from opkernels._core.tensor import Array
from opkernels._kernels import warp
from opkernels._kernels.pixels import video
from opkernels._kernels.resample.problem import Problem
from opkernels._kernels.resample.view import STRETCH, UPRIGHT
from opkernels._kernels.tables import on_host
from opkernels._kernels.warp import problem as warping
from opkernels._kernels.warp.matrices import Matrices
from opkernels._runtime.plan import Plan
from opkernels.preprocess import _boxes
from opkernels.preprocess._mapping import Mapping, TransposedMapping
from opkernels.preprocess.param import Param


class _Reversal(NamedTuple):
    """A NumPy view may have its columns or its channels in the reverse of their order in memory."""

    columns: bool = False
    channels: bool = False


_AS_STORED = _Reversal()


class PreprocessPlan(Plan):
    """This plan's call also takes `boxes=` or `transforms=`, whose number may change each time."""

    def __init__(self, problem: Problem, kernel: Kernel, param: Param, device: Device) -> None:
        super().__init__(problem, kernel, param, device)
        self._problem, self._kernel, self._device = problem, kernel, device
        self._fitting, self._size = param._fitting(), param.size
        self._variants: BoundedCache[Plan] = BoundedCache(256)

    @entry
    def __call__(  # type: ignore[override]
        self, src: Array, *, out: Array = None, boxes: Array = None, transforms: Array = None
    ) -> Array:
        if video.is_frame(src):
            raise TypeError("a plan takes arrays: give a PyAV frame to preprocess.op")
        if transforms is not None:
            if boxes is not None:
                raise TypeError("give either boxes or transforms, not both")
            return self._transformed(src, out, transforms)
        src, reversal = self._as_stored(src)
        if boxes is None and reversal == _AS_STORED:
            return self._run(src, out)
        source, count, views = self._problem.source, None, None
        if boxes is not None:
            if source.images != 1:
                raise ValueError(f"boxes need one frame as src, not a batch of {source.images}")
            rows = _boxes.checked(boxes)
            count, fitting = rows.shape[0], self._fitting._replace(stored_mirrored=reversal.columns)
            views = rows.tabulated(fitting, count, 4, (source.height, source.width))
        plan = self._variants.fetch((count, reversal), lambda: self._resampler(count, reversal))
        return plan._run(src, out) if views is None else plan._run(src, out, views)

    def _as_stored(self, src: Array, columns: bool = True) -> tuple[Array, _Reversal]:
        """Undo a NumPy view's reversed columns and channels, so that it needs no copy."""
        source = self._problem.source
        if (
            type(src) is not np.ndarray
            or src.flags.c_contiguous
            or src.shape != self._problem.operands[0].shape
        ):
            return src, _AS_STORED
        if len(source.format.planes) > 1 or source.format.x_shift or source.format.mosaic:
            return src, _AS_STORED
        axis = 1 + (source.batch is not None)
        backwards = [stride < 0 for stride in src.strides[axis:]]
        reversal = _Reversal(columns and backwards[0], any(backwards[1:]))
        return np.flip(src, tuple(axis + i for i in (0, 1) if reversal[i])), reversal

    def _reading(self, reversal: _Reversal) -> Problem:
        p, c = self._problem, self._problem.conversion
        if not reversal.channels:
            return p
        parts = tuple(
            part._replace(offset=part.step - 1 - part.offset) for part in c.src.components
        )
        return dataclasses.replace(p, conversion=c._replace(src=c.src._replace(components=parts)))

    def _resampler(self, regions: int | None, reversal: _Reversal) -> Plan:
        p = self._reading(reversal)
        fitting = self._fitting._replace(stored_mirrored=reversal.columns)
        view = fitting.whole(p.source.height, p.source.width)
        p = dataclasses.replace(p, regions=regions, view=view, orientation=fitting.written)
        return Plan(p, self._kernel, None, self._device)

    def _transformed(self, src: Array, out: Array, transforms: Array) -> Array:
        fitting = self._fitting
        if (fitting.fit, fitting.orientation) != (STRETCH, UPRIGHT):
            raise ValueError(
                "transforms place the frame themselves: leave fit, rotate and mirror alone"
            )
        if fitting.filter.antialias or fitting.filter.method not in warping.METHODS:
            raise ValueError(
                'transforms need method "nearest", "linear" or "cubic", without antialias'
            )
        kind, count, table = Matrices.of("transforms", transforms, self._size)
        src, reversal = self._as_stored(src, columns=False)
        plan = self._variants.fetch(
            (kind, count, reversal), lambda: self._warper(kind, count, reversal)
        )
        return plan._run(src, out, table, None, None)

    def _warper(self, kind: str, count: int | None, reversal: _Reversal) -> Plan:
        problem, device = as_warp(self._reading(reversal), kind, count), self._device
        return Plan(
            problem, choose(warp.KERNELS, problem, device.kind, device.traits), None, device
        )

    def mapping(self, boxes: Array = None) -> Mapping:
        """Return the mapping from the result, or from each box's result, back to the frame.

        >>> from opkernels import preprocess
        >>> param = preprocess.Param((640, 640), fit="letterbox")
        >>> preprocess.plan((720, 1280, 3), "uint8", param).mapping()
        Mapping(scale=array([2., 2.]), offset=array([   0., -280.]))
        """
        sides = self._problem.source.height, self._problem.source.width
        orientation = self._fitting.orientation
        given = [[0, 0, sides[1], sides[0]]] if boxes is None else on_host("boxes", boxes)
        axes: list[Any] = []
        placements = self._fitting.place(list(_boxes.checked(given).array.T), *sides)
        for at, length, flipped in zip(placements, sides, orientation, strict=False):
            empty = at.begin == at.end  # An empty box maps to its corner.
            scale = np.where(empty, 0, at.scale)
            offset = np.where(empty, at.low, at.start - at.begin * at.scale)
            axes.insert(0, (-scale, length - offset) if flipped else (scale, offset))
        scale, offset = np.moveaxis(np.array(axes), 0, 2)
        kind = TransposedMapping if orientation.transposed else Mapping
        return kind(scale[0], offset[0]) if boxes is None else kind(scale, offset)


def as_warp(p: Problem, kind: str, count: int | None) -> warping.Problem:
    """Return the problem for `count` transforms, or for one with no batch axis."""
    if count is not None and p.images not in (1, count):
        raise ValueError(f"src has {p.images} images, but there are {count} transforms")
    images, result = p.images if count is None else count, p.result
    build = warping.Build(p.conversion, p.filter.method, "constant", kind, result.dtype)
    return warping.Problem(
        source=p.source,
        operands=p.operands,
        build=build._replace(normalises=True, channels_first=p.channels_first),
        size=p.size,
        result=result._replace(shape=(images, *result.shape[1:])),
        images=images,
        coordinates=warping.table_spec(1 if count is None else count),
        own_coordinates=count is not None,
        gains=p.gains,
        offsets=p.offsets,
        fills=p.fills,
    )
