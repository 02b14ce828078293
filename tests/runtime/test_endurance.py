"""Long lives and long calls."""

import itertools
import os
import sys

import numpy as np
import pytest

from opkernels import conv2d, conv_gemm, net
from opkernels._backends.cpu import threads as pool
from opkernels.net.execution.schedule_cache import MAX_SCHEDULES

CALLS = 100_000 if os.environ.get("OPKERNELS_TEST_ALL") else 2_000
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and sends signals")


@pytest.mark.long
def test_memory_stays_flat_as_shapes_and_params_change(device, python):
    """After a first fifth that fills the bounded caches, as counted by the system and by Python."""
    program = f"""
import gc, sys, numpy as np, opkernels
from opkernels import conv_gemm, cvt_color, functional, net, pool
device, calls, rng = {device!r}, {CALLS}, np.random.default_rng(0)
builder = net.Builder("pooling")
model = net.compile(builder.graph(builder.input("x", (1, 8, 8, 8)).max_pool(2)), device)
maps, frames = opkernels.to_device((np.ones(8 << 16, "f"), np.ones(3 << 16, "B")), device)
gray = cvt_color.Param("RGB2GRAY")
functional._layers._kept._limit = 64  # It would take 10,000 calls to fill.
def work(calls):
    for i in range(calls // 20):
        h, w = rng.integers(8, 48, 2).tolist()
        x, frame = maps[: 8 * h * w].reshape(1, 8, h, w), frames[: 48 * h * w].reshape(-1, 4 * w, 3)
        weight = rng.random((8, 8, 1, 1), "f")
        param = conv_gemm.Param(weight)
        for _ in range(8):
            conv_gemm.op(x, param), cvt_color.op(frame, gray)
        pool.op(x, pool.Param("max", 2))
        functional.conv2d(x, weight), functional.conv2d(x, opkernels.to_device(weight, device))
        model(x) if i % 4 == 0 else conv_gemm.op(x, param)
        opkernels.synchronize(device)
def held():
    gc.collect()
    cupy = sys.modules.get("cupy")
    on_card = cupy.get_default_memory_pool().total_bytes() if cupy else 0
    resident = int(open("/proc/self/statm").read().split()[1]) * 4096
    return np.array([resident, on_card, sys.getallocatedblocks()])
for size in range(8, 8 + {MAX_SCHEDULES}):
    model(maps[: 8 * 50 * size].reshape(1, 8, 50, size))
work(max(calls // 5, 3000))
before = held()
work(calls)
print(*held() - before)
"""
    host, card, objects = map(int, python(program, timeout=1500).split())
    assert max(host, card) < 8 << 20
    assert objects < 10_000  # the caches' contents swing by half of that


@pytest.mark.parametrize("device", ["cpu", "opencl"], indirect=True)
def test_ctrl_c_stops_a_long_network_and_leaves_it_usable(device, python):
    """The whole pass would take some minutes on a CPU."""
    program = f"""
import os, signal, threading, numpy as np
from opkernels import net
from opkernels._runtime import discovery
builder = net.Builder("long")
y = builder.input("x", (None, 16, 9, 9))
for _ in range(200):
    y = y.max_pool(41, 1, padding=20)
model = net.compile(builder.graph(y), {device!r})
small = np.arange(16 * 81, dtype="f").reshape(1, 16, 9, 9)
large = np.zeros((4, 16, 400, 400), "f")
before, _ = model(small), model.memory(large)
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.alarm(60)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    while not discovery.find({device!r}).is_cpu:
        model(large)
    model(large)
except KeyboardInterrupt:
    print(np.array_equal(model(small), before))
"""
    assert python(program) == "True"


def test_a_heavy_convolution_is_many_native_calls(monkeypatch, threads):
    """Python sees Ctrl-C between them. This is 500 billion products, in few tasks."""
    threads(2)
    plan = conv_gemm.plan(
        (4, 200, 200, 256), "float32", conv2d.Param(np.ones((256, 256, 7, 7)), layout="NHWC")
    )
    calls = []
    monkeypatch.setattr(pool._start_pool(), "launch", lambda *given: calls.append(given[3:5]))
    plan(np.zeros((4, 200, 200, 256), np.float32))
    assert len(calls) >= 8
    assert all(first + tasks == after for (first, tasks), (after, _) in itertools.pairwise(calls))


def test_an_interrupt_anywhere_leaves_a_model_and_a_devices_weights_usable(device, python):
    program = f"""
import signal, numpy as np, opkernels
from opkernels import functional, net
rng, builder = np.random.default_rng(0), net.Builder("pooling")
model = net.compile(builder.graph(builder.input("x", (1, 8, 100, 100)).max_pool(2)), {device!r})
maps, weight = opkernels.to_device((np.ones(80_000, "f"), np.ones((8, 8, 1, 1), "f")), {device!r})
def both(side):
    weight.fill(side)
    y = functional.conv2d(maps[: 8 * side].reshape(1, 8, 1, side), weight)
    assert (opkernels.to_host(y) == 8 * side).all()
    assert (opkernels.to_host(model(maps.reshape(1, 8, 100, 100))) == 1).all()
for side in range(20, 150, 10):
    both(side)
signal.signal(signal.SIGALRM, signal.default_int_handler)
kept = []
for side in range(20, 150):
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 5e-3))
        both(side)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt as stop:
        kept.append(stop)  # with its frames, as a notebook does
    both(side)
print(len(kept) > 0)
"""
    assert python(program) == "True"


def test_ten_times_the_size_takes_ten_times_the_memory(device):
    param = conv2d.Param(np.ones((64, 64, 3, 3)), padding=1)
    builder = net.Builder("pooling")
    model = net.compile(builder.graph(builder.input("x", (None, 8, 64, 64)).max_pool(2)), device)
    usual, large = (conv2d.plan((n, 64, 56, 56), "float32", param, device) for n in (8, 80))
    assert large.workspace <= 10 * max(usual.workspace, 8 * 64 * 56 * 56 * 4)
    assert model.memory((10, 8, 64, 64)).total <= 10 * model.memory((1, 8, 64, 64)).total
