"""Planes, pitches, odd sizes, batches and bad arguments."""

import tracemalloc

import cv2
import numpy as np
import pytest

import opkernels
from opkernels import cvt_color, resize
from opkernels._kernels.resample.cpu import halving

DECODE, ENCODE = cvt_color.Param("YUV2RGB_NV12"), cvt_color.Param("RGB2YUV_NV21")


def noise(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)


def test_planes_with_different_pitches(any_device, rng):
    luma, chroma = noise(rng, 4, 8), noise(rng, 2, 3, 2)
    packed = np.concatenate([luma[:, :4], chroma[:, :2].reshape(2, 4)])
    planes = (
        opkernels.to_device(luma, any_device)[:, :4],
        opkernels.to_device(chroma, any_device)[:, :2],
    )
    rgb = opkernels.to_host(cvt_color.op(planes, DECODE, any_device))
    assert np.array_equal(rgb, cv2.cvtColor(packed, cv2.COLOR_YUV2RGB_NV12))


@pytest.mark.parametrize("size", [(3, 3), (1, 1), (5, 67), (4, 129)])
def test_odd_planes_at_a_page_boundary(fenced, rng, size):
    half = [(side + 1) // 2 for side in size]
    planes = fenced(noise(rng, *size)), fenced(noise(rng, *half, 2))
    rgb = cvt_color.op(planes, DECODE, out=fenced(noise(rng, *size, 3)))
    assert np.array_equal(rgb, cvt_color.op(planes, DECODE, "reference"))
    expected = cvt_color.op(rgb, ENCODE, "reference", out=tuple(map(np.empty_like, planes)))
    assert all(map(np.array_equal, cvt_color.op(rgb, ENCODE, out=planes), expected))


def test_an_odd_frame_is_the_corner_of_an_even_one(any_device, rng):
    frame, rgb = noise(rng, 9, 36), noise(rng, 6, 36, 3)
    planes = frame[:5, :35], frame[6:].reshape(3, 18, 2)
    assert np.array_equal(
        cvt_color.op(planes, DECODE, any_device),
        cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12)[:5, :35],
    )
    y, u, v = np.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420).ravel(), [216, 270])
    cvt_color.op(rgb[:5, :35], ENCODE, any_device, out=planes)
    assert np.array_equal(planes[0], y.reshape(6, 36)[:5, :35])
    assert np.array_equal(planes[1], np.stack([v, u], -1).reshape(3, 18, 2))


def test_one_array_as_two_planes():
    y, u, param = (
        np.array([[100]], np.uint8),
        np.array([[200]], np.uint8),
        cvt_color.Param("YUV2RGB_I420"),
    )
    assert cvt_color.op((y, u, y), param).tolist() == [[[53, 92, 243]]]


def test_three_planes_are_y_u_v_in_either_format(rng):
    planes = noise(rng, 4, 6), noise(rng, 2, 3), noise(rng, 2, 3)
    expected = cv2.cvtColor(
        np.concatenate([p.ravel() for p in planes]).reshape(6, 6), cv2.COLOR_YUV2BGRA_I420
    )
    for mode in ("YUV2BGRA_I420", "YUV2BGRA_YV12"):
        assert np.array_equal(cvt_color.op(planes, cvt_color.Param(mode)), expected)


@pytest.mark.parametrize("mode", ["YUV2RGB_NV12", "YUV2BGRA_YV12"])
def test_views_and_batches(any_device, rng, mode):
    frames, code = noise(rng, 3, 17, 80, 1), getattr(cv2, f"COLOR_{mode}")
    there = opkernels.to_device(frames, any_device)
    for view in (np.s_[:, 1:16, 3:73], np.s_[::-1, 14::-1, ::2], np.s_[::2, :9]):
        rgb = opkernels.to_host(cvt_color.op(there[view], cvt_color.Param(mode), any_device))
        assert np.array_equal(rgb, [cv2.cvtColor(frame.copy(), code) for frame in frames[view]])


def test_pitched_arrays_are_not_copied(rng):
    planes, canvas = (
        (noise(rng, 1080, 2048)[:, :1920], noise(rng, 540, 1000, 2)[:, :960]),
        noise(rng, 1100, 2000, 3),
    )
    cvt_color.op(planes, DECODE)
    tracemalloc.start()
    cvt_color.op(planes, DECODE, out=canvas[10:1090, 40:1960])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000
    assert np.array_equal(canvas[10:1090, 40:1960], cvt_color.op(planes, DECODE))


@pytest.mark.parametrize(
    ("mode", "shape", "dtype"),
    [
        ("GRAY2RGB", (37, 131), "uint8"),
        ("BGR2RGBA", (37, 131, 3), "float32"),
        ("RGB2GRAY", (37, 131, 3), "float32"),
        ("YUV2RGB_NV12", (36, 134), "uint8"),
    ],
)
def test_frames_larger_than_the_cache(rng, monkeypatch, mode, shape, dtype):
    monkeypatch.setattr(cvt_color.cpu.launcher, "streams", lambda read, written: True)
    src = noise(rng, *shape).astype(dtype)  # Its rows have every alignment.
    expected = cv2.cvtColor(src, getattr(cv2, f"COLOR_{mode}"))
    np.testing.assert_allclose(cvt_color.op(src, cvt_color.Param(mode)), expected, rtol=1e-6)


def test_halving_a_frame_larger_than_the_cache(rng, monkeypatch):
    monkeypatch.setattr(halving, "streams", lambda read, written: True)
    src = noise(rng, 18, 134, 3).astype(np.float32)
    expected = src.reshape(9, 2, 67, 2, 3).mean((1, 3))
    assert np.array_equal(resize.op(src, resize.Param((9, 67))), expected)


def test_moving_channels_keeps_every_float(any_device):
    bgr = np.tile(np.array([np.nan, -0.0, np.inf], np.float32), (2, 9, 1))
    expected = np.tile(np.array([np.inf, -0.0, np.nan, 1], np.float32), (2, 9, 1))
    rgba = cvt_color.op(bgr, cvt_color.Param("BGR2RGBA"), any_device)
    np.testing.assert_array_equal(rgba, expected)
    assert any_device == "reference" or np.signbit(rgba[..., 1]).all()


@pytest.mark.xdist_group("memory")
@pytest.mark.sample(cpu={"device": []}, opencl={"device": []})
def test_a_result_of_more_than_2_to_the_31_elements(device, much_memory):
    gray = np.zeros((27000, 27000), np.uint8)
    gray[-1] = np.arange(27000) % 251
    rgb = cvt_color.op(opkernels.to_device(gray, device), cvt_color.Param("GRAY2RGB"))
    assert (opkernels.to_host(rgb[-2:]) == gray[-2:, :, None]).all()


def test_one_channel_keeps_its_axis_only_in_a_batch(rng):
    gray = cvt_color.Param("RGB2GRAY")
    assert cvt_color.op(noise(rng, 4, 5, 3), gray).shape == (4, 5)
    assert cvt_color.op(noise(rng, 1, 4, 5, 3), gray).shape == (1, 4, 5, 1)
    assert cvt_color.op(noise(rng, 2, 4, 6, 3), ENCODE).shape == (2, 6, 6, 1)


@pytest.mark.parametrize(
    ("mode", "shapes", "dtype", "error", "message"),
    [
        ("YUV2RGB_NV12", [(7, 4)], "B", ValueError, r"\(H \* 3 / 2, W\).* not \(7, 4\)"),
        ("YUV2RGB_NV12", [(6, 5)], "B", ValueError, "even, or planes"),
        ("YUV2RGB_NV12", [(2, 6, 4)], "B", ValueError, r"\(N, H \* 3 / 2, W, 1\)"),
        ("YUV2RGB_NV12", [(4, 4), (2, 4)], "B", ValueError, r"\(y, uv\).* not \(4, 4\), \(2, 4\)"),
        ("YUV2RGB_I420", [(4, 4), (2, 2, 2)], "B", ValueError, r"\(y, u, v\)"),
        ("YUV2RGB_NV12", [(6, 4)], "f", TypeError, "uint8 for YUV2RGB_NV12, not float32"),
        ("YUV2RGB_P010", [(6, 4)], "B", TypeError, "uint16"),
        ("YUV2RGB_YUY2", [(4, 3, 2)], "B", ValueError, "W even"),
        ("RGB2YUV_YUY2", [(4, 3, 3)], "B", ValueError, "even width"),
        (
            "RGB2YUV_I420",
            [(3, 3, 3)],
            "B",
            ValueError,
            r"planes as out, of shapes \(3, 3\), \(2, 2\), \(2, 2\)",
        ),
        ("RGB2GRAY", [(4, 4, 4)], "B", ValueError, r"\(H, W, 3\)"),
        ("RGB2GRAY", [(0, 4, 3)], "B", ValueError, "0×4"),
        ("RGB2GRAY", [(4, 4, 3)], "d", TypeError, "float64"),
        ("YUV2RGB_NV13", [(6, 4)], "B", ValueError, "YUV2RGB_NV12"),
        (7.0, [(4, 4, 3)], "B", TypeError, "a name such as"),
    ],
)
def test_bad_input(mode, shapes, dtype, error, message):
    with pytest.raises(error, match=message):
        cvt_color.op(tuple(np.zeros(shape, dtype) for shape in shapes), cvt_color.Param(mode))


def test_bad_standards():
    with pytest.raises(ValueError, match=r"matrix must be one of .* not 'bt407'"):
        cvt_color.Param("YUV2RGB", matrix="bt407")
    with pytest.raises(ValueError, match="only moves channels"):
        cvt_color.Param("RGB2BGR", range="full")
