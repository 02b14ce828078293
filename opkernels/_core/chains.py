"""A chain is a sequence of elementwise ops. Elementwise kernels and epilogues both run chains."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opkernels._core import functions
from opkernels._core.functions import FUNCTIONS
from opkernels._core.param import one_of, real
from opkernels._core.scalars import Backend, Scalar


class ElementwiseOp(NamedTuple):
    """An op is one function of a chain. A binary op without a `value` takes a second tensor."""

    function: str
    value: float | None = None

    @property
    def takes_source(self) -> bool:
        return self.value is None and FUNCTIONS[self.function].arity == 2


Chain: TypeAlias = tuple[ElementwiseOp, ...]

# An elementwise kernel has a case for each function, so that one build runs every chain.
EVERY_FUNCTION: tuple[Chain, ...] = tuple((ElementwiseOp(name),) for name in FUNCTIONS)


def parse(function: Any, argument: str = "a function") -> Chain:
    """Return the ops for a function as users write it: a name, or a name and numbers."""
    name, *given = function if isinstance(function, tuple | list) and function else [function]
    one_of(argument, name, (*functions.names(2), *functions.names(1), "clip"))
    values = [real(f"the number after {name!r}", value) for value in given if value is not None]
    if len(values) not in ((2,) if name == "clip" else range(FUNCTIONS[name].arity)):
        raise ValueError(f"{name!r} cannot take {len(values)} numbers, as in {function!r}")
    if name == "clip":
        return ElementwiseOp("maximum", values[0]), ElementwiseOp("minimum", values[1])
    return (ElementwiseOp(name, *values),)


def emit(chain: Chain, backend: Backend, x: Any, y: Any, in_float64: bool = False) -> Any:
    """Run a chain on a backend's values. `y` goes to each op that takes a second tensor."""
    result = Scalar(backend, x)
    for op in chain:
        second = [Scalar(backend, y)] if op.takes_source else [op.value] * (op.value is not None)
        definition = FUNCTIONS[op.function]
        result = ((in_float64 and definition.exact) or definition.formula)(result, *second)
    return result.value


def evaluate(chain: Chain, x: np.ndarray, others: Sequence[Any] = ()) -> np.ndarray:
    """Evaluate a chain in float64, as a reference. `others` are the second tensors, in order."""
    rest = iter(others)
    for op in chain:
        second = [next(rest)] if op.takes_source else [op.value] * (op.value is not None)
        x = functions.evaluate(op.function, x, *second)
    return x
