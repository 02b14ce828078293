"""What a TFLite file becomes: its names, sizes, types, parts and attachments."""

import io
import json
import zipfile

import numpy as np
import onnx
import pytest

from opkernels import ModelError, net
from tests.net.tflite.writer import Lite, classifier, conv, litert, options, schema


def run(graph, x):
    return net.compile(graph, "reference")(x)


def test_a_path_bytes_and_a_file_object(tmp_path, error):
    (file,), x = (g := classifier()).save(tmp_path), g.sample()
    (wanted,) = litert(g.content(), x).values()
    (bare := tmp_path / "bare").write_bytes(g.content())
    with file.open("rb") as opened:
        for model in file, str(bare), g.content(), opened, io.BytesIO(g.content()):
            assert error(run(net.load(model), x), wanted) < 1e-5


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantised_model_is_in_qdq_form(dtype, tmp_path):
    graph = net.load((g := classifier(dtype)).content())
    producers = {node.outputs[0]: node for node in graph.nodes}
    for tensor in (g.main.tensors[i] for layer in g.main.operators for i in layer.outputs):
        node = producers[tensor.name]
        scale, zero = (graph.constants[name] for name in node.inputs[1:])
        assert (node.op, scale.dtype, zero.dtype) == ("QuantizeLinear", "float32", dtype)
        assert (scale.shape, zero.shape) == ((), ())
        assert {n.op for n in graph.nodes if tensor.name in n.inputs} <= {"DequantizeLinear"}
    layers = [node for node in graph.nodes if node.op in ("Conv", "Gemm")]
    shapes = [(8, 3, 3, 3), (8, 1, 3, 3), (8, 8, 1, 1), (5, 144)]
    for layer, shape in zip(layers, shapes, strict=True):
        node = producers[layer.inputs[1]]
        weights, scale, _ = (graph.constants[name] for name in node.inputs)
        assert (node.op, weights.dtype, weights.shape) == ("DequantizeLinear", dtype, shape)
        assert (scale.shape, node.attributes) in [(shape[:1], {"axis": 0}), ((), {})]
    net.save(graph, file := tmp_path / "net.onnx")
    onnx.checker.check_model(file, full_check=True)


def test_a_fixed_size_is_enforced_unless_inputs_frees_it(error):
    g = classifier()
    x = np.concatenate([g.sample(), g.sample()])
    with pytest.raises(ValueError, match=r"must have shape \(1, 12, 12, 3\).*inputs="):
        run(net.load(g.content()), x)
    graph = net.load(g.content(), inputs={"x": (None, None, None, 3)}, outputs="stem")
    del g.main.operators[2:]
    g.main.outputs, x = g.main.operators[1].outputs, x[:, :7].copy()
    assert error(run(graph, x), litert(g.content(), x)["stem"]) < 1e-5


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_the_signature_frees_sizes(dtype, error):
    g = Lite(2, 7, 9, 4, dtype=dtype, shapeSignature=[-1, -1, -1, 4])
    x, g.main.tensors[g.x].shape = g.sample(), [1, 1, 1, 4]
    g.main.tensors[y := conv(g, g.x, 6, 3, 3, 2, stride=(2, 2))].shape = [1, 1, 1, 6]
    g.main.tensors[y := conv(g, y, 4, 1, 1, 6)].shape = [1, 1, 1, 4]
    sizes = g.SLICE(
        g.SHAPE(g.x, options("Shape", outType=2), dtype="int32"), [1], [2], dtype="int32"
    )
    g.RESIZE_NEAREST_NEIGHBOR(y, sizes, options("ResizeNearestNeighbor"), name="y")
    graph = net.load(g.content())
    assert graph.inputs["x"][:2] == ((None, None, None, 4), dtype)
    found, wanted = run(graph, x), litert(g.content(), x)["y"]
    assert error(found, wanted) < 1e-5 if dtype == "float32" else abs(found - wanted).max() <= 1


def test_a_part_starts_with_the_type_and_the_shape_of_its_tensor():
    g = classifier("int8")
    g.main.tensors[g.main.operators[1].outputs[0]].shape = [1, 6, 6, 8]
    head, tail = net.load(g.content(), outputs="stem"), net.load(g.content(), inputs="stem")
    assert tail.inputs["stem"][:2] == ((1, 6, 6, 8), "int8")
    x = g.sample()
    np.testing.assert_array_equal(run(tail, run(head, x)), run(net.load(g.content()), x))


def test_what_is_lacking_is_listed_and_can_be_cut_off():
    g = Lite(1, 4)
    scores = g.RELU(g.x, name="scores")
    y = g.TFLite_Detection_PostProcess(scores, g.tensor([2], "int4"), name="boxes")
    y = g.ADD(y, g.constant([1.0], sparsity=schema.SparsityParametersT(), name="thin"))
    g.WHILE(g.LSTM(y, np.intp(-1), g.tensor([1, 4], isVariable=True)), name="loop")
    with pytest.raises(
        ModelError,
        match=r"lacks: LSTM .*; WHILE \(loop\); custom operator TFLite_Detection_PostProcess"
        r" \(boxes\); int4 tensor .*; sparse tensor \(thin\); variable tensor",
    ):
        net.load(g.content())
    x = g.sample()
    np.testing.assert_array_equal(run(net.load(g.content(), outputs="scores"), x), x.clip(0))


def test_names_that_repeat_or_are_empty():
    g = Lite(1, 4)
    y = g.NEG(g.ADD(g.ABS(g.NEG(g.x, name="y"), name=""), 1.0, name="x"), name="y_1")
    g.main.outputs = [g.ABS(y, name="y"), g.EXP(y, name="y"), g.NEG(y, name=""), g.x]
    x = g.sample()
    found = run(net.load(g.content()), x)
    assert list(found) == ["y", "y_7", "tensor_8", "x"]
    wanted = [abs(x) + 1, np.exp(-abs(x) - 1), abs(x) + 1, x]
    np.testing.assert_allclose(list(found.values()), wanted, 1e-6)


def test_weights_after_the_tables():
    g = classifier()
    wanted, weights, start = run(net.load(g.content()), x := g.sample()), b"", 10_001
    for buffer in g.model.buffers[1:]:
        buffer.offset, buffer.size = start + len(weights), len(buffer.data)
        weights, buffer.data = weights + buffer.data.tobytes(), None
    content = g.content().ljust(start, b"\0") + weights
    np.testing.assert_array_equal(run(net.load(content), x), wanted)
    with pytest.raises(ModelError, match="cut short"):
        net.load(content[:-1])


def test_an_old_file_has_only_short_codes():
    g = classifier()
    wanted = [node.op for node in net.load(g.content()).nodes]
    for code in g.model.operatorCodes:
        code.builtinCode = 0
    assert [node.op for node in net.load(g.content()).nodes] == wanted


def attached(name, text):
    file = io.BytesIO(classifier().content())
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, text)
    return file.getvalue()


def test_attached_labels():
    content = attached("labels.txt", "cat\r\ndog\r\n\r\n")
    assert net.load(content).labels == ("cat", "dog")
    assert net.load(content[:-30]).labels == ()
    assert net.load(attached("labels.txt", "cat\n" * 2**19)).labels == ()


@pytest.mark.parametrize(("name", "write"), [("metadata.json", json.dumps), ("temp_meta.txt", str)])
def test_the_metadata_of_ultralytics(name, write):
    graph = net.load(attached(name, write({"task": "detect", "stride": 32, "names": {"0": "cat"}})))
    assert graph.metadata == {"task": "detect", "stride": "32", "names": "{'0': 'cat'}"}
