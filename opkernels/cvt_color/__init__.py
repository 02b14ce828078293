"""Convert colours, by OpenCV's modes or between FFmpeg's pixel formats. See docs/images.md.

>>> import numpy as np
>>> frame = np.full((6, 4), 128, np.uint8)  # a 4×4 NV12 frame
>>> op(frame, Param("YUV2RGB_NV12")).shape
(4, 4, 3)
"""

from collections.abc import Sequence
from typing import Any

from opkernels._core.entries import entry
from opkernels._core.tensor import Array
from opkernels._kernels.pixels import video
from opkernels._runtime.operator import Input, Operator
from opkernels._runtime.plan import Plan
from opkernels._runtime.registry import register
from opkernels.cvt_color import cpu, cuda, opencl, reference
from opkernels.cvt_color.param import DTYPES, Param

__all__ = ["Param", "op", "plan"]

_OPERATOR = register(
    Operator(
        __name__,
        Param,
        (*cpu.KERNELS, *opencl.KERNELS, *cuda.KERNELS, *reference.KERNELS),
        inputs=[Input(dtypes=DTYPES, variadic=True)],
    )
)


@entry
def op(src: Array, param: Param, device: str | None = None, *, out: Array = None) -> Array:
    """Convert `src` on `device`, or on the device that holds `src` if `device` is None.

    An image is (H, W), (H, W, C) or (N, H, W, C). A YUY2 frame has two channels. A 4:2:0 frame is
    (H * 3 / 2, W), (N, H * 3 / 2, W, 1) or a tuple of planes, (y, uv) or (y, u, v). `out` takes
    the same forms. The result is the same kind of array as `src`, and lives on the same device.
    `src` may also be a PyAV frame, which is read in place.

    >>> import numpy as np
    >>> op(np.array([[[255, 0, 0]]], np.uint8), Param("RGB2GRAY"))
    array([[76]], dtype=uint8)
    """
    if video.is_frame(src) and isinstance(param, Param):
        src, param = param._for_frame(src)
    return _OPERATOR.plan_for(src, param, device)._run(src, out)


@entry
def plan(
    shape: Sequence[Any],
    dtype: Any,
    param: Param,
    device: str | None = None,
    *,
    kernel: str | None = None,
) -> Plan:
    """Compile a plan for sources of this shape, or of this tuple of plane shapes.

    If `device` is None, the plan runs on "cpu".

    >>> plan(((5, 7), (3, 4, 2)), "uint8", Param("YUV2BGR_NV12")).out_shape
    (5, 7, 3)
    """
    return _OPERATOR.plan(shape, dtype, param, device, kernel)
