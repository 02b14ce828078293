"""This module caches layers for weights that are passed with each call and may change in between.

Live weights are packed at every call, where they are. On a device they always are, because
inspecting them would make the host wait. On the CPU, if it is quicker, they are instead compared
with a copy that was packed earlier.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from opkernels import conv_grad_input, conv_transpose, elementwise
from opkernels._backends.host import CPU
from opkernels._core import dtypes
from opkernels._core.cache import BoundedCache
from opkernels._core.device import Device
from opkernels._core.dtypes import ALL_FLOATS, BFLOAT16, FLOAT16, UINT8
from opkernels._core.maps import to_channels_last
from opkernels._core.param import BorrowedWeights, one_of
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.conv.param import GuardedParam, Param, floats
from opkernels._runtime import discovery, interop
from opkernels._runtime.arrays import move
from opkernels._runtime.plan import Plan
from opkernels.conv2d import choice
from opkernels.functional import _live

# These limit the cache: its layers, their weights, and their plans with the packed weights.
LAYERS_KEPT, BYTES_KEPT, PACKED_BYTES_KEPT = 512, 128 << 20, 384 << 20
SAMPLES = 32  # the most weights that are sampled for a layer's cache key
Settings = dict[str, Any]


class Kind(NamedTuple):
    """A kind says which operator a layer runs, and whether its filters are flipped first."""

    operator: str = "convolution"
    flipped: bool = False
    method: str | None = None
    changes: bool = False  # If so, the weights are expected to change at every call.

    def preferring(self, method: str | None) -> "Kind":
        """Return this kind with a hint for its algorithm, which only a convolution takes."""
        one_of("method", method, (None, *choice.METHODS))
        return self._replace(method=method) if method and self.operator == "convolution" else self

    def param(self, weight: np.ndarray, bias: np.ndarray | None, settings: Settings) -> Any:
        oriented = BorrowedWeights(weight[..., ::-1, ::-1] if self.flipped else weight)
        if self.operator == "convolution":
            return (Param if self.method == "fft" else GuardedParam)(oriented, bias, **settings)
        if self.operator == "transposed":
            return conv_transpose.Param(oriented, bias, **settings)
        bias = conv_transpose.Param(oriented, bias, groups=settings["groups"]).bias
        return conv_grad_input.Param(oriented, **settings)._replace(bias=bias)

    def run(self, x: Array, param: Any, device: str | None) -> Array:
        if self.operator != "convolution":
            return conv_transpose.op(x, param, device)
        return choice.BY_METHOD[self.method].plan_for(x, param, device)._run(x, None, None)


CONVOLUTION, FLIPPED = Kind(), Kind(flipped=True)
TRANSPOSED, INPUT_GRADIENT = Kind("transposed"), Kind("input gradient")
_ON_HOST = np.ndarray, np.generic, memoryview
_cast = functools.cache(lambda dtype: elementwise.Param(dtype=dtype))


class _CacheEntry(NamedTuple):
    layer: Any
    size: int
    content: bytearray | None = None


_kept: BoundedCache[_CacheEntry] = BoundedCache(LAYERS_KEPT)
_captured: set[Any] = set()  # CUDA graphs point into these layers, so they are never freed.
tensor_calls: BoundedCache[Any] = BoundedCache(4 * LAYERS_KEPT)  # These point into kept layers.


def run(
    kind: Kind, x: Array, weight: Array, bias: Array, settings: Settings, device: str | None
) -> tuple[Array, Plan | None, bool]:
    """Run the layer on `x`. Call this inside `interop.current_stream` of the three arrays.

    Return the result. If the weights are live, also return the plan, and whether that takes them
    with their second axis last.
    """
    seen, weight, bias = map(interop.view, (x, weight, bias), ("input", "weight", "bias"))
    home = discovery.home(seen, "input")
    if device in (None, home.kind, home.name) and _is_beside(weight, seen, home):
        with home.selected():
            operands = [_packable("weight", weight, home, seen)]
            operands += [] if bias is None else [_packable("bias", bias, home, seen)]
            if inputs_last := interop.is_channels_last(operands[0]):
                operands[0] = operands[0].transpose(to_channels_last(weight.ndim))
            layer = _live_layer(kind, operands, inputs_last, settings, home, seen)
            # A copy of large weights, with their transform, would push every other layer out.
            is_large = 4 * weight.nbytes > BYTES_KEPT
            before, must = layer._usage.bytes, kind.changes or home is not CPU or is_large
            if plan := layer.plan(TensorSpec.of(seen), kind.method, must):
                if layer._usage.bytes != before:
                    _trim(layer)
                note_capture(layer, x)
                return plan((x, *operands)), plan, inputs_last
    param = _host_param(kind, weight, bias, settings)
    before, y = param._usage.bytes, kind.run(x, param, device)
    if param._usage.bytes != before:
        _trim(param)
    note_capture(param, x)
    return y, None, False


def note_capture(layer: Any, x: Array) -> None:
    if discovery.home(interop.view(x, "input"), "input").is_capturing():
        _captured.add(layer)


def kept_param(key: Hashable, make: Callable[[], Any]) -> Any:
    return _keep(key, lambda: _CacheEntry(make(), 0))


def _is_beside(weight: Array, x: Array, home: Device) -> bool:
    if home is CPU:
        return type(weight) is np.ndarray and dtypes.of(weight.dtype) in ALL_FLOATS
    return (
        _is_on_device(weight)
        and discovery.home(weight, "weight") is home
        and home.same_context(weight, x)
    )


def _live_layer(
    kind: Kind, operands: list[Array], inputs_last: bool, settings: Settings, device: Device,
    x: Array,
) -> _live.Layer:  # fmt: skip
    specs = tuple(map(TensorSpec.of, operands))
    make = functools.partial(kind.param, settings=settings)
    key = kind, repr(settings), specs, inputs_last, device, device.stream(x), threading.get_ident()
    return kept_param(key, lambda: _live.Layer(make, specs, inputs_last, device, x))


def _is_on_device(array: Array) -> bool:
    return not isinstance(array, _ON_HOST) and hasattr(array, "strides")


def _host_param(kind: Kind, weight: Array, bias: Array, settings: Settings) -> Any:
    plain = type(weight) is np.ndarray and dtypes.of(weight.dtype) in ALL_FLOATS
    if not (plain and interop.is_channels_last(weight)):
        weight = np.asarray(weight, order="C") if plain else floats("weight", weight)
    bias = None if bias is None else floats("bias", bias)
    flat = dtypes.as_storage(weight.ravel("K"))
    sample = flat[:: flat.size // SAMPLES + 1].tobytes()
    biases = bias is None or (bias.shape, bias.dtype, bias.tobytes())
    # The key holds the settings' repr, so that an invalid 1.0 does not hit the entry for 1.
    key = kind, repr(settings), weight.shape, weight.strides, weight.dtype, sample, biases
    if (kept := _kept.get(key)) and kept.content == flat.data:  # This comparison is a memcmp.
        return kept.layer
    content = bytearray(flat.data)
    param = kind.param(
        np.ndarray(weight.shape, weight.dtype, content, 0, weight.strides), bias, settings
    )
    _kept.pop(key, None)
    _keep(key, lambda: _CacheEntry(param, len(content), content))
    return param


def _keep(key: Hashable, make: Callable[[], _CacheEntry]) -> Any:
    if (kept := _kept.get(key)) is None:
        kept = _kept.fetch(key, make)
        if len(_kept) == LAYERS_KEPT:
            tensor_calls.clear()
        if kept.size:
            _trim(kept.layer)
    return kept.layer


def _trim(current: Any) -> None:
    """Evict the oldest layers, but not the current one, until the rest fit the limits."""
    weights = packed = 0
    for key, (layer, size, _) in reversed(_kept.copy().items()):
        weights, packed = weights + size, packed + layer._usage.bytes
        if (weights > BYTES_KEPT or packed > PACKED_BYTES_KEPT) and layer is not current:
            _kept.pop(key, None)
            tensor_calls.clear()


def _packable(name: str, array: Array, device: Device, like: Array) -> Array:
    """Return `array` as floats on the device."""
    if not _is_on_device(array) and not _is_beside(array, like, device):
        array = floats(name, array)
        array = array if like.dtype == np.float64 else array.astype(np.float32)
    array = move(array, discovery.home(array, name), device, like)
    if dtypes.of(array.dtype).kind not in "fiu" or array.dtype.itemsize == 1:
        raise TypeError(f"{name} must be an array of floats, not of {array.dtype}")
    return array if dtypes.of(array.dtype) in ALL_FLOATS else as_float32(array, device, like)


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
