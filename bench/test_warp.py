"""Time warps, in millions of output pixels a second."""

import cv2
import numpy as np

import opkernels
from bench import images, npp, timing
from bench.report import Row
from opkernels import warp

METHODS = {"nearest": cv2.INTER_NEAREST, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}
SIZES = {"1080p": (1080, 1920), "4K": (2160, 3840)}
CASES = {
    f"{kind} {method} {dtype}x{channels} {name}": (kind, method, channels, size, dtype)
    for kind, method, channels, dtype in [
        *(("affine", method, channels, "uint8") for method in METHODS for channels in (1, 3)),
        ("affine", "linear", 4, "uint8"), ("affine", "linear", 1, "uint16"),
        ("affine", "linear", 1, "float32"), ("affine", "linear", 3, "float32"),
        ("perspective", "linear", 3, "uint8"), ("map", "linear", 3, "uint8"),
        ("map", "linear", 1, "uint8"),
    ]
    for name, size in SIZES.items()
}  # fmt: skip


def pytest_generate_tests(metafunc):
    images.parametrize(metafunc, CASES, batches=[1])


def lens(height, width):
    """Return the maps of x and y that undo a barrel distortion."""
    camera = np.array([[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]])
    distortion = np.array([-0.3, 0.1, 0, 0])
    return cv2.initUndistortRectifyMap(
        camera, distortion, None, camera, (width, height), cv2.CV_32F
    )


def test_warp(record, device, batch, name, case):
    kind, method, channels, (height, width), dtype = case
    src = images.random((batch, height, width, channels), dtype)
    param, flag = warp.Param((height, width), method=method), METHODS[method]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), 15, 1.1)
    if kind == "perspective":
        matrix = np.vstack([matrix, [0.1 / width, -0.1 / height, 1]])
    maps = lens(height, width) if kind == "map" else ()
    there = tuple(opkernels.to_device(each, device) for each in maps)
    given = {"map": there} if maps else {"matrix": matrix}
    if device.startswith("cuda") and not maps:  # A CUDA graph cannot upload a matrix.
        given["matrix"] = opkernels.to_device(matrix, device)
    dst = warp.op(src, param, device, **given)

    def opencv(a, b):
        if maps:
            return cv2.remap(a, *maps, flag, b)
        call = cv2.warpAffine if kind == "affine" else cv2.warpPerspective
        return call(a, matrix, (width, height), b, flag)

    cv2.setNumThreads(opkernels.get_num_threads())
    pairs = list(zip(src.copy(), theirs := np.zeros_like(dst), strict=True))
    opencv(*pairs[0])
    tolerance = {"uint8": 1, "uint16": 64, "float32": 1e-3}[dtype]
    assert (np.abs(theirs[0].astype(np.float32) - dst[0]) <= tolerance).mean() > 0.99

    variants = {"ours": lambda a, b: warp.op(a, param, out=b, **given)}
    if device.startswith("cuda") and npp.library("nppig"):
        variants["NPP"] = npp.warper(method, matrix, there)
        a, b = (opkernels.to_device(each[:1], device) for each in (src, np.zeros_like(dst)))
        variants["NPP"](a, b)
        white = 1 if dtype == "float32" else np.iinfo(dtype).max
        assert (
            np.abs(b.get().astype(np.float32) - dst[:1]).mean() < white / 20
        )  # Its cubic differs.
    times = images.measure(
        device, src, dst, variants, {"OpenCV": lambda: [opencv(*p) for p in pairs]}
    )
    ours, _ = times.pop("ours"), times.pop("copy")
    kernel = warp.plan(src.shape, dtype, param, device).kernel
    row = Row(
        device, f"warp, batch {batch}", name, kernel, dst[..., 0].size / 1e6, "Mpx/s", ours, times
    )
    resident = opkernels.to_device(src, device)
    record(row, timing.finished(lambda: warp.op(resident, param, **given), device))
