"""Time the filters of OpenCV and SciPy, in millions of samples a second, against their owners."""

import functools

import cv2
import numpy as np
import scipy.fft
import scipy.ndimage
import scipy.signal
import skimage.data

import opkernels
from bench import images, timing
from bench.report import Row
from opkernels import functional, ndimage, signal


def mean_of(*taps):
    weights = np.random.default_rng(0).random(taps, np.float32)
    return weights / weights.sum()


OPENCV = {
    **{f"GaussianBlur {n}×{n}": ("gaussian_blur", (n, n), 0) for n in (3, 5, 15)},
    "GaussianBlur 7×7, sigma 1.5": ("gaussian_blur", (7, 7), 1.5),
    **{f"blur {n}×{n}": ("blur", (n, n)) for n in (3, 5, 15, 101)},
    **{f"filter2D {n}×{n}": ("filter2d", -1, mean_of(n, n)) for n in (3, 7, 31)},
    "sepFilter2D 7×7": ("sep_filter2d", -1, mean_of(7), mean_of(7)),
}
PLANE, VOLUME = (4096, 4096), (256, 256, 256)
SCIPY = {
    "gaussian_filter, sigma 2, 256³": (ndimage, VOLUME, 2),
    "gaussian_filter, sigma 2, 4096²": (ndimage, PLANE, 2),
    "uniform_filter, 5, 4096²": (ndimage, PLANE, 5),
    "uniform_filter, 101, 4096²": (ndimage, PLANE, 101),
    "sobel, 4096²": (ndimage, PLANE),
    "correlate, 5×5, 4096²": (ndimage, PLANE, mean_of(5, 5)),
    "correlate, 3×3×3, 256³": (ndimage, VOLUME, mean_of(3, 3, 3)),
    "correlate1d, 31 down a column, 4096²": (ndimage, PLANE, mean_of(31), 0),
    "correlate1d, 31 along a row, 4096²": (ndimage, PLANE, mean_of(31), 1),
    "fftconvolve, 31×31×31, 256³": (signal, VOLUME, mean_of(31, 31, 31), "same"),
    "oaconvolve, 4096 taps, 2²⁴ samples": (signal, (1 << 24,), mean_of(4096), "same"),
}
CASES = {
    f"{name}, {dtype}x{channels}": ("OpenCV", call, channels, dtype)
    for name, call in OPENCV.items()
    for dtype, channels in [("uint8", 3), ("uint8", 1), ("float32", 3)]
} | {name: ("SciPy", call, 1, "float32") for name, call in SCIPY.items()}


def pytest_generate_tests(metafunc):
    images.parametrize(metafunc, CASES, batches=[1])


def like_opencv(name, call, channels, dtype):
    photo = cv2.resize(skimage.data.astronaut(), (1920, 1080))[..., :channels].astype(dtype)
    cv2.setNumThreads(opkernels.get_num_threads())
    functions = getattr(functional, call[0]), getattr(cv2, name.split()[0])
    return photo, "OpenCV", *(functools.partial(each, photo, *call[1:]) for each in functions)


def like_scipy(name, call, device):
    (ours, shape, *arguments), owner, peer = call, scipy, "SciPy"
    x = opkernels.to_device(np.random.default_rng(0).random(shape, np.float32), device)
    there = [opkernels.to_device(a, device) if np.ndim(a) else a for a in arguments]
    if device.startswith("cuda"):
        import cupyx.scipy.ndimage
        import cupyx.scipy.signal

        owner, peer = cupyx.scipy, "CuPy"
    function, module = name.partition(",")[0], getattr(owner, ours.__name__.partition(".")[2])

    def theirs():
        with scipy.fft.set_workers(opkernels.get_num_threads()):
            return getattr(module, function)(x, *there)

    return x, peer, functools.partial(getattr(ours, function), x, *arguments), theirs


def test_filter(record, device, batch, name, case):
    owner, call, channels, dtype = case
    if owner == "OpenCV" and device != "cpu":
        return
    if owner == "OpenCV":
        x, peer, ours, theirs = like_opencv(name, call, channels, dtype)
    else:
        x, peer, ours, theirs = like_scipy(name, call, device)
    results = [opkernels.to_host(each()).astype(np.float32) for each in (ours, theirs)]
    assert np.abs(np.subtract(*results)).max() <= (1 if dtype == "uint8" else 1e-3)
    repeats = 5 if timing.is_gpu(device) else 1  # Repeats let the host run ahead of the GPU.
    calls = {"ours": ours, peer: theirs}
    times = timing.race({k: timing.finished(each, device, repeats) for k, each in calls.items()})
    seconds, peers = times["ours"] / repeats, {peer: times[peer] / repeats}
    group = "OpenCV's, on 1080p" if owner == "OpenCV" else "SciPy's, in float32"
    record(Row(device, group, name, "", x.size / 1e6, "M/s", seconds, peers), ours)
