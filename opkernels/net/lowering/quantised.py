"""These rules lower ONNX's quantised operators. passes/quantised.py then finds the integer kernels.

Tensors of 8 bits with one constant scale are quantised and dequantised by byte ops, which that pass
looks for. Any others are computed in floats.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels import elementwise, reduce
from opkernels._core import dtypes
from opkernels._core.dtypes import FLOAT32, INT8, INT16, INT32, INT64, UINT8, UINT16, DType
from opkernels._core.errors import ModelError
from opkernels._core.quantised import FLIP_SIGN
from opkernels._core.tensor import Quantisation
from opkernels._kernels.conv.param import WholeParam
from opkernels._kernels.strided import bytewise
from opkernels.net.graph import EXACT_DTYPES
from opkernels.net.lowering import (
    integer_weights,
    layers,  # noqa: F401  # Its rules are extended here.
)
from opkernels.net.lowering.context import RULES, LoweringContext, rule
from opkernels.net.lowering.logic import cast
from opkernels.net.program import Tensor

BYTES = (UINT8, INT8)


@rule("QuantizeLinear", data=None)
def _quantise(context: LoweringContext) -> Tensor:
    x, zero, code = context.x, context.input(2), context.attribute("output_dtype") or 2
    dtype = zero.dtype if zero else dtypes.of(EXACT_DTYPES.get(code, "object"))
    if dtype not in (*BYTES, UINT16, INT16):
        raise ModelError("it gives only integers of 8 or 16 bits")
    x = x if x.dtype.is_float else cast(context, x, FLOAT32)
    if to := _per_tensor(context, dtype):
        return to_bytes(context, x, to, dtype)
    scale, zero = _broadcast(context)
    return _rounded(context, context.compute([x, scale], "divide"), zero, dtype)


@rule("DequantizeLinear", data=None)
def _dequantise(context: LoweringContext) -> Tensor:
    x = context.x
    if x.dtype.kind not in "iu":
        raise ModelError("it takes only integers of 8 bits or more, unless they are constants")
    if x.value is None and (of := _per_tensor(context, x.dtype)):
        return to_floats(context, x, of)
    (scale, zero), x = _broadcast(context), _as_float32(context, x)
    x = context.compute([x, zero], "subtract") if zero else x
    return context.apply(elementwise.Param("multiply", dtype=context.dtype), x, scale)


def to_bytes(context: LoweringContext, x: Tensor, to: Quantisation, dtype: DType) -> Tensor:
    y = context.apply(bytewise.quantise(to), x)
    return context.apply(bytewise.lookup(FLIP_SIGN, INT8), y) if dtype == INT8 else y


def to_floats(context: LoweringContext, x: Tensor, of: Quantisation) -> Tensor:
    x = context.apply(bytewise.lookup(FLIP_SIGN), x) if x.dtype == INT8 else x
    return context.apply(bytewise.dequantise(of, context.dtype), x)


def _per_tensor(context: LoweringContext, dtype: DType) -> Quantisation | None:
    """Return the node's scale and zero point, as for uint8, if byte ops can take them."""
    operands = context.tensors[1:]
    if dtype not in BYTES or any(x.value is None or x.value.size != 1 for x in operands):
        return None
    scale, zero = float(np.float32(context.value(1).item())), context.numbers(2, [0])[0]
    return Quantisation(scale, zero + 128 * (dtype == INT8)) if 2**-60 < scale < 2**60 else None


def _broadcast(context: LoweringContext) -> tuple[Any, Any]:
    """Return the node's scale and zero point as floats that broadcast against its input."""

    def spread(x: Tensor) -> Any:
        shape, attributes = context.x.shape, context.node.attributes
        if x.value is not None:
            value = integer_weights.spread(x.value, shape, attributes).astype(np.float32)
            return Tensor(value.shape, FLOAT32, value)
        wanted = integer_weights.spread(np.broadcast_to(False, x.shape), shape, attributes).shape
        x = _as_float32(context, x)
        if math.prod(wanted) == math.prod(x.shape):
            return context.reshape(x, wanted)
        axis = attributes.get("axis", 1)
        blocks = np.arange(shape[axis]) // attributes["block_size"]
        node = context.node._replace(op="Gather", inputs=("x", "blocks"), attributes={"axis": axis})
        inputs = [x, Tensor(blocks.shape, INT64, blocks)]
        return RULES["Gather"].lower(context.for_node(node, inputs))

    scale, zero = context.tensors[1], context.input(2)
    return spread(scale), zero and spread(zero)


def _as_float32(context: LoweringContext, x: Tensor) -> Tensor:
    if x.value is not None:
        return Tensor(x.shape, FLOAT32, x.value.astype(np.float32))
    return cast(context, x, FLOAT32)


def _rounded(context: LoweringContext, x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    x, limits = context.ufunc("round", x), dtype.limits
    x = context.compute([x, zero], "add") if zero else x
    return cast(context, context.compute([x], ("clip", limits.min, limits.max)), dtype)


@rule("DynamicQuantizeLinear")
def _quantise_dynamically(context: LoweringContext) -> list[Tensor]:
    x, compute = context.x, context.compute
    low, high = (
        compute([context.reshape(context.apply(reduce.Param(kind, range(x.rank)), x), ())], (f, 0))
        for kind, f in (("min", "minimum"), ("max", "maximum"))
    )
    scale, one = compute([high, low], "subtract", ("divide", 255)), x.constant_like(1.0)
    scale = context.ufunc("where", context.ufunc("equal", high, low), one, scale)
    zero = _rounded(context, compute([low, scale], "divide", ("multiply", -1)), None, UINT8)
    y = _rounded(context, compute([x, scale], "divide"), _as_float32(context, zero), UINT8)
    return [y, scale, zero]


@rule("ConvInteger", data=None)
def _integer_convolution(context: LoweringContext) -> Tensor:
    weight = context.value(1)
    zeros = np.reshape(context.value(3, 0), (-1, *[1] * (weight.ndim - 1)))
    weight = weight.astype(np.float32) - zeros.astype(np.float32)
    layer = _whole_layer(context, "Conv", Tensor(weight.shape, FLOAT32, weight))
    x = _centred(context, context.x, context.input(2), ())
    return _exactly(context, layer, x, np.abs(weight).reshape(len(weight), -1).sum(1, float).max())


@rule("MatMulInteger", data=None)
def _integer_product(context: LoweringContext) -> Tensor:
    a = _centred(context, context.x, context.input(2), (-1, 1))
    b = _centred(context, context.tensors[1], context.input(3), (-1,))
    axis = -min(b.rank, 2)
    gain = (
        255 * b.shape[axis] if b.value is None else np.abs(b.value).sum(axis, float).max(initial=0)
    )
    return _exactly(context, _whole_layer(context, "MatMul", b), a, gain)


def _centred(context: LoweringContext, x: Tensor, zero: Tensor | None, shape: Any) -> Tensor:
    """Subtract a zero point, in float32. A vector of them is given this shape."""
    if x.dtype not in BYTES:
        raise ModelError(f"it takes only uint8 and int8, not {x.dtype}")
    x = _as_float32(context, x)
    if zero is None:
        return x
    if zero.rank == 1 or not shape:
        zero = context.reshape(zero, shape if zero.shape != (1,) else ())
    zero = _as_float32(context, zero)
    if x.value is not None and zero.value is not None:
        return x.constant_like(x.value - zero.value)
    return context.compute([x, zero], "subtract")


def _whole_layer(context: LoweringContext, op: str, weight: Tensor) -> Callable[[Tensor], Any]:
    def layer(x: Tensor) -> Any:
        node = context.node._replace(op=op, inputs=context.node.inputs[:2])
        inner = context.for_node(node, [x, weight])
        inner.layer, inner.precision = WholeParam, "exact"
        made = RULES[op].lower(inner)
        return made if isinstance(made, Tensor) else made[0]

    return layer


def _exactly(context: LoweringContext, layer: Any, x: Tensor, gain: float) -> Tensor:
    """Apply a linear layer to whole numbers up to 255, and give int32.

    Float32 sums are exact below 2²⁴. The layer's `gain` is its greatest sum of magnitudes, and if
    that is too large, it takes `x` a few bits at a time.
    """
    if gain >= 2**23:
        raise ModelError("its sums could overflow int32")
    bits = 24 - math.ceil(math.log2(gain + 1))
    terms = []
    for shift in range(0, 8, bits):
        digit = x
        if shift + bits < 8:
            x = context.ufunc("floor", context.compute([x], ("multiply", 2.0**-bits)))
            digit = context.compute([x, digit], ("multiply", -(2.0**bits)), "add")
        term = cast(context, layer(digit), INT32)
        weight = term.constant_like(np.int32(1 << shift))
        terms.append(context.ufunc("multiply", term, weight) if shift else term)
    return functools.reduce(functools.partial(context.ufunc, "add"), terms)


def _also_bytes(op: str) -> None:
    """Let a rule for floats take 8-bit integers, as the numbers that they hold."""
    plain = RULES[op]

    def lower(context: LoweringContext) -> Any:
        x, node = context.x, context.node
        if x.dtype not in BYTES:
            return plain.lower(context)
        unit = Quantisation(1.0, 128 * (x.dtype == INT8))
        inputs = [to_floats(context, x, unit), *map(context.input, range(1, len(node.inputs)))]
        made: Any = plain.lower(context.for_node(node, inputs))
        y, *indices = [made] if isinstance(made, Tensor) else made
        return [to_bytes(context, y, unit, x.dtype), *indices]

    RULES[op] = plain._replace(lower=lower)


for _op in "MaxPool", "Resize":
    _also_bytes(_op)
