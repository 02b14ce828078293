"""The end of every CPU convolution: bias, residual, activation, store."""

from typing import Any

from opkernels.conv.problem import ACTIVATIONS
from opkernels.runtime.cpu.abi import Floats
from opkernels.runtime.cpu.jit import inline
from opkernels.runtime.cpu.simd import (
    Vector,
    at_least,
    at_most,
    load_part,
    scale_negative,
    store_part,
)

RELU, RELU6, LEAKY_RELU = map(ACTIVATIONS.index, ("relu", "relu6", "leaky_relu"))


@inline
def finish(
    total: Vector, bias: Any, slope: Any, activation: int,
    residual: Floats, dst: Floats, at: int, count: int,
) -> None:  # fmt: skip
    """Write `count` results to `dst + at`. `bias` and `slope` are vectors or scalars."""
    total = total + bias
    if residual:
        total = total + load_part(residual + at, total.lanes, count)
    if activation == RELU:
        total = at_least(total, 0)
    elif activation == RELU6:
        total = at_most(at_least(total, 0), 6)
    elif activation == LEAKY_RELU:
        total = scale_negative(total, slope)
    store_part(dst + at, total, count)
