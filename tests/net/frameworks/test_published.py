"""Other people's trained models and definitions."""

import numpy as np
import pytest
from PIL import Image

from opkernels import net

# The size of the picture, and the layers that OpenCV knows the outputs by
TRAINED = {
    "mtcnn/det1": ((160, 120), ["conv4-2", "prob1"]),
    "mtcnn/det2": ((24, 24), ["conv5-2", "prob1"]),
    "ultraface/slim-320": ((320, 240), ["boxes", "scores"]),
}
DEFINITIONS = {
    "caffe/alexnet": 60_965_224,
    "caffe/googlenet": 6_998_552,
    "resnet50/resnet50": 25_663_336,
    "squeezenet/squeezenet_v1_1": 1_235_496,
}


def resized(photo, size, mode):
    face = Image.fromarray(photo[40:220, 140:320])
    return np.asarray(face.convert(mode).resize(size), np.float32)


@pytest.mark.parametrize("name", TRAINED)
def test_trained_caffe_models(name, device, models, photo, opencv4, oracle, error):
    files, (size, outputs) = (
        [models / f"{name}.{s}" for s in ("caffemodel", "prototxt")],
        TRAINED[name],
    )
    x = np.ascontiguousarray((resized(photo, size, "RGB") - 127.5).transpose(2, 0, 1)[None] / 128)
    graph, wanted = net.load(*files), opencv4(files, x, outputs)
    free = graph.select(inputs=dict.fromkeys(graph.inputs, (1, 3, None, None)))
    for results in net.compile(graph, device)(x), oracle(free, x):
        assert list(results) == outputs
        assert max(map(error, results.values(), wanted)) < 1e-4


def test_espcn(device, models, photo, openvino, oracle, error):
    file, x = models / "espcn/ESPCN_x2.pb", resized(photo, (90, 75), "L")[None, ..., None] / 255
    graph, wanted = net.load(file), openvino([file], x)
    assert wanted.shape == (1, 1, 150, 180)
    assert error(net.compile(graph, device)(x), wanted) < 1e-4
    assert error(oracle(graph, x)["NCHW_output"], wanted) < 1e-4


@pytest.mark.parametrize("name", DEFINITIONS)
def test_definitions_run_with_random_weights(name, models, rng):
    graph = net.load(models / f"{name}.prototxt", seed=0)
    probabilities = net.compile(graph)(
        rng.standard_normal(graph.inputs["data"].usual(), np.float32)
    )
    assert (graph.parameters, probabilities.size) == (DEFINITIONS[name], 1000)
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    assert 0.002 < probabilities.max() < 0.9  # neither flat nor saturated
