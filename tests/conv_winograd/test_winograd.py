import numpy as np
import pytest

import opkernels
from opkernels import conv_winograd, testing
from opkernels.conv_winograd import matrices
from opkernels.conv_winograd.filtering import SIZES


@pytest.mark.parametrize(
    "f", sorted({f for k in conv_winograd._KERNELS for f in (k.y, k.x)}), ids=str
)
def test_the_matrices_correlate(rng, f):
    d, g = rng.standard_normal(f.inputs), rng.standard_normal(f.taps)
    products = (f.weight_matrix @ g) * (matrices.input_matrix(f.inputs) @ d)
    y = matrices.output_matrix(f.inputs, f.outputs) @ products
    assert y == pytest.approx(np.correlate(d, g), abs=1e-12)


@pytest.mark.sample(opencl={"taps": [(3, 3)]})
@pytest.mark.parametrize("taps", SIZES, ids=str)
def test_deep_layers_keep_the_bound(plans, device, rng, taps):
    x = rng.standard_normal((1, 18, 18, 1024), np.float32)
    param = conv_winograd.Param(rng.standard_normal((16, 1024, *taps)), layout="NHWC")
    for plan in plans(x, param, device, prefix="winograd"):
        assert testing.assert_conv_close(plan(x), x, param, kernel=plan.kernel) < 7e-6


@pytest.mark.sample(opencl={"taps": [(3, 3)]})
@pytest.mark.parametrize("taps", SIZES, ids=str)
def test_an_image_smaller_than_the_kernel_keeps_the_bound(plans, device, rng, taps):
    x = rng.standard_normal((24, 1, 1, 128), np.float32)
    weight, padding = rng.standard_normal((64, 128, *taps)), [(n - 1, 0) for n in taps]
    param = conv_winograd.Param(weight, padding=padding, layout="NHWC")
    for plan in plans(x, param, device, prefix="winograd"):
        testing.assert_conv_close(plan(x), x, param, kernel=plan.kernel)


@pytest.mark.parametrize(
    ("taps", "settings", "reason"),
    [
        ((4, 4), {}, "kernels of 3×3, 5×5, .* not 4×4"),
        ((1, 1), {}, "not 1×1"),
        ((3, 3), {"stride": 2}, "no stride or dilation"),
        ((1, 5), {"dilation": 2}, "no stride or dilation"),
    ],
)
def test_refusals_say_why(taps, settings, reason):
    param = conv_winograd.Param(np.ones((1, 1, *taps)), **settings)
    with pytest.raises(opkernels.UnsupportedError, match=reason):
        conv_winograd.plan((1, 1, 9, 9), "float32", param)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (40, 2), (150, 1)])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_missing_data_leaves_the_other_outputs_to_the_transforms(
    device, rng, channels, groups, layout
):
    """A direct sum, which is far slower, would give other bits than zeros in the gaps do."""
    x = rng.standard_normal((2, channels, 19, 23), np.float32)
    x[rng.random(x.shape) < 0.02 / channels] = np.nan
    x = x if layout == "NCHW" else x.transpose(0, 2, 3, 1)
    weight = rng.standard_normal((40, channels // groups, 3, 3))
    param = conv_winograd.Param(weight, padding=1, groups=groups, layout=layout)
    for kernel in testing.kernels(device, "conv"):
        if kernel.name.endswith("4x4_3x3") and "float32" in kernel.dtypes:
            plan = conv_winograd.plan(x.shape, x.dtype, param, device, kernel=kernel.name)
            result = plan(x)
            testing.assert_conv_close(result, x, param, kernel=kernel.name)
            known = ~np.isnan(result)
            assert 0.5 < known.mean() < 0.99
            assert np.array_equal(result[known], plan(np.nan_to_num(x))[known])


@pytest.mark.parametrize("dilation", [(2, 3), (5, 1), (9, 12)])
@pytest.mark.parametrize(("channels", "mode"), [(32, "zeros"), (5, "zeros"), (16, "reflect")])
def test_dilated_layers_are_tiled_by_phases(plans, rng, dilation, channels, mode):
    x = rng.standard_normal((2, 37, 50, channels), np.float32)
    param = conv_winograd.Param(
        rng.standard_normal((20, channels, 3, 3)), dilation=dilation, padding=dilation,
        padding_mode=mode, layout="NHWC",
    )  # fmt: skip
    odd = x.copy()
    odd[0, 20, 31, 0], odd[1, 3, 48, 1] = np.nan, np.inf
    for plan in plans(x, param, prefix="winograd"):
        for src in x, odd:
            testing.assert_conv_close(plan(src), src, param, kernel=plan.kernel)


def test_a_dilated_result_of_one_column(plans, rng):
    x = rng.standard_normal((1, 9, 5, 1), np.float32)
    param = conv_winograd.Param(rng.standard_normal((1, 1, 3, 3)), dilation=(1, 2), layout="NHWC")
    for plan in plans(x, param, prefix="winograd"):
        testing.assert_conv_close(plan(x), x, param, kernel=plan.kernel)
