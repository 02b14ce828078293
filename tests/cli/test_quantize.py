"""`opkernels quantize`, and the other commands on what it writes."""

import shutil

import pytest

from opkernels import net


@pytest.fixture
def folder(tmp_path, photo_path, monkeypatch):
    builder = net.Builder("tiny")
    x = builder.input("x", (1, 3, 16, 16)).conv("stem", 8, 3).relu().conv("body", 8).relu()
    net.save(builder.graph(x.global_average_pool().dense("logits", 5)), tmp_path / "tiny.onnx")
    (tmp_path / "photos").mkdir()
    for name in "astronaut.png", "coffee.png":
        shutil.copy(photo_path.with_name(name), tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("flags", [(), ("--byte-inputs",)])
def test_the_file_classifies_as_the_float_one_does(run, folder, flags):
    quick = "--device", "reference"
    status, out, err = run("quantize", "tiny.onnx", "photos", "-o", "8.onnx", *quick, *flags)
    assert status == 0
    assert "2 8-bit, 1 mixed" in out
    assert "assuming --fit crop" in err
    assert "2 pictures may not show" in err
    assert net.load(folder / "8.onnx").inputs["x"].dtype == ("uint8" if flags else "float32")
    before, after = (
        run("classify", "photos/coffee.png", "--model", name, "--top", 1, *quick)[1].split()
        for name in ("tiny.onnx", "8.onnx")
    )
    assert before[:-1] == after[:-1]
    assert float(after[-1]) == pytest.approx(float(before[-1]), rel=0.02)


def test_the_fit_is_stored(run, folder):
    run(
        "quantize",
        "tiny.onnx",
        "photos",
        "-o",
        "8.onnx",
        "--fit",
        "stretch",
        "--device",
        "reference",
    )
    assert net.load(folder / "8.onnx").preprocessing["fit"] == "stretch"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("tiny.onnx photos -o tiny.onnx", "tiny.onnx"),
        ("tiny.onnx photos -o small.tflite", "FILE.onnx"),
        ("tiny.onnx photos -o absent/8.onnx", "no folder absent"),
        ("tiny.onnx absent.png -o 8.onnx", "no file absent.png"),
        ("resnet50 photos -o 8.onnx", "no trained weights"),
    ],
)
def test_refusals_write_nothing(run, folder, arguments, words):
    before = {path: path.read_bytes() for path in folder.glob("*.*")}
    status, _, err = run("quantize", *arguments.split())
    assert status
    assert words in err
    assert {path: path.read_bytes() for path in folder.glob("*.*")} == before
