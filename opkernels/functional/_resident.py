"""This module packs device-resident weights on their device, before each call.

A kernel's weight packing is written only once, as NumPy code for the host. Here that code is traced
by running it on probe weights that encode their own indices. The result is a gather table, which
gives the source of each packed element. kernels_cuda/conv/pack_weights.cu and
kernels_cl/conv/pack_weights.cl apply such a table. This works for the GEMM and direct kernels,
whose packing only permutes and rounds the weights.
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

# The keys are the values of `method` whose kernels can be packed on a device.
OPERATORS = {
    None: algorithm("opkernels.functional", (*conv_gemm._KERNELS, *conv_direct._KERNELS)),
    "gemm": conv_gemm._OPERATOR,
    "direct": conv_direct._OPERATOR,
}

# A table entry is 4 times a weight's index plus a form, or else ZERO. The form says whether the
# weight is copied, rounded to the layer's dtype, or reduced to its high or low part (3xTF32).
FORMS = ("copied", "rounded", "high", "low")
COPIED, ROUNDED, HIGH, LOW = map(FORMS.index, ("copied", "rounded", "high", "low"))
ZERO, MAX_PLACES, GROUP = -1, 1 << 29, 256
# A probe is (one digit of a weight's index + 1) * MARK. Rounding to any dtype keeps the integer
# part, and the TF32 low part is the fraction, so a packed probe also reveals its form.
MAX_BASE, MARK = 1024, 1 + 2.0**-12


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Dst")]
    src: Annotated[Array, CType.pointer("const Src")]
    table: Annotated[Array, CType.pointer("const int")]
    size: Index


def source(kind: str, src: DType, dst: DType, layer: DType) -> Source:
    return Source.of(f"conv/pack_weights{SUFFIXES[kind]}", SRC=src, DST=dst, ELEMENT=layer)


class Resident:
    """A resident layer repacks its weights on the device, into constants that its calls share.

    The sharing is safe because it serves only sources like `like`, on that array's stream or queue.
    `places` is a Param in which each weight holds its own index in the device's weight array.
    """

    def __init__(
        self, places: Any, device: Accelerator, like: Array, method: str | None = None
    ) -> None:
        self._device, self._lock = device, threading.Lock()
        self._plans: BoundedCache[tuple[Any, list[_Packer]]] = BoundedCache(PLANS_KEPT)
        if isinstance(places, Param):
            self._operator, self._traced = OPERATORS[method], _Traced(places, device, like)
            self._param: Any = self._traced
        else:
            self._operator = conv_transpose._OPERATOR
            self._traced, self._param = _Traced(as_layer(places), device, like), places
            places._pack((PRODUCTS, FLOAT32, False), lambda: self._traced)
        self._usage = self._param._usage
        self._usage.pinned = True  # The packers point at the packed weights.

    def _planned(self, seen: Array, kernel: str | None) -> tuple[Any, list["_Packer"]]:
        self._param._plans.clear()  # A plan reveals which constants it uses only while it is built.
        self._traced.used.clear()
        plan = self._operator.cached(((seen.shape, seen.dtype),), self._param, self._device, kernel)
        self._usage.add(self._traced.used)
        return plan, self._traced.used.copy()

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
                for packer in packers:
                    packer(weight, bias)
            return plan(x)


class _Packer:
    """A packer fills one constant of a kernel from the weights or the bias, by a gather table."""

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
    """This Param traces packing: each packed constant becomes a `_Packer`, listed in `used`."""

    _places: np.ndarray
    _device: Accelerator
    _like: Array
    _dtype: DType
    _packers: dict[Hashable, list[_Packer]]
    _take: Callable[[np.ndarray], Any]  # called in place of `Device.constant`
    used: list[_Packer]

    def __init__(self, places: Param, device: Accelerator, like: Array) -> None:
        if places.weight.size >= MAX_PLACES:
            raise UnsupportedError(f"weights on a device must be fewer than {MAX_PLACES}")
        self._freeze(
            **places.__getstate__(), _places=places.weight, _device=device, _packers={}, used=[],
            _like=device.empty((1,), like.dtype, like), _dtype=dtypes.of(like.dtype),
        )  # fmt: skip

    @property
    def _base(self) -> int:
        """Return the base of the probes' digits, which the dtype must hold exactly."""
        return min(2 ** (self._dtype.limits.nmant + 1), MAX_BASE)

    def _constant(self, device: Accelerator, host: np.ndarray) -> Any:
        return self._take(host)

    def _pack(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._packed:
            self._packers[key], self._packed[key] = self._traced(make)
        self.used.extend(self._packers[key])
        return self._packed[key]

    def _traced(self, make: Callable[[], Any]) -> tuple[list[_Packer], Any]:
        count = self._places.size  # The bias's indices follow the weights'.
        numbers = self._places, count + np.arange(len(self._places))
        probes: list[list[np.ndarray]] = []
        while self._base ** len(probes) < count + len(self._places):
            marked = [
                np.float32((n // self._base ** len(probes) % self._base + 1) * MARK)
                for n in numbers
            ]
            probes.append([])
            self._make(make, marked, probes[-1].append)
        packers, probed, device = list[_Packer](), zip(*probes, strict=True), self._device

        def take(blank: np.ndarray) -> Any:
            if np.array_equal((packed := next(probed))[0], blank):
                return device.constant(blank)
            table = self._table(packed)
            if of_bias := bool(table.max() >= 4 * count):
                table[table != ZERO] -= 4 * count
            array = device.empty(table.shape, blank.dtype, self._like)
            packers.append(
                _Packer(
                    array, device.upload_constant(table, self._like), of_bias, self._dtype, device
                )
            )
            return array

        zeros = [np.broadcast_to(np.float32(0), n.shape) for n in numbers]
        return packers, self._make(make, zeros, take)

    def _make(self, make: Callable[[], Any], values: list[Any], take: Any) -> Any:
        weight, bias = values
        vars(self).update(weight=weight, bias=None if self.bias is None else bias, _take=take)
        return make()

    def _table(self, packed: tuple[np.ndarray, ...]) -> np.ndarray:
        """Decode the gather table of one constant from the array that each probe packed for it."""
        probes = [array.astype(np.float32).ravel() for array in packed]
        first, rounded = probes[0], HIGH if self._dtype == FLOAT32 else ROUNDED
        table = np.select([first < 1, first % 1 == 0], [LOW, rounded], COPIED).astype(np.int32)
        for power, probe in enumerate(probes):
            digits = np.where(probe < 1, probe / np.float32(MARK - 1), probe).astype(np.int32) - 1
            table += digits * (4 * self._base**power)
        return np.where(first == 0, np.int32(ZERO), table)
