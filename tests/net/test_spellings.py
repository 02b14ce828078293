"""Activations are recognised as exporters spell them, and fused into the layer before."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from opkernels import conv2d, net, testing

CONSTANTS = {
    "zero": 0, "half": 0.5, "one": 1, "three": 3, "six": 6, "sixth": 0.166667, "root": 2**0.5,
    "inverse_root": 0.5**0.5, "cubic": 0.044715, "slope": (2 / np.pi) ** 0.5, "quick": 1.702,
}  # fmt: skip
SPELLINGS = {
    "silu": "s = Sigmoid(c) y = Mul(c, s)",
    "silu, with a factor of one": "b = Mul(c, one) s = Sigmoid(b) y = Mul(s, c)",
    "silu, as a quotient": "n = Neg(c) e = Exp(n) d = Add(one, e) y = Div(c, d)",
    "gelu": "y = Gelu(c)",
    "gelu, from PyTorch": "d = Div(c, root) e = Erf(d) a = Add(e, one)"
    " m = Mul(c, a) y = Mul(m, half)",
    "gelu, from Keras": "h = Mul(half, c) d = Mul(c, inverse_root) e = Erf(d)"
    " a = Add(one, e) y = Mul(h, a)",
    "gelu_tanh": 'y = Gelu<approximate="tanh">(c)',
    "gelu_tanh, with Pow": "p = Pow(c, three) q = Mul(p, cubic) r = Add(c, q) s = Mul(r, slope)"
    " t = Tanh(s) a = Add(t, one) h = Mul(c, half) y = Mul(h, a)",
    "gelu_tanh, factored": "p = Mul(c, c) q = Mul(cubic, p) r = Add(one, q) u = Mul(c, slope)"
    " s = Mul(u, r) t = Tanh(s) a = Add(one, t) m = Mul(c, a) y = Mul(half, m)",
    "hard_swish": "y = HardSwish(c)",
    "hard_swish, from PyTorch": "s = HardSigmoid<alpha=0.16666667>(c) y = Mul(c, s)",
    "hard_swish, from Paddle": "a = Add(c, three) k = Clip(a, zero, six)"
    " m = Mul(c, k) y = Div(m, six)",
    "hard_swish, from Keras": "a = Add(c, three) r = Relu(a) k = Min(r, six)"
    " m = Mul(k, sixth) y = Mul(m, c)",
    "mish": "y = Mish(c)",
    "mish, from PyTorch": "s = Softplus(c) t = Tanh(s) y = Mul(c, t)",
    "sigmoid": "y = Sigmoid(c)",
    "erf": "y = Erf(c)",
}  # fmt: skip
LOOK_ALIKES = [
    "b = Mul(c, quick) s = Sigmoid(b) y = Mul(c, s)",
    "s = HardSigmoid(c) y = Mul(c, s)",
    "a = Add(c, three) k = Clip(a, zero, three) m = Mul(c, k) y = Div(m, six)",
    "s = Sigmoid(x) y = Mul(c, s)",
    "e = Erf(c) a = Add(e, one) m = Mul(c, a) y = Mul(m, half)",
]
X = np.linspace(-9, 9, 4 * 25, dtype=np.float32).reshape(1, 4, 5, 5)


def saved(text, folder, layer="Conv", outputs="y"):
    ends = ", ".join(f"float[1, 4, 5, 5] {name}" for name in outputs)
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 20]> g (float[1, 4, 5, 5] x) => ({ends})'
        f" {{ c = {layer}(x, w) {text} }}"
    )
    for name, value in (CONSTANTS | {"w": np.eye(4)[::-1, :, None, None]}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def check(path, device="reference"):
    """Compare with ONNX Runtime, and return the operators and the activations of the steps."""
    model = net.compile(net.load(path), device)
    results, wanted = model(X), onnxruntime.InferenceSession(path).run(None, {"x": X})
    results = list(results.values()) if isinstance(results, dict) else [results]
    np.testing.assert_allclose(results, wanted, 1e-5, 2e-6)
    steps = model._schedule({"x": X}).program.steps
    named = [(s.operator.name, getattr(s.param, "activation", None)) for s in steps if s.param]
    return [pair for pair in named if pair[0] != "transpose"]


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize(
    ("layer", "operator"), [("Conv", "conv2d"), ("ConvTranspose", "conv_transpose")]
)
def test_a_spelling_is_fused(name, layer, operator, tmp_path):
    assert check(saved(SPELLINGS[name], tmp_path, layer)) == [(operator, name.split(",")[0])]


def test_a_fused_layer_runs(device, tmp_path):
    assert check(saved(SPELLINGS["silu"], tmp_path), device) == [("conv2d", "silu")]


@pytest.mark.parametrize("text", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(text, tmp_path):
    assert check(saved(text, tmp_path))[0] == ("conv2d", None)


@pytest.mark.parametrize("other", "cs")
def test_a_tensor_inside_a_spelling_can_be_an_output(other, tmp_path):
    assert check(saved(SPELLINGS["silu"], tmp_path, outputs=["y", other]))[0] == ("conv2d", None)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "mish"])
def test_a_saved_copy_is_valid_and_still_fuses(name, tmp_path):
    net.save(net.load(saved(SPELLINGS[name], tmp_path)), tmp_path / "copy.onnx")
    onnx.checker.check_model(tmp_path / "copy.onnx", full_check=True)
    assert check(tmp_path / "copy.onnx") == [("conv2d", name)]


def test_fusion_does_not_round_the_inside_of_a_chain_to_float16(tmp_path):
    graph = net.load(saved("e = Exp(c) a = Add(e, one) y = Log(a)", tmp_path))
    result = net.compile(graph, "reference", dtype="float16")(np.full_like(X, 20))
    assert (result == 20).all()


def test_a_winner_that_was_tuned_before_the_activation_was_fused_still_applies(tmp_path):
    plain, fused = (conv2d.Param(np.ones((8, 8, 1, 1)), activation=a) for a in (None, "silu"))
    shape, file = (1, 8, 9, 9), tmp_path / "tuning.json"
    try:
        winner = next(iter(conv2d.tune(shape, "float32", plain, file=file)))
        file.write_text(file.read_text().replace(winner, other := _another(winner)))
        conv2d.use_tuning(file)
        assert conv2d.plan(shape, "float32", fused).kernel == other
    finally:
        conv2d.use_tuning(None)


def _another(winner):
    names = (kernel.name for kernel in testing.kernels("cpu", "conv") if not kernel.needs)
    return [name for name in names if name.startswith("direct_") and name != winner][-1]
