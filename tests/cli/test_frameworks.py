"""`export`, `classify` and `profile` on Caffe, TensorFlow and Torch7 files."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

from opkernels import net
from tests.net.frameworks import networks
from tests.net.frameworks.writers import Caffe, Module, TensorFlow

COLOUR = np.array([110, 118, 124])


def channel_means(framework):
    if framework == "caffe":
        return Caffe(10, 3, 8, 8).layer("Pooling", "pooling_param { global_pooling: true }")
    if framework == "torch":
        return Module("SpatialAveragePooling", **networks.window(224))
    g = TensorFlow(-1, 8, 8, 3)
    g.Mean(g.x, [1, 2])
    return g


@pytest.mark.parametrize(
    ("framework", "wanted"),
    [
        ("caffe", COLOUR[::-1] - (104, 117, 123)),
        ("tensorflow", COLOUR / 127.5 - 1),
        ("torch", (COLOUR / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)),
    ],
)
def test_classify_follows_the_custom_before_and_after_export(framework, wanted, run, tmp_path):
    Image.new("RGB", (30, 20), tuple(COLOUR)).save(picture := tmp_path / "plain.png")
    files = channel_means(framework).save(tmp_path)
    exported = tmp_path / "net.onnx"
    status, _, errors = run("export", *files, exported)
    assert (status, "assuming --order" in errors) == (0, framework != "torch")
    onnx.checker.check_model(exported, full_check=True)
    for model in [files[0], *(f"--weights={file}" for file in files[1:])], [exported]:
        status, printed, errors = run("classify", picture, "--json", "--model", *model)
        is_stated = model == [exported] and framework != "torch"
        assert (status, errors == "", "assuming --order" in errors) == (0, is_stated, not is_stated)
        top = sorted(json.loads(printed)[0]["top"], key=lambda entry: entry["index"])
        softmax = np.exp(wanted) / np.exp(wanted).sum()
        np.testing.assert_allclose([entry["probability"] for entry in top], softmax, 1e-3)


def test_export_takes_a_part(run, tmp_path):
    (file,), out = networks.inception().save(tmp_path), tmp_path / "part.onnx"
    parts = "--input", "input=?,38,36,3", "--output", "logits", "--output", "prob:0"
    status, printed, _ = run("export", file, out, *parts)
    assert (status, printed.split(";")[0]) == (
        0,
        f"{out}: input (None, 38, 36, 3) -> logits, prob:0",
    )
    assert net.shapes(net.load(out), (5, 38, 36, 3))["logits"] == (5, 10)


def test_an_export_is_valid_though_few_sizes_fit_it(run, tmp_path):
    assert run("export", *networks.torch_classifier().save(tmp_path), tmp_path / "net.onnx")[0] == 0
    onnx.checker.check_model(tmp_path / "net.onnx", full_check=True)


def test_export_overwrites_no_weights_and_invents_none_unasked(run, tmp_path):
    (text, weights), out = networks.caffe_upscaler().save(tmp_path), tmp_path / "net.onnx"
    before = weights.read_bytes()
    for arguments, cause in [
        ((text, weights), "OUT.onnx"),
        ((text, out), "or a seed"),
        (("vgg16", out), "--weights or --seed"),
        ((text, weights, "--output", "absent", out), "no layer or tensor 'absent'"),
    ]:
        status, _, errors = run("export", *arguments)
        assert (status, cause in errors, out.exists()) == (1, True, False)
    assert weights.read_bytes() == before
    assert run("export", text, out, "--seed", 3)[0] == 0
    assert net.load(out).parameters == net.load(text, weights).parameters


@pytest.mark.parametrize(
    ("make", "arguments", "line"),
    [
        (networks.caffe_upscaler, [], "data 1x3x12x10"),
        (networks.mobilenet, ["--batch", 2], "input 2x32x30x3"),
        (networks.enet, ["--size", "24x16"], "input 1x3x16x24"),
    ],
)
def test_profile(make, arguments, line, run, tmp_path):
    status, printed, _ = run(
        "profile", make().save(tmp_path)[0], *arguments, "--device", "reference"
    )
    assert (status, line in printed, "conv2d" in printed) == (0, True, True)
