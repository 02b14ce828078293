"""Time trained Caffe and TensorFlow models on the CPU, against runtimes that read their files.

These benchmarks need OPKERNELS_TEST_MODELS, and OpenCV 4's folder in PYTHONPATH.
See docs/testing.md.
"""

import os
from pathlib import Path

import numpy as np
import pytest

import opkernels
from bench import cpu_runtimes, report, timing
from opkernels import net

CAFFE = [
    ("mtcnn/det1", (1, 3, 12, 12)),
    ("mtcnn/det1", (1, 3, 144, 192)),
    ("mtcnn/det1", (1, 3, 480, 640)),
    ("mtcnn/det2", (1, 3, 24, 24)),
    ("mtcnn/det2", (64, 3, 24, 24)),
    ("ultraface/slim-320", (1, 3, 240, 320)),
]


@pytest.fixture
def models():
    if not (folder := os.environ.get("OPKERNELS_TEST_MODELS")):
        pytest.skip("needs OPKERNELS_TEST_MODELS")
    return Path(folder)


@pytest.mark.parametrize(("name", "shape"), CAFFE, ids=str)
def test_caffe(record, models, name, shape):
    import cv2

    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        pytest.skip("needs OpenCV 4")
    cv2.setNumThreads(opkernels.get_num_threads())
    files, x = [str(models / f"{name}.{kind}") for kind in ("prototxt", "caffemodel")], data(shape)
    model, network = net.compile(net.load(files)), cv2.dnn.readNetFromCaffe(*files)

    def opencv():
        network.setInput(x)
        return network.forward(model.graph.outputs)

    for ours, theirs in zip(model(x).values(), opencv(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    race(record, "Caffe", name, x, model, {"OpenCV 4": opencv})


@pytest.mark.parametrize("size", [(128, 128), (256, 256), (360, 640)], ids=str)
def test_espcn(record, models, size):
    file, x = models / "espcn/ESPCN_x2.pb", data((1, *size, 1))
    model, peer = net.compile(net.load(file)), cpu_runtimes.openvino_call(file, x)
    np.testing.assert_allclose(model(x), peer(), atol=1e-4)
    race(record, "TensorFlow", "ESPCN", x, model, {"OpenVINO": peer})


def data(shape):
    return np.random.default_rng(0).random(shape, np.float32)


def race(record, group, name, x, model, peers):
    calls = {"ours": lambda: model(x), **peers}
    times = timing.race(calls, 6, 0.4, 0.1)
    label = f"{name} {'x'.join(map(str, x.shape))}"
    row = report.Row("cpu", group, label, "net", len(x), "images/s", times.pop("ours"), times)
    record(row, calls["ours"])
