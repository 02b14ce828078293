import numpy as np
import pytest
from PIL import Image

import opkernels
from opkernels import cvt_color
from opkernels.cli import main


def test_devices(capsys):
    assert main(["devices"]) == 0
    text = capsys.readouterr().out
    assert [line.split()[0] for line in text.split("\n\n")[0].splitlines()] == opkernels.devices()
    assert ("pip install" in text) == (len({name[:2] for name in opkernels.devices()}) < 4)


def test_a_photograph_on_every_device(photo_path, photo, tmp_path, capsys):
    assert main(["demo", str(photo_path), "-o", str(tmp_path / "edges.png")]) == 0
    text = capsys.readouterr().out
    assert text.count("same bytes") == text.count("relative error") == len(opkernels.devices()) - 1
    frame, edges = np.hsplit(np.asarray(Image.open(tmp_path / "edges.png")).astype(int), 2)
    assert np.abs(frame - photo).mean() < 4
    assert np.median(edges) < 20 < 200 < edges.max()


def test_the_test_card(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--device", "cpu"]) == 0
    assert Image.open("opkernels-demo.png").size == (1280, 480)


@pytest.mark.parametrize("mode", ["L", "RGBA", "P", "I;16"])
def test_odd_pictures(tmp_path, mode):
    Image.new(mode, (7, 1)).save(tmp_path / "in.png")
    assert (
        main(["demo", str(tmp_path / "in.png"), "-o", str(tmp_path / "out.png"), "--device", "cpu"])
        == 0
    )


def test_a_wrong_result_fails(tmp_path, monkeypatch, capsys):
    right = cvt_color.op

    def wrong(src, param, device, out=None):
        result = right(src, param, device, out=out)
        result[0, 0] ^= device == "cpu"
        return result

    monkeypatch.setattr(cvt_color, "op", wrong)
    assert main(["demo", "--device", "cpu", "-o", str(tmp_path / "out.png")]) == 1
    assert "DIFFERS" in capsys.readouterr().out


def test_bad_files(tmp_path, monkeypatch, capsys, photo_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.png").write_text("words")
    for arguments, message in [
        (["absent.png"], "cannot read absent.png as a picture: No such file"),
        (["text.png"], "cannot read text.png as a picture"),
        (["text.png", "-o", "text.png"], "would be overwritten"),
        (["-o", "edges.txt"], "must be a picture"),
        (["-o", "nowhere/edges.png", "--device", "cpu"], "cannot write nowhere/edges.png"),
        (["--device", "tpu"], "device must be"),
    ]:
        assert main(["demo", *arguments]) == 1
        assert message in capsys.readouterr().err
