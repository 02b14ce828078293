"""Every kernel that sums squares is right for values of any size."""

import numpy as np
import pytest

from opkernels import group_norm, layer_norm, reduce, testing
from opkernels._kernels.norm.problem import KINDS

SIZES = np.reshape([1e-36, 1, 1e-25, 1e-21, 1e-15, 1e17, 1e19, 1, 1e25, 1e33], (-1, 1, 1))


def results(kind, x, epsilon, device):
    """Yield each kernel's norm of the last axis of `x`, which has three axes."""
    if kind == "group":
        module, axes = group_norm, (0, 2, 1)
        param = group_norm.Param(x.shape[1], 2, epsilon=epsilon, dtype="float32")
    else:
        module, axes = layer_norm, (0, 1, 2)
        param = layer_norm.Param(2, kind=kind, epsilon=epsilon, dtype="float32")
    x = np.ascontiguousarray(x.transpose(axes))
    for kernel in testing.kernels(device, module.__name__.split(".")[1]):
        yield module.plan(x.shape, x.dtype, param, device, kernel=kernel.name)(x).transpose(axes)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", [*KINDS, "group"])
def test_squares_may_leave_the_range_of_float32(device, rng, kind, dtype):
    for columns in 8, 101, 9000:
        x = ((rng.standard_normal((len(SIZES), 3, columns)) + 1) * SIZES).astype(dtype)
        for epsilon in 0, 1e-37, 1e-5:
            (wanted,) = results(kind, x, epsilon, "reference")
            largest = np.abs(wanted).max(2, keepdims=True)
            for result in results(kind, x, epsilon, device):
                np.testing.assert_allclose(result / largest, wanted / largest, 0, 2e-6)


@pytest.mark.parametrize("kind", ["layer", "group"])
def test_constant_rows_give_zeros(device, rng, kind):
    for columns in 41, 55, 107, 1101:
        x = np.float32(rng.uniform(1, 2, (len(SIZES), 20, 1)) * SIZES).repeat(columns, 2)
        for epsilon in 1e-37, 1e-5:
            assert {y.any() for y in results(kind, x, epsilon, device)} == {False}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((3, 8), 2), ((1, 101), 2), ((1, 40_000), (1, 2)), ((300, 37), 1), ((70, 48), 1)],
)
def test_the_l2_reduction_of_values_of_any_size(device, rng, shape, axes, dtype):
    sizes = SIZES if axes != 1 else rng.choice([0, *SIZES.ravel()], (len(SIZES), 1, shape[1]))
    x = (rng.standard_normal((len(SIZES), *shape)) * sizes).astype(dtype)
    wanted = np.sqrt(np.square(x.astype(float)).sum(axes, keepdims=True))
    param = reduce.Param("l2", axes, dtype="float32")
    for kernel in testing.kernels(device, "reduce"):
        plan = reduce.plan(x.shape, dtype, param, device, kernel=kernel.name)
        np.testing.assert_allclose(plan(x), wanted, 1e-6)
