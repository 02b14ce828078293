"""This pass recognises activations that an exporter has decomposed into basic operators.

Elementwise steps that depend on a single tensor, the root, are expanded into a normal form: a
polynomial whose variables are the root and calls of other functions. So the order of the factors
and the position of a constant do not matter. A "spelling" is one known decomposition.
"""

import collections
import functools
import math
from typing import Any

from opkernels import elementwise
from opkernels._core.chains import Chain
from opkernels.net.program import Program, Step, Tensor

MAX_ROOTS, MAX_REPR_LENGTH = 10, 600  # These keep the work for each step bounded.
TOLERANCE = 1e-5  # Files round their constants, to as few as six digits.


class Form(tuple[Any, ...]):
    """A form is a polynomial: a tuple of terms, each a pair of sorted factors and a coefficient."""

    @classmethod
    def of(cls, terms: Any) -> "Form":
        total: dict[Any, float] = collections.defaultdict(float)
        for factors, coefficient in terms:
            total[tuple(sorted(factors, key=repr))] += coefficient
        return cls(sorted(total.items(), key=repr))

    def __add__(self, other: Any) -> "Form":
        return Form.of([*self, *_form(other)])

    def __mul__(self, other: Any) -> "Form":
        return Form.of((f + g, a * b) for f, a in self for g, b in _form(other))


def _form(value: Form | float) -> Form:
    return value if isinstance(value, Form) else Form([((), float(value))])


def call(function: str, x: Form, *others: Form | float) -> Form:
    """Return the normal form of a scalar function's result."""
    y = _form(others[0]) if others else Form()
    if function == "add":
        return x + y
    if function == "subtract":
        return x + y * -1
    if function == "multiply":
        return x * y
    if function == "divide" and len(y) == 1 and not y[0][0] and y[0][1]:
        return x * (1 / y[0][1])
    if function == "relu":
        return call("maximum", x, 0)
    return Form([(((function, x, y),), 1.0)])


def _clip(x: Form, high: float) -> Form:
    return call("minimum", call("maximum", x, 0), high)


X = Form([(("x",), 1.0)])
_CUBIC = (X + X * X * X * 0.044715) * math.sqrt(2 / math.pi)
SPELLINGS = {
    "silu": [X * call("sigmoid", X), call("divide", X, call("exp", X * -1) + 1)],
    "gelu": [X * 0.5 * (call("erf", X * math.sqrt(0.5)) + 1)],
    "gelu_tanh": [X * 0.5 * (call("tanh", _CUBIC) + 1)],
    "hard_swish": [X * _clip(X + 3, 6) * (1 / 6), X * _clip(X * (1 / 6) + 0.5, 1)],
    "mish": [X * call("tanh", call("softplus", X))],
}


def recognise_activations(program: Program) -> Program:
    forms: dict[Tensor, dict[Tensor, Form]] = {}  # each tensor as a function of each root

    def in_terms_of(root: Tensor, x: Tensor) -> Form | None:
        if x.value is not None:
            return _form(x.value.item()) if x.value.size == 1 else None
        return X if x is root else forms.get(x, {}).get(root)

    def rewritten(step: Step) -> Step:
        y, found = step.output, {}
        tolerance = max(TOLERANCE, float(y.dtype.limits.eps) / 2)
        roots = dict.fromkeys(root for x in step.inputs for root in (*forms.get(x, ()), x))
        for root in (root for root in roots if root.shape == y.shape and root.value is None):
            operands = tuple(in_terms_of(root, x) for x in step.inputs)
            if None not in operands and (form := _expanded(step.param.chain, operands)):
                if name := _activation_name(form, tolerance):
                    return Step(step.layer, elementwise.Param(name), (root,), step.outputs)
                found[root] = form
        forms[y] = dict(list(found.items())[-MAX_ROOTS:])
        return step

    return program.with_steps(
        [rewritten(s) if isinstance(s.param, elementwise.Param) else s for s in program.steps]
    )


@functools.lru_cache(1024)
def _expanded(chain: Chain, operands: tuple[Form, ...]) -> Form | None:
    """Return the form of a chain's result, or None once it is too long to be a spelling."""
    form, rest = operands[0], iter(operands[1:])
    for op in chain:
        second = [next(rest)] if op.takes_source else [] if op.value is None else [op.value]
        if len(repr(form := call(op.function, form, *second))) > MAX_REPR_LENGTH:
            return None
    return form


@functools.lru_cache(1024)
def _activation_name(form: Form, tolerance: float) -> str | None:
    known = ((name, each) for name, spellings in SPELLINGS.items() for each in spellings)
    return next((name for name, each in known if _matches(form, each, tolerance)), None)


def _matches(a: Any, b: Any, tolerance: float) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_matches, a, b, [tolerance] * len(a)))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=tolerance)
    return bool(a == b)
