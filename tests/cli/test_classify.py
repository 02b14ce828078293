"""`opkernels classify` and `opkernels profile`."""

import io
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
from opkernels.cli import main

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
        guessed = not {"--scale", "--mean", "--std"} & set(arguments)
        status, printed, errors = run("classify", *arguments, "--model", colours, "--json")
        assert (status, errors.count("\n"), "normalisation" in errors) == (0, guessed, guessed)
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


def test_the_rocket_is_what_transformers_says(run, device):
    rocket = Path(skimage.data.data_dir, "rocket.jpg")
    status, printed, errors = run("classify", rocket, "--json", "--device", device)
    if "could not be downloaded" in errors and not os.environ.get("CI"):
        pytest.skip("needs the trained model")
    top = json.loads(printed)[0]["top"]
    assert (status, errors, top[0]["label"]) == (0, "", "missile")
    assert [entry["index"] for entry in top] == [657, 540, 744, 812, 517]
    assert top[0]["probability"] == pytest.approx(0.545, abs=0.005)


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


def saved(path, shape, layers):
    builder = net.Builder()
    graph = builder.graph(layers(builder.input("x", [size or 8 for size in shape])))
    net.save(graph.select(inputs={"x": shape}), path)
    return path


@pytest.mark.parametrize(
    ("shape", "layers", "message"),
    [
        ((1, 3, 8, 8), lambda x: x.max_pool(4, 4), r"shape \(1, 3, 2, 2\).*detector"),
        ((1, 3, None, None), lambda x: x.max_pool(8, 8), r"shape \(1, 3, 28, 28\).*--size"),
        ((1, 1, 8, 8), lambda x: x.global_average_pool(), "not one score for each class"),
    ],
)
def test_only_a_classifier_classifies(run, orange, tmp_path, shape, layers, message):
    model = saved(tmp_path / "m.onnx", shape, layers)
    status, printed, errors = run("classify", orange, "--model", model)
    assert (status, printed) == (1, "")
    assert re.search(message, errors)


def test_a_guessed_size_is_told(run, orange, tmp_path):
    model = saved(tmp_path / "m.onnx", (1, 3, None, None), lambda x: x.global_average_pool())
    command = "classify", orange, "--model", model, *PLAIN
    assert "assuming --size 224x224" in run(*command)[2]
    assert run(*command, "--size", 8)[::2] == (0, "")


def test_a_sigmoid_gives_the_probabilities(run, orange, tmp_path):
    model = saved(tmp_path / "m.onnx", (1, 3, 8, 8), lambda x: x.global_average_pool().sigmoid())
    printed = run("classify", orange, "--model", model, *PLAIN)[1]
    assert printed.split()[1:] == ["0", "0.7311", "1", "0.5987", "2", "0.5000"]


def test_a_folder_gives_its_pictures(run, colours, orange, tmp_path):
    for name in "a.JPG", "._a.JPG", "notes.txt":
        Image.open(orange).save(tmp_path / name, "JPEG")
    (tmp_path / "empty.png").mkdir()
    status, printed, _ = run("classify", tmp_path, "--model", colours, "--json")
    found = [result["image"] for result in json.loads(printed)]
    assert (status, found) == (0, [str(tmp_path / "a.JPG"), str(orange)])
    assert "has no pictures" in run("classify", tmp_path / "empty.png", "--model", colours)[2]


@pytest.mark.parametrize(("name", "shown"), [("猫", rb"\u732b"), ("\udce9", rb"\udce9")])
def test_what_stdout_cannot_encode_is_escaped(monkeypatch, colours, orange, name, shown):
    try:
        picture = orange.rename(orange.with_stem(name))
    except OSError:
        pytest.skip("the file system refuses this name")
    model = colours.rename(colours.with_stem(name))
    (labels := orange.with_name("labels.txt")).write_text("é\nb\nc", "utf-8")
    for arguments, wanted in [
        (["classify", picture, "--model", model, "--labels", labels], [shown, rb"\xe9"]),
        (["convert", picture, picture.with_suffix(".yuv"), "-f", "nv12"], [shown]),
        (["export", model, model.with_stem(name * 2)], [shown * 2]),
        (["profile", model], [b"x 1x3x8x8"]),
    ]:
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
        assert main(list(map(str, arguments))) == 0
        sys.stdout.flush()
        assert all(text in sys.stdout.buffer.getvalue() for text in wanted)


def test_a_container_is_not_classified_as_raw_frames(run, colours, tmp_path):
    (clip := tmp_path / "clip.y4m").write_bytes(
        b"YUV4MPEG2 W2 H2 F25:1 C420jpeg\nFRAME\n".ljust(48)
    )
    options = "--model", colours, "-f", "i420", "--frame-size", "2x2"
    status, printed, errors = run("classify", clip, *options)
    assert (status, printed, "is a YUV4MPEG2 video, not raw frames" in errors) == (1, "", True)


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
