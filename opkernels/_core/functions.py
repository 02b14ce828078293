"""This module defines each scalar function once, for all devices, the reference and the checker.

Any function can appear in an elementwise chain, and a unary function is also an activation.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkernels._core import scalars
from opkernels._core.scalars import Scalar, clip, if_less, polynomial


class ScalarFunction(NamedTuple):
    """A scalar function is unary or binary. See `function` for the last three fields."""

    formula: Callable[..., Scalar]
    arity: int
    onnx: Sequence[str]
    exact: Callable[..., Scalar] | None
    input_error: float


FUNCTIONS: dict[str, ScalarFunction] = {}


def function(
    *onnx: str,
    name: str | None = None,
    exact: Callable[..., Scalar] | None = None,
    input_error: float = 0,
) -> Callable[[Callable[..., Scalar]], Callable[..., Scalar]]:
    """Register a formula, under its own name unless another is given.

    onnx: the ONNX operators that are this function.
    exact: the formula for float64, where the usual one is an approximation for float32.
    input_error: the result may be that of an input which is off by this relative error. Only a
        function with a very steep tail needs it.
    """

    def register(formula: Callable[..., Scalar]) -> Callable[..., Scalar]:
        arity = len(inspect.signature(formula).parameters)
        # All functions share one kernel, so a faulty formula must fail here and not in that build.
        formula(*[Scalar(lambda *operands: None, None)] * arity)
        definition = ScalarFunction(formula, arity, onnx, exact, input_error)
        FUNCTIONS[name or formula.__name__] = definition
        return formula

    return register


# Functions of two values


@function("Add", "Sum")
def add(x: Scalar, y: Scalar) -> Scalar:
    return x + y


@function("Sub")
def subtract(x: Scalar, y: Scalar) -> Scalar:
    return x - y


@function("Mul")
def multiply(x: Scalar, y: Scalar) -> Scalar:
    return x * y


@function("Div")
def divide(x: Scalar, y: Scalar) -> Scalar:
    return x / y


@function("Max")
def maximum(x: Scalar, y: Scalar) -> Scalar:
    return scalars.maximum(x, y)


@function("Min")
def minimum(x: Scalar, y: Scalar) -> Scalar:
    return scalars.minimum(x, y)


@function("PRelu")
def prelu(x: Scalar, slope: Scalar) -> Scalar:
    return if_less(x, 0, x * slope, x)


@function()
def _fill(x: Scalar, value: Scalar) -> Scalar:
    """Write a constant border. The underscore keeps it from users."""
    return value


# Functions of one value


@function("Relu")
def relu(x: Scalar) -> Scalar:
    return scalars.maximum(x, 0)


@function()
def relu6(x: Scalar) -> Scalar:
    return clip(x, 0, 6)


@function("Sigmoid")
def sigmoid(x: Scalar) -> Scalar:
    return 1 / (scalars.exp(-x) + 1)


@function("Tanh")
def tanh(x: Scalar) -> Scalar:
    return scalars.tanh(x)


@function()
def silu(x: Scalar) -> Scalar:
    return x / (scalars.exp(-x) + 1)


@function("HardSwish")
def hard_swish(x: Scalar) -> Scalar:
    return if_less(1e37, x, x, x * clip(x + 3, 0, 6) * (1 / 6))  # This keeps 6 x finite.


@function("Softsign")
def softsign(x: Scalar) -> Scalar:
    x = if_less(abs(x), 2.0**100, x, x * 2.0**-8)  # A fast reciprocal of a huge number is zero.
    return x / (1 + abs(x))


@function("Softplus")
def softplus(x: Scalar) -> Scalar:
    return relu(x) + scalars.log1p(scalars.exp(-abs(x)))


@function("Mish")
def mish(x: Scalar) -> Scalar:
    """Return x tanh(softplus(x)), from one exponential. The factor is 1 beyond x = 20."""
    power = scalars.exp(scalars.minimum(x, 20))
    numerator = power * (power + 2)
    return x * (numerator / (numerator + 2))


_ERF, _ERFC = map(scalars.primitive, ("erf", "erfc"))  # Only float64 has these primitives.

# These are minimax fits: to erf(x) / x in x² up to 1, to log(erfc(x)) from 1 to 4, and to
# Φ(−x) exp(x² / 2) / t in t = 1 / (1 + 5 x / 16) up to x = 14.5.
_ERF_SMALL = 1.12837912, -0.376123262, 0.112801804, -0.0267113184, 0.00491755815, -0.000563144538
_ERF_LARGE = -0.00286881764, -1.11670849, -0.655552174, -0.0878738499, 0.0145115066, -0.00111379177
_NORMAL_TAIL = (
    0.12463311, 0.125453676, 0.105385346, 0.123490661, -0.0498855511, 0.209861798, -0.199600032,
    0.0675285437, -0.00686750571,
)  # fmt: skip


@function("Erf", exact=_ERF)
def erf(x: Scalar) -> Scalar:
    size = scalars.minimum(abs(x), 5)
    large = 1 - scalars.exp(polynomial(size, _ERF_LARGE))
    return if_less(size, 1, x * polynomial(x * x, _ERF_SMALL), if_less(x, 0, -large, large))


@function(exact=lambda x: x * _ERFC(-x / math.sqrt(2)) / 2, input_error=1e-7)
def gelu(x: Scalar) -> Scalar:
    """Return x Φ(x). It starts from the tail of Φ, which 1 + erf would lose by cancellation."""
    t = 1 / scalars.fma(abs(x), 5 / 16, 1)
    tail = scalars.exp(x * x * -0.5) * (t * polynomial(t, _NORMAL_TAIL))
    return x * if_less(x, 0, tail, 1 - tail)


@function(input_error=2e-7)
def gelu_tanh(x: Scalar) -> Scalar:
    """Return GELU's tanh approximation, written with (1 + tanh(u)) / 2 = sigmoid(2 u)."""
    slope = -2 * math.sqrt(2 / math.pi)
    return x / (scalars.exp(x * polynomial(x * x, (slope, slope * 0.044715))) + 1)


@function("Exp")
def exp(x: Scalar) -> Scalar:
    return scalars.exp(x)


@function("Log")
def log(x: Scalar) -> Scalar:
    return scalars.log(x)


@function("Sqrt")
def sqrt(x: Scalar) -> Scalar:
    return scalars.sqrt(x)


@function("Abs", name="abs")
def absolute(x: Scalar) -> Scalar:
    return abs(x)


@function("Reciprocal")
def reciprocal(x: Scalar) -> Scalar:
    return 1 / x


@function()
def _power_base(x: Scalar) -> Scalar:
    """Drop the sign of −0 and −∞, as `pow` does if the exponent is a fraction."""
    return if_less(x, 0, scalars.if_equal(x, -math.inf, -x, x), abs(x))


def names(arity: int) -> tuple[str, ...]:
    """Return the names of the public functions that take `arity` arguments."""
    return tuple(name for name, f in FUNCTIONS.items() if f.arity == arity and name[0] != "_")


# The reference's backend

_NUMPY: dict[str, Callable[..., Any]] = {
    "constant": np.float64,
    "negate": np.negative,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": np.vectorize(math.erfc, otypes=[float]),
    "fma": lambda a, b, c: a * b + c,
    "if_less": lambda a, b, yes, no: np.where(a < b, yes, no),
    "if_equal": lambda a, b, yes, no: np.where(a == b, yes, no),
}


def _in_numpy(primitive: str, *operands: Any) -> Any:
    return (_NUMPY.get(primitive) or getattr(np, primitive))(*operands)


@np.errstate(all="ignore")
def evaluate(name: str, *operands: Any) -> np.ndarray:
    """Evaluate a function in float64, to give reference values."""
    definition, arrays = FUNCTIONS[name], [np.asarray(x, np.float64) for x in operands]
    result = (definition.exact or definition.formula)(
        *(Scalar(_in_numpy, array) for array in arrays)
    )
    return np.broadcast_to(result.value, np.broadcast(*arrays).shape)
