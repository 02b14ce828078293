"""This module runs layers whose weights live on a device, and packs them there before each call."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from opkernels import conv_direct, conv_gemm, conv_transpose
from opkernels._core import dtypes
from opkernels._core.cache import BoundedCache
from opkernels._core.device import Accelerator
from opkernels._core.dtypes import FLOAT32
from opkernels._core.param import PLANS_KEPT
from opkernels._core.tensor import Array
from opkernels._kernels.conv.layout import Layout, Offsets, Packer
from opkernels._kernels.conv.operator import algorithm
from opkernels._kernels.conv.param import Param
from opkernels.conv_transpose.staged import PRODUCTS, as_layer

MAX_WEIGHTS = 2**31  # Their offsets are int32.
# The keys are the values of `method` whose kernels can be packed on a device.
OPERATORS = {
    None: algorithm("opkernels.functional", (*conv_gemm._KERNELS, *conv_direct._KERNELS)),
    "gemm": conv_gemm._OPERATOR,
    "direct": conv_direct._OPERATOR,
}

_Packers = list[tuple[str, Packer]]  # Each packs the "weight" or the "bias".


class Resident:
    """A resident layer repacks its weights on the device, into constants that its calls share.

    The sharing is safe because it serves only sources like `like`, on that array's stream or queue.
    `places` is a Param in which each weight holds its own index in the device's weight array.
    """

    def __init__(
        self, places: Any, device: Accelerator, like: Array, method: str | None = None
    ) -> None:
        self._device, self._lock = device, threading.Lock()
        self._plans: BoundedCache[tuple[Any, _Packers]] = BoundedCache(PLANS_KEPT)
        if isinstance(places, Param):
            self._operator, self._layer = OPERATORS[method], _OnDevice(places, device, like)
            self._param: Any = self._layer
        else:
            self._operator = conv_transpose._OPERATOR
            self._layer = _OnDevice(as_layer(places), device, like)
            self._param = places._replace(weight=_blank(places.weight, like))
            self._param._pack((PRODUCTS, FLOAT32, False), lambda: self._layer)
        self._usage = self._param._usage
        self._usage.pinned = True  # The packers point at the packed weights.

    def _planned(self, seen: Array, kernel: str | None) -> tuple[Any, _Packers]:
        self._param._plans.clear()  # A plan reveals which constants it uses only while it is built.
        self._layer.used.clear()
        plan = self._operator.cached(((seen.shape, seen.dtype),), self._param, self._device, kernel)
        self._usage.add(self._layer.used)
        return plan, self._layer.used.copy()

    def __call__(
        self, x: Array, seen: Array, weight: Array, bias: Array, kernel: str | None = None
    ) -> Array:
        """Repack the weights and run the layer on `x`, of which `seen` is the device's own view.

        The device must be selected."""
        with self._lock:
            plan, packers = self._plans.fetch(
                (seen.shape, kernel), lambda: self._planned(seen, kernel)
            )
            with self._device.rewriting_constants(seen):
                for name, packer in packers:
                    packer(weight if name == "weight" else bias)
            return plan(x)


class _OnDevice(Param):
    """This Param has no values. Each constant that a kernel asks for gets a packer, in `used`."""

    _offsets: dict[str, Offsets]
    _like: Array
    _packers: dict[Hashable, _Packers]
    used: _Packers

    def __init__(self, places: Param, device: Accelerator, like: Array) -> None:
        matrix = places.weight.reshape(len(places.weight), -1)
        rows = matrix.min(1)
        offsets = {
            "weight": Offsets(rows, matrix[0] - rows[0]),
            "bias": Offsets(np.arange(len(rows)), np.zeros(1, int)),
        }
        self._freeze(
            **places.__getstate__() | {"weight": _blank(places.weight, like)},
            _offsets=offsets, _like=device.empty((1,), like.dtype, like), _packers={}, used=[],
        )  # fmt: skip

    def _constant(self, device: Accelerator, name: str, layout: Layout, matrix: np.ndarray) -> Any:
        rounding = dtypes.of(matrix.dtype)
        self.used.append((name, Packer(layout, self._offsets[name], rounding, device, self._like)))
        return self.used[-1][1].array

    def _pack(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key in self._packed:
            self.used.extend(self._packers[key])
        else:
            first, self._packed[key] = len(self.used), make()
            self._packers[key] = self.used[first:]
        return self._packed[key]


def _blank(weight: np.ndarray, like: Array) -> np.ndarray:
    """Return weights of the same shape that take no memory."""
    return np.broadcast_to(np.zeros((), like.dtype), weight.shape)
