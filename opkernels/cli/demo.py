"""Find the edges in a photograph, on every device.

The photograph becomes an NV12 camera frame. Each device converts that to RGB and convolves it with
a bank of edge filters. Both results are checked against the reference, and timed.
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import opkernels
from opkernels import conv2d, cvt_color
from opkernels._kernels.conv.accuracy import assert_conv_close
from opkernels._runtime import discovery
from opkernels.cli import files

DIRECTIONS = 8
MAX_PIXELS = 1920 * 1080  # The reference implementation is slow on larger pictures.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photo", nargs="?", type=Path, metavar="PHOTO", help="default: a test card")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("opkernels-demo.png"), help="default: %(default)s"
    )
    parser.add_argument("--device", action="append", help="only this device; may be repeated")


def run(options: argparse.Namespace) -> int:
    if not files.picture_format(options.output):
        raise ValueError(f"the output must be a picture, such as edges.png, not {options.output}")
    files.check_distinct([options.output], [options.photo] if options.photo else [])
    devices = [discovery.find(name) for name in options.device or opkernels.devices()[:-1]]
    photo = _resized_for_nv12(files.read_picture(options.photo) if options.photo else _test_card())
    frame = cvt_color.op(photo, cvt_color.Param("RGB2YUV_NV12"), "reference")
    decode, edges = cvt_color.Param("YUV2RGB_NV12"), _edge_filters()
    rgb = cvt_color.op(frame, decode, "reference")
    images = rgb[None].astype(np.float32)
    print(f"{options.photo or 'A test card'} as a {photo.shape[1]}x{photo.shape[0]} NV12 frame.")
    print("The first run on a device compiles its kernels, which takes some seconds.\n")

    failures = 0
    for device in devices:
        print(f"{device.name}: {device.description}", flush=True)
        decoded, seconds = _timed(cvt_color.op, frame, decode, device.name)
        same = np.array_equal(decoded, rgb)
        verdict = "same bytes as" if same else "DIFFERS from"
        print(f"  NV12 to RGB      {seconds * 1e3:8.3f} ms  {verdict} the reference")
        strengths, seconds = _timed(conv2d.op, images, edges, device.name)
        try:
            kernel = conv2d.plan(images.shape, images.dtype, edges, device.name).kernel
            off = assert_conv_close(strengths, images, edges, cancelling=True, kernel=kernel)
            verdict = f"relative error {off:.1e}"
        except AssertionError as error:
            verdict, same = f"DIFFERS from the reference: {error}", False
        print(f"  {DIRECTIONS} edge filters   {seconds * 1e3:8.3f} ms  {verdict}", flush=True)
        failures += not same
    files.write_picture(options.output, np.hstack([decoded, _coloured(strengths[0])]))
    print(f"\nWrote {options.output}: the frame, and its edges coloured by direction.")
    return int(failures > 0)


def _timed(
    op: Callable[..., object], host: np.ndarray, param: object, device: str
) -> tuple[np.ndarray, float]:
    """Return the result, and the best time in seconds of a call on device-resident arrays."""
    src = opkernels.to_device(host, device)
    out, best = op(src, param, device), math.inf
    for _ in range(10):
        start = time.perf_counter()
        op(src, param, device, out=out)
        opkernels.synchronize(device)
        best = min(best, time.perf_counter() - start)
    return opkernels.to_host(out), best


def _resized_for_nv12(photo: np.ndarray) -> np.ndarray:
    """Subsample a very large photograph, and pad it to the even sides that one NV12 array needs."""
    step = math.ceil(math.sqrt(photo.shape[0] * photo.shape[1] / MAX_PIXELS))
    photo = photo[::step, ::step]
    return np.pad(photo, ((0, photo.shape[0] % 2), (0, photo.shape[1] % 2), (0, 0)), "edge")


def _test_card() -> np.ndarray:
    """Draw colour bars above a grey ramp, with rings in the middle."""
    y, x = np.mgrid[:480, :640]
    bars = 191 * ((7 - x[..., None] // 80) >> np.array([1, 2, 0]) & 1)
    card = np.where(y[..., None] < 360, bars, x[..., None] * 255 // 639)
    radius = np.hypot(x - 320, y - 240)[..., None]
    return np.where(radius < 160, 255 * (radius // 32 % 2), card).astype(np.uint8)


def _edge_filters() -> conv2d.Param:
    """Return a bank of 5×5 derivative-of-Gaussian filters, one for each direction."""
    y, x = np.mgrid[-2:3, -2:3]
    angles = np.arange(DIRECTIONS)[:, None, None] * 2 * np.pi / DIRECTIONS
    bank = (x * np.cos(angles) + y * np.sin(angles)) * np.exp(-(x * x + y * y) / 2)
    weight = bank[:, None] * np.array([0.299, 0.587, 0.114])[:, None, None] / 2
    return conv2d.Param(weight.astype(np.float32), padding="same", activation="relu", layout="NHWC")


def _coloured(strengths: np.ndarray) -> np.ndarray:
    hues = strengths.argmax(-1)[..., None] / DIRECTIONS - np.arange(3) / 3
    colours = 0.6 + 0.4 * np.cos(2 * np.pi * hues)
    return np.clip(colours * strengths.max(-1, keepdims=True), 0, 255).astype(np.uint8)
