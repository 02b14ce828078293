"""What `op` runs for PyTorch's tensors. To PyTorch, channels-last is a layout: its axes are NCHW,
its memory is NHWC, and so is that of the result."""

from typing import Any

from opkernels._core.device import Array, steps_of
from opkernels._core.maps import TO_NCHW, TO_NHWC
from opkernels._runtime import interop


class TensorPlan:
    """For tensors of one shape, strides, dtype and device. If they are `turned`, which is
    channels-last, the plan is for NHWC."""

    def __init__(self, plan: Any, turned: bool) -> None:
        self._plan, self._turned, self._shape = plan, turned, plan.out_shape
        self._steps = steps_of(plan.out_shape)
        if turned:
            self._shape, self._steps = (
                tuple(sizes[axis] for axis in TO_NCHW) for sizes in (self._shape, self._steps)
            )

    def _apply(self, src: Array, out: Array, *operands: Array) -> Array:
        with interop.current_stream(src, out, *operands):
            x = self._seen("src", src)
            if out is None:
                out = target = interop.new_tensor(
                    self._shape, self._steps, self._plan._dst.dtype, src
                )
            else:
                target = out[0] if isinstance(out, tuple | list) and len(out) == 1 else out
                interop.note_written(target)
            others = map(self._seen, self._plan._extras, operands)
            self._plan._apply(x, self._seen("out", target), *others)
        return out

    def _seen(self, name: str, array: Array) -> Array:
        seen = interop.view(array, name)
        if not self._turned or not hasattr(seen, "shape"):  # the plan refuses what is no array
            return seen
        if name != "src" and seen.shape != self._shape:
            raise ValueError(f"{name} must have shape {self._shape}, not {seen.shape}")
        return seen.transpose(TO_NHWC)
