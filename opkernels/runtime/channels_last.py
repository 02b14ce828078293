"""Arrays whose axes are NCHW and whose memory is NHWC, as PyTorch's channels-last tensors are."""

from typing import Any

from opkernels.runtime import foreign
from opkernels.runtime.device import Array

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


class ChannelsLast:
    """An NHWC plan, for a caller that speaks of NCHW. It copies nothing that is channels-last."""

    def __init__(self, plan: Any) -> None:
        self._plan = plan

    def _apply(self, src: Array, out: Array, *operands: Array) -> Array:
        shape = tuple(self._plan.out_shape[axis] for axis in TO_NCHW)

        def turned(name: str, array: Array) -> Array:
            array = array if foreign.is_tensor(array) else foreign.view(array, name)
            if not hasattr(array, "shape"):
                return array  # None, or something that the plan will refuse
            if tuple(array.shape) != shape:
                raise ValueError(f"{name} must have shape {shape}, not {tuple(array.shape)}")
            return foreign.permuted(array, TO_NHWC)

        with foreign.current_stream(src, out, *operands):
            others = map(turned, ("out", *self._plan._extras), (out, *operands))
            result = self._plan._apply(foreign.permuted(src, TO_NHWC), *others)
        return foreign.permuted(result, TO_NCHW) if out is None else out
