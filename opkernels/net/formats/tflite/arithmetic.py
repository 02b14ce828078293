"""These rules translate TFLite's elementwise operators, conversions and reductions."""

import functools
import math
from typing import Any

from opkernels._core.errors import ModelError
from opkernels.net.formats.sketch import Sketch
from opkernels.net.formats.tflite.operands import (
    BOUNDS,
    CODES,
    RULES,
    activated,
    as_tensorflow,
    borrowed,
    operator,
    plain,
    shape_of,
)
from opkernels.net.formats.tflite.schema import REDUCTIONS

_LEAST_NORM = 1e-6  # L2_NORMALIZATION divides by no less than this.

plain(
    "x", ABS="Abs", NEG="Neg", SIGN="Sign", EXP="Exp", LOG="Log", SQRT="Sqrt", SIN="Sin", COS="Cos",
    FLOOR="Floor", CEIL="Ceil", ROUND="Round", LOGISTIC="Sigmoid", TANH="Tanh", ELU="Elu",
    HARD_SWISH="HardSwish", LOG_SOFTMAX="LogSoftmax", LOGICAL_NOT="Not",
)  # fmt: skip
plain(
    "xx", ADD="Add", SUB="Sub", MUL="Mul", DIV="Div", POW="Pow", MAXIMUM="Max", MINIMUM="Min",
    PRELU="PRelu", EQUAL="Equal", LESS="Less", LESS_EQUAL="LessOrEqual", GREATER="Greater",
    GREATER_EQUAL="GreaterOrEqual", LOGICAL_AND="And", LOGICAL_OR="Or",
)  # fmt: skip
plain("xxx", SELECT_V2="Where")
borrowed("x", LEAKY_RELU="LeakyRelu", RSQRT="Rsqrt", SQUARE="Square")
borrowed("xx", SQUARED_DIFFERENCE="SquaredDifference")
operator("QUANTIZE", "DEQUANTIZE")(lambda s, _: s.x)  # Reading and storing do all the work.
operator("RELU", *BOUNDS)(lambda s, _: activated(s, s.x, s.layer.op))
operator("NOT_EQUAL", inputs="xx")(lambda s, _: s.add("Not", s.add("Equal", *s.inputs)))


@operator("ADD_N", inputs="x*")
def _sum(s: Sketch, _: Any) -> str:
    return functools.reduce(functools.partial(s.add, "Add"), s.inputs)


@RULES.of("CAST")
def _cast(s: Sketch, given: Any) -> str:
    """Cast the values as they are stored, whatever their scale."""
    (x,), (result,) = s.inputs, given["outputs"]
    result.check_activation()
    if s.is_constant(x):
        return s.constant(s.value(x).astype(result.dtype), exact=True)
    return s.add("Cast", x, to=CODES[result.dtype])


@operator("FLOOR_DIV", "FLOOR_MOD", inputs="xx")
def _floor_div(s: Sketch, given: Any) -> str:
    (x, divisor), is_mod = s.inputs, s.layer.op == "FLOOR_MOD"
    if not given["inputs"][0].is_real:
        return str(as_tensorflow(s, "FloorMod" if is_mod else "FloorDiv", given))
    if not is_mod:
        return s.add("Floor", s.add("Div", x, divisor))
    # ONNX's remainder of floats has the sign of x, and this one has the divisor's.
    rest = s.add("Mod", x, divisor, fmod=1)
    differs = s.add("Less", s.add("Mul", rest, s.add("Sign", divisor)), 0.0)
    return s.add("Where", differs, s.add("Add", rest, divisor), rest)


@operator("SELECT", inputs="xxx")
def _select(s: Sketch, given: Any) -> str:
    """Select by a condition, which chooses along the first axis if it is a vector."""
    condition, x, y = s.inputs
    own, rank = (len(shape_of(s, tensor)) for tensor in given["inputs"][:2])
    if own == 1 < rank:
        condition = s.add("Unsqueeze", condition, list(range(1, rank)))
    return s.add("Where", condition, x, y)


@operator("GELU")
def _gelu(s: Sketch, given: Any) -> str:
    """Spell GELU out, since this opset lacks it. A pass recognises the spelling."""
    if given["approximate"]:
        cube = s.add("Mul", s.add("Mul", s.x, s.x), s.x)
        inner = s.add("Add", s.x, s.add("Mul", cube, 0.044715))
        gate = s.add("Tanh", s.add("Mul", inner, math.sqrt(2 / math.pi)))
    else:
        gate = s.add("Erf", s.add("Mul", s.x, math.sqrt(0.5)))
    return s.add("Mul", s.add("Mul", s.x, 0.5), s.add("Add", gate, 1.0))


@operator("SOFTMAX")
def _softmax(s: Sketch, given: Any) -> str:
    return s.add("Softmax", s.x if given["beta"] == 1 else s.add("Mul", s.x, float(given["beta"])))


@operator("L2_NORMALIZATION")
def _normalise(s: Sketch, _: Any) -> str:
    return s.add("Div", s.x, s.add("Max", s.add("ReduceL2", s.x, [-1]), _LEAST_NORM))


@operator(*REDUCTIONS, inputs="xi")
def _reduce(s: Sketch, given: Any) -> str:
    axes, op = sorted(set(s.value(s.inputs[1]).flat)), f"Reduce{REDUCTIONS[s.layer.op]}"
    return s.add(op, s.x, axes, keepdims=int(given["keep_dims"])) if axes else s.x


@operator("ARG_MAX", "ARG_MIN", inputs="xi")
def _arg_max(s: Sketch, _: Any) -> str:
    if (axis := s.value(s.inputs[1])).size != 1:
        raise ModelError("its axis must be one number")
    op = "ArgMax" if s.layer.op == "ARG_MAX" else "ArgMin"
    return s.add(op, s.x, axis=axis.item(), keepdims=0)


@operator("TOPK_V2", inputs="xi")
def _top_k(s: Sketch, _: Any) -> tuple[str, ...]:
    return s.add_unfolded("TopK", (s.x, s.add("Reshape", s.inputs[1], [1])), {}, outputs=2)
