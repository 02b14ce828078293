"""This is the epilogue of every CPU convolution: residual, activation, rounding and store."""

from typing import Any

import numpy as np

from opkernels._backends.cpu.elements import narrowing
from opkernels._backends.cpu.jit import inline, pointer_to, rowwise
from opkernels._backends.cpu.numbers import convert, nearest_byte
from opkernels._backends.cpu.scalar_code import activator
from opkernels._backends.cpu.simd import (
    Vector,
    at_least,
    at_most,
    load_part,
    store_part,
)
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import Buffers, Layer
from opkernels._kernels.conv.cpu.elements import widener


def accumulator_type(dtype: DType) -> type:
    return np.int32 if dtype == "uint8" else np.float32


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

    @rowwise
    def requantize(
        total: Vector, scale: Any, io: Buffers, layer: Layer, at: int, count: int
    ) -> None:
        scaled = convert(total, np.float32) * scale
        clamped = at_most(at_least(scaled, layer.limits[0]), layer.limits[1])
        store_part(pointer_to(storage, io.dst) + at, nearest_byte(clamped) + layer.dst_zero, count)

    return requantize if dtype == "uint8" else floats
