"""Time the host overhead of a repeated call on CuPy arrays or tensors, against `torch.conv2d`."""

import functools
import time

import numpy as np
import pytest

import opkernels
from bench import timing
from bench.report import Row
from opkernels import conv2d, functional, net

torch = pytest.importorskip("torch", reason='the peers need the "bench" extra')
CALLS = 200  # This many launches fit in the driver's queue, so the host never blocks.


def seconds(call):
    opkernels.synchronize("cuda")
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS


@pytest.mark.parametrize("into", ["a new result", "out"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(("channels", "dtype"), [(3, "float32"), (64, "float16")])
def test_host(record, request, channels, dtype, layout, into):
    if "cuda" not in timing.devices(request.config):
        pytest.skip("it is for CUDA")
    sizes = {"N": 1, "C": channels, "H": 28, "W": 28}
    x = opkernels.to_device(np.ones([sizes[axis] for axis in layout], dtype), "cuda")
    param = conv2d.Param(np.ones((64, channels, 3, 3), dtype), layout=layout)
    ours = functools.partial(
        conv2d.op, x, param, out=conv2d.op(x, param) if into == "out" else None
    )
    images = torch.as_tensor(x, device="cuda").permute([layout.index(axis) for axis in "NCHW"])
    theirs = functools.partial(torch.conv2d, images, torch.tensor(param.weight, device="cuda"))
    times = np.min([[seconds(ours), seconds(theirs)] for _ in range(15)], 0)
    row = Row(
        device="cuda",
        group=f"CuPy, {layout}",
        name=f"{channels} channels, {dtype}, {into}",
        kernel=conv2d.plan(x.shape, dtype, param, "cuda").kernel,
        amount=1e-3,
        unit="kcall/s",
        seconds=times[0],
        peers={"PyTorch": times[1]},
    )
    record(row, ours)


@pytest.mark.parametrize("name", ["conv2d.op", "functional.conv2d"])
def test_tensors(record, request, name):
    if "cuda" not in timing.devices(request.config):
        pytest.skip("it is for CUDA")
    x, weight = (
        torch.ones(shape, dtype=torch.half, device="cuda").to(memory_format=torch.channels_last)
        for shape in ((1, 64, 28, 28), (64, 64, 3, 3))
    )
    ours = functools.partial(functional.conv2d, x, weight)
    if name == "conv2d.op":
        ours = functools.partial(conv2d.op, x, conv2d.Param(weight))
    theirs = functools.partial(torch.conv2d, x, weight)
    times = np.min([[seconds(ours), seconds(theirs)] for _ in range(15)], 0)
    group = "Channels-last tensors"
    record(Row("cuda", group, name, "", 1e-3, "kcall/s", times[0], {"PyTorch": times[1]}), ours)


def test_a_network_on_host_arrays(record, request):
    """The yardstick is the longer of the pass and a pinned copy of its input."""
    if "cuda" not in timing.devices(request.config):
        pytest.skip("it is for CUDA")
    model = net.compile(net.zoo.resnet50(), "cuda", dtype="float16")
    x = np.random.default_rng(0).random((64, 3, 224, 224), np.float32)
    there, pinned = torch.from_numpy(x).cuda(), torch.from_numpy(x).pin_memory()
    whole = model(there).cpu().numpy()  # The pieces of a host array have other kernels.
    assert np.linalg.norm(model(x) - whole) < 1e-2 * np.linalg.norm(whole)
    calls = {
        "ours": lambda: model(x),
        "pass": timing.finished(lambda: model(there), "cuda"),
        "copy": lambda: there.copy_(pinned),
    }
    times = timing.race(calls, block=0.05)
    seconds, name = times.pop("ours"), "ResNet-50 in float16 at batch 64"
    peers = {"our pass on the card": max(times.values())}
    record(Row("cuda", "Host arrays", name, "", 64, "images/s", seconds, peers), calls["ours"])
