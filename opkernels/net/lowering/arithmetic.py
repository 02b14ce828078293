"""These rules lower ONNX's elementwise operators."""

import functools
from typing import Any

import numpy as np

from opkernels._core import functions
from opkernels._core.errors import ModelError
from opkernels._core.functions import FUNCTIONS
from opkernels.net.lowering.context import LoweringContext, rule
from opkernels.net.program import Tensor


def _by_onnx_name(arity: int) -> dict[str, str]:
    return {op: name for name in functions.names(arity) for op in FUNCTIONS[name].onnx}


_BINARY = _by_onnx_name(2) | {"Mean": "add"}
_UNARY: dict[str, Any] = _by_onnx_name(1) | {"Neg": ("multiply", -1)}
ONNX_FLOAT_TYPES = {1, 10, 11, 16}  # ONNX's codes for float32, float16, float64 and bfloat16
ONNX_INT64 = 7
_ONNX_INDEX_TYPES = {"int32": 6, "int64": ONNX_INT64}


def _chain(context: LoweringContext, *chain: Any, inputs: tuple[Tensor, ...] = ()) -> Tensor:
    return context.compute(inputs or (context.x,), *chain)


@rule(*_BINARY, data=None)
def _binary(context: LoweringContext) -> Tensor:
    function = _BINARY[context.node.op]

    def combine(x: Tensor, y: Tensor) -> Tensor:
        if x.value is not None and function in ("add", "multiply", "maximum", "minimum"):
            x, y = y, x
        if y.value is not None and y.value.size == 1 and len(y.shape) <= len(x.shape):
            return _chain(context, (function, y.value.item()), inputs=(x,))
        return _chain(context, function, inputs=(x, y))

    result = functools.reduce(combine, context.tensors)
    if context.node.op == "Mean":
        return _chain(context, ("divide", len(context.tensors)), inputs=(result,))
    return result


@rule(*_UNARY)
def _unary(context: LoweringContext) -> Tensor:
    return _chain(context, _UNARY[context.node.op])


@rule("LeakyRelu")
def _leaky_relu(context: LoweringContext) -> Tensor:
    return _chain(context, ("prelu", context.attribute("alpha", 0.01)))


@rule("HardSigmoid")
def _hard_sigmoid(context: LoweringContext) -> Tensor:
    slope, offset = context.attribute("alpha", 0.2), context.attribute("beta", 0.5)
    return _chain(context, ("multiply", slope), ("add", offset), ("clip", 0, 1))


@rule("Clip")
def _clip(context: LoweringContext) -> Tensor:
    bounds = {"maximum": context.numbers(1), "minimum": context.numbers(2)}
    if any(bound and len(bound) > 1 for bound in bounds.values()):
        raise ModelError("each of its bounds must be one number")
    return _chain(context, *((function, *bound) for function, bound in bounds.items() if bound))


@rule("Elu")
def _elu(context: LoweringContext) -> Tensor:
    """Lower ELU, computing exp(x) − 1 as 2t / (1 − t) with t = tanh(x / 2).

    This form avoids cancellation near 0.
    """
    t = _chain(context, ("minimum", 0), ("multiply", 0.5), "tanh")
    scale, above = -2 * context.attribute("alpha", 1), _chain(context, "relu")
    return _chain(
        context, ("subtract", 1), "reciprocal", "multiply", ("multiply", scale), "add",
        inputs=(t, t, above),
    )  # fmt: skip


@rule("Pow")
def _power(context: LoweringContext) -> Tensor:
    if context.value(1).size != 1 or not np.isfinite(exponent := context.value(1).item()):
        raise ModelError("its exponent must be one finite number")
    shape = np.broadcast_shapes(context.x.shape, context.value(1).shape)
    return context.reshape(_raised(context, exponent), shape)


def _raised(context: LoweringContext, exponent: float) -> Tensor:
    x, size, inverse = context.x, abs(exponent), ["reciprocal"] * (exponent < 0)
    if size == 0:
        return _chain(context, ("clip", 1, 1))
    if size == 0.5:
        return _chain(context, "sqrt", *inverse)
    if size in (1, 2, 3, 4):
        return _chain(context, *["multiply"] * int(size - 1), *inverse, inputs=(x,) * int(size))
    if size % 2 == 1:  # For an odd power, the final multiplication by x restores the sign.
        powers = "abs", "log", ("multiply", size - 1), "exp", "multiply"
        return _chain(context, *powers, *inverse, inputs=(x, x))
    return _chain(context, *["abs"] * (size % 2 == 0), "log", ("multiply", exponent), "exp")


@rule("Cast")
def _cast(context: LoweringContext) -> Tensor:
    """Lower a cast to a no-op, since every float tensor already has the model's dtype."""
    to, dtype = context.attribute("to"), context.x.dtype
    if dtype.kind == "f" and to not in ONNX_FLOAT_TYPES:
        raise ModelError("on a device, floats can be cast only to floats")
    if dtype.kind != "f" and to != _ONNX_INDEX_TYPES.get(dtype):
        raise ModelError(f"{dtype} can be cast only as it enters the model, to floats or int64")
    return context.x


@rule("CastLike", data=2)
def _cast_like(context: LoweringContext) -> Tensor:
    x, like = context.tensors
    if x.dtype != like.dtype:
        raise ModelError("on a device, floats can be cast only to floats")
    return x
