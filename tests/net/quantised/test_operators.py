"""Each quantised operator has an integer kernel, and is within 1 of ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

from opkernels import net
from tests.net.onnx_text import parsed

SHAPE = (2, 8, 9, 11)
_rng = np.random.default_rng(0)
CONSTANTS = {
    "a_scale": np.float32(0.031), "b_scale": np.float32(0.043), "y_scale": np.float32(0.052),
    "dense": _rng.integers(-127, 128, (12, 8, 3, 3), np.int8),
    "depthwise": _rng.integers(-127, 128, (8, 1, 5, 5), np.int8),
    "unsigned": _rng.integers(0, 256, (8, 8, 1, 1), np.uint8),
    "matrix": _rng.integers(-127, 128, (11, 6), np.int8),
    "scales": _rng.uniform(1e-3, 3e-3, 12).astype("f"), "scale": np.float32(4e-3),
    "middle": np.uint8(117), "zeros": np.zeros(12, np.int8),
    "bias": _rng.integers(-9000, 9000, 12, np.int32),
    "twice": np.float32([1, 1, 2, 2]), "pads": np.int64([0, 0, 1, 2, 0, 0, 2, 1]),
}  # fmt: skip
_DENSE = (
    "w = DequantizeLinear<axis=0>(dense, scales, zeros) steps = Mul(a_scale, scales)"
    " c = DequantizeLinear<axis=0>(bias, steps)"
)
# Each has the float nodes that make t of a and b, and the operator that then does the work.
CASES = {
    "conv": (f"{_DENSE} t = Conv<pads=[1,1,1,1], strides=[2,1]>(a, w, c)", "quantised conv2d"),
    "conv and relu": (f"{_DENSE} s = Conv(a, w, c) t = Relu(s)", "quantised conv2d"),
    "depthwise": (
        "w = DequantizeLinear(depthwise, scale) t = Conv<group=8, pads=[2,2,2,2]>(a, w)",
        "quantised conv2d",
    ),
    "uint8 weights and a residual": (
        "w = DequantizeLinear(unsigned, scale, middle) s = Conv(a, w) t = Add(s, b)",
        "quantised conv2d",
    ),
    "dense": ("w = DequantizeLinear(matrix, scale) t = MatMul(a, w)", "quantised conv2d"),
    "add": ("t = Add(a, b)", "quantised add"),
    "subtract": ("t = Sub(a, b)", "quantised add"),
    "multiply": ("t = Mul(a, b)", "quantised multiply"),
    "silu": ("s = Sigmoid(a) t = Mul(a, s)", "lookup"),
    "hard swish": ("t = HardSwish(a)", "lookup"),
    "max pool": ("t = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)", "quantised pool"),
    "average": ("t = AveragePool<kernel_shape=[3,2], pads=[1,1,1,0]>(a)", "quantised pool"),
    "global average": ("t = GlobalAveragePool(a)", "quantised pool"),
    "concat": ("t = Concat<axis=1>(a, b)", "lookup"),
    "nearest": ('t = Resize(a, "", twice)', "quantised interpolate"),
    "linear": ('t = Resize<mode="linear">(a, "", twice)', "quantised interpolate"),
    "pad": ("t = Pad(a, pads)", "pad"),
}


def onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # AVX2 would saturate.
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)[0]


def on_bytes(body, dtype, rng):
    """A model of two quantised tensors and its inputs."""
    low, sizes = np.iinfo(dtype).min, ",".join(map(str, SHAPE))
    zeros = {f"{x}_zero": np.array(low + n, dtype) for x, n in (("a", 140), ("b", 99), ("y", 120))}
    signature = f"({dtype}[{sizes}] qa, {dtype}[{sizes}] qb) => ({dtype}[?,?,?,?] y)"
    inputs = {x: rng.integers(low, low + 256, SHAPE, dtype) for x in ("qa", "qb")}
    return parsed(19, signature, body, **CONSTANTS, **zeros), inputs


def qdq(name, dtype, rng):
    reading = (f"{x} = DequantizeLinear(q{x}, {x}_scale, {x}_zero)" for x in "ab")
    body = f"{' '.join(reading)} {CASES[name][0]} y = QuantizeLinear(t, y_scale, y_zero)"
    return on_bytes(body, dtype, rng)


def operators(model, inputs):
    return {row.operator for row in model.profile(inputs).rows}


@pytest.fixture(autouse=True)
def _short_profiles(monkeypatch):
    monkeypatch.setattr("opkernels.net.execution.profile.MIN_SECONDS", 0)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("name", CASES)
def test_qdq(name, dtype, rng):
    file, inputs = qdq(name, dtype, rng)
    model = net.compile(net.load(file), "reference")
    result, expected = model(inputs), onnx_runtime(file, inputs)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert np.abs(result.astype(int) - expected).max() <= 1
    assert np.mean(result != expected) < 0.05
    assert CASES[name][1] in (found := operators(model, inputs))
    assert not found & {"quantise", "dequantise"}


@pytest.mark.sample(opencl={"name": ["uint8 weights and a residual", "multiply", "linear"]})
@pytest.mark.parametrize("name", CASES)
def test_every_device_gives_the_references_bytes(name, device, rng):
    file, inputs = qdq(name, "int8", rng)
    result, expected = (net.compile(net.load(file), d)(inputs) for d in (device, "reference"))
    np.testing.assert_array_equal(result, expected, strict=True)


_A, _B, _Y = (f"{x}_scale, {x}_zero" for x in "aby")


@pytest.mark.parametrize(
    "node",
    [
        f"QLinearConv(qa, {_A}, unsigned, scale, middle, {_Y})",
        f"com.microsoft.QLinearAdd(qa, {_A}, qb, {_B}, {_Y})",
        f"com.microsoft.QLinearMul(qa, {_A}, qb, {_B}, {_Y})",
        f"com.microsoft.QLinearConcat<axis=2>({_Y}, qa, {_A}, qb, {_B})",
        f"com.microsoft.QLinearLeakyRelu<alpha=0.2>(qa, {_A}, {_Y})",
        f"com.microsoft.QLinearSigmoid(qa, {_A}, scale, y_zero)",
        f"com.microsoft.QLinearGlobalAveragePool<channels_last=1>(qa, {_A}, {_Y})",
        f"com.microsoft.QLinearAveragePool<kernel_shape=[2,3]>(qa, {_A}, {_Y})",
        f"com.microsoft.QLinearSoftmax<axis=1, opset=13>(qa, {_A}, scale, y_zero)",
    ],
    ids=lambda node: node.partition("QLinear")[2][:8],
)
def test_qoperator(node, rng):
    file, inputs = on_bytes(f"y = {node}", "uint8", rng)
    file.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    result = net.compile(net.load(file), "reference")(inputs)
    assert np.abs(result.astype(int) - onnx_runtime(file, inputs)).max() <= 1


def test_what_has_no_integer_kernel_shows_in_the_profile(rng):
    body = f"a = DequantizeLinear(qa, {_A}) t = Softmax(a) y = QuantizeLinear(t, scale, y_zero)"
    file, inputs = on_bytes(body, "uint8", rng)
    model = net.compile(net.load(file), "reference")
    assert operators(model, inputs) == {"dequantise", "softmax", "quantise"}


def test_an_argmax_reads_the_bytes(any_device, rng):
    body = f"a = DequantizeLinear(qa, {_A}) y = ArgMax<axis=1>(a)"
    file, inputs = on_bytes(body, "int8", rng)
    file.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    model = net.compile(net.load(file), any_device)
    np.testing.assert_array_equal(model(inputs), inputs["qa"].argmax(1, keepdims=True))
    assert "dequantise" not in operators(model, inputs)


def test_ties_go_to_even_and_the_ends_saturate(any_device):
    file = parsed(
        19, "(float[9] x) => (int8[9] y)", "y = QuantizeLinear(x, scale, zero)",
        scale=np.float32(2), zero=np.int8(0),
    )  # fmt: skip
    x = np.float32([1, 3, 5, -1, -5, 1e30, -1e30, np.inf, np.nan])
    result = net.compile(net.load(file), any_device)(x)
    assert result.tolist() == [0, 2, 2, 0, -2, 127, -128, 127, -128]


@pytest.mark.parametrize(("count", "exact"), [(4, 64516), (2001, 32274129)])
def test_integer_sums_neither_saturate_nor_round(any_device, count, exact):
    signature = f"(int8[1,{count}] x) => (int32[1,1] y)"
    file = parsed(19, signature, "y = MatMulInteger(x, w)", w=np.full((count, 1), 127, np.int8))
    result = net.compile(net.load(file), any_device)(np.full((1, count), 127, np.int8))
    assert result.tolist() == [[exact]]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_integer_convolution_of_each_rank(rank):
    ones = "1," * rank
    signature = f"(uint8[1,{ones}3] x) => (int32[1,{ones}2] y)"
    weight = np.array([2, 255], np.uint8, ndmin=rank + 2)
    file = parsed(19, signature, "y = ConvInteger(x, w, zero)", w=weight, zero=np.uint8(1))
    result = net.compile(net.load(file), "reference")(np.array([0, 5, 255], "B", ndmin=rank + 2))
    assert result.ravel().tolist() == [1018, 64778]


def test_a_result_that_is_no_integer_is_refused():
    zero = onnx.helper.make_tensor("zero", onnx.TensorProto.FLOAT8E4M3FN, [], [0])
    file = parsed(
        19, "(float[4] x) => (float[4] y)",
        "q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale)", scale=np.float32(2),
    )  # fmt: skip
    file.graph.initializer.append(zero)
    with pytest.raises(ValueError, match=r"(?i)float8|integers"):
        net.compile(net.load(file), "reference")(np.ones(4, "f"))
