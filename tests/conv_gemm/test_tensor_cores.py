"""The paths that the checker's small cases seldom take on a large, new card."""

import functools

import numpy as np
import pytest

import opkernels
from bench.layers import Layer
from opkernels import conv2d, conv_fft, conv_winograd, testing
from opkernels._kernels.conv import stages
from opkernels._runtime import discovery
from opkernels._runtime.plan import Plan
from opkernels._runtime.registry import problem_of

TENSOR = ("gemm_hopper", "gemm_mma", "gemm_patch")


@pytest.mark.parametrize(
    ("capability", "kibibytes", "name"),
    [
        *((75, 64, name) for name in ("gemm_mma_128x128", "gemm_mma_32x64", "gemm_patch_128x32")),
        *((75, 64, name) for name in ("direct_few_2x1", "winograd_4x4_3x3", "fft_16384")),
        *((86, 99, name) for name in ("gemm_mma_64x64", "gemm_patch_64x32")),
    ],
)
def test_the_code_of_older_cards(pretend, capability, kibibytes, name):
    pretend(capability=capability, processors=4, shared_bytes=kibibytes << 10)
    (kernel,) = (k for k in testing.kernels("cuda") if k.name == name)
    testing.Checker().explore(kernel, "cuda", examples=40)


@pytest.mark.parametrize("processors", [2, 132])
@pytest.mark.parametrize("form", ["float16", "float32", "fast", "uint8", "offset"])
@pytest.mark.parametrize(("channels", "out", "groups"), [(16, 64, 1), (176, 72, 1), (96, 80, 2)])
def test_every_schedule(pretend, processors, form, channels, out, groups):
    """With two processors a block takes many tiles. With many, clusters share one."""
    pretend(processors=processors)
    sides = {"h": 19, "w": 23} if processors > 2 else {"h": 41, "w": 37}
    layer = Layer(
        c_in=channels, c_out=out, groups=groups, kh=3, kw=3, stride_h=1, stride_w=1, dilation=1,
        pad_top=1, pad_bottom=0, pad_left=2, pad_right=1, **sides,
    )  # fmt: skip
    dtype = {"fast": "float32", "offset": "uint8"}.get(form, form)
    x, param = layer.make(2, dtype, "NHWC", None, "fast" if form == "fast" else "exact")
    if form == "offset":
        quant = conv2d.Quant(param.quant.src, (param.quant.weight[0], 100), param.quant.dst)
        param = conv2d.Param(**param.__getstate__() | {"quant": quant})
    p, device = problem_of(param, x.shape, x.dtype), discovery.find("cuda")
    src, expected = opkernels.to_device(x, "cuda"), conv2d.op(x, param, "reference").astype(float)
    bound = {"float16": 1e-3, "fast": 1e-3, "float32": 3e-6}.get(form, 0)
    for kernel in testing.kernels("cuda", "conv"):
        if kernel.name.startswith(TENSOR) and not kernel.why_unsupported(p, device.traits):
            for way in kernel.variants(p, device.traits):
                out = opkernels.to_device(np.full(p.dst.shape, 99, dtype), "cuda")
                error = opkernels.to_host(Plan(p, way, param, device)(src, out=out)) - expected
                assert np.abs(error).max() <= bound * np.abs(expected).max(), (way, vars(way))


@pytest.mark.parametrize("residual", [None, "first", "last"])
@pytest.mark.parametrize(("taps", "zero"), [(1, 120), (3, 7)])
def test_blocks_that_keep_their_constants(pretend, rng, taps, zero, residual):
    """With four processors, a block has many tiles. An odd zero point rounds its own way."""
    pretend(processors=4)
    added = (0.7, zero + 1) if residual else None
    quant = conv2d.Quant((1, 0), (rng.uniform(1e-4, 1e-3, 112), 0), (1, zero), residual=added)
    weight, bias = (
        rng.integers(-128, 128, (112, 48, taps, taps), np.int8),
        rng.integers(-9999, 9999, 112),
    )
    param = conv2d.Param(weight, bias, padding="same", layout="NHWC", quant=quant)
    param = param._replace(residual_last=residual == "last")
    case = testing.Case(param, (3, 29, 31, 48), "uint8", extras=("residual",) * bool(residual))
    traits = discovery.find("cuda").traits
    ways = [
        way
        for kernel in testing.kernels("cuda", "conv")
        if "hopper" in kernel.name
        and kernel.tile[1] == 64
        and not kernel.why_unsupported(case.problem, traits)
        for way in kernel.variants(case.problem, traits)
        if way.fixed.resident
    ]
    assert ways or traits.capability != 90
    for way in ways:
        testing.Checker().check(way, "cuda", case)


@pytest.mark.parametrize("positive", [False, True])
def test_deep_sums_are_true_float32(cuda, plans, rng, positive):
    """Tensor cores truncate, which shows most where all the products have one sign."""
    draw = rng.random if positive else rng.standard_normal
    x, weight = (draw(shape, np.float32) for shape in ((1, 8, 8, 2048), (32, 2048, 3, 3)))
    param = conv2d.Param(weight, layout="NHWC")
    expected = conv2d.op(x.astype(float), param, "reference")
    for plan in plans(x, param, cuda, "gemm"):
        assert np.linalg.norm(plan(x) - expected) < 1.5e-6 * np.linalg.norm(expected), plan


@pytest.mark.parametrize(("dtype", "channels"), [("float16", 16), ("float32", 8)])
def test_the_longest_sums_that_tensor_cores_take_keep_the_bound(cuda, plans, rng, dtype, channels):
    shapes = (1, 6, 6, 1820 * channels), (32, 1820 * channels, 3, 3)  # 16,380 slices
    x, weight = (rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes)
    param = conv2d.Param(weight, layout="NHWC", precision="fast")
    expected = conv2d.op(x.astype(float), param, "reference")
    for plan in plans(x, param, cuda, "gemm_mma"):
        assert np.linalg.norm(plan(x) - expected) < 1e-3 * np.linalg.norm(expected), plan


def test_fast_rounds_to_tf32_and_exact_does_not(cuda, plans):
    x = np.full((1, 1, 1, 8), 1 + 2**-11 + 2**-20, np.float32)
    make = functools.partial(conv2d.Param, np.eye(8)[:, :, None, None], layout="NHWC")
    if discovery.find(cuda).traits.capability < 80:
        pytest.skip("needs TF32")
    for precision, expected in ("fast", 1 + 2**-10), ("exact", 1 + 2**-11 + 2**-20):
        for plan in plans(x, make(precision=precision), cuda, TENSOR):
            assert (plan(x) == expected).all(), plan


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_infinity_meets_the_tail_of_no_weight(cuda, plans, precision):
    """The tails are zero, of the head's sign, and of the other."""
    weight = np.array([1, 1 + 2**-20, 1 - 2**-20, -3, 0]).reshape(5, 1, 1, 1)
    x = np.array([np.inf, -np.inf, np.nan], np.float32).reshape(1, 1, 1, 3)
    with np.errstate(invalid="ignore"):
        expected = weight.reshape(1, 5, 1, 1) * x
    for plan in plans(x, conv2d.Param(weight, precision=precision), cuda):
        assert np.array_equal(plan(x), expected, equal_nan=True), plan


@pytest.mark.parametrize("package", [conv_winograd, conv_fft], ids=["winograd", "fft"])
def test_tiles_in_batches_that_fit_the_workspace(cuda, monkeypatch, plans, rng, package):
    monkeypatch.setattr(stages, "MAX_WORKSPACE", 1 << 20)
    x, residual = (rng.standard_normal((3, n, 101, 150), np.float32) for n in (4, 2))
    param = package.Param(rng.standard_normal((2, 4, 3, 3)), padding=1)
    for plan in plans(x, param, cuda, package.__name__.split("_")[1]):
        assert plan.workspace <= 1 << 20
        testing.assert_conv_close(
            plan(x, residual=residual), x, param, residual, kernel=plan.kernel
        )
