"""FFmpeg's formats, PyAV's frames, and chroma that is filtered."""

import io
import itertools
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageDraw

from opkernels import cvt_color, preprocess
from opkernels._backends.cuda.traits import Traits
from opkernels._core.dtypes import UINT8
from opkernels._core.kernel import choose
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.pixels.formats import FORMATS
from opkernels.cvt_color import cuda
from tests.cvt_color.test_standards import LUMA, levels

av = pytest.importorskip("av")
TO_RGB = cvt_color.Param(target="rgb24")
NAMES = [
    name.lower()
    for name, fmt in FORMATS.items()
    if not fmt.mosaic and (name.islower() or name in ("NV12", "NV21", "RGBA", "BGRA", "GRAY"))
]


def planes_of(frame):
    dtype = np.uint8 if frame.format.components[0].bits == 8 else np.uint16
    return [
        np.frombuffer(p, dtype).reshape(p.height, -1)[:, : p.width].astype(float)
        for p in frame.planes
    ]


def exact_rgb(frame, matrix, range_, siting="left"):
    """Return the standard's R, G and B from 0 to 1, with chroma interpolated where it lies."""
    y, *chroma = planes_of(frame)
    for axis, offset in enumerate((0.5 * (siting != "top_left"), 0.5 * (siting == "center"))):
        if (count := chroma[0].shape[axis]) < y.shape[axis]:
            at = (np.arange(y.shape[axis]) - offset) / 2
            line = lambda row, at=at, count=count: np.interp(at, np.arange(count), row)  # noqa: E731
            chroma = [np.apply_along_axis(line, axis, plane) for plane in chroma]
    bits = frame.format.components[0].bits
    (kr, kg, kb), (black, luma_span, chroma_span) = LUMA[matrix], levels(range_, bits)
    y, (pb, pr) = (y - black) / luma_span, ((c - 2 ** (bits - 1)) / chroma_span for c in chroma)
    r, b = y + 2 * (1 - kr) * pr, y + 2 * (1 - kb) * pb
    return np.clip(np.stack([r, (y - kr * r - kb * b) / kg, b], -1), 0, 1)


def decoded(photo, codec, pix_fmt, **tags):
    """Encode a short clip, and return its last frame as the decoder gives it."""
    with av.open(file := io.BytesIO(), "w", format="matroska") as container:
        quiet = {"x265-params": "log-level=none:pools=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, 25, quiet)
        for name, value in {"height": 126, "width": 202, "pix_fmt": pix_fmt, **tags}.items():
            setattr(stream.codec_context, name, value)
        for shift in range(3):
            frame = av.VideoFrame.from_ndarray(photo[:126, 100 + shift :][:, :202].copy(), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    with av.open(io.BytesIO(file.getvalue())) as container:
        return list(container.decode(video=0))[-1]


@pytest.mark.sample(cpu={"matrix": ["bt709", "bt2020"]}, opencl={"matrix": ["bt709"]})
@pytest.mark.parametrize(
    ("codec", "pix_fmt", "tags", "matrix", "range_"),
    [
        ("libx264", "yuv420p", {"colorspace": 1}, "bt709", "limited"),
        ("libx264", "yuv422p", {"color_range": 2}, "bt601", "full"),
        ("libx264", "yuv444p", {}, "bt601", "limited"),
        ("libx265", "yuv420p10le", {"colorspace": 9}, "bt2020", "limited"),
    ],
)
def test_a_decoded_frame_follows_its_tags(any_device, photo, codec, pix_fmt, tags, matrix, range_):
    frame = decoded(photo, codec, pix_fmt, **tags)
    exact = exact_rgb(frame, matrix, range_, "center" if "j" in frame.format.name else "left")
    assert np.abs(cvt_color.op(frame, TO_RGB, any_device) - 255 * exact).max() < 0.7
    deep = cvt_color.op(frame, cvt_color.Param(target="rgb48le"), "reference")
    assert np.abs(deep - 65535 * exact).max() < 0.7
    param = preprocess.Param((126, 202), layout="NHWC", scale=1 / 255)
    assert np.abs(preprocess.op(frame, param, "reference")[0] - exact).max() < 0.7 / 255


@pytest.mark.parametrize("siting", ["left", "center", "top_left"])
@pytest.mark.parametrize("name", ["yuv420p", "yuv422p12le", "yuv420p16le", "yuv444p10le"])
def test_chroma_is_interpolated_at_its_site(rng, name, siting):
    frame = av.VideoFrame(37, 21, name)
    for plane in frame.planes:
        bits = frame.format.components[0].bits
        samples = np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16)
        samples[:] = rng.integers(0, 2**bits, samples.size)
    param = cvt_color.Param(target="rgb48le", siting=siting, matrix="bt709", range="full")
    exact = 65535 * exact_rgb(frame, "bt709", "full", siting)
    assert np.abs(cvt_color.op(frame, param, "reference") - exact).max() < 0.7


@pytest.mark.parametrize("name", NAMES)
def test_every_format_is_laid_out_as_ffmpegs(name):
    """A smooth picture hides how each library filters its chroma."""
    y, x = np.indices((40, 64))
    rgb = np.uint8(np.stack([60 + x, 200 - y - x, 90 + y], -1))
    expected = rgb @ np.array([LUMA["bt601"]] * 3).T if name.startswith("gray") else rgb
    # swscale cannot write nv20le, so only our own frame is read back.
    if name != "nv20le":
        range_ = "JPEG" if name.startswith(("yuvj", "gray")) else "MPEG"
        theirs = av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(
            format=name, dst_color_range=range_
        )
        assert np.abs(cvt_color.op(theirs, TO_RGB, "reference") - expected.astype(float)).max() <= 3
    ours = cvt_color.op(rgb, cvt_color.Param(source="rgb24", target=name), "reference")
    back = cvt_color.op(ours, cvt_color.Param(source=name, target="rgb24"), "reference")
    assert np.abs(back - expected.astype(float)).max() <= 2


PAIRS = [
    *((name, "rgb24") for name in NAMES), *(("bgr24", name) for name in NAMES),
    ("yuv420p10le", "nv12"), ("yuyv422", "yuv420p"), ("yuv444p", "p010le"), ("nv12", "gray16le"),
    ("rgb48le", "yuv422p10le"), ("bayer_gbrg16le", "rgb24"), ("bayer_rggb8", "gbrp"),
]  # fmt: skip


@pytest.mark.sample(cpu={"pair": PAIRS[5::19]}, opencl={"pair": PAIRS[11::29]})
@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_devices_give_the_references_bytes(device, rng, pair):
    rgb = rng.integers(0, 256, (2, 14, 1100, 3), np.uint8)
    like = {"bayer_gbrg16le": "gray16le", "bayer_rggb8": "gray"}.get(pair[0], pair[0])
    src = cvt_color.op(rgb, cvt_color.Param(source="rgb24", target=like), "reference")
    param = cvt_color.Param(source=pair[0], target=pair[1])
    assert np.array_equal(cvt_color.op(src, param, device), cvt_color.op(src, param, "reference"))


def round_trip(rgb, device="reference", **settings):
    yuv = cvt_color.op(rgb, cvt_color.Param(source="rgb24", target="yuv420p", **settings), device)
    return cvt_color.op(yuv, cvt_color.Param(source="yuv420p", target="rgb24", **settings), device)


def red_text():
    image = Image.new("RGB", (320, 120), "white")
    for line, size in enumerate((10, 14, 20, 28)):
        ImageDraw.Draw(image).text((4, 26 * line), "Thin red text, 0123", "red", font_size=size)
    return np.asarray(image)


@pytest.mark.parametrize(
    ("picture", "siting"), [*itertools.product(["photo", "text"], ["left", "center"])]
)
def test_a_round_trip_loses_no_more_than_swscales(photo, picture, siting):
    rgb = photo if picture == "photo" else red_text()
    theirs = av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(format="yuv420p")
    errors = round_trip(rgb, siting=siting), theirs.to_ndarray(format="rgb24")
    ours, swscale = (np.square(each - rgb.astype(float)).mean() for each in errors)
    assert ours <= swscale


def test_a_thin_red_line_stays_red_on_any_row():
    seen = []
    for row in 8, 9:
        rgb = np.zeros((18, 16, 3), np.uint8)
        rgb[row, :, 0] = 255
        seen.append(round_trip(rgb)[row, 8].tolist())
    red, green, blue = seen[0]
    assert seen[0] == seen[1]
    assert red > 3 * max(green, blue)


def test_from_yuv_to_yuv_the_options_describe_the_target():
    frame = av.VideoFrame.from_ndarray(np.full((6, 4), 255, np.uint8), "yuv420p")
    frame.color_range, frame.colorspace = 2, 1
    for range_, white in (None, 235), ("limited", 235), ("full", 255):
        param = cvt_color.Param(target="nv12", range=range_)
        assert cvt_color.op(frame, param, "reference")[0, 0] == white
    with pytest.raises(ValueError, match="keeps the source's matrix"):
        cvt_color.op(frame, cvt_color.Param(target="nv12", matrix="bt601"))


def test_deep_samples_that_would_saturate_bytes_get_a_warning():
    with pytest.warns(UserWarning, match="scale=1 / 257") as caught:
        preprocess.Param((8, 8), source="yuv420p10le", dtype="uint8")
    assert caught[0].filename == __file__


def test_a_frame_is_read_in_place():
    frame, out = av.VideoFrame(1918, 1080, "yuv420p"), np.empty((1080, 1918, 3), np.uint8)
    cvt_color.op(frame, TO_RGB, out=out)
    tracemalloc.start()
    cvt_color.op(frame, TO_RGB, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000


def test_a_frame_that_a_filter_flipped(photo):
    frame, graph = (
        av.VideoFrame.from_ndarray(photo, "rgb24").reformat(format="yuv420p"),
        av.filter.Graph(),
    )
    source = graph.add_buffer(width=512, height=512, format="yuv420p", time_base=1)
    graph.link_nodes(source, graph.add("vflip"), graph.add("buffersink")).configure()
    graph.push(frame)
    assert np.array_equal(cvt_color.op(graph.pull(), TO_RGB), cvt_color.op(frame, TO_RGB)[::-1])


@pytest.mark.parametrize(("curve", "name"), [(16, "PQ"), (18, "HLG")])
def test_hdr_gets_a_warning_at_the_callers_line(photo, curve, name):
    frame = decoded(photo, "libx265", "yuv420p10le", colorspace=9, color_trc=curve)
    for op, param in (cvt_color.op, TO_RGB), (preprocess.op, preprocess.Param((8, 8))):
        with pytest.warns(UserWarning, match=f"tagged {name}, but no transfer curve") as caught:
            op(frame, param, "reference")
        assert caught[0].filename == __file__


def test_bad_frames_and_names():
    frame = av.VideoFrame(16, 16, "yuv420p")
    with pytest.raises(ValueError, match="source is NV12, but the frame is in yuv420p"):
        cvt_color.op(frame, cvt_color.Param(source="nv12", target="rgb24"))
    with pytest.raises(ValueError, match="yuv410p cannot be read"):
        cvt_color.op(av.VideoFrame(16, 16, "yuv410p"), TO_RGB)
    with pytest.raises(TypeError, match="names its own format"):
        cvt_color.op(frame, cvt_color.Param("YUV2RGB_I420"))
    with pytest.raises(TypeError, match="needs a PyAV frame, or else source"):
        cvt_color.op(np.zeros((6, 4), np.uint8), TO_RGB)
    with pytest.raises(ValueError, match=r"such as .*yuv420p10le.*not 'yuv420p10be'"):
        cvt_color.Param(source="yuv420p10be", target="rgb24")
    with pytest.raises(ValueError, match="can only be read"):
        cvt_color.Param(source="rgb24", target="bayer_rggb8")
    frame.colorspace = 8  # YCgCo
    with pytest.raises(ValueError, match=r"number 8 in H\.273"):
        cvt_color.op(frame, TO_RGB)


@pytest.mark.parametrize(
    ("width", "is_wide"),
    [(640, True), (1000, False), (1280, False), (1920, True), (2100, False), (3840, True)],
)
def test_cudas_wide_kernel_is_chosen_only_if_its_lanes_are_busy(width, is_wide):
    param = cvt_color.Param(source="rgb24", target="yuv420p")
    problem = param._problem(TensorSpec((8, 2160, width, 3), UINT8))
    chosen = choose(cuda.KERNELS, problem, "cuda", Traits(90, 132, 227 << 10))
    assert ("wide" in chosen.name) == is_wide
