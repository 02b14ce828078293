"""Time resize and preprocess, in millions of output pixels a second."""

import cv2
import numpy as np
from PIL import Image

import opkernels
from bench import images, timing
from bench.report import Row
from opkernels import preprocess, resize

HD, INPUT = (1080, 1920), (224, 224)
OPENCV = {
    "nearest": cv2.INTER_NEAREST_EXACT,
    "linear": cv2.INTER_LINEAR,
    "cubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
}
RESIZES = {
    f"{method}{' antialias' * antialias} {dtype} {a[0]} to {b[0]}": (
        a,
        resize.Param(b, method=method, antialias=antialias),
        dtype,
    )
    for method, antialias, dtype in [
        *((m, False, "uint8") for m in OPENCV),
        ("linear", True, "uint8"),
        ("linear", False, "float32"),
    ]
    for a, b in [(HD, INPUT), (HD, (720, 1280)), ((480, 854), HD)]
    if a == HD or not (antialias or method == "area")
}
FRAMES = {
    "NV12 1080p to 224": ("NV12", (1620, 1920, 1), INPUT, "uint8"),
    "NV12 1080p to 640": ("NV12", (1620, 1920, 1), (640, 640), "uint8"),
    "NV12 4K to 224": ("NV12", (3240, 3840, 1), INPUT, "uint8"),
    "YUY2 1080p to 224": ("YUY2", (*HD, 2), INPUT, "uint8"),
    "BGR 1080p to 224": ("BGR", (*HD, 3), INPUT, "uint8"),
}
MEAN, STD = (123.675, 116.28, 103.53), 58.0


def pytest_generate_tests(metafunc):
    images.parametrize(
        metafunc, RESIZES if metafunc.function is test_resize else FRAMES, batches=[1]
    )


def test_resize(record, device, batch, name, case):
    size, param, dtype = case
    src, wide_first = images.random((batch, *size, 3), dtype), param.size[::-1]
    if param.antialias:
        pictures = list(map(Image.fromarray, src))
        peer = {
            "Pillow": lambda: [p.resize(wide_first, Image.Resampling.BILINEAR) for p in pictures]
        }
    else:
        pairs = [(a, np.empty((*param.size, 3), dtype)) for a in src]
        peer = {
            "OpenCV": lambda: [
                cv2.resize(a, wide_first, b, 0, 0, OPENCV[param.method]) for a, b in pairs
            ]
        }
    # OpenCV's nearest neighbours are off by a pixel here and there.
    compare(
        record,
        resize,
        device,
        name,
        src,
        param,
        peer,
        1 if dtype == "uint8" else 1e-3,
        0.9 if param.method == "nearest" else 1,
    )


def test_preprocess(record, device, batch, name, case):
    source, shape, size, dtype = case
    src, param = (
        images.random((batch, *shape), dtype),
        preprocess.Param(size, source=source, mean=MEAN, std=STD),
    )

    def opencv(frame):
        bgr = (
            frame
            if source == "BGR"
            else cv2.cvtColor(frame, getattr(cv2, f"COLOR_YUV2BGR_{source}"), scratch)
        )
        return cv2.dnn.blobFromImage(bgr, 1 / STD, size, MEAN, swapRB=True)[0]

    scratch = np.empty((shape[0] * 2 // 3 if source == "NV12" else shape[0], shape[1], 3), np.uint8)
    compare(
        record,
        preprocess,
        device,
        name,
        src,
        param,
        {"OpenCV": lambda: list(map(opencv, src))},
        1.001 / STD,
        1,
    )


def compare(record, operator, device, name, src, param, peer, tolerance, share):
    cv2.setNumThreads(opkernels.get_num_threads())
    dst, (call,) = operator.op(src, param, device), peer.values()
    assert (np.abs(dst.astype(np.float32) - np.array(call())) <= tolerance).mean() >= share
    times = images.measure(
        device, src, dst, {"ours": lambda a, b: operator.op(a, param, out=b)}, peer
    )
    row = Row(
        device=device,
        group=f"{operator.__name__.removeprefix('opkernels.')}, batch {len(src)}",
        name=name,
        kernel=operator.plan(src.shape, src.dtype, param, device).kernel,
        amount=dst.size / 3e6,
        unit="Mpx/s",
        seconds=times["ours"],
        peers={name: times[name] for name in peer if name in times},
    )
    there = opkernels.to_device(src, device)
    record(row, timing.finished(lambda: operator.op(there, param), device))
