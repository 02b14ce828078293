"""This module converts between a file's tensors and the values that its operators compute with.

Rules compute in float32 and int64. A quantised tensor is read through a DequantizeLinear and made
by a QuantizeLinear, which gives ONNX's QDQ form. A narrower integer is cast in the same way.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkernels._core.errors import ModelError
from opkernels._core.tensor import Shape
from opkernels.net.formats.sketch import Rule, Rules, Sketch
from opkernels.net.formats.tensorflow import RULES as TENSORFLOW
from opkernels.net.formats.tflite.tensors import BYTES, Scales, Tensor
from opkernels.net.graph import EXACT_DTYPES

CODES = {"float32": 1} | {dtype: code for code, dtype in EXACT_DTYPES.items()}  # ONNX's
BOUNDS = {"RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}

# A layer's attributes are its options, with the Tensors of its "inputs" and its "outputs".
RULES = Rules()


def operator(*kinds: str, inputs: str = "x") -> Callable[[Rule], Rule]:
    """Return a decorator that registers a rule, with the conversions and the fused activation.

    `inputs` has a letter for each input. The rule gets the value of an "x" or an "i", which must
    hold integers, and a "w" as it is stored. After a "?" they are optional, and a "*" repeats one.
    """

    def register(rule: Rule) -> Rule:
        def apply(s: Sketch, given: Any) -> list[str]:
            layer = s.layer
            pairs = zip(_roles(inputs, len(layer.inputs)), given["inputs"], strict=True)
            s.layer = layer._replace(inputs=tuple(_operand(s, *pair) for pair in pairs))
            made = rule(s, given)
            s.layer, results = layer, [made] if isinstance(made, str) else made
            if len(results) != len(layer.outputs):
                raise ModelError(f"it has {len(layer.outputs)} outputs, not {len(results)}")
            results = [activated(s, y, given.get("activation", "NONE")) for y in results]
            return [_stored(s, *pair) for pair in zip(results, given["outputs"], strict=True)]

        RULES.of(*kinds)(apply)
        return rule

    return register


def plain(inputs: str, **ops: str) -> None:
    """Register operators that become one node with the same inputs and no attributes."""
    operator(*ops, inputs=inputs)(lambda s, _: s.add(ops[s.layer.op], *s.inputs))


def borrowed(inputs: str, **ops: str) -> None:
    """Register operators that are TensorFlow's under another name."""
    operator(*ops, inputs=inputs)(lambda s, given: as_tensorflow(s, ops[s.layer.op], given))


def as_tensorflow(s: Sketch, op: str, given: Any, *inputs: str) -> Any:
    """Translate the layer by the rule for TensorFlow's `op`, with other inputs if any are given."""
    s.layer = s.layer._replace(op=op, inputs=inputs or s.inputs)
    return TENSORFLOW[op](s, given)


def activated(s: Sketch, x: str, function: str) -> str:
    if function == "NONE":
        return x
    if function == "RELU":
        return s.add("Relu", x)
    if function not in BOUNDS:  # LiteRT's kernels ignore the others, or refuse them.
        raise ModelError(f"its fused activation {function} is not supported")
    return s.add("Clip", x, *BOUNDS[function])


def shape_of(s: Sketch, tensor: Tensor) -> Shape:
    """Return a tensor's shape, or the one that the file declares if free sizes hide it."""
    return tensor.shape if (shape := s.shape(tensor.name)) is None else shape


def value_of(s: Sketch, tensor: Tensor) -> str:
    """Return a tensor as floats, int64 or booleans."""
    x = tensor.name
    if not tensor.is_quantised:
        if tensor.is_real or tensor.dtype in ("bool", "int64"):
            return x
        return s.constant(s.value(x)) if s.is_constant(x) else s.add("Cast", x, to=CODES["int64"])
    if not s.is_constant(x):
        return s.add("DequantizeLinear", x, *_constants(s, tensor.scales()))
    (scale, zero_point, axis), values = tensor.scales(), s.value(x)
    shape = [-1 if i == axis else 1 for i in range(values.ndim)]
    return s.constant(
        (values.astype(np.float32) - zero_point.reshape(shape)) * scale.reshape(shape)
    )


def weights_of(s: Sketch, tensor: Tensor, order: Sequence[int], outputs: int = 0) -> str:
    """Return constant weights with their axes in `order`, of which axis `outputs` is the channels.

    Quantised weights stay bytes behind a DequantizeLinear, so that integer kernels can find them.
    """
    values = s.value(tensor.name)
    if values.ndim != len(order) or not values.size:
        raise ModelError(f"its weights have shape {values.shape}")
    if "float" in tensor.dtype:
        return s.constant(values.transpose(order))
    if not (tensor.is_quantised and tensor.dtype in BYTES):
        raise ModelError(f"its weights must be floats or bytes with a scale, not {tensor.dtype}")
    scales = tensor.scales()
    if scales.scale.ndim and scales.axis != order[outputs]:
        raise ModelError(f"its weights have scales along axis {scales.axis}, not {order[outputs]}")
    return _dequantised(s, values.transpose(order), scales._replace(axis=outputs))


def bias_of(s: Sketch, x: Tensor, weights: Tensor, bias: Tensor, channels: int) -> str:
    """Return a bias. An integer one is added to the accumulators, so it has their scale."""
    if (values := s.value(bias.name).ravel()).size != channels:
        raise ModelError(f"its bias has {values.size} values for {channels} channels")
    if "float" in bias.dtype:
        return s.constant(values)
    if not (bias.dtype == "int32" and x.is_quantised and weights.is_quantised):
        raise ModelError(f"its bias cannot be {bias.dtype} if its input is {x.dtype}")
    scale = np.asarray(x.scales().scale * weights.scales().scale)
    return _dequantised(s, values, Scales(scale, np.zeros(scale.shape, np.int32), 0))


def _dequantised(s: Sketch, values: np.ndarray, scales: Scales) -> str:
    inputs = s.constant(values, exact=True), *_constants(s, scales)
    settings = {"axis": scales.axis} if scales.scale.ndim else {}
    return s.add_unfolded("DequantizeLinear", inputs, settings)[0]


def _constants(s: Sketch, scales: Scales) -> tuple[str, str]:
    return s.constant(scales.scale), s.constant(scales.zero_point, exact=True)


def _roles(pattern: str, count: int) -> str:
    required, _, optional = pattern.removesuffix("*").partition("?")
    roles = required + (required[-1] * count if pattern.endswith("*") else optional)
    if not len(required) <= count <= len(roles):
        raise ModelError(f"it cannot take {count} inputs")
    return roles[:count]


def _operand(s: Sketch, role: str, tensor: Tensor) -> str:
    if role == "i" and (tensor.is_real or tensor.dtype == "bool"):
        raise ModelError(f"its input {tensor.name} must hold integers")
    return tensor.name if role == "w" else value_of(s, tensor)


def _stored(s: Sketch, y: str, tensor: Tensor) -> str:
    """Convert a rule's result to the type of its tensor."""
    tensor.check_activation()
    if (dtype := s.dtype(y)) and (dtype.is_float != tensor.is_real):
        wanted = f"{'quantised ' * tensor.is_quantised}{tensor.dtype}"
        raise ModelError(f"its result is {dtype}, and its output {tensor.name} is {wanted}")
    if tensor.is_quantised:
        y = s.add("QuantizeLinear", y, *_constants(s, tensor.scales()))
    if s.is_constant(y):
        return y if "float" in tensor.dtype else s.constant(s.value(y).astype(tensor.dtype), True)
    if tensor.is_real or tensor.dtype in ("bool", "int64"):
        return y
    return s.add("Cast", y, to=CODES[tensor.dtype])
