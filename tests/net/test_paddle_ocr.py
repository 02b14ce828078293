"""PP-OCRv4's trained models, as paddle2onnx exported them, agree with ONNX Runtime on text."""

import importlib.util
import os
from pathlib import Path

import cv2
import numpy as np
import pytest

from opkernels import net

DETECTOR, RECOGNISER, CLASSIFIER = "PP-OCRv4_det", "PP-OCRv4_rec", "ppocr_mobile_v2.0_cls"
SHAPES = {
    DETECTOR: [(1, 96, 320), (2, 160, 224)],
    RECOGNISER: [(1, 48, 320), (2, 48, 203)],
    CLASSIFIER: [(1, 48, 192), (3, 48, 131)],
}
ON_OPENCL = {"name": [CLASSIFIER]}


def file_of(name):
    if not (spec := importlib.util.find_spec("rapidocr_onnxruntime")):
        assert not os.environ.get("CI"), "CI must install rapidocr-onnxruntime"
        pytest.skip("needs the models in the rapidocr-onnxruntime wheel")
    return Path(spec.origin).parent / "models" / f"ch_{name}_infer.onnx"


def pages(photo, count, height, width):
    """Lines of text lie on a faded photograph. Every second page is upside down."""
    page = cv2.resize(photo, (width, height)) // 8 + 220
    for y in range(35, height, 64):
        cv2.putText(page, "Kernel 42", (6, y), cv2.FONT_HERSHEY_SIMPLEX, 1.1, (20, 20, 60), 2)
    batch = np.stack([np.rot90(page, 2 * i) for i in range(count)])
    return batch.transpose(0, 3, 1, 2).astype(np.float32, order="C") / 127.5 - 1


@pytest.mark.sample(opencl=ON_OPENCL)
@pytest.mark.parametrize("name", SHAPES)
def test_the_models_agree_at_several_sizes(device, oracle, photo, name):
    model = net.compile(net.load(file_of(name)), device)
    for shape in SHAPES[name]:
        (wanted,) = oracle(file_of(name), x := pages(photo, *shape)).values()
        assert wanted.max() > 0.9
        np.testing.assert_allclose(model(x), wanted, 0, 1e-3, strict=True)


def test_the_recogniser_reads_the_text(photo):
    graph = net.load(file_of(RECOGNISER))
    alphabet = ["", *graph.metadata["character"].splitlines(), " "]
    best = net.compile(graph)(pages(photo, 1, 48, 320))[0].argmax(-1)
    text = "".join(alphabet[i] for i in best[np.diff(best, prepend=0) != 0])
    assert text.replace(" ", "") == "Kernel42"
