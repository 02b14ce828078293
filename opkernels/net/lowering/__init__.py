"""Lower a graph to a program for given input shapes. Lowering is also the shape inference.

A node whose inputs are all known, as in shape arithmetic, is constant-folded. Every other node
needs a rule, which turns it into operator calls.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from opkernels import transpose
from opkernels._core import dtypes
from opkernels._core.dtypes import FLOAT32, FLOAT64, DType
from opkernels._core.errors import ModelError
from opkernels._core.maps import TO_NCHW, TO_NHWC
from opkernels._core.tensor import Shape, TensorSpec
from opkernels.net import branches
from opkernels.net.graph import Graph, Node
from opkernels.net.limits import MAX_LAYERS, Budget, check_limit
from opkernels.net.lowering import (
    arithmetic,  # noqa: F401  # Importing this module registers its rules.
    constants,
    indexing,  # noqa: F401  # Importing this module registers its rules.
    integer_weights,
    layers,  # noqa: F401  # Importing this module registers its rules.
    norms,  # noqa: F401  # Importing this module registers its rules.
    products,  # noqa: F401  # Importing this module registers its rules.
    quantised,  # noqa: F401  # Importing this module registers its rules.
    reductions,  # noqa: F401  # Importing this module registers its rules.
    shapes,  # noqa: F401  # Importing this module registers its rules.
)
from opkernels.net.lowering.context import RULES, LoweringContext, blamed
from opkernels.net.program import Program, Step, StepBuilder, Tensor


class Lowering:
    """This lowers a graph one input, constant or node at a time. All floats become `dtype`."""

    def __init__(
        self, dtype: DType = FLOAT32, precision: str = "exact", budget: Budget | None = None
    ) -> None:
        self.budget, self._producers = budget or Budget(), dict[Tensor, Step]()
        self._dtype, self._precision, self._builder = dtype, precision, StepBuilder()
        self._inputs: dict[str, Tensor] = {}
        self._allowed_shapes: set[Shape] = set()
        self._indexed = 0  # This counts the steps in `_producers`, which is filled on demand.
        self.tensors: dict[str, Tensor] = {}

    def add_input(self, name: str, spec: TensorSpec, channels_last: bool = False) -> None:
        """Add an input. With `channels_last`, its logical axes are NCHW and its memory is NHWC."""
        self.budget.add_input(name, spec)
        shape = tuple(spec.shape[axis] for axis in TO_NHWC) if channels_last else spec.shape
        self._inputs[name] = Tensor(shape, spec.dtype)
        x = self._copy(name, self._inputs[name], self._dtype)
        self.tensors[name] = (
            self._builder.apply(transpose.Param(TO_NCHW), x) if channels_last else x
        )

    def add_constant(self, name: str, value: np.ndarray) -> None:
        self.tensors[name] = self._constant(value)

    def add_node(self, node: Node) -> None:
        if node.op == "If":
            return self._add_branch(node)
        tensors, steps, first = self.tensors, self._builder.steps, len(self._builder.steps)
        inputs = [tensors[name] if name else None for name in node.inputs]
        try:
            results = self._lower(node, inputs)
            check_limit("it brings the operator calls to", len(steps), 8 * MAX_LAYERS)
            for shape in [y.shape for step in steps[first:] for y in step.outputs]:
                if shape not in self._allowed_shapes:
                    self._check_result(shape)
        except Exception:
            with blamed(node, inputs):
                raise
        for name, tensor in zip(node.outputs, results, strict=False):
            if tensor is not None:
                tensors[name] = tensor

    def _add_branch(self, node: Node) -> None:
        with blamed(node, ()):
            if (condition := self.tensors[node.inputs[0]].value) is None:
                raise ModelError("its condition depends on the data")
            branch = branches.taken(node, condition)
        for inner in branch.nodes:
            self.add_node(inner)
        pairs = zip(branch.outputs, node.outputs, strict=True)
        self.tensors.update({y: self.tensors[x] for x, y in pairs if y})

    @np.errstate(all="ignore")
    def _lower(self, node: Node, inputs: list[Tensor | None]) -> Sequence[Tensor | None]:
        """Fold the node or add its steps, and return its results."""
        if (values := constants.try_fold(node, inputs, self.budget)) is not None:
            return list(map(self._constant, values))
        if node.op not in RULES:
            raise ModelError("it has no kernel")
        self._builder.layer, settings = node.name, (self._precision, self.budget, self._producer)
        made = RULES[node.op].lower(
            LoweringContext(node, inputs, self._builder, *settings, self._dtype)
        )
        return [made] if isinstance(made, Tensor) else made

    def _constant(self, value: np.ndarray) -> Tensor:
        own = dtypes.of(value.dtype)
        return Tensor(value.shape, self._dtype if own.is_float else own, value)

    def _check_result(self, shape: Shape) -> None:
        self.budget.check_tensor("its result", shape)
        self._allowed_shapes.add(shape)

    def _producer(self, x: Tensor) -> Step | None:
        for step in self._builder.steps[self._indexed :]:
            self._producers.update(dict.fromkeys(step.outputs, step))
        self._indexed = len(self._builder.steps)
        return self._producers.get(x)

    def program(self, outputs: tuple[str, ...], hands_over: bool = False) -> Program:
        """Return the program for `outputs`. Float results take the first float input's dtype.

        With `hands_over` they go on to another segment, and so are never rounded to 16 bits.
        """
        floats = (t.dtype for t in self._inputs.values() if t.dtype.is_float and not hands_over)
        dtype = next(floats, FLOAT64 if self._dtype == FLOAT64 else FLOAT32)
        results = {name: self._copy(name, self.tensors[name], dtype) for name in outputs}
        return Program(self._inputs, results, ()).with_steps(self._builder.steps)

    def _copy(self, name: str, x: Tensor, dtype: DType) -> Tensor:
        if x.dtype.kind not in "fiub":
            raise ModelError(f"{name} has dtype {x.dtype}, which no device supports")
        self._builder.layer, cast = name, dtype if x.dtype.is_float else None
        return self._builder.apply(transpose.Param(list(range(len(x.shape))), dtype=cast), x)


def lowered(
    graph: Graph,
    inputs: Mapping[str, TensorSpec],
    dtype: DType = FLOAT32,
    precision: str = "exact",
    channels_last: Collection[str] = (),
    budget: Budget | None = None,
) -> Lowering:
    graph = integer_weights.kept(graph)
    lowering = Lowering(dtype, precision, budget or Budget(graph.constants.values()))
    for name, value in graph.constants.items():
        lowering.add_constant(name, value)
    for name, spec in inputs.items():
        lowering.add_input(name, spec, name in channels_last)
    for node in graph.nodes:
        lowering.add_node(node)
    return lowering


def default_inputs(
    graph: Graph, batch: int = 1, size: int | None = None
) -> dict[str, TensorSpec] | None:
    """Return each input's spec from `Input.usual`, or None if any shape stays unknown."""
    inputs = {}
    for name, given in graph.inputs.items():
        if (shape := given.usual(batch, size)) is None:
            return None
        inputs[name] = TensorSpec(
            shape, FLOAT32 if "float" in given.dtype else dtypes.of(given.dtype)
        )
    return inputs
