"""Time one large filter on one large image, in Mpx/s, against SciPy and OpenCV or against CuPy."""

import functools

import cv2
import numpy as np
import pytest
import scipy.fft
import scipy.signal
import skimage.data

import opkernels
from bench import images, timing
from bench.report import Row
from opkernels import conv2d, conv_direct
from opkernels._kernels.conv.param import GuardedParam

PHOTOGRAPHS = ("camera", "coffee", "chelsea", "astronaut")  # An eighth of the last is black.

CASES = {
    f"{side}×{side} by {taps}×{taps}": (side, taps, "float32")
    for side in (2048, 4096)
    for taps in (3, 7, 15, 31, 63)
}


def pytest_generate_tests(metafunc):
    images.parametrize(metafunc, CASES, batches=[1])


def on_cpu(x, weight):
    cv2.setNumThreads(opkernels.get_num_threads())

    def with_scipy():
        with scipy.fft.set_workers(opkernels.get_num_threads()):
            return [scipy.signal.fftconvolve(image, weight[::-1, ::-1], "same") for (image,) in x]

    def with_opencv():
        return [cv2.filter2D(image, -1, weight, borderType=cv2.BORDER_CONSTANT) for (image,) in x]

    return {"SciPy": with_scipy, "OpenCV": with_opencv}


def on_cuda(x, weight):
    import cupyx.scipy.signal

    src, flipped = (opkernels.to_device(a, "cuda") for a in (x, weight[::-1, ::-1]))
    convolve = cupyx.scipy.signal.fftconvolve
    return {"CuPy": lambda: [convolve(image, flipped, "same") for (image,) in src]}


def test_filter(record, device, batch, name, case):
    (side, taps, dtype), rng = case, np.random.default_rng(0)
    x, weight = (rng.standard_normal(s, dtype) for s in ((batch, 1, side, side), (taps, taps)))
    param, src = conv2d.Param(weight[None, None], padding="same"), opkernels.to_device(x, device)
    on_gpu, peers = timing.is_gpu(device), {}
    if device.startswith("cuda") or not on_gpu:
        peers = (on_cuda if on_gpu else on_cpu)(x, weight)
    result = opkernels.to_host(conv2d.op(src, param))[:, 0]
    for peer, call in peers.items():
        theirs = list(map(opkernels.to_host, call()))
        assert np.linalg.norm(result - theirs) < 1e-5 * np.linalg.norm(result), peer

    out = None if device == "cpu" else conv_direct.op(src, param)
    calls = {"ours": lambda: conv2d.op(src, param, out=out)} | peers
    if out is not None:
        assert np.linalg.norm(result - opkernels.to_host(out)[:, 0]) < 1e-5 * np.linalg.norm(result)
        calls["our direct"] = lambda: conv_direct.op(src, param, out=out)
    repeats = 5 if on_gpu else 1  # Repeats let the host run ahead of the GPU.
    times = timing.race(
        {name: timing.finished(call, device, repeats) for name, call in calls.items()}
    )
    times = {name: seconds / repeats for name, seconds in times.items()}
    row = Row(
        device=device,
        group=f"{side}×{side}, batch {batch}",
        name=f"{taps}×{taps}",
        kernel=conv2d.plan(x.shape, dtype, param, device).kernel,
        amount=x.size / 1e6,
        unit="Mpx/s",
        seconds=times.pop("ours"),
        peers=times,
    )
    record(row, timing.finished(calls["ours"], device))


@pytest.mark.parametrize("kind", ["Gaussian", "random"])
@pytest.mark.parametrize("photo", PHOTOGRAPHS)
def test_photograph(record, device, batch, name, case, photo, kind):
    """Time the guarded filter that `functional` runs, beside the same with FFT by name."""
    (side, taps, _), rng = case, np.random.default_rng(0)
    if taps < 15:
        pytest.skip("small filters are summed directly")
    bell = cv2.getGaussianKernel(taps, taps / 6)
    weight = bell * bell.T if kind == "Gaussian" else rng.standard_normal((taps, taps))
    gray = cv2.resize(np.atleast_3d(getattr(skimage.data, photo)())[..., :1], (side, side))
    x = opkernels.to_device(np.tile(np.float32(gray), (batch, 1, 1, 1)), device)
    plans = {
        label: conv2d.plan(x.shape, "f", maker(weight[None, None], padding="same"), device)
        for label, maker in (("ours", GuardedParam), ("our FFT", conv2d.Param))
    }
    out, repeats = plans["ours"](x), 5 if timing.is_gpu(device) else 1
    result, plain = (opkernels.to_host(y) for y in (out, plans["our FFT"](x)))
    assert np.linalg.norm(result - plain) < 1e-5 * np.linalg.norm(result)
    calls = {
        label: timing.finished(functools.partial(plan, x, out=out), device, repeats)
        for label, plan in plans.items()
    }
    times = {label: seconds / repeats for label, seconds in timing.race(calls).items()}
    group, label = f"{side}×{side}, {kind}", f"{taps}×{taps} on {photo}"
    ours, amount = times.pop("ours"), x.size / 1e6
    row = Row(device, group, label, plans["ours"].kernel, amount, "Mpx/s", ours, times)
    record(row, calls["ours"])
