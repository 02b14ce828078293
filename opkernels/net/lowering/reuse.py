"""This module lowers a graph for new input shapes, and reuses what does not depend on them.

Most rules never look at a size: a Conv becomes the same step for any image. So each rule is watched
as it runs. Its steps are reused while the sizes that it read stay the same, and only the shapes of
their results are inferred again. A rule needs to declare nothing.
"""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkernels import elementwise
from opkernels._core.dtypes import DType
from opkernels._core.tensor import Shape, TensorSpec, broadcast_shape
from opkernels.net.graph import Graph, Node, Segment
from opkernels.net.limits import Budget
from opkernels.net.lowering import Lowering
from opkernels.net.program import Program, Step, StepBuilder, Tensor

MAX_COMPARED_BYTES = 1 << 16  # A larger constant that was computed again counts as changed.
_NO_AXES, _CHANNELS, _ALL_AXES = slice(0), slice(1, 2), slice(None)


class _Record(NamedTuple):
    """A record is what one node was lowered to."""

    inputs: Sequence[Tensor | None]
    seen: Sequence[Any]  # for each input that is data, a slice of the axes whose sizes mattered
    steps: Sequence[Step]
    results: Sequence[Tensor | None]
    spent: tuple[int, int]  # from the budget


class Lowerer:
    """A lowerer lowers one graph many times. Threads may share it."""

    def __init__(self, graph: Graph, dtype: DType, precision: str, budget: Budget) -> None:
        self._graph, self._settings, self._budget = graph, (dtype, precision), budget
        self._records: dict[int, _Record] = {}  # by the `id` of the node
        self._constants = Lowering(dtype)
        for name, value in graph.constants.items():
            self._constants.add_constant(name, value)

    def program(self, inputs: Mapping[str, TensorSpec], channels_last: Collection[str]) -> Program:
        lowering = _Reusing(self._records, *self._settings, copy.copy(self._budget))
        lowering.tensors.update(self._constants.tensors)
        for name, spec in inputs.items():
            lowering.add_input(name, spec, name in channels_last)
        for node in self._graph.nodes:
            lowering.add_node(node)
        hands_over = isinstance(self._graph, Segment) and self._graph.hands_over
        return lowering.program(self._graph.outputs, hands_over)


class _Reusing(Lowering):
    def __init__(self, records: dict[int, _Record], *settings: Any) -> None:
        super().__init__(*settings)
        self._records, self._looked_back = records, False
        self._builder = self._watcher = _WatchingBuilder()

    def _producer(self, x: Tensor) -> Step | None:
        self._looked_back = True  # The rule now depends on more than its inputs.
        return super()._producer(x)

    def _lower(self, node: Node, inputs: list[Tensor | None]) -> Sequence[Tensor | None]:
        if (record := self._records.get(id(node))) and (new := _paired(record, inputs)) is not None:
            try:
                steps = [_repeated(step, new) for step in record.steps]
                self.budget.spend(record.spent)
            except (ValueError, TypeError, LookupError, ArithmeticError):
                pass  # The rule may cope with these sizes, or else it gives the better error.
            else:
                self._builder.steps += steps
                return [new.get(y, y) for y in record.results]
        return self._recorded(node, inputs)

    def _recorded(self, node: Node, inputs: list[Tensor | None]) -> Sequence[Tensor | None]:
        first, (bytes_before, work_before) = len(self._builder.steps), self.budget.spent
        self._looked_back = False
        self._watcher.watch(x for x in dict.fromkeys(inputs) if x and x.value is None)
        try:
            results = super()._lower(node, inputs)
        finally:
            seen = self._watcher.stop()
        if not self._looked_back:
            axes = [seen.get(x) for x in inputs]
            # The size of an inner result may depend on any size of any input.
            if any(seen[y] is not _NO_AXES for y in seen.keys() - inputs):
                axes = [_ALL_AXES] * len(inputs)
            spent = self.budget.spent[0] - bytes_before, self.budget.spent[1] - work_before
            self._records[id(node)] = _Record(
                inputs, axes, self._builder.steps[first:], results, spent
            )
        return results


def _paired(record: _Record, inputs: Sequence[Tensor | None]) -> dict[Any, Any] | None:
    """Return the new input for each old one, or None if the rule could tell them apart."""
    new: dict[Any, Any] = {}
    for old, axes, x in zip(record.inputs, record.seen, inputs, strict=True):
        if old is None or x is None or (x is old and x.value is not None):
            alike = True
        elif old.value is None:
            alike = (
                x.value is None
                and x.dtype == old.dtype
                and len(x.shape) == len(old.shape)
                and (0 in x.shape) == (0 in old.shape)
                and x.shape[axes] == old.shape[axes]
            )
        else:
            alike = x.dtype == old.dtype and x.value is not None and _same_bits(x.value, old.value)
        if not alike or new.setdefault(old, x) is not x:
            return None
    return new if len(new) == len(set(new.values())) else None


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    same_kind = (a.shape, a.dtype) == (b.shape, b.dtype)
    return a is b or (same_kind and a.nbytes <= MAX_COMPARED_BYTES and a.tobytes() == b.tobytes())


def _repeated(step: Step, new: dict[Any, Any]) -> Step:
    """Return the step on the `new` tensors, to which its own outputs are added."""
    layer, param, old_inputs, old_outputs = step
    inputs = tuple([new.get(x, x) for x in old_inputs])
    if param is None:  # A reshape has read its input's shape, so that has not changed.
        shapes = [old_outputs[0].shape]
    elif type(param) is elementwise.Param:  # These are many, and their problems are slow to make.
        shapes = [broadcast_shape([x.shape for x in inputs])]
    else:
        shapes = [y.shape for y in Step(layer, param, inputs, ()).problem().outputs]
    for old, shape in zip(old_outputs, shapes, strict=True):
        if len(shape) != len(old.shape) or (0 in shape) != (0 in old.shape):
            raise ValueError("the rule may have seen a rank or an emptiness that has changed")
        new[old] = Tensor(shape, old.dtype)
    return Step(layer, param, inputs, tuple([new[y] for y in old_outputs]))


class _Watched(Tensor):
    """A tensor has this class while a rule runs. It notes in `seen` which sizes are read."""

    @property
    def shape(self) -> Shape:
        vars(self)["seen"] = _ALL_AXES
        return vars(self)["shape"]

    @property
    def rank(self) -> int:
        return len(vars(self)["shape"])

    @property
    def is_empty(self) -> bool:
        return 0 in vars(self)["shape"]

    @property
    def channels(self) -> int:
        if vars(self)["seen"] is _NO_AXES:
            vars(self)["seen"] = _CHANNELS
        return vars(self)["shape"][1]


class _WatchingBuilder(StepBuilder):
    """This watches a rule's inputs and inner results, except while it infers shapes."""

    def __init__(self) -> None:
        super().__init__()
        self._watched: list[Tensor] | None = None

    def watch(self, tensors: Iterable[Tensor]) -> None:
        self._watched = self._watched or []
        for x in tensors:
            vars(x)["seen"] = _NO_AXES
            object.__setattr__(x, "__class__", _Watched)
            self._watched.append(x)

    def stop(self) -> dict[Any, slice]:
        """Return the axes of each watched tensor that were read."""
        watched, self._watched = self._watched or [], None
        for x in watched:
            object.__setattr__(x, "__class__", Tensor)
        return {x: vars(x)["seen"] for x in watched}

    def apply_all(self, param: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        before = [(vars(x), vars(x)["seen"]) for x in inputs if type(x) is _Watched]
        outputs = super().apply_all(param, *inputs)
        for fields, seen in before:
            fields["seen"] = seen
        if self._watched is not None:
            self.watch(outputs)
        return outputs
