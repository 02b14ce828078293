"""Layout rules, which tell a network how an operator copes with transposed inputs.

A network keeps its tensors channels-last, whatever its file says. It asks a rule what to do about
inputs that lie in memory as `input.transpose(order)`. The rule answers with a Param, and the order
that this Param takes its inputs in and gives its outputs in. None means no transposition.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from opkernels._core.maps import TO_NHWC
from opkernels._core.tensor import Shape

Rule: TypeAlias = Callable[[Any, Shape], tuple[Any, Shape | None]]


def as_written(param: Any, order: Shape) -> tuple[Any, None]:
    """Take the axes as the network's file has them. This is right for every operator."""
    return param, None


def any_order(param: Any, order: Shape) -> tuple[Any, Shape]:
    """Take the inputs as they lie. This is for an operator that treats all axes alike."""
    return param, order


def along_axis(param: Any, order: Shape) -> tuple[Any, Shape]:
    """Take the inputs as they lie, and move the Param's `axis` to match."""
    return param._replace(axis=order.index(param.axis % len(order))), order


def channels_last(param: Any, order: Shape) -> tuple[Any, Shape | None]:
    """Run in NHWC. This is for a Param that has a `layout`."""
    return (param._replace(layout="NHWC"), TO_NHWC) if param.layout == "NCHW" else (param, None)
