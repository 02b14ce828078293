"""Time quantised networks: QDQ files that ONNX Runtime's quantiser made, and TFLite files."""

import os
import warnings
from pathlib import Path

import numpy as np
import pytest

import opkernels
from bench import cpu_runtimes, exported, report, timing
from opkernels import net

NAMES = "resnet50", "mobilenetv3_large_100", "yolov8n"
TFLITE = (
    "mobilenet_v1_0.5_160_quant", "tf2_mobilenet_v2_1.0_224_ptq",
    "deeplabv3_mnv2_dm05_pascal_quant",
)  # fmt: skip


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    if metafunc.function is test_qdq:
        devices = [d for d in timing.devices(metafunc.config) if not d.startswith("opencl")]
        metafunc.parametrize(
            ("device", "batch", "name"),
            [
                (device, int(batch), name)
                for device in devices
                for batch in option("batch") or ([1] if device == "cpu" else [1, 256])
                for name in option("net") or NAMES
                if int(batch) == 1 or not name.startswith("yolo")  # Its export fixes the batch.
            ],
        )


def test_qdq(record, tmp_path, device, batch, name):
    pytest.importorskip("ultralytics" if name.startswith("yolo") else "timm")
    import torch

    (module, side), floats, path = exported.module(name), tmp_path / "f.onnx", tmp_path / "q.onnx"
    x = np.random.default_rng(0).random((batch, 3, side, side), np.float32)
    exported.export(module, torch.from_numpy(x[:1]), floats)
    _quantise(floats, path, x[:1])
    session, src = cpu_runtimes.onnx_session(path), opkernels.to_device(x, device)
    model, wide = (
        net.compile(net.load(each, inputs={"x": x.shape}), device, dtype=dtype)
        for each, dtype in [
            (path, "float32"),
            (floats, "float32" if device == "cpu" else "float16"),
        ]
    )
    exact, theirs = module(torch.from_numpy(x[:1])).numpy(), session.run(None, {"x": x[:1]})[0]
    result = opkernels.to_host(model(src))[:1]
    assert np.linalg.norm(result - exact) < 1.5 * np.linalg.norm(theirs - exact)
    calls = {"ours": lambda: model(src), f"our {wide.dtype}": lambda: wide(src)}
    if device == "cpu":
        calls["ONNX Runtime"] = lambda: session.run(None, {"x": x})
        try:
            calls["OpenVINO"] = cpu_runtimes.openvino_call(path, x, precision=None)
        except RuntimeError as error:  # With AMX, it has failed to compile YOLOv8n.
            warnings.warn(f"OpenVINO is left out of {name}: {error}", stacklevel=1)
    times = timing.race(calls, 12, 0.2, 0.1) if device == "cpu" else timing.replay(calls, 3)
    ours = times.pop("ours")
    row = report.Row(device, f"QDQ, batch {batch}", name, "net", batch, "images/s", ours, times)
    record(row, timing.finished(calls["ours"], device))


@pytest.mark.parametrize("name", TFLITE)
def test_tflite(record, request, name):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    if not (folder := os.environ.get("OPKERNELS_TEST_MODELS")):
        pytest.skip("needs OPKERNELS_TEST_MODELS")
    if "cpu" not in timing.devices(request.config):
        pytest.skip("it is for the CPU")
    path = str(Path(folder, "coral", f"{name}.tflite"))
    peer = litert.Interpreter(path, num_threads=opkernels.get_num_threads())
    peer.allocate_tensors()
    (given,), model = peer.get_input_details(), net.compile(net.load(path), "cpu")
    x = np.random.default_rng(0).integers(0, 256, given["shape"], np.uint8)
    peer.set_tensor(given["index"], x)
    times = timing.race({"ours": lambda: model(x), "LiteRT": peer.invoke}, 12, 0.2, 0.1)
    ours = times.pop("ours")
    record(report.Row("cpu", "TFLite", name, "net", 1, "images/s", ours, times), lambda: model(x))


def _quantise(floats, path, x):
    """Write uint8 activations and per-channel int8 weights, which suit both peers best."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self):
            return next(self.batches, None)

    quantization.quant_pre_process(floats, path, skip_symbolic_shape=True)
    quantization.quantize_static(
        path, path, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
