"""One large image with one large kernel, beside SciPy and OpenCV, in megapixels a second."""

import cv2
import numpy as np
import scipy.fft
import scipy.signal

import opkernels
from bench import images, timing
from bench.report import Row
from opkernels import conv2d

CASES = {f"2048×2048 by {taps}×{taps}": (2048, taps, "float32") for taps in (3, 7, 15, 31, 63)}


def pytest_generate_tests(metafunc):
    images.parametrize(metafunc, CASES, batches=[1])


def test_filter(record, device, batch, name, case):
    (side, taps, dtype), rng = case, np.random.default_rng(0)
    x, weight = (rng.standard_normal(s, dtype) for s in ((batch, 1, side, side), (taps, taps)))
    param, flipped = conv2d.Param(weight[None, None], padding="same"), weight[::-1, ::-1]
    cv2.setNumThreads(opkernels.get_num_threads())

    def with_scipy():
        with scipy.fft.set_workers(opkernels.get_num_threads()):
            return [scipy.signal.fftconvolve(image, flipped, "same") for (image,) in x]

    def with_opencv():
        return [cv2.filter2D(image, -1, weight, borderType=cv2.BORDER_CONSTANT) for (image,) in x]

    src, peers = opkernels.to_device(x, device), {"SciPy": with_scipy, "OpenCV": with_opencv}
    ours = timing.finished(lambda: conv2d.op(src, param), device)
    result = opkernels.to_host(conv2d.op(src, param))[:, 0]
    for peer, call in peers.items():
        assert np.linalg.norm(result - call()) < 1e-5 * np.linalg.norm(result), peer
    times = timing.race({"ours": ours} | peers)
    row = Row(
        group=f"large kernels, {device}, batch {batch}",
        name=name,
        kernel=conv2d.plan(x.shape, dtype, param, device).kernel,
        amount=x.size / 1e6,
        unit="Mpx/s",
        seconds=times.pop("ours"),
        peers=times,
    )
    record(row, ours)
