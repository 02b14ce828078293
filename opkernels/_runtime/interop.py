"""This module views PyTorch tensors and other DLPack arrays as NumPy or CuPy arrays, zero-copy.

Such arrays are called foreign, and their libraries are never imported here. PyTorch allocates the
results for its tensors, and kernels run on its current stream. For any other library, opkernels
allocates the result and exports it, and DLPack synchronises that library's stream with CuPy's.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opkernels._backends.cpu import abi
from opkernels._backends.host import aligned_empty
from opkernels._core import dtypes, limits
from opkernels._core.dtypes import BFLOAT16, DType
from opkernels._core.maps import to_channels_last
from opkernels._core.tensor import Array, Shape
from opkernels._runtime import discovery, dlpack, tracers

_TORCH_TYPES = {f"torch.{each}": each for each in (*map(dtypes.of, "?bBhHiIqQefdFD"), BFLOAT16)}
_ON_HOST, _ON_CUDA = (1, 3), (2, 13)  # DLPack device types, including pinned and managed memory
_NATIVE_TYPES = ("numpy", "ndarray"), ("cupy", "ndarray"), ("pyopencl.array", "Array")
_NO_STREAM = contextlib.nullcontext()


class _Kinds(dict[type, str]):
    """This cache maps an array type to "tensor", "dlpack", or "" if the type is not foreign."""

    def __missing__(self, kind: type) -> str:
        def is_from(module: str, name: str) -> bool:
            return issubclass(kind, getattr(sys.modules.get(module), name, ()))

        foreign = hasattr(kind, "__dlpack__") and not any(
            is_from(*place) for place in _NATIVE_TYPES
        )
        found = "tensor" if is_from("torch", "Tensor") else "dlpack" * foreign
        return self.setdefault(kind, found) if len(self) < 256 else found


_KINDS = _Kinds()


def is_tensor(array: object) -> bool:
    return _KINDS[type(array)] == "tensor"


def any_foreign(*arrays: object) -> bool:
    """Return whether any of the arrays is foreign."""
    return any(map(_KINDS.__getitem__, map(type, arrays)))


def is_channels_last(array: Array) -> bool:
    """Return whether an array with axes such as NCHW is contiguous only as channels-last."""
    if not 3 <= array.ndim <= 5 or array.flags.c_contiguous:
        return False
    return bool(array.transpose(to_channels_last(array.ndim)).flags.c_contiguous)


def forms(tensors: Sequence[Any]) -> tuple[Any, ...] | None:
    """Return what a plan depends on, or None if a tensor has no strides or its sizes no hash."""
    try:
        hash(found := tuple([(t.shape, t.stride(), t.dtype, t.device) for t in tensors]))
    except (RuntimeError, TypeError):
        return None
    return found


def address(array: Array) -> int:
    return array.data_ptr() if is_tensor(array) else abi.address(array)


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
        return dtypes.of(dtype if isinstance(dtype, str) else np.dtype(dtype))
    except (KeyError, TypeError):
        raise TypeError(f"dtype must be bfloat16 or one of NumPy's, not {dtype!r}") from None


def view(array: Any, argument: str) -> Array:
    """Return a NumPy or CuPy view of a foreign array. Anything else is returned unchanged."""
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
            f"{argument}, a {type(array).__name__}, cannot be imported through DLPack: {error}"
        ) from error


def _is_bfloat16(array: Any) -> bool:
    """Return whether an array has dtype bfloat16, which NumPy's DLPack support lacks.

    Such arrays are exchanged through NumPy's own array protocol instead, which JAX supports.
    """
    return dtypes.is_bfloat16(getattr(array, "dtype", None))


def detached(array: Any, argument: str) -> Any:
    """Return a tensor without its gradients, unless a tracer follows it, or else `array` itself."""
    if not is_tensor(array):
        return array
    tracers.check(array, argument)
    return array.detach()


def _view_tensor(tensor: Any, argument: str) -> Array:
    tracers.check(tensor, argument)
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{argument} requires gradients, which only functional's convolutions compute:"
            f" pass {argument}.detach(), or call under torch.no_grad()"
        )
    if (dtype := _numpy_dtype(tensor.dtype)) is None:
        raise TypeError(f"{argument} has {tensor.dtype}, which NumPy lacks: use {argument}.float()")
    if tensor.is_neg():
        raise TypeError(f"{argument} is negated lazily: use {argument}.resolve_neg()")
    if tensor.is_conj():
        raise TypeError(f"{argument} is conjugated lazily: use {argument}.resolve_conj()")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"{argument} must be on the CPU or a CUDA device, not on {tensor.device}")
    try:
        strides = tuple([step * dtype.itemsize for step in tensor.stride()])
        shape, address = tuple(tensor.shape), tensor.data_ptr()
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"{argument} must be a tensor with memory of its own: {error}") from None
    if not address and all(shape):
        raise TypeError(f"{argument} must be a tensor with memory of its own")
    if tensor.is_cuda:
        return _gpu(tensor).borrow(tensor, address, shape, dtype, strides)
    if not address:
        return np.empty(shape, dtype)
    return np.asarray(_Borrowed(tensor, address, shape, dtype.itemsize, strides)).view(dtype)


class _Borrowed:
    """This lends a tensor's memory to NumPy. `Tensor.numpy` would forbid ever resizing it."""

    def __init__(self, tensor: Any, address: int, shape: Shape, size: int, strides: Shape) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3, "data": (address, False), "shape": shape, "typestr": f"V{size}",
            "strides": strides,
        }  # fmt: skip


def forbid_resizing(array: Any) -> None:
    """Forbid resizing a CPU tensor, before the caller is given a lasting view of its memory."""
    if is_tensor(array) and array.is_cpu:
        torch = sys.modules["torch"]
        torch.empty(0, dtype=torch.uint8).set_(array.untyped_storage()).numpy()


def note_written(*arrays: Array) -> None:
    """Refuse a read-only DLPack array, and bump each tensor's version.

    Autograd then notices if a tensor that it saved was overwritten.
    """
    for array in arrays:
        if is_tensor(array) and not array.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(array)
        elif _KINDS[type(array)] == "dlpack" and _gpu(array) and not dlpack.is_writable(array):
            raise ValueError("out must be writable, but it is read-only")


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype | None:
    return _TORCH_TYPES[str(dtype)].numpy if str(dtype) in _TORCH_TYPES else None


@functools.cache
def _torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def empty(shape: Shape, strides: Shape, dtype: DType, like: Any) -> Array:
    """Allocate a result to pass to `export_like`. `strides` applies only to PyTorch tensors."""
    if is_tensor(like):
        return _new_tensor(shape, strides, dtype, like)
    if not (gpu := _gpu(like)):
        return aligned_empty(shape, dtype.numpy)  # JAX would copy an unaligned array.
    with gpu.selected():
        return gpu.empty(shape, dtype.numpy)


def _new_tensor(shape: Shape, strides: Shape, dtype: DType, like: Any) -> Any:
    if (size := math.prod(shape) * dtype.itemsize) >= limits.LARGE and like.is_cpu:
        limits.check_room(size, f"a result of shape {shape}")
    try:
        return like.new_empty_strided(shape, strides, dtype=_torch_dtype(dtype))
    except sys.modules["torch"].cuda.OutOfMemoryError as error:
        raise MemoryError(f"a result of shape {shape} does not fit: {error}") from None


def export_like(result: Array, like: Any) -> Array:
    """Convert `result` to the same kind of array as `like`.

    If that library has no `from_dlpack`, the result is returned unchanged.
    """
    if is_tensor(like) or not any_foreign(like):
        return result
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules.get(type(like).__module__.partition(".")[0])
    importer = "asarray" if type(result) is np.ndarray and _is_bfloat16(result) else "from_dlpack"
    return getattr(library, importer)(result) if hasattr(library, importer) else result


def current_stream(*arrays: Array) -> contextlib.AbstractContextManager[object]:
    """Return a context in which launches on these arrays are ordered with their library's work."""
    stream, lent = None, []
    for array in arrays:
        if (kind := _KINDS[type(array)]) and (gpu := _gpu(array)):
            if kind == "dlpack":
                lent.append(array)
            elif stream is None:
                stream = _pytorchs_stream(gpu, array)
    stream = stream or _NO_STREAM
    return _keeping_alive(lent, stream) if lent else stream


def _pytorchs_stream(gpu: Any, tensor: Any) -> contextlib.AbstractContextManager[object]:
    torch, handle = sys.modules["torch"], stream_handle(gpu.index)
    if handle and torch.cuda.is_current_stream_capturing():  # Stream 0 cannot be captured.
        allocate = functools.partial(torch.empty, dtype=torch.uint8, device=tensor.device)
        return gpu.capturing(handle, allocate)
    return gpu.on_stream(handle)


def stream_handle(index: int) -> int:
    return _stream_finder()(index)


@functools.cache
def _stream_finder() -> Callable[[int], int]:
    """Return a function from a device index to the handle of PyTorch's current stream.

    PyTorch's private function is preferred, because it does not construct a Stream object.
    """
    torch = sys.modules["torch"]
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return quick or (lambda index: torch.cuda.current_stream(index).cuda_stream)


@contextlib.contextmanager
def _keeping_alive(
    lent: list[Any], stream: contextlib.AbstractContextManager[object]
) -> Iterator[None]:
    """Enter `stream`, and keep the `lent` arrays alive until the block's launches have finished.

    The library that owns the arrays does not know that this stream is still reading them.
    """
    with stream:
        try:
            yield
        finally:
            _gpu(lent[0]).keep_alive(lent)


def _gpu(array: Any) -> Any:
    """Return the CUDA device that holds a foreign array, or None if it is on the host."""
    if is_tensor(array):
        return _cuda_device(array.get_device()) if array.is_cuda else None
    try:
        kind, index = array.__dlpack_device__()
    except (AttributeError, TypeError):
        raise TypeError(f"a {type(array).__name__} has no memory, as under jax.jit") from None
    if kind not in (*_ON_HOST, *_ON_CUDA):
        raise TypeError(f"a DLPack array must be on the CPU or a CUDA device, not on {kind!r}")
    return _cuda_device(index) if kind in _ON_CUDA else None


@functools.cache
def _cuda_device(index: int) -> Any:
    return discovery.find(f"cuda:{index}")
