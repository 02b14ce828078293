"""Lab, Luv and Oklab against their definitions, written out here in float64."""

import cv2
import numpy as np
import pytest

from opkernels import cvt_color

TO_XYZ = np.array([
    [0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227],
])  # fmt: skip
WHITE = TO_XYZ.sum(1)
TO_CONES = np.array([
    [0.4122214708, 0.5363325363, 0.0514459929], [0.2119034982, 0.6806995451, 0.1073969566],
    [0.0883024619, 0.2817188376, 0.6299787005],
])  # fmt: skip
TO_OKLAB = np.array([
    [0.2104542553, 0.7936177850, -0.0040720468], [1.9779984951, -2.4285922050, 0.4505937099],
    [0.0259040371, 0.7827717662, -0.8086757660],
])  # fmt: skip
FROM_ROOTS = np.array([[0, 116, 0], [500, -500, 0], [0, 200, -200]])
# A byte holds `value * scale + offset`.
BYTES = {
    "Lab": ((2.55, 1, 1), (0, 128, 128)),
    "Luv": ((2.55, 255 / 354, 255 / 262), (0, 134 * 255 / 354, 140 * 255 / 262)),
    "Oklab": ((255, 255, 255), (0, 128, 128)),
}


def chromaticity(xyz):
    return xyz[..., :2] * (4, 9) / np.maximum(xyz @ (1, 15, 3), 1e-300)[..., None]


def encode(space, rgb, gamma=True):
    if gamma:
        rgb = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    if space == "Oklab":
        return np.cbrt(rgb @ TO_CONES.T) @ TO_OKLAB.T
    relative = (xyz := rgb @ TO_XYZ.T) / WHITE
    roots = np.where(relative > (6 / 29) ** 3, np.cbrt(relative), relative * 841 / 108 + 4 / 29)
    lab = roots @ FROM_ROOTS.T - (16, 0, 0)
    if space == "Luv":
        lab[..., 1:] = 13 * lab[..., :1] * (chromaticity(xyz) - chromaticity(WHITE))
    return lab


def decode(space, lab):
    if space == "Oklab":
        rgb = (lab @ np.linalg.inv(TO_OKLAB).T) ** 3 @ np.linalg.inv(TO_CONES).T
    else:
        roots = (lab * (1, space == "Lab", space == "Lab") + (16, 0, 0)) @ np.linalg.inv(
            FROM_ROOTS
        ).T
        xyz = np.where(roots > 6 / 29, roots**3, (roots - 4 / 29) * 108 / 841) * WHITE
        if space == "Luv":
            u, v = np.moveaxis(lab[..., 1:] / np.maximum(13 * lab[..., :1], 1e-9), -1, 0)
            u, v, y = u + chromaticity(WHITE)[0], v + chromaticity(WHITE)[1], xyz[..., 1]
            xyz = np.stack([y * 9 * u / (4 * v), y, y * (12 - 3 * u - 20 * v) / (4 * v)], -1)
        rgb = xyz @ np.linalg.inv(TO_XYZ).T
    rgb = np.clip(rgb, 0, 1)
    return np.where(rgb > 0.0031308, 1.055 * rgb ** (1 / 2.4) - 0.055, rgb * 12.92)


@pytest.fixture
def triples():
    """These are some levels of each channel, with more of the darkest."""
    levels = np.uint8([1, 2, 4, *range(0, 256, 15), *range(7, 256, 15)])
    return np.stack(np.meshgrid(levels, levels, levels), -1).reshape(len(levels), -1, 3)


def convert(src, mode, device):
    result = cvt_color.op(src, cvt_color.Param(mode), device)
    if src.dtype == np.uint8:
        assert np.array_equal(result, cvt_color.op(src, cvt_color.Param(mode), "reference"))
    return result


@pytest.mark.sample(cpu={"space": ["Lab"]}, opencl={"space": ["Luv"]})
@pytest.mark.parametrize("space", BYTES)
def test_bytes_are_the_definition_rounded(any_device, triples, space):
    scale, offset = BYTES[space]
    exact = np.clip(encode(space, triples / 255) * scale + offset, 0, 255)
    assert np.abs(convert(triples, f"RGB2{space}", any_device) - exact).max() < 0.6
    exact = decode(space, (triples.astype(float) - offset) / scale) * 255
    assert np.abs(convert(triples, f"{space}2RGB", any_device) - exact).max() < 1


@pytest.mark.sample(cpu={"space": ["Oklab"]}, opencl={"space": []})
@pytest.mark.parametrize("space", BYTES)
def test_floats(any_device, triples, space):
    rgb, unit = np.float32(triples / 255), 1 if space == "Oklab" else 100
    exact = encode(space, rgb.astype(float))
    assert np.abs(convert(rgb, f"RGB2{space}", any_device) - exact).max() < 3e-6 * unit
    assert np.abs(convert(np.float32(exact), f"{space}2RGB", any_device) - rgb).max() < 1e-4


@pytest.mark.parametrize("space", ["Lab", "Luv"])
def test_linear_rgb(triples, space):
    exact = encode(space, triples / 255, gamma=False) * BYTES[space][0] + BYTES[space][1]
    assert np.abs(convert(triples[..., ::-1], f"LBGR2{space}", "reference") - exact).max() < 0.6


@pytest.mark.parametrize("space", BYTES)
def test_the_scales_are_opencvs(photo, space):
    if (code := getattr(cv2, f"COLOR_RGB2{space}", None)) is None:
        pytest.skip("this OpenCV lacks it")
    difference = convert(photo, f"RGB2{space}", "reference") - cv2.cvtColor(photo, code).astype(int)
    assert np.abs(difference).max() <= 2


@pytest.mark.parametrize("mode", ["RGB2HSV", "HLS2RGB", "RGB2Lab", "Luv2RGB", "RGB2Oklab"])
def test_a_nan_is_not_turned_into_a_colour(mode):
    assert np.isnan(convert(np.float32([[[0.5, np.nan, 0.1]]]), mode, "reference")).all()
