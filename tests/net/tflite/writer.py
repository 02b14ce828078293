"""TFLite files, written with LiteRT's own schema and with none of the reader's code."""

import copy
import os
import warnings

import flatbuffers
import numpy as np
import pytest

if not os.environ.get("CI"):
    pytest.importorskip("ai_edge_litert", reason="needs ai-edge-litert, of the test extra")

from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

BACK_ENDS = {
    "xnnpack": OpResolverType.BUILTIN,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}
SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


def litert(content, *inputs, back_end="builtin"):
    """LiteRT's outputs by name."""
    with warnings.catch_warnings(action="ignore"):
        model = Interpreter(
            model_content=content, experimental_op_resolver_type=BACK_ENDS[back_end], num_threads=1
        )
    for given, x in zip(model.get_input_details(), inputs, strict=True):
        if tuple(given["shape"]) != x.shape:
            model.resize_tensor_input(given["index"], x.shape)
    model.allocate_tensors()
    for given, x in zip(model.get_input_details(), inputs, strict=True):
        model.set_tensor(given["index"], x)
    model.invoke()
    return {y["name"]: model.get_tensor(y["index"]) for y in model.get_output_details()}


def options(kind, **fields):
    return getattr(schema, f"{kind}OptionsT")(**fields)


class Lite:
    """A model with the input `x`. A tensor is its index, and `g.RELU(x)` adds an operator.

    With a `dtype` of bytes, every real tensor is quantised, from about -`reach` to `reach`.
    """

    def __init__(self, *shape, dtype="float32", reach=4.0, **fields):
        self.main = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(3, [], [self.main], buffers=[schema.BufferT()])
        self.dtype, self.reach, self._rng = dtype, reach, np.random.default_rng(0)
        self.x = self.tensor(shape, name="x", **fields)
        self.main.inputs.append(self.x)

    def tensor(self, shape=(), dtype=None, scale=None, zero=0, axis=0, name=None, **fields):
        if dtype is None and scale is None and self.dtype != "float32":
            scale, zero = self.reach / 128, 125 if self.dtype == "uint8" else -3
        tensor = schema.TensorT(
            list(shape), getattr(schema.TensorType, (dtype or self.dtype).upper()), **fields
        )
        tensor.name = f"t{len(self.main.tensors)}" if name is None else name
        if scale is not None:
            scales = np.ravel(scale).tolist()
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero] * len(scales), quantizedDimension=axis
            )
        self.main.tensors.append(tensor)
        return np.intp(len(self.main.tensors) - 1)

    def constant(self, values, **fields):
        if not isinstance(values, np.ndarray | np.generic):
            values = np.array(values, "float32" if np.array(values).dtype == float else "int32")
        self.model.buffers.append(schema.BufferT(np.frombuffer(values.tobytes(), np.uint8)))
        place = len(self.model.buffers) - 1
        return self.tensor(values.shape, values.dtype.name, buffer=place, **fields)

    def weights(self, *shape, axis=None, dtype=None):
        """Random weights. Those in int8 have a scale for each place along `axis`, if any."""
        values, dtype = self._rng.uniform(-1, 1, shape), dtype or self.dtype
        reach = 1 if axis is None else (np.prod(shape) / shape[axis]) ** -0.5
        if "float" in dtype:
            return self.constant((values * reach).astype(dtype))
        count, zero = (shape[axis] if axis is not None else 1, 0) if dtype == "int8" else (1, 131)
        scale = reach / 120 * self._rng.uniform(0.5, 1.5, count)
        levels = (np.rint(values * 120) + zero).astype(dtype)
        return self.constant(levels, scale=scale, zero=zero, axis=axis or 0)

    def bias(self, x, weights, count):
        values = self._rng.uniform(-1, 1, count)
        if self.dtype == "float32":
            return self.constant(np.float32(values))
        own, other = (self.main.tensors[i].quantization.scale for i in (x, weights))
        scale = np.float32(own) * np.float32(other)
        return self.constant(np.int32(values / scale), scale=scale)

    def __getattr__(self, op):
        return lambda *inputs, **settings: self.operator(op, *inputs, **settings)

    def operator(self, op, *inputs, parts=None, outputs=None, custom=None, **fields):
        """Add an operator, whose results become the model's outputs. Options come last."""
        code = getattr(schema.BuiltinOperator, op, schema.BuiltinOperator.CUSTOM)
        version = 2 if op == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), op, version, code))
        added = schema.OperatorT(len(self.model.operatorCodes) - 1, customOptions=custom)
        if inputs and (kind := type(inputs[-1]).__name__).endswith("OptionsT"):
            inputs, added.builtinOptions = inputs[:-1], copy.copy(inputs[-1])
            added.builtinOptionsType = getattr(schema.BuiltinOptions, kind[:-1])
        added.inputs = [x if isinstance(x, np.intp) else self.constant(x) for x in inputs]
        added.outputs = outputs or [self.tensor(**fields) for _ in range(parts or 1)]
        self.main.operators.append(added)
        self.main.outputs = list(added.outputs)
        return added.outputs if parts or outputs else added.outputs[0]

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, folder):
        (file := folder / "net.tflite").write_bytes(self.content())
        return [file]

    def sample(self):
        shape = self.main.tensors[self.x].shape
        if self.dtype == "float32":
            return np.float32(self._rng.uniform(-self.reach, self.reach, shape))
        return self._rng.integers(0, 256, shape).astype(self.dtype)


def window(kind, padding=SAME, stride=(1, 1), act=0, **fields):
    sides = {"strideH": stride[0], "strideW": stride[1]}
    return options(kind, padding=padding, fusedActivationFunction=act, **sides, **fields)


def conv(g, x, *shape, weights=None, **settings):
    weights = g.weights(*shape, axis=0) if weights is None else weights
    return g.CONV_2D(x, weights, g.bias(x, weights, shape[0]), window("Conv2D", **settings))


def depthwise(g, x, *shape, **settings):
    weights = g.weights(1, *shape, axis=3)
    bias = g.bias(x, weights, shape[-1])
    return g.DEPTHWISE_CONV_2D(x, weights, bias, window("DepthwiseConv2D", **settings))


def dense(g, x, *shape, **fields):
    weights = g.weights(*shape, axis=0)
    bias = g.bias(x, weights, shape[0])
    return g.FULLY_CONNECTED(x, weights, bias, options("FullyConnected", **fields))


def classifier(dtype="float32", **fields):
    """A small MobileNetV3, with a gate, a residual and a resized branch."""
    g = Lite(1, 12, 12, 3, dtype=dtype, **fields)
    x = g.HARD_SWISH(conv(g, g.x, 8, 3, 3, 3, stride=(2, 2)), name="stem")
    y = depthwise(g, g.PAD(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 3, 8, padding=VALID, act=RELU6)
    gate = conv(g, g.MEAN(y, [1, 2], options("Reducer", keepDims=True)), 8, 1, 1, 8)
    x = g.ADD(x, g.MUL(y, gate), options("Add"))
    y = g.MAX_POOL_2D(x, window("Pool2D", stride=(2, 2), filterWidth=2, filterHeight=2))
    y = g.RESIZE_BILINEAR(y, [6, 6], options("ResizeBilinear", halfPixelCenters=True))
    x = g.CONCATENATION(x, y, options("Concatenation", axis=3))
    x = g.STRIDED_SLICE(x, [0, 0, 0, 0], [1, 6, 6, 16], [1, 2, 2, 1], options("StridedSlice"))
    dense(g, g.RESHAPE(x, [-1, 144]), 5, 144)
    return g
