"""`opkernels classify` and `opkernels profile`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

from opkernels import net

COFFEE, CHELSEA = (
    str(Path(skimage.data.data_dir, f"{name}.png")) for name in ("coffee", "chelsea")
)
PLAIN = ["--scale", "1/255"]


@pytest.fixture
def colours(tmp_path):
    """A model whose scores are the red, the green and the blue of the upper half."""
    builder = net.Builder()
    x = builder.input("x", (None, 3, 8, 8)).slice(0, 4, axis=2).global_average_pool()
    net.save(builder.graph(x, labels=["red", "green", "blue"]), tmp_path / "colours.onnx")
    return tmp_path / "colours.onnx"


@pytest.fixture
def scores(run, colours):
    """Less the first, as the softmax leaves them."""

    def classify(*arguments):
        status, printed, errors = run("classify", *arguments, "--model", colours, "--json")
        assert (status, errors) == (0, "")
        top = sorted(json.loads(printed)[0]["top"], key=lambda entry: entry["index"])
        return np.log([entry["probability"] / top[0]["probability"] for entry in top])

    return classify


@pytest.fixture
def orange(tmp_path):
    Image.new("RGB", (16, 16), (255, 102, 0)).save(tmp_path / "orange.png")
    return tmp_path / "orange.png"


def test_the_default_model(run):
    status, printed, errors = run("classify", COFFEE, CHELSEA)
    if "could not be downloaded" in errors and not os.environ.get("CI"):
        pytest.skip("needs the trained model")
    lines = printed.splitlines()
    assert (status, len(lines), lines[0], lines[6]) == (0, 12, COFFEE, CHELSEA)
    assert re.fullmatch(r" +967 +[01]\.\d{4} +espresso", lines[1])
    assert "cat" in lines[7]
    top = json.loads(run("classify", COFFEE, "--model", "timm/resnet18.a1_in1k", "--json")[1])[0][
        "top"
    ]
    assert (len(top), top[0]["index"], top[0]["label"]) == (5, 967, "espresso")


def test_offline_it_says_what_to_do(tmp_path):
    variables = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "opkernels", "classify", COFFEE]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 1
    assert re.fullmatch(r"opkernels: error: microsoft/resnet-50 .*hf download.*\n", done.stderr)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (PLAIN, [0, -0.6, -1]),
        ([*PLAIN, "--order", "bgr"], [0, 0.4, 1]),
        (["--mean", "255,100,1"], [0, 2, -1]),
        (["--std", "255", "--size", "12x16", "--dtype", "float16"], [0, -0.6, -1]),
        ([], np.subtract([0.515 / 0.229, -0.056 / 0.224, -0.406 / 0.225], 0.515 / 0.229)),
    ],
)
def test_the_levels(scores, orange, options, wanted):
    np.testing.assert_allclose(scores(orange, *options), wanted, atol=2e-3)


@pytest.mark.parametrize(
    ("mode", "suffix", "wanted"),
    [
        ("L", "png", [0, 0, 0]),
        *((*form, [0, -0.6, -1]) for form in [("RGBA", "png"), ("P", "gif"), ("CMYK", "jpg")]),
    ],
)
def test_every_kind_of_picture(scores, orange, mode, suffix, wanted):
    Image.open(orange).convert(mode).save(path := orange.with_suffix(f".{mode}.{suffix}"))
    np.testing.assert_allclose(scores(path, *PLAIN), wanted, atol=0.02)


def test_a_picture_is_turned_as_its_exif_says(scores, tmp_path):
    pixels, exif = np.zeros((32, 32, 3), np.uint8), Image.Exif()
    pixels[:16, :, 0] = pixels[16:, :, 2] = 255
    exif[0x0112] = 3  # upside down
    Image.fromarray(pixels).save(tmp_path / "turned.jpg", exif=exif)
    assert scores(tmp_path / "turned.jpg", *PLAIN).argmax() == 2


def test_raw_frames(run, scores, colours, orange, tmp_path):
    clip, raw = tmp_path / "clip.yuv", ["--format", "nv12", "--frame-size", "16x16"]
    assert run("convert", orange, orange, clip, "--format", "nv12")[0] == 0
    np.testing.assert_allclose(scores(clip, *raw, *PLAIN, "--frame", 1), [0, -0.6, -1], atol=0.02)
    assert run("classify", clip, *raw, "--model", colours)[1].count("clip.yuv, frame") == 2


@pytest.mark.parametrize("text", ["é\nb, c\nd", "\ufeffé\r\nb, c\r\nd\r\n", "é \nb, c\nd\n\n \n"])
def test_label_files(run, colours, orange, tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    printed = run(
        "classify", orange, "--model", colours, "--labels", tmp_path / "labels.txt", "--json"
    )[1]
    assert [entry["label"] for entry in json.loads(printed)[0]["top"]] == ["é", "b, c", "d"]


def test_a_zoo_name_with_a_folder(run, tmp_path):
    for name, array in net.zoo.squeezenet_v1_1().constants.items():
        np.save(
            tmp_path / name.replace("/", "_"),
            array * 0 + (np.arange(len(array)) == 7) if name == "conv10_b" else array * 0,
        )
    assert (
        run("classify", COFFEE, "--model", "squeezenet_v1_1", "--weights", tmp_path)[1].split()[1]
        == "7"
    )


def test_one_bad_picture_does_not_stop_the_others(run, colours, orange):
    status, printed, errors = run("classify", colours, orange, "--model", colours)
    assert (status, printed.split()[:2]) == (1, [str(orange), "0"])
    assert "colours.onnx as a picture" in errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "vgg16"], "give --weights"),
        (["--weights", "."], "--weights is for the zoo"),
        (["--model", "absent.onnx"], "no file or folder absent.onnx"),
        (["--labels", __file__], r"has \d+ labels, and the model has 3 classes"),
        (["--format", "nv12"], "--frame-size"),
        (["--frame", "1"], "give --format"),
        (["--size", "big"], "--size must be"),
        (["--mean", "1,2"], "mean must be"),
        (["--top", "0"], "--top must be at least 1"),
    ],
)
def test_bad_options(run, colours, orange, options, message):
    status, printed, errors = run("classify", orange, "--model", colours, *options)
    assert (status, printed) == (1, "")
    assert re.search(message, errors)


def test_profile(run):
    status, printed, _ = run(
        "profile", "squeezenet_v1_1", "--size", "67x99", "--batch", "2", "--output", "pool3"
    )
    assert status == 0
    assert re.search(
        r"fire2/squeeze1x1 +conv2d +gemm_\w+ +2x24x16x16 +[\d.]+ +[\d.]+% +[\d.]+ GFLOP/s", printed
    )
    assert "fire4" not in printed
