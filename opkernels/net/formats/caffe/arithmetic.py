"""These rules translate the Caffe layers that compute without weights."""

import functools
import math
import re
from typing import Any

from opkernels._core.errors import ModelError
from opkernels._core.integers import axis_of
from opkernels.net.formats.caffe.layers import RULES, rule
from opkernels.net.formats.schema import enum_name
from opkernels.net.formats.sketch import Sketch

RULES.plain(Sigmoid="Sigmoid", TanH="Tanh", AbsVal="Abs", BNLL="Softplus")


@rule("relu", "ReLU", "ReLU6")
def _relu(s: Sketch, p: Any) -> str:
    y = s.add("LeakyRelu", s.x, alpha=p.negative_slope) if p.negative_slope else s.add("Relu", s.x)
    return s.add("Min", y, 6.0) if s.layer.op == "ReLU6" else y


@rule("elu", "ELU")
def _elu(s: Sketch, p: Any) -> str:
    return s.add("Elu", s.x, alpha=p.alpha)


@rule("clip", "Clip")
def _clip(s: Sketch, p: Any) -> str:
    return s.add("Clip", s.x, p.min, p.max)


@rule("swish", "Swish")
def _swish(s: Sketch, p: Any) -> str:
    return s.add("Mul", s.x, s.add("Sigmoid", _times(s, s.x, p.beta)))


@rule("power", "Power")
def _power(s: Sketch, p: Any) -> str:
    return _affine(s, p) if p.power == 1 else s.add("Pow", _affine(s, p), p.power)


@rule("exp", "Exp")
def _exp(s: Sketch, p: Any) -> str:
    return s.add("Exp", _times(s, _affine(s, p), _log_of_base(p)))


@rule("log", "Log")
def _log(s: Sketch, p: Any) -> str:
    return _times(s, s.add("Log", _affine(s, p)), 1 / _log_of_base(p))


@rule("eltwise", "Eltwise")
def _eltwise(s: Sketch, p: Any) -> str:
    shapes = {s.shape(x) for x in s.inputs} - {None}
    if len(s.inputs) < 2 or len(shapes) > 1 or len(p.coeff) not in (0, len(s.inputs)):
        raise ModelError(
            "it needs two or more bottoms of one shape, and a coeff for each or for none, not"
            f" {len(p.coeff)} for {[s.shape(x) for x in s.inputs]}"
        )
    op = {"SUM": "Add", "PROD": "Mul", "MAX": "Max"}[enum_name(p, "operation")]
    factors = p.coeff if p.coeff and op == "Add" else [1] * len(s.inputs)
    terms = [_times(s, x, factor) for x, factor in zip(s.inputs, factors, strict=True)]
    return functools.reduce(functools.partial(s.add, op), terms)


@RULES.of("Axpy")
def _axpy(s: Sketch, _: Any) -> str:
    """Translate SENet's Axpy layer: gates * x + y, with one gate per channel."""
    gates, x, y = s.inputs
    return s.add("Add", s.add("Mul", x, s.add("Reshape", gates, [0, 0, 1, 1])), y)


@rule("softmax", "Softmax")
def _softmax(s: Sketch, p: Any) -> str:
    return s.add("Softmax", s.x, axis=p.axis)


@rule("mvn", "MVN")
def _mvn(s: Sketch, p: Any) -> str:
    axes = list(range(1 if p.across_channels else 2, s.rank(s.x)))
    y = s.add("Sub", s.x, s.add("ReduceMean", s.x, axes))
    if not p.normalize_variance:
        return y
    spread = s.add("Sqrt", s.add("ReduceMean", s.add("Mul", y, y), axes))
    return s.add("Div", y, s.add("Add", spread, p.eps))


@rule("reduction", "Reduction")
def _reduction(s: Sketch, p: Any) -> str:
    kind, x, rank = enum_name(p, "operation"), s.x, s.rank(s.x)
    x = s.add("Abs", x) if kind == "ASUM" else s.add("Mul", x, x) if kind == "SUMSQ" else x
    op, axes = "ReduceMean" if kind == "MEAN" else "ReduceSum", range(axis_of(p.axis, rank), rank)
    return _times(s, s.add(op, x, list(axes), keepdims=0), p.coeff)


@rule("dropout", "Dropout")
def _dropout(s: Sketch, p: Any) -> str:
    return _times(s, s.x, 1 if p.scale_train else 1 - p.dropout_ratio)


@rule("python", "Python SpatialDropoutLayer")
def _spatial_dropout(s: Sketch, p: Any) -> str:
    """Translate ENet's spatial dropout, which scales its input up at inference."""
    if not (found := re.search(r"""['"]p['"]\s*:\s*['"]?(0?\.\d+|0)\b""", p.param_str)):
        raise ModelError(f"its param_str must give p, not be {p.param_str!r:.60}")
    return _times(s, s.x, 1 / (1 - float(found[1])))


def _times(s: Sketch, x: str, factor: float) -> str:
    return x if factor == 1 else s.add("Mul", x, float(factor))


def _affine(s: Sketch, p: Any) -> str:
    y = _times(s, s.x, p.scale)
    return s.add("Add", y, p.shift) if p.shift else y


def _log_of_base(p: Any) -> float:
    if p.base != -1 and not p.base > 0:
        raise ModelError(f"its base must be positive, or -1 for e, not {p.base}")
    return 1 if p.base == -1 else math.log(p.base)
