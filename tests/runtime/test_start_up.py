"""First calls: in a container's image, on a terminal, and with nowhere to write."""

import os
import sys
import time

import pytest

from opkernels._core import cache, progress

GRAY = """
import sys, numpy as np
from opkernels import cvt_color
y = cvt_color.op(np.full((900, 900, 3), 7, "B"), cvt_color.Param("RGB2GRAY"), {device!r})
print(y[0, 0], "numba" in sys.modules)
"""


def test_importing_loads_no_compiler_and_no_algorithm(python):
    heavy = "numba", "llvmlite", "pyopencl", "cupy", "onnx", "PIL", "opkernels.conv_gemm"
    heavy += ("ml_dtypes",)
    assert (
        python(f"import sys, opkernels.conv2d; print(set({heavy}) & set(sys.modules))") == "set()"
    )


@pytest.mark.parametrize("cores", ["1", pytest.param("2", marks=pytest.mark.exhaustive)])
def test_what_was_warmed_is_not_compiled_again(python, tmp_path, cores):
    place = {"OPKERNELS_CACHE_DIR": str(tmp_path / "image")}
    warm = "from opkernels.cli import main; main(['warm', 'color_rgb2gray'])"
    assert "[2/2] cpu RGB2GRAY" in python(warm, OPKERNELS_NUM_THREADS=cores, **place)
    assert python(GRAY.format(device="cpu"), OPKERNELS_NUM_THREADS="4", **place) == "7 False"
    assert (tmp_path / "image").stat().st_mode & 0o055 == 0o055 & ~_umask()


def test_ml_dtypes_is_imported_only_for_bfloat16(python):
    code = """
import sys, numpy as np
from opkernels import conv2d, preprocess
conv2d.op(np.ones((1, 1, 2, 2), "f"), conv2d.Param(np.ones((1, 1, 1, 1))))
before, param = "ml_dtypes" in sys.modules, preprocess.Param((1, 1), dtype="bfloat16")
print(before, preprocess.op(np.ones((1, 1, 3), np.uint8), param, "reference").dtype)
"""
    assert python(code) == "False bfloat16"


def test_ctrl_c_while_numba_sets_itself_up(python, tmp_path):
    program = """
import os, signal, sys, numpy as np
from opkernels import functional
signal.signal(signal.SIGINT, signal.default_int_handler)
class Tripwire:
    def find_spec(self, name, *_):
        if name in ("numba.core.typing", "numba.cpython.mathimpl"):
            os.kill(os.getpid(), signal.SIGINT)
sys.meta_path.insert(0, Tripwire())
for _ in range(2):
    try:
        print(functional.cvt_color(np.full((2, 2, 3), 7, "B"), "RGB2GRAY")[0, 0])
    except KeyboardInterrupt:
        print("stopped", end=" ")
"""
    assert python(program, OPKERNELS_CACHE_DIR=str(tmp_path)) == "stopped 7"


def _umask():
    os.umask(mask := os.umask(0))
    return mask


@pytest.mark.exhaustive
def test_a_plain_warm_covers_any_convolution_and_the_zoo(python, tmp_path):
    place = {"OPKERNELS_CACHE_DIR": str(tmp_path)}
    python("from opkernels.cli import main; main(['warm'])", **place)
    program = """
import sys, numpy as np
from opkernels import conv2d, net
rng = np.random.default_rng(0)
for layout in ["NCHW", "NHWC"] * 500:
    ins, outs, side = rng.choice([1, 2, 3, 8, 24, 64, 100], 3).tolist()
    groups = ins if ins == outs else 1
    weight = np.ones((outs, ins // groups, *rng.choice([1, 3, 3, 5, 7, 11], 2)))
    stride = rng.integers(1, 3)
    param = conv2d.Param(weight, stride=stride, padding="same", groups=groups, layout=layout)
    conv2d.plan([{"N": 1, "C": ins}.get(axis, side) for axis in layout], "float32", param)
for name in "enet", "googlenet":
    net.compile(getattr(net.zoo, name)()).memory()
print("numba" in sys.modules)
"""
    assert python(program, **place) == "False"


def test_nothing_is_writable_but_the_temporary_folder(device, python, tmp_path):
    """Under a file, which not even root can write into."""
    (home := tmp_path / "home").write_text("")
    unset = "OPKERNELS_CACHE_DIR", "XDG_CACHE_HOME", "POCL_CACHE_DIR", "CUPY_CACHE_DIR"
    program = f"import os\nfor name in {unset}: os.environ.pop(name, None)\n"
    program += "import pyopencl" * (device == "opencl") + GRAY.format(device=device)
    places = {"HOME": str(home), "TMPDIR": str(tmp_path)}
    assert python(program, **places).startswith("7 ")
    assert python(program, **places) == "7 False"


class Terminal:
    def __init__(self, real=True):
        self.text, self.isatty = "", lambda: real

    def write(self, text):
        self.text += text

    def flush(self):
        pass


@pytest.mark.parametrize(("real", "setting"), [(True, ""), (True, "0"), (False, "")])
def test_a_long_compile_shows_on_a_terminal_alone(monkeypatch, tmp_path, real, setting):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal(real))
    monkeypatch.setattr(progress, "PATIENCE", 0.01)
    monkeypatch.setenv("OPKERNELS_PROGRESS", setting)
    monkeypatch.setenv("OPKERNELS_CACHE_DIR", str(tmp_path))
    cache.compiled("slow", 1, lambda: time.sleep(0.5) or b"")
    if real and not setting:
        *_, shown, wiped, end = terminal.text.split("\r")
        assert shown.startswith("opkernels: compiling slow")
        assert (wiped, end) == (" " * len(shown), "")
    else:
        assert terminal.text == ""
