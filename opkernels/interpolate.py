"""Resize feature maps in any mode of ONNX's Resize. For pictures, see `resize`.

>>> import numpy as np
>>> op(np.float32([0, 10, 20, 30]).reshape(1, 1, 1, 4), Param((1, 2))).ravel()
array([ 5., 25.], dtype=float32)
>>> plan((1, 8, 5, 5), "float32", Param(scale=2)).out_shape
(1, 8, 10, 10)
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkernels._core import layouts
from opkernels._core.geometry import Pair
from opkernels._core.integers import is_sequence, pair
from opkernels._core.maps import LAYOUTS, Maps
from opkernels._core.param import MapsParam, flag, one_of, real
from opkernels._core.tensor import TensorSpec
from opkernels._kernels import window
from opkernels._kernels.window.problem import Problem, Table
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


_COORDINATES = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Param(MapsParam):
    """This immutable Param resizes to `size`, (h, w), or by `scale`. Its settings follow ONNX.

    scale: a number or (h, w). If `size` is given too, `scale` only sets the sampling positions.
    method: "nearest", with a `rounding`; "linear"; or "cubic", with a `sharpness`.
    coordinates: ONNX's coordinate_transformation_mode. "tf_crop_and_resize" reads `region`,
        (top, left, bottom, right) from 0 to 1, and gives `fill` outside `src`.
    antialias: widen the filter when shrinking.
    exclude_outside: leave out the taps past the edge, instead of repeating the edge.

    >>> Param(scale=2).method
    'linear'
    """

    size: Pair | None
    scale: tuple[float, ...] | None
    method: str
    coordinates: str
    rounding: str
    sharpness: float
    antialias: bool
    exclude_outside: bool
    region: tuple[float, ...]
    fill: float
    layout: str

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        *,
        scale: Any = None,
        method: str = "linear",
        coordinates: str = "half_pixel",
        rounding: str = "round_prefer_floor",
        sharpness: float = -0.75,
        antialias: bool = False,
        exclude_outside: bool = False,
        region: Sequence[float] = (0, 0, 1, 1),
        fill: float = 0,
        layout: str = "NCHW",
    ) -> None:
        if size is None and scale is None:
            raise ValueError("give a size or a scale")
        if scale is not None:
            scale = _reals("scale", scale if is_sequence(scale) else (scale, scale), 2)
            if min(scale) <= 0:
                raise ValueError(f"scale must be above 0, not {scale}")
        self._freeze(
            size=None if size is None else pair("size", size, 1),
            scale=scale,
            method=one_of("method", method, ("nearest", "linear", "cubic")),
            coordinates=one_of("coordinates", coordinates, _COORDINATES),
            rounding=one_of("rounding", rounding, tuple(_ROUNDINGS)),
            sharpness=real("sharpness", sharpness),
            antialias=flag("antialias", antialias),
            exclude_outside=flag("exclude_outside", exclude_outside),
            region=_reals("region", region, 4),
            fill=real("fill", fill),
            layout=one_of("layout", layout, LAYOUTS),
        )

    def _problem(self, src: TensorSpec) -> Problem:
        maps = Maps.of(src.shape, self.layout)
        mode = "max" if self.method == "nearest" else "sum"  # A max over one tap is a copy.
        tables = map(self._table, (0, 1), maps[2:])
        return Problem.over(mode, maps, src.dtype, self.layout, *tables, fill=self.fill)

    def _table(self, i: int, size: int) -> Table:
        extent = self.scale[i] * size if self.scale else (self.size or ())[i]
        outputs = self.size[i] if self.size else math.floor(extent)
        if outputs < 1:
            raise ValueError(f"scale {self.scale} leaves nothing of {size} pixels")
        centres = self._centres(i, size, outputs, extent)[:, None]
        inside = (centres >= 0) & (centres <= size - 1) | (self.coordinates != "tf_crop_and_resize")
        if self.method == "nearest":
            return Table.of(inside, _ROUNDINGS[self.rounding](centres).clip(0, size - 1))
        widening = max(size / extent, 1) if self.antialias else 1
        reach = math.ceil(widening * (1 if self.method == "linear" else 2))
        at = np.floor(centres) + np.arange(1 - reach, reach + 1)
        weights = self._filter(np.abs(at - centres) / widening)
        if self.exclude_outside:
            weights *= (at >= 0) & (at < size)
        total = weights.sum(1, keepdims=True)
        weights /= np.where(total == 0, 1, total)
        return Table.of(inside & (weights != 0), at.clip(0, size - 1), weights)

    def _centres(self, i: int, size: int, outputs: int, extent: float) -> np.ndarray:
        """Return the source coordinate of each output's centre along axis `i`.

        `extent` is `outputs` before rounding. Divisions come last, so that a centre on the border
        between two pixels is computed exactly.
        """
        n, mode = np.arange(outputs, dtype=float), self.coordinates
        if mode in ("align_corners", "tf_crop_and_resize"):
            low, high = self.region[i::2] if mode == "tf_crop_and_resize" else (0, 1)
            if outputs == 1:
                return n + (mode == "tf_crop_and_resize") * (low + high) * (size - 1) / 2
            return low * (size - 1) + n * (high - low) * (size - 1) / (outputs - 1)
        if mode in ("asymmetric", "tf_half_pixel_for_nn"):
            return (n + 0.5 * (mode != "asymmetric")) * size / extent
        if mode == "pytorch_half_pixel" and outputs == 1:
            return n
        shift = size / 2 * (1 - outputs / extent) if mode == "half_pixel_symmetric" else 0
        return shift + (n + 0.5) * size / extent - 0.5

    def _filter(self, d: np.ndarray) -> np.ndarray:
        if self.method == "linear":
            return np.maximum(1 - d, 0)
        a = self.sharpness
        return np.where(
            d < 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2 * (d < 2)
        )


def _reals(name: str, values: Any, count: int) -> tuple[float, ...]:
    numbers = tuple(real(name, value) for value in values) if is_sequence(values) else ()
    if len(numbers) != count or not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be {count} finite numbers, not {values!r}")
    return numbers


_OPERATOR = register(Operator(__name__, Param, window.KERNELS, layout=layouts.channels_last))
op, plan = _OPERATOR.entry_points()
