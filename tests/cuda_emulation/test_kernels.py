"""The CUDA kernels pass the checker on emulated cards, and a wrong index does not.

Without OPKERNELS_TEST_ALL, one convolution kernel of each class stands for the others.
"""

import os
from pathlib import Path

import hypothesis
import numpy as np
import pytest

from opkernels import conv2d, conv_grad_input, cvt_color, functional, ndimage, preprocess, testing
from opkernels._kernels.conv.param import GuardedParam
from tests.conv.even_lines import check_channels_first_with_even_lines
from tests.conv.slabs import check_repacking_in_slabs
from tests.conv.test_layout import assert_packs_as_the_host
from tests.conv_fft.test_guard import assert_as_a_direct_sum, exact_and_magnitude
from tests.cuda_emulation.device import CARDS, emulated
from tests.filter.tiles import check_fft_tile
from tests.gradients.test_operators import check_channels_first_in_slabs

ALL = bool(os.environ.get("OPKERNELS_TEST_ALL"))
FILES = sorted((Path(__file__).parents[2] / "kernels_cuda").rglob("*.cu"))
EXAMPLES = {75: 25, 80: 25} if ALL else {75: 3, 80: 4}
MAX_COST = 1000 if ALL else 100  # These are microseconds on a card. The host takes far longer.


def kernels_of(capability):
    with emulated(capability):
        kernels = testing.kernels("cuda")
    firsts = {type(k) if k.family.startswith("conv") else k: k for k in reversed(kernels)}
    return [k for k in kernels if ALL or k in firsts.values()]


def layers(dtype):
    """They have ragged tiles and a border, and between them each number format of `dtype`."""
    rng, shape = np.random.default_rng(0), (72, 20, 3, 3)
    if dtype == "uint8":  # The second one's weights fit int8 only less an offset.
        weight = rng.integers(-128, 128, shape, np.int8)
        variants = [{"quant": conv2d.Quant((1, 120), (1e-3, zero), (1, 128))} for zero in (0, 3)]
    else:
        weight = rng.standard_normal(shape, np.float32) / 13
        variants = [{"precision": "exact"}] + [{"precision": "fast"}] * (dtype == "float32")
    params = (conv2d.Param(weight, padding=1, layout="NHWC", **variant) for variant in variants)
    return [testing.Case(param, (2, 7, 19, 20), dtype) for param in params]


def cases_for(kernel, capability):
    cases = (case for dtype in kernel.dtypes for case in layers(dtype))
    return [case for case in cases if not kernel.why_unsupported(case.problem, CARDS[capability])]


def tensor_core_builds(kernel, capability):
    cases = cases_for(kernel, capability) if kernel.family == "conv" else []
    sources = {source for case in cases for source in kernel.sources(case.problem)}
    return {source for source in sources if "mma.sync" in source.text()}


def parametrize(pairs):
    params = [pytest.param(c, kernel, id=f"sm_{c}-{kernel}") for c, kernel in pairs]
    return pytest.mark.parametrize(("card", "kernel"), params, indirect=["card"])


def convolve_with_resident_weights(card, dtype):
    rng = np.random.default_rng(0)
    x, weight, bias = (
        rng.standard_normal(shape).astype(dtype) for shape in [(1, 5, 9, 9), (7, 5, 3, 3), (7,)]
    )
    y = functional.conv2d(*map(card.upload, (x, weight, bias)))
    testing.assert_conv_close(card.download(y), x, conv2d.Param(weight, bias))


def filter_with_a_guard(taps):
    """The image fades from bright to zero, so that the guard takes each of its ways."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 2, 40, 45), np.float32) * np.geomspace(1e-24, 1, 45, dtype="f")
    weight = rng.standard_normal((4, 1, *taps), np.float32)
    for source, filters in (x, weight), (np.rint(99 * x), np.rint(9 * weight)):
        source[abs(source) < 1e-20] = 0
        param = GuardedParam(filters, padding="same", groups=2)
        result = conv2d.plan(x.shape, "f", param, "cuda", kernel="fft_1024")(source)
        exact, magnitude = exact_and_magnitude(source, param)
        assert_as_a_direct_sum(result, exact, magnitude)
    assert np.array_equal(result, exact)


def crop_a_mosaic_with_resident_boxes(card):
    mosaic = np.random.default_rng(0).integers(0, 256, (21, 35), np.uint8)
    demosaic, crop = cvt_color.Param("BayerGB2RGB"), preprocess.Param((5, 7), fit="letterbox")
    boxes = np.float32([[-3, 0, 20.5, 21], [4, 4, 4, 9]])
    rgb = cvt_color.op(card.upload(mosaic), demosaic)
    exact = preprocess.op(
        cvt_color.op(mosaic, demosaic, "reference"), crop, "reference", boxes=boxes
    )
    result = preprocess.op(rgb, crop, boxes=card.upload(boxes))
    np.testing.assert_allclose(card.download(result), exact, atol=0.01)


def filter_with_long_windows():
    x = np.random.default_rng(0).integers(0, 99, (40, 300), np.uint8)
    calls = (ndimage.uniform_filter, 17), (ndimage.gaussian_filter, (900, 0)), (ndimage.sobel, 0)
    for call, argument in calls:
        assert np.array_equal(
            call(x, argument, device="cuda"), call(x, argument, device="reference")
        )


def fold_a_border():
    param = conv_grad_input.Param(np.ones((1, 1, 3)), 3, padding=1, padding_mode="replicate")
    assert conv_grad_input.op(np.float32([[[1, 10, 100]]]), param, "cuda").tolist() == [
        [[12, 111, 210]]
    ]


KERNELS = [(capability, kernel) for capability in CARDS for kernel in kernels_of(capability)]
TENSOR_KERNELS = [(c, kernel) for c, kernel in KERNELS if tensor_core_builds(kernel, c)]


# Only the tensor cores' kernels differ much on the older card.
@parametrize([(c, k) for c, k in KERNELS if ALL or c == 80 or "mma" in k.name])
def test_random_cases(card, kernel):
    def is_small(case):
        if kernel.family == "filter":  # Its costs are not times.
            return case.problem.outputs_count < 100 * MAX_COST
        if kernel.family == "conv_transpose":  # Its costs only rank its kernels.
            return True
        return kernel.cost(case.problem, card.traits) < MAX_COST

    @hypothesis.settings(
        max_examples=EXAMPLES[card.traits.capability],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(testing.cases(kernel, "cuda").filter(is_small))
    def check(case):
        testing.Checker().check(kernel, "cuda", case)

    check()


@parametrize(TENSOR_KERNELS)
def test_each_format_of_the_tensor_cores(card, kernel):
    for case in cases_for(kernel, card.traits.capability):
        testing.Checker().check(kernel, "cuda", case)
    assert tensor_core_builds(kernel, card.traits.capability) <= card.launched


@parametrize([(c, k) for c, k in TENSOR_KERNELS if c == 80 and k.name.startswith("gemm")])
def test_channels_first_with_even_lines(card, kernel):
    check_channels_first_with_even_lines("cuda", kernel)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_weights_that_are_packed_on_the_card(card, dtype):
    convolve_with_resident_weights(card, dtype)


def test_a_weight_gradient_in_slabs(card, monkeypatch):
    check_channels_first_in_slabs("cuda", monkeypatch)


@pytest.mark.parametrize(("dtype", "parts"), [("float32", 1), ("float32", 2), ("float16", 0)])
def test_the_card_packs_for_tensor_cores_as_the_host_does(card, rng, dtype, parts):
    depth = 3, 2, 16 // np.dtype(dtype).itemsize
    assert_packs_as_the_host(card, rng, (2, 2, 8), depth, dtype, parts, dtype)


def test_a_guarded_filter_in_several_pieces(card):
    filter_with_a_guard((35, 21))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fft_tiles_of_each_size(card, dtype, monkeypatch):
    for levels in range(10, 19):
        check_fft_tile("cuda", dtype, levels, monkeypatch)


def test_every_file_runs_but_hoppers(card):
    for kernel in kernels_of(card.traits.capability):
        cases = cases_for(kernel, card.traits.capability) if kernel.family == "conv" else []
        for case in cases[:1]:
            testing.Checker().check(kernel, "cuda", case)
        testing.Checker().explore(kernel, "cuda", examples=1)
    convolve_with_resident_weights(card, "float32")
    filter_with_a_guard((9, 9))
    crop_a_mosaic_with_resident_boxes(card)
    filter_with_long_windows()
    fold_a_border()
    emulable = {file.stem for file in FILES if "wgmma" not in file.read_text("utf-8")}
    assert {source.function for source in card.launched} == emulable


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("threadIdx.x", "(threadIdx.x ^ 1)"),
        ("blockIdx.x", "(blockIdx.x + 1)"),
        ("__syncthreads()", "void()"),
    ],
)
def test_planted_faults_are_caught(card, monkeypatch, right, wrong):
    """Only the kernel's own function is changed, and so it disagrees with its helpers."""
    kernel = next(k for c, k in TENSOR_KERNELS if c == card.traits.capability)
    case = cases_for(kernel, card.traits.capability)[0]
    testing.Checker().check(kernel, "cuda", case)

    def spoilt(source):
        helpers, start, body = source.text().partition('extern "C" __global__')
        return helpers + start + (body.replace(right, wrong) if "mma.sync" in helpers else body)

    monkeypatch.setattr(card, "text", spoilt)
    with pytest.raises(AssertionError):
        testing.Checker().check(kernel, "cuda", case)


def test_softsign_of_a_number_whose_fast_reciprocal_is_zero(card):
    param = conv2d.Param(np.ones((1, 1, 1, 1)), activation="softsign")
    result = conv2d.op(np.float32([[[[-3e38, 1, 9e37]]]]), param, "cuda")
    np.testing.assert_allclose(result.ravel(), [-1, 0.5, 1], 1e-6)


def test_a_channels_first_volume_is_repacked_in_slabs(card, monkeypatch):
    check_repacking_in_slabs("cuda", monkeypatch)
