"""These rules translate the Torch7 modules that compute. Each gets the module's fields as `m`."""

import functools
import math
from typing import Any

import numpy as np

from opkernels._core.errors import ModelError
from opkernels.net.formats.sketch import Rules, Sketch
from opkernels.net.limits import checked_window

CONVOLUTIONS = ("SpatialConvolution", "SpatialConvolutionMM", "SpatialDilatedConvolution")
_TABLES = {
    "CAddTable": "Add",
    "CSubTable": "Sub",
    "CMulTable": "Mul",
    "CDivTable": "Div",
    "CMaxTable": "Max",
}

RULES = Rules()
RULES.plain(ReLU="Relu", Tanh="Tanh", Sigmoid="Sigmoid", Abs="Abs", Exp="Exp", Log="Log")


@RULES.of(*CONVOLUTIONS, "SpatialFullConvolution")
def _convolution(s: Sketch, m: Any) -> str:
    settings, groups = _window(m), int(m.get("groups", 1))
    op, sizes = "Conv", (m["nOutputPlane"], m["nInputPlane"] // groups)
    if s.layer.op == "SpatialFullConvolution":
        op, sizes = "ConvTranspose", (m["nInputPlane"], m["nOutputPlane"] // groups)
        settings["output_padding"] = checked_window((m.get("adjH", 0), m.get("adjW", 0)))
    weight = _weights(s, m, "weight", (*sizes, *settings["kernel_shape"]))
    return s.add(op, s.x, weight, *_bias(s, m, m["nOutputPlane"]), group=groups, **settings)


@RULES.of("Linear")
def _linear(s: Sketch, m: Any) -> str:
    weight = _weights(s, m, "weight")
    return s.add("Gemm", s.add("Flatten", s.x), weight, *_bias(s, m, len(weight)), transB=1)


@RULES.of("SpatialBatchNormalization", "BatchNormalization")
def _batch_norm(s: Sketch, m: Any) -> str:
    mean, epsilon = _weights(s, m, "running_mean"), float(m["eps"])
    if "running_var" in m:
        variance = _weights(s, m, "running_var", mean.shape)
    else:  # Despite its name, running_std is 1 / √(variance + ε).
        variance, epsilon = _weights(s, m, "running_std", mean.shape) ** -2.0, 0.0
    scale = _weights(s, m, "weight", mean.shape) if _has(m, "weight") else np.ones(mean.shape)
    (shift,) = _bias(s, m, mean.size) or [np.zeros(mean.shape)]
    return s.add("BatchNormalization", s.x, scale, shift, mean, variance, epsilon=epsilon)


@RULES.of("InstanceNormalization")
def _instance_norm(s: Sketch, m: Any) -> str:
    """Translate the instance normalisation that the style-transfer networks define."""
    scale, shift = (s.per_channel(_weights(s, m, key), s.x) for key in ("weight", "bias"))
    return s.add("Add", s.add("Mul", s.standardised(s.x, [2, 3], float(m["eps"])), scale), shift)


@RULES.of("SpatialMaxPooling")
def _max_pooling(s: Sketch, m: Any) -> str:
    return s.add("MaxPool", s.x, ceil_mode=_rounds_up(m), **_window(m))


@RULES.of("SpatialMaxUnpooling")
def _unpooling(s: Sketch, _: Any) -> str:
    return s.unpool(*s.inputs)


@RULES.of("SpatialAveragePooling")
def _average_pooling(s: Sketch, m: Any) -> str:
    counted = m.get("count_include_pad", True) and "EXCLUDE" not in str(m.get("mode"))
    flags = {"ceil_mode": _rounds_up(m), "count_include_pad": int(bool(counted))}
    y = s.add("AveragePool", s.x, **flags, **_window(m))
    return y if m.get("divide", True) else s.add("Mul", y, float(m["kH"] * m["kW"]))


@RULES.of("SpatialCrossMapLRN", "SpatialCrossResponseNormalization")
def _lrn(s: Sketch, m: Any) -> str:
    settings = {"alpha": float(m["alpha"]), "beta": float(m["beta"]), "bias": float(m.get("k", 1))}
    return s.add("LRN", s.x, size=int(m["size"]), **settings)


@RULES.of("SoftMax", "LogSoftMax", "SpatialSoftMax", "SpatialLogSoftMax")
def _softmax(s: Sketch, m: Any) -> str:
    op = "LogSoftmax" if "Log" in s.layer.op else "Softmax"
    if s.rank(s.x) > 2 and "INSTANCE" in str(m.get("mode")):  # This cudnn mode spans a whole image.
        return s.add("Reshape", s.add(op, s.add("Flatten", s.x), axis=1), s.add("Shape", s.x))
    return s.add(op, s.x, axis=min(s.rank(s.x) - 1, 1))


@RULES.of("Normalize")
def _normalize(s: Sketch, m: Any) -> str:
    power, magnitudes = float(m["p"]), s.add("Abs", s.x)
    if power == math.inf:
        return s.add(
            "Div", s.x, s.add("Add", s.add("ReduceMax", magnitudes, [-1]), float(m["eps"]))
        )
    total = s.add("Add", s.add("ReduceSum", s.add("Pow", magnitudes, power), [-1]), float(m["eps"]))
    return s.add("Div", s.x, s.add("Pow", total, 1 / power))


@RULES.of("PReLU")
def _prelu(s: Sketch, m: Any) -> str:
    return s.add("PRelu", s.x, s.per_channel(_weights(s, m, "weight").ravel(), s.x))


@RULES.of("LeakyReLU")
def _leaky_relu(s: Sketch, m: Any) -> str:
    return s.add("LeakyRelu", s.x, alpha=float(m["negval"]))


@RULES.of("ELU")
def _elu(s: Sketch, m: Any) -> str:
    return s.add("Elu", s.x, alpha=float(m.get("alpha", 1)))


@RULES.of("HardTanh", "Clamp", "ReLU6")
def _clamp(s: Sketch, m: Any) -> str:
    low, high = (0, 6) if s.layer.op == "ReLU6" else (m.get("min_val", -1), m.get("max_val", 1))
    return s.add("Clip", s.x, float(low), float(high))


@RULES.of("Threshold")
def _threshold(s: Sketch, m: Any) -> str:
    """Translate a Threshold as a maximum, which needs its threshold and its value to be equal.

    They may differ by 1e-6, since old classifiers write ReLU as (0, 1e-6) or the default (1e-6, 0).
    """
    threshold, value = float(m["threshold"]), float(m["val"])
    if abs(threshold - value) > 1e-6:
        raise ModelError(f"its threshold and its value must be equal, not {threshold} and {value}")
    return s.add("Max", s.x, value)


@RULES.of("Square", "Sqrt", "Power")
def _power(s: Sketch, m: Any) -> str:
    return s.add("Pow", s.x, {"Square": 2.0, "Sqrt": 0.5}.get(s.layer.op) or float(m["pow"]))


@RULES.of("MulConstant", "AddConstant")
def _with_constant(s: Sketch, m: Any) -> str:
    return s.add(s.layer.op[:3], s.x, float(m["constant_scalar"]))


@RULES.of("Mul", "CMul", "Add", "CAdd")
def _with_weights(s: Sketch, m: Any) -> str:
    op = s.layer.op[-3:]
    return s.add(op, s.x, _weights(s, m, "weight" if op == "Mul" else "bias"))


@RULES.of("Dropout", "SpatialDropout")
def _dropout(s: Sketch, m: Any) -> str:
    """Scale by 1 - p, except for version 2 of Dropout, which scales during training instead."""
    return s.x if m.get("v2") or not m["p"] else s.add("Mul", s.x, 1 - float(m["p"]))


@RULES.of(*_TABLES)
def _table(s: Sketch, _: Any) -> str:
    return functools.reduce(functools.partial(s.add, _TABLES[s.layer.op]), s.inputs)


def _rounds_up(m: Any) -> int:
    """Return a pooling's `ceil_mode`. The package inn always rounds up, as Caffe does."""
    return int(bool(m.get("ceil_mode")) or m["class"].startswith("inn."))


def _has(m: Any, key: str) -> bool:
    return isinstance(m.get(key), np.ndarray) and m[key].size > 0


def _weights(s: Sketch, m: Any, key: str, shape: Any = None) -> np.ndarray:
    """Return a float32 copy of a field, so that the graph does not keep the file's bytes alive."""
    if not _has(m, key):
        raise ModelError(f"it has no {key}")
    if shape is not None and m[key].size != math.prod(shape):
        raise ModelError(f"its {key} must have shape {tuple(shape)}, not {m[key].shape}")
    shape = s.reserve(m[key].shape if shape is None else shape)
    return np.reshape(m[key].astype(np.float32), shape)


def _bias(s: Sketch, m: Any, size: int) -> list[np.ndarray]:
    return [_weights(s, m, "bias", (size,))] if _has(m, "bias") else []


def _window(m: Any) -> dict[str, Any]:
    def sides(stem: str, default: int) -> tuple[int, ...]:
        return checked_window(m.get(stem + axis, default) for axis in "HW")

    settings = {"kernel_shape": checked_window((m["kH"], m["kW"])), "strides": sides("d", 1)}
    settings |= {"dilations": sides("dilation", 1)} if "dilationH" in m else {}
    return settings | {"pads": sides("pad", m.get("padding", 0)) * 2}
