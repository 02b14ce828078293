import onnx
import pytest


def test_a_model_and_its_preprocessing(run, threads):
    threads(1)  # so that it stays in this process
    status, out, _ = run("warm", "squeezenet_v1_1", "--size", 67, "--batch", 2, "--source", "rgb")
    assert status == 0
    assert out.splitlines()[:3] == [
        "[1/3] cpu threads",
        "[2/3] cpu float32 squeezenet_v1_1, (2, 3, 67, 67)",
        "[3/3] cpu preprocess rgb",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "absent.onnx"),
        (["YUV2BGR_NV99"], "such as YUV2BGR_NV"),
        (["--device", "reference"], "compiles nothing"),
        (["--source", "NV13"], "--source must be one of"),
        (["--device", "tpu"], "device must be"),
    ],
)
def test_bad_arguments(run, arguments, message):
    status, _, errors = run("warm", *arguments)
    assert status == 1
    assert message in errors


def test_a_folder_that_cannot_be_written(run, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("")
    monkeypatch.setenv("OPKERNELS_CACHE_DIR", str(tmp_path / "file/cache"))
    status, _, errors = run("warm")
    assert status == 1
    assert "name another with OPKERNELS_CACHE_DIR" in errors


def test_a_volume_of_free_size(run, threads, tmp_path):
    threads(1)
    text = """<ir_version: 9, opset_import: ["" : 19]> g (float[N, 1, D, H, W] x) => (y) {
        y = Relu(x)
    }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "volume.onnx")
    assert "give --input x=SHAPE" in run("warm", path)[2]
    assert "(1, 1, 2, 3, 4)" in run("warm", path, "--input", "x=1,1,2,3,4")[1]
