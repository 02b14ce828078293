"""The settings that docs/images.md names give OpenCV's, Pillow's and PyTorch's results."""

import os

import cv2
import numpy as np
import pytest
from PIL import Image

import opkernels
from opkernels import resize

SMALLER = [(23, 31), (50, 40), (99, 119), (1, 1)]
SIZES = [*SMALLER, (100, 120), (257, 199), (37, 300)]


@pytest.fixture(params=["photo", "noise"])
def image(request, photo, rng):
    return (
        photo[100:200, 150:270]
        if request.param == "photo"
        else rng.integers(0, 256, (100, 120, 3), np.uint8)
    )


@pytest.fixture
def torch():
    return __import__("torch") if os.environ.get("CI") else pytest.importorskip("torch")


def distance(a, b):
    return np.abs(a.astype(float) - np.asarray(b)).max()


def test_linear_is_opencvs(any_device, image):
    for size in SIZES:
        for src, tolerance in ((image, 1), (image / np.float32(255), 2e-5)):
            assert (
                distance(
                    resize.op(src, resize.Param(size), any_device), cv2.resize(src, size[::-1])
                )
                <= tolerance
            )


def test_area_is_opencvs_when_shrinking(any_device, image):
    for size in SMALLER:
        expected = cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA)
        assert (
            distance(resize.op(image, resize.Param(size, method="area"), any_device), expected) <= 1
        )


def test_linear_with_antialias_is_pillows(any_device, image):
    for size in SIZES:
        expected = Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR)
        assert (
            distance(resize.op(image, resize.Param(size, antialias=True), any_device), expected)
            <= 1
        )


def test_cubic_is_opencvs_and_pillows_in_float(image):
    gray = image[..., 1] / np.float32(255)
    for size in SIZES:
        plain, smooth = (
            resize.op(gray, resize.Param(size, method="cubic", antialias=a)) for a in (False, True)
        )
        assert distance(plain, cv2.resize(gray, size[::-1], interpolation=cv2.INTER_CUBIC)) < 3e-5
        assert (
            distance(smooth, Image.fromarray(gray).resize(size[::-1], Image.Resampling.BICUBIC))
            < 3e-5
        )


@pytest.mark.sample(cpu={"method": ["linear"]}, opencl={"method": ["linear"], "antialias": [True]})
@pytest.mark.parametrize("method", ["linear", "cubic"])
@pytest.mark.parametrize(
    ("antialias", "coordinates"),
    [(False, "half_pixel"), (True, "half_pixel"), (False, "align_corners")],
)
def test_pytorchs_float_result(any_device, torch, image, method, antialias, coordinates):
    tensor = torch.tensor(image).permute(2, 0, 1)[None].double()
    for size in SIZES:
        exact = (
            torch.nn.functional.interpolate(
                tensor,
                size,
                mode=f"bi{method}",
                antialias=antialias,
                align_corners=coordinates == "align_corners",
            )[0]
            .permute(1, 2, 0)
            .numpy()
        )
        param = resize.Param(size, method=method, antialias=antialias, coordinates=coordinates)
        assert distance(resize.op(image, param, any_device), exact.clip(0, 255)) < 0.501
        assert distance(resize.op(image.astype(np.float32), param, "reference"), exact) < 1e-3


def test_nearest_is_exact_in_integers(any_device):
    for before, after in [
        (6, 4),
        (3, 9),
        (10, 15),
        (1920, 224),
        (99, 33),
        (2, 1),
        (1000, 3000),
        (262143, 174762),
    ]:
        ramp, i = np.arange(before, dtype=np.float32)[None], np.arange(after)
        for coordinates, expected in {
            "half_pixel": (2 * i + 1) * before // (2 * after),
            "asymmetric": i * before // after,
            "align_corners": (2 * i * (before - 1) + after - 1) // max(2 * after - 2, 1),
        }.items():
            param = resize.Param((1, after), method="nearest", coordinates=coordinates)
            assert np.array_equal(
                resize.op(
                    ramp, param, any_device if before < 2000 or any_device != "reference" else "cpu"
                )[0],
                expected,
            )


def test_literal_rows(any_device):
    def row(values, width, **settings):
        return resize.op(
            np.array([values], np.uint8), resize.Param((1, width), **settings), any_device
        )[0].tolist()

    assert row([0, 10, 20, 30], 2) == [5, 25]
    assert row([0, 10, 20, 30], 2, coordinates="asymmetric") == [0, 20]
    assert row([0, 20], 4, coordinates="asymmetric") == [0, 10, 20, 20]
    assert row([0, 30], 4, coordinates="align_corners") == [0, 10, 20, 30]
    assert row([0, 30], 3, method="area") == [0, 15, 30]


def test_ranks_channels_and_views(any_device, rng):
    batch, param = rng.integers(0, 256, (2, 20, 30, 7), np.uint8), resize.Param((9, 45))
    expected = np.array(
        [np.stack([cv2.resize(image[..., c], (45, 9)) for c in range(7)], -1) for image in batch]
    )
    assert distance(resize.op(batch, param, any_device), expected) <= 1
    assert resize.op(batch[0, ..., 0], param, any_device).shape == (9, 45)
    assert resize.op(batch[0, ..., :1], param, any_device).shape == (9, 45, 1)
    assert resize.op(batch[:0], param, any_device).shape == (0, 9, 45, 7)
    view = opkernels.to_device(batch, any_device)[:, 3:17, 2:21]
    result = opkernels.to_host(resize.op(view, param, any_device))
    assert np.array_equal(result, resize.op(batch[:, 3:17, 2:21].copy(), param, any_device))


@pytest.mark.parametrize("shape", [(3, 9000, 3), (9000, 2, 1), (4, 5, 3000)])
def test_the_mean_of_a_whole_image(device, rng, shape):
    src = rng.integers(0, 256, shape, np.uint8)
    assert (
        distance(resize.op(src, resize.Param((1, 1), method="area"), device), src.mean((0, 1)))
        < 0.51
    )


def test_an_infinite_corner(any_device):
    src = np.ones((4, 4), np.float32)
    src[0, 0] = np.inf
    row = resize.op(src, resize.Param((8, 8), method="cubic"), any_device)[0]
    np.testing.assert_allclose(row, [np.inf] * 3 + [-np.inf] * 2 + [1] * 3, rtol=1e-6)


def test_a_nan_stays_within_its_taps(any_device):
    src = np.zeros((8, 8), np.float32)
    src[3, 4] = np.nan
    assert np.isnan(resize.op(src, resize.Param((8, 8)), any_device)).sum() == 1
    assert np.isnan(resize.op(src, resize.Param((16, 16)), any_device)).sum() == 16


@pytest.mark.parametrize("method", ["linear", "nearest"])
@pytest.mark.parametrize("size", [(5, 3), (21, 8), (40, 96)])
def test_nothing_past_an_array_is_touched(fenced, rng, size, method):
    src, param = (
        fenced(rng.integers(0, 256, (21, 67, 3), np.uint8)),
        resize.Param(size, method=method),
    )
    result = resize.op(src, param, out=fenced(np.zeros((*size, 3), np.uint8)))
    assert distance(result, resize.op(src, param, "reference")) <= 1


@pytest.mark.parametrize(
    ("arguments", "src", "error", "message"),
    [
        ({"size": 224}, None, ValueError, r"size must be a pair \(height, width\)"),
        ({"size": (0, 4)}, None, ValueError, "size must be at least 1"),
        ({"size": (2.5, 4)}, None, TypeError, "size must be an integer"),
        ({"size": (1, 10**6)}, None, ValueError, "at most 262144"),
        ({"method": "lanczos"}, None, ValueError, "method must be one of"),
        ({"antialias": "yes"}, None, TypeError, "antialias"),
        ({"coordinates": "centre"}, None, ValueError, "coordinates must be one of"),
        ({}, np.zeros(4, np.uint8), ValueError, r"\(H, W\), \(H, W, C\)"),
        ({}, np.zeros((0, 4), np.uint8), ValueError, "with pixels"),
        ({}, np.zeros((4, 4)), TypeError, "uint16 or float32, not float64"),
    ],
)
def test_bad_input(arguments, src, error, message):
    with pytest.raises(error, match=message):
        resize.op(src, resize.Param(**{"size": (2, 2)} | arguments))
