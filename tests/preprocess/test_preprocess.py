"""preprocess against the same steps taken one by one in OpenCV and Pillow."""

import tracemalloc

import cv2
import numpy as np
import pytest
from PIL import Image

import opkernels
from opkernels import cvt_color, preprocess
from opkernels._core import dtypes
from opkernels._kernels.pixels.formats import FORMATS
from opkernels._kernels.pixels.frame import Frame
from opkernels._kernels.resample.view import FITS

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@pytest.fixture
def frame(photo):
    return cvt_color.op(photo[:360, :500], cvt_color.Param("RGB2YUV_NV12"), "reference")


@pytest.fixture
def rgb(frame):
    return cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12).astype(np.float32)


def pixels(src, size, device, boxes=None, **settings):
    """NHWC, whatever the layout computed."""
    result = preprocess.op(
        src, preprocess.Param(size, **{"source": "NV12"} | settings), device, boxes=boxes
    )
    return opkernels.to_host(result).transpose(0, 2, 3, 1)


def close(a, b, tolerance=0.02):
    np.testing.assert_allclose(a, b, atol=tolerance, rtol=0)


@pytest.mark.parametrize("size", [(224, 224), (32, 48), (400, 700)])
def test_decode_resize_and_normalise(any_device, frame, rgb, size):
    result = pixels(frame, size, any_device, scale=1 / 255, mean=MEAN, std=STD)
    close(result[0], (cv2.resize(rgb, size[::-1]) / 255 - MEAN) / STD, 3e-4)


@pytest.mark.sample(
    cpu={"source": ["NV12", "RGB", "YUY2", "bayer_grbg8"]}, opencl={"source": ["I420", "BGR"]}
)
@pytest.mark.parametrize("source", list(FORMATS))
def test_every_source(any_device, rng, source):
    fmt = FORMATS[source]
    dtype = np.dtype(fmt.dtypes[0])
    src = rng.integers(
        0, np.iinfo(dtype).max, Frame(fmt, dtypes.of(dtype), 2, 30, 98).whole().shape, dtype
    )
    if source.isupper():
        param = source != "BGR" and cvt_color.Param(
            f"YUV2BGR_{source}" if fmt.x_shift else f"{source}2BGR"
        )
    else:
        param = cvt_color.Param(source=source, target="bgr24" if dtype == "uint8" else "bgr48le")
    bgr = cvt_color.op(src, param, "reference") if param else src
    for size in [(7, 9), (31, 60)]:
        expected = [cv2.resize(image.astype(np.float32), size[::-1]) for image in bgr]
        result = pixels(src, size, any_device, source=source, order="BGR")
        close(result, expected, 2e-5 * np.iinfo(dtype).max)


def test_planes_and_a_named_matrix(any_device, frame):
    planes = frame[:359, :499], frame[360:].reshape(180, 250, 2)
    rgb = cvt_color.op(planes, cvt_color.Param("YUV2RGB_NV12", matrix="bt709"), "reference")
    assert np.array_equal(pixels(planes, (359, 499), any_device, matrix="bt709")[0], rgb)


@pytest.mark.parametrize("size", [(3, 5), (20, 70)])
def test_nothing_past_an_odd_plane_is_read(fenced, frame, size):
    planes = fenced(frame[:21, :67]), fenced(frame[360:371, :68].reshape(11, 34, 2))
    close(pixels(planes, size, "cpu"), pixels(planes, size, "reference"))


def test_crop_is_pillows_resize_of_the_centre(any_device, rgb):
    side = 360 * 0.875
    box = (250 - side / 2, 180 - side / 2, 250 + side / 2, 180 + side / 2)
    expected = Image.fromarray(rgb[..., 0]).resize((224, 224), Image.Resampling.BILINEAR, box)
    settings = {
        "source": "GRAY",
        "order": "GRAY",
        "fit": "crop",
        "crop_fraction": 0.875,
        "antialias": True,
    }
    close(pixels(rgb[..., 0], (224, 224), any_device, **settings)[0, ..., 0], expected)


@pytest.mark.parametrize(
    ("size", "inner", "corner"), [((100, 100), (72, 100), (14, 0)), ((36, 81), (36, 50), (0, 15))]
)
def test_letterbox(any_device, frame, rgb, size, inner, corner):
    expected = np.full((*size, 3), (114, 0, 7), np.float32)
    expected[corner[0] :, corner[1] :][: inner[0], : inner[1]] = cv2.resize(rgb, inner[::-1])
    close(
        pixels(frame, size, any_device, fit="letterbox", fill=(114, 0, 7), mean=1, std=2)[0],
        (expected - 1) / 2,
    )


def test_float16_rounds_as_numpy_does(any_device):
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-2] + halves[1:-1]) / 2
    values = np.concatenate(
        [halves, ties, -ties, np.nextafter(ties, 1e9), [65519, 65520, 1e9, np.nan]], dtype="f"
    )[None]
    result = pixels(
        values,
        values.shape,
        any_device if any_device != "reference" else "cpu",
        source="GRAY",
        order="GRAY",
        method="nearest",
        dtype="float16",
    )
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(result[0, ..., 0], values.astype(np.float16))


@pytest.mark.parametrize("fit", ["stretch", "crop", "letterbox", "resize_crop"])
def test_each_box_is_its_crop(any_device, frame, rgb, fit):
    boxes = np.array(
        [
            [0, 0, 500, 360],
            [101, 33, 140, 90],
            [490, 350, 500, 360],
            [7, 7, 8, 8],
            [3, 100, 499, 131],
        ]
    )
    expected = [
        pixels(rgb[y0:y1, x0:x1], (24, 20), "reference", source="RGB", fit=fit, fill=9)[0]
        for x0, y0, x1, y1 in boxes
    ]
    there = opkernels.to_device(frame, any_device)
    for count in (5, 2, 0):
        given = opkernels.to_device(boxes[:count], any_device) if count else []
        close(
            pixels(there, (24, 20), any_device, given, fit=fit, fill=9),
            np.reshape(expected[:count], (-1, 24, 20, 3)),
        )


def test_antialiased_boxes_of_any_size(device, rng):
    src, boxes = (
        rng.random((40, 5000, 4), np.float32),
        [[0, 0, 5000, 40], [10.25, 3.5, 4000.5, 30.75], [5, 5, 6.5, 6.5]],
    )
    param = preprocess.Param((3, 2), source="BGRA", antialias=True, layout="NHWC")
    close(
        preprocess.op(src, param, device, boxes=boxes),
        preprocess.op(src, param, "reference", boxes=boxes),
        1e-5,
    )


def test_a_box_with_more_taps_than_the_whole_frame(device, rng):
    src, boxes = rng.random((8, 960, 4), np.float32), [[-500, 0, 2400, 8], [0, 0, 9, 8]]
    param = preprocess.Param((2, 64), source="BGRA", antialias=True, layout="NHWC")
    expected = preprocess.op(src, param, "reference", boxes=boxes)
    close(preprocess.op(src, param, device, boxes=boxes), expected, 1e-5)


def test_what_lies_outside_the_frame_is_filled(any_device, frame, rgb):
    inside, outside = pixels(
        frame, (20, 20), any_device, [[-5, 350, 15, 370], [600, 0, 700, 50]], fill=3
    )
    assert np.array_equal(
        inside, np.pad(rgb[350:, :15], ((0, 10), (5, 0), (0, 0)), constant_values=3)
    )
    assert (outside == 3).all()


@pytest.mark.parametrize("fit", FITS)
def test_an_empty_box_is_an_image_of_fill(any_device, frame, fit):
    boxes = [[3, 0, 3, 4], [10, 10, 50, 40], [500, 360, 500, 360], [0, 0, 5e-324, 4], [1, 7, 9, 7]]
    result = pixels(frame, (6, 5), any_device, boxes, fit=fit, fill=(3, 5, 7), mean=1)
    assert (result[[0, 2, 3, 4]] == (2, 4, 6)).all()
    alone = pixels(frame, (6, 5), any_device, boxes[1:2], fit=fit, fill=(3, 5, 7), mean=1)
    assert np.array_equal(result[1], alone[0])


def test_an_empty_box_maps_to_its_corner():
    plan = preprocess.plan((9, 9, 3), "uint8", preprocess.Param((4, 4), fit="letterbox"))
    assert plan.mapping([[3, 1, 3, 4]]).to_source([[2, 2]]).tolist() == [[3, 1]]


def test_longer_rows_are_mapped_only_as_the_caller_says():
    param = preprocess.Param((640, 640), fit="letterbox")
    mapping = preprocess.plan((1080, 1920, 3), "uint8", param).mapping()
    found = [[100, 200, 300, 400, 0.9, 17]]
    assert mapping.to_source(found, rows="boxes").tolist() == [[300, 180, 900, 780, 0.9, 17]]
    assert mapping.to_source([found[0][:5]], rows="boxes").tolist() == [[300, 180, 900, 780, 0.9]]
    close(mapping.to_source(found, rows="points"), [[300, 180, 900, 780, 2.7, -369]], 1e-9)
    assert mapping.to_source(np.zeros((0, 6)), rows="boxes").shape == (0, 6)
    for columns, rows, message in [
        (6, None, 'give rows="boxes"'),
        (5, None, 'give rows="boxes"'),
        (5, "points", "even number"),
        (2, "boxes", "at least 4"),
        (4, "box", "rows must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            mapping.to_source(np.zeros((1, columns)), rows=rows)


# Each case has the size after the resize and the crop's corner, as torchvision, timm or
# Transformers find them. A negative corner is padding.
@pytest.mark.parametrize(
    ("shape", "size", "settings", "resized", "corner"),
    [
        ((427, 640), (224, 224), {"crop_fraction": 0.875}, (256, 383), (16, 80)),
        ((427, 640), (256, 256), {"crop_rounding": "floor"}, (256, 383), (0, 63)),
        ((451, 300), (224, 224), {"crop_fraction": 0.95}, (353, 235), (64, 6)),
        ((13, 20), (32, 32), {}, (32, 49), (0, 8)),
        ((90, 140), (30, 40), {}, (30, 47), (0, 4)),
        ((90, 140), (32, 32), {"fit": "stretch_crop", "crop_fraction": 0.9}, (35, 35), (2, 2)),
        ((90, 140), (32, 32), {"fit": "letterbox_crop", "crop_fraction": 0.9}, (22, 35), (-5, 2)),
        ((90, 140), (32, 32), {"fit": "letterbox", "align": "top_left"}, (21, 32), (0, 0)),
    ],
)  # fmt: skip
def test_a_resize_and_then_a_crop(any_device, rng, shape, size, settings, resized, corner):
    src = rng.random(shape, np.float32) * 255
    image = Image.fromarray(src).resize(resized[::-1], Image.Resampling.BILINEAR)
    top, left = corner
    expected = image.crop((left, top, left + size[1], top + size[0]))
    gray = {"source": "GRAY", "order": "GRAY", "fit": "resize_crop", "antialias": True}
    close(pixels(src, size, any_device, **gray | settings)[0, ..., 0], expected)


@pytest.mark.parametrize("fit", FITS)
def test_the_mapping_says_where_each_pixel_came_from(fit):
    """In a frame that holds its own coordinates."""
    y, x = np.indices((300, 400), np.float32) + 0.5
    src, boxes = np.stack([x, y, x], -1), np.array([[10.5, 20, 210, 120], [300, 0, 350, 290]])
    plan = preprocess.plan(src.shape, src.dtype, preprocess.Param((40, 50), fit=fit, layout="NHWC"))
    points = np.array([[24.5, 20.5], [26.5, 17.5]])
    close(plan.mapping().to_source(points), plan(src)[0, [20, 17], [24, 26], :2], 1e-3)
    close(
        plan.mapping(boxes).to_source([points, points]),
        plan(src, boxes=boxes)[:, [20, 17], [24, 26], :2],
        1e-3,
    )
    assert np.array_equal(
        plan.mapping().to_source(points.ravel()), plan.mapping().to_source(points).ravel()
    )


def test_there_is_no_full_size_temporary():
    frame, param = np.zeros((3240, 3840), np.uint8), preprocess.Param((224, 224), source="NV12")
    out = preprocess.op(frame, param)
    tracemalloc.start()
    preprocess.op(frame, param, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000
    assert (
        preprocess.plan(frame.shape, "uint8", param).workspace < opkernels.get_num_threads() << 19
    )


@pytest.mark.parametrize(
    ("settings", "boxes", "error", "message"),
    [
        ({"source": "NV13"}, None, ValueError, "source must be one of"),
        ({"order": "YUV"}, None, ValueError, "order must be one of"),
        ({"fit": "pad"}, None, ValueError, "fit must be one of"),
        ({"fit": "crop", "crop_fraction": 1.5}, None, ValueError, "at most 1"),
        ({"crop_fraction": 0.5}, None, ValueError, 'needs fit="crop"'),
        ({"mean": (1, 2)}, None, ValueError, "mean must be a finite number, or 3"),
        ({"fill": 1e39}, None, ValueError, "fill must be a finite number"),
        ({"scale": "2"}, None, TypeError, "scale"),
        ({"std": (1, 0, 1)}, None, ValueError, "std must not be 0"),
        ({"dtype": "int32"}, None, ValueError, "dtype must be one of"),
        ({"matrix": "bt709"}, None, ValueError, "only moves channels"),
        ({}, [0, 0, 4, 4], ValueError, r"shape \(n, 4\)"),
        ({}, [[0, 0, 4, 4], [3, 0, 2, 4]], ValueError, r"x0 <= x1.* box 1 is"),
        ({}, [[0, 0, np.nan, 4]], ValueError, "box 0 is"),
        ({"crop_rounding": "floor"}, None, ValueError, "crop_rounding needs a fit such as"),
        ({"fit": "resize_crop", "crop_rounding": "up"}, None, ValueError, "must be one of"),
        ({"align": "top_left"}, None, ValueError, 'align needs fit="letterbox"'),
        ({"std": 1e-50}, None, ValueError, "float32 overflows"),
        ({}, "all", TypeError, "boxes must be an array"),
    ],
)
def test_bad_input(settings, boxes, error, message):
    with pytest.raises(error, match=message):
        preprocess.op(
            np.zeros((4, 4, 3), np.uint8), preprocess.Param((2, 2), **settings), boxes=boxes
        )


def test_boxes_need_one_frame():
    with pytest.raises(ValueError, match="not a batch of 2"):
        preprocess.op(
            np.zeros((2, 4, 4, 3), np.uint8), preprocess.Param((2, 2)), boxes=[[0, 0, 1, 1]]
        )


@pytest.mark.sample(cpu={"dtype": ["int8"]}, opencl={"dtype": ["int8"], "crops": [{}]})
@pytest.mark.parametrize("crops", [{}, {"transforms": [[[0.1, 0.01, -3], [0, 0.1, 2]]]}])
@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 120), ("int8", -8)])
def test_a_quantised_input_is_written_directly(any_device, frame, dtype, zero, crops):
    settings = {"size": (40, 40), "source": "NV12", "scale": 1 / 255, "mean": MEAN, "std": STD}
    levels = preprocess.op(frame, preprocess.Param(**settings), "reference", **crops) / 0.012 + zero
    param = preprocess.Param(**settings, dtype=dtype, quant=(0.012, zero))
    result, limits = preprocess.op(frame, param, any_device, **crops), np.iinfo(dtype)
    assert (result.dtype, result.min(), result.max()) == (dtype, limits.min, limits.max)
    close(result, levels.clip(limits.min, limits.max), 0.51)
