import pytest

import opkernels


def test_importing_loads_no_device_library(python):
    program = """
import sys, opkernels.conv2d, opkernels.cvt_color, opkernels.resize, opkernels.preprocess
print({"numba", "llvmlite", "cupy", "cuda", "pyopencl", "torch", "hypothesis"} & set(sys.modules))
"""
    assert python(program) == "set()"


def test_an_absent_library_is_named_with_what_to_install(python):
    program = """
import sys, opkernels
sys.modules["cupy"] = sys.modules["pyopencl"] = None
print(opkernels.devices())
for name in ("cuda", "opencl:0"):
    try:
        opkernels.synchronize(name)
    except opkernels.DeviceError as error:
        print(error)
"""
    found, cuda, opencl = python(program).splitlines()
    assert found == "['cpu', 'reference']"
    assert 'pip install ".[cuda13]"' in cuda
    assert 'pip install ".[opencl]"' in opencl


@pytest.mark.parametrize("name", ["gpu", "cuda:", "opencl:-1", "CPU", "cpu:0", ""])
def test_unknown_names(name):
    with pytest.raises(ValueError, match='device must be "cpu"'):
        opkernels.synchronize(name)


def test_an_index_past_the_last_device(opencl):
    with pytest.raises(opkernels.DeviceError, match="this machine has opencl:0"):
        opkernels.synchronize("opencl:99")
