"""This module caches layers for weights that are passed with each call and may change in between.

Weights on the host are compared with the copy that was packed. Weights on a device are repacked
there on every call, because inspecting them would make the host wait for the device.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from opkernels import conv_transpose, elementwise
from opkernels._core import dtypes
from opkernels._core.cache import BoundedCache
from opkernels._core.device import Accelerator, Device
from opkernels._core.dtypes import ALL_FLOATS, BFLOAT16, FLOAT16, FLOATS, UINT8
from opkernels._core.errors import UnsupportedError
from opkernels._core.maps import is_channels_last
from opkernels._core.param import BorrowedWeights, one_of
from opkernels._core.tensor import Array
from opkernels._kernels.conv.param import GuardedParam, Param, floats
from opkernels._runtime import discovery, interop
from opkernels._runtime.arrays import move
from opkernels.conv2d import choice
from opkernels.functional import _resident

# These limit the cache: its layers, their weights, and their plans with the packed weights.
LAYERS_KEPT, BYTES_KEPT, PACKED_BYTES_KEPT = 128, 128 << 20, 384 << 20
SAMPLES = 32  # the most weights that are sampled for a layer's cache key
Settings = dict[str, Any]


class Kind(NamedTuple):
    """A kind says which operator a layer runs, and whether its filters are flipped first."""

    transposed: bool = False
    flipped: bool = False
    method: str | None = None

    def preferring(self, method: str | None) -> "Kind":
        """Return this kind with a hint for its algorithm. A transposed layer has only one."""
        one_of("method", method, (None, *choice.METHODS))
        return self if method is None or self.transposed else self._replace(method=method)

    def param(self, weight: np.ndarray, bias: np.ndarray | None, settings: Settings) -> Any:
        oriented = BorrowedWeights(weight[..., ::-1, ::-1] if self.flipped else weight)
        if self.transposed:
            return conv_transpose.Param(oriented, bias, **settings)
        return (Param if self.method == "fft" else GuardedParam)(oriented, bias, **settings)

    def run(self, x: Array, param: Any, device: str | None) -> Array:
        if self.transposed:
            return conv_transpose.op(x, param, device)
        return choice.BY_METHOD[self.method].plan_for(x, param, device)._run(x, None, None)


CONVOLUTION, FLIPPED, TRANSPOSED = Kind(), Kind(flipped=True), Kind(transposed=True)
_ON_HOST = np.ndarray, np.generic, memoryview
_ADD = elementwise.Param("add")
_cast = functools.cache(lambda dtype: elementwise.Param(dtype=dtype))


class _CacheEntry(NamedTuple):
    layer: Any
    size: int
    content: bytearray | None = None


_kept: BoundedCache[_CacheEntry] = BoundedCache(LAYERS_KEPT)
_captured: set[Any] = set()  # CUDA graphs point into these layers, so they are never freed.


def run(
    kind: Kind, x: Array, weight: Array, bias: Array, settings: Settings, device: str | None
) -> Array:
    """Run the layer on `x`. Call this inside `interop.current_stream` of the three arrays."""
    weight, bias = interop.view(weight, "weight"), interop.view(bias, "bias")
    if _is_on_device(weight) and kind.method in _resident.OPERATORS:
        home, seen = discovery.home(weight, "weight"), interop.view(x, "input")
        together = discovery.home(seen, "input") is home and home.same_context(weight, seen)
        # Only these layers have kernels that pack on a device. The others wait for their weights.
        packs = seen.dtype != np.float64 and not (kind.transposed and seen.ndim > 4)
        if (
            packs
            and together
            and isinstance(home, Accelerator)
            and device in (None, home.kind, home.name)
        ):
            with home.selected():
                if kind.transposed and seen.dtype.itemsize == 2:
                    return _transposed_in_float32(x, seen, weight, bias, settings, home)
                return _on_device(kind, x, seen, weight, bias, settings, home)
    param = _host_param(kind, weight, bias, settings)
    before, y = param._usage.bytes, kind.run(x, param, device)
    if param._usage.bytes != before:
        _trim(param)
    if param._usage.pinned and discovery.home(interop.view(x, "input"), "input").is_capturing():
        _captured.add(param)
    return y


def _is_on_device(array: Array) -> bool:
    return not isinstance(array, _ON_HOST) and hasattr(array, "strides")


def _host_param(kind: Kind, weight: Array, bias: Array, settings: Settings) -> Any:
    plain = type(weight) is np.ndarray and dtypes.of(weight.dtype) in ALL_FLOATS
    weight = np.asarray(weight, order="C") if plain else floats("weight", weight)
    bias = None if bias is None else floats("bias", bias)
    flat = dtypes.as_storage(weight.reshape(-1))
    sample = flat[:: flat.size // SAMPLES + 1].tobytes()
    biases = bias is None or (bias.shape, bias.dtype, bias.tobytes())
    # The key holds the settings' repr, so that an invalid 1.0 does not hit the entry for 1.
    key = kind, repr(settings), weight.shape, weight.dtype, sample, biases
    if (kept := _kept.get(key)) and kept.content == flat.data:  # This comparison is a memcmp.
        return kept.layer
    content = bytearray(flat.data)
    param = kind.param(np.ndarray(weight.shape, weight.dtype, content), bias, settings)
    _kept.pop(key, None)
    _keep(key, lambda: _CacheEntry(param, len(content), content))
    return param


def _keep(key: Hashable, make: Callable[[], _CacheEntry]) -> Any:
    if (kept := _kept.get(key)) is None:
        kept = _kept.fetch(key, make)
        _trim(kept.layer)
    return kept.layer


def _trim(current: Any) -> None:
    """Evict the oldest layers, but not the current one, until the rest fit the limits."""
    weights = packed = 0
    for key, (layer, size, _) in reversed(_kept.copy().items()):
        weights, packed = weights + size, packed + layer._usage.bytes
        if (weights > BYTES_KEPT or packed > PACKED_BYTES_KEPT) and layer is not current:
            _kept.pop(key, None)


def _on_device(
    kind: Kind,
    x: Array,
    seen: Array,
    weight: Array,
    bias: Array,
    settings: Settings,
    device: Accelerator,
) -> Array:
    weight = _packable("weight", weight, device, seen)
    bias = None if bias is None else _packable("bias", bias, device, seen)
    channels_last, shapes = (
        not weight.flags.c_contiguous,
        (weight.shape, bias is None or bias.shape),
    )

    def make() -> _CacheEntry:
        if weight.size >= _resident.MAX_WEIGHTS:
            raise UnsupportedError(
                f"weights on a device must be fewer than {_resident.MAX_WEIGHTS}"
            )
        places = np.arange(weight.size, dtype=np.int32)
        places = np.ndarray(weight.shape, np.int32, places, 0, _int32_strides(weight))
        param = kind.param(places, None if bias is None else np.zeros(bias.shape), settings)
        param = param._replace(bias=None) if kind.transposed else param
        return _CacheEntry(_resident.Resident(param, device, seen, kind.method), 0)

    layer = _keep(
        (kind, repr(settings), device, device.stream(seen), seen.dtype, shapes, channels_last), make
    )
    before, y = layer._usage.bytes, layer(x, seen, weight, bias)
    if layer._usage.bytes != before:
        _trim(layer)
    if device.is_capturing():
        _captured.add(layer)
    if not kind.transposed or bias is None:
        return y
    spatial = () if is_channels_last(settings["layout"]) else (None,) * (seen.ndim - 2)
    return elementwise.op((y, bias[:, *spatial]), _ADD)


def _transposed_in_float32(
    x: Array, seen: Array, weight: Array, bias: Array, settings: Settings, device: Accelerator
) -> Array:
    """Run a 16-bit transposed layer. Its products and its bias are added before any rounding."""
    rounding, weight = _cast(seen.dtype.name), _packable("weight", weight, device, seen)
    weight = weight if weight.dtype == seen.dtype else elementwise.op(weight, rounding)
    x = elementwise.op(x, _cast("float32"))
    y = _on_device(TRANSPOSED, x, interop.view(x, "input"), weight, bias, settings, device)
    return elementwise.op(y, rounding)


def _int32_strides(array: Array) -> tuple[int, ...] | None:
    """Return the array's strides scaled to 4-byte elements, or None if it is C-contiguous."""
    if array.flags.c_contiguous:
        return None
    return tuple(4 * step // array.dtype.itemsize for step in array.strides)


def _packable(name: str, array: Array, device: Device, like: Array) -> Array:
    """Return `array` on the device, with a dtype in FLOATS, and contiguous or channels-last."""
    array = array if _is_on_device(array) else floats(name, array).astype(np.float32)
    array = move(array, discovery.home(array, name), device, like)
    if dtypes.of(array.dtype).kind not in "fiu" or array.dtype.itemsize == 1:
        raise TypeError(f"{name} must be an array of floats, not of {array.dtype}")
    if dtypes.of(array.dtype) not in FLOATS:
        return as_float32(array, device, like)
    dense = array.flags.c_contiguous or interop.is_channels_last(array)
    return array if dense else device.dense_copy(array, like)


def as_float32(array: Array, device: Device, like: Array) -> Array:
    """Return a dense float32 copy of a device array.

    PyOpenCL casts only dense arrays that have a queue, and cannot cast bool or 16-bit floats.
    """
    with device.selected():
        dense = device.dense_copy(array, like)
        if dtypes.of(dense.dtype) in ("bool", UINT8, FLOAT16, BFLOAT16):
            dense = dense.view(np.uint8) if dense.dtype == bool else dense
            return elementwise.op(dense, _cast("float32"))
        return dense.astype(np.float32)
