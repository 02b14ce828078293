import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opkernels
from opkernels import conv2d, cvt_color
from opkernels._backends.cpu import copies
from opkernels._backends.host import aligned_empty


@pytest.fixture
def param(rng):
    return conv2d.Param(rng.standard_normal((48, 80, 3, 3)), padding=1, layout="NHWC")


@pytest.fixture
def x(rng):
    return rng.standard_normal((2, 23, 29, 80), np.float32)


def test_the_number_of_threads_changes_no_bit(threads, x, param):
    threads(1)
    expected, first_plan = conv2d.op(x, param), conv2d.plan(x.shape, x.dtype, param)
    for count in (7, 2, 3, 1):
        threads(count)
        assert np.array_equal(conv2d.op(x, param), expected)
        assert np.array_equal(first_plan(x), expected)


def test_threads_share_a_param(device, x, param, rng):
    frames, decode = rng.integers(0, 256, (8, 720, 640), np.uint8), cvt_color.Param("YUV2RGB_NV12")

    def work(i):
        src = opkernels.to_device(x[:, : 9 + i % 8], device)
        return opkernels.to_host(conv2d.op(src, param)).tobytes(), cvt_color.op(
            frames[i % 8], decode, device
        ).tobytes()

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(128)))
    assert results == [work(i) for i in range(8)] * 16


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_in_the_middle_of_a_call(python):
    program = """
import os, signal, threading, numpy as np, opkernels
from opkernels import conv_gemm as conv2d
opkernels.set_num_threads(3)
x, param = np.ones((1, 64, 64, 64), "f"), conv2d.Param(np.ones((64, 64, 3, 3)), layout="NHWC")
def run():
    return int((conv2d.op(x, param) != 576).sum())
def spin():
    while True:
        run()
run()
threading.Thread(target=spin, daemon=True).start()
for _ in range(10):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(min(run(), 1))
    print(os.waitpid(child, 0)[1], end="")
"""
    assert python(program) == "0" * 10


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_a_model_runs_finds_its_own_cores(python):
    program = """
import os, signal, threading, numpy as np, opkernels
from opkernels import net
builder = net.Builder("pooling")
model = net.compile(builder.graph(builder.input("x", (1, 16, 256, 256)).max_pool(3)))
def run():
    return model(np.ones((1, 16, 256, 256), "f")).min()
def spin():
    while True:
        run()
run()
threading.Thread(target=spin, daemon=True).start()
for _ in range(10):
    if not (child := os.fork()):
        signal.alarm(60)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os._exit(int(run()) * opkernels.get_num_threads())
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), end="")
"""
    assert python(program, OPKERNELS_NUM_THREADS="") == "1" * 10


def test_other_threads_run_while_a_kernel_does(device, param):
    """With no switches of its own, only a released GIL lets the other thread in."""
    x = np.ones((4, 64, 64, 80), np.float32)
    plan, ticks, stop = conv2d.plan(x.shape, x.dtype, param, device), [], threading.Event()
    out, interval = plan(x), sys.getswitchinterval()

    def tick():
        while not stop.wait(1e-4):
            ticks.append(None)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(tick)
        sys.setswitchinterval(1000)
        try:
            before = len(ticks)
            for _ in range(20):
                plan(x, out=out)
            during = len(ticks) - before
        finally:
            stop.set()
            sys.setswitchinterval(interval)
    assert during > 0


def test_idle_workers_sleep_and_wake(python):
    program = """
import time, numpy as np, opkernels
from opkernels import conv2d
opkernels.set_num_threads(2)
x, param = np.ones((8, 64, 64, 64), "f"), conv2d.Param(np.ones((64, 64, 3, 3)), layout="NHWC")
def others(action):
    start = time.process_time() - time.thread_time()
    action()
    return time.process_time() - time.thread_time() - start
conv2d.op(x, param)
time.sleep(1)
print(others(lambda: time.sleep(0.5)) < 0.02, end=" ")
print(others(lambda: [conv2d.op(x, param) for _ in range(40)]) > 0.02)
"""
    assert python(program, OPENBLAS_NUM_THREADS="1") == "True True"


def test_the_default_follows_the_variable_and_the_affinity(python):
    report = "import opkernels; print(opkernels.get_num_threads())"
    assert python(report, OPKERNELS_NUM_THREADS="5") == "5"
    if hasattr(os, "sched_setaffinity"):
        narrow = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        assert python(narrow + report, OPKERNELS_NUM_THREADS="") == "1"


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (10**6, ValueError), (2.0, TypeError)]
)
def test_bad_counts(count, error):
    with pytest.raises(error, match="number of threads"):
        opkernels.set_num_threads(count)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_in_the_middle_of_a_compile(python, tmp_path):
    program = """
import os, signal, sys, threading, time, numpy as np
from opkernels import cvt_color
signal.alarm(120)
def run():
    return cvt_color.op(np.full((2, 2, 3), 7, "B"), cvt_color.Param("RGB2GRAY"))[0, 0]
threading.Thread(target=run).start()
while "numba.core" not in sys.modules:
    time.sleep(0.001)
if not (child := os.fork()):
    os._exit(run())
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert python(program, OPKERNELS_CACHE_DIR=str(tmp_path)) == "7"


def test_threads_that_find_a_device_together_agree(opencl, python):
    program = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np, opkernels
from opkernels._runtime import discovery
def place(_):
    array = opkernels.to_device(np.ones(1), "opencl")
    return discovery.find("opencl"), discovery.home(array, "array"), array.context
print(len(set().union(*ThreadPoolExecutor(8).map(place, range(8)))))
"""
    assert python(program) == "2"


@pytest.mark.parametrize("size", [1, 64, copies.PIECE, 600_003])
@pytest.mark.parametrize("streams", [False, True])
def test_a_copy_on_several_threads(rng, size, streams):
    src, dst = rng.integers(1, 256, size + 1, np.uint8)[1:], aligned_empty((size + 64,), np.uint8)
    dst[...] = 0
    copies.copy_bytes(dst, src, streams)
    assert np.array_equal(dst, np.pad(src, (0, 64)))
