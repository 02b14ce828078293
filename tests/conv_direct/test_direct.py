import numpy as np
import pytest

from opkernels import conv_direct, testing


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("channels", "multiplier", "taps", "settings"),
    [
        (40, 1, (31, 31), {}),  # more taps than one running sum takes
        (24, 1, (90, 3), {}),
        (1100, 1, (3, 3), {"stride": 2}),
        (16, 1, (4, 2), {"stride": (3, 5), "dilation": (2, 7)}),
        (32, 3, (5, 5), {"stride": 2}),
        (5, 2, (3, 3), {"dilation": 4}),
    ],
)
def test_depthwise(plans, device, rng, layout, channels, multiplier, taps, settings):
    sizes = {"N": 2, "C": channels, "H": 17, "W": 23}
    x = rng.standard_normal([sizes[axis] for axis in layout], np.float32)
    weight = rng.standard_normal((channels * multiplier, 1, *taps))
    param = conv_direct.Param(weight, groups=channels, padding="same", layout=layout, **settings)
    for plan in plans(x, param, device, prefix="direct"):
        testing.assert_conv_close(plan(x), x, param, kernel=plan.kernel)


def test_one_channel_is_no_plane_when_it_is_part_of_a_concatenation(opencl, rng):
    param = conv_direct.Param(rng.standard_normal((1, 1, 3, 3)), layout="NHWC")
    (kernel,) = (k for k in testing.kernels(opencl) if k.name == "direct_cpu_3s1_7x8x1")
    testing.Checker().check(kernel, opencl, testing.Case(param, (1, 5, 10, 1), "float32", pitch=1))
