"""Warp images by an affine or perspective matrix, or by a coordinate map. See docs/warping.md.

>>> import numpy as np
>>> op(np.array([[0, 100]], np.uint8), Param((1, 2)), matrix=[[1, 0, -0.25], [0, 1, 0]])
array([[25, 75]], dtype=uint8)
"""

from collections.abc import Sequence
from typing import Any

from opkernels._core.entries import entry
from opkernels._core.tensor import Array
from opkernels._kernels import warp
from opkernels._kernels.warp.problem import DTYPES
from opkernels._runtime.operator import Input, Operator
from opkernels._runtime.registry import register
from opkernels.warp._param import Param
from opkernels.warp._plan import WarpPlan

__all__ = ["Param", "op", "plan"]

_OPERATOR = register(
    Operator(__name__, Param, warp.KERNELS, plan_type=WarpPlan, inputs=[Input(dtypes=DTYPES)])
)


@entry
def op(
    src: Array,
    param: Param,
    device: str | None = None,
    *,
    out: Array = None,
    matrix: Array = None,
    map: Array = None,
) -> Array:
    """Warp `src` on `device`, or on the device that holds `src` if `device` is None.

    `src` is (H, W), (H, W, C) or (N, H, W, C), of uint8, uint16 or float32. Give one of these:

    matrix: 2×3 or 3×3, from the source's (x, y) to the result's. Pixel centres are integers.
    map: the source's (x, y) for each pixel of the result, as float32 of shape (height, width, 2),
        or as a pair of arrays of shape (height, width).

    Either may have a batch axis. That gives a result for each image of a batch, or several results
    of one image. A NaN coordinate, and so a singular matrix, gives `fill`.

    >>> import numpy as np
    >>> shifts = [[[1, 0, dx], [0, 1, 0]] for dx in (0, 10, 20)]
    >>> op(np.zeros((480, 640, 3), np.uint8), Param((64, 64)), matrix=shifts).shape
    (3, 64, 64, 3)
    """
    if hasattr(device, "shape"):
        raise TypeError("the third argument is the device: give the array as matrix= or map=")
    return _OPERATOR.plan_for(src, param, device)(src, out=out, matrix=matrix, map=map)


@entry
def plan(
    shape: Sequence[int],
    dtype: Any,
    param: Param,
    device: str | None = None,
    *,
    kernel: str | None = None,
) -> WarpPlan:
    """Make a plan for sources of this shape and dtype. If `device` is None, it runs on "cpu".

    The plan's call takes `matrix` or `map`, and compiles at the first of each kind.

    >>> plan((8, 480, 640, 3), "uint8", Param((120, 160))).out_shape
    (8, 120, 160, 3)
    """
    return _OPERATOR.plan(shape, dtype, param, device, kernel)
