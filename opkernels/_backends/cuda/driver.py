"""This module calls the CUDA driver for what CuPy lacks: dependent launch and TMA tensor maps."""

import contextlib
import ctypes
import functools
import itertools
import math
import operator
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any, NamedTuple

from opkernels._core.cache import BoundedCache
from opkernels._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8, DType
from opkernels._core.errors import DeviceError

_MAX_DYNAMIC_SHARED_SIZE = 8  # CUfunction_attribute
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6  # CUlaunchAttributeID
_ELEMENTS, _TFLOAT32 = {UINT8: 0, FLOAT16: 6, FLOAT32: 7, BFLOAT16: 9}, 11  # CUtensorMapDataType
_SWIZZLES, _L2_128B = {32: 1, 64: 2, 128: 3}, 2  # CUtensorMapSwizzle and L2promotion
_RELAXED = 2  # CUstreamCaptureMode
_ATTRIBUTE = struct.Struct("i4x3i52x")  # CUlaunchAttribute
_CONFIG = struct.Struct("7IPPI4x")  # CUlaunchConfig
_OneArgument = ctypes.c_char_p * 1


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        raise _failure(name, status)


def _failure(name: str, status: int) -> DeviceError:
    text = ctypes.c_char_p()
    _library().cuGetErrorString(status, byref(text))
    return DeviceError(f"{name} failed: {(text.value or b'unknown').decode()} ({status})")


def primary_context(index: int) -> c_void_p:
    """Return the device's primary context, which CuPy and PyTorch also use."""
    device, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


def push(context: c_void_p) -> None:
    _call("cuCtxPushCurrent_v2", context)


def pop() -> None:
    _call("cuCtxPopCurrent_v2", None)


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread allocate, and wait for other streams, while a graph is being captured."""
    mode = c_int(_RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


def load(cubin: bytes, name: str, shared_bytes: int) -> c_void_p:
    """Load a kernel into the current context, allowing `shared_bytes` of dynamic shared memory."""
    module, function = c_void_p(), c_void_p()
    _call("cuModuleLoadData", byref(module), cubin)
    _call("cuModuleGetFunction", byref(function), module, name.encode())
    if shared_bytes:
        _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE, shared_bytes)
    return function


def launcher(
    function: c_void_p, blocks: int, threads: int, shared_bytes: int,
    dependent: bool, cluster: int, stream: Callable[[], Any],
) -> Callable[[bytes], None]:  # fmt: skip
    """Return a function that launches a kernel, given the bytes of its one argument struct.

    A `dependent` kernel may start before the previous kernel ends.
    """
    wanted = [_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] * dependent
    wanted += [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1)] * (cluster > 1)
    attributes = ctypes.create_string_buffer(b"".join(wanted))
    start, configs = _library().cuLaunchKernelEx, BoundedCache[bytes](16)

    def configure(handle: int) -> bytes:
        grid = blocks, 1, 1, threads, 1, 1, shared_bytes
        return _CONFIG.pack(*grid, handle, ctypes.addressof(attributes), len(wanted))

    def launch(argument: bytes) -> None:
        handle = stream().ptr
        config = configs.get(handle) or configs.fetch(handle, lambda: configure(handle))
        if status := start(config, function, _OneArgument(argument), None):
            raise _failure("cuLaunchKernelEx", status)

    return launch


class Tensor(NamedTuple):
    """TMA reads a tensor whose first axis, the channels, is contiguous."""

    address: int
    dtype: DType
    shape: Sequence[int]
    pitch: int  # the bytes between pixels
    to_tf32: bool = False  # whether a copy rounds floats to TF32


def matrix_map(tensor: Tensor, row_bytes: int, pixels: int) -> bytes:
    """Return the TMA descriptor for swizzled copies of boxes from (C, pixels)."""
    box = (c_int * 2)(row_bytes // tensor.dtype.itemsize, pixels)
    return _tensor_map("cuTensorMapEncodeTiled", tensor, [box], (), row_bytes)


def im2col_map(
    tensor: Tensor, lower: Sequence[int], upper: Sequence[int], strides: Sequence[int],
    row_bytes: int, pixels: int,
) -> bytes:  # fmt: skip
    """Return the TMA descriptor for swizzled im2col copies from (C, W, H, N) or (C, W, H, D, N).

    A copy takes `row_bytes` of channels at each of `pixels` window origins. The origins lie
    `strides` apart, between the corners `lower` and `upper`. Those three start with W.
    """
    box = (c_int * 3)(*lower), (c_int * 3)(*upper), row_bytes // tensor.dtype.itemsize, pixels
    return _tensor_map("cuTensorMapEncodeIm2col", tensor, box, strides, row_bytes)


def _tensor_map(
    encoder: str, tensor: Tensor, box: Sequence[Any], strides: Sequence[int], row_bytes: int
) -> bytes:
    address, dtype, shape, pitch, to_tf32 = tensor
    pitches = itertools.accumulate(shape[1:-1], operator.mul, initial=pitch)
    raw = ctypes.create_string_buffer(128 + 64)
    aligned = -(-ctypes.addressof(raw) // 64) * 64
    _call(
        encoder, c_void_p(aligned), _TFLOAT32 if to_tf32 else _ELEMENTS[dtype], len(shape),
        c_void_p(address), (c_uint64 * 5)(*shape), (c_uint64 * 4)(*pitches), *box,
        (c_int * 5)(1, *strides, 1), 0, _SWIZZLES[row_bytes], _L2_128B, 0,
    )  # fmt: skip
    if dtype.itemsize * math.prod(shape) < 128 << 10 and _version() <= 13010:
        # These drivers set a bit that makes copies from a small tensor fault.
        c_uint64.from_address(aligned + 8).value &= ~(1 << 21)
    return ctypes.string_at(aligned, 128)


@functools.cache
def _version() -> int:
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value
