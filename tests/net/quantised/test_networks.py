"""Whole networks: as ONNX Runtime quantises them, and as we do."""

import dataclasses
import math

import numpy as np
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from opkernels import net, preprocess
from opkernels.cli import files
from tests.net.onnx_text import parsed

SHAPE = (1, 3, 20, 24)
SAMPLES = np.random.default_rng(1).standard_normal((12, *SHAPE), "f")


@pytest.fixture(scope="module")
def graph():
    """It has a residual, a depthwise layer, a gate, a concatenation and a dense layer."""
    builder = net.Builder("blocks")
    x = builder.input("x", SHAPE).conv("stem", 16, 3, padding=1).batch_norm().relu()
    x = (x.conv("inner", 16, 3, padding=1).batch_norm() + x).relu()
    x = x.conv("depthwise", 16, 3, padding=1, groups=16).silu()
    x = x * x.global_average_pool().conv("gate", 16).sigmoid()
    x = x.conv("left", 16).relu().concat(x.max_pool(3, 1, padding=1))
    return builder.graph(x.global_average_pool().dense("logits", 10))


class Reader(quantization.CalibrationDataReader):
    def __init__(self, name, samples):
        self.batches = ({name: x} for x in samples)

    def get_next(self):
        return next(self.batches, None)


def by_onnx_runtime(graph, samples, path, **options):
    net.save(graph, path)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    quantization.quantize_static(path, path, Reader(*graph.inputs, samples), **options)
    return path


def results(model, samples):
    return np.concatenate([model(x) for x in samples])


def session(path):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # AVX2 would saturate.
    loaded = onnxruntime.InferenceSession(path, options)
    return lambda x: loaded.run(None, {loaded.get_inputs()[0].name: x})[0]


def operators(model, monkeypatch):
    monkeypatch.setattr("opkernels.net.execution.profile.MIN_SECONDS", 0)
    return [row.operator for row in model.profile(SHAPE).rows]


@pytest.mark.skipif(
    onnxruntime.__version__.startswith("1.30."),
    reason="it cannot run what its own quantiser makes of this",
)
@pytest.mark.parametrize(
    ("form", "activations", "per_channel"),
    [
        (QuantFormat.QDQ, QuantType.QUInt8, True),
        (QuantFormat.QDQ, QuantType.QInt8, False),
        (QuantFormat.QOperator, QuantType.QUInt8, True),
    ],
)
def test_static_files_stay_in_bytes(graph, form, activations, per_channel, tmp_path, monkeypatch):
    path = by_onnx_runtime(
        graph, SAMPLES, tmp_path / "q.onnx", quant_format=form, activation_type=activations,
        per_channel=per_channel,
    )  # fmt: skip
    model = net.compile(net.load(path), "reference")
    expected = results(session(path), SAMPLES)
    assert np.abs(results(model, SAMPLES) - expected).max() <= 1.01 * np.ptp(expected) / 255
    found = operators(model, monkeypatch)
    assert (found.count("quantise"), found.count("dequantise")) == (1, 1)
    assert found.count("quantised conv2d") == 6
    net.save(model.graph, path)
    np.testing.assert_array_equal(
        net.compile(net.load(path), "reference")(SAMPLES[0]), model(SAMPLES[0])
    )


def test_dynamic_files(graph, tmp_path, error):
    net.save(graph, path := tmp_path / "q.onnx")
    quantization.quantize_dynamic(path, path, weight_type=QuantType.QUInt8)
    model = net.compile(net.load(path), "reference")
    assert error(results(model, SAMPLES), results(session(path), SAMPLES)) < 1e-3


def test_every_device_gives_the_same_bytes(graph, device, tmp_path):
    quantised = net.load(by_onnx_runtime(graph, SAMPLES, tmp_path / "q.onnx", per_channel=True))
    ours, exact = (net.compile(quantised, each) for each in (device, "reference"))
    np.testing.assert_array_equal(results(ours, SAMPLES), results(exact, SAMPLES))


def test_quantize_writes_standard_qdq(graph, tmp_path, error, monkeypatch):
    reports = []
    small = net.quantize(graph, iter(SAMPLES), "reference", report=reports.append)
    net.save(small, path := tmp_path / "q.onnx")
    model, exact = net.compile(net.load(path), "reference"), net.compile(graph, "reference")
    for run in model, session(path):
        assert error(results(run, SAMPLES), results(exact, SAMPLES)) < 0.02
    assert operators(model, monkeypatch).count("quantised conv2d") == 5
    (report,) = reports
    assert [row.layer for row in report.layers] == [
        "stem",
        "inner",
        "depthwise",
        "gate",
        "left",
        "logits",
    ]
    assert all(0 < row.error < 0.1 for row in report.layers)
    assert "5 8-bit, 1 mixed" in str(report)


def test_layers_that_lose_too_much_stay_in_float():
    """One channel is a thousand times the others, which the next layer needs."""
    weights = {
        name: np.diag(np.float32([gain, 1, 1, 1]))[..., None, None]
        for name, gain in (("u", 1000), ("v", 0.001), ("w", 1))
    }
    body = "first = Conv(x, u) second = Conv(first, v) third = Conv(second, w)"
    graph = net.load(parsed(19, "(float[1,4,8,8] x) => (float[1,4,8,8] third)", body, **weights))
    samples = SAMPLES.reshape(-1)[:2560].reshape(10, 4, 8, 8)

    def floats(**options):
        reports = []
        net.quantize(graph, samples, "reference", report=reports.append, **options)
        return [row.layer for row in reports[0].layers if row.type == "float"], reports[0].error

    assert floats()[0] == ["first", "second"]
    assert floats()[1] < 0.02 < 0.5 < floats(max_error=math.inf)[1]
    assert floats(max_error=math.inf, keep="third")[0] == ["third"]
    assert floats(max_error=math.inf, keep=iter(["third"]))[0] == ["third"]
    namesakes = tuple(node._replace(name="conv") for node in graph.nodes)
    graph = dataclasses.replace(graph, nodes=namesakes)
    assert floats(max_error=math.inf, keep="conv")[0] == ["conv"] * 3


def test_a_transposed_layer_and_an_input_that_no_layer_reads(error):
    body = "t = Tanh(x) a = Conv(t, w) b = ConvTranspose(a, w) c = Conv(b, w)"
    weight = SAMPLES.ravel()[:9].reshape(3, 3, 1, 1)
    graph, reports = (
        net.load(parsed(19, "(float[1,3,20,24] x) => (float[1,3,20,24] c)", body, w=weight)),
        [],
    )
    small = net.quantize(
        graph, Reader("x", SAMPLES), "reference", byte_inputs=True, report=reports.append
    )
    assert [row.type for row in reports[0].layers] == ["8-bit", "float", "mixed"]
    assert small.inputs["x"].dtype == "uint8"
    result, exact = (net.compile(g, "reference")(SAMPLES[0]) for g in (small.with_floats(), graph))
    assert error(result, exact) < 0.03


def test_a_branch_dequantises_a_byte_input(error):
    body = """y = Conv(x, w) batch = Shape<end = 1>(x) single = Equal(batch, one)
        z = If<then_branch = a () => (p) { p = Relu(x) }, else_branch = b () => (q) { q = Neg(x) }>
        (single)"""
    known = {"w": SAMPLES.ravel()[:9].reshape(3, 3, 1, 1), "one": np.int64([1])}
    graph = net.load(parsed(19, "(float[N,3,20,24] x) => (y, z)", body, **known))
    small = net.quantize(graph, SAMPLES, "reference", byte_inputs=True)
    scale, zero = small.quantisation["x"]
    levels = (np.rint(SAMPLES[0] / scale) + zero).clip(0, 255).astype(np.uint8)
    for each, x in (small, levels), (small.with_floats(), SAMPLES[0]):
        assert error(net.compile(each, "reference")(x)["z"], SAMPLES[0].clip(0)) < 0.03


def test_preprocess_feeds_byte_inputs(graph, photo):
    settings = {"size": SHAPE[2:], "scale": 1 / 64, "mean": 2}
    floats = preprocess.op(photo, preprocess.Param(**settings), "reference")
    plain, direct = (
        net.quantize(graph, [floats], "reference", byte_inputs=flag) for flag in (False, True)
    )
    param = preprocess.Param(**settings, dtype="uint8", quant=direct.quantisation["x"])
    result = net.compile(direct, "reference")(preprocess.op(photo, param, "reference"))
    np.testing.assert_array_equal(result, net.compile(plain, "reference")(floats))


@pytest.mark.parametrize(
    ("samples", "options", "words"),
    [
        ([], {}, "samples is empty"),
        ("photos/", {}, "samples must be an iterable"),
        (SAMPLES * np.nan, {}, "index 0 has NaN in its input 'x'"),
        (SAMPLES * 0, {}, "only one value"),
        (zip(SAMPLES, range(9), strict=False), {}, "leave out the labels"),
        (SAMPLES[:, :, :2], {}, "must have 3 channels"),
        (SAMPLES, {"keep": "stems"}, "keep names 'stems'.*stem"),
        (SAMPLES, {"max_error": -1}, "max_error"),
    ],
)
def test_quantize_refuses(graph, samples, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        net.quantize(graph, samples, "reference", **options)


def test_a_quantised_graph_is_not_quantised_again(graph):
    small = net.quantize(graph, SAMPLES[:1], "reference", max_error=math.inf)
    with pytest.raises(ValueError, match="already quantised"):
        net.quantize(small, SAMPLES)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["yolox", "resnet"])
def test_trained_networks_are_closer_than_onnx_runtimes(name, models, photo_path, tmp_path, error):
    if name == "yolox":
        graph = net.load(models / "yolox/yolox_nano.onnx")
        param = preprocess.Param(**net.Detector(graph).preprocessing)
    else:
        param = preprocess.Param(**(graph := net.load("microsoft/resnet-50")).preprocessing)
    names = [
        "astronaut.png",
        "rocket.jpg",
        "motorcycle_left.png",
        "brick.png",
        "coffee.png",
        "chelsea.png",
    ]
    pictures = [files.read_picture(photo_path.with_name(name)) for name in names]
    inputs = [preprocess.op(x[top:, top:], param) for x in pictures for top in (0, 40, 80, 120)]
    seen, unseen = inputs[:16], inputs[16:]
    theirs = by_onnx_runtime(
        graph, seen, tmp_path / "q.onnx", per_channel=True, activation_type=QuantType.QUInt8
    )
    exact, ours = results(net.compile(graph), unseen), net.compile(net.quantize(graph, seen))
    assert error(results(ours, unseen), exact) < error(results(session(theirs), unseen), exact)
