from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from opkernels.cli import main


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(line):
    return main(["convert", *line.split()])


def picture(name):
    return np.asarray(Image.open(name))


@pytest.mark.parametrize(
    "fmt",
    ["I420", "UYVY", *(pytest.param(f, marks=pytest.mark.exhaustive) for f in ("YV12", "YUY2"))],
)
def test_many_frames_there_and_back(photo, fmt):
    frames = [photo[:48, at : at + 64] for at in (100, 200, 300)]
    for i, frame in enumerate(frames):
        Image.fromarray(frame).save(f"{i}.png")
    assert convert(f"0.png 1.png 2.png clip.yuv --format {fmt.lower()}") == 0
    raw = [cv2.cvtColor(frame, getattr(cv2, f"COLOR_RGB2YUV_{fmt}")) for frame in frames]
    assert Path("clip.yuv").read_bytes() == b"".join(frame.tobytes() for frame in raw)
    assert convert(f"clip.yuv back.png --format {fmt} --size 64x48") == 0
    for i, frame in enumerate(raw):
        assert np.array_equal(
            picture(f"back-{i:04}.png"), cv2.cvtColor(frame, getattr(cv2, f"COLOR_YUV2RGB_{fmt}"))
        )
    assert convert(f"clip.yuv one%02d.png -f {fmt} -s 64x48 --frame 2") == 0
    assert np.array_equal(picture("one02.png"), picture("back-0002.png"))


def test_an_odd_size_and_a_standard():
    Image.new("RGB", (5, 3), (255, 0, 0)).save("red.png")
    assert convert("red.png red.yuv -f nv12 --matrix bt709") == 0
    assert Path("red.yuv").read_bytes() == bytes([63] * 15 + [102, 240] * 6)
    assert convert("red.yuv back.png -f nv12 -s 5x3 --matrix bt709") == 0
    assert (picture("back.png") == (255, 1, 0)).all()


@pytest.mark.parametrize(
    ("options", "size", "loss"),
    [("yuv444p10le", 6, 0), ("p010 --chroma linear --siting center", 3, 3)],
)
def test_deep_formats_there_and_back(photo, options, size, loss):
    Image.fromarray(part := photo[:48, 100:164]).save("a.png")
    assert convert(f"a.png a.yuv -f {options}") == 0
    assert Path("a.yuv").stat().st_size == 48 * 64 * size
    assert convert(f"a.yuv b.png -s 64x48 -f {options}") == 0
    assert np.abs(picture("b.png") - part.astype(int)).mean() <= loss


def test_a_sensors_mosaic_and_a_wrong_depth(capsys):
    np.tile(np.uint16([[3212, 0], [0, 0]]), (2, 3)).tofile("sensor.raw")
    command = "sensor.raw a.png -s 6x4 --device reference -f bayer_rggb"
    assert convert(command + "12le") == 0
    assert (picture("a.png") == (200, 0, 0)).all()
    assert convert(command + "10le") == 1
    assert "samples of 12 bits, but bayer_rggb10le has 10" in capsys.readouterr().err
    assert convert(command + "16le") == 0
    assert "nearly black" in capsys.readouterr().err


def test_a_replaced_file_keeps_its_permissions():
    Image.new("RGB", (4, 4)).save("a.png")
    Path("private.yuv").touch(0o600)
    assert convert("a.png private.yuv -f nv12") == 0
    assert (Path("private.yuv").stat().st_mode & 0o777, Path("private.yuv").stat().st_size) == (
        0o600,
        24,
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("clip.y4m", "a YUV4MPEG2 video"),
        ("clip.MP4", "a video"),
        ("clip.h264", "a compressed video"),
        ("clip.yuv.gz", "an archive"),
        ("clip.npy", "an array file"),
        ("clip.heic", "a picture"),
    ],
)
def test_a_container_is_refused_though_its_length_divides(capsys, name, kind):
    Path(name).write_bytes(bytes(48))
    assert convert(f"{name} out.png -f i420 -s 4x4") == 1
    assert f"{name} is {kind}, not raw frames" in capsys.readouterr().err
    assert list(Path().iterdir()) == [Path(name)]


@pytest.mark.parametrize(("name", "told"), [("a.001", True), ("a.yuv", False), ("a.NV12", False)])
def test_an_unknown_suffix_is_read_with_a_note(capsys, name, told):
    Path(name).write_bytes(bytes(24))
    assert convert(f"{name} out.png -f nv12 -s 4x4") == 0
    assert ("is raw frames, with no header" in capsys.readouterr().err) == told


def test_p010():
    (np.array([940, 64, 502, 940, 512, 512], "<u2") << 6).tofile("ten.yuv")
    assert convert("ten.yuv ten.png -f p010 -s 2x2") == 0
    assert picture("ten.png")[..., 0].tolist() == [[255, 0], [128, 255]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "raw.yuv out.png -f nv12 -s 4x4",
            "has 50 bytes, but a 4x4 NV12 frame has 24: that is 2 whole frames and 2",
        ),
        ("raw.yuv out.png -f nv12", "--size 1920x1080"),
        ("raw.yuv out.png -f nv12 -s 4", "--size must be WIDTHxHEIGHT"),
        ("raw.yuv out.png -f rgb7 -s 4x4", "--format must be one of"),
        ("raw.yuv out.png -f yuy2 -s 5x5", "even width"),
        ("raw.yuv out.png -f nv12 -s 5x6 --frame 1", "50 bytes"),
        ("absent.yuv out.png -f nv12 -s 4x4", "absent.yuv"),
        ("raw.yuv out.yuv -f nv12 -s 4x4", "name a picture such as frame.png, not out.yuv"),
        ("a.png photo.heic -f nv12", "a raw file such as clip.yuv, not photo.heic"),
        ("floats.tif raw.yuv -f nv12", "32-bit samples"),
        ("a.png b.png -f nv12", "the input must be one raw file"),
        ("a.png b.png raw.yuv -f nv12", "b.png is 6x4, but the frames are 4x4"),
        ("a.png raw.yuv -f bayer_rggb8", "read but not written"),
    ],
)
def test_bad_input_is_explained_and_loses_nothing(capsys, line, message):
    Path("raw.yuv").write_bytes(bytes(range(50)))
    Image.new("RGB", (4, 4)).save("a.png")
    Image.new("RGB", (6, 4)).save("b.png")
    Image.new("F", (4, 4)).save("floats.tif")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert convert(line) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
