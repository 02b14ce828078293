"""This is the fast path for PyTorch's tensors.

Its allocator hands out the same addresses again and again. So a call is checked and bound once for
each set of addresses, and after that only launched.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from opkernels._backends.host import CPU, prefer_huge_pages
from opkernels._core import limits
from opkernels._core.cache import BoundedCache
from opkernels._core.device import WORKSPACE_BYTES_KEPT, Device
from opkernels._core.kernel import Launch, packed
from opkernels._core.tensor import Array, Shape, dense_strides
from opkernels._runtime import interop, tracers
from opkernels._runtime.signature import Signature

CALLS_KEPT = 128


class TensorCall:
    """Call it with the sources. It returns a new result, or None to decline the call.

    `orders` has an item for each source and then the result: None, or the order in which the kernel
    takes that tensor's axes.
    """

    def __init__(
        self, launch: Launch, device: Any, signature: Signature, orders: Sequence[Shape | None]
    ) -> None:
        self._launch, self._device, self._orders = launch, device, orders
        self._specs = (*signature.sources, result := signature.outputs[0])
        self._absent = (None,) * len(signature.extras)
        order = orders[-1] or tuple(range(len(result.shape)))
        axes = list(map(order.index, range(len(order))))
        self._layout = [
            [sizes[i] for i in axes] for sizes in (result.shape, dense_strides(result.shape))
        ]
        self._bound: BoundedCache[Callable[[], object]] = BoundedCache(CALLS_KEPT)
        torch = sys.modules["torch"]
        self._place = torch.device(device.name)
        self._dtype = getattr(torch, result.dtype.name)

    @staticmethod
    def suits(launch: Launch, device: Device, signature: Signature) -> bool:
        if len(signature.outputs) != 1 or not signature.outputs[0].nbytes:
            return False
        is_small = (
            signature.outputs[0].nbytes < limits.LARGE and launch.workspace <= WORKSPACE_BYTES_KEPT
        )
        return device.kind == "cuda" or (device is CPU and is_small)

    def __call__(self, *tensors: Any) -> Any:
        if not tracers.are_plain(tensors, self._place):
            return None
        return self.repeat(tensors, *[(t.shape, t.stride(), t.dtype) for t in tensors])

    def repeat(self, tensors: Sequence[Any], *forms: Any) -> Any:
        """Call it on plain tensors. If it gets no `forms`, those must be the same at every call."""
        torch, device, size = sys.modules["torch"], self._device, self._launch.workspace
        if device is CPU:
            return self._run(tensors, forms, CPU.workspace(size, None) if size else None)
        handle = interop.stream_handle(device.index)
        if handle and torch.cuda.is_current_stream_capturing():
            return None
        try:
            workspace = torch.empty(size, dtype=torch.uint8, device=self._place) if size else None
            return device.run_on_stream(handle, self._run, tensors, forms, workspace)
        except torch.cuda.OutOfMemoryError:
            return None  # The general path names what does not fit.

    def _run(self, tensors: Sequence[Any], forms: tuple[Any, ...], workspace: Any) -> Any:
        try:
            starts = [tensor.data_ptr() for tensor in tensors]
        except RuntimeError:  # Some kinds of tensor have no memory, and say so here or with a 0.
            return None
        out = sys.modules["torch"].empty_strided(
            *self._layout, dtype=self._dtype, device=self._place
        )
        if self._device is CPU:
            prefer_huge_pages(out.data_ptr(), out.nbytes)
        key = out.data_ptr(), workspace is not None and interop.address(workspace), forms, *starts
        if (run := self._bound.get(key)) is None:
            if not all(starts):
                return None
            *sources, dst = arrays = list(map(self._array, (*tensors, out), self._orders))
            if not all(map(self._fits, arrays, self._specs)):
                return None
            scratch = self._array(workspace, None) if interop.is_tensor(workspace) else workspace
            run = self._bound.fetch(
                key, lambda: self._launch.bind(packed(sources), dst, scratch, *self._absent)
            )
        run()
        return out

    def _array(self, tensor: Any, order: Shape | None) -> Array:
        """Return a view that does not keep a GPU's tensor alive."""
        view = interop.view(tensor, "src")
        if self._device is not CPU:
            view = self._device.borrow(
                None, tensor.data_ptr(), view.shape, view.dtype, view.strides
            )
        return view.transpose(order) if order and len(order) == view.ndim else view

    def _fits(self, array: Array, spec: Any) -> bool:
        is_like = (array.shape, array.dtype) == (spec.shape, spec.dtype.numpy)
        return is_like and array.flags.c_contiguous and self._device.can_use_directly(array, spec)
