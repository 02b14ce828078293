"""This is the epilogue of every CPU convolution: residual, activation, rounding and store."""

from typing import Any

import numpy as np

from opkernels._backends.cpu import bytes as b
from opkernels._backends.cpu.elements import narrowing
from opkernels._backends.cpu.jit import inline, pointer_to, rowwise
from opkernels._backends.cpu.numbers import convert
from opkernels._backends.cpu.scalar_code import activator
from opkernels._backends.cpu.simd import Vector, load_part, store_part
from opkernels._backends.cpu.translation import shared
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import Buffers, Layer
from opkernels._kernels.conv.cpu.elements import widener


def accumulator_type(dtype: DType) -> type:
    return np.int32 if dtype == "uint8" else np.float32


@shared
def make_epilogue(
    isa: str, dtype: DType, build: tuple[Activation, ...], may_flush: bool = False
) -> Any:
    """Return a helper that applies the epilogue and stores `count` results at `dst + at`.

    The caller has already added the bias to the accumulators in `total`. For uint8, the helper
    requantizes them. `total` and `at` may be tuples, with an item for each row of a tile. `scale`
    is a vector or a scalar from `layer.scale`. `build` lists the activations to compile in, which
    `layer.activation` indexes. `may_flush` is that of `narrowing`.
    """
    storage, widen = dtype.storage, widener(isa, dtype)
    narrow, activate = narrowing(isa, dtype, may_flush), activator(isa, build, dtype.itemsize == 2)

    @rowwise
    def add_residual(total: Vector, io: Buffers, layer: Layer, at: int, count: int) -> Vector:
        residual = load_part(pointer_to(storage, io.residual) + at, total.lanes, count)
        return total + widen(residual, layer)

    @rowwise
    def write(total: Vector, io: Buffers, at: int, count: int) -> None:
        store_part(pointer_to(storage, io.dst) + at, narrow(total), count)

    @inline
    def floats(total: Any, scale: Any, io: Buffers, layer: Layer, at: Any, count: int) -> None:
        if io.residual and not layer.residual_last:
            total = add_residual(total, io, layer, at, count)
        total = activate(layer.activation, total, scale)
        if layer.residual_last and io.residual:
            total = add_residual(total, io, layer, at, count)
        write(total, io, at, count)

    return _requantize if dtype == "uint8" else floats


@rowwise
def _scaled(total: Vector, scale: Any) -> Vector:
    return convert(total, np.float32) * scale


@rowwise
def _residual(at: int, like: Vector, io: Buffers, count: int) -> Vector:
    return load_part(pointer_to(np.uint8, io.residual) + at, like.lanes, count)


@rowwise
def _plus(values: Vector, residual: Vector, layer: Layer) -> Vector:
    return values + b.y_term(residual, layer.addition)


@rowwise
def _rounded(values: Vector, layer: Layer) -> Vector:
    return b.rounded(values, layer.rounding)


@rowwise
def _looked_up(indices: Vector, layer: Layer) -> Vector:
    return b.looked_up(layer.table, indices)


@rowwise
def _round_and_add(values: Vector, residual: Vector, layer: Layer) -> Vector:
    x = b.rounded_and_centred(values, layer.rounding, layer.addition.floats[0])
    return b.added(x, residual, layer.addition)


@rowwise
def _add(results: Vector, residual: Vector, layer: Layer) -> Vector:
    return b.added(b.centred(results, layer.addition.floats[0]), residual, layer.addition)


@rowwise
def _store(results: Vector, at: int, io: Buffers, count: int) -> None:
    store_part(pointer_to(np.uint8, io.dst) + at, results, count)


@inline
def _requantize(total: Any, scale: Any, io: Buffers, layer: Layer, at: Any, count: int) -> None:
    values = _scaled(total, scale)
    if io.residual and layer.residual_last and not layer.table:
        results = _round_and_add(values, _residual(at, values, io, count), layer)
    else:
        if io.residual and not layer.residual_last:
            values = _plus(values, _residual(at, values, io, count), layer)
        results = _rounded(values, layer)
        if layer.table:
            results = _looked_up(results, layer)
            if io.residual and layer.residual_last:
                results = _add(results, _residual(at, results, io, count), layer)
    _store(results, at, io, count)
