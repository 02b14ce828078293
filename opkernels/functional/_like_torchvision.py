"""This module mirrors `torchvision.ops.nms`."""

import functools

from opkernels._core import dtypes
from opkernels._core.dtypes import ALL_FLOATS, INT64
from opkernels._core.entries import entry
from opkernels._core.errors import UnsupportedError
from opkernels._core.param import BaseParam, fraction
from opkernels._core.tensor import Array
from opkernels._kernels.indexing import compact, top_k
from opkernels._kernels.indexing import nms as suppression
from opkernels._runtime import discovery, interop
from opkernels._runtime.arrays import move, to_device
from opkernels._runtime.registry import operator_of

_SORT, _COMPACT = top_k.Param(), compact.Param(values=True)
_suppression = functools.lru_cache(8)(suppression.Param)


class _ShapeError(ValueError, RuntimeError):
    """torchvision raises RuntimeError, and the rest of this library ValueError."""


class _DTypeError(TypeError, RuntimeError):
    """torchvision raises RuntimeError, and the rest of this library TypeError."""


@entry
def nms(boxes: Array, scores: Array, iou_threshold: float, *, device: str | None = None) -> Array:
    """Return the int64 indices of the boxes that non-maximum suppression keeps, best first.

    `boxes` is (N, 4), as (x1, y1, x2, y2), and `scores` is (N,). A box goes if its intersection
    over union with a better kept box exceeds `iou_threshold`. Of equal scores, the first is better.

    It runs on `device`, or by default on the device that holds `boxes`, and waits for that device.
    The result is the same kind of array as `boxes`.

    >>> import numpy as np
    >>> nms(np.float32([[0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 9, 9]]), np.float32([1, 3, 2]), 0.5)
    array([1, 2])
    """
    threshold = iou_threshold.item() if hasattr(iou_threshold, "item") else iou_threshold
    param = _suppression(fraction("iou_threshold", threshold))
    with interop.current_stream(boxes, scores):
        corners, ranks = _checked("boxes", boxes), _checked("scores", scores)
        if corners.ndim != 2 or corners.shape[1] != 4 or ranks.shape != corners.shape[:1]:
            raise _ShapeError(
                f"boxes and scores must be (N, 4) and (N,), not {corners.shape} and {ranks.shape}"
            )
        home = discovery.home(corners, "boxes")
        if not home.can_wait():
            raise UnsupportedError(
                "nms waits for its count, so it cannot be captured in a CUDA graph"
            )
        where = device or home.name
        placed = to_device(corners, where)
        memory = discovery.home(placed, "boxes")
        ranks = move(ranks, discovery.home(ranks, "scores"), memory, placed)

        def run(param: BaseParam, src: Array) -> Array:
            return operator_of(param).plan_for(src, param, where)(src)

        kept = run(param, (placed[None], run(_SORT, ranks[None, None])))
        items = move(compact.items(run(_COMPACT, kept), memory), memory, home, corners)
        with home.selected():
            if interop.any_foreign(boxes):
                result = interop.empty(items.shape, (1,), INT64, boxes)
            else:
                result = home.result(items.shape, INT64.numpy, corners)
            home.copy(items, interop.view(result, "the result"))
        return interop.export_like(result, boxes)


def _checked(name: str, array: Array) -> Array:
    view = interop.view(interop.detached(array, name), name)
    discovery.home(view, name)
    if dtypes.of(view.dtype) not in ALL_FLOATS:
        raise _DTypeError(f"{name} must have dtype {' or '.join(ALL_FLOATS)}, not {view.dtype}")
    return view
