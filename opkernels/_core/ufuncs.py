"""This module defines the ufuncs: the scalar functions that take or give integers and booleans.

The float functions that are too rare or too long for every chain's kernel are here too. A ufunc
computes in one of three domains: float32, int64 or uint64. Its result is then converted to its
dtype, so narrower integers wrap around, and whatever is not zero is true.
"""

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._core import functions
from opkernels._core.dtypes import DType
from opkernels._core.scalars import Backend, Scalar, if_equal, if_less, primitive, rint, sqrt

Formula = Callable[..., Scalar]
MAX_ARITY = 3

_sin, _cos, _atan, _pow, _fmod = map(primitive, ("sin", "cos", "atan", "pow", "fmod"))
_and, _or, _xor = map(primitive, ("and", "or", "xor"))


class Ufunc(NamedTuple):
    """A ufunc has a formula for each kind of domain that it serves, and a reference in NumPy."""

    exact: Callable[..., Any]
    floats: Formula | None
    integers: Formula | None
    gives_bool: bool = False

    @property
    def arity(self) -> int:
        return len(inspect.signature(self.floats or self.integers or self.exact).parameters)

    def formula(self, domain: DType) -> Formula | None:
        return self.floats if domain.is_float else self.integers


def _both(exact: Callable[..., Any], formula: Formula, gives_bool: bool = False) -> Ufunc:
    return Ufunc(exact, formula, formula, gives_bool)


def _quotient(x: Scalar, y: Scalar) -> Scalar:
    """Divide towards zero. The divisors 0 and −1 never reach the processor, which might trap."""
    minus_one = if_less(y, 0, if_equal(y, -1, 1, 0), 0)
    divided = x / if_equal(y, 0, 1, if_equal(minus_one, 1, 1, y))
    return if_equal(y, 0, 0, if_equal(minus_one, 1, -x, divided))


def _remainder(x: Scalar, y: Scalar) -> Scalar:
    return if_equal(y, 0, 0, x - _quotient(x, y) * y)


def _with_sign_of(y: Scalar, rest: Scalar) -> Scalar:
    """Turn the remainder of a truncating division by `y` into that of a flooring one."""
    return if_less(y, 0, if_less(0, rest, rest + y, rest), if_less(rest, 0, rest + y, rest))


def _integer_power(x: Scalar, y: Scalar) -> Scalar:
    """Raise by squaring. Only 0, 1 and −1 have powers beyond the 63rd that do not overflow."""
    result, square, bits = if_equal(_and(y, 1), 0, 1, x), x, if_less(y, 64, y, 62)
    for bit in (2, 4, 8, 16, 32):
        square = square * square
        result = if_equal(_and(bits, bit), 0, result, result * square)
    inverse = if_equal(x, 1, 1, if_equal(x, -1, if_equal(_and(y, 1), 0, 1, x), 0))
    return if_less(y, 0, inverse, result)


def _exact_integer_power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    power = np.power(x, np.where((y < 0) | (y > 63), 62 + (y & 1), y))
    return np.where((y < 0) & (np.abs(x) != 1), 0, power)


def _floor(x: Scalar) -> Scalar:
    nearest = rint(x)
    return if_less(x, nearest, nearest - 1, nearest)


def _within(limit: float) -> Ufunc:
    """Return the ufunc that gives a float which an integer below `limit` can hold.

    NaN and what is out of range become −limit, as in the conversions of x86.
    """
    return Ufunc(
        lambda x: np.where(np.abs(x) < limit, x, -limit),
        lambda x: if_less(abs(x), limit, x, -limit),
        None,
    )


def _as_signed(x: Scalar) -> Scalar:
    """Return a float whose int64 has the bits of the uint64 of `x`."""
    wrapped = if_less(x, 2.0**63, x, x - 2.0**64)
    return if_less(abs(wrapped), 2.0**63, wrapped, -(2.0**63))


def _exact_divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


UFUNCS: dict[str, Ufunc] = {
    "cast": _both(lambda x: x, lambda x: x),
    "where": _both(np.where, lambda condition, yes, no: if_equal(condition, 0, no, yes)),
    # Arithmetic
    "add": _both(np.add, functions.add),
    "subtract": _both(np.subtract, functions.subtract),
    "multiply": _both(np.multiply, functions.multiply),
    "divide": Ufunc(_exact_divide, functions.divide, _quotient),
    "fmod": Ufunc(np.fmod, lambda x, y: _fmod(x, y), _remainder),
    "mod": Ufunc(
        np.mod,
        lambda x, y: _with_sign_of(y, _fmod(x, y)),
        lambda x, y: _with_sign_of(y, _remainder(x, y)),
    ),
    "power": Ufunc(
        lambda x, y: np.power(x, y) if x.dtype.kind == "f" else _exact_integer_power(x, y),
        lambda x, y: _pow(x, y),
        _integer_power,
    ),
    "maximum": Ufunc(np.maximum, functions.maximum, lambda x, y: if_less(x, y, y, x)),
    "minimum": Ufunc(np.minimum, functions.minimum, lambda x, y: if_less(y, x, y, x)),
    "negative": _both(operator.neg, lambda x: -x),
    "abs": Ufunc(np.abs, functions.absolute, lambda x: if_less(x, 0, -x, x)),
    "sign": _both(np.sign, lambda x: if_less(0, x, 1, if_less(x, 0, -1, x))),
    # Comparisons
    "equal": _both(np.equal, lambda x, y: if_equal(x, y, 1, 0), True),
    "less": _both(np.less, lambda x, y: if_less(x, y, 1, 0), True),
    "less_equal": _both(np.less_equal, lambda x, y: if_less(x, y, 1, if_equal(x, y, 1, 0)), True),
    "isnan": _both(np.isnan, lambda x: if_equal(x, x, 0, 1), True),
    "isinf": Ufunc(np.isinf, lambda x: if_equal(abs(x), math.inf, 1, 0), None, True),
    # Logic on booleans, and on the bits of integers
    "and": Ufunc(np.bitwise_and, None, lambda x, y: _and(x, y)),
    "or": Ufunc(np.bitwise_or, None, lambda x, y: _or(x, y)),
    "xor": Ufunc(np.bitwise_xor, None, lambda x, y: _xor(x, y)),
    "not": _both(np.logical_not, lambda x: if_equal(x, 0, 1, 0), True),
    # Rounding
    "floor": Ufunc(np.floor, _floor, None),
    "ceil": Ufunc(np.ceil, lambda x: -_floor(-x), None),
    "round": Ufunc(np.rint, lambda x: rint(x), None),
    # Trigonometry
    "sin": Ufunc(np.sin, lambda x: _sin(x), None),
    "cos": Ufunc(np.cos, lambda x: _cos(x), None),
    "tan": Ufunc(np.tan, lambda x: _sin(x) / _cos(x), None),
    "asin": Ufunc(np.arcsin, lambda x: _atan(x / sqrt((1 - x) * (1 + x))), None),
    "acos": Ufunc(np.arccos, lambda x: 2 * _atan(sqrt((1 - x) / (1 + x))), None),
    "atan": Ufunc(np.arctan, lambda x: _atan(x), None),
    # A cast of floats to integers is one of these. The underscore keeps them from users.
    "_to_int32": _within(2.0**31),
    "_to_int64": _within(2.0**63),
    "_to_uint64": Ufunc(
        lambda x: UFUNCS["_to_int64"].exact(np.where(x < 2.0**63, x, x - 2.0**64)), _as_signed, None
    ),
}
NAMES = tuple(name for name in UFUNCS if name[0] != "_")


def truncation(dtype: DType) -> str:
    """Return the ufunc that casts floats to an integer dtype."""
    if dtype.limits.max < 2**31:
        return "_to_int32"
    return "_to_int64" if dtype.limits.max < 2**63 else "_to_uint64"


def formulas(domain: DType) -> dict[int, Formula]:
    """Return the formulas of a domain, by the number that selects each in a kernel."""
    numbered = enumerate(each.formula(domain) for each in UFUNCS.values())
    return {number: formula for number, formula in numbered if formula}


def emit(formula: Formula, backend: Backend, *operands: Any) -> Any:
    """Run a formula on as many of a backend's values as it takes."""
    arity = len(inspect.signature(formula).parameters)
    return formula(*(Scalar(backend, x) for x in operands[:arity])).value


@np.errstate(all="ignore")
def evaluate(name: str, domain: DType, result: DType, *operands: Any) -> np.ndarray:
    """Give reference values. Floats are computed in float64, and are not rounded to `result`."""
    arrays = (np.asarray(x).astype(float if domain.is_float else domain) for x in operands)
    values = np.asarray(UFUNCS[name].exact(*arrays))
    if result.is_float:
        return values
    return (values if result.kind == "b" else values.astype(np.int64)).astype(result)
