"""Warps against OpenCV 5, and against values that are worked out here."""

import itertools

import cv2
import numpy as np
import pytest

import opkernels
from opkernels import functional, warp

METHODS = {"nearest": cv2.INTER_NEAREST, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}
BORDERS = {
    name: getattr(cv2, f"BORDER_{name.upper()}")
    for name in ("constant", "replicate", "reflect", "reflect_101", "wrap")
}
AFFINE = cv2.getRotationMatrix2D((61.3, 40.7), 23.1, 0.83)
PERSPECTIVE = np.vstack([AFFINE, [9e-4, -1.3e-3, 1]])
SIZE, FILL = (131, 157), (10, 20, 30)
CASES = list(itertools.product(["affine", "perspective", "map"], METHODS, BORDERS, "BHf"))


def picture(photo, dtype):
    part = photo[100:197, 150:273]
    return {"B": part, "H": part.astype("H") * 257, "f": np.float32(part / 255)}[dtype]


def lens():
    """This is the map of a barrel distortion that reaches outside the picture."""
    points = np.dstack(np.indices(SIZE)[::-1]) - (78.2, 65.1)
    return np.float32(points * (0.7 + np.square(points).sum(2, keepdims=True) / 3e4) + (61, 48))


@pytest.mark.sample(cpu={"case": CASES[1::22]}, opencl={"case": CASES[18::38]})
@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_within_1_of_opencv(any_device, photo, case):
    kind, method, border, dtype = case
    src, fill = picture(photo, dtype), np.divide(FILL, 255 if dtype == "f" else 1)
    settings = {"borderMode": BORDERS[border], "borderValue": fill.tolist()}
    if kind == "map":
        theirs, given = cv2.remap(src, lens(), None, METHODS[method], **settings), {"map": lens()}
    else:
        call, m = (
            (cv2.warpAffine, AFFINE) if kind == "affine" else (cv2.warpPerspective, PERSPECTIVE)
        )
        theirs, given = call(src, m, SIZE[::-1], flags=METHODS[method], **settings), {"matrix": m}
    param = warp.Param(SIZE, method=method, border=border, fill=fill)
    ours = warp.op(src, param, any_device, **given)
    assert np.array_equal(ours, warp.op(src, param, "reference", **given))
    wrong = np.abs(ours - theirs.astype(float)) > (1e-4 if dtype == "f" else 1)
    # OpenCV's float32 coordinates may fall on the other side of a half, or move a uint16 by 2.
    assert wrong.mean() <= (1e-3 if kind != "map" and (method == "nearest" or dtype == "H") else 0)


def test_coordinates_are_not_rounded(any_device):
    src, shift = np.float32([[0, 1000]]), [[1, 0, -0.01], [0, 1, 0]]
    assert warp.op(src, warp.Param((1, 1)), any_device, matrix=shift).item() == pytest.approx(10)


def test_coordinates_are_as_exact_far_from_the_origin():
    src = np.tile(np.uint16([0, 65535]), (1, 50_000))
    x = 0.9999371 * np.arange(99_000) + 0.123
    param = warp.Param((1, len(x)), inverse=True)
    ours = warp.op(src, param, "reference", matrix=[[0.9999371, 0, 0.123], [0, 1, 0]])
    assert np.abs(ours[0] - np.interp(x, np.arange(src.size), src[0])).max() < 0.7


@pytest.mark.sample(cpu={"border": ["constant", "wrap"]}, opencl={"border": ["constant"]})
@pytest.mark.parametrize("border", BORDERS)
def test_nowhere_is_fill_and_reads_nothing(any_device, fenced, photo, border):
    src, param = fenced(photo[:9, :40]), warp.Param((5, 33), border=border, fill=FILL)
    for matrix in np.zeros((2, 3)), [[0.1, 0.2, 0], [0.3, 0.6, 1]], np.full((2, 3), np.nan):
        assert (warp.op(src, param, any_device, matrix=matrix) == FILL).all()
    far = np.resize(np.float32([1e30, -3e9, 2.2e9, 3, -1e7]), (5, 33, 2))
    far[0], far[1, :, 0], far[2, :, 1] = np.nan, np.inf, -np.inf
    assert (warp.op(src, param, any_device, map=far)[:3] == FILL).all()


def test_a_fill_beyond_float32_is_infinite(any_device):
    src, param = np.ones((4, 4), np.float32), warp.Param((1, 2), fill=-1e300)
    y = warp.op(src, param, any_device, matrix=[[1, 0, 9], [0, 1, 0]])
    assert y.tolist() == [[-np.inf, -np.inf]]


def test_the_last_pixels_are_read_without_overrun(fenced, photo):
    src, points = fenced(photo[:4, :40]), np.float32(np.dstack(np.indices((4, 40))[::-1]))
    assert np.array_equal(warp.op(src, warp.Param((4, 40), fill=FILL), map=points), src)


def test_a_transparent_border_keeps_what_out_holds(any_device, photo):
    src, param = picture(photo, "B"), warp.Param(SIZE, method="nearest", border="transparent")
    canvas = opkernels.to_device(np.full((*SIZE, 3), FILL, np.uint8), any_device)
    warp.op(opkernels.to_device(src, any_device), param, any_device, matrix=AFFINE, out=canvas)
    filled = warp.Param(SIZE, method="nearest", fill=FILL)
    assert np.array_equal(
        opkernels.to_host(canvas), warp.op(src, filled, "reference", matrix=AFFINE)
    )


def test_batches_of_images_and_of_matrices(any_device, photo):
    images, param = (
        np.stack([photo[:60, :70], photo[200:260, :70]]),
        warp.Param((20, 30), fill=FILL),
    )
    matrices = np.stack([AFFINE, AFFINE * 0.5])

    def each(pairs):
        return [warp.op(image, param, "reference", matrix=m) for image, m in pairs]

    def run(src, matrix):
        there = (opkernels.to_device(x, any_device) for x in (src, matrix))
        return opkernels.to_host(warp.op(next(there), param, any_device, matrix=next(there)))

    assert np.array_equal(run(images, matrices), each(zip(images, matrices, strict=True)))
    assert np.array_equal(run(images, AFFINE), each((image, AFFINE) for image in images))
    assert np.array_equal(run(images[0], matrices), each((images[0], m) for m in matrices))
    assert run(images[0], matrices[:0]).shape == (0, 20, 30, 3)


@pytest.mark.parametrize(
    ("settings", "given", "error", "message"),
    [
        ({}, {}, TypeError, "either matrix= or map="),
        ({}, {"matrix": np.eye(2)}, ValueError, r"\(2, 3\) or \(3, 3\).*not \(2, 2\)"),
        ({}, {"matrix": "abc"}, TypeError, "array of numbers"),
        ({}, {"matrix": np.zeros((3, 2, 3))}, ValueError, "2 images, but there are 3 matrices"),
        ({}, {"map": np.zeros((4, 5, 2))}, TypeError, "float32, not float64"),
        ({}, {"map": np.zeros((5, 4, 2), "f")}, ValueError, r"\(4, 5, 2\).*not \(5, 4, 2\)"),
        ({}, {"map": (np.zeros((4, 5, 2), "h"), None)}, TypeError, "functional.remap takes"),
        ({}, {"matrix": [AFFINE, None]}, TypeError, "item 1 is None"),
        ({}, {"matrix": [[1, 0, None], [0, 1, 0]]}, TypeError, "array of numbers"),
        ({}, {"device": AFFINE}, TypeError, "as matrix= or map="),
        ({"inverse": True}, {"map": np.zeros((4, 5, 2), "f")}, ValueError, "is for matrices"),
        ({"fill": (1, 2)}, {"matrix": AFFINE}, ValueError, "2 values, but src has 3 channels"),
        ({"fill": 256}, {"matrix": AFFINE}, ValueError, "range of uint8"),
        ({"border": "mirror"}, {"matrix": AFFINE}, ValueError, "reflect_101"),
        ({"border": "transparent"}, {"matrix": AFFINE}, TypeError, "needs out="),
    ],
)
def test_bad_input(settings, given, error, message):
    with pytest.raises(error, match=message):
        warp.op(np.zeros((2, 6, 6, 3), np.uint8), warp.Param((4, 5), **settings), **given)


def test_opencvs_functions_take_its_arguments(photo):
    src, points = picture(photo, "B"), lens()
    relative = points - np.float32(np.dstack(np.indices(SIZE)[::-1]))
    canvas = np.full((*SIZE, 3), 77, np.uint8)
    calls = [
        ("warpAffine", src, AFFINE, SIZE[::-1]),
        ("warpAffine", src[..., :1], np.float32(AFFINE), (0, 0)),
        ("warpAffine", src, AFFINE, None, None, cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP, 0, 300),
        ("warpAffine", src, np.zeros((2, 3)), (9, 7), None, cv2.INTER_AREA),
        ("warpAffine", src, AFFINE, SIZE[::-1], canvas, cv2.INTER_LINEAR, cv2.BORDER_TRANSPARENT),
        ("warpPerspective", src, PERSPECTIVE, (90, 70), None, 1, cv2.BORDER_DEFAULT),
        ("remap", src, points, None, cv2.INTER_LINEAR),
        ("remap", src, *cv2.split(points), cv2.INTER_LINEAR, None, 0, FILL),
        ("remap", src, *cv2.convertMaps(points, None, cv2.CV_16SC2), cv2.INTER_LINEAR),
        ("remap", src, relative, None, cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP),
    ]
    names = {"warpAffine": "warp_affine", "warpPerspective": "warp_perspective", "remap": "remap"}
    for i, (name, *arguments) in enumerate(calls):
        theirs = getattr(cv2, name)(*(x.copy() if x is canvas else x for x in arguments))
        ours = getattr(functional, names[name])(*arguments, device="reference")
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), i
        assert np.abs(ours - theirs.astype(int)).max() <= 1, i


def test_opencvs_dst_may_be_the_source(photo):
    src = picture(photo, "B").copy()
    expected = functional.warp_affine(src, AFFINE, None, device="reference")
    assert functional.warp_affine(src, AFFINE, None, src, device="reference") is src
    assert np.array_equal(src, expected)
    with pytest.raises(ValueError, match="INTER_CUBIC or INTER_AREA, not 4"):
        functional.warp_affine(src, AFFINE, None, flags=cv2.INTER_LANCZOS4)
