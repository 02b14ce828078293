"""What exporters emit around the convolutions: integers, 1-D layers and Ifs."""

import pickle

import numpy as np
import onnx
import onnx.parser
import pytest

import opkernels
from opkernels import ModelError, net, transpose
from opkernels.net import passes
from opkernels.net.lowering import default_inputs, lowered
from tests.net.onnx_text import parsed

F = np.float32


@pytest.fixture
def agrees(oracle, tmp_path):
    """Compare a model with ONNX Runtime, before and after it is saved. Integers must be equal."""

    def check(model, device, *inputs):
        onnx.save(model, path := tmp_path / "model.onnx")
        graph, wanted = net.load(path), oracle(path, *inputs)
        results = net.compile(graph, device)(*inputs)
        for each in results if len(wanted) > 1 else {min(wanted): results}, oracle(graph, *inputs):
            for name, exact in wanted.items():
                if exact.dtype == F:
                    np.testing.assert_allclose(each[name], exact, 1e-5, 1e-5, strict=True)
                else:
                    np.testing.assert_array_equal(each[name], exact, strict=True)

    return check


def test_integers_and_booleans_keep_their_dtypes(agrees, any_device):
    signature = """(int64[N, 3] i, bool[N, 1] b, uint8[3] u, float[3] f)
        => (int64[] q, int32[] r, bool[] m, uint8[] w, int8[] t, int64[] p, bool[] j, float[] g)"""
    body = """q = Div (i, seven) a = Mod (i, seven) r = Cast <to = 6> (a)
        c = Greater (i, q) n = Not (b) m = Xor (c, n) w = Mul (u, u) t = Cast <to = 3> (f)
        k = Clip (i, seven) s = Neg (k) v = Where (m, s, big) p = Pad (v, pads, big)
        e = Expand (b, shape) o = Tile (m, twice) z = Transpose (o) y = Transpose (e)
        l = Slice (z, one, shape0, zero) j = Concat <axis = 0> (y, l) g = Cast <to = 1> (m)"""
    constants = {"seven": -7, "big": 2**62 + 1, "pads": [1, 0, 0, 2], "shape": [1, 5]}
    model = parsed(19, signature, body, twice=[1, 2], zero=[0], one=[1], shape0=[5], **constants)
    i = np.int64([[2**53 + 1, -(2**40) - 3, 20], [-20, 0, 2**24 + 1]])
    agrees(
        model,
        any_device,
        i,
        np.array([[True], [False]]),
        np.uint8([3, 16, 255]),
        F([-2.9, 0.9, 99]),
    )


def test_a_tensor_that_becomes_an_input_keeps_its_dtype():
    body = "i = Cast <to = 6> (x) n = Neg (i) m = Less (n, i) w = Where (m, n, i) y = Div (w, i)"
    graph = net.load(parsed(19, "(float[1] x) => (int32 y)", body), inputs=["n", "m", "i"])
    assert [graph.inputs[name].dtype for name in "nmi"] == ["int32", "bool", "int32"]
    given = {"n": np.int32([-7]), "m": np.array([True]), "i": np.int32([2])}
    assert net.compile(graph)(given).tolist() == [-3]


def test_integer_arrays_may_be_on_the_device_or_be_tensors(device):
    torch = pytest.importorskip("torch")
    body = "n = Not (b) m = Neg (i) y = Where (n, m, i)"
    model = net.compile(
        net.load(parsed(19, "(bool[3] b, int8[3] i) => (bool n, int8 y)", body)), device
    )
    given = np.array([True, False, False]), np.int8([1, 2, -128])
    for convert, back in (
        (torch.tensor, np.asarray),
        (lambda x: opkernels.to_device(x, device), opkernels.to_host),
    ):
        results = model(*map(convert, given))
        np.testing.assert_array_equal(back(results["n"]), ~given[0], strict=True)
        np.testing.assert_array_equal(back(results["y"]), np.int8([1, -2, -128]), strict=True)


@pytest.mark.parametrize("op", ["Div", "Mod", "Mod <fmod = 1>", "Pow"])
def test_folded_integers_match_those_of_a_device(op):
    x, y = np.int64([[2**60 + 1], [-(2**60) - 1], [-7], [1]]), np.int64([3, -2, 0, -1])
    fed = net.load(parsed(19, "(int64[4, 1] x, int64[4] y) => (int64 z)", f"z = {op} (x, y)"))
    fixed = net.load(parsed(19, "() => (int64 z)", f"z = {op} (x, y)", x=x, y=y))
    assert net.compile(fixed)().tolist() == net.compile(fed)(x, y).tolist()


@pytest.mark.parametrize(
    ("body", "x", "wanted"),
    [
        ("y = Pow (x, zero)", [np.nan, -np.inf, 0, 3], [1, 1, 1, 1]),
        ("y = Celu <alpha = -1.0> (x)", [-20, -1e-6, 0, 3], [-485165194, -1.0000005e-6, 0, 3]),
    ],
)
def test_functions_at_the_edges_of_their_settings(any_device, body, x, wanted):
    graph = net.load(parsed(19, "(float[4] x) => (float y)", body, zero=np.array(0, F)))
    np.testing.assert_allclose(net.compile(graph, any_device)(F(x)), wanted, 1e-5)


@pytest.mark.parametrize("power", [0.5, -0.5, 1.5, -2.25, 3, -3, 5, -5, 6, -6])
def test_a_constant_power_of_special_values_is_that_of_c(any_device, power):
    x = F([[[[-np.inf, -2, -0.0, 0, 3, np.inf, np.nan]]]])
    graph = net.load(parsed(19, "(float[1, 1, 1, 7] x) => (float y)", "y = Pow (x, p)", p=F(power)))
    with np.errstate(all="ignore"):
        wanted = np.float_power(x, power)
    np.testing.assert_allclose(net.compile(graph, any_device)(x), wanted, 1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_indices_stay_exact_in_a_16_bit_network(any_device, dtype):
    signature = "(float[1, 1, 1, 4] x, int64[1, 1, 1, 4] i) => (float y, int64 back, float c)"
    body = """f = Cast <to = 1> (i) r = Conv (x, w) c = Conv (f, w) d = Add (f, r)
        j = Concat <axis = 1> (r, f, d) y = Transpose (j) back = Cast <to = 7> (j)"""
    graph = net.load(parsed(19, signature, body, w=np.ones((1, 1, 1, 1), F)))
    x, i = F([[[[1, 2, 3, 4]]]]), np.int64([[[[257, 2049, 8399, 70_001]]]])
    results, wanted = net.compile(graph, any_device, dtype=dtype)(x, i), np.hstack([x, i, x + i])
    assert results["y"].tolist() == wanted.T.tolist()
    assert results["back"].tolist() == wanted.tolist()
    np.testing.assert_allclose(results["c"][..., :3], i[..., :3], 4e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_comparison_is_inside_its_formula(any_device, dtype):
    body = """s = Mul (x, big) m = Greater (s, limit) k = Floor (s) w = Where (m, k, limit)
        y = Div (w, big)"""
    model = parsed(
        19, "(float[3] x) => (bool m, float y)", body, big=F(100_001), limit=F(100_000.5)
    )
    results = net.compile(net.load(model), any_device, dtype=dtype)(F([0.5, 1, 2]))
    assert results["m"].tolist() == [False, True, True]
    np.testing.assert_allclose(results["y"], [100_000.5 / 100_001, 1, 2], 1e-6)


def test_a_depthwise_1d_convolution_keeps_its_channels_apart(any_device):
    body = "y = Conv <group = 2, pads = [1, 1]> (x, w)"
    graph = net.load(parsed(19, "(float[1, 2, 3] x) => (float y)", body, w=np.ones((2, 1, 3), F)))
    y = net.compile(graph, any_device)(F([[[1, 2, 3], [4, 5, 6]]]))
    assert y.tolist() == [[[3, 6, 5], [9, 15, 11]]]


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv <strides = [2], dilations = [2], pads = [3, 1]> (x, w, b)",
        'y = Conv <auto_pad = "SAME_LOWER", strides = [3], kernel_shape = [3]> (x, w)',
        "y = ConvTranspose <strides = [2], pads = [1, 0], output_padding = [1]> (x, w, b)",
        "y = ConvTranspose <strides = [2], output_shape = [22]> (x, w)",
        'y = ConvTranspose <strides = [2], auto_pad = "SAME_UPPER"> (x, w)',
        "y = AveragePool <kernel_shape = [2], strides = [3], pads = [1, 1], ceil_mode = 1,"
        " count_include_pad = 1> (x)",
        "m, i = MaxPool <kernel_shape = [3], dilations = [2], pads = [0, 2]> (x)"
        " y = Cast <to = 1> (i)",
        "m, i = MaxPool <kernel_shape = [2], strides = [2]> (t)"
        " y = MaxUnpool <kernel_shape = [2], strides = [2]> (m, i)",
        "m = GlobalMaxPool (x) a = GlobalAveragePool (x) y = Sub (m, a)",
    ],
)
def test_1d_layers(agrees, rng, body):
    x, w, b = (rng.standard_normal(shape, F) for shape in [(2, 4, 11), (4, 4, 3), (4,)])
    body = f"t = Concat <axis = 2> (x, x) {body}"
    agrees(parsed(19, "(float[N, 4, W] x) => (float y)", body, w=w, b=b), "reference", x)


def test_a_1d_network_stays_channels_last_and_is_fused(agrees, device, rng):
    body = """a = Conv <pads = [1, 1]> (x, w) n = BatchNormalization (a, v, v, v, v) r = Relu (n)
        c = Conv <pads = [1, 1]> (r, w) s = Add (c, r) y = MaxPool <kernel_shape = [2]> (s)"""
    w, v = rng.standard_normal((4, 4, 3), F), F([1, 2, 3, 4])
    model = parsed(19, "(float[2, 4, 9] x) => (float y)", body, w=w / 4, v=v)
    agrees(model, device, rng.standard_normal((2, 4, 9), F))
    graph = net.load(model)
    program = lowered(graph, default_inputs(graph)).program(graph.outputs)
    steps = [s for s in passes.rewritten(program, passes.ParamCache()).steps if s.param]
    assert len([s for s in steps if not isinstance(s.param, transpose.Param)]) == 3
    assert len(steps) <= 6


NESTED = """shape = Shape (x) n = Gather (shape, zero) single = Equal (n, one) r = Relu (x)
    y, size = If (single) <
        then_branch = a () => (float[] t, int64[] s) <float[1] k = {3}> {
            u = Squeeze <axes = [0]> (r) t = Mul (u, k) s = Shape (u)
        },
        else_branch = b () => (float[] t, int64[] s) <int64 two = {2}> {
            pair = Equal (n, two)
            t = If (pair) <
                then_branch = c () => (float[?, ?] u) <float k = {2}> { u = Min (r, k) },
                else_branch = d () => (float[?, ?] u) <float[1] k = {5}> { u = Add (x, k) }
            >
            s = Shape (t)
        }
    >
    flat = Flatten (y) z = Reshape (flat, size)"""


def nested():
    return parsed(11, "(float[N, 3] x) => (float[] z)", NESTED, zero=0, one=1)


def test_an_if_on_shapes_takes_a_branch_for_each_batch(agrees, any_device):
    model = net.compile(pickle.loads(pickle.dumps(net.load(nested()))), any_device)
    x = F([[-1, 1, 3]] * 3)
    assert [model(x[:n]).tolist() for n in (1, 2, 3)] == [
        [0, 3, 9],
        [[0, 1, 2]] * 2,
        [[4, 6, 8]] * 3,
    ]
    for n in 1, 2, 3:
        agrees(nested(), any_device, x[:n])


def test_an_if_is_selected_and_saved_with_what_its_branches_read(tmp_path):
    part = net.load(nested()).select("y", inputs={"r": (None, 3)})
    net.save(part, tmp_path / "part.onnx")
    for graph in part, net.load(tmp_path / "part.onnx"):
        y = net.compile(graph)({"x": F([[0, 0, 0]]), "r": F([[-1, 1, 2]])})
        assert y.tolist() == [-3, 3, 6]
    assert len(net.load(nested(), outputs="r").nodes) == 1


def branching(signature, condition, otherwise="Neg", **constants):
    body = f"""{condition} y = If (c) <then_branch = a () => (float[?] t) {{ t = Relu (x) }},
        else_branch = b () => (float[?] t) {{ t = {otherwise} (x) }}>"""
    return net.load(parsed(19, f"({signature}) => (float y)", body, **constants))


def test_a_branch_that_is_not_taken_need_not_be_supported():
    graph = branching("float[2] x", "", "other.Warp", c=True)
    assert net.compile(graph)(F([-1, 2])).tolist() == [0, 2]
    with pytest.raises(ModelError, match=r"other\.Warp t\S* is not supported"):
        branching("float[2] x", "", "other.Warp", c=False)


def test_a_flag_may_choose_the_branch():
    model = net.compile(branching("float[2] x, bool c", ""))
    assert [model(F([-1, 2]), np.array(c)).tolist() for c in (True, False)] == [[0, 2], [1, -2]]


def test_an_if_on_data_is_refused():
    with pytest.raises(ModelError, match=r"If with a condition that depends on the data \(y\)"):
        branching("float[N] x", "s = ReduceSum (x) c = Greater (s, zero)", zero=F(0))
    with pytest.raises(ModelError, match="its condition must be one bool"):
        branching("float[2] x", "", c=[True, True])
