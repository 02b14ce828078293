"""Gathers, scatters, TopK, ArgMax and GridSample agree with ONNX Runtime."""

import numpy as np
import onnx
import pytest

import opkernels
from opkernels import net
from tests.net.onnx_text import parsed

NAN, INF = np.nan, np.inf


@pytest.fixture
def load(tmp_path):
    """Give a graph of one line of nodes, whose inputs are like these arrays, and its file."""

    def run(body, inputs, outputs="float y", **constants):
        def declared(name, x):
            kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype))
            return f"{kind.lower()}[{','.join('?' * x.ndim)}] {name}".replace("[]", "")

        given = ", ".join(declared(*each) for each in inputs.items())
        model = parsed(
            19,
            f"({given}) => ({outputs.replace(' ', '[] ').replace(',[]', ',')})",
            body,
            **constants,
        )
        onnx.save(model, path := tmp_path / "model.onnx")
        return net.load(path), path

    return run


@pytest.fixture
def agrees(load, oracle, any_device):
    def check(body, inputs, outputs="float y", tolerance=0, **constants):
        graph, path = load(body, inputs, outputs, **constants)
        results = net.compile(graph, any_device)(inputs)
        results = results if isinstance(results, dict) else {"y": results}
        for name, wanted in oracle(path, *inputs.values()).items():
            np.testing.assert_allclose(results[name], wanted, 0, tolerance, strict=True)

    return check


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("Gather", (700,)),
        ("Gather <axis = 1>", (2, 3)),
        ("Gather <axis = -1>", ()),
        ("Gather", (0,)),
        ("GatherElements <axis = 1>", (3, 9, 4)),
        ("GatherND", (7, 2)),
        ("GatherND <batch_dims = 1>", (4, 3, 2)),
    ],
)
def test_gathers(agrees, rng, node, shape):
    x, i = rng.standard_normal((4, 5, 6), np.float32), rng.integers(-4, 4, shape)
    agrees(f"y = {node} (x, i)", {"x": x, "i": i})
    agrees(f"y = {node} (x, i)", {"x": x}, i=i)
    agrees(f"y = {node} (x, i)", {"i": i}, "bool y", x=x > 0)


def test_a_channel_shuffle_stays_channels_last_and_even_steps_are_a_slice(load, agrees, rng):
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(1, 4, 5, 6), (4, 4, 1, 1)])
    body = "c = Conv (x, w) g = Gather <axis = 1> (c, i) y = Conv (g, w)"
    for i, operator in ([2, 0, 3, 1], "gather"), ([3, 2, 1, 0], "slice"):
        agrees(body, {"x": x}, tolerance=1e-5, w=w, i=i)
        rows = net.compile(load(body, {"x": x}, w=w, i=i)[0], "reference")._schedule({"x": x}).tasks
        assert [row.step.operator.name for row in rows][1:-1] == ["conv2d", operator, "conv2d"]


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_apply_repeated_indices_in_order(agrees, rng, reduction):
    x = rng.integers(-3, 4, (4, 5, 6))
    for op, indices, updates in ("Elements", (9, 4, 6), (9, 4, 6)), ("ND", (40, 2), (40, 6)):
        i, u = rng.integers(-4, 4, indices), rng.integers(-2, 3, updates)
        body = f'y = Scatter{op} <reduction = "{reduction}"> (x, i, u)'
        agrees(body, {"x": np.float32(x), "i": i, "u": np.float32(u)})
        agrees(body, {"x": x, "u": u}, "int64 y", i=i)


@pytest.mark.parametrize("index", [4, -5, 2**62, -(2**63)])
def test_an_index_out_of_range_is_an_error(load, any_device, index):
    x, i = np.ones((4, 3), np.float32), np.array([[0], [index]])
    for body in "y = Gather (x, i)", "y = GatherElements (x, i)", "y = ScatterND (x, i, u)":
        message = f"{body.split()[2]} .* index {index} is out of range for an axis of 4"
        model = net.compile(load(body, {"x": x, "i": i}, u=x[:2])[0], any_device)
        with pytest.raises(ValueError, match=message):
            model(x, i)
        with pytest.raises(ValueError, match=message):
            model(*opkernels.to_device((x, i), any_device))
        assert (model(x, i * 0) == 1).all()
        with pytest.raises(ValueError, match=message):
            net.compile(load(body, {"x": x}, i=i, u=x[:2])[0], any_device)(x)


def test_a_cuda_graph_gives_nan_out_of_range(load, cuda):
    torch = pytest.importorskip("torch")
    x, i = np.ones(4, np.float32), np.array([3, 4])
    model = net.compile(load("y = Gather (x, i)", {"x": x, "i": i})[0], cuda)
    x, i, graph = torch.tensor(x).cuda(), torch.tensor(i).cuda(), torch.cuda.CUDAGraph()
    with pytest.raises(ValueError, match="index 4 is out of range"):
        model(x, i)
    with torch.cuda.graph(graph):
        y = model(x, i)
    graph.replay()
    np.testing.assert_array_equal(y.cpu(), [1, NAN])


def test_cupy_can_capture_a_model_with_indices(load, cuda):
    import cupy

    x, i = np.arange(4, dtype=np.float32), np.array([3, 1])
    model = net.compile(load("y = Gather (x, i)", {"x": x, "i": i})[0], cuda)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, i = cupy.asarray(x), cupy.asarray(i)
        y = model(x, i)
        stream.begin_capture()
        model(x, i, out=y)
        graph = stream.end_capture()
        i -= 1
        graph.launch()
        assert y.tolist() == [2, 0]


@pytest.mark.parametrize("largest", [0, 1])
def test_ties_and_nan(load, agrees, any_device, largest):
    x = np.float32([[1, NAN, 3, NAN, 2, 3, -INF, -1], [NAN, 1, 3, 2, 3, 0, 0, INF], [0, -0.0] * 4])
    for axis, data in (1, x), (0, x.T.copy()):
        for k in 1, 3, 8:
            body = f"y, i = TopK <axis = {axis}, largest = {largest}> (x, k)"
            graph, _ = load(body, {"x": data}, "float y, int64 i", k=[k])
            y, i = net.compile(graph, any_device)(data).values()
            # ONNX Runtime's releases rank NaN differently, so the order is spelled out here.
            ranks = np.nan_to_num(data, nan=99, posinf=98, neginf=-98) * (-1) ** largest
            wanted = np.argsort(ranks, axis, kind="stable").take(range(k), axis)
            np.testing.assert_array_equal(i, wanted, strict=True)
            np.testing.assert_array_equal(y, np.take_along_axis(data, wanted, axis), strict=True)
        for last in 0, 1:
            settings = f"axis = {axis}, select_last_index = {last}, keepdims = {last}"
            agrees(f"y = Arg{('Min', 'Max')[largest]} <{settings}> (x)", {"x": data}, "int64 y")


def test_the_best_300_of_many(agrees, rng):
    x = rng.integers(0, 9999, (2, 70_000)).astype(np.float32)
    agrees("y, i = TopK (x, k)", {"x": x}, "float y, int64 i", k=[300])


END_TO_END = """
    best = ReduceMax <keepdims = 0> (s, last) top, anchors = TopK (best, k)
    a3 = Unsqueeze (anchors, last) spread = Expand (a3, three)
    chosen = GatherElements <axis = 1> (s, spread)
    flat = Flatten (chosen) scores, index = TopK (flat, k)
    classes = Mod (index, count) row = Div (index, count)
    anchor = GatherElements <axis = 1> (anchors, row)
    i3 = Unsqueeze (anchor, last) i4 = Tile (i3, four) boxes = GatherElements <axis = 1> (b, i4)
    ids = Cast <to = 1> (classes) s3 = Unsqueeze (scores, last) c3 = Unsqueeze (ids, last)
    y = Concat <axis = -1> (boxes, s3, c3)
"""
HEAD = {"last": [-1], "k": [30], "three": [1, 1, 3], "four": [1, 1, 4], "count": 3}


def predictions(rng):
    return {"b": rng.random((2, 2100, 4), np.float32), "s": rng.random((2, 2100, 3), np.float32)}


def test_the_head_of_an_end_to_end_detector(agrees, rng):
    agrees(END_TO_END, predictions(rng), **HEAD)


def test_that_head_in_a_cuda_graph(load, cuda, rng):
    torch, inputs = pytest.importorskip("torch"), predictions(rng)
    model = net.compile(load(END_TO_END, inputs, **HEAD)[0], cuda)
    tensors = {name: torch.zeros(x.shape, device="cuda") for name, x in inputs.items()}
    model(tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(tensors)
    for name, x in inputs.items():
        tensors[name].copy_(torch.from_numpy(x))
    graph.replay()
    np.testing.assert_array_equal(result.cpu(), model(inputs))


def test_a_k_that_depends_on_the_shape_or_the_data(agrees, rng):
    x, outputs = rng.standard_normal(50, np.float32), "float y, int64 i"
    agrees("s = Shape (x) k = Min (s, most) y, i = TopK (x, k)", {"x": x}, outputs, most=[300])
    body = "r = Relu (x) m = ReduceMax (r) k = Cast <to = 7> (m) y, i = TopK (x, k)"
    for scale in 3, 9:
        agrees(body, {"x": x * scale}, outputs)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(agrees, load, any_device, rng, mode, padding):
    x, grid = (rng.standard_normal(shape, np.float32) for shape in [(2, 3, 5, 7), (2, 6, 9, 2)])
    for aligned in 0, 1:
        settings = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {aligned}'
        agrees(body := f"y = GridSample <{settings}> (x, g)", {"x": x, "g": grid}, tolerance=2e-5)
    grid[0, 0, :4, 0] = NAN, INF, -INF, 1e30
    y = net.compile(load(body, {"x": x, "g": grid})[0], any_device)(x, grid)
    assert np.isnan(y[0, :, 0, 0]).all()
    assert np.isfinite(y).sum() == y.size - 3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_coordinates_keep_float32_in_a_16_bit_network(load, device, rng, dtype):
    x, flow = np.float32(np.arange(4000) % 2).reshape(1, 1, 1, -1), rng.random((1, 1, 99, 1), "f")
    body = "u = Add (f, shift) g = Concat <axis = 3> (u, v) y = GridSample (x, g)"
    graph, _ = load(body, {"x": x, "f": flow}, shift=np.float32(-0.1), v=0 * flow)
    exact = net.compile(graph, "reference")(x, flow)
    np.testing.assert_allclose(net.compile(graph, device, dtype=dtype)(x, flow), exact, atol=5e-3)
