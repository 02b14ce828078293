"""The weights' gradient keeps its promises on the matrix unit, emulated and on the hardware."""

import numpy as np
import pytest

from opkernels import conv_grad_weight, testing
from opkernels._backends.cpu import compiler, target
from opkernels._core import dtypes
from opkernels._core.kernel import choose
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.conv.cpu import tile_formats
from opkernels.conv_grad_weight import Param, cpu

pytestmark = pytest.mark.xdist_group("matrix unit")
exhaustive = pytest.mark.exhaustive
(KERNEL,) = cpu.amx.KERNELS
FEATURES = "+avx512f,+avx512bw,+avx512dq,+avx512vl,+amx-tile,+amx-bf16,+amx-int8"
XEON = target.Target("x86_64-unknown-linux-gnu", "sapphirerapids", FEATURES)
# Each case is the taps, the other settings, and the channels-last shapes of x and the gradient.
CASES = {
    "splits": (3, {"padding": 1}, (5, 21, 19, 40), (5, 21, 19, 50)),
    "small images": (3, {"padding": 1}, (9, 7, 7, 64), (9, 7, 7, 16)),
    "slabs": (1, {}, (1, 5, 9, 300), (1, 5, 9, 270)),
    "stem": (7, {"stride": 2, "padding": 3}, (1, 45, 45, 3), (1, 23, 23, 33)),
    "groups": (2, {"groups": 3, "dilation": 9, "stride": 3}, (2, 16, 19, 51), (2, 3, 4, 15)),
    "signal": (5, {}, (2, 805, 7), (2, 801, 9)),
    "empty": (3, {}, (0, 5, 5, 4), (0, 3, 3, 4)),
    "volume": (3, {"padding": 1, "padding_mode": "reflect"}, (2, 3, 5, 6, 20), (2, 3, 5, 6, 18)),
}


def check(name, dtype, channels_last=True, precision="exact"):
    taps, settings, *shapes = CASES[name]
    axes = {3: "W", 4: "HW", 5: "DHW"}[len(shapes[0])]
    if not channels_last:
        shapes = [(shape[0], shape[-1], *shape[1:-1]) for shape in shapes]
    layout = f"N{axes}C" if channels_last else f"NC{axes}"
    param = Param(taps, layout=layout, precision=precision, dtype="float32", **settings)
    for flag in False, True:
        own = param._replace(inputs_last=flag)
        case = testing.Case(own, tuple(shapes), dtype, nonfinite=flag, pitch=int(flag))
        testing.Checker().check(KERNEL, "cpu", case)


def gradient(x, dy, taps, **settings):
    param = Param(taps, layout="NHWC", dtype="float32", **settings)
    return conv_grad_weight.plan((x.shape, dy.shape), x.dtype, param, kernel=KERNEL.name)((x, dy))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[exhaustive] * (name == "volume")) for name in CASES]
)
@pytest.mark.parametrize("channels_last", [True, False])
def test_bfloat16(unit, name, channels_last):
    check(name, dtypes.BFLOAT16, channels_last)


@exhaustive
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize(
    ("dtype", "precision"), [("float32", "exact"), ("float32", "fast"), ("float16", "exact")]
)
def test_split_floats(unit, name, channels_last, dtype, precision):
    check(name, dtype, channels_last, precision)


@exhaustive
def test_the_checker_passes_emulated(emulated):
    testing.Checker().explore(KERNEL, "cpu", 200)


@exhaustive
def test_a_long_sum_is_as_accurate_as_float32(unit, rng):
    x, dy = rng.random((2, 1, 300, 300, 4), np.float32)
    exact = dy.reshape(-1, 4).T.astype(float) @ x.reshape(-1, 4)
    np.testing.assert_allclose(gradient(x, dy, 1)[..., 0, 0], exact, rtol=5e-7)


@pytest.mark.parametrize("dtype", [dtypes.BFLOAT16, pytest.param("float32", marks=exhaustive)])
def test_an_infinity_reaches_only_its_own_weights(unit, dtype):
    """The 15 pixels leave half of a pair empty, and most of a step."""
    x, dy = np.ones((1, 5, 7, 3), dtype), np.ones((1, 3, 5, 2), dtype)
    x[0, -1, -1, 2], dy[0, -1, -1, 0] = np.inf, -np.inf
    wanted = np.full((2, 3, 3, 3), 15.0)
    wanted[0], wanted[1, 2, 2, 2] = -np.inf, np.inf
    np.testing.assert_array_equal(gradient(x, dy, 3), wanted)


def test_the_bits_do_not_depend_on_the_threads(unit, threads, rng):
    x, dy = rng.standard_normal((2, 8, 30, 30, 24), np.float32).astype(dtypes.BFLOAT16)
    results = set()
    for count in 1, 2, 7:
        threads(count)
        results.add(gradient(x, dy, 3, padding=1).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(
    ("dtype", "precision", "groups", "wanted", "wanted_if_shared"),
    [
        (dtypes.BFLOAT16, "exact", 1, True, True),
        (dtypes.BFLOAT16, "exact", 2, True, True),
        (dtypes.BFLOAT16, "exact", 8, False, False),
        (dtypes.BFLOAT16, "exact", 64, False, False),
        (dtypes.FLOAT32, "fast", 1, True, False),
        (dtypes.FLOAT32, "exact", 1, False, False),
    ],
)
def test_the_cost_model_chooses_between_the_units(
    dtype, precision, groups, wanted, wanted_if_shared
):
    maps = TensorSpec((32, 56, 56, 64), dtype)
    p = Param(3, padding=1, groups=groups, layout="NHWC", precision=precision)._problem(maps, maps)
    for extra, on_tiles in [(set(), wanted), ({target.SHARED_AMX}, wanted_if_shared)]:
        for threads in 1, 16:
            traits = target.Traits("avx512", threads, XEON.enabled | extra)
            assert (choose(cpu.KERNELS, p, "cpu", traits) is KERNEL) == on_tiles


@pytest.mark.parametrize(
    "form",
    [
        tile_formats.ONE_PRODUCT,
        pytest.param(tile_formats.THREE_PRODUCTS, marks=exhaustive),
        pytest.param(tile_formats.SIX_PRODUCTS, marks=exhaustive),
    ],
)
def test_the_real_instructions_compile_anywhere(form):
    text = compiler.assembly(cpu.amx.FACTORY, (form, False), XEON)
    assert all(name in text for name in ("tdpbf16ps", "sttilecfg", "tileloadd", "tilestored"))
