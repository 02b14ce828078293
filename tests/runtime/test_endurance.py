"""Long lives and long calls."""

import os
import sys

import numpy as np
import pytest

from opkernels import conv2d, net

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
from opkernels.runtime import discovery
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


def test_ten_times_the_size_takes_ten_times_the_memory(device):
    param = conv2d.Param(np.ones((64, 64, 3, 3)), padding=1)
    builder = net.Builder("pooling")
    model = net.compile(builder.graph(builder.input("x", (None, 8, 64, 64)).max_pool(2)), device)
    usual, large = (conv2d.plan((n, 64, 56, 56), "float32", param, device) for n in (8, 80))
    assert large.workspace <= 10 * max(usual.workspace, 8 * 64 * 56 * 56 * 4)
    assert model.memory((10, 8, 64, 64)).total <= 10 * model.memory((1, 8, 64, 64)).total
