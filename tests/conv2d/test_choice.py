"""The cost model's choices, which are pure functions of the problem."""

import numpy as np
import pytest

from opkernels import conv2d
from opkernels._backends.cpu.target import LANES, Traits
from opkernels._backends.cuda import traits
from opkernels._core.kernel import choose
from opkernels._runtime.registry import problem_of
from opkernels.conv2d.choice import kernels as conv_kernels

H100 = traits.Traits(90, 132, 232448)


@pytest.mark.parametrize("isa", list(LANES))
@pytest.mark.parametrize(
    ("shape", "weight", "settings", "algorithm"),
    [
        ((1, 48, 48, 128), (128, 128, 3, 3), {}, "winograd"),
        ((1, 20, 20, 128), (128, 128, 1, 7), {}, "winograd"),
        ((1, 48, 48, 128), (128, 128, 3, 3), {"stride": 2}, "gemm"),
        ((1, 48, 48, 128), (256, 128, 1, 1), {}, "gemm"),
        ((1, 2, 2, 1024), (1024, 1024, 3, 3), {}, "gemm"),  # the weights cost most
        ((1, 48, 48, 96), (96, 1, 3, 3), {"groups": 96}, "direct_depthwise_3s1"),
        ((1, 900, 900, 1), (1, 1, 3, 3), {}, "direct"),
        ((1, 900, 900, 1), (1, 1, 25, 25), {}, "fft"),
        ((1, 56, 56, 256), (256, 256, 9, 9), {}, "fft_2x"),  # larger tiles would take 1 GiB
        ((1, 200, 200, 48), (2, 48, 11, 11), {}, "fft"),
    ],
)
def test_each_algorithm_wins_on_its_own_ground(isa, shape, weight, settings, algorithm):
    param = conv2d.Param(np.zeros(weight, np.float16), padding="same", layout="NHWC", **settings)
    p = problem_of(param, shape, "float32")
    (kernel,) = {choose(conv_kernels(), p, "cpu", Traits(isa, threads)) for threads in (1, 2, 64)}
    assert kernel.name.startswith(algorithm)


@pytest.mark.parametrize(
    ("shape", "weight", "dtype", "algorithm"),
    [
        ((8, 48, 48, 256), (256, 256, 3, 3), "float16", "gemm"),
        ((16, 32, 32, 512), (512, 512, 3, 3), "float32", "winograd"),
        ((8, 48, 48, 96), (96, 1, 3, 3), "float16", "direct_depthwise"),
        ((8, 48, 48, 96), (96, 4, 3, 3), "float16", "direct_groups"),
        ((1, 3000, 3000, 1), (1, 1, 3, 3), "float32", "direct"),
        ((1, 3000, 3000, 1), (1, 1, 25, 25), "float32", "fft"),
    ],
)
def test_each_algorithm_wins_on_its_own_ground_on_cuda(shape, weight, dtype, algorithm):
    param = conv2d.Param(np.zeros(weight, dtype), groups=shape[3] // weight[1], layout="NHWC")
    p = problem_of(param, shape, dtype)
    assert choose(conv_kernels(), p, "cuda", H100).name.startswith(algorithm)


@pytest.mark.parametrize(("side", "channels"), [(56, 64), (28, 256)])
def test_a_small_card_does_not_take_fft_for_3x3(side, channels):
    param = conv2d.Param(np.zeros((channels, channels, 3, 3)), padding=1, layout="NHWC")
    p = problem_of(param, (32, side, side, channels), "f")
    assert "fft" not in choose(conv_kernels(), p, "cuda", traits.Traits(75, 40, 65536)).name


@pytest.mark.parametrize("shape", [(0, 9, 9, 64), (1, 3, 3, 64), (2**20, 200, 200, 64)], ids=str)
def test_cuda_has_a_choice_at_the_extremes(shape):
    p = problem_of(conv2d.Param(np.zeros((64, 64, 3, 3)), layout="NHWC"), shape, "f")
    assert 0 <= choose(conv_kernels(), p, "cuda", H100).cost(p, H100) < np.inf


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("channels", "groups"), [(144, 1), (144, 144), (1, 1)])
def test_workspace_does_not_grow_with_the_image(plans, threads, layout, channels, groups):
    threads(1)
    weight = np.ones((channels, channels // groups, 3, 3))
    param = conv2d.Param(weight, padding=1, groups=groups, layout=layout)
    for n, h, w in [(1, 56, 56), (64, 2000, 2000), (1, 1, 10**6), (1, 10**6, 1), (10**5, 3, 3)]:
        sizes = {"N": n, "C": channels, "H": h, "W": w}
        for plan in plans(np.broadcast_to(np.float32(0), [sizes[a] for a in layout]), param):
            mebibytes = {"fft": 3, "winograd": 1.25}.get(plan.kernel.split("_")[0], 0.5)
            assert plan.workspace < (2 if "amx" in plan.kernel else mebibytes) * 2**20, plan


def test_an_empty_batch(plans):
    x = np.zeros((0, 4, 9, 9), np.float32)
    for plan in plans(x, conv2d.Param(np.ones((4, 1, 3, 3)), groups=4)):
        assert plan(x).shape == (0, 4, 7, 7)
    assert conv2d.op(x, conv2d.Param(np.ones((2, 4, 3, 3)))).shape == (0, 2, 7, 7)
