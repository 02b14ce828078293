"""This module mirrors `cv2.cvtColor`."""

import functools

from opkernels import cvt_color as operator
from opkernels._core.entries import entry
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.formats import PAIRS, Format
from opkernels.cvt_color import modes

_param = functools.cache(operator.Param)


@entry
def cvt_color(
    src: Array,
    mode: str | int | None = None,
    dst: Array = None,
    dstCn: int = 0,
    hint: int = 0,
    *,
    code: str | int | None = None,
    matrix: str | None = None,
    range: str | None = None,
    device: str | None = None,
    out: Array = None,
) -> Array:
    """Call `opkernels.cvt_color.op` without a `Param`. `mode` is OpenCV's name or its constant.

    `code` is OpenCV's keyword for `mode`. As in OpenCV, `dst` may be `src` itself, and it is filled
    and returned only if it has the result's shape and dtype. `out` must fit, and saves a copy.
    `dstCn` is 0 or the mode's own number of channels. `hint` changes nothing.

    >>> import numpy as np
    >>> cvt_color(np.array([[[255, 0, 0]]], np.uint8), "RGB2GRAY")
    array([[76]], dtype=uint8)
    """
    if code is not None and mode is not None:
        raise TypeError("give the conversion as either mode or code, not both")
    if dst is not None and out is not None:
        raise TypeError("give either dst or out, not both")
    if (mode := code if mode is None else mode) is None:
        raise TypeError("cvt_color() needs the conversion, as mode or code")
    name = mode if isinstance(mode, str) and mode in modes.MODES else modes.canonical(mode)
    if dstCn > 0 and dstCn != (channels := _channels(modes.MODES[name][1])):
        raise ValueError(f"dstCn must be 0 or {channels} for {name}, not {dstCn}")
    result = operator.op(src, _param(name, matrix=matrix, range=range), device, out=out)
    if dst is None or (dst.shape, dst.dtype) != (result.shape, result.dtype):
        return result
    dst[...] = result
    return dst


def _channels(fmt: Format) -> int:
    """Return the channels of the one array that OpenCV stores this format in."""
    return 2 if fmt.layout == PAIRS else 1 if fmt.subsampled else len(fmt.channels)
