"""Refusals and costs are pure, so these need no device."""

import numpy as np
import pytest

import opkernels
from opkernels import conv2d, conv_gemm
from opkernels._backends.cpu import target
from opkernels._backends.cuda.traits import Traits
from opkernels._core.kernel import choose, pin
from opkernels._runtime.registry import problem_of

H100, A100, T4 = Traits(90, 132, 232448), Traits(80, 108, 166912), Traits(75, 40, 65536)


def problem(size, channels, out, taps, dtype="float16", batch=8, **settings):
    weight = np.zeros((out, channels // settings.get("groups", 1), taps, taps), np.float16)
    param = conv2d.Param(weight, **{"padding": "same", "layout": "NHWC"} | settings)
    return problem_of(param, (batch, size, size, channels), dtype)


def chosen(p, traits, kind="cuda"):
    return choose(conv_gemm._KERNELS, p, kind, traits)


@pytest.mark.parametrize(
    ("dtype", "card", "expected"),
    [
        ("float16", H100, "hopper"), ("float32", H100, "hopper"), ("float16", A100, "mma"),
        ("float16", T4, "mma"), ("float32", T4, "general"),
    ],
)  # fmt: skip
def test_each_card_gets_its_tensor_cores(dtype, card, expected):
    assert expected in chosen(problem(56, 128, 128, 3, dtype), card).name


@pytest.mark.parametrize("card", [H100, A100, T4], ids=["H100", "A100", "T4"])
def test_first_layers_get_the_patch(card):
    assert "patch" in chosen(problem(300, 3, 48, 5, stride=2), card).name


@pytest.mark.parametrize("channels", [8, 24, 100, 200])
def test_any_number_of_channels_stays_on_tensor_cores(channels):
    assert "general" not in chosen(problem(56, channels, 72, 3), H100).name


def test_a_deep_layer_with_few_pixels_is_split():
    for size, batch, expected in (6, 1, True), (60, 8, False):
        p = problem(size, 640, 256, 3, batch=batch)
        assert (chosen(p, H100).schedule(p, H100).splits > 1) == expected


def test_a_small_nchw_layer_takes_one_launch_and_a_large_one_two():
    param = conv2d.Param(np.zeros((64, 64, 3, 3)))
    for batch, launches in (1, 1), (64, 2):
        p = problem_of(param, (batch, 64, 28, 28), "float16")
        assert chosen(p, H100).launches(p) == launches


def test_the_patch_is_not_gathered_from_hundreds_of_planes():
    p = problem_of(conv2d.Param(np.zeros((256, 256, 1, 1))), (8, 256, 14, 14), "float16")
    assert "patch" not in chosen(p, H100).name


def test_a_wide_layer_with_few_channels_reuses_its_halo():
    assert chosen(problem(200, 32, 32, 3), H100).halo


@pytest.mark.parametrize(("dtype", "taps"), [("float32", 127), ("float16", 255)])
def test_sums_too_long_for_tensor_cores_go_elsewhere(dtype, taps):
    assert "general" in chosen(problem(260, 8, 64, taps, dtype), H100).name


def test_bytes_with_too_many_ways_to_cross_the_border_go_elsewhere():
    quant, weight = conv2d.Quant((1, 9), (1, 0), (1, 0)), np.zeros((128, 1, 31, 31), np.int8)
    param = conv2d.Param(weight, padding="same", groups=128, quant=quant)
    assert "general" in chosen(problem_of(param, (1, 128, 56, 56), "B"), H100).name


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"stride": 9}, "strides up to 8"),
        ({"dilation": 200}, "128 pixels"),
    ],
)
def test_what_tma_cannot_do_goes_to_another_kernel(settings, reason):
    p = problem(56, 64, 64, 3, **settings)
    assert "mma" in chosen(p, H100).name
    with pytest.raises(opkernels.UnsupportedError, match=reason):
        pin("gemm_hopper_64x64", conv_gemm._KERNELS, p, "cuda", H100)


@pytest.mark.parametrize("isa", list(target.LANES))
def test_a_new_image_size_keeps_the_cpu_kernel(isa):
    traits = target.Traits(isa, 4)
    for out in (3, 24, 64, 100):
        assert (
            len(
                {
                    chosen(problem(size, 8, out, 3, "float32", batch), traits, "cpu")
                    for size in (1, 7, 224)
                    for batch in (0, 1, 64)
                }
            )
            == 1
        )


def test_an_unknown_kernel_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"kernel must be one of gemm_.* not 'best'"):
        conv2d.plan((1, 1, 3, 3), "float32", conv2d.Param(np.ones((1, 1, 1, 1))), kernel="best")
