import itertools
import os

import cv2
import numpy as np
import pytest
from scipy import signal

import opkernels
from opkernels import cvt_color, functional
from opkernels.cvt_color import modes

NAMES = "convolve2d", "correlate2d"
EDGES = [("fill", 0), ("fill", 2.5), ("wrap", 0), ("symm", 0)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "shapes",
    [((7, 9), (3, 3)), ((7, 9), (4, 2)), ((3, 4), (8, 11)), ((1, 1), (2, 3)), ((6, 6), (6, 6))],
    ids=str,
)
def test_modes_and_boundaries_are_scipys(rng, name, shapes):
    a, b = (rng.standard_normal(shape, np.float32) for shape in shapes)
    for mode, edge in itertools.product(["full", "same", "valid"], EDGES):
        y = getattr(functional, name)(a, b, mode, *edge, device="reference")
        wanted = getattr(signal, name)(a, b, mode, *edge)
        np.testing.assert_allclose(y, wanted, 1e-5, 1e-5, err_msg=f"{mode} {edge}", strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_on_each_device(device, rng, name):
    image, taps = rng.integers(0, 256, (20, 31), np.uint8), rng.integers(-9, 9, (3, 4))
    for a, b, *settings in (image, taps, "same", "symm"), (taps, image[:5, :5].copy(), "valid"):
        wanted = getattr(signal, name)(a.astype(int), b.astype(int), *settings)
        there = opkernels.to_device((a, b), device)
        for given in there, (there[0], b), (a, there[1]):
            y = getattr(functional, name)(*given, *settings)
            assert (type(y), y.dtype) == (type(given[0]), np.float32)
            np.testing.assert_allclose(opkernels.to_host(y), wanted, atol=0.01)


@pytest.mark.parametrize("name", NAMES)
def test_a_tensor_inside_a_larger_reversed_array(rng, name):
    torch = pytest.importorskip("torch")
    small, large = (rng.standard_normal(shape, np.float32) for shape in ((2, 3), (5, 6)))
    y = getattr(functional, name)(torch.from_numpy(small), large[::-1], "valid")
    wanted = getattr(signal, name)(small, large[::-1], "valid")
    np.testing.assert_allclose(y.numpy(), wanted, 1e-5, 1e-5)


def test_a_filter_large_enough_for_fft_is_turned_round_too(device, rng):
    image, taps = (rng.standard_normal(shape, np.float32) for shape in ((150, 170), (25, 31)))
    y = functional.convolve2d(image, taps, "same", device=device)
    np.testing.assert_allclose(y, signal.fftconvolve(image, taps, "same"), atol=1e-3)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "float64"])
def test_any_dtype_with_any_strides(device, rng, dtype):
    image = rng.integers(0, 3, (6, 9)).astype(dtype)
    there, one = opkernels.to_device(image, device), np.ones((1, 1))
    for given, wanted in (there.T, image.T), (there[1:5, ::2], image[1:5, ::2]):
        given = given.with_queue(None) if device == "opencl" else given
        assert np.array_equal(opkernels.to_host(functional.convolve2d(given, one)), wanted)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1, 2], [[1]]), ValueError, "in1 must have two axes"),
        (([[1]], [[1j]]), TypeError, "in2 must hold real numbers"),
        (([[1, 2]], [[1], [2]], "valid"), ValueError, "at least as large"),
        (([[1]], [[1]], "half"), ValueError, "mode must be one of"),
        (([[1]], [[1]], "same", "edge"), ValueError, "boundary must be one of"),
        (([[1]], [[1]], "same", "fill", [1, 2]), TypeError, "fillvalue must be a number"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        functional.convolve2d(*arguments)


@pytest.mark.parametrize(
    ("ours", "theirs", "channels", "arguments", "keywords"),
    [
        (functional.cvt_color, cv2.cvtColor, 3, [cv2.COLOR_RGB2GRAY], {}),
        (functional.blur, cv2.blur, 1, [(3, 3)], {}),
        (
            functional.warp_affine, cv2.warpAffine, 1, [np.float32([[1, 0, 2], [0, 1, 0]]), None],
            {"borderMode": cv2.BORDER_TRANSPARENT},
        ),
    ],
)  # fmt: skip
def test_dst_may_keep_the_axis_of_its_one_channel(
    device, photo, ours, theirs, channels, arguments, keywords
):
    picture, canvas = photo[:8, :12, :channels].copy(), np.full((8, 12, 1), 7, np.uint8)
    src, dst = opkernels.to_device((picture, canvas.copy()), device)
    assert ours(src, *arguments, dst=dst, **keywords) is dst
    assert theirs(picture, *arguments, dst=canvas, **keywords) is canvas
    assert np.array_equal(opkernels.to_host(dst), canvas)
    with pytest.raises(TypeError, match="dst must be an array"):
        ours(src, *arguments, dst=3)


def test_cvt_color_takes_opencvs_keywords(device, photo):
    code, picture = cv2.COLOR_RGB2BGR, photo[:8, :12].copy()
    wanted, src = picture[..., ::-1].copy(), opkernels.to_device(picture, device)
    dst, small = (opkernels.to_device(np.zeros_like(x), device) for x in (picture, picture[:2]))
    assert functional.cvt_color(src=src, code=code, dst=dst, dstCn=3) is dst
    results = [dst, functional.cvt_color(src, code, small), functional.cvt_color(src, mode=code)]
    assert functional.cvt_color(src, code, src) is src
    for result in (*results, src):
        assert np.array_equal(opkernels.to_host(result), wanted)
    for keywords, error, message in [
        ({}, TypeError, "mode or code"),
        ({"mode": code, "code": code}, TypeError, "not both"),
        ({"code": code, "dst": dst, "out": dst}, TypeError, "not both"),
        ({"code": code, "dstCn": 2}, ValueError, "dstCn must be 0 or 3"),
    ]:
        with pytest.raises(error, match=message):
            functional.cvt_color(src, **keywords)


def test_cvt_color(device, photo):
    wanted = cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY)
    for mode in "rgb2gray", cv2.COLOR_RGB2GRAY:
        assert np.array_equal(functional.cvt_color(photo, mode, device=device), wanted)
    with pytest.raises(ValueError, match="mode 400 is none of"):
        functional.cvt_color(photo, 400)


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("mode", ["BGR2GRAY", "BGRA2GRAY", "RGB2HSV", "BGR2RGB", "RGB2YUV_I420"])
def test_a_colour_source_may_have_alpha_or_not(rng, mode, channels):
    src, code = rng.integers(0, 256, (4, 6, channels), np.uint8), getattr(cv2, f"COLOR_{mode}")
    assert np.array_equal(
        functional.cvt_color(src, code, device="reference"), cv2.cvtColor(src, code)
    )


def test_the_constants_are_opencvs():
    known = {name.upper().removeprefix("COLOR_"): getattr(cv2, name) for name in dir(cv2)}
    if missing := set(modes.CODES.values()) - set(known):
        assert not os.environ.get("CI"), missing
        pytest.skip(f"OpenCV {cv2.__version__} lacks {len(missing)} of the constants")
    assert all(known[name] == code for code, name in modes.CODES.items())
    assert {known[name] for name in modes.MODES if name in known} == set(modes.CODES)


@pytest.mark.parametrize("mode", ["GRAY2BGR", "YUV2BGR_NV12", "BayerBG2BGR"])
def test_dstcn_adds_an_alpha_channel(rng, mode):
    src, code = rng.integers(0, 256, (12, 16), np.uint8), getattr(cv2, f"COLOR_{mode}")
    ours = functional.cvt_color(src, code, dstCn=4, device="reference")
    assert np.array_equal(ours, cv2.cvtColor(src, code, dstCn=4))


def test_cvt_color_interpolates_chroma(rng):
    src, options = (
        rng.integers(0, 256, (12, 16), np.uint8),
        {"chroma": "linear", "siting": "center"},
    )
    wanted = cvt_color.op(src, cvt_color.Param("YUV2RGB_NV12", **options), "reference")
    ours = functional.cvt_color(src, "YUV2RGB_NV12", **options, device="reference")
    assert np.array_equal(ours, wanted)
