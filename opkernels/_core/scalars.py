"""This module defines the small language that scalar functions are written in.

A formula is plain Python on `Scalar`s. Each operation in it is handed to a backend as the name of a
primitive, so one formula becomes NumPy calls, LLVM instructions, or CUDA or OpenCL statements.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

# A backend is called as `backend(primitive, *operands)`, and returns its own kind of value.
# The primitive "constant" gets a Python float.
Backend: TypeAlias = Callable[..., Any]


def primitive(name: str) -> Callable[..., "Scalar"]:
    """Return the function that applies a primitive to scalars, or to scalars and numbers."""

    def apply(*operands: "Scalar | float") -> "Scalar":
        backend = next(x.backend for x in operands if isinstance(x, Scalar))
        values = (
            x.value if isinstance(x, Scalar) else backend("constant", float(x)) for x in operands
        )
        return Scalar(backend, backend(name, *values))

    return apply


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], "Scalar"]:
    apply = primitive(name)
    return (lambda x, y: apply(y, x)) if reflected else apply


class Scalar:
    """A scalar is a number in a formula. It supports `+`, `-`, `*`, `/`, negation and `abs`."""

    def __init__(self, backend: Backend, value: Any) -> None:
        self.backend, self.value = backend, value

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __neg__, __abs__ = primitive("negate"), primitive("abs")

    def __bool__(self, other: object = None) -> NoReturn:
        raise TypeError("a formula cannot compare or branch on its values: use if_less")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__


exp, log, log1p, sqrt, tanh = map(primitive, ("exp", "log", "log1p", "sqrt", "tanh"))
maximum, minimum = primitive("maximum"), primitive("minimum")  # Both propagate NaN.
fma = primitive("fma")  # fma(a, b, c) is a * b + c, fused where the hardware can.
if_less = primitive("if_less")  # if_less(a, b, yes, no) is `yes if a < b else no`.
if_equal = primitive("if_equal")  # if_equal(a, b, yes, no) is `yes if a == b else no`.
rint = primitive("rint")  # It rounds to the nearest integer, with ties to even.


def clip(x: Scalar, low: float, high: float) -> Scalar:
    return minimum(maximum(x, low), high)


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Evaluate a polynomial by Horner's rule. Give two or more terms, the constant one first."""
    total = fma(coefficients[-1], x, coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total
