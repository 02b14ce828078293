"""An activation is a chain of elementwise ops that an epilogue applies to the accumulators."""

from typing import Any, TypeAlias

import numpy as np

from opkernels._core import chains, functions
from opkernels._core.chains import Chain, ElementwiseOp
from opkernels._core.param import one_of

Activation: TypeAlias = str | tuple[Any, ...] | None  # This is how users write one.

# These activations are so cheap that one build of a kernel contains them all, and selects one at
# run time. Every other activation gets a build of its own.
BASIC: tuple[Activation, ...] = ("relu", None, "relu6", "leaky_relu")


def names() -> tuple[str, ...]:
    """Return the activations that are specified by a name alone, without numbers."""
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
    """Return an activation's ops. Leaky ReLU takes the per-channel slopes as a second tensor."""
    if activation == "leaky_relu":
        return (ElementwiseOp("prelu"),)
    return () if activation is None else chains.parse(activation)


def build_of(activation: Activation) -> tuple[Activation, ...]:
    """Return all the activations that are compiled into the same build as `activation`."""
    return BASIC if activation in BASIC else (activation,)


def selector(activation: Activation) -> int:
    """Return the number that selects an activation within its build."""
    return build_of(activation).index(activation)


def evaluate(activation: Activation, x: np.ndarray, slope: Any = None) -> np.ndarray:
    """Apply an activation in float64, to give reference values."""
    return chains.evaluate(chain_of(activation), x, [slope])
