"""Time cvt_color, in GiB/s read and written. Every library writes into a preallocated result."""

import time

import cv2
import numpy as np

import opkernels
from bench import images, npp, timing
from bench.report import Row
from opkernels import cvt_color
from opkernels._core import dtypes
from opkernels._kernels.pixels.frame import Frame
from opkernels.cvt_color.modes import MODES

DECODERS = [
    "YUV2RGB_NV12",
    "YUV2BGR_NV21",
    "YUV2RGB_I420",
    "YUV2BGR_YV12",
    "YUV2RGB_YUY2",
    "YUV2BGRA_NV12",
]
OTHERS = [
    "YUV2GRAY_NV12", "YUV2RGB", "RGB2YUV", "RGB2YCRCB", "RGB2YUV_I420", "RGB2YUV_YUY2", "RGB2GRAY",
    "GRAY2RGB", "RGB2BGR", "RGB2RGBA", "RGBA2RGB",
]  # fmt: skip
TYPED = [
    *((mode, "uint8") for mode in DECODERS + OTHERS),
    ("YUV2RGB_P010", "uint16"),
    ("RGB2GRAY", "float32"),
    ("RGB2YUV", "float32"),
]
# A small 4:2:0 frame fills a buffer of 480×512.
SIZES = {"small": (500, 512), "1080p": (1080, 1920), "4K": (2160, 3840)}
CASES = {
    f"{mode} {dtype} {name}": (
        mode,
        (320, 512) if name == "small" and MODES[mode][0].rows == 2 else size,
        dtype,
    )
    for mode, dtype in TYPED
    for name, size in SIZES.items()
}


def pytest_generate_tests(metafunc):
    images.parametrize(metafunc, CASES, batches=[1, 2])


def test_cvt_color(record, device, batch, name, case):
    mode, size, dtype = case
    frame, param = Frame(MODES[mode][0], dtypes.of(dtype), batch, *size), cvt_color.Param(mode)
    src = images.random(frame.whole().shape, dtype)
    start = time.perf_counter()
    expected = cvt_color.op(src[:1], param, "reference")
    naive = (time.perf_counter() - start) * batch
    dst = cvt_color.op(src, param, device)
    tolerance = 1e-6 if dtype == "float32" else 0
    assert np.abs(dst[:1].astype(np.float32) - expected).max() <= tolerance

    variants, on_host = {"ours": lambda a, b: cvt_color.op(a, param, out=b)}, {}
    if (code := getattr(cv2, f"COLOR_{mode}".replace("YCRCB", "YCrCb"), None)) is not None:
        cv2.setNumThreads(opkernels.get_num_threads())
        theirs = np.zeros_like(dst)
        pairs = list(zip(src.copy(), theirs, strict=True))

        def opencv():
            for a, b in pairs:
                cv2.cvtColor(a, code, b)

        opencv()
        assert np.abs(theirs.astype(np.float32) - dst).max() <= tolerance
        on_host["OpenCV"] = opencv
    if device.startswith("cuda") and mode in npp.FUNCTIONS and npp.library():
        variants["NPP"] = npp.converter(mode)
        a, b = opkernels.to_device(src[:1], device), opkernels.to_device(dst[:1], device)
        variants["NPP"](a, b)
        assert (
            np.abs(b.get().astype(int) - npp.expected(mode, frame._replace(batch=1), src[:1])).max()
            <= 2
        )

    times = images.measure(device, src, dst, variants, on_host)
    kind = "YUV to RGB" if mode in DECODERS else "other modes"
    amount, ours, copy = (src.nbytes + dst.nbytes) / 2**30, times.pop("ours"), times.pop("copy")
    row = Row(
        device=device,
        group=f"{kind}, batch {batch}",
        name=name,
        kernel=cvt_color.plan(src.shape, dtype, param, device).kernel,
        amount=amount,
        unit="GiB/s",
        seconds=ours,
        peers={**times, "our reference": naive},
        roof=amount / copy,
    )
    there = opkernels.to_device(src, device)
    record(row, timing.finished(lambda: cvt_color.op(there, param), device))
