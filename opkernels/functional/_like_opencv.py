"""This module mirrors `cv2.cvtColor`."""

import functools

from opkernels import cvt_color as operator
from opkernels._core.tensor import Array
from opkernels.cvt_color import modes

_param = functools.cache(operator.Param)


def cvt_color(
    src: Array,
    mode: str | int,
    *,
    matrix: str | None = None,
    range: str | None = None,
    device: str | None = None,
    out: Array = None,
) -> Array:
    """Call `opkernels.cvt_color.op` without a `Param`. `mode` is OpenCV's name or its constant.

    >>> import numpy as np
    >>> cvt_color(np.array([[[255, 0, 0]]], np.uint8), "RGB2GRAY")
    array([[76]], dtype=uint8)
    """
    name = mode if isinstance(mode, str) and mode in modes.MODES else modes.canonical(mode)
    return operator.op(src, _param(name, matrix=matrix, range=range), device, out=out)
