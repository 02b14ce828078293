"""Time what a program waits for besides kernels: imports, compilation, planning and Python."""

import os
import subprocess
import sys
import time
import timeit

import numpy as np
import pytest

from bench import exported, timing
from bench.report import Row
from opkernels import conv2d, cvt_color, functional, preprocess

IMPORT = "import opkernels.conv2d"
FIRST = """
from opkernels import conv2d
param = conv2d.Param(np.ones((64, {channels}, {taps}, {taps})), padding="same")
conv2d.op(np.ones((1, {channels}, 56, 56), np.float32), param)
"""
TRIVIAL = """
import numba
@numba.njit(cache=True)
def double(x):
    return 2 * x
double(1)
"""
NETWORK = """
from opkernels import net
net.compile(net.load({path!r}))(np.ones((1, 3, 640, 640), np.float32))
"""
PEER = """
import onnxruntime
onnxruntime.InferenceSession({path!r}).run(None, dict(x=np.ones((1, 3, 640, 640), np.float32)))
"""


@pytest.fixture
def seconds(tmp_path):
    """Return a function that times some code in a fresh process, after NumPy has been imported."""

    def run(code):
        timed = f"import time, numpy as np\nt = time.perf_counter()\n{code}\n"
        (tmp_path / "timed.py").write_text(timed + "print(time.perf_counter() - t)")
        os.utime(tmp_path / "timed.py", (0, 0))  # Numba's cache is keyed by the modification time.
        variables = os.environ | {"OPKERNELS_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, tmp_path / "timed.py"]
        return float(subprocess.check_output(command, env=variables))

    return run


@pytest.fixture
def wait(record):
    def add(group, name, time, kernel="", **peers):
        record(Row("cpu", group, name, kernel, 1, "/s", time, peers), lambda: None)

    return add


def test_import(seconds, wait):
    wait(
        "A new process", f"`{IMPORT}`, after NumPy", np.median([seconds(IMPORT) for _ in range(9)])
    )


@pytest.mark.parametrize(("channels", "taps"), [(3, 3), (64, 3), (32, 9)])
def test_first_call_with_an_empty_cache(seconds, wait, channels, taps):
    code = FIRST.format(channels=channels, taps=taps)
    wait(
        "A first convolution, with an empty cache",
        f"{channels} channels, {taps}×{taps}",
        seconds(code),
    )


def test_first_call_in_a_later_process(seconds, wait):
    code = FIRST.format(channels=64, taps=3)
    ours, theirs = (np.median([seconds(c) for _ in range(6)][1:]) for c in (code, TRIVIAL))
    wait(
        "A new process", "the import and a first call", ours, **{"a trivial Numba function": theirs}
    )


@pytest.mark.parametrize("name", ["conv2d", "cvt_color", "preprocess"])
def test_new_size(wait, name):
    package, param, dtype, shape = {
        "conv2d": (conv2d, conv2d.Param(np.ones((256, 256, 3, 3))), "float32", (1, 256, -1, -1)),
        "cvt_color": (cvt_color, cvt_color.Param("RGB2GRAY"), "uint8", (-1, -1, 3)),
        "preprocess": (preprocess, preprocess.Param((224, 224)), "uint8", (-1, -1, 3)),
    }[name]
    slowest, kernels = 0, set()
    for side in range(20, 300, 7):
        start = time.perf_counter()
        kernel = package.plan([side if n < 0 else n for n in shape], dtype, param).kernel
        slowest = max(slowest, (time.perf_counter() - start) * (kernel in kernels))
        kernels.add(kernel)
    wait("The slowest plan for a new size", name, slowest)


@pytest.mark.parametrize("name", ["conv2d.op", "cvt_color.op", "functional.conv2d"])
def test_tiny_call(wait, name):
    x, weight = np.ones((1, 3, 8, 8), np.float32), np.ones((4, 3, 3, 3), np.float32)
    frame, layer, mode = (
        np.ones((8, 8, 3), np.uint8),
        conv2d.Param(weight),
        cvt_color.Param("RGB2GRAY"),
    )
    call = {
        "conv2d.op": lambda: conv2d.op(x, layer),
        "cvt_color.op": lambda: cvt_color.op(frame, mode),
        "functional.conv2d": lambda: functional.conv2d(x, weight),
    }[name]
    # Many repeats are needed, since a shared CPU's slow spells last for seconds.
    times = timeit.repeat(call, number=1000, repeat=500)
    wait("A tiny repeated call", name, min(times) / 1000)


def test_ten_times_the_size(wait):
    param = conv2d.Param(np.ones((64, 64, 3, 3)), padding=1)
    usual, large = (np.ones((batch, 64, 112, 112), np.float32) for batch in (4, 40))
    calls = {"large": lambda: conv2d.op(large, param), "usual": lambda: conv2d.op(usual, param)}
    times = timing.race(calls, block=0.3)
    wait(
        "Ten times the size",
        "batch 40",
        times["large"],
        **{"our ten of batch 4": 10 * times["usual"]},
    )


def test_a_networks_first_result(seconds, wait, tmp_path):
    """This comes last, since PyTorch's objects would slow the others' garbage collections."""
    pytest.importorskip("ultralytics")
    import torch

    path = str(tmp_path / "yolov8n.onnx")
    exported.export(exported.module("yolov8n")[0], torch.ones(1, 3, 640, 640), path)
    codes, group = [code.format(path=path) for code in (NETWORK, PEER)], "YOLOv8n's first result"
    wait(group, "with an empty cache", seconds(codes[0]))
    ours, theirs = np.median([list(map(seconds, codes)) for _ in range(7)], 0)
    wait(group, "in a later process", ours, **{"ONNX Runtime": theirs})
