"""A node as its rule sees it, and the table of rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.errors import ModelError
from opkernels.net.graph import Node
from opkernels.net.program import Draft, Tensor


class LoweringContext:
    def __init__(
        self, node: Node, inputs: Sequence[Tensor | None], draft: Draft, precision: str
    ) -> None:
        self.node, self._inputs, self.precision = node, inputs, precision
        self.apply, self.apply_all = draft.apply, draft.apply_all
        self.reshape, self.steps = draft.reshape, draft.steps

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self._inputs if tensor is not None]

    @property
    def x(self) -> Tensor:
        return self.tensors[0]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def value(self, i: int, default: Any = None) -> Any:
        """Of a constant input, or `default` if it is left out."""
        if i >= len(self._inputs) or (tensor := self._inputs[i]) is None:
            return default
        if tensor.value is None:
            raise ModelError(f"its input {self.node.inputs[i]} must not depend on the data")
        return tensor.value

    def numbers(self, i: int, default: Any = None) -> Any:
        """The same, as a list. An empty one counts as left out."""
        return np.ravel(self.value(i, [])).tolist() or default


class Rule(NamedTuple):
    lower: Callable[[LoweringContext], Tensor | Sequence[Tensor | None]]
    data: int | None  # how many inputs may be computed on the device; None is all


RULES: dict[str, Rule] = {}


def rule(*ops: str, data: int | None = 1) -> Callable[[Any], Any]:
    def enter(lower: Any) -> Any:
        RULES.update(dict.fromkeys(ops, Rule(lower, data)))
        return lower

    return enter
