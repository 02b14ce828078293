"""Named matrices and ranges against the standards' formulas, written out here in float64."""

import numpy as np
import pytest

from opkernels import cvt_color

LUMA = {
    "bt601": (0.299, 0.587, 0.114),
    "bt709": (0.2126, 0.7152, 0.0722),
    "bt2020": (0.2627, 0.678, 0.0593),
}
STANDARDS = [(matrix, range_) for matrix in LUMA for range_ in ("limited", "full")]


def levels(range_, bits=8):
    """Black, the span of luma, and that of chroma."""
    step = 2 ** (bits - 8)
    return (
        (16 * step, 219 * step, 224 * step)
        if range_ == "limited"
        else (0, 2**bits - 1, 2**bits - 1)
    )


def decode(y, u, v, matrix, range_, bits=8):
    (kr, kg, kb), (black, luma, chroma) = LUMA[matrix], levels(range_, bits)
    y = np.maximum(y.astype(float) - black, 0) / luma
    pb, pr = ((c.astype(float) - 2 ** (bits - 1)) / chroma for c in (u, v))
    r, b = y + 2 * (1 - kr) * pr, y + 2 * (1 - kb) * pb
    return np.clip(np.stack([r, (y - kr * r - kb * b) / kg, b], -1), 0, 1)


def encode(rgb, matrix, range_):
    (kr, kg, kb), (black, luma, chroma) = LUMA[matrix], levels(range_)
    r, g, b = np.moveaxis(rgb, -1, 0)
    y = kr * r + kg * g + kb * b
    return np.stack(
        [
            black + luma * y,
            128 + chroma * (b - y) / (2 - 2 * kb),
            128 + chroma * (r - y) / (2 - 2 * kr),
        ],
        -1,
    )


def run(mode, src, device, matrix, range_, **out):
    return cvt_color.op(src, cvt_color.Param(mode, matrix=matrix, range=range_), device, **out)


@pytest.mark.sample(cpu={"matrix": ["bt709"]}, opencl={"matrix": ["bt709"], "range_": ["full"]})
@pytest.mark.parametrize(("matrix", "range_"), STANDARDS)
def test_all_triples_decode_within_1_and_alike_on_every_device(device, matrix, range_):
    """An image for each Y, with U down it and V across."""
    u, v = np.indices((256, 256), np.uint8)
    y = np.arange(256, dtype=np.uint8).reshape(64, 1, 2, 1, 2)
    luma = np.broadcast_to(y, (64, 256, 2, 256, 2)).reshape(64, 512, 512, 1)
    planes = luma, np.broadcast_to(np.stack([u, v], -1), (64, 256, 256, 2))
    rgb = run("YUV2RGB_NV12", planes, device, matrix, range_)
    if device != "cpu":
        assert np.array_equal(rgb, run("YUV2RGB_NV12", planes, "cpu", matrix, range_))
        return
    for value, image in enumerate(
        rgb.reshape(64, 256, 2, 256, 2, 3).transpose(0, 2, 4, 1, 3, 5).reshape(256, 256, 256, 3)
    ):
        assert (
            np.abs(image - 255 * decode(np.full_like(u, value), u, v, matrix, range_)).max() < 0.501
        )


@pytest.mark.parametrize(("matrix", "range_"), STANDARDS)
def test_the_other_conversions(rng, matrix, range_):
    rgb = rng.integers(0, 256, (64, 64, 3), np.uint8)
    exact = np.clip(encode(rgb / 255, matrix, range_), 0, 255)

    def check(mode, src, expected, tolerance=0.52):
        assert np.abs(run(mode, src, "reference", matrix, range_) - expected).max() < tolerance

    check("RGB2YUV", rgb, exact)
    check("BGR2YCrCb", rgb[..., ::-1], exact[..., [0, 2, 1]])
    check("RGB2GRAY", rgb, exact[..., 0])
    check("RGB2YUV_NV12", rgb, np.concatenate([exact[..., 0], exact[::2, ::2, 1:].reshape(32, 64)]))
    pairs = exact[..., 1:].reshape(64, 32, 2, 2).mean(2).reshape(64, 64)
    check("RGB2YUV_YUY2", rgb, np.stack([exact[..., 0], pairs], -1), 0.77)
    check("YUV2RGB", rgb, 255 * decode(*np.moveaxis(rgb, -1, 0), matrix, range_))
    floats = (rgb / 255).astype(np.float32)
    yuv = (encode(rgb / 255, matrix, range_) - (0, 0.5, 0.5)) / 255
    check("RGB2YUV", floats, yuv, 1e-6)
    check("YUV2RGB", yuv.astype(np.float32), floats, 1e-6)


@pytest.mark.sample(cpu={"mode": ["RGB2YUV_I420"]}, opencl={"mode": ["RGB2YUV_UYVY"]})
@pytest.mark.parametrize(("matrix", "range_"), [("bt709", "limited"), ("bt2020", "full")])
@pytest.mark.parametrize("mode", ["RGB2YUV_I420", "RGB2YUV_UYVY", "RGB2YUV", "YUV2GRAY_NV12"])
def test_devices_give_the_references_bytes(device, rng, mode, matrix, range_):
    src = rng.integers(0, 256, (48, 130, 1 if mode.startswith("YUV") else 3), np.uint8)
    assert np.array_equal(
        run(mode, src, device, matrix, range_), run(mode, src, "reference", matrix, range_)
    )


@pytest.mark.parametrize(("matrix", "range_"), [(None, None), *STANDARDS[2:]])
@pytest.mark.sample(cpu={"matrix": [None]}, opencl={"matrix": ["bt2020"], "range_": ["full"]})
def test_p010(any_device, rng, matrix, range_):
    y, uv = (
        rng.integers(0, 1024, (256, 512), np.uint16),
        rng.integers(0, 1024, (128, 256, 2), np.uint16),
    )
    u, v = np.moveaxis(uv.repeat(2, 0).repeat(2, 1), -1, 0)
    exact = 65535 * decode(y, u, v, matrix or "bt601", range_ or "limited", bits=10)
    rgb = run("YUV2RGB_P010", (y << 6 | 63, uv << 6), any_device, matrix, range_)
    assert rgb.dtype == np.uint16
    assert np.abs(rgb - exact).max() < 0.7


def test_literal_colours(any_device):
    def pixel(y, u, v, **standard):
        frame = np.array([[y, y], [y, y], [u, v]], np.uint8)
        return cvt_color.op(frame, cvt_color.Param("YUV2RGB_NV12", **standard), any_device)[
            0, 0
        ].tolist()

    assert pixel(128, 128, 128, matrix="bt709", range="full") == [128, 128, 128]
    assert pixel(63, 102, 240, matrix="bt709") == [255, 1, 0]
    assert pixel(0, 128, 240, matrix="bt709") == pixel(16, 128, 240, matrix="bt709")


def test_the_default_range_follows_the_format():
    white = np.full((2, 2, 3), 255, np.uint8)
    assert run("RGB2YUV_I420", white, "reference", "bt709", None)[0, 0] == 235
    assert run("RGB2YUV", white, "reference", "bt709", None)[0, 0, 0] == 255
    frame = np.full((3, 2), 235, np.uint8)
    assert run("YUV2GRAY_NV12", frame, "reference", None, None)[0, 0] == 235
    assert run("YUV2GRAY_NV12", frame, "reference", None, "limited")[0, 0] == 255
