"""A float16 or bfloat16 network keeps float32 inside a formula, a sum and a constant."""

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest

import opkernels
from opkernels import conv_transpose, elementwise, functional, net, pool


@pytest.fixture
def run(any_device, tmp_path):
    def run(body, x, dtype="float16", **constants):
        """The formula follows an identity convolution, so that its input really is 16-bit."""
        text = f"""<ir_version: 9, opset_import: ["": 17]>
            g (float[?, ?, ?, ?] input) => (float y) {{ x = Conv(input, identity) {body} }}"""
        model, x = onnx.parser.parse_model(text), np.asarray(x, np.float32)
        constants["identity"] = np.eye(x.shape[1])[..., None, None]
        for name, value in constants.items():
            value = np.asarray(value, np.int64 if name == "axes" else np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        onnx.save(model, tmp_path / "model.onnx")
        return net.compile(net.load(tmp_path / "model.onnx"), any_device, dtype=dtype)(x)

    return run


def channels(*values):
    return np.reshape(values, (1, -1, 1, 1))


NORM = """m = ReduceMean<axes=[1]>(x) d = Sub(x, m) s = Pow(d, two) v = ReduceMean<axes=[1]>(s)
    e = Add(v, epsilon) r = Sqrt(e) n = Div(d, r) y = Conv(n, identity)"""


def test_a_channel_norm(run):
    assert run(NORM, channels(300, -300), two=2, epsilon=1e-6).ravel().tolist() == [1, -1]
    tiny = run(NORM, channels(2**-14, -(2**-14)), two=2, epsilon=1e-12)
    assert tiny.ravel().tolist() == [1, -1]


def test_a_norm_around_a_large_mean(run):
    """bfloat16 holds 256, 258 and 262, but not their mean."""
    x = channels(256, 258, 262)
    result = run(NORM, x, "bfloat16", two=2, epsilon=0)
    np.testing.assert_allclose(result, (x - x.mean()) / x.std(), 4e-3)


def test_a_norm_across_reshapes_and_transpositions(run, rng):
    body = """t = Transpose<perm=[0, 3, 1, 2]>(x) s = Mul(t, t) f = Flatten<axis=2>(s)
        u = ReduceSum(f, axes) r = Sqrt(u) g = Flatten<axis=2>(t) y = Div(g, r)"""
    x = rng.integers(-2000, 2000, (2, 3, 4, 5))
    rows = x.transpose(0, 3, 1, 2).reshape(10, 12)
    wanted = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    np.testing.assert_allclose(run(body, x, axes=[1]), wanted, 1e-5)


def test_a_softmax_in_basic_operators(run):
    body = "e = Exp(x) s = ReduceSum(e, axes) p = Div(e, s) y = Conv(p, identity)"
    assert run(body, channels(20, 20), axes=[1]).ravel().tolist() == [0.5, 0.5]


def test_sums(run):
    x = np.zeros((1, 1, 1024, 1024))
    x[0, 0, 500, 7] = 0.03
    assert run("y = ReduceSum(x)", x).item() == pytest.approx(0.03, rel=1e-3)
    assert run("y = ReduceSum(x)", np.ones((1, 2, 300, 300))) == pytest.approx(180_000, 1e-6)
    assert run("y = ReduceSum(x)", np.ones((1, 1, 1, 513)), "bfloat16") == pytest.approx(513, 1e-6)


@pytest.mark.parametrize("before", ["t = Identity(x)", "t = MaxPool<kernel_shape=[1, 1]>(x)"])
def test_constants(run, before):
    """The first is folded into the convolution's weights, if they can hold it."""
    x = channels(30000, 30000)
    result = run(f"{before} y = Div(t, c)", x, c=channels(65535, 65535))
    np.testing.assert_allclose(result.ravel(), 0.4578, 1e-3)
    result = run(f"{before} y = Div(t, c)", x, c=channels(3e7, 1e9))
    np.testing.assert_allclose(result.ravel(), [1e-3, 3e-5], 1e-3)
    result = run(f"{before} y = Mul(t, c)", channels(2**-10, 1), c=channels(2**20, 1))
    assert result.ravel().tolist() == [1024, 1]
    x = np.full((1, 1, 1, 2), -60000)
    assert run(f"{before} y = Add(t, c)", x, c=[[[[70000, 60001]]]]).ravel().tolist() == [1e4, 1]


def test_an_input_is_not_rounded_before_its_normalisation(any_device):
    builder = net.Builder(weights={"c_w": np.ones((1, 1, 1, 1)), "c_b": np.zeros(1)})
    graph = builder.graph((builder.input("x", (1, 1, 1, 1)) * 2.0**-17).conv("c", 1, 1))
    x = np.full((1, 1, 1, 1), 2**18, np.float32)
    assert net.compile(graph, any_device, dtype="float16")(x).item() == 2


@pytest.mark.parametrize("resident", [False, True])
def test_a_transposed_convolution_adds_its_products_in_float32(device, resident):
    def result(x, weight, bias=None, **settings):
        arrays = np.float16([[[x]]]), np.float16([[[weight]]]), bias and np.float16([bias])
        if resident:
            arrays = [None if a is None else opkernels.to_device(a, device) for a in arrays]
        y = functional.conv_transpose2d(*arrays, device=device, **settings)
        return opkernels.to_host(y).ravel().tolist()

    assert result([300, 300], [300, -300], padding=(0, 1)) == [0]
    assert result([256], [256, 1], -60000, stride=2) == [5536, -59744]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_transposed_convolution_whose_windows_do_not_overlap(device, rng, layout):
    weight, bias, slope = (rng.standard_normal(shape) for shape in ((6, 5, 2, 3), 10, 10))
    settings = {"stride": (2, 3), "groups": 2, "activation": "leaky_relu", "slope": slope}
    param = conv_transpose.Param(weight, bias, layout=layout, **settings)
    x = rng.standard_normal((2, 6, 6, 6)).astype(np.float16)
    wanted = conv_transpose.op(x, param, "reference")
    np.testing.assert_allclose(conv_transpose.op(x, param, device), wanted, 1e-3, 1e-5)


@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("columns", [5, 32])
def test_operators_that_mix_float32_with_16_bits(any_device, rng, narrow, columns):
    x, gain = rng.integers(-99, 99, (2, 3, 4, columns)), np.float32(rng.random(columns) * 1e5)
    param = elementwise.Param("multiply", "add", dtype="float32")
    for first, second in (x.astype(narrow), gain), (gain, x.astype(narrow)):
        result = elementwise.op((first, second, np.float32([0.5])), param, any_device)
        np.testing.assert_allclose(result, x * gain + 0.5, 1e-6, strict=False)
    average = pool.op(x.astype(narrow), pool.Param("average", layout="NHWC", dtype="f"), any_device)
    np.testing.assert_allclose(average, x.mean((1, 2), keepdims=True), 1e-6, 1e-12)
