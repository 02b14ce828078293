"""ONNX files in and out."""

import contextlib
import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import opkernels
from opkernels import net
from opkernels.net.formats import onnx_writer


@pytest.fixture
def written(tmp_path):
    """The path of a model in ONNX's text syntax, with constants."""

    def write(opset, signature, body, **constants):
        header = f'<ir_version: 8, opset_import: ["" : {opset}, "other" : 1]>'
        model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in constants.items()
        )
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


IMAGES = "(float[N, 4, H, W] x) => (float y)"
SCALES = {"s": np.float32([1, 1, 2, 1.5])}


@pytest.mark.parametrize(
    ("opset", "body", "constants"),
    [
        (7, "y = Upsample <scales = [1.0, 1.0, 2.0, 3.0]> (x)", {}),
        (9, 'y = Upsample <mode = "linear"> (x, s)', SCALES),
        (10, "y = Resize (x, s)", SCALES),
        (7, "y = Clip <max = 0.5> (x)", {}),
        (7, "y = Pad <pads = [0, 0, 1, 2, 0, 1, -1, 0], value = 3.0> (x)", {}),
        (9, "y = Slice <starts = [1, -3], ends = [3, 99], axes = [1, 3]> (x)", {}),
        (11, "y, z = Split <axis = 1, split = [3, 1]> (x)", {}),
        (13, "z, y = Split <axis = 1> (x)", {}),
        (11, "y = Softmax (x)", {}),
        (12, "y = LogSoftmax <axis = 2> (x)", {}),
        (13, "y = Softmax <axis = 1> (x)", {}),
        (11, "m = ReduceMean <axes = [2, 3]> (x) y = Squeeze <axes = [2]> (m)", {}),
        (13, "y = ReduceMax <axes = [1, 3], keepdims = 0> (x)", {}),
        (7, "y, mask = Dropout <ratio = 0.5> (x)", {}),
        (13, "y = Gather <axis = 1> (x, i)", {"i": [2, 1, -4]}),
        (13, "y = SpaceToDepth <blocksize = 2> (x)", {}),
        (13, "y = Sub (c, x)", {"c": np.float32([1, 2, 3, 4])[:, None, None]}),
        (
            13,
            'y = Conv <auto_pad = "SAME_LOWER", strides = [1, 3]> (x, w)',
            {"w": np.ones((2, 4, 2, 4), "f")},
        ),
        (
            13,
            'y = ConvTranspose <auto_pad = "SAME_LOWER", strides = [2, 2]> (x, w)',
            {"w": np.ones((4, 1, 3, 5), "f")},
        ),
    ],
)
def test_each_opset_means_what_it_did(written, oracle, rng, opset, body, constants):
    path, x = (
        written(opset, IMAGES, body, **constants),
        rng.standard_normal((2, 4, 6, 8), np.float32),
    )
    model = onnx.load(path)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(model, path)
    graph, wanted = net.load(path), oracle(path, x)["y"]
    for result in net.compile(graph)(x), oracle(graph, x)["y"]:
        np.testing.assert_allclose(result, wanted, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("opset", [11, 17])
def test_what_pytorch_exports(tmp_path, device, error, opset):
    """With a free batch and size, and so with arithmetic on shapes."""
    torch = pytest.importorskip("torch")
    nn, functional = torch.nn, torch.nn.functional

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.Hardswish())
            self.depthwise = nn.Sequential(
                nn.ReflectionPad2d(1), nn.Conv2d(8, 8, 3, groups=8), nn.SiLU()
            )
            self.gate = nn.Sequential(
                nn.Linear(16, 4), nn.ReLU6(), nn.Linear(4, 16), nn.Hardsigmoid()
            )
            self.up = nn.Sequential(
                nn.ConvTranspose2d(16, 12, 4, 2, 1), nn.PReLU(12), nn.PixelShuffle(2)
            )

        def forward(self, x):
            a, b = self.stem(x).chunk(2, 1)
            y = torch.cat([a, self.depthwise(b)], 1)
            n, c, h, w = y.shape
            y = y.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, -1, h, w)
            y = y * self.gate(y.mean((2, 3)))[:, :, None, None]
            y = functional.interpolate(self.up(y), x.shape[2:], mode="bilinear")
            return functional.pad(x - y, (1, 0, 0, 2))[:, :, ::2].flatten(2)

    torch.manual_seed(0)
    network, axes = Network().eval(), {"x": {0: "n", 2: "h", 3: "w"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network, torch.zeros(1, 3, 8, 8), tmp_path / "m.onnx", input_names=["x"],
            dynamic_axes=axes, opset_version=opset, dynamo=False,
        )  # fmt: skip
    model = net.compile(net.load(tmp_path / "m.onnx"), device)
    for x in torch.randn(1, 3, 16, 16), torch.randn(3, 3, 9, 22):
        assert error(model(x), network(x).detach()) < 1e-5


def test_a_saved_graph_is_valid_and_comes_back_whole(tmp_path, rng):
    builder = net.Builder()
    x = builder.input("x", (None, 3, 8, 8)).conv("c", 2, 3).global_average_pool().softmax("p")
    graph = builder.graph(
        x, preprocessing={"size": (8, 8), "mean": (1, 2, 3)}, labels=["yes", "nö"]
    )
    net.save(graph, tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    again, data = net.load(tmp_path / "m.onnx"), rng.standard_normal((2, 3, 11, 9), np.float32)
    assert (again.inputs, again.preprocessing, again.labels) == (
        graph.inputs,
        graph.preprocessing,
        graph.labels,
    )
    assert np.array_equal(net.compile(again)(data), net.compile(graph)(data))


def test_a_file_of_format_version_1_opens():
    graph = net.load(Path(__file__).with_name("version_1.onnx"))
    assert (graph.preprocessing, graph.labels) == (
        {"size": (2, 2), "order": "BGR"},
        ("dark", "light"),
    )
    assert net.compile(graph)(np.ones((1, 3, 4, 4), np.float32)).tolist() == [[-3, 3]]


def test_external_data_in_and_out(small, tmp_path, rng, oracle, error, monkeypatch):
    monkeypatch.setattr(onnx_writer, "MAX_INLINE", 0)
    path, x = tmp_path / "m.onnx", rng.standard_normal((1, 3, 20, 24), np.float32)
    net.save(small, path)
    data = tmp_path / "m.onnx.data"
    assert data.stat().st_size > path.stat().st_size
    assert error(net.compile(net.load(path))(x), oracle(path, x)["prob"]) < 1e-5
    for spoil in lambda: data.write_bytes(data.read_bytes()[:-8]), data.unlink:
        spoil()
        with pytest.raises(
            opkernels.ModelError, match=r"m\.onnx: its external data is missing or damaged"
        ):
            net.load(path)


def test_one_message_lists_every_missing_operator(written):
    body = """a = Det (x) b = Det (a) c = other.Warp (b) d = Conv (c, c)
        k = Cos (w) e = Add (d, k) y = Hardmax (e)"""
    path = written(13, IMAGES, body, w=np.float32(1))
    with pytest.raises(opkernels.ModelError) as caught:
        net.load(path)
    assert str(caught.value) == (
        f"cannot run {path}: it needs operators that opkernels lacks: Conv with weights or"
        " settings that depend on the data (d); Det (a and 1 more); Hardmax (y); other.Warp (c)"
    )
    assert net.load(path, inputs={"d": (1, 2)}, outputs="e").outputs == ("e",)


def test_data_is_never_computed_on_the_host(written):
    path = written(13, "(float[1, 1, 1, 1] x) => (float y)", "t = Transpose (x) y = Conv (x, t)")
    with pytest.raises(opkernels.ModelError, match="Conv with weights"):
        net.load(path)


def test_an_input_may_set_a_size(written):
    signature = "(float[1, 1, 2, 2] x, int64[2] size) => (float y)"
    path = written(
        13, signature, "s = Concat <axis = 0> (one, size) y = Resize (x, , , s)", one=[1, 1]
    )
    model = net.compile(net.load(path))
    assert [model(np.ones((1, 1, 2, 2), "f"), np.array(s)).shape[2:] for s in [(4, 6), (3, 1)]] == [
        (4, 6),
        (3, 1),
    ]


def test_declared_sizes_hold_unless_others_are_given(written):
    path, x = written(13, "(float[1, 2] x) => (float y)", "y = Relu (x)"), np.float32([[1, -1, 2]])
    with pytest.raises(ValueError, match=r"x must have shape \(1, 2\), not \(1, 3\)"):
        net.compile(net.load(path))(x)
    assert net.compile(net.load(path, inputs={"x": (1, None)}))(x).tolist() == [[1, 0, 2]]


def test_bytes_may_be_cast_on_the_way_in(written, device):
    path = written(
        13, "(uint8[3] x) => (float y)", "f = Cast <to = 1> (x) y = Div (f, two)", two=np.float32(2)
    )
    assert net.compile(net.load(path), device)(np.uint8([0, 3, 255])).tolist() == [0, 1.5, 127.5]


@pytest.mark.parametrize(
    ("opset", "signature", "body", "message"),
    [
        (6, "(float[2] x)", "y = Relu (x)", "opset 6, and the oldest"),
        (13, "(float[2] x)", "a = Add (x, y) y = Relu (a)", "a cycle"),
        (13, "(float[2] x)", "y = Add (x, z)", "nothing makes 'z'"),
        (13, "(float[2] x)", "z = Relu (x)", "nothing makes its output 'y'"),
        (13, "(float[2] x, float[3] z)", "y = Add (x, z)", r"Add y cannot take \(2,\), \(3,\)"),
        (13, "(float[N, 2] x)", "y = Cast <to = 17> (x)", "no device has the type"),
        (13, "(int64[2] x)", "y = Sqrt (x)", "only floats"),
        (13, "(uint8[2] x, int8[2] z)", "y = Add (x, z)", "cannot mix uint8 and int8"),
        (13, "(float[1, 1, 2, 2] x)", "y = MaxPool (x)", "MaxPool without the attribute kernel_sh"),
    ],
)
def test_a_bad_model_is_refused_at_load(written, opset, signature, body, message):
    with pytest.raises(opkernels.ModelError, match=rf"model\.onnx.*{message}"):
        net.load(written(opset, f"{signature} => (float y)", body))


def test_a_damaged_file_gives_a_model_error_and_no_other(small, tmp_path, rng):
    net.save(net.load(Path(__file__).with_name("version_1.onnx")), path := tmp_path / "m.onnx")
    whole = path.read_bytes()
    for content in (
        b"",
        b"<html>",
        b"version https://git-lfs.github.com/spec/v1\n",
        whole[:-40],
        whole[:200],
    ):
        path.write_bytes(content)
        with pytest.raises(opkernels.ModelError, match=r"m\.onnx"):
            net.load(path)
    for _ in range(500):
        content = bytearray(whole)
        content[rng.integers(len(whole))] = rng.integers(256)
        path.write_bytes(content)
        with contextlib.suppress(opkernels.ModelError):
            net.load(path)
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        net.load("models/absent.onnx")


def test_a_later_format_says_to_upgrade(small, tmp_path):
    net.save(small, path := tmp_path / "m.onnx")
    model = onnx.load(path)
    model.metadata_props[0].value = json.dumps({"version": 2})
    onnx.save(model, path)
    with pytest.raises(opkernels.ModelError, match="format version 2; upgrade"):
        net.load(path)


@pytest.mark.parametrize("kind", ["max", "average", "counted", "unpooled"])
@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(3, 3, 1), (2, 2, 1), (1, 2, 0), (2, 2, 0)]
)
def test_a_saved_pooling_rounds_up_for_others_too(
    kind, size, stride, padding, oracle, rng, tmp_path
):
    builder, settings = net.Builder(), {"padding": padding, "ceil_mode": True}
    x = builder.input("x", (1, 2, 11, 10))
    if kind in ("max", "unpooled"):
        y = x.max_pool(size, stride, **settings)
    else:
        y = x.average_pool(size, stride, count_padding=kind == "counted", **settings)
    graph = builder.graph((y.unpool(y) if kind == "unpooled" else y).dense("y", 3))
    net.save(graph, file := tmp_path / "pool.onnx")
    onnx.checker.check_model(file, full_check=True)
    data = rng.standard_normal(x.shape, np.float32)
    for same in graph, net.load(file):
        result = net.compile(same, "reference")(data)
        np.testing.assert_allclose(result, oracle(file, data)["y"], atol=1e-5)
