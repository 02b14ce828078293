"""Every kernel on this machine passes the checker, and the checker catches planted faults."""

import os

import hypothesis
import numpy as np
import pytest

import opkernels
from opkernels import conv2d, testing
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import reference
from opkernels._runtime import discovery, registry
from opkernels.testing import conv_sweep

ALL = bool(os.environ.get("OPKERNELS_TEST_ALL"))
LARGE_TILES = ("fft_cpu_16384", "fft_cpu_65536", "fft_gpu_8192")  # a case takes seconds
OPENCL = [k for k in registry.kernels() if (k.device, k.family) == ("opencl", "conv")]
FIRST_OF_ITS_KIND = {(type(k), k.schedule): k for k in reversed(OPENCL)}.values()


def explore(name, kernels):
    checker = testing.Checker()
    for kernel in kernels:
        examples = 100 if kernel.family == "conv" or "hopper" in kernel.name else 200
        share = 1 if ALL else {"cuda": 1, "cpu": 14, "opencl": 66}[kernel.device]
        checker.explore(kernel, name, examples // share)
    return checker


@pytest.mark.long
@pytest.mark.parametrize(
    ("device", "family"),
    [
        (device, family)
        for device, family in sorted({(k.device, k.family) for k in registry.kernels()})
        if device == "cpu" or (device == "opencl" and family != "conv")
    ],
    indirect=["device"],
)
def test_every_kernel(device, family):
    for name in (name for name in opkernels.devices() if name.startswith(device)):
        explore(name, testing.kernels(name, family)).assert_complete([name], family)


@pytest.mark.parametrize("kernel", [k for k in registry.kernels() if k.device == "cuda"], ids=str)
def test_every_cuda_kernel(cuda, kernel):
    """A test for each, since they are many."""
    if kernel not in testing.kernels(cuda):
        pytest.skip("it is for another card")
    explore(cuda, [kernel])


@pytest.mark.long
@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(k, marks=[pytest.mark.exhaustive] * (k not in FIRST_OF_ITS_KIND))
        for k in OPENCL
    ],
    ids=str,
)
def test_every_opencl_convolution(opencl, sampled, kernel):
    """Both schedules, on each device that has room for the kernel. CI's has room for all."""
    names = [
        n for n in opkernels.devices() if n.startswith(opencl) and kernel in testing.kernels(n)
    ]
    assert names or not os.environ.get("CI")
    if not names:
        pytest.skip("no device has room for it")

    @hypothesis.settings(
        max_examples=100 if ALL else 2 if kernel.name in LARGE_TILES else 3,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(testing.cases(kernel, names[0]).filter(lambda c: sampled(kernel, c.dtype)))
    def check(case):
        for name in names:
            testing.Checker().check(kernel, name, case)

    check()


def test_a_kernel_that_never_ran_is_a_failure():
    with pytest.raises(AssertionError, match=r"never checked: .*gemm_\w+ on cpu"):
        testing.Checker().assert_complete()


def test_bad_arguments():
    with pytest.raises(ValueError, match="at least one device"):
        testing.check_all([])
    with pytest.raises(ValueError, match=r"one of kernels\('reference'\)"):
        testing.Checker().explore(testing.kernels("cpu")[0], "reference")


class Faulty(reference.Reference):
    dtypes = ("float16", "float32", "float64")

    def __init__(self, fault):
        self.fault = fault

    def prepare(self, problem, param, device):
        right = super().prepare(problem, param, device)

        def bind(src, dst, workspace, residual):
            corner = dst[0, 0, 0, 0].copy()
            right.bind(src, dst, None, residual)()
            return lambda: self.fault(src, dst, workspace, corner)

        return Launch(bind, workspace=64)


def beyond(array):
    return np.lib.stride_tricks.as_strided(array, (array.size + 1,), (array.itemsize,))


def add(array, index, value):
    array[index] += value


FAULTS = {
    "a stray write": (
        lambda x, y, w, old: beyond(y).__setitem__(-1, 0),
        "stray bytes.* the result",
    ),
    "a long workspace": (
        lambda x, y, w, old: beyond(w).__setitem__(-1, 0),
        "stray bytes.* workspace",
    ),
    "a changed input": (lambda x, y, w, old: x.fill(0), "stray bytes.* an input"),
    "a stray read": (lambda x, y, w, old: add(y, 0, 0 * beyond(x)[-1]), "got nan"),
    "unset workspace": (lambda x, y, w, old: add(y, 0, 0 * w.view("f")[0]), "got nan"),
    "an unwritten element": (lambda x, y, w, old: y.__setitem__((0,) * 4, old), "1 of .* wrong"),
    "one bad corner": (lambda x, y, w, old: add(y, (0, 0, 0, 0), 3e-4), "1 of .* wrong"),
    "a small error everywhere": (lambda x, y, w, old: add(y, ..., y * 5e-6), "relative L2 error"),
    "unsteady bits": (lambda x, y, w, old: add(y, 0, 1e-6 * (w[0] == 255)), "different bits"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults_are_caught(rng, name):
    fault, message = FAULTS[name]
    case = testing.Case(
        conv2d.Param(rng.standard_normal((8, 4, 3, 3)), padding=1), (1, 4, 40, 40), "float32"
    )
    testing.Checker().check(Faulty(lambda *_: None), "reference", case)
    with pytest.raises(AssertionError, match=message):
        testing.Checker().check(Faulty(fault), "reference", case)


PLANTED = {
    "dilation": lambda p: p.x.dilation > 1 and p.x.taps > 1,
    "dilation of rows at stride 1": lambda p: p.y.dilation > p.x.dilation == p.y.stride == 1,
    "stride": lambda p: p.y.stride > 1 and p.y.out > 1,
    "unequal strides": lambda p: p.x.stride > p.y.stride,
    "groups": lambda p: p.groups > 1 and p.group_in > 1,
    "uneven padding": lambda p: p.y.before > p.y.after,
    "dilation with stride and groups": lambda p: min(p.x.dilation, p.x.stride, p.groups) > 1,
}


@pytest.mark.parametrize("name", PLANTED)
def test_exploring_tries_each_setting_of_a_kernel_that_states_no_needs(name):
    class Planted(Faulty):
        def refusal(self, p, traits):
            return None if (p.y.taps, p.x.taps) == (3, 3) else "it takes 3×3 filters"

        def prepare(self, problem, param, device):
            self.fault = lambda x, y, w, old: add(y, ..., PLANTED[name](problem))
            return super().prepare(problem, param, device)

    with pytest.raises(AssertionError, match="wrong") as caught:
        testing.Checker().explore(Planted(None), "reference", examples=12)
    assert caught.value.__notes__[0].startswith("Failing case")


def test_the_fixed_cases_reach_every_kernel_of_the_cpu():
    traits = discovery.find("cpu").traits
    for k in testing.kernels("cpu", "conv"):
        assert any(conv_sweep.cases(k, lambda c, k=k: not k.why_unsupported(c.problem, traits))), k


@pytest.mark.exhaustive
def test_exploring_finds_a_fault_at_a_tiles_edge():
    class BadLastTile(Faulty):
        tile = (4, 24, 4)

    def spoil(x, y, w, old):
        if 49 in y.shape:
            y[...] = 7

    with pytest.raises(AssertionError, match="wrong"):
        testing.Checker().explore(BadLastTile(spoil), "reference", examples=3000)
