"""Resize feature maps in any mode of ONNX's Resize. For pictures, see `resize`.

>>> import numpy as np
>>> op(np.float32([0, 10, 20, 30]).reshape(1, 1, 1, 4), Param((1, 2))).ravel()
array([ 5., 25.], dtype=float32)
>>> plan((1, 8, 5, 5), "float32", Param(scale=2)).out_shape
(1, 8, 10, 10)
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkernels._core import layouts
from opkernels._core.geometry import Pair
from opkernels._core.integers import is_sequence, pair
from opkernels._core.maps import LAYOUTS, Maps
from opkernels._core.param import MapsParam, flag, one_of, real
from opkernels._core.quantised import Arithmetic
from opkernels._core.tensor import Shape, TensorSpec
from opkernels._kernels import window
from opkernels._kernels.window.problem import Problem, Table
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


_COORDINATES = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip
_TIE = 1e-6  # ONNX Runtime takes a position this close to a half for a tie.
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Param(MapsParam):
    """This immutable Param resizes to `size`, (h, w), or by `scale`. Its settings follow ONNX.

    scale: a number or (h, w). If `size` is given too, `scale` only sets the sampling positions.
        As in ONNX Runtime, "nearest" divides by it in float32.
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
    arithmetic: Arithmetic | None = None  # Only networks set this, for uint8. See `Problem`.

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

    def _resized(self, source: Shape = (), result: Shape = ()) -> "Param":
        if self.size is None:
            return self
        return self._replace(size=result and Maps.of(result, self.layout)[2:])

    def _keeps_images_apart(self, rank: int) -> bool:
        return True

    def _problem(self, src: TensorSpec) -> Problem:
        maps = Maps.of(src.shape, self.layout)
        mode = "max" if self.method == "nearest" else "sum"  # A max over one tap is a copy.
        sizes = self.size or tuple(map(_scaled, maps[2:], self.scale or ()))
        if min(sizes) < 1:
            raise ValueError(f"scale {self.scale} leaves nothing of {maps.height}×{maps.width}")
        # ONNX Runtime and PyTorch both ignore a scale that is too near 1 to change the size.
        scales = self.scale if self.scale and tuple(sizes) != maps[2:] else (None, None)
        tables = map(self._table, (0, 1), maps[2:], sizes, scales)
        return Problem.over(
            mode, maps, src.dtype, self.layout, *tables, fill=self.fill, arithmetic=self.arithmetic
        )

    def _table(self, i: int, size: int, outputs: int, scale: float | None) -> Table:
        extent = scale * size if scale else outputs
        centres = self._centres(
            i, size, np.arange(outputs, dtype=float), extent, lambda n: n * size / extent
        )
        inside = (centres >= 0) & (centres <= size - 1) | (self.coordinates != "tf_crop_and_resize")
        if self.method == "nearest":
            return Table.of(inside, self._nearest(i, size, centres, scale).clip(0, size - 1))
        widening = max(size / extent, 1) if self.antialias else 1
        reach = math.ceil(widening * (1 if self.method == "linear" else 2))
        at = np.floor(centres) + np.arange(1 - reach, reach + 1)
        weights = self._filter(np.abs(at - centres) / widening)
        if self.exclude_outside:
            weights *= (at >= 0) & (at < size)
        total = weights.sum(1, keepdims=True)
        weights /= np.where(total == 0, 1, total)
        return Table.of(inside & (weights != 0), at.clip(0, size - 1), weights)

    def _nearest(self, i: int, size: int, exact: np.ndarray, scale: float | None) -> np.ndarray:
        """Return the pixel that each output copies. On a border between two, rounding decides.

        A scale is a float32, by which ONNX Runtime divides. Two sizes have an exact ratio, which
        holds unless ONNX Runtime and the frameworks, which multiply in float32, agree against it.
        """
        n, pick = np.arange(len(exact), dtype=np.float32), _ROUNDINGS[self.rounding]
        factor = np.float32(scale) if scale else np.float32(len(n)) / np.float32(size)
        if factor == 1 and self.coordinates != "tf_crop_and_resize":
            return n[:, None]
        step, extent = np.float32(size) / np.float32(len(n)), factor * np.float32(size)
        if self.coordinates == "half_pixel_symmetric":  # ONNX Runtime rounds this one only once.
            n = n.astype(float)
        divided, multiplied = (
            pick(self._centres(i, size, n, extent, to_source).astype(np.float32).astype(float))
            for to_source in (lambda at: at / factor, lambda at: at * step)
        )
        return divided if scale else np.median([pick(exact), divided, multiplied], 0)

    def _centres(
        self, i: int, size: int, n: np.ndarray, extent: Any, to_source: Callable[[Any], Any]
    ) -> np.ndarray:
        """Return a column with the source coordinate of each output `n` along axis `i`.

        `extent` is the number of outputs before rounding, and `to_source` undoes the scale.
        """
        n, outputs, mode = n[:, None], len(n), self.coordinates
        if mode in ("align_corners", "tf_crop_and_resize"):
            low, high = self.region[i::2] if mode == "tf_crop_and_resize" else (0, 1)
            if outputs == 1:
                return n + (mode == "tf_crop_and_resize") * (low + high) * (size - 1) / 2
            return low * (size - 1) + n * (high - low) * (size - 1) / (outputs - 1)
        if mode in ("asymmetric", "tf_half_pixel_for_nn"):
            return to_source(n + 0.5 * (mode != "asymmetric"))
        if mode == "pytorch_half_pixel" and outputs == 1:
            return n
        shift = size / 2 * (1 - outputs / extent) if mode == "half_pixel_symmetric" else 0
        return shift + to_source(n + 0.5) - 0.5

    def _filter(self, d: np.ndarray) -> np.ndarray:
        if self.method == "linear":
            return np.maximum(1 - d, 0)
        a = self.sharpness
        return np.where(
            d < 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2 * (d < 2)
        )


def _scaled(size: int, scale: float) -> int:
    """Return a scaled size. A scale that is a float32 multiplies as one, so 0.7 of 10 is 7."""
    single = np.float32(min(scale, 2**64))
    return math.floor(single * np.float32(size) if float(single) == scale else scale * size)


def _reals(name: str, values: Any, count: int) -> tuple[float, ...]:
    numbers = tuple(real(name, value) for value in values) if is_sequence(values) else ()
    if len(numbers) != count or not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be {count} finite numbers, not {values!r}")
    return numbers


_OPERATOR = register(
    Operator(__name__, Param, window.KERNELS, inputs=window.SOURCE, layout=layouts.channels_last)
)
op, plan = _OPERATOR.entry_points()
