"""Resize images, matching OpenCV's, Pillow's or PyTorch's results. See docs/images.md.

>>> import numpy as np
>>> op(np.array([[0, 10, 20, 30]], np.uint8), Param((1, 2)))
array([[ 5, 25]], dtype=uint8)
"""

from collections.abc import Sequence
from typing import Any

from opkernels._core.entries import entry
from opkernels._core.tensor import Array
from opkernels._kernels import resample
from opkernels._kernels.resample.problem import DTYPES
from opkernels._runtime.operator import Input, Operator
from opkernels._runtime.plan import Plan
from opkernels._runtime.registry import register
from opkernels.resize.param import Param

__all__ = ["Param", "op", "plan"]

_OPERATOR = register(
    Operator(__name__, Param, resample.KERNELS, inputs=[Input(dtypes=DTYPES, variadic=True)])
)


@entry
def op(src: Array, param: Param, device: str | None = None, *, out: Array = None) -> Array:
    """Resize `src` on `device`, or on the device that holds `src` if `device` is None.

    `src` is (H, W), (H, W, C) or (N, H, W, C), of uint8, uint16 or float32. The result has the
    same rank and dtype as `src`, is the same kind of array, and lives on the same device.

    >>> import numpy as np
    >>> op(np.zeros((480, 640, 3), np.uint8), Param((120, 160), method="area")).shape
    (120, 160, 3)
    """
    return _OPERATOR.plan_for(src, param, device)._run(src, out)


@entry
def plan(
    shape: Sequence[int],
    dtype: Any,
    param: Param,
    device: str | None = None,
    *,
    kernel: str | None = None,
) -> Plan:
    """Compile a plan for sources of this shape and dtype. If `device` is None, it runs on "cpu".

    >>> plan((8, 480, 640, 3), "uint8", Param((120, 160))).out_shape
    (8, 120, 160, 3)
    """
    return _OPERATOR.plan(shape, dtype, param, device, kernel)
