"""Time cvt_color, in GiB/s read and written. Every library writes into a preallocated result."""

import cv2
import numpy as np

import opkernels
from bench import images, libyuv, npp, timing
from bench.report import Row
from opkernels import cvt_color
from opkernels._core import dtypes
from opkernels._kernels.pixels.frame import Frame

# A conversion is a mode or two of FFmpeg's formats, and then a dtype unless that is the usual one.
GROUPS = {
    "YUV to RGB": [
        "YUV2RGB_NV12", "YUV2BGR_NV21", "YUV2RGB_I420", "YUV2BGR_YV12", "YUV2RGB_YUY2",
        "YUV2BGRA_NV12", "YUV2RGBA_I420", "YUV2BGRA_UYVY",
    ],
    "HSV, Lab and Bayer": [
        "BGR2HSV", "HSV2BGR", "BGR2HLS", "HLS2BGR", "BGR2Lab", "Lab2BGR", "BGR2Luv", "BGR2Oklab",
        "BGR2HSV float32", "BGR2Lab float32", "BayerBG2BGR", "BayerBG2BGR_EA", "BayerBG2GRAY",
        "BayerBG2BGR uint16",
    ],
    "other modes": [
        "YUV2GRAY_NV12", "YUV2RGB", "RGB2YUV", "RGB2YCrCb", "RGB2YUV_I420", "RGB2YUV_YUY2",
        "RGB2GRAY", "GRAY2RGB", "RGB2BGR", "RGB2RGBA", "RGBA2RGB", "BGR2XYZ", "BGR2BGR565",
        "BGR5652BGR", "RGBA2mRGBA", "mRGBA2RGBA", "RGB2GRAY uint16", "RGB2GRAY float32",
        "RGB2YUV float32",
    ],
    "video formats": [
        "YUV2RGB_P010", "yuv420p>rgb24", "nv12>bgra", "yuv420p10le>rgb24", "yuv420p10le>rgb48le",
        "yuv444p>rgb24", "rgb24>yuv420p", "rgb48le>p010le",
    ],
}  # fmt: skip
SIZES = {"small": (500, 512), "1080p": (1080, 1920), "4K": (2160, 3840)}


def cases():
    for group, conversions in GROUPS.items():
        for conversion in conversions:
            name, _, dtype = conversion.partition(" ")
            source, _, target = name.partition(">")
            param = (
                cvt_color.Param(source=source, target=target) if target else cvt_color.Param(name)
            )
            fmt = param._formats()[0]
            dtype = dtype or fmt.dtypes[0].name
            for label, size in SIZES.items():
                # A small 4:2:0 frame fills a buffer of 480×512.
                size = (320, 512) if label == "small" and fmt.y_shift else size
                yield f"{name.replace('>', ' to ')} {dtype} {label}", (group, param, size, dtype)


CASES = dict(cases())
CODES = {name.upper(): getattr(cv2, name) for name in dir(cv2) if name.startswith("COLOR_")}


def pytest_generate_tests(metafunc):
    images.parametrize(metafunc, CASES, batches=[1, 2])


def test_cvt_color(record, device, batch, name, case):
    group, param, size, dtype = case
    frame, mode = Frame(param._formats()[0], dtypes.of(dtype), batch, *size), param.mode
    src = images.random(frame.whole().shape, dtype)
    dst = cvt_color.op(src, param, device)
    corner = images.random(frame._replace(batch=1, height=8).whole().shape, dtype)
    ours, expected = (cvt_color.op(corner, param, each) for each in (device, "reference"))
    assert np.abs(ours - expected.astype(np.float32)).max() <= 1e-4 * (dtype == "float32")

    variants, on_host = {"ours": lambda a, b: cvt_color.op(a, param, out=b)}, {}
    pairs = list(zip(src.copy(), theirs := np.zeros_like(dst), strict=True))
    if (code := CODES.get(f"COLOR_{mode}")) is not None:
        cv2.setNumThreads(opkernels.get_num_threads())
        on_host["OpenCV"] = lambda: [cv2.cvtColor(a, code, b) for a, b in pairs]
    if mode in libyuv.FUNCTIONS and libyuv.library():
        on_host["libyuv"] = libyuv.converter(mode, pairs)
    for call in () if timing.is_gpu(device) else on_host.values():
        call()
        # The tests compare closely. This only shows that the peer does the same job.
        assert np.abs(theirs.astype(np.float32) - dst).mean() < 2
    if device.startswith("cuda") and mode in npp.FUNCTIONS and npp.library():
        variants["NPP"] = npp.converter(mode)
        a, b = opkernels.to_device(src[:1], device), opkernels.to_device(dst[:1], device)
        variants["NPP"](a, b)
        assert (
            np.abs(b.get().astype(int) - npp.expected(mode, frame._replace(batch=1), src[:1])).max()
            <= 2
        )

    times = images.measure(device, src, dst, variants, on_host)
    amount, ours, copy = (src.nbytes + dst.nbytes) / 2**30, times.pop("ours"), times.pop("copy")
    row = Row(
        device=device,
        group=f"{group}, batch {batch}",
        name=name,
        kernel=cvt_color.plan(src.shape, dtype, param, device).kernel,
        amount=amount,
        unit="GiB/s",
        seconds=ours,
        peers=times,
        roof=amount / copy,
    )
    there = opkernels.to_device(src, device)
    record(row, timing.finished(lambda: cvt_color.op(there, param), device))
