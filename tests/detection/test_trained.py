"""The trained YOLOX-Nano and YuNet, on real pictures."""

import json
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import skimage.data

from opkernels import net, preprocess
from opkernels.cli import main

YOLOX, YUNET = "yolox/yolox_nano.onnx", "yunet/yunet_n_dynamic.onnx"


def by_onnx_runtime(path, x):
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {session.get_inputs()[0].name: x})
    return {about.name: y for about, y in zip(session.get_outputs(), outputs, strict=True)}


@pytest.mark.sample(opencl={"file": [YUNET]})
@pytest.mark.parametrize(("file", "size"), [(YOLOX, (416, 416)), (YUNET, (256, 320))])
def test_they_agree_with_onnx_runtime(models, device, file, size):
    model = net.compile(net.load(models / file), device)
    param = preprocess.Param(size, order="BGR", fit="letterbox", align="top_left", fill=114)
    for picture in skimage.data.astronaut(), skimage.data.chelsea():
        results = model(x := preprocess.op(picture, param))
        for name, exact in by_onnx_runtime(models / file, x).items():
            result = results[name] if isinstance(results, dict) else results
            np.testing.assert_allclose(result, exact, rtol=1e-3, atol=1e-3)
            assert np.linalg.norm(result - exact) <= 1e-3 * np.linalg.norm(exact)


def as_yolox_does(path, picture, threshold):
    """YOLOX's recipe, with OpenCV's resizing and suppression, and ONNX Runtime's network."""
    ratio, x = 416 / max(picture.shape), np.full((416, 416, 3), 114, np.float32)
    height, width = (int(side * ratio) for side in picture.shape[:2])
    x[:height, :width] = cv2.resize(picture[..., ::-1], (width, height))
    (rows,) = by_onnx_runtime(path, x.transpose(2, 0, 1)[None].copy())["output"]
    cells = np.array([(j, i, s) for s in (8, 16, 32) for i, j in np.ndindex(416 // s, 416 // s)])
    sides = np.exp(rows[:, 2:4]) * cells[:, 2:] / ratio
    low = (rows[:, :2] + cells[:, :2]) * cells[:, 2:] / ratio - sides / 2
    scores, classes = rows[:, 4] * rows[:, 5:].max(1), rows[:, 5:].argmax(1)
    kept = cv2.dnn.NMSBoxesBatched(np.c_[low, sides], scores, classes, threshold, 0.45)
    boxes = np.c_[low, low + sides].clip(0, picture.shape[1::-1] * 2)
    return boxes[kept], scores[kept], classes[kept]


@pytest.mark.sample(opencl={"device": []})
def test_yolox_finds_what_its_own_recipe_does(models, device):
    detector = net.Detector(models / YOLOX, device, threshold=0.4)
    # YOLOX rounds a resized side down and we round to the nearest, so these sides come out whole.
    for picture in skimage.data.astronaut(), skimage.data.coffee()[:, 40:560]:
        found = detector(picture)
        boxes, scores, classes = as_yolox_does(models / YOLOX, picture, 0.4)
        assert found.classes.tolist() == classes.tolist() != []
        np.testing.assert_allclose(found.scores, scores, atol=0.02)
        np.testing.assert_allclose(found.boxes, boxes, atol=2)


def test_the_astronaut_and_the_cat(models, capsys):
    pictures = [
        str(Path(skimage.data.data_dir, f"{name}.png")) for name in ("astronaut", "chelsea")
    ]
    options = ["--model", str(models / YOLOX), "--labels", str(models / "yolox/coco_classes.txt")]
    assert main(["detect", *pictures, *options, "--json"]) == 0
    astronaut, cat = (each["detections"][0] for each in json.loads(capsys.readouterr().out))
    assert (astronaut["label"], cat["label"]) == ("person", "cat")
    np.testing.assert_allclose(astronaut["box"], [20, 15, 365, 510], atol=25)


def test_a_face_detector_is_refused(models):
    with pytest.raises(ValueError, match=r"its outputs are cls_8 .* --output"):
        net.Detector(models / YUNET, size=(256, 320))
