"""Activations: the chains that a kernel's epilogue applies to its accumulators."""

from typing import Any, TypeAlias

import numpy as np

from opkernels._core import chains, functions
from opkernels._core.chains import Chain, ElementwiseOp
from opkernels._core.param import one_of

Activation: TypeAlias = str | tuple[Any, ...] | None  # This is how users write one.

# These are so cheap that one build holds them all, and selects one at run time. Every other
# activation gets a build of its own.
BASIC: tuple[Activation, ...] = ("relu", None, "relu6", "leaky_relu")


def names() -> tuple[str, ...]:
    """Return the activations that go by a name alone."""
    return (*functions.names(1), "leaky_relu")


def checked(activation: Any) -> Activation:
    """Return an activation in a hashable form, or raise an error that says what is wrong."""
    if not isinstance(activation, tuple | list):
        return one_of("activation", activation, (None, *names()))
    chain = chains.parse(activation, "the function in activation")
    if any(op.takes_source for op in chain):
        raise ValueError(
            f"activation must be a function of one value, and {activation!r} takes two"
        )
    values = [op.value for op in chain if op.value is not None]
    return (activation[0], *values) if values else activation[0]


def chain_of(activation: Activation) -> Chain:
    """Return its ops. The second tensor of leaky ReLU is the slope of each channel."""
    if activation == "leaky_relu":
        return (ElementwiseOp("prelu"),)
    return () if activation is None else chains.parse(activation)


def build_of(activation: Activation) -> tuple[Activation, ...]:
    """Return the activations that the build for this one holds."""
    return BASIC if activation in BASIC else (activation,)


def selector(activation: Activation) -> int:
    """Return the number that selects an activation within its build."""
    return build_of(activation).index(activation)


def evaluate(activation: Activation, x: np.ndarray, slope: Any = None) -> np.ndarray:
    """Return the true values, in float64."""
    return chains.evaluate(chain_of(activation), x, [slope])
