"""This module is the reference for warping: the general case of the formula, in NumPy."""

import functools
from typing import Any

import numpy as np

from opkernels._core.device import Device
from opkernels._core.expressions import FLOAT, INT, Number
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.tensor import Array
from opkernels._kernels.pixels import pixel, reference
from opkernels._kernels.warp import formula
from opkernels._kernels.warp.problem import DTYPES, Problem


@np.errstate(all="ignore")
def warp(p: Problem, src: Array, coordinates: Array, map_y: Array, background: Array) -> np.ndarray:
    """Return the result in float32, before it is rounded."""
    build, s, n = p.build, p.settings(), p.build.channels
    planes = [x.astype(pixel.number_of(p.source.dtype)) for x in reference.planes(p.source, src)]
    size = INT.type(s.source_height), INT.type(s.source_width)
    result = np.empty((p.images, *p.size, build.slices, n), FLOAT)

    def fetch(image: int, skip: int, plane: int, row: Number, start: Number, offset: int) -> Number:
        return planes[plane][image, row, start + offset + skip]

    for image, part in np.ndindex(p.images, build.slices):
        own, point, matrix = image * s.own_coordinates, np.indices(p.size, FLOAT), []
        if build.coordinates == "map":
            point = np.moveaxis(coordinates.reshape(-1, *p.size, 2)[own], 2, 0)[::-1]
        elif build.coordinates == "two_maps":
            point = np.array([each.reshape(-1, *p.size)[own] for each in (map_y, coordinates)])
        else:
            matrix = list(coordinates[own])
        gains, offsets, fills = np.array([s.gains, s.offsets, s.fills], FLOAT)[:, :n]
        if build.border == "transparent":
            fills = np.moveaxis(background.reshape(result.shape)[image, :, :, part], 2, 0).astype(
                FLOAT
            )
        given = formula.Inputs(list(point), matrix, size, list(fills), gains, offsets)
        read = functools.partial(fetch, image * s.own_source, part * n)
        colour = formula.anywhere(build, given, formula.locate(build, given), read)
        result[image, :, :, part] = np.stack(colour, 2)
    return (np.moveaxis(result, 4, 1) if build.channels_first else result).reshape(p.dst.shape)


class Reference(Kernel):
    family, device, name = "warp", "reference", "warp_reference"
    dtypes = DTYPES

    def prepare(self, problem: Problem, param: Any, device: Device) -> Launch:
        def run(src: Array, dst: np.ndarray, workspace: None, *extras: Array) -> None:
            reference.store(warp(problem, src, *extras), dst)

        return Launch(lambda *arrays: functools.partial(run, *arrays))


KERNELS = (Reference(),)
