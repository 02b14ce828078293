"""This module defines the lowering context that a rule receives, and the table of rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.errors import ModelError
from opkernels.net.graph import Node
from opkernels.net.program import StepBuilder, Tensor


class LoweringContext:
    def __init__(
        self, node: Node, inputs: Sequence[Tensor | None], builder: StepBuilder, precision: str
    ) -> None:
        self.node, self._inputs, self.precision = node, inputs, precision
        self.apply, self.apply_all = builder.apply, builder.apply_all
        self.reshape, self.steps = builder.reshape, builder.steps

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self._inputs if tensor is not None]

    @property
    def x(self) -> Tensor:
        return self.tensors[0]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def value(self, i: int, default: Any = None) -> Any:
        """Return the value of input `i`, which must be constant, or `default` if it is omitted."""
        if i >= len(self._inputs) or (tensor := self._inputs[i]) is None:
            return default
        if tensor.value is None:
            raise ModelError(f"its input {self.node.inputs[i]} must not depend on the data")
        return tensor.value

    def numbers(self, i: int, default: Any = None) -> Any:
        """Return constant input `i` as a flat list, or `default` if it is omitted or empty."""
        return np.ravel(self.value(i, [])).tolist() or default


class Rule(NamedTuple):
    lower: Callable[[LoweringContext], Tensor | Sequence[Tensor | None]]
    data: int | None  # how many leading inputs may be run-time data; None means all


RULES: dict[str, Rule] = {}


def rule(*ops: str, data: int | None = 1) -> Callable[[Any], Any]:
    def register(lower: Any) -> Any:
        RULES.update(dict.fromkeys(ops, Rule(lower, data)))
        return lower

    return register
