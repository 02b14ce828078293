"""A device that cannot work is not listed, and the error says what is too old."""

from types import SimpleNamespace

import numpy as np
import pytest

import opkernels
from opkernels._backends.cuda import compiler
from opkernels._backends.cuda import requirements as cuda
from opkernels._backends.opencl import requirements as opencl
from opkernels._runtime import discovery
from opkernels.cli import devices

KNOWN = [50, 61, 70, 75, 80, 86, 89, 90]  # to NVRTC 12.4


@pytest.mark.parametrize(
    ("capability", "nvrtc", "driver", "words"),
    [
        (61, (12, 4), 12040, "the card is too old: it has compute capability 6.1"),
        (70, (13, 0), 13000, "the kernels need 7.5 (Turing) or later"),
        (120, (12, 4), 12080, "12.8 or later: pip install --upgrade nvidia-cuda-nvrtc-cu12"),
        (150, (13, 0), 14000, "NVRTC 13.0 is too old for compute capability 15.0"),
        (90, (11, 8), 12040, "needs NVRTC 12.0 or later"),
        (90, (13, 0), 12040, "the driver is too old: it runs CUDA 12.4"),
    ],
)
def test_cards(capability, nvrtc, driver, words):
    assert words in cuda.refusal(capability, nvrtc, KNOWN, driver)
    assert cuda.refusal(75, (12, 9), KNOWN, 12000) is None


def test_nvrtc_lists_its_capabilities():
    pytest.importorskip("cuda.bindings")
    assert {75, 80, 90} <= set(compiler.capabilities())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"compiler_available": False}, "no compiler"),
        ({"version": "OpenCL 1.0 x"}, "OpenCL C 1.0"),
        ({"opencl_c_version": "OpenCL C 1.1 "}, "OpenCL C 1.1, and the kernels need 1.2"),
        ({"profile": "EMBEDDED_PROFILE"}, "64-bit integers"),
        ({"endian_little": False}, "byte order"),
    ],
)
def test_opencl_devices(change, words):
    sound = {
        "compiler_available": True, "version": "OpenCL 3.0 x", "opencl_c_version": "OpenCL C 1.2",
        "profile": "FULL_PROFILE", "extensions": "", "endian_little": True,
    }  # fmt: skip
    assert opencl.refusal(SimpleNamespace(**sound)) is None
    assert words in opencl.refusal(SimpleNamespace(**sound | change))


@pytest.mark.parametrize("device", ["opencl", "cuda"], indirect=True)
def test_such_a_device_is_left_out_and_explained(device, monkeypatch, capsys):
    found, array = discovery.find(device), opkernels.to_device(np.ones(1), device)
    monkeypatch.setattr(found, "refusal", "it is too old")
    assert found.name not in opkernels.devices()
    for call in lambda: opkernels.synchronize(found.name), lambda: opkernels.to_host(array):
        with pytest.raises(opkernels.DeviceError, match="cannot be used: it is too old"):
            call()
    devices.run(None)
    assert "cannot be used: it is too old" in capsys.readouterr().out


def test_a_cpu_whose_driver_builds_nothing_is_refused(opencl, monkeypatch):
    """The PoCL on PyPI lists a Zen 5, and then fails every build with an unknown target."""
    backend, found = discovery.backend(opencl), discovery.find(opencl)
    if not found.is_cpu:
        pytest.skip("only a CPU's driver is tried")
    monkeypatch.setattr(backend, "_TRIAL", "#error unknown target CPU")
    with pytest.raises(opkernels.DeviceError, match=r"unknown target CPU.*the system's PoCL"):
        backend.OpenClDevice(0, found.handle).checked()
