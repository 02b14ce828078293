"""A layout rule tells a network how an operator handles transposed inputs.

A network keeps its tensors channels-last, whatever its file says. It calls `rule(param, order)`
for inputs that are stored as `input.transpose(order)`. The rule returns the Param to run, and the
axis order of that Param's inputs and outputs. An order of None means no transposition.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from opkernels._core import maps
from opkernels._core.tensor import Shape

Rule: TypeAlias = Callable[[Any, Shape], tuple[Any, Shape | None]]


def as_written(param: Any, order: Shape) -> tuple[Any, None]:
    """Use the axis order of the network's file. This is correct for every operator."""
    return param, None


def any_order(param: Any, order: Shape) -> tuple[Any, Shape]:
    """Take the inputs as they are stored. This is for an operator that treats all axes alike."""
    return param, order


def along_axis(param: Any, order: Shape) -> tuple[Any, Shape]:
    """Take the inputs as they are stored, and remap the Param's `axis` to match."""
    return param._replace(axis=order.index(param.axis % len(order))), order


def channels_last(param: Any, order: Shape) -> tuple[Any, Shape | None]:
    """Run channels-last. This is for a Param that has a `layout`."""
    if maps.is_channels_last(param.layout):
        return param, None
    ndim = len(param.layout)
    return param._replace(layout=maps.LAYOUTS_BY_RANK[ndim - 2][1]), maps.to_channels_last(ndim)
