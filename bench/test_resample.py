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
    f"{method}{' antialias' * antialias} {dtype}{' gray' * (channels == 1)} {a[0]} to {b[0]}": (
        (*a, channels),
        resize.Param(b, method=method, antialias=antialias),
        dtype,
    )
    for method, antialias, channels, dtype in [
        *((m, False, 3, "uint8") for m in OPENCV),
        ("linear", True, 3, "uint8"),
        ("linear", False, 1, "uint8"),
        ("area", False, 1, "uint8"),
        ("linear", False, 3, "uint16"),
        ("linear", False, 3, "float32"),
        ("cubic", False, 3, "float32"),
    ]
    for a, b in [(HD, INPUT), (HD, (540, 960)), (HD, (720, 1280)), ((480, 854), HD)]
    if a == HD or not (antialias or method == "area")
}
FRAMES = {
    "NV12 1080p to 224": ("NV12", (1620, 1920, 1), INPUT, "uint8"),
    "NV12 1080p to 640": ("NV12", (1620, 1920, 1), (640, 640), "uint8"),
    "NV12 4K to 224": ("NV12", (3240, 3840, 1), INPUT, "uint8"),
    "YUY2 1080p to 224": ("YUY2", (*HD, 2), INPUT, "uint8"),
    "BGR 1080p to 224": ("BGR", (*HD, 3), INPUT, "uint8"),
}
TURNS = {
    f"{name}, {turn}": (settings, *FRAMES[name])
    for name in ("NV12 1080p to 640", "BGR 1080p to 224")
    for turn, settings in {"rotated": {"rotate": 90}, "mirrored": {"mirror": True}}.items()
}
MEAN, STD = (123.675, 116.28, 103.53), 58.0


def pytest_generate_tests(metafunc):
    cases = {test_resize: RESIZES, test_preprocess: FRAMES, test_turned: TURNS}
    images.parametrize(metafunc, cases[metafunc.function], batches=[1])


def test_resize(record, device, batch, name, case):
    size, param, dtype = case
    src, wide_first = images.random((batch, *size), dtype), param.size[::-1]
    if param.antialias:
        pictures = list(map(Image.fromarray, src))
        peer = {
            "Pillow": lambda: [p.resize(wide_first, Image.Resampling.BILINEAR) for p in pictures]
        }
    else:
        pairs = [(a, np.empty((*param.size, size[2]), dtype)) for a in src]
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
        {"uint8": 1, "uint16": 16, "float32": 1e-3}[dtype],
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


def test_turned(record, device, batch, name, case):
    settings, source, shape, size, dtype = case
    src = images.random((batch, *shape), dtype)
    turned, upright = (preprocess.Param(size, source=source, **each) for each in (settings, {}))
    variants = {
        "ours": lambda a, b: preprocess.op(a, turned, out=b),
        "our upright": lambda a, b: preprocess.op(a, upright, out=b),
    }
    times = images.measure(device, src, preprocess.op(src, turned, device), variants, {})
    kernel, pixels = preprocess.plan(src.shape, dtype, turned, device).kernel, batch * np.prod(size)
    peers = {"our upright": times["our upright"]}
    row = Row(
        device, f"turned, batch {batch}", name, kernel, pixels / 1e6, "Mpx/s", times["ours"], peers
    )
    there = opkernels.to_device(src, device)
    record(row, timing.finished(lambda: preprocess.op(there, turned), device))


def compare(record, operator, device, name, src, param, peer, tolerance, share):
    cv2.setNumThreads(opkernels.get_num_threads())
    dst, (call,) = operator.op(src, param, device), peer.values()
    assert (
        np.abs(dst.astype(np.float32) - np.reshape(call(), dst.shape)) <= tolerance
    ).mean() >= share
    times = images.measure(
        device, src, dst, {"ours": lambda a, b: operator.op(a, param, out=b)}, peer
    )
    row = Row(
        device=device,
        group=f"{operator.__name__.removeprefix('opkernels.')}, batch {len(src)}",
        name=name,
        kernel=operator.plan(src.shape, src.dtype, param, device).kernel,
        amount=len(dst) * param.size[0] * param.size[1] / 1e6,
        unit="Mpx/s",
        seconds=times["ours"],
        peers={name: times[name] for name in peer if name in times},
    )
    there = opkernels.to_device(src, device)
    record(row, timing.finished(lambda: operator.op(there, param), device))
