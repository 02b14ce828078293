"""Rotated, mirrored and transformed frames, views of them, and boxes that stay on their device."""

import itertools
import tracemalloc

import cv2
import numpy as np
import pytest

import opkernels
from opkernels import cvt_color, preprocess, warp
from opkernels._kernels import tables
from opkernels._kernels.resample.view import CROPS, FITS

TURNS = list(itertools.product([0, 90, 180, 270], [False, True]))
BOXES = np.array([[10.5, 20, 90, 61.25], [-20, 50, 60, 130], [5, 5, 5, 9]])


@pytest.fixture
def rgb(photo):
    return photo[100:201, 130:288].copy()


def turned(image, rotate, mirror):
    return np.rot90(image, -rotate // 90)[:, :: -1 if mirror else 1].copy()


def close(a, b):
    np.testing.assert_allclose(opkernels.to_host(a), b, atol=0.02, rtol=0)


@pytest.mark.sample(opencl={"rotate": [90], "mirror": [True]})
@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize(("rotate", "mirror"), TURNS)
def test_it_is_as_if_the_frame_had_been_turned(any_device, rgb, rotate, mirror, fit):
    settings = {"fit": fit, "crop_fraction": 0.875 if fit in CROPS else 1, "fill": 9}
    param = preprocess.Param((37, 52), rotate=rotate, mirror=mirror, **settings)
    upright = preprocess.Param((37, 52), **settings)
    expected = preprocess.op(turned(rgb, rotate, mirror), upright, "reference")
    close(preprocess.op(rgb, param, any_device), expected)


@pytest.mark.parametrize(("rotate", "mirror"), TURNS)
def test_nearest_breaks_its_ties_in_the_turned_frame(rgb, rotate, mirror):
    settings = {"size": (25, 50), "method": "nearest", "fit": "letterbox", "align": "top_left"}
    param, src = preprocess.Param(rotate=rotate, mirror=mirror, **settings), rgb[:100, :100]
    expected = preprocess.op(turned(src, rotate, mirror), preprocess.Param(**settings), "reference")
    assert np.array_equal(preprocess.op(src, param, "reference"), expected)


@pytest.mark.parametrize(("rotate", "mirror"), TURNS)
@pytest.mark.parametrize("boxes", [None, [[20, 10, 100, 70]]])
def test_the_mapping_leads_back_to_the_stored_frame(rotate, mirror, boxes):
    centres = np.float32(np.dstack([*np.indices((90, 120))[::-1] + 0.5, np.zeros((90, 120))]))
    param = preprocess.Param((20, 30), rotate=rotate, mirror=mirror, fit="letterbox", layout="NHWC")
    plan = preprocess.plan(centres.shape, "float32", param, "reference")
    result, mapping = plan(centres, boxes=boxes)[0], plan.mapping(boxes)
    close(mapping.to_source([[13.5, 8.5]])[0], result[8, 13, :2])
    x0, y0, x1, y1 = mapping.to_source([[13.5, 8.5, 16.5, 12.5]])[0]
    corners = result[[8, 12], [13, 16], :2]
    close(np.array([[x0, y0], [x1, y1]]), [corners.min(0), corners.max(0)])


VIEWS = [np.s_[::-1], np.s_[:, ::-1], np.s_[..., ::-1], np.s_[::-1, ::-1, ::-1]]


@pytest.mark.parametrize("view", VIEWS, ids=["rows", "columns", "channels", "all"])
def test_reversed_views_are_read_in_place(rng, view):
    src, param = rng.integers(0, 256, (700, 900, 3), np.uint8)[view], preprocess.Param((31, 40))
    for boxes in None, BOXES:
        close(preprocess.op(src, param, boxes=boxes), preprocess.op(src.copy(), param, boxes=boxes))
    tracemalloc.start()
    preprocess.op(src, param)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < src.nbytes // 10


@pytest.mark.sample(cpu={"source": ["NV12", "yuv420p"]}, opencl={"source": ["NV12"]})
@pytest.mark.parametrize("source", ["NV12", "yuv420p", "YUY2", "p010le", "bayer_bggr8", "bgra"])
def test_transforms_warp_the_decoded_frame(any_device, rgb, source):
    deep, like = source == "p010le", "gray" if "bayer" in source else source
    frame = cvt_color.op(rgb[:100], cvt_color.Param(source="rgb24", target=like), "reference")
    whole = preprocess.Param((100, 158), source=source, layout="NHWC")
    decoded = preprocess.op(frame, whole, "reference")[0]
    matrices = np.array([cv2.getRotationMatrix2D((30, 25), angle, 0.7) for angle in (0, 31, 200)])
    expected = warp.op(decoded, warp.Param((40, 48), fill=7), "reference", matrix=matrices)
    param = preprocess.Param((40, 48), source=source, fill=7, mean=3, std=257 if deep else 2)
    result = preprocess.op(frame, param, any_device, transforms=matrices)
    close(result, (expected.transpose(0, 3, 1, 2) - 3) / param.std[0])


@pytest.mark.parametrize("name", ["opencl", "cuda"])
def test_boxes_and_transforms_stay_on_their_device(request, monkeypatch, rgb, name):
    device = request.getfixturevalue(name)
    fitted, plain = (
        preprocess.Param((24, 30), fit="letterbox", rotate=90),
        preprocess.Param((24, 30)),
    )
    matrices = np.float32([cv2.getRotationMatrix2D((30, 25), angle, 0.7) for angle in (0, 31)])
    calls = [(fitted, "boxes", np.float32(BOXES)), (plain, "transforms", matrices)]
    expected = [preprocess.op(rgb, param, "reference", **{key: x}) for param, key, x in calls]
    monkeypatch.setattr(tables, "to_host", lambda _: pytest.fail("they were read back"))
    src = opkernels.to_device(rgb, device)
    for (param, key, x), exact in zip(calls, expected, strict=True):
        close(preprocess.op(src, param, **{key: opkernels.to_device(x, device)}), exact)
    bad = opkernels.to_device(
        np.float32([[9, 9, 1, 20], [np.nan, 0, 5, 5], [0, 0, 1e30, 5]]), device
    )
    assert not opkernels.to_host(preprocess.op(src, fitted, boxes=bad)).any()


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({"rotate": 45}, {}, "multiple of 90"),
        ({"fit": "crop"}, {"transforms": np.eye(3)}, "leave fit, rotate and mirror alone"),
        ({"antialias": True}, {"transforms": np.eye(3)}, "without antialias"),
        ({}, {"transforms": np.eye(3), "boxes": BOXES}, "not both"),
        ({"matrix": "bt709"}, {}, "matrix and range must be None"),
    ],
)
def test_bad_input(rgb, settings, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        preprocess.op(rgb, preprocess.Param((8, 8), **settings), **given)
