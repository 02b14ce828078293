"""Time today's networks, as timm and Ultralytics export them, against other runtimes."""

import numpy as np
import pytest

import opkernels
from bench import cpu_runtimes, exported, net_peers, report, timing
from opkernels import net

BOUNDS = {"float32": 1e-3, "float16": 5e-2, "bfloat16": 0.2}


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    metafunc.parametrize(
        ("device", "dtype", "batch", "name"),
        [
            (device, dtype, int(batch), name)
            for device in timing.devices(metafunc.config)
            if not device.startswith("opencl")
            for dtype in option("dtype")
            or (["float32", "bfloat16"] if device == "cpu" else ["float16"])
            for batch in option("batch") or ([1] if device == "cpu" else [1, 32])
            for name in option("net") or exported.NAMES
        ],
    )


def test_network(record, tmp_path, device, dtype, batch, name):
    pytest.importorskip("ultralytics" if name.startswith("yolo") else "timm")
    import torch

    (module, side), path = exported.module(name, device), str(tmp_path / "model.onnx")
    x = torch.rand(batch, 3, side, side, device=device)
    exported.export(module, x, path)
    model, wanted = net.compile(net.load(path), device, dtype=dtype), _first(module(x))
    # On the CPU, every side starts from float32.
    src = opkernels.to_device((x if device == "cpu" else x.half()).cpu().numpy(), device)
    calls = {"ours": lambda: model(src)}
    assert np.linalg.norm(_first(model(src)) - wanted) < BOUNDS[dtype] * np.linalg.norm(wanted)
    if device == "cpu":
        if dtype == "float32":
            session = cpu_runtimes.onnx_session(path)
            calls["ONNX Runtime"] = lambda: session.run(None, {"x": src})
            calls["OpenVINO"] = cpu_runtimes.openvino_call(path, src)
        else:
            calls["OpenVINO's default"] = cpu_runtimes.openvino_call(path, src, precision=None)
        times = timing.race(calls, 12, 0.2, 0.1)
    else:
        calls["torch.compile"] = net_peers.torch_compile(module, x.half())
        times = timing.replay(calls, repeats=3)
    ours = times.pop("ours")
    row = report.Row(device, f"{dtype}, batch {batch}", name, "net", batch, "images/s", ours, times)
    record(row, timing.finished(calls["ours"], device))


def _first(results):
    """Return a network's first result on the host, in float32."""
    if isinstance(results, dict):
        results = list(results.values())
    first = results[0] if isinstance(results, list | tuple) else results
    return opkernels.to_host(first).astype(np.float32)
