"""ONNX's matrix products give NumPy's results, whichever operands are constant."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opkernels
from opkernels import net


def graph_of(nodes, arrays, tmp_path, constants=()):
    """A node is its operator, its inputs, its output and its attributes. The result is "y"."""
    inputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape)
        for name, array in arrays.items()
        if name not in constants
    ]
    graph = helper.make_graph(
        [helper.make_node(op, list(names), [y], **given) for op, names, y, given in nodes],
        "products",
        inputs,
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(arrays[name], name) for name in constants],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)])
    onnx.save(model, tmp_path / "model.onnx")
    return net.load(tmp_path / "model.onnx")


def run(nodes, arrays, tmp_path, constants=(), device="reference", **settings):
    model = net.compile(graph_of(nodes, arrays, tmp_path, constants), device, **settings)
    return model({name: x for name, x in arrays.items() if name not in constants})


def random(**shapes):
    rng = np.random.default_rng(0)
    return {name: np.asarray(rng.standard_normal(shape), "f") for name, shape in shapes.items()}


def assert_close(result, wanted):
    np.testing.assert_allclose(result, np.float32(wanted), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("constants", ["", "a", "b"])
def test_matmul(any_device, constants, tmp_path):
    for a, b in [
        ((2, 1, 5, 7), (3, 7, 4)), ((7,), (2, 7, 3)), ((2, 5, 7), (7,)), ((7,), (7,)),
        ((2, 5, 7), (7, 3)), ((3, 0), (0, 2)), ((0, 4), (4, 2)), ((3, 4), (4, 0)),
    ]:  # fmt: skip
        x = random(a=a, b=b)
        result = run([("MatMul", "ab", "y", {})], x, tmp_path, constants, any_device)
        assert_close(result, x["a"] @ x["b"])


@pytest.mark.parametrize("constants", ["", "a", "b", "c", "ab", "ac", "bc"])
def test_gemm(constants, tmp_path):
    for flip_a, flip_b in itertools.product((0, 1), repeat=2):
        x = random(a=(7, 5) if flip_a else (5, 7), b=(3, 7) if flip_b else (7, 3), c=(5, 1))
        given = {"transA": flip_a, "transB": flip_b, "alpha": 0.5, "beta": -2.0}
        product = (x["a"].T if flip_a else x["a"]) @ (x["b"].T if flip_b else x["b"])
        result = run([("Gemm", "abc", "y", given)], x, tmp_path, constants)
        assert_close(result, 0.5 * product - 2 * x["c"])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bqhd,bkhd->bhqk", [(2, 4, 3, 5), (2, 6, 3, 5)]),
        ("bmchw,bnmc->bmhwn", [(2, 3, 4, 5, 6), (2, 7, 3, 4)]),
        ("bchw,bkc->bkhw", [(2, 4, 5, 6), (1, 7, 4)]),
        ("abc,cde->abde", [(2, 3, 4), (4, 5, 6)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 6)]),
        ("bA,Aa", [(2, 3), (3, 4)]),
        ("i,j->ji", [(3,), (4,)]),
        ("bi,bi->b", [(3, 4), (3, 4)]),
        ("ij,jk->k", [(3, 1), (4, 2)]),
        ("ij,jk->ik", [(3, 0), (0, 2)]),
        (",ij->j", [(), (3, 4)]),
        ("ij,jk,kj->ij", [(2, 3), (3, 4), (4, 3)]),
        ("iji,jkk->ik", [(3, 2, 3), (2, 4, 4)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("iii", [(3, 3, 3)]),
        ("ij->ji", [(2, 3)]),
    ],
)
def test_einsum(equation, shapes, tmp_path):
    x = random(**dict(zip("abc", shapes, strict=False)))
    for constants in ["", "a", "b"][: 2 * len(x) - 1]:
        result = run([("Einsum", x, "y", {"equation": equation})], x, tmp_path, constants)
        assert_close(result, np.einsum(equation, *x.values()))


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,ij->i", "label i has sizes 2 and 3"),
        ("ii,jk", "label i has sizes 2 and 3"),
        ("ijk,jk", "does not fit shape"),
        ("ij->i", "1 terms for 2 inputs"),
        ("ij,jk->iz", "distinct axes"),
        ("ij,jk->ii", "distinct axes"),
        ("i.j,jk", "malformed term"),
    ],
)
def test_a_bad_equation_is_refused(equation, message, tmp_path):
    with pytest.raises(opkernels.ModelError, match=message):
        run([("Einsum", "ab", "y", {"equation": equation})], random(a=(2, 3), b=(3, 4)), tmp_path)


def test_transpositions_and_scales_cost_no_step(any_device, tmp_path):
    x = random(a=(2, 5, 3, 4), b=(2, 6, 3, 4)) | {"s": np.float32([0.5])}
    nodes = [
        ("Relu", "a", "c", {}), ("Relu", "b", "d", {}),
        ("Transpose", "c", "q", {"perm": [0, 2, 1, 3]}), ("Mul", "sq", "r", {}),
        ("Transpose", "d", "k", {"perm": [0, 2, 3, 1]}),
        ("MatMul", "rk", "p", {}), ("Div", "ps", "e", {}), ("Mul", "es", "y", {}),
    ]  # fmt: skip
    model, inputs = net.compile(graph_of(nodes, x, tmp_path, "s"), any_device), {**x}
    del inputs["s"]
    wanted = np.einsum("bqhd,bkhd->bhqk", *(v.clip(0) for v in inputs.values())) / 2
    assert_close(model(inputs), wanted)
    words = str(model.profile(inputs)).split()
    assert [words.count(name) for name in ("transpose", "elementwise", "matmul")] == [3, 2, 1]


@pytest.mark.parametrize("constants", ["", "k", "kv"])
@pytest.mark.parametrize("masked", [False, True])
def test_scores_reach_the_softmax_in_float32(any_device, constants, masked, tmp_path):
    """Each score is 640,000, and the mask's -1e9 does not fit float16 either."""
    x = {"q": np.full((1, 2, 4), 400), "k": np.full((4, 3), 400), "v": [[1], [3], [2]]}
    nodes = [("MatMul", "qk", "s", {}), ("Softmax", "s", "p", {}), ("MatMul", "pv", "y", {})]
    if masked:
        x |= {"v": [[1], [3], [99]], "h": 0.5, "m": [[0], [0], [-1e9]]}
        nodes[1:2] = [
            ("Transpose", "s", "t", {"perm": [0, 2, 1]}), ("Mul", "th", "u", {}),
            ("Add", "um", "w", {}), ("Softmax", "w", "z", {"axis": 1}),
            ("Transpose", "z", "p", {"perm": [0, 2, 1]}),
        ]  # fmt: skip
    arrays = {name: np.asarray(value, "f") for name, value in x.items()}
    result = run(nodes, arrays, tmp_path, constants + "hm" * masked, any_device, dtype="float16")
    np.testing.assert_allclose(result.ravel(), [2, 2], 1e-3)


def test_a_classifier_stays_a_dense_layer(tmp_path):
    x, nodes = (
        random(a=(2, 8), b=(8, 3), c=3),
        [("Gemm", "abc", "s", {}), ("Softmax", "s", "y", {})],
    )
    model = net.compile(graph_of(nodes, x, tmp_path, "bc"), "reference", dtype="float16")
    operators = [row.operator for row in model.profile().rows if row.operator != "transpose"]
    assert operators == ["conv2d", "softmax"]
