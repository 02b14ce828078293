"""The few calls into the CUDA driver that CuPy does not offer: dependent launch and tensor maps."""

import ctypes
import functools
import struct
import sys
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from opkernels.runtime.errors import DeviceError

_MAX_DYNAMIC_SHARED_SIZE = 8  # CUfunction_attribute
_FLOAT16, _SWIZZLE_128B, _L2_128B = 6, 3, 2  # CUtensorMapDataType, Swizzle and L2promotion
# A CUlaunchAttribute that sets PROGRAMMATIC_STREAM_SERIALIZATION
_DEPENDENT = ctypes.create_string_buffer(struct.pack("i4xi60x", 6, 1))
_CONFIG = struct.Struct("7IPPI4x")  # CUlaunchConfig
_OneArgument = ctypes.c_char_p * 1


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise DeviceError(f"{name} failed: {(text.value or b'unknown').decode()} ({status})")


def primary_context(index: int) -> c_void_p:
    """The context that CuPy and PyTorch use."""
    device, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


def push(context: c_void_p) -> None:
    _call("cuCtxPushCurrent_v2", context)


def pop() -> None:
    _call("cuCtxPopCurrent_v2", None)


def load(cubin: bytes, name: str, shared_bytes: int) -> c_void_p:
    """A kernel of the current context, which may use up to `shared_bytes` of dynamic memory."""
    module, function = c_void_p(), c_void_p()
    _call("cuModuleLoadData", byref(module), cubin)
    _call("cuModuleGetFunction", byref(function), module, name.encode())
    if shared_bytes:
        _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE, shared_bytes)
    return function


def launch(
    function: c_void_p, blocks: int, threads: int, shared_bytes: int,
    dependent: bool, stream: int, argument: bytes,
) -> None:  # fmt: skip
    """Every kernel takes one struct. A `dependent` one may start before its predecessor ends."""
    attributes = ctypes.addressof(_DEPENDENT)
    config = _CONFIG.pack(blocks, 1, 1, threads, 1, 1, shared_bytes, stream, attributes, dependent)
    _call("cuLaunchKernelEx", config, function, _OneArgument(argument), None)


def im2col_map(
    address: int, shape: Sequence[int], lower: Sequence[int], upper: Sequence[int],
    strides: Sequence[int], channels: int, pixels: int,
) -> bytes:  # fmt: skip
    """The TMA descriptor of a dense float16 (C, W, H, N) tensor, with the 128-byte swizzle.

    A copy takes `channels` of `pixels` window origins, which lie between the corners `lower` and
    `upper`, `strides` apart. All pairs are (W, H).
    """
    c, w, h, n = shape
    raw = ctypes.create_string_buffer(128 + 64)
    aligned = -(-ctypes.addressof(raw) // 64) * 64
    _call(
        "cuTensorMapEncodeIm2col", c_void_p(aligned), _FLOAT16, 4, c_void_p(address),
        (c_uint64 * 4)(*shape), (c_uint64 * 3)(2 * c, 2 * c * w, 2 * c * w * h),
        (c_int * 2)(*lower), (c_int * 2)(*upper), channels, pixels, (c_int * 4)(1, *strides, 1),
        0, _SWIZZLE_128B, _L2_128B, 0,
    )  # fmt: skip
    if 2 * c * w * h * n < 128 << 10 and _version() <= 13010:
        # These drivers set a bit that makes im2col copies from a small tensor fault.
        c_uint64.from_address(aligned + 8).value &= ~(1 << 21)
    return ctypes.string_at(aligned, 128)


@functools.cache
def _version() -> int:
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value
