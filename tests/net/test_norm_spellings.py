"""Norms are recognised as exporters spell them, and take in what follows them."""

import numpy as np
import onnx
import pytest

from opkernels import group_norm, layer_norm, net, transpose
from opkernels._core.dtypes import FLOAT32
from opkernels._core.tensor import TensorSpec
from opkernels.net import passes
from opkernels.net.lowering import lowered
from tests.net.onnx_text import parsed

SHAPE = (2, 6, 6, 6)  # A scale along the wrong axis still broadcasts.
_RNG = np.random.default_rng(0)
_FLOATS = {
    "one": 1, "two": 2, "tiny": 1e-12, "epsilon": 0.3, "minus_half": -0.5, "n": 6, "less": 5,
    "g": _RNG.normal(size=6), "b": _RNG.normal(size=6), "gc": _RNG.normal(size=(6, 1, 1)),
    "bc": _RNG.normal(size=(6, 1, 1)), "ones": [1, 1, 1], "zeros": [0, 0, 0],
}  # fmt: skip
_INTS = {"last": [-1], "c": [1], "hw": [2, 3], "rows": [2], "whole": SHAPE, "groups": [0, 3, -1]}
CONSTANTS = {k: np.float32(v) for k, v in _FLOATS.items()} | {
    k: np.int64(v) for k, v in _INTS.items()
}


def moments(axes, of_variance=None):
    return (
        f"m = ReduceMean(x, {axes}) d = Sub(x, m) s = Pow(d, two)"
        f" v = ReduceMean(s, {of_variance or axes}) e = Add(v, epsilon) r = Sqrt(e) "
    )


TENSORFLOW = "i = Reciprocal(r) k = Mul(i, {0}) p = Mul(x, k) "
GROUPS = "f = Reshape(x, groups) i = InstanceNormalization(f, ones, zeros) "
# Each name starts with the kind of the one step that it must become.
SPELLINGS = {
    "layer": moments("last") + "q = Div(d, r) a = Mul(q, g) y = Add(a, b)",
    "layer, over channels": moments("c")
    + "d2 = Sub(x, m) q = Div(d2, r) a = Mul(gc, q) y = Add(a, bc)",
    "layer, by a power": moments("last") + "i = Pow(e, minus_half) y = Mul(i, d)",
    "layer, unbiased": "m = ReduceMean(x, last) d = Sub(x, m) s = Mul(d, d) v = ReduceMean(s, last)"
    " w = Mul(v, n) u = Div(w, less) r = Sqrt(u) y = Div(d, r)",
    "layer, from TensorFlow": moments("last") + TENSORFLOW.format("g")
    + "t = Mul(m, k) u = Sub(b, t) y = Add(p, u)",
    "layer, from Keras": moments("last") + TENSORFLOW.format("g")
    + "o = Neg(m) t = Mul(o, k) u = Add(t, b) y = Add(p, u)",
    "layer, with a layer scale": "t = Transpose<perm=[0, 2, 3, 1]>(x)"
    " l = LayerNormalization(t, g, b) u = Transpose<perm=[0, 3, 1, 2]>(l) y = Mul(u, gc)",
    "rms": "s = Pow(x, two) v = ReduceMean(s, last) e = Add(v, epsilon) r = Sqrt(e) i = Div(one, r)"
    " q = Mul(x, i) y = Mul(g, q)",
    "rms, as an operator": "y = RMSNormalization<axis=2>(x, g)",
    "rms, as a bare norm": "r = ReduceL2<keepdims=0>(x, c) u = Unsqueeze(r, c) y = Div(x, u)",
    "l2, from PyTorch": "r = ReduceL2(x, c) k = Clip(r, two) e = Expand(k, whole) y = Div(x, e)",
    "l2, from TensorFlow": "s = Mul(x, x) v = ReduceSum(s, last) k = Max(v, n) r = Sqrt(k)"
    " i = Reciprocal(r) y = Mul(x, i)",
    "l1": "y = LpNormalization<p=1, axis=1>(x)",
    "group, from PyTorch": GROUPS + "w = Reshape(i, whole) a = Mul(w, gc) z = Add(a, bc)"
    " s = Sigmoid(z) y = Mul(z, s)",
    "group, as an operator": "y = GroupNormalization<num_groups=3, epsilon=0.3>(x, g, b)",
    "group, an instance norm": "i = InstanceNormalization(x, g, b) y = LeakyRelu<alpha=0.2>(i)",
    "group, from moments": moments("hw") + "q = Div(d, r) a = Mul(q, gc) y = Relu(a)",
}  # fmt: skip
LOOK_ALIKES = [
    moments("last", "rows") + "y = Div(d, r)",
    moments("last") + "y = Div(x, r)",
    moments("last") + "y = Div(d, e)",
    moments("last") + "y = Mul(d, r)",
    moments("last") + "m2 = ReduceMean(x, c) d2 = Sub(x, m2) y = Div(d2, r)",
    moments("last") + "q = Div(d, r) y = Mul(q, gc)",
    moments("last") + "q = Div(d, r) a = Mul(q, g) y = Add(a, q)",
    moments("last") + "k = Max(r, one) y = Div(d, k)",
    moments("last") + TENSORFLOW.format("gc") + "t = Mul(m, k) u = Sub(b, t) y = Add(p, u)",
    moments("last") + TENSORFLOW.format("g") + "t = Mul(m, k) u = Add(b, t) y = Add(p, u)",
    "r = ReduceL2(x, c) k = Add(r, one) y = Div(x, k)",
    "r = ReduceL2<keepdims=0>(x, last) u = Unsqueeze(r, c) y = Div(x, u)",
    "i = InstanceNormalization(x, g, b) r = Relu(i) y = Mul(r, gc)",
    "i = InstanceNormalization(x, g, b) y = PRelu(i, g)",
    "l = LayerNormalization(x, gc, bc) y = Sub(one, l)",
    "t = Transpose<perm=[2, 1, 0, 3]>(x) i = InstanceNormalization(t, g, b)"
    " y = Transpose<perm=[2, 1, 0, 3]>(i)",
    "t = Transpose<perm=[0, 1, 3, 2]>(x) l = LayerNormalization<axis=2>(t, g, b)"
    " u = Transpose<perm=[0, 1, 3, 2]>(l) y = Mul(u, g)",
]


def checked(text, folder, oracle, rng):
    """Compare a graph with ONNX Runtime, also once it is saved, and return its steps' Params."""
    signature = f"(float{list(SHAPE)} x) => (float[N, C, H, W] y)"
    onnx.save(parsed(23, signature, text, **CONSTANTS), path := folder / "model.onnx")
    graph, x = net.load(path), rng.normal(0.3, 1, SHAPE).astype(np.float32)
    result = net.compile(graph, "reference")(x)
    for source in path, graph:
        np.testing.assert_allclose(result, oracle(source, x)["y"], 1e-4, 1e-5)
    program = lowered(graph, {"x": TensorSpec(SHAPE, FLOAT32)}).program(graph.outputs)
    return [
        step.param
        for step in passes.rewritten(passes.fuse_norms(program), passes.ParamCache()).steps
    ]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_one_step(name, tmp_path, oracle, rng):
    first, norm, last = checked(SPELLINGS[name], tmp_path, oracle, rng)
    assert isinstance(first, transpose.Param)
    assert isinstance(last, transpose.Param)
    kind = name.partition(",")[0]
    assert isinstance(norm, group_norm.Param if kind == "group" else layer_norm.Param)
    assert getattr(norm, "kind", "group") == kind


def test_a_saved_group_norm_is_valid_and_reads_back(tmp_path, oracle, rng):
    checked(SPELLINGS["group, as an operator"], tmp_path, oracle, rng)
    net.save(net.load(path := tmp_path / "model.onnx"), copy := tmp_path / "copy.onnx")
    onnx.checker.check_model(copy, full_check=True)
    x = rng.standard_normal(SHAPE, np.float32)
    result = net.compile(net.load(copy), "reference")(x)
    np.testing.assert_allclose(result, oracle(path, x)["y"], 1e-4, 1e-5)


def test_a_match_that_holds_at_only_some_sizes(tmp_path, oracle, rng):
    """The reshape keeps the images apart only in a batch of two, and a row's length varies."""
    text = "f = Reshape(x, pairs) i = InstanceNormalization(f, ones, zeros) s = Shape(x)"
    text += " w = Reshape(i, s) r = ReduceL2(w, last) y = Div(w, r)"
    signature, path = "(float[N, 6, 4, W] x) => (float[N, 6, 4, W] y)", tmp_path / "model.onnx"
    onnx.save(parsed(19, signature, text, pairs=np.int64([2, 3, -1]), **CONSTANTS), path)
    model = net.compile(net.load(path), "reference")
    for shape in (2, 6, 4, 5), (2, 6, 4, 7), (8, 6, 4, 7):
        x = rng.standard_normal(shape, np.float32)
        np.testing.assert_allclose(model(x), oracle(path, x)["y"], 1e-4, 1e-5)


@pytest.mark.parametrize("text", LOOK_ALIKES, ids=range(len(LOOK_ALIKES)))
def test_a_look_alike_keeps_its_meaning(text, tmp_path, oracle, rng):
    checked(text, tmp_path, oracle, rng)
