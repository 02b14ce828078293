"""PyTorch's tensors and other DLPack arrays, seen as NumPy or CuPy arrays over the same memory.

No such library is imported here. PyTorch allocates its own results, and lends us its stream. Any
other is handed a result of ours, and DLPack orders its stream with CuPy's.
"""

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from opkernels.runtime import discovery, limits
from opkernels.runtime.device import Array, Shape
from opkernels.runtime.host import aligned_empty

# By name, since other packages teach NumPy types such as bfloat16 that PyTorch cannot hand over.
_TORCH_TYPES = {f"torch.{np.dtype(code).name}": code for code in "?bBhHiIqQefdFD"}
_ON_HOST, _ON_CUDA = (1, 3), (2, 13)  # DLPack's kinds of device, with pinned and managed memory
_OURS = ("cupy", "ndarray"), ("pyopencl.array", "Array")
_NO_STREAM = contextlib.nullcontext()


def is_tensor(array: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(array, torch.Tensor)


def among(*arrays: object) -> bool:
    """Whether any of them is foreign."""
    for array in arrays:
        if array is not None and not isinstance(array, np.ndarray) and hasattr(array, "__dlpack__"):
            ours = (getattr(sys.modules.get(module), name, ()) for module, name in _OURS)
            if is_tensor(array) or not isinstance(array, tuple(ours)):
                return True
    return False


def is_channels_last(array: Array) -> bool:
    """Whether an array with axes NCHW lies in memory as NHWC, and not as both."""
    if array.ndim != 4 or array.flags.c_contiguous:
        return False
    return bool(array.transpose((0, 2, 3, 1)).flags.c_contiguous)


def permuted(array: Array, axes: Shape) -> Array:
    return array.permute(axes) if is_tensor(array) else array.transpose(axes)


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


def view(array: Any, argument: str) -> Array:
    """Anything that is not foreign is returned as it is."""
    if not among(array):
        return array
    if is_tensor(array):
        return _view_tensor(array, argument)
    try:
        gpu = _gpu(array)
        return gpu.from_dlpack(array) if gpu else np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(
            f"{argument}, a {type(array).__name__}, cannot be had through DLPack: {error}"
        ) from error


def _view_tensor(tensor: Any, argument: str) -> Array:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{argument} requires gradients, which opkernels does not compute:"
            f" pass {argument}.detach(), or call under torch.no_grad()"
        )
    if (code := _TORCH_TYPES.get(str(tensor.dtype))) is None:
        raise TypeError(f"{argument} has {tensor.dtype}, which NumPy lacks: use {argument}.float()")
    if tensor.is_cpu:
        return (tensor.detach() if tensor.requires_grad else tensor).numpy()
    if not tensor.is_cuda:
        raise TypeError(f"{argument} must be on the CPU or a CUDA device, not on {tensor.device}")
    dtype = np.dtype(code)
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    return _gpu(tensor).borrow(tensor, tensor.data_ptr(), tuple(tensor.shape), dtype, strides)


def empty(shape: Shape, dtype: np.dtype, like: Any) -> Array:
    """Room for a result that is to be `handed_over`."""
    gpu = _gpu(like)
    if not is_tensor(like):
        if not gpu:
            return aligned_empty(shape, dtype)  # or JAX would copy it
        with gpu.selected():
            return gpu.empty(shape, dtype)
    torch = sys.modules["torch"]
    if not gpu:
        limits.check_room(math.prod(shape) * dtype.itemsize, f"a result of shape {shape}")
    try:
        return like.new_empty(shape, dtype=getattr(torch, dtype.name))
    except torch.cuda.OutOfMemoryError as error:
        raise MemoryError(f"a result of shape {shape} does not fit: {error}") from None


def handed_over(result: Array, like: Any) -> Array:
    """As the kind of array that `like` is. A library with no `from_dlpack` gets it as it is."""
    if is_tensor(like) or not among(like):
        return result
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules.get(type(like).__module__.partition(".")[0])
    return library.from_dlpack(result) if hasattr(library, "from_dlpack") else result


def current_stream(*arrays: Array) -> contextlib.AbstractContextManager[object]:
    """The context in which work on these arrays is ordered with their library's."""
    on_gpus = [array for array in arrays if among(array) and _gpu(array)]
    return _ordered(on_gpus) if on_gpus else _NO_STREAM


@contextlib.contextmanager
def _ordered(arrays: list[Any]) -> Iterator[None]:
    tensor = next(filter(is_tensor, arrays), None)
    lent = [array for array in arrays if not is_tensor(array)]
    stream = _NO_STREAM
    if tensor is not None:
        handle = sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream
        stream = _gpu(tensor).on_stream(handle)
    with stream:
        yield
        if lent:  # their library does not know that our stream still reads them
            _gpu(lent[0]).hold(lent)


def _gpu(array: Any) -> Any:
    """The CUDA device that holds it, or None for the host."""
    if is_tensor(array):
        return discovery.find(f"cuda:{array.device.index}") if array.is_cuda else None
    kind, index = array.__dlpack_device__()
    if kind not in (*_ON_HOST, *_ON_CUDA):
        raise TypeError(f"a DLPack array must be on the CPU or a CUDA device, not on {kind!r}")
    return discovery.find(f"cuda:{index}") if kind in _ON_CUDA else None
