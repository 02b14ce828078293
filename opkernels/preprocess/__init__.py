"""Turn a camera frame into a network's input in one kernel: decode, fit, resize, normalise, cast.

>>> import numpy as np
>>> param = Param((224, 224), source="NV12", fit="crop", scale=1 / 255)
>>> op(np.zeros((1620, 1920), np.uint8), param).shape
(1, 3, 224, 224)
"""

from collections.abc import Sequence
from typing import Any

from opkernels._core.entries import entry
from opkernels._core.tensor import Array
from opkernels._kernels import resample
from opkernels._kernels.pixels import video
from opkernels._kernels.resample.problem import DTYPES
from opkernels._runtime.operator import Input, Operator
from opkernels._runtime.registry import register
from opkernels.preprocess._mapping import Mapping
from opkernels.preprocess._plan import PreprocessPlan
from opkernels.preprocess.param import Param

__all__ = ["Mapping", "Param", "op", "plan"]

_OPERATOR = register(
    Operator(
        __name__,
        Param,
        resample.KERNELS,
        plan_type=PreprocessPlan,
        inputs=[Input(dtypes=DTYPES, variadic=True)],
    )
)


@entry
def op(
    src: Array,
    param: Param,
    device: str | None = None,
    *,
    out: Array = None,
    boxes: Array = None,
    transforms: Array = None,
) -> Array:
    """Preprocess `src` on `device`, or on the device that holds `src` if `device` is None.

    `src` is a frame, a batch or a PyAV frame, as in `cvt_color`. The result always has a batch
    axis. Either of these gives several images of one frame:

    boxes: (n, 4) rows of x0, y0, x1, y1 in the frame's pixels. An empty box gives `fill`.
    transforms: (n, 2, 3) or (n, 3, 3) matrices from the frame to each result, as in `warp`.

    >>> import numpy as np
    >>> boxes = [[0, 0, 100, 50], [300, 200, 364, 264]]
    >>> op(np.zeros((480, 640, 3), np.uint8), Param((32, 32)), boxes=boxes).shape
    (2, 3, 32, 32)
    """
    if video.is_frame(src) and isinstance(param, Param):
        src, param = param._for_frame(src)
    return _OPERATOR.plan_for(src, param, device)(src, out=out, boxes=boxes, transforms=transforms)


@entry
def plan(
    shape: Sequence[Any],
    dtype: Any,
    param: Param,
    device: str | None = None,
    *,
    kernel: str | None = None,
) -> PreprocessPlan:
    """Compile a plan for sources of this shape, or of this tuple of plane shapes.

    If `device` is None, the plan runs on "cpu". The plan's `mapping()` maps the result's
    coordinates back to the frame's.

    >>> plan((480, 640, 3), "uint8", Param((96, 128))).mapping().to_source([64, 48])
    array([320., 240.])
    """
    return _OPERATOR.plan(shape, dtype, param, device, kernel)
