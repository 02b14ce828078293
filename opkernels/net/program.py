"""A network for one set of input shapes, as calls of the library's operators."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.dtypes import DType
from opkernels._core.tensor import Shape, TensorSpec
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import operator_of
from opkernels.net.graph import leading_to


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A constant has a `value`, which is rounded to `dtype` only if a kernel reads it."""

    shape: Shape
    dtype: DType
    value: np.ndarray | None = None

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype)

    def holding(self, value: Any) -> "Tensor":
        """A constant to go with this one."""
        return Tensor(np.shape(value), self.dtype, np.asarray(value))


class Step(NamedTuple):
    """A call of an operator. With no `param`, the output is the input's memory in another shape."""

    layer: str  # This names the node that it came from.
    param: Any
    inputs: tuple[Tensor, ...]  # The sources come first, and then any keyword inputs.
    outputs: tuple[Tensor, ...]

    @property
    def output(self) -> Tensor:
        """Return the output of a step that is known to have only one."""
        (only,) = self.outputs
        return only

    @property
    def operator(self) -> Operator:
        return operator_of(self.param)

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return self.inputs[: self.operator.source_count(len(self.inputs))]

    @property
    def extras(self) -> tuple[Tensor, ...]:
        """Return the keyword inputs that are given, such as a convolution's residual."""
        return self.inputs[len(self.sources) :]

    def problem(self) -> Any:
        return self.operator.problem(self.param, [source.spec for source in self.sources])


class Place(NamedTuple):
    """Of a tensor that is part of a concatenation along the last axis."""

    whole: Tensor
    offset: int  # elements along that axis


@dataclasses.dataclass(frozen=True)
class Program:
    """Only transpositions, which also cast, read `inputs` or write `outputs`, and no step reads an
    output. So the steps between them never meet the caller's arrays."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    steps: tuple[Step, ...]
    places: Mapping[Tensor, Place] = dataclasses.field(default_factory=dict)

    def with_steps(self, steps: list[Step]) -> "Program":
        """Those of them that the outputs need."""
        return dataclasses.replace(self, steps=tuple(leading_to(self.outputs.values(), steps)))

    def producers(self) -> dict[Tensor, Step]:
        return {tensor: step for step in self.steps for tensor in step.outputs}

    def uses(self) -> collections.Counter[Tensor]:
        return collections.Counter(tensor for step in self.steps for tensor in step.inputs)


class Draft:
    """Steps in the making. Each one's shape comes from its operator."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.layer = ""

    def apply(self, param: Any, *inputs: Tensor) -> Tensor:
        """Add a call of an operator that has one output, and return that."""
        (output,) = self.apply_all(param, *inputs)
        return output

    def apply_all(self, param: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Add a call of any operator, and return its outputs."""
        step = Step(self.layer, param, inputs, ())
        problem = step.problem()
        for given, wanted in zip(step.sources, problem.sources, strict=True):
            if given.dtype != wanted.dtype:
                raise TypeError(f"an input must have dtype {wanted.dtype}, not {given.dtype}")
        outputs = tuple(Tensor(spec.shape, spec.dtype) for spec in problem.outputs)
        self.steps.append(step._replace(outputs=outputs))
        return outputs

    def reshape(self, x: Tensor, shape: Any) -> Tensor:
        """One size may be -1."""
        shape = np.broadcast_to(False, x.shape).reshape(tuple(map(int, shape))).shape
        if shape == x.shape:
            return x
        if x.value is not None:
            return x.holding(x.value.reshape(shape))
        self.steps.append(Step(self.layer, None, (x,), (Tensor(shape, x.dtype),)))
        return self.steps[-1].output
