"""Every scalar function is right on every device, in a chain and as an activation."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from opkernels import conv2d, conv_transpose, dense, elementwise, testing
from opkernels._core import activations, functions
from opkernels._core.functions import FUNCTIONS

# These are written apart from the definitions, on which the reference is built.
ORACLES = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "sigmoid": scipy.special.expit,
    "tanh": np.tanh,
    "silu": lambda x: x * scipy.special.expit(x),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "softsign": lambda x: x / (np.abs(x) + 1),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "erf": scipy.special.erf,
    "gelu": lambda x: x * scipy.special.ndtr(x),
    "gelu_tanh": lambda x: x * scipy.special.expit((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "reciprocal": np.reciprocal,
}
SIZES = np.float32([*np.linspace(0, 20, 40_001), *np.geomspace(1e-30, 3e38, 4000), np.inf])
SWEEP = np.concatenate([SIZES, -SIZES, np.float32([np.nan])])


def assert_follows(result, name, error, input_error):
    """A result may be that of a nearby input. Below 1e-35, float32 runs out of digits."""
    with np.errstate(all="ignore"):
        x = SWEEP.astype(float)
        exact, low, high = (functions.evaluate(name, x * (1 + n * input_error)) for n in (0, -1, 1))
        room = np.fmax(abs(low - exact), abs(high - exact)) + error * abs(exact) + 1e-35
        same = (result == exact.astype("f")) | (np.isnan(result) & np.isnan(exact))
        wrong = ~same & ~(abs(result - exact) <= np.where(np.isfinite(room), room, 0))
    assert not wrong.any(), f"at {x[wrong][:5]}: {result[wrong][:5]}, and not {exact[wrong][:5]}"


@pytest.mark.parametrize("name", functions.names(1))
def test_the_reference_agrees_with_scipy(name):
    with np.errstate(all="ignore"):
        wanted = ORACLES[name](SWEEP.astype(float))
    result = elementwise.op(SWEEP.astype(float), elementwise.Param(name), "reference")
    np.testing.assert_allclose(result, wanted, 1e-11, 1e-300)


@pytest.mark.parametrize("name", functions.names(1))
def test_a_function_is_within_its_error_over_all_of_float32(device, name):
    result = elementwise.op(SWEEP, elementwise.Param(name), device)
    assert_follows(result, name, 1e-6, FUNCTIONS[name].input_error)


@pytest.mark.sample(opencl={"name": ["silu", "gelu", "softplus", "tanh"]})
@pytest.mark.parametrize("name", functions.names(1))
def test_an_epilogue_keeps_the_tails(device, name):
    """A weight of one hands the activation its input exactly."""
    param = conv2d.Param(np.ones((1, 1, 1, 1)), activation=name)
    kernel = next(k for k in testing.kernels(device, "conv") if _is_plain_direct(k))
    plan = conv2d.plan((1, 1, 1, SWEEP.size), "float32", param, device, kernel=kernel.name)
    with np.errstate(all="ignore"):
        result = plan(SWEEP.reshape(1, 1, 1, -1)).ravel()
    if name == "reciprocal":  # The sum of −0 and no bias is 0.
        result[SWEEP == 0] = np.copysign(result, SWEEP)[SWEEP == 0]
    assert_follows(result, name, 1e-6, FUNCTIONS[name].input_error + 2e-7)


def _is_plain_direct(kernel):
    return kernel.name.startswith("direct") and not any(kernel.needs.values())


@pytest.mark.parametrize("formula", [lambda x: x or 1, lambda x: x == 0, lambda x: x * (x > 0)])
def test_a_formula_that_branches_is_refused_where_it_is_defined(formula):
    with pytest.raises(TypeError, match="use if_less"):
        functions.function(name="branching")(formula)
    assert "branching" not in FUNCTIONS


def test_another_spelling_gets_a_suggestion():
    with pytest.raises(ValueError, match="did you mean 'hard_swish'"):
        conv2d.Param(np.ones((1, 1, 1, 1)), activation="Hardswish")


def test_literal_values(any_device):
    def result(name, x):
        return elementwise.op(np.float32([x]), elementwise.Param(name), any_device)[0]

    assert result("softplus", -17) == pytest.approx(4.139938e-8, rel=1e-6, abs=0)
    assert result("gelu", 1) == pytest.approx(0.8413447, rel=1e-6)
    assert result("gelu", -10) == pytest.approx(-7.619853e-23, rel=1e-5, abs=0)
    assert result("gelu_tanh", 1) == pytest.approx(0.8411920, rel=1e-6)
    assert result("mish", -1) == pytest.approx(-0.3034015, rel=1e-6)
    assert result("erf", 0.5) == pytest.approx(0.5204999, rel=1e-6)


@pytest.mark.sample(
    cpu={"activation": ["silu", ("clip", -0.5, 2)]},
    opencl={"activation": ["silu", "gelu"], "dtype": ["float16"]},
)
@pytest.mark.parametrize("activation", [*activations.names(), ("clip", -0.5, 2), ("divide", 3)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_checker_passes_for_an_activation(device, rng, activation, dtype):
    weight, bias = rng.standard_normal((72, 24, 3, 3)) / 8, rng.standard_normal(72)
    settings = {"activation": activation, "slope": 0.3 if activation == "leaky_relu" else None}
    for param, family in (
        (conv2d.Param(weight, bias, stride=2, layout="NHWC", **settings), "conv"),
        (conv_transpose.Param(weight.swapaxes(0, 1), bias, layout="NHWC", **settings), None),
    ):
        name = (
            (conv2d if family else conv_transpose).plan((2, 9, 11, 24), dtype, param, device).kernel
        )
        (kernel,) = (k for k in testing.kernels(device) if k.name == name)
        case = testing.Case(
            param, (2, 9, 11, 24), dtype, extras=("residual",) * bool(family), nonfinite=True
        )
        testing.Checker().check(kernel, device, case)


def test_a_dense_layer_and_a_transposed_convolution_take_one(any_device):
    x, silu = np.float32([[1, -2]]), [0.7310586, -0.2384058]
    layer = dense.Param(np.eye(2), activation="silu")
    np.testing.assert_allclose(dense.op(x, layer, any_device), [silu], 1e-6)
    upsample = conv_transpose.Param(np.ones((1, 1, 1, 2)), stride=2, activation="silu")
    result = conv_transpose.op(x[None, None], upsample, any_device)
    np.testing.assert_allclose(result.ravel(), np.repeat(silu, 2), 1e-6)


@pytest.mark.parametrize(("right", "wrong"), [("gelu", "gelu_tanh"), ("silu", "leaky_relu")])
def test_the_checker_tells_activations_apart(rng, right, wrong):
    x, weight = rng.standard_normal((1, 4, 20, 20), np.float32), rng.standard_normal((4, 4, 1, 1))
    slope = 0.1 if wrong == "leaky_relu" else None
    result = conv2d.op(x, conv2d.Param(weight, activation=wrong, slope=slope), "reference")
    with pytest.raises(AssertionError, match="wrong"):
        testing.assert_conv_close(result, x, conv2d.Param(weight, activation=right))


def test_the_checker_finds_bfloat16_that_has_lost_two_bits(rng):
    x = rng.standard_normal((1, 8, 20, 20)).astype(ml_dtypes.bfloat16)
    param = conv2d.Param(rng.standard_normal((8, 8, 3, 3)), activation="silu")
    result = conv2d.op(x, param, "reference")
    testing.assert_conv_close(result, x, param)
    with pytest.raises(AssertionError, match="relative L2 error"):
        testing.assert_conv_close((result.view("u2") & 0xFFFC).view(x.dtype), x, param)
