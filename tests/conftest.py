import contextlib
import ctypes
import gc
import importlib
import mmap
import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import numpy as np
import pytest

import opkernels
from opkernels import conv2d, testing
from opkernels._backends.cpu import compiler
from opkernels._backends.cuda.traits import Traits
from opkernels._core.sources import Source
from opkernels._runtime import discovery

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
os.environ["OPKERNELS_TUNING"] = ""  # not the tuning of whoever runs the tests
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take 75% of a card's memory.
compiler.MAX_HELPERS = 0  # The tests' own workers already fill the cores.
DEVICES = ["cpu", "opencl", "cuda"]
# PoCL takes seconds over a build, so one kernel of each file and schedule stands for the others in
# float16 and uint8, unless OPKERNELS_TEST_ALL is set.
IN_EVERY_DTYPE = {
    "gemm_cpu_6x16", "gemm_gpu_32x32_by_128", "winograd_cpu_4x4_3x3", "winograd_gpu_2x2_3x3",
    "direct_cpu_7x8x1", "direct_gpu_2x1x4_by_64", "direct_cpu_depthwise_3s1_7x8",
    "direct_gpu_depthwise_2x4",
}  # fmt: skip


def pytest_collection_modifyitems(config, items):
    """Long tests go first, so that no worker is left alone with one at the end."""
    if not os.environ.get("OPKERNELS_TEST_ALL"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)
    items.sort(key=lambda item: item.get_closest_marker("long") is None)
    # Compiling makes garbage fast, and each collection would go through all that was imported.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skipped_without_pytorch((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skipped_without_pytorch((yield), item.path)


def _skipped_without_pytorch(report, path):
    """The `test` extra leaves out PyTorch, which is several gigabytes. Only CI must have it."""
    text = f"{report.longrepr} {report.sections}" if report.failed else ""
    if "No module named 'torch'" in text and not os.environ.get("CI"):
        report.outcome, report.longrepr = "skipped", (str(path), 0, "needs PyTorch")
    return report


def is_quick(item):
    """A `sample` thins out the cases of the two devices that take seconds over each build."""
    if item.get_closest_marker("exhaustive"):
        return False
    if sample := item.get_closest_marker("sample"):
        given = item.callspec.params
        device = given.get("device") or given.get("any_device")
        wanted = sample.kwargs.get(device)
        return wanted is None or all(given[name] in values for name, values in wanted.items())
    return True


def require(name):
    try:
        opkernels.synchronize(name)
    except opkernels.DeviceError as error:
        if name == "opencl" and os.environ.get("CI"):
            pytest.fail(f"CI must run the OpenCL tests: {error}")
        pytest.skip(f"no {name} device")
    return name


@pytest.fixture(scope="session")
def peer():
    """Imports a library that a test compares with. Only CI must have them all."""
    return importlib.import_module if os.environ.get("CI") else pytest.importorskip


@pytest.fixture(params=DEVICES)
def device(request):
    return require(request.param)


@pytest.fixture(params=[*DEVICES, "reference"])
def any_device(request):
    return require(request.param)


@pytest.fixture
def opencl():
    return require("opencl")


@pytest.fixture
def cuda():
    return require("cuda")


@pytest.fixture
def pretend(cuda, monkeypatch):
    """Makes the card take the choices, and run the code, of a smaller or older one."""
    device, text = discovery.find(cuda), Source.text
    real = device.traits

    def change(**fields):
        traits = real._replace(**fields)
        if traits.capability > real.capability or traits.shared_bytes > real.shared_bytes:
            pytest.skip("needs a newer card")
        version = f"{traits.capability}0"
        monkeypatch.setattr(Traits, "architecture", real.architecture)
        monkeypatch.setattr(device, "_traits", traits)
        if traits.capability < real.capability:
            monkeypatch.setattr(device, "_functions", {})
            monkeypatch.setattr(Source, "text", lambda s: text(s).replace("__CUDA_ARCH__", version))

    return change


@pytest.fixture
def sampled():
    """Says whether the tests build a kernel for a dtype."""
    return lambda kernel, dtype: bool(
        kernel.device != "opencl"
        or dtype in ("float32", "float64")
        or kernel.name in IN_EVERY_DTYPE
        or os.environ.get("OPKERNELS_TEST_ALL")
    )


@pytest.fixture
def plans(sampled):
    """Gives a plan for each convolution kernel of a device that takes a problem.

    On a `heavy` one, an OpenCL device is spared the schedule that it is slow at. There, one tile of
    each class stands for the others, which all run under Oclgrind.
    """

    def each(x, param, device="cpu", prefix="", heavy=False):
        found, traits = {}, discovery.find(device).traits
        one_tile = device == "opencl" and not os.environ.get("OPKERNELS_TEST_ALL")
        for kernel in testing.kernels(device, "conv"):
            key = (type(kernel), kernel.schedule) if one_tile else kernel
            if heavy and device == "opencl" and kernel.on_gpu == traits.is_cpu:
                continue
            with contextlib.suppress(opkernels.UnsupportedError):
                if kernel.name.startswith(prefix) and sampled(kernel, x.dtype) and key not in found:
                    found[key] = conv2d.plan(x.shape, x.dtype, param, device, kernel=kernel.name)
        assert found
        return list(found.values())

    return each


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def photo_path():
    import skimage.data

    return Path(skimage.data.data_dir, "astronaut.png")


@pytest.fixture(scope="session")
def photo(photo_path):
    from PIL import Image

    return np.asarray(Image.open(photo_path))


@pytest.fixture(scope="session")
def models():
    """The folder of other people's models that docs/testing.md lists."""
    if not (folder := os.environ.get("OPKERNELS_TEST_MODELS")):
        pytest.skip("needs OPKERNELS_TEST_MODELS")
    return Path(folder)


@pytest.fixture
def threads():
    """`set_num_threads`, undone after the test."""
    before = opkernels.get_num_threads()
    yield opkernels.set_num_threads
    opkernels.set_num_threads(before)


@pytest.fixture
def python():
    """Runs a program in a new process, and gives what it printed."""

    def run(program, cwd=Path(opkernels.__file__).parents[1], timeout=300, **variables):
        done = subprocess.run(
            [sys.executable, "-c", program], env=os.environ | variables, cwd=cwd,
            capture_output=True, text=True, timeout=timeout, check=False,
        )  # fmt: skip
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture(params=["end", "start"])
def fenced(request):
    """Copies an array so that it ends, or starts, at a page that faults when touched."""
    if sys.platform == "win32":
        pytest.skip("needs mprotect")

    def place(array):
        page = mmap.PAGESIZE
        size = -(-array.nbytes // page) * page
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
        for at in (0, page + size):
            fence = ctypes.c_void_p(memory.ctypes.data + at)
            assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(page), 0) == 0
        start = page + (size - array.nbytes) * (request.param == "end")
        result = np.ndarray(array.shape, array.dtype, memory, start)
        result[...] = array
        return result

    return place


@pytest.fixture
def much_memory():
    if (
        sys.platform != "linux"
        or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 20 << 30
    ):
        pytest.skip("needs 20 GiB of memory")
