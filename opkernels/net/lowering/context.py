"""This module defines the lowering context that a rule receives, and the table of rules."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkernels import conv2d, elementwise, ufunc
from opkernels._core.dtypes import FLOAT32, DType
from opkernels._core.errors import ModelError
from opkernels.net.graph import Node
from opkernels.net.limits import MAX_OUTPUTS, Budget, OutOfMemoryError
from opkernels.net.program import Step, StepBuilder, Tensor


class ShapeError(ModelError):
    """A node cannot take its inputs. Other input shapes may still work."""


@contextlib.contextmanager
def blamed(node: Node, inputs: Sequence[Tensor | None]) -> Iterator[None]:
    """Turn a failure inside the block into a ModelError that names the node."""
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(f"{node.op} {node.name} needs more memory than there is") from error
    except ModelError as error:
        raise ModelError(f"{node.op} {node.name} is not supported: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        given = ", ".join(str(t.shape) for t in inputs if t is not None and t.value is None)
        raise ShapeError(
            f"{node.op} {node.name} cannot take {given or 'its constants'}: {error}"
        ) from error


class LoweringContext:
    layer: Callable[..., conv2d.Param] = conv2d.Param  # This makes the Param of constant weights.

    def __init__(
        self,
        node: Node,
        inputs: Sequence[Tensor | None],
        builder: StepBuilder,
        precision: str,
        budget: Budget,
        producer: Callable[[Tensor], Step | None],
        dtype: DType = FLOAT32,
    ) -> None:
        self.dtype = dtype  # Every float tensor has this dtype.
        self.budget, self.producer = budget, producer
        self.node, self._inputs, self.precision = node, inputs, precision
        self.apply, self.apply_all = builder.apply, builder.apply_all
        self.reshape = builder.reshape

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self._inputs if tensor is not None]

    @property
    def x(self) -> Tensor:
        return self.tensors[0]

    def for_node(self, node: Node, inputs: Sequence[Tensor | None]) -> "LoweringContext":
        """Return a context that adds the steps of a rewritten node to the same program."""
        other = copy.copy(self)
        other.node, other._inputs = node, inputs
        return other

    def input(self, i: int) -> Tensor | None:
        """Return input `i`, or None if it is omitted."""
        return self._inputs[i] if i < len(self._inputs) else None

    def ufunc(self, function: str, *inputs: Tensor, dtype: DType | None = None) -> Tensor:
        """Add a step that applies one function to tensors of any dtype."""
        return self.apply(ufunc.Param(function, dtype=dtype), *inputs)

    def compute(self, inputs: Sequence[Tensor], *functions: Any) -> Tensor:
        """Add an elementwise step that applies `functions` in turn to the first of `inputs`."""
        for tensor in inputs:
            if not tensor.dtype.is_float:
                raise ModelError(f"it takes only floats, not {tensor.dtype}")
        return self.apply(elementwise.Param(*functions), *inputs)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def value(self, i: int, default: Any = None) -> Any:
        """Return the value of input `i`, which must be constant, or `default` if it is omitted."""
        if (tensor := self.input(i)) is None:
            return default
        if tensor.value is None:
            raise ModelError(f"its input {self.node.inputs[i]} must not depend on the data")
        return tensor.value

    def numbers(self, i: int, default: Any = None) -> Any:
        """Return constant input `i` as a flat list, or `default` if it is omitted or empty."""
        if (count := np.size(value := self.value(i, []))) > MAX_OUTPUTS:
            raise ValueError(f"its input {self.node.inputs[i]} has {count:,} values")
        return np.ravel(value).tolist() or default

    def choice(self, name: str, *allowed: Any) -> Any:
        """Return an attribute that must be one of `allowed`, the first of which is its default."""
        if (value := self.attribute(name, allowed[0])) not in allowed:
            listed = ", ".join(map(repr, allowed))
            raise ModelError(f"its {name} must be one of {listed}, not {value!r}")
        return value


class Rule(NamedTuple):
    lower: Callable[[LoweringContext], Tensor | Sequence[Tensor | None]]
    data: int | None  # how many leading inputs may be run-time data; None means all


RULES: dict[str, Rule] = {}


def rule(*ops: str, data: int | None = 1) -> Callable[[Any], Any]:
    def register(lower: Any) -> Any:
        RULES.update(dict.fromkeys(ops, Rule(lower, data)))
        return lower

    return register
