"""A network for one set of input shapes, as calls of the library's operators."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.device import Shape, TensorSpec
from opkernels.net.graph import leading_to


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A constant has a `value`, which is rounded to `dtype` only if a kernel reads it."""

    shape: Shape
    dtype: np.dtype
    value: np.ndarray | None = None

    @property
    def operand(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype)

    def holding(self, value: Any) -> "Tensor":
        """A constant to go with this one."""
        return Tensor(np.shape(value), self.dtype, np.asarray(value))


class Step(NamedTuple):
    """With no `param`, the output is the input's memory in another shape."""

    layer: str  # that it came from
    param: Any
    inputs: tuple[Tensor, ...]  # a convolution's second is its residual
    output: Tensor

    @property
    def outputs(self) -> tuple[Tensor]:
        return (self.output,)

    @property
    def operator(self) -> str:
        """The name of its package."""
        if self.param is None:
            return "reshape"
        package = type(self.param).__module__.replace("._kernels", "").split(".")[1]
        return "conv2d" if package == "conv" else package

    @property
    def has_residual(self) -> bool:
        return self.operator == "conv2d" and len(self.inputs) > 1

    def problem(self) -> Any:
        sources = self.inputs[:1] if self.has_residual else self.inputs
        return self.param._problem(tuple(source.shape for source in sources), sources[0].dtype)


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

    def uses(self) -> collections.Counter[Tensor]:
        return collections.Counter(tensor for step in self.steps for tensor in step.inputs)


class Draft:
    """Steps in the making. Each one's shape comes from its operator."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.layer = ""

    def apply(self, param: Any, *inputs: Tensor) -> Tensor:
        step = Step(self.layer, param, inputs, inputs[0])
        shape, dtype, _ = step.problem().dst
        self.steps.append(step._replace(output=Tensor(shape, dtype)))
        return self.steps[-1].output

    def reshape(self, x: Tensor, shape: Any) -> Tensor:
        """One size may be -1."""
        shape = np.broadcast_to(False, x.shape).reshape(tuple(map(int, shape))).shape
        if shape == x.shape:
            return x
        if x.value is not None:
            return x.holding(x.value.reshape(shape))
        self.steps.append(Step(self.layer, None, (x,), Tensor(shape, x.dtype)))
        return self.steps[-1].output
