"""These rules lower ONNX's elementwise arithmetic. Floats become chains, and integers ufuncs."""

import functools
from typing import Any

import numpy as np

from opkernels import elementwise
from opkernels._core import functions
from opkernels._core.chains import ElementwiseOp
from opkernels._core.dtypes import INT64
from opkernels._core.errors import ModelError
from opkernels._core.functions import FUNCTIONS
from opkernels._core.ufuncs import UFUNCS
from opkernels.net.lowering.context import LoweringContext, rule
from opkernels.net.lowering.logic import cast
from opkernels.net.program import Tensor


def _by_onnx_name(arity: int) -> dict[str, str]:
    return {op: name for name in functions.names(arity) for op in FUNCTIONS[name].onnx}


_BINARY = _by_onnx_name(2) | {"Mean": "add"}
_UNARY: dict[str, Any] = _by_onnx_name(1) | {"Neg": ("multiply", -1)}


def _chain(context: LoweringContext, *chain: Any, inputs: tuple[Tensor, ...] = ()) -> Tensor:
    return context.compute(inputs or (context.x,), *chain)


def _combined(context: LoweringContext, function: str, x: Tensor, y: Tensor) -> Tensor:
    if not x.dtype.is_float and function in UFUNCS:
        return context.ufunc(function, x, y)
    if x.value is not None and function in ("add", "multiply", "maximum", "minimum"):
        x, y = y, x
    if y.value is not None and y.value.size == 1 and y.rank <= x.rank:
        return _chain(context, (function, y.value.item()), inputs=(x,))
    return _chain(context, function, inputs=(x, y))


@rule(*_BINARY, data=None)
def _binary(context: LoweringContext) -> Tensor:
    combine = functools.partial(_combined, context, _BINARY[context.node.op])
    result = functools.reduce(combine, context.tensors)
    if context.node.op == "Mean":
        return _chain(context, ("divide", len(context.tensors)), inputs=(result,))
    return result


@rule(*_UNARY)
def _unary(context: LoweringContext) -> Tensor:
    x, op = context.x, context.node.op
    if not x.dtype.is_float and op == "Relu":
        return context.ufunc("maximum", x, x.constant_like(0))
    if not x.dtype.is_float and op in ("Abs", "Neg"):
        return context.ufunc("abs" if op == "Abs" else "negative", x)
    return _chain(context, _UNARY[op])


@rule("LeakyRelu")
def _leaky_relu(context: LoweringContext) -> Tensor:
    return _chain(context, ("prelu", context.attribute("alpha", 0.01)))


@rule("HardSigmoid")
def _hard_sigmoid(context: LoweringContext) -> Tensor:
    slope, offset = context.attribute("alpha", 0.2), context.attribute("beta", 0.5)
    return _chain(context, ("multiply", slope), ("add", offset), ("clip", 0, 1))


@rule("Clip", data=3)
def _clip(context: LoweringContext) -> Tensor:
    x = context.x
    for function, bound in ("maximum", context.input(1)), ("minimum", context.input(2)):
        if bound and bound.spec.nbytes:
            if set(bound.shape) - {1}:
                raise ModelError("each of its bounds must be one number")
            x = _combined(context, function, x, context.reshape(bound, ()))
    return x


@rule("Elu", "Selu", "Celu")
def _elu(context: LoweringContext) -> Tensor:
    """Lower ELU and its scaled forms, computing exp(x) − 1 as 2t / (1 − t) with t = tanh(x / 2).

    This form avoids cancellation near 0.
    """
    is_selu = context.node.op == "Selu"
    alpha = context.attribute("alpha", 1.67326319217681884765625 if is_selu else 1)
    gamma = context.attribute("gamma", 1.05070102214813232421875 if is_selu else 1)
    width = alpha if context.node.op == "Celu" else 1
    t = _chain(context, ("minimum", 0), ("multiply", 0.5 / width), "tanh")
    if width < 0:  # The exponent is then positive, where 1 − t cancels and t (exp + 1) does not.
        return _chain(
            context, ("minimum", 0), ("multiply", 1 / width), "exp", ("add", 1), "multiply",
            ("multiply", alpha), "add", inputs=(context.x, t, _chain(context, "relu")),
        )  # fmt: skip
    return _chain(
        context, ("subtract", 1), "reciprocal", "multiply", ("multiply", -2 * alpha), "add",
        *[("multiply", gamma)] * (gamma != 1), inputs=(t, t, _chain(context, "relu")),
    )  # fmt: skip


@rule("Pow", data=2)
def _power(context: LoweringContext) -> Tensor:
    x, y = context.tensors
    if not x.dtype.is_float:
        return _integer_power(context, x, y)
    if y.value is None or y.value.size != 1 or not np.isfinite(exponent := y.value.item()):
        return context.ufunc("power", x, cast(context, y, x.dtype))
    return context.reshape(_raised(context, exponent), np.broadcast_shapes(x.shape, y.shape))


def _integer_power(context: LoweringContext, x: Tensor, y: Tensor) -> Tensor:
    """Raise integers. A whole exponent gives an exact result, even if its dtype is a float."""
    wide = cast(context, x, INT64), cast(context, y, INT64)
    result = cast(context, context.ufunc("power", *wide), x.dtype)
    if not y.dtype.is_float:
        return result
    inexact = cast(context, context.ufunc("power", cast(context, x, y.dtype), y), x.dtype)
    is_whole = context.ufunc("equal", context.ufunc("floor", y), y)
    return context.ufunc("where", is_whole, result, inexact)


def _raised(context: LoweringContext, exponent: float) -> Tensor:
    x, size, inverse = context.x, abs(exponent), ["reciprocal"] * (exponent < 0)
    if size == 0:  # Even NaN to this power is 1, and every chain would pass a NaN on.
        return context.ufunc("power", x, cast(context, context.tensors[1], x.dtype))
    if size % 1:
        steps = ["sqrt", *inverse] if size == 0.5 else ["log", ("multiply", exponent), "exp"]
        param = elementwise.Param(*steps)  # The constructor takes only public functions.
        chain = ElementwiseOp("_power_base"), *param.chain
        return context.apply(param._replace(chain=chain), x)
    if size in (1, 2, 3, 4):
        return _chain(context, *["multiply"] * int(size - 1), *inverse, inputs=(x,) * int(size))
    if size % 2 == 1:  # For an odd power, the final multiplication by x restores the sign.
        powers = "abs", "log", ("multiply", size - 1), "exp", "multiply"
        return _chain(context, *powers, *inverse, inputs=(x, x))
    return _chain(context, "abs", "log", ("multiply", exponent), "exp")
