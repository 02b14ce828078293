"""An ONNX file cannot ask for unbounded memory or time, and a damaged one raises a ModelError."""

import math
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from opkernels import ModelError, net
from tests.net.caps import capped, deadline
from tests.net.onnx_text import function, parsed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")
F, HUGE = np.float32, 200_000_000
IMAGE, FREE = "(float[1, 1, 2, 2] x) => (float y)", "(float[N, C, H, W] x) => (float y)"
SQUARE = "k = ConstantOfShape (s)"
# Each of these makes c, from the data x or from constants.
GREEDY = {
    "Pad": ('c = Pad <mode = "edge"> (x, p)', {"p": [0] * 7 + [HUGE]}),
    "constant Pad": ('c = Pad <mode = "edge"> (v, p)', {"v": F([1, 2, 3, 4]), "p": [0, HUGE]}),
    "wrapping Pad": ('c = Pad <mode = "wrap"> (x, p)', {"p": [0] * 6 + [30_000] * 2}),
    "ConstantOfShape": ("c = ConstantOfShape (s)", {"s": [HUGE]}),
    "shaped by the data": ("n = Shape (x) s = Mul (n, k) c = ConstantOfShape (s)", {"k": 200}),
    "Expand": ("c = Expand (x, s)", {"s": [10**5, 10**5, 1, 1]}),
    "constant Expand": ("c = Expand (v, s)", {"v": F(1), "s": [HUGE]}),
    "Tile": ("c = Tile (v, s)", {"v": F([1, 2]), "s": [HUGE]}),
    "Range": ("c = Range (a, b, d)", {"a": F(0), "b": F(HUGE), "d": F(1)}),
    "Resize": ("c = Resize (x, , s)", {"s": F([1, 1, 1, 1e8])}),
    "Resize past int64": ("c = Resize (x, , s)", {"s": F([1, 1, 1, 1e30])}),
    "constant Resize": ("c = Resize (v, , , s)", {"v": F([[1]]), "s": [30_000, 30_000]}),
    "window": ("c = MaxPool <kernel_shape = [2000, 1], pads = [1999, 0, 0, 0]> (x)", {}),
    "rank": (
        "e = Expand (x, s) c = MaxPool <kernel_shape = [1, 1], strides = [1, 1]> (e)",
        {"s": [1, 1, 1, 1, 1, 1, 1, 1, 1]},
    ),
    "output_shape": (
        "c = ConvTranspose <output_shape = [1, 200000000]> (x, w)",
        {"w": np.ones((1, 1, 1, 1), F)},
    ),
    "broadcast": ("k = ConstantOfShape (s) t = Transpose (k) c = Add (k, t)", {"s": [10**5, 1]}),
    "MatMul": (f"{SQUARE} c = MatMul (k, k)", {"s": [6000, 6000]}),
    "Einsum": (f'{SQUARE} c = Einsum <equation = "ab,cd->"> (k, k)', {"s": [1000, 1000]}),
    "Gather": (f"{SQUARE} i = Cast <to = 7> (k) c = Gather (k, i)", {"s": [1000, 1000]}),
    "OneHot": ("c = OneHot (i, d, v)", {"i": [0, 1], "d": HUGE, "v": F([0, 1])}),
    "Conv": (f"{SQUARE} c = Conv <pads = [999, 999, 999, 999]> (k, k)", {"s": [1, 1, 999, 999]}),
    "Erf": (f"{SQUARE} c = Erf (k)", {"s": [10**8]}),
    "the total": (
        "".join(f"k{i} = ConstantOfShape (s) " for i in range(9))
        + "c = Sum (k0, k1, k2, k3, k4, k5, k6, k7, k8)",
        {"s": [5 * 10**7]},
    ),
}


@pytest.mark.parametrize("signature", [IMAGE, FREE], ids=["at load", "when planned"])
@pytest.mark.parametrize("name", GREEDY)
def test_what_asks_for_too_much_is_refused_before_it_is_made(name, signature):
    body, constants = GREEDY[name]
    model = parsed(19, signature, f"{body} y = Identity (c)", **constants)
    x = np.ones((1, 1, 2, 2), F)
    with capped(1 << 28), deadline(10), pytest.raises(ModelError, match="and the limit is"):
        net.compile(net.load(model), "reference")(x) if signature == FREE else net.load(model)


@pytest.mark.parametrize(
    ("depth", "calls", "cause"),
    [(40, 2, "number of its layers"), (500, 1, "depth of 101"), (0, 1, "depth of 101")],
)
def test_functions_are_measured_before_they_are_inlined(depth, calls, cause):
    def body(i):
        return f"t = local.f{i} (a) b = local.f{i} (t)" if calls == 2 else f"b = local.f{i} (a)"

    functions = [function(f"f{i}", body(i + 1)) for i in range(depth)]
    functions.append(function(f"f{depth}", "b = Relu (a)" if depth else body(0)))
    with capped(1 << 28), deadline(10), pytest.raises(ModelError, match=cause):
        net.load(parsed(19, IMAGE, "y = local.f0 (x)", "".join(functions)))


def test_the_limits_rise_with_the_input_that_is_given():
    body = "p = MaxPool <kernel_shape = [1, 2]> (x) y = Resize (p, , s)"
    model = net.compile(net.load(parsed(19, FREE, body, s=F([1, 1, 1, 2]))), "reference")
    assert model(np.arange(40_000, dtype=F).reshape(1, 1, 1, -1))[0, 0, 0, -3:].tolist() == [
        39_998,
        39_999,
        39_999,
    ]
    zeros = parsed(19, FREE, "s = Shape (x) z = ConstantOfShape (s) y = Add (x, z)")
    assert net.shapes(net.load(zeros), (1, 64, 2160, 3840))["y"] == (1, 64, 2160, 3840)


def test_generated_weights_of_a_large_network_load():
    """ONNX's own VGG-19 makes its 144 million weights with ConstantOfShape."""
    body = "w = ConstantOfShape (s) y = Gemm <transB = 1> (x, w)"
    graph = net.load(parsed(19, "(float[1, 25088] x) => (float y)", body, s=[5720, 25088]))
    assert graph.outputs == ("y",)


def seeds():
    yield onnx.load(Path(__file__).with_name("version_1.onnx"))
    weights = {"w": np.ones((2, 2, 3, 3), F), "b": F([1, 2])}
    yield parsed(
        11,
        "(float[1, 2, 6, 8] x, float[2] b) => (float y)",
        """c = Conv <pads = [1, 1, 1, 1], strides = [1, 1], group = 1> (x, w, b)
        n = BatchNormalization <epsilon = 0.1> (c, b, b, b, b) l = LRN <size = 3> (n)
        p, i = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (l)
        u = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (p, i)
        t = ConvTranspose <strides = [2, 2], output_shape = [12, 16]> (u, w)
        a = AveragePool <kernel_shape = [3, 3], ceil_mode = 1, strides = [2, 2]> (t)
        d = SpaceToDepth <blocksize = 2> (a) e, f = Split <axis = 1, split = [4, 4]> (d)
        m = ReduceMean <axes = [2, 3], keepdims = 0> (e) g = Gemm (m, v) y = Softmax (g)""",
        v=np.ones((4, 3), F),
        **weights,
    )
    yield parsed(
        19,
        "(float[N, 2, H, W] x, int32[1] k) => (float y)",
        """p = Pad <mode = "reflect"> (x, pads) r = Resize <mode = "linear"> (p, , scales)
        s = Shape (r) z = ConstantOfShape (s) a = Add (r, z) f = local.twice (a)
        c = Slice (f, zero, two, two) g = Gather <axis = 3> (c, two) e = Expand (g, wide)
        n = Range (start, stop, start) t = Tile (n, two) m = Mul (e, t) h = Cast <to = 1> (k)
        q = Pow (m, start) j = Sum (q, h) o = Concat <axis = 1> (j, j) y = Reshape (o, rows)""",
        function("twice", "t = local.once (a) b = local.once (t)")
        + function("once", "b = LeakyRelu <alpha = 0.5> (a)"),
        pads=[0, 0, 1, 1, 0, 0, 1, -1],
        scales=F([1, 1, 2, 0.75]),
        zero=[0],
        two=[2],
        wide=[1, 1, 1, 4],
        start=F(1),
        stop=F(3),
        rows=[0, -1],
    )
    yield parsed(
        10,
        "(uint8[1, 4, 4, 2] x) => (float y)",
        """t = Transpose <perm = [0, 3, 1, 2]> (x) f = Cast <to = 1> (t) r = Resize (f, scales)
        k = Conv <pads = [1, 1, 1, 1]> (w, w) m = MatMul (k, w) c = Clip <min = 0.0> (m)
        p = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 1]> (c) u = Unsqueeze <axes = [0]> (b)
        q = MaxPool <kernel_shape = [2, 2]> (p) z = Squeeze (u) o = Conv (r, q, z)
        d = Dropout (o) y = Flatten <axis = 2> (d)""",
        scales=F([1, 1, 0.75, 2]),
        **weights,
    )


NUMBERS = (0, -1, 1, 2, 3, -7, 1000, 40_000, HUGE, 2**31, -(2**40), 2**63 - 1, -(2**63))
REALS = (0, -1, 0.5, 3, 1e-30, 1e4, 1e30, math.nan, math.inf)
OPS = sorted({each.name for each in onnx.defs.get_all_schemas()})


def mutated(model, rng):
    """Change a size, a value, an attribute, a dtype, a name or an operator in place."""

    def pick(items):
        return items[rng.integers(len(items))]

    graph = model.graph
    nodes = [node for body in (graph, *model.functions) for node in body.node]
    names = ["", *(name for node in nodes for name in (*node.input, *node.output))]
    node, tensor, value = pick(nodes), pick(graph.initializer), pick(graph.input)
    attributes = [a for node in nodes for a in node.attribute] or [onnx.AttributeProto()]
    attribute, way = pick(attributes), rng.integers(15)
    if way < 4:
        try:
            array = numpy_helper.to_array(tensor).copy()
        except (ValueError, TypeError, KeyError, MemoryError):  # It has been spoilt already.
            return
        if way < 3 and array.size and array.dtype in (F, np.int64):
            array.flat[rng.integers(array.size)] = pick(REALS if array.dtype == F else NUMBERS)
        else:
            dtype = pick([array.dtype, array.dtype, np.float16, np.int32, np.int64, bool, float])
            with np.errstate(all="ignore"):
                array = pick([array[None], array.ravel(), array.ravel()[:0], array.T]).astype(dtype)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    elif way < 7 and attribute.ints:
        attribute.ints[rng.integers(len(attribute.ints))] = pick(NUMBERS)
        del attribute.ints[pick([1, 9, 9, 9]) :]
    elif way < 7:
        attribute.i, attribute.f, attribute.s = pick(NUMBERS), pick(REALS), pick([b"edge", b"\xff"])
    elif way == 7:
        node.attribute.append(attribute) if rng.integers(2) else node.ClearField("attribute")
    elif way == 8 and (links := pick([node.input, node.output])):
        links[rng.integers(len(links))] = pick(names)
    elif way == 9:
        node.input.append(pick(names)) if rng.integers(2) else node.input.reverse()
    elif way in (10, 11):
        node.op_type = pick(OPS if way == 10 else [each.op_type for each in nodes])
    elif way == 12:
        pick(value.type.tensor_type.shape.dim).dim_value = pick(NUMBERS)
    elif way == 13:
        value.type.tensor_type.elem_type = rng.integers(24)
    elif rng.integers(2):
        model.opset_import[0].version = rng.integers(6, 30)
    else:
        tensor.dims.append(pick(NUMBERS))


def exercise(content, device):
    """Load a file and plan it. If its tensors are small, run it too."""
    graph, inputs = net.load(content), {}
    for name, given in graph.inputs.items():
        shape = (1, 2, 6, 6) if given.shape is None else given.usual(1, 6)
        if math.prod(filter(None, shape)) > 10**5:
            return
        inputs[name] = np.ones(shape, F if "float" in given.dtype else given.dtype)
    if max(map(math.prod, net.shapes(graph, inputs).values())) < 10**5:
        net.compile(graph, device)(inputs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(4))
def test_mutations_give_a_result_or_a_model_error(seed, rng):
    sound, refused = list(seeds())[seed].SerializeToString(), 0
    rounds = 5000 if os.environ.get("OPKERNELS_TEST_ALL") else 250
    exercise(sound, "reference")
    with capped(1 << 30):
        for i in range(rounds):
            model = onnx.ModelProto.FromString(sound)
            for _ in range(rng.integers(1, 3) if i % 4 else 0):
                mutated(model, rng)
            content = bytearray(model.SerializeToString())
            for _ in range(0 if i % 4 else rng.integers(1, 3)):
                content[rng.integers(len(content))] = rng.integers(256)
            try:
                with deadline(20):
                    exercise(content, "reference")
            except ModelError:
                refused += 1
    assert rounds // 10 < refused < rounds
