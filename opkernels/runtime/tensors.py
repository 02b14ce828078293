"""PyTorch tensors, seen as NumPy or CuPy arrays over the same memory. PyTorch is never imported."""

import contextlib
import sys
from typing import Any

import numpy as np

from opkernels.runtime import discovery
from opkernels.runtime.device import Array, Shape

# By name, since other packages teach NumPy types such as bfloat16 that PyTorch cannot hand over.
_TORCH_TYPES = {f"torch.{np.dtype(code).name}": code for code in "?bBhHiIqQefdFD"}


def any_tensor(*arrays: object) -> bool:
    if (torch := sys.modules.get("torch")) is not None:
        for array in arrays:  # PyTorch's isinstance is slow, so the usual cases go first
            if (
                array is not None
                and type(array) is not np.ndarray
                and isinstance(array, torch.Tensor)
            ):
                return True
    return False


def numpy_dtype(dtype: Any) -> np.dtype:
    """The NumPy dtype for one of NumPy's or PyTorch's."""
    torch = sys.modules.get("torch")
    try:
        if dtype is None:
            raise TypeError  # NumPy would read it as float64
        if torch and isinstance(dtype, torch.dtype):
            return np.dtype(_TORCH_TYPES[str(dtype)])
        return np.dtype(dtype)
    except (KeyError, TypeError):
        raise TypeError(f"dtype must be one of NumPy's, such as float32, not {dtype!r}") from None


def view(tensor: Any, argument: str) -> Array:
    """Anything but a tensor is returned as it is."""
    if not any_tensor(tensor):
        return tensor
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{argument} requires gradients, which opkernels does not compute:"
            f" pass {argument}.detach(), or call under torch.no_grad()"
        )
    try:
        dtype = numpy_dtype(tensor.dtype)
    except TypeError:
        raise TypeError(
            f"{argument} has {tensor.dtype}, which NumPy lacks: use {argument}.float()"
        ) from None
    if tensor.is_cpu:
        return tensor.detach().numpy()
    if not tensor.is_cuda:
        raise TypeError(f"{argument} must be on the CPU or a CUDA device, not on {tensor.device}")
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    return _gpu(tensor).borrow(tensor, tensor.data_ptr(), tuple(tensor.shape), dtype, strides)


def empty(shape: Shape, dtype: np.dtype, like: Any) -> Any:
    return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))


def current_stream(*arrays: Array) -> contextlib.AbstractContextManager[object]:
    """The context in which CuPy works on PyTorch's current stream, if any array needs that."""
    for array in arrays:
        if any_tensor(array) and array.is_cuda:
            stream = sys.modules["torch"].cuda.current_stream(array.device)
            return _gpu(array).on_stream(stream.cuda_stream)
    return contextlib.nullcontext()


def _gpu(tensor: Any) -> Any:
    return discovery.find(f"cuda:{tensor.device.index}")
