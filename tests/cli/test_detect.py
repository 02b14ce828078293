"""`opkernels detect`, and the example that does the same."""

import json
import os
import runpy
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from opkernels import net
from opkernels.cli import video
from tests.detection.heads import CENTRED, TOP_LEFT, ULTRALYTICS, export, giving, table

COLOUR = 200, 100, 30


@pytest.fixture
def detect(run, tmp_path, monkeypatch):
    """Runs the command in a folder that holds model.onnx and a.png."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPKERNELS_PROGRESS", raising=False)
    net.save(export("v8", ULTRALYTICS), "model.onnx")
    Image.new("RGB", (192, 192), COLOUR).save("a.png")
    return lambda *arguments: run("detect", "--model", "model.onnx", *arguments)


@pytest.fixture
def av():
    return __import__("av") if os.environ.get("CI") else pytest.importorskip("av")


@pytest.fixture
def film(av):
    def write(name, pixels=None, times=(0, 1, 2, 5), turn=None, **settings):
        pixels = np.full((192, 192, 3), COLOUR, np.uint8) if pixels is None else pixels
        with av.open(f"file:{name}", "w") as file:
            stream = file.add_stream("h264", 10, width=pixels.shape[1], height=pixels.shape[0])
            stream.codec_context.pix_fmt = "yuv444p"
            if turn:
                stream.set_display_rotation(*turn)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            if settings:
                stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2
                frame = frame.reformat(format="yuv444p", **settings)
            for frame.pts in times:
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
        return Path(name)

    return write


def frames(path):
    with video.reading(Path(path)) as clip:
        return list(clip.frames)


def boxes(printed):
    return [[entry["box"] for entry in each["detections"]] for each in json.loads(printed)]


def test_text_and_json(detect):
    line = "      1  0.9000    42.0    48.0   102.0   132.0  dog"
    assert detect("a.png", "--top", 1) == (0, f"a.png\n{line}\n", "")
    Path("names.csv").write_text("id,name\n2,z\n0,x\n1,y\n")
    status, printed, _ = detect("a.png", "--json", "--threshold", 0.7, "--labels", "names.csv")
    entry = {"index": 1, "label": "y", "score": 0.9, "box": [42, 48, 102, 132]}
    assert (status, json.loads(printed)) == (0, [{"image": "a.png", "detections": [entry]}])


def test_options_settle_the_head_and_the_preprocessing(detect):
    net.save(giving(table("yolox_decoded")[None]), "model.onnx")
    status, printed, errors = detect("a.png")
    assert (status, printed, "--head" in errors) == (1, "", True)
    settled = "a.png", "--json", "--head", "yolox_decoded"
    assert boxes(detect(*settled)[1]) == [TOP_LEFT.tolist()]
    assert boxes(detect(*settled, "--align", "center")[1]) == [CENTRED.tolist()]


def test_folders_exif_and_bad_files(detect):
    Path("photos").mkdir()
    Path("photos/bad.jpg").write_bytes(b"no picture")
    Path("photos/notes.txt").write_text("not wanted")
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (64, 96)).save("photos/turned.jpg", exif=exif)
    status, printed, errors = detect("photos", "a.png", "gone.png", "--json", "--draw", "out")
    assert (status, errors.count("error"), "bad.jpg" in errors) == (1, 2, True)
    assert [each[0] for each in boxes(printed)] == [[30, 16, 50, 44], CENTRED[0].tolist()]
    assert sorted(os.listdir("out")) == ["a.png", "turned.jpg"]
    with Image.open("out/turned.jpg") as turned, Image.open("out/a.png") as drawn:
        assert (turned.size, dict(turned.getexif())) == ((96, 64), {})
        assert drawn.getpixel((42, 100)) != COLOUR == drawn.getpixel((5, 5))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a.png --draw a.png", "is an input"),
        ("a.png --draw .", "is an input"),
        ("a.png --draw new/../a.png", "is an input"),
        ("a.png --draw link.png", "is an input"),
        ("a.png link.png --draw b.png", "must be a folder"),
        ("a.png other/A.png --draw out", "would both be drawn"),
        ("a.png --draw b.mp4", "end in .jpg"),
        ("a.png --threshold 25", "--threshold must be from 0 to 1"),
        ("a.png --size 320", "exported for 96x64"),
        ("a.png --labels two.txt", "2 labels, and model has 3 classes"),
        ("a.png --draw two.txt/b.png", "cannot make the folder two.txt"),
        ("b.png", "there is no file"),
    ],
)
def test_refusals(detect, arguments, words):
    os.link("a.png", "link.png")
    Path("two.txt").write_text("a\nb\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, printed, errors = detect(*arguments.split())
    assert (status, printed, words in errors) == (1, "", True), errors
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("suffix", video.FORMATS)
def test_a_video_is_drawn_with_its_own_times(detect, film, suffix):
    status, printed, errors = detect(film("12:30.mp4"), "--json", "--draw", f"out{suffix}")
    assert (status, boxes(printed)) == (0, [CENTRED.tolist()] * 4)
    times = [(each["frame"], each["time"]) for each in json.loads(printed)]
    assert times == [(0, 0), (1, 0.1), (2, 0.2), (3, 0.5)]
    assert "frame 1 of 4" in errors
    assert "4 frames" in errors.splitlines()[-1]
    drawn = frames(f"out{suffix}")
    assert [frame.time for frame in drawn] == [Fraction(n, 10) for n in (0, 1, 2, 5)]
    np.testing.assert_allclose(drawn[3].pixels[10, 10], COLOUR, atol=4)
    assert abs(drawn[3].pixels[100, 42] - np.array(COLOUR)).max() > 40


def test_progress_on_a_terminal(detect, film, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, printed, errors = detect(film("clip.mkv"))
    assert "clip.mkv, frame 3\n" in printed
    assert (errors.count("\ropkernels: frame"), errors.count("\n")) == (4, 1)
    monkeypatch.setenv("OPKERNELS_PROGRESS", "0")
    assert detect("clip.mkv")[2] == ""


def test_frames_are_read_as_a_player_shows_them(detect, film):
    pixels = np.zeros((33, 47, 3), np.uint8)
    pixels[:16, :16] = COLOUR
    for degrees in 0, 90, 180, 270:
        for mirrored in False, True:
            shown = np.rot90(pixels, degrees // 90)[:, :: -1 if mirrored else 1]
            (frame,) = frames(film("turned.mp4", pixels, [0], (degrees, mirrored)))
            assert abs(frame.pixels - shown.astype(int)).mean() < 3
    assert detect("turned.mp4", "--draw", "odd.mp4")[0] == 0
    assert frames("odd.mp4")[0].pixels.shape == (47, 33, 3)
    full = film("full.mkv", dst_colorspace="ITU709", dst_color_range="JPEG")
    np.testing.assert_allclose(frames(full)[0].pixels[0, 0], COLOUR, atol=3)
    assert len({frame.time for frame in frames(film("bare.h264"))}) == 4


def test_tags_that_are_not_utf8_do_not_matter(detect, film):
    data = film("clip.mkv").read_bytes()
    assert b"Lavf" in data  # The encoder's name is a tag.
    Path("latin.mkv").write_bytes(data.replace(b"Lavf", "café".encode("latin-1")))
    assert len(frames("latin.mkv")) == 4


def test_bad_videos(detect, film, monkeypatch):
    Path("cut.mp4").write_bytes(film("clip.mp4").read_bytes()[:600])
    Path("empty.mkv").touch()
    status, printed, errors = detect("cut.mp4", "empty.mkv", "gone.mp4", "a.png", "--draw", "out")
    assert (status, errors.count("as a video"), printed[:5]) == (1, 3, "a.png")
    assert os.listdir("out") == ["a.png"]
    whole = film("whole.mkv", times=range(60)).read_bytes()
    Path("cut.mkv").write_bytes(whole[:-600])
    assert ["cut short" in detect(f"{name}.mkv")[2] for name in ("whole", "cut")] == [False, True]
    monkeypatch.setitem(sys.modules, "av", None)
    status, printed, errors = detect("clip.mp4", "a.png")
    assert (status, 'pip install "opkernels[video]"' in errors, printed[:5]) == (1, True, "a.png")


def test_the_example(detect, film, monkeypatch):
    example = str(Path(__file__).parents[2] / "examples/detect_in_video.py")
    monkeypatch.setattr(sys, "argv", [example, "model.onnx", str(film("clip.mp4")), "out.mp4"])
    runpy.run_path(example)
    drawn = frames("out.mp4")
    assert len(drawn) == 4
    assert abs(drawn[3].pixels[100, 42] - np.array(COLOUR)).max() > 40
    with pytest.raises(FileExistsError):
        runpy.run_path(example)
