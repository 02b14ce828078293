"""Weights that stay on their device, and are packed there before each call.

A kernel's layout is written once, as NumPy code for the host. That code is run here on weights that
spell out their own places, and what comes out is a table: for each packed element, where it comes
from. kernels_cuda/conv/pack_weights.cu and kernels_cl/conv/pack_weights.cl follow such a table. This serves
GEMM and the direct kernels, which only move and round their weights.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels import conv_direct, conv_gemm, conv_transpose
from opkernels._core import dtypes
from opkernels._core.cache import BoundedCache
from opkernels._core.device import Accelerator
from opkernels._core.dtypes import FLOAT32, DType
from opkernels._core.errors import UnsupportedError
from opkernels._core.param import PLANS_KEPT
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array
from opkernels._kernels.conv.operator import algorithm
from opkernels._kernels.conv.param import Param
from opkernels.conv_transpose.staged import PRODUCTS, as_layer

OPERATOR = algorithm("opkernels.functional", (*conv_gemm._KERNELS, *conv_direct._KERNELS))

# An entry of a table is a place times 4 plus a form, or else ZERO. A weight is copied as it is,
# rounded to the layer's dtype, or taken as its high or its low part in TF32.
FORMS = ("copied", "rounded", "high", "low")
COPIED, ROUNDED, HIGH, LOW = map(FORMS.index, ("copied", "rounded", "high", "low"))
ZERO, MOST_PLACES, GROUP = -1, 1 << 29, 256
# A probe is a digit of a place, plus 1, times MARK. Every format keeps the whole number, and TF32's
# low part is the rest. So a packed probe tells its form too.
MOST_BASE, MARK = 1024, 1 + 2.0**-12


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Dst")]
    src: Annotated[Array, CType.pointer("const Src")]
    table: Annotated[Array, CType.pointer("const int")]
    size: Index


def source(kind: str, src: DType, dst: DType, layer: DType) -> Source:
    return Source.of(f"conv/pack_weights{SUFFIXES[kind]}", SRC=src, DST=dst, ELEMENT=layer)


class Resident:
    """A layer for sources like `like`, on its stream or queue, where calls can share constants.

    `places` is a Param whose weights are their own places in a device's array.
    """

    def __init__(self, places: Any, device: Accelerator, like: Array) -> None:
        self._device, self._lock = device, threading.Lock()
        self._plans: BoundedCache[tuple[Any, list[_Filling]]] = BoundedCache(PLANS_KEPT)
        if isinstance(places, Param):
            self._operator, self._traced = OPERATOR, _Traced(places, device, like)
            self._param: Any = self._traced
        else:
            self._operator = conv_transpose._OPERATOR
            self._traced, self._param = _Traced(as_layer(places), device, like), places
            places._pack(PRODUCTS, lambda: self._traced)

    def _planned(self, seen: Array, kernel: str | None) -> tuple[Any, list["_Filling"]]:
        self._param._plans.clear()  # only a new plan shows which constants it uses
        self._traced.used.clear()
        plan = self._operator.cached(((seen.shape, seen.dtype),), self._param, self._device, kernel)
        return plan, self._traced.used.copy()

    def __call__(
        self, x: Array, seen: Array, weight: Array, bias: Array, kernel: str | None = None
    ) -> Array:
        """`seen` is the device's own view of `x`. The device must be selected."""
        with self._lock:
            plan, fillings = self._plans.fetch(
                (seen.shape, kernel), lambda: self._planned(seen, kernel)
            )
            with self._device.rewriting_constants(seen):
                for filling in fillings:
                    filling(weight, bias)
            return plan(x)


class _Filling:
    """One of a kernel's constants, and the table that fills it from the weights or the bias."""

    def __init__(
        self, array: Array, table: Array, of_bias: bool, dtype: DType, device: Accelerator
    ) -> None:
        self.array, self._table, self._of_bias = array, table, of_bias
        self._dtype, self._device = dtype, device
        self._binders: dict[np.dtype, Callable[..., Callable[[], None]]] = {}

    def __call__(self, weight: Array, bias: Array) -> None:
        src, device, size = bias if self._of_bias else weight, self._device, self.array.size
        if src.dtype not in self._binders:
            code = source(
                device.kind, dtypes.of(src.dtype), dtypes.of(self.array.dtype), self._dtype
            )
            arguments = Arguments(PER_CALL, PER_CALL, PER_CALL, size)
            self._binders[src.dtype] = device.binder(code, size, GROUP, arguments)
        self._binders[src.dtype](self.array, src, self._table)()


class _Traced(Param):
    """Whatever a kernel packs from it becomes a `_Filling`, and is noted in `used`."""

    _places: np.ndarray
    _device: Accelerator
    _like: Array
    _dtype: DType
    _fillings: dict[Hashable, list[_Filling]]
    _take: Callable[[np.ndarray], Any]  # in place of `Device.constant`
    used: list[_Filling]

    def __init__(self, places: Param, device: Accelerator, like: Array) -> None:
        if places.weight.size >= MOST_PLACES:
            raise UnsupportedError(f"weights on a device must be fewer than {MOST_PLACES}")
        self._freeze(
            **places.__getstate__(), _places=places.weight, _device=device, _fillings={}, used=[],
            _like=device.empty((1,), like.dtype, like), _dtype=dtypes.of(like.dtype),
        )  # fmt: skip

    @property
    def _base(self) -> int:
        """Return the base of the probes' digits, which the dtype must hold exactly."""
        return min(2 ** (self._dtype.limits.nmant + 1), MOST_BASE)

    def _constant(self, device: Accelerator, host: np.ndarray) -> Any:
        return self._take(host)

    def _pack(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._packed:
            self._fillings[key], self._packed[key] = self._traced(make)
        self.used.extend(self._fillings[key])
        return self._packed[key]

    def _traced(self, make: Callable[[], Any]) -> tuple[list[_Filling], Any]:
        count = self._places.size  # and the bias takes the places after those
        numbers = self._places, count + np.arange(len(self._places))
        probes: list[list[np.ndarray]] = []
        while self._base ** len(probes) < count + len(self._places):
            marked = [
                np.float32((n // self._base ** len(probes) % self._base + 1) * MARK)
                for n in numbers
            ]
            probes.append([])
            self._make(make, marked, probes[-1].append)
        fillings, probed, device = list[_Filling](), zip(*probes, strict=True), self._device

        def take(blank: np.ndarray) -> Any:
            if np.array_equal((packed := next(probed))[0], blank):
                return device.constant(blank)
            table = self._table(packed)
            if of_bias := bool(table.max() >= 4 * count):
                table[table != ZERO] -= 4 * count
            array = device.empty(table.shape, blank.dtype, self._like)
            fillings.append(
                _Filling(array, device.upload(table, self._like), of_bias, self._dtype, device)
            )
            return array

        zeros = [np.broadcast_to(np.float32(0), n.shape) for n in numbers]
        return fillings, self._make(make, zeros, take)

    def _make(self, make: Callable[[], Any], values: list[Any], take: Any) -> Any:
        weight, bias = values
        vars(self).update(weight=weight, bias=None if self.bias is None else bias, _take=take)
        return make()

    def _table(self, packed: tuple[np.ndarray, ...]) -> np.ndarray:
        """From one constant, as each of the probes made it."""
        probes = [array.astype(np.float32).ravel() for array in packed]
        first, rounded = probes[0], HIGH if self._dtype == FLOAT32 else ROUNDED
        table = np.select([first < 1, first % 1 == 0], [LOW, rounded], COPIED).astype(np.int32)
        for power, probe in enumerate(probes):
            digits = np.where(probe < 1, probe / np.float32(MARK - 1), probe).astype(np.int32) - 1
            table += digits * (4 * self._base**power)
        return np.where(first == 0, np.int32(ZERO), table)
