"""Other people's trained models agree with LiteRT on photographs."""

import numpy as np
import onnxruntime
import pytest
import skimage.data
from PIL import Image

from opkernels import net
from tests.net.tflite.writer import litert

V1, V2 = "mobilenet_v1_0.5_160_quant", "tf2_mobilenet_v2_1.0_224_ptq"
DEEPLAB = "deeplabv3_mnv2_dm05_pascal_quant"


def photographs(graph, crops=1):
    (given,) = graph.inputs.values()
    for name in "astronaut", "chelsea", "coffee", "rocket":
        picture = Image.fromarray(getattr(skimage.data, name)())
        for i in range(crops):
            box = 12 * i, 8 * i, picture.width - 5 * i, picture.height
            yield np.asarray(picture.resize(given.shape[1:3], box=box))[None]


@pytest.mark.parametrize("where", ["reference", pytest.param("cpu", marks=pytest.mark.exhaustive)])
def test_blazeface(where, models, oracle, error):
    content = (models / "blazeface/face_detection_short_range.tflite").read_bytes()
    model = net.compile(graph := net.load(content), where)
    for pixels in photographs(graph):
        wanted = litert(content, x := np.float32(pixels / 127.5 - 1), back_end="xnnpack")
        for found in model(x), oracle(graph, x):
            assert list(found) == list(wanted)
            assert max(map(error, found.values(), wanted.values())) < 1e-4


@pytest.mark.parametrize(
    ("name", "where"),
    [
        (V1, "export"),
        (V2, "export"),
        pytest.param(DEEPLAB, "export", marks=pytest.mark.exhaustive),
        *(pytest.param(name, "cpu", marks=pytest.mark.exhaustive) for name in (V1, V2, DEEPLAB)),
    ],
)
def test_quantised_models_agree_as_well_as_the_back_ends_do(name, where, models, tmp_path):
    """One tie that is rounded the other way spreads to every score, so this needs many pictures."""
    content = (models / f"coral/{name}.tflite").read_bytes()
    graph = net.load(content)
    (output,), pictures = graph.outputs, list(photographs(graph, crops=8))
    pictures += [x[:, :, ::-1].copy() for x in pictures]
    xnnpack, builtin = (
        np.array([litert(content, x, back_end=back_end)[output] for x in pictures])
        for back_end in ("xnnpack", "builtin")
    )

    def distance(a, b):
        """The levels between two classifiers' scores, or the pixels between two segmentations."""
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        return abs(a.astype(int) - b).sum() if a.dtype == np.uint8 else (a != b).sum()

    if where == "cpu":
        found = list(map(net.compile(graph, where), pictures))
    else:
        net.save(graph, file := tmp_path / "net.onnx")
        session = onnxruntime.InferenceSession(file)
        found = [session.run(None, dict.fromkeys(graph.inputs, x))[0] for x in pictures]
    assert distance(np.array(found), xnnpack) <= distance(builtin, xnnpack)


def test_a_quantised_classifier_sees_a_cat(models):
    graph = net.load(file := models / f"coral/{V1}.tflite")
    _, x, *_ = photographs(graph)
    (wanted,) = litert(file.read_bytes(), x, back_end="xnnpack").values()
    np.testing.assert_array_equal(scores := net.compile(graph, "reference")(x), wanted)
    assert "cat" in graph.labels[scores.argmax()]
