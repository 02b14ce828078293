"""These rules lower casts, comparisons, selections, rounding, and the other ufuncs."""

import numpy as np

from opkernels import transpose
from opkernels._core import dtypes
from opkernels._core.dtypes import UINT8, DType
from opkernels._core.errors import ModelError
from opkernels.net.graph import EXACT_DTYPES
from opkernels.net.lowering.context import LoweringContext, rule
from opkernels.net.program import Tensor

_NAMED_ALIKE = (
    "Where", "Equal", "Less", "IsNaN", "And", "Or", "Xor", "Not", "Sign", "Floor", "Ceil", "Round",
    "Sin", "Cos", "Tan", "Asin", "Acos", "Atan",
)  # fmt: skip
_UFUNCS = {op: op.lower() for op in _NAMED_ALIKE} | {
    "LessOrEqual": "less_equal",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
}
_FLOAT_CODES = 1, 10, 11, 16  # These are ONNX's codes for float32, float16, float64 and bfloat16.


@rule(*_UFUNCS, data=None)
def _ufunc(context: LoweringContext) -> Tensor:
    return context.ufunc(_UFUNCS[context.node.op], *context.tensors)


@rule("Greater", "GreaterOrEqual", data=2)
def _greater(context: LoweringContext) -> Tensor:
    function = "less" if context.node.op == "Greater" else "less_equal"
    return context.ufunc(function, *reversed(context.tensors))


@rule("BitwiseNot")
def _invert(context: LoweringContext) -> Tensor:
    return context.ufunc("xor", context.x, context.x.constant_like(~np.zeros((), context.x.dtype)))


@rule("Mod", data=2)
def _mod(context: LoweringContext) -> Tensor:
    return context.ufunc("fmod" if context.attribute("fmod") else "mod", *context.tensors)


@rule("IsInf")
def _is_inf(context: LoweringContext) -> Tensor:
    x, signs = context.x, [context.attribute(f"detect_{n}", 1) for n in ("negative", "positive")]
    if all(signs):
        return context.ufunc("isinf", x)
    wanted = -np.inf if signs[0] else np.inf if signs[1] else np.nan
    return context.ufunc("equal", x, x.constant_like(wanted))


@rule("ThresholdedRelu")
def _thresholded_relu(context: LoweringContext) -> Tensor:
    x = context.x
    above = context.ufunc("less", x.constant_like(context.attribute("alpha", 1.0)), x)
    return context.ufunc("where", above, x, x.constant_like(0.0))


@rule("Shrink")
def _shrink(context: LoweringContext) -> Tensor:
    x, limit, bias = context.x, context.attribute("lambd", 0.5), context.attribute("bias", 0.0)
    outside = context.ufunc("less", x.constant_like(limit), context.compute([x], "abs"))
    moved = context.compute([context.ufunc("sign", x), x], ("multiply", -bias), "add")
    return context.ufunc("where", outside, moved, x.constant_like(0.0))


@rule("Cast")
def _cast(context: LoweringContext) -> Tensor:
    if (to := context.attribute("to")) in _FLOAT_CODES:
        return cast(context, context.x, context.dtype)
    if to not in EXACT_DTYPES:
        raise ModelError(f"no device has the type with ONNX's code {to}")
    return cast(context, context.x, dtypes.of(EXACT_DTYPES[to]))


@rule("CastLike", data=2)
def _cast_like(context: LoweringContext) -> Tensor:
    x, like = context.tensors
    return cast(context, x, like.dtype)


def cast(context: LoweringContext, x: Tensor, dtype: DType) -> Tensor:
    """Convert a tensor. Every float already has the model's dtype, so floats stay as they are."""
    if x.dtype == dtype or (x.dtype.is_float and dtype.is_float):
        return x
    if x.dtype == UINT8 and dtype.is_float:  # This is exact, so it can join a change of layout.
        return context.apply(transpose.Param(list(range(len(x.shape))), dtype=dtype), x)
    return context.ufunc("cast", x, dtype=dtype)
