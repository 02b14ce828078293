"""A program may end at any moment, whatever its daemon threads and its devices are doing."""

import pytest

PROGRAM = """
import atexit, threading, time
atexit.register(lambda: print(served()))
import numpy as np, opkernels
from opkernels import conv2d, net
opkernels.set_num_threads(3)
x, param = np.ones((1, 32, 96, 96), "f"), conv2d.Param(np.ones((32, 32, 3, 3)))
builder = net.Builder("pooling")
model = net.compile(builder.graph(builder.input("x", x.shape).max_pool(9, 1)), {device!r})
calls = lambda: conv2d.op(x, param, {device!r}), lambda: model(x)
done = [threading.Event() for _ in calls]
def spin(call, event):
    while True:
        call()
        event.set()
def served():
    return all(event.clear() or event.wait(200) for event in done)
for pair in zip(calls, done):
    threading.Thread(target=spin, args=pair, daemon=True).start()
"""


def test_exit_while_daemon_threads_run_kernels(device, python):
    """The threads still work for a handler that was registered before the import."""
    for _ in range(2):
        assert python(PROGRAM.format(device=device), MALLOC_PERTURB_="165") == "True"


@pytest.mark.parametrize("device", ["cpu", "opencl"], indirect=True)
def test_exit_while_a_daemon_thread_compiles(device, python, tmp_path):
    program = f"""
import threading, numpy as np
from opkernels import pool
from opkernels._core import progress
started, compiling = threading.Event(), progress.compiling
progress.compiling = lambda name: started.set() or compiling(name)
arguments = np.ones((1, 1, 4, 4), "f"), pool.Param("max"), {device!r}
threading.Thread(target=pool.op, args=arguments, daemon=True).start()
print(started.wait(200))
"""
    folders = dict.fromkeys(("OPKERNELS_CACHE_DIR", "POCL_CACHE_DIR"), str(tmp_path))
    assert python(program, **folders) == "True"
    assert any(file.is_file() for file in tmp_path.rglob("*"))


def test_what_numba_imports_can_still_be_loaded_at_exit(python):
    """Recent versions of SciPy, which Numba imports for the first kernel, import this module."""
    program = """
import atexit, opkernels
atexit.register(lambda: print(__import__("concurrent.futures.thread").__name__))
"""
    assert python(program) == "concurrent"
