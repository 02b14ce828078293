"""PyTorch's tensors and other DLPack arrays, seen as NumPy or CuPy arrays over the same memory.

No such library is imported here. PyTorch allocates its own results, and lends us its stream. Any
other is handed a result of ours, and DLPack orders its stream with CuPy's.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opkernels._backends.host import aligned_empty
from opkernels._core import dtypes, limits
from opkernels._core.dtypes import BFLOAT16, DType
from opkernels._core.maps import TO_NHWC
from opkernels._core.tensor import Array, Shape
from opkernels._runtime import discovery

_TORCH_TYPES = {f"torch.{each}": each for each in (*map(dtypes.of, "?bBhHiIqQefdFD"), BFLOAT16)}
_ON_HOST, _ON_CUDA = (1, 3), (2, 13)  # DLPack's kinds of device, with pinned and managed memory
_OURS = ("numpy", "ndarray"), ("cupy", "ndarray"), ("pyopencl.array", "Array")
_NO_STREAM = contextlib.nullcontext()


class _Kinds(dict[type, str]):
    """By the type of an array: "tensor", "dlpack", or nothing for one that is not foreign."""

    def __missing__(self, kind: type) -> str:
        def is_from(module: str, name: str) -> bool:
            return issubclass(kind, getattr(sys.modules.get(module), name, ()))

        foreign = hasattr(kind, "__dlpack__") and not any(is_from(*place) for place in _OURS)
        found = "tensor" if is_from("torch", "Tensor") else "dlpack" * foreign
        return self.setdefault(kind, found) if len(self) < 256 else found


_KINDS = _Kinds()


def is_tensor(array: object) -> bool:
    return _KINDS[type(array)] == "tensor"


def among(*arrays: object) -> bool:
    """Whether any of them is foreign."""
    return any(map(_KINDS.__getitem__, map(type, arrays)))


def is_channels_last(array: Array) -> bool:
    """Whether an array with axes NCHW lies in memory as NHWC, and not as both."""
    if array.ndim != 4 or array.flags.c_contiguous:
        return False
    return bool(array.transpose(TO_NHWC).flags.c_contiguous)


def permuted(array: Array, axes: Shape) -> Array:
    return array.permute(axes) if is_tensor(array) else array.transpose(axes)


def dtype_of(dtype: Any) -> DType:
    """Return the DType for a name, or for a dtype of NumPy or PyTorch."""
    torch = sys.modules.get("torch")
    try:
        if dtype is None:
            raise TypeError  # NumPy would read it as float64
        if torch and isinstance(dtype, torch.dtype):
            return _TORCH_TYPES[str(dtype)]
        return dtypes.of(np.dtype(dtype))
    except (KeyError, TypeError):
        raise TypeError(f"dtype must be one of NumPy's, such as float32, not {dtype!r}") from None


def view(array: Any, argument: str) -> Array:
    """Anything that is not foreign is returned as it is."""
    if not (kind := _KINDS[type(array)]):
        return array
    if kind == "tensor":
        return _view_tensor(array, argument)
    try:
        gpu = _gpu(array)
        if gpu:
            return gpu.from_dlpack(array)
        return np.asarray(array) if _is_bfloat16(array) else np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(
            f"{argument}, a {type(array).__name__}, cannot be had through DLPack: {error}"
        ) from error


def _is_bfloat16(array: Any) -> bool:
    """NumPy's DLPack lacks this dtype, so such arrays go by NumPy's own protocol, as JAX's can."""
    return getattr(array, "dtype", None) is BFLOAT16.numpy


def _view_tensor(tensor: Any, argument: str) -> Array:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{argument} requires gradients, which opkernels does not compute:"
            f" pass {argument}.detach(), or call under torch.no_grad()"
        )
    if (dtype := _as_numpys(tensor.dtype)) is None:
        raise TypeError(f"{argument} has {tensor.dtype}, which NumPy lacks: use {argument}.float()")
    if sys.modules["torch"].jit.is_tracing():
        raise ValueError("torch.jit.trace cannot record opkernels, and its trace would be wrong")
    if tensor.is_neg():
        raise TypeError(f"{argument} is negated lazily: use {argument}.resolve_neg()")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"{argument} must be on the CPU or a CUDA device, not on {tensor.device}")
    try:
        if tensor.is_cpu:
            plain = tensor.detach() if tensor.requires_grad else tensor
            if dtype is BFLOAT16.numpy:
                return plain.view(sys.modules["torch"].int16).numpy().view(dtype)
            return plain.numpy()
        strides = tuple([step * dtype.itemsize for step in tensor.stride()])
        address = tensor.data_ptr()
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"{argument} must be a tensor with memory of its own: {error}") from None
    return _gpu(tensor).borrow(tensor, address, tuple(tensor.shape), dtype, strides)


def note_written(*arrays: Array) -> None:
    """So that PyTorch knows if a tensor that it kept for a gradient has changed."""
    for array in arrays:
        if is_tensor(array) and not array.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(array)


@functools.cache
def _as_numpys(dtype: Any) -> np.dtype | None:
    return _TORCH_TYPES[str(dtype)].numpy if str(dtype) in _TORCH_TYPES else None


@functools.cache
def _as_torchs(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def empty(shape: Shape, strides: Shape, dtype: DType, like: Any) -> Array:
    """Allocate a result that is to be `handed_over`. Only a tensor may have unusual `strides`."""
    if is_tensor(like):
        return _new_tensor(shape, strides, dtype, like)
    if not (gpu := _gpu(like)):
        return aligned_empty(shape, dtype.numpy)  # or JAX would copy it
    with gpu.selected():
        return gpu.empty(shape, dtype.numpy)


def _new_tensor(shape: Shape, strides: Shape, dtype: DType, like: Any) -> Any:
    if (size := math.prod(shape) * dtype.itemsize) >= limits.LARGE and like.is_cpu:
        limits.check_room(size, f"a result of shape {shape}")
    try:
        return like.new_empty_strided(shape, strides, dtype=_as_torchs(dtype))
    except sys.modules["torch"].cuda.OutOfMemoryError as error:
        raise MemoryError(f"a result of shape {shape} does not fit: {error}") from None


def handed_over(result: Array, like: Any) -> Array:
    """As the kind of array that `like` is. A library with no `from_dlpack` gets it as it is."""
    if is_tensor(like) or not among(like):
        return result
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules.get(type(like).__module__.partition(".")[0])
    importer = "asarray" if type(result) is np.ndarray and _is_bfloat16(result) else "from_dlpack"
    return getattr(library, importer)(result) if hasattr(library, importer) else result


def current_stream(*arrays: Array) -> contextlib.AbstractContextManager[object]:
    """The context in which work on these arrays is ordered with their library's."""
    stream, lent = None, []
    for array in arrays:
        if (kind := _KINDS[type(array)]) and (gpu := _gpu(array)):
            if kind == "dlpack":
                lent.append(array)
            elif stream is None:
                stream = gpu.on_stream(_stream_finder()(gpu.index))
    stream = stream or _NO_STREAM
    return _holding(lent, stream) if lent else stream


@functools.cache
def _stream_finder() -> Callable[[int], int]:
    """PyTorch's private one gives the handle, with no Stream object made round it."""
    torch = sys.modules["torch"]
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return quick or (lambda index: torch.cuda.current_stream(index).cuda_stream)


@contextlib.contextmanager
def _holding(lent: list[Any], stream: contextlib.AbstractContextManager[object]) -> Iterator[None]:
    """Their library does not know that our stream still reads them."""
    with stream:
        try:
            yield
        finally:
            _gpu(lent[0]).hold(lent)


def _gpu(array: Any) -> Any:
    """The CUDA device that holds it, or None for the host."""
    if is_tensor(array):
        return _card(array.get_device()) if array.is_cuda else None
    try:
        kind, index = array.__dlpack_device__()
    except (AttributeError, TypeError):
        raise TypeError(f"a {type(array).__name__} has no memory, as under jax.jit") from None
    if kind not in (*_ON_HOST, *_ON_CUDA):
        raise TypeError(f"a DLPack array must be on the CPU or a CUDA device, not on {kind!r}")
    return _card(index) if kind in _ON_CUDA else None


@functools.cache
def _card(index: int) -> Any:
    return discovery.find(f"cuda:{index}")
