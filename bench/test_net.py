"""Time whole networks against other runtimes, from the input in the file's layout to the result."""

import warnings

import numpy as np

import opkernels
from bench import net_peers, report, timing
from bench.networks import NETWORKS
from opkernels import net

CPU_PEERS = {
    "ONNX Runtime": net_peers.onnx_runtime,
    "OpenVINO": net_peers.openvino,
    "OpenCV": net_peers.opencv,
}
AGAINST_TORCH = ("resnet50", "vgg16", "squeezenet_v1_1", "mobilenet_v2", "unet")
# These error bounds allow for rounding that changes a max pooling's indices. tests/ has tight ones.
BOUNDS = {"float32": 1e-3, "float16": 5e-2}


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    metafunc.parametrize(
        ("device", "dtype", "batch", "name"),
        [
            (device, dtype, int(batch), name)
            for device in timing.devices(metafunc.config)
            for on_cuda in [device.startswith("cuda")]
            for dtype in option("dtype") or ["float16" if on_cuda else "float32"]
            for batch in option("batch") or [1, 64][: 1 + on_cuda]
            for name in option("net") or NETWORKS
            if dtype in BOUNDS and name in NETWORKS
        ],
    )


def test_network(record, request, tmp_path, device, dtype, batch, name):
    graph = NETWORKS[name]()
    (given,) = graph.inputs.values()
    x = np.random.default_rng(0).standard_normal(given.usual(batch), np.float32)
    wanted, model = net.compile(graph)(x), net.compile(graph, device, dtype=dtype)
    src = opkernels.to_device(x.astype(dtype), device)
    calls = {"ours": lambda: model(src)}
    if not request.config.getoption("no_peers"):
        calls |= peers(graph, tmp_path / "model.onnx", x, device, dtype)
    for who, call in list(calls.items()):
        result = opkernels.to_host(call()).reshape(wanted.shape)
        if np.linalg.norm(result - wanted) > BOUNDS[dtype] * np.linalg.norm(wanted):
            assert who != "ours"
            warnings.warn(f"{who} is left out of {name}, since its result differs", stacklevel=1)
            del calls[who]
    if device.startswith("cuda"):
        times = timing.replay(calls, repeats=3)
    else:
        times = timing.race(
            {who: timing.finished(c, device) for who, c in calls.items()}, 12, 0.2, 0.1
        )
    group, ours = f"{dtype}, batch {batch}", times.pop("ours")
    row = report.Row(device, group, name, "net", batch, "images/s", ours, times)
    record(row, timing.finished(calls["ours"], device))


def peers(graph, path, x, device, dtype):
    if device.startswith("cuda"):
        import torch

        tensor = torch.tensor(x.astype(dtype), device=device)
        return (
            {"torch.compile": net_peers.torch_compile(net_peers.as_module(graph), tensor)}
            if graph.name in AGAINST_TORCH
            else {}
        )
    if timing.is_gpu(device):
        return {}
    if device != "cpu":
        on_cpu = net.compile(graph, dtype=dtype)
        return {"our Numba": lambda: on_cpu(x)}
    net.save(graph, path)
    calls = {}
    for who, peer in CPU_PEERS.items():
        try:
            (call := peer(graph, path, x))()
            calls[who] = call
        except Exception as error:  # Each runtime raises exception types of its own.
            warnings.warn(f"{who} cannot run {graph.name}: {error!s:.200}", stacklevel=1)
    path.unlink()
    return calls
