"""This module lowers a graph for new input shapes, and reuses what does not depend on them.

Most rules never look at a size: a Conv becomes the same step for any image. So each rule is watched
as it runs. Its steps are reused while the sizes that it read stay the same, and only the shapes of
their results are inferred again. A rule needs to declare nothing.
"""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from opkernels._core.dtypes import DType
from opkernels._core.tensor import Shape, TensorSpec
from opkernels.net.graph import Graph, Node, Segment
from opkernels.net.limits import Budget
from opkernels.net.lowering import Lowering
from opkernels.net.program import Program, Step, StepBuilder, Tensor

MAX_COMPARED_BYTES = 1 << 16  # A larger constant that was computed again counts as changed.
_NO_AXES, _CHANNELS, _ALL_AXES = slice(0), slice(1, 2), slice(None)


class _Record(NamedTuple):
    """A record is what one node was lowered to."""

    # These are the inputs that can change, each with a slice of the axes whose sizes mattered.
    inputs: Sequence[tuple[str, Tensor, slice]]
    steps: Sequence[Step]
    results: Sequence[tuple[str, Tensor]]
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
        budget = copy.copy(self._budget)
        lowering = _Reusing(self._records, self._constants.tensors, *self._settings, budget)
        for name, spec in inputs.items():
            lowering.add_input(name, spec, name in channels_last)
        for node in self._graph.nodes:
            lowering.add_node(node)
        hands_over = isinstance(self._graph, Segment) and self._graph.hands_over
        return lowering.program(self._graph.outputs, hands_over)


class _Reusing(Lowering):
    def __init__(
        self, records: dict[int, _Record], constants: Mapping[str, Tensor], *settings: Any
    ) -> None:
        super().__init__(*settings)
        self._records, self._constants, self._looked_back = records, constants, False
        self._builder = self._watcher = _WatchingBuilder()
        self.tensors.update(constants)

    def add_node(self, node: Node) -> None:
        try:
            if (record := self._records.get(id(node))) and self._replay(record):
                return
        except (ValueError, TypeError, LookupError, ArithmeticError):
            pass  # The rule may cope with these sizes, or else it gives the better error.
        super().add_node(node)

    def _replay(self, record: _Record) -> bool:
        """Add the record's steps, and return True, unless its rule could tell the inputs apart."""
        tensors, steps = self.tensors, []
        new: dict[Tensor, Tensor] = {}
        for name, old, axes in record.inputs:
            x = tensors[name]
            if new.setdefault(old, x) is not x or not _look_alike(old, x, axes):
                return False
        if len(new) > 1 and len(set(new.values())) < len(new):
            return False
        for layer, param, old_inputs, old_outputs in record.steps:
            inputs = tuple(map(new.get, old_inputs, old_inputs))
            for old, shape in zip(old_outputs, _shapes(param, inputs, old_outputs), strict=True):
                if len(shape) != len(old.shape) or (0 in shape) != (0 in old.shape):
                    return False
                new[old] = Tensor(shape, old.dtype)
                if shape not in self._allowed_shapes:
                    self._check_result(shape)
            steps.append(Step(layer, param, inputs, tuple(map(new.__getitem__, old_outputs))))
        self.budget.spend(record.spent)
        self._builder.steps += steps
        for name, old in record.results:
            tensors[name] = new.get(old, old)
        return True

    def _lower(self, node: Node, inputs: list[Tensor | None]) -> Sequence[Tensor | None]:
        first, (bytes_before, work_before) = len(self._builder.steps), self.budget.spent
        self._looked_back = False
        self._watcher.watch(x for x in dict.fromkeys(inputs) if x and x.value is None)
        try:
            results = super()._lower(node, inputs)
        finally:
            seen = self._watcher.stop()
        # The size of an inner result may depend on any size of any input.
        if any(seen[y] is not _NO_AXES for y in seen.keys() - inputs):
            seen = {}
        if not self._looked_back:
            given = zip(node.inputs, inputs, strict=True)
            self._records[id(node)] = _Record(
                [
                    (n, x, seen.get(x, _ALL_AXES))
                    for n, x in given
                    if x and n not in self._constants
                ],
                self._builder.steps[first:],
                [(name, y) for name, y in zip(node.outputs, results, strict=False) if y],
                (self.budget.spent[0] - bytes_before, self.budget.spent[1] - work_before),
            )
        return results

    def _producer(self, x: Tensor) -> Step | None:
        self._looked_back = True  # The rule now depends on more than its inputs.
        return super()._producer(x)


def _look_alike(old: Tensor, new: Tensor, axes: slice) -> bool:
    """Return whether a rule that reads only these axes' sizes sees no difference."""
    a, b = old.shape, new.shape
    if old.dtype != new.dtype or len(a) != len(b) or (0 in a) != (0 in b) or a[axes] != b[axes]:
        return False
    if old.value is None or new.value is None or old.value is new.value:
        return old.value is new.value
    is_comparable = old.value.dtype == new.value.dtype and new.value.nbytes <= MAX_COMPARED_BYTES
    return is_comparable and old.value.tobytes() == new.value.tobytes()


def _shapes(param: Any, inputs: tuple[Tensor, ...], before: Sequence[Tensor]) -> Sequence[Shape]:
    """Return the shapes of a step's outputs, which were `before`."""
    if param is None:  # A reshape has read its input's shape, so that has not changed.
        return [before[0].shape]
    if (shape := param._result_shape([x.shape for x in inputs])) is not None:
        return [shape]
    return [y.shape for y in Step("", param, inputs, ()).problem().outputs]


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
