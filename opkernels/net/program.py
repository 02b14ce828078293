"""A program is a network lowered to the library's operators, for one set of input shapes."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.chains import ElementwiseOp
from opkernels._core.dtypes import DType
from opkernels._core.tensor import Shape, TensorSpec
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import operator_of
from opkernels.net.graph import prune

COMMUTATIVE = tuple(map(ElementwiseOp, ("add", "multiply", "maximum", "minimum")))


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor with a `value` is a constant, rounded to `dtype` only if a kernel reads it."""

    shape: Shape
    dtype: DType
    value: np.ndarray | None = None

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype)

    # A rule that reads `shape` runs again at each new size. One that reads only these does not.
    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def channels(self) -> int:
        """Return the size of axis 1, where ONNX has its channels."""
        return self.shape[1]

    def constant_like(self, value: Any) -> "Tensor":
        """Return a constant that holds `value` and has this tensor's dtype."""
        return Tensor(np.shape(value), self.dtype, np.asarray(value))


class Step(NamedTuple):
    """A step is one call of an operator. If `param` is None, it is a reshape without a copy."""

    layer: str  # name of the graph node that the step came from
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
        """Return the step's problem. Many ask for it in turn, so the Param keeps the latest."""
        forms, fields = [(x.shape, x.dtype) for x in self.inputs], vars(self.param)
        if (latest := fields.get("_latest")) is None or latest[0] != forms:
            operator = operator_of(self.param)
            sources = forms[: operator.source_count(len(forms))]
            problem = operator.problem(self.param, [TensorSpec(*form) for form in sources])
            latest = fields["_latest"] = forms, problem
        return latest[1]


def operand_orders(step: Step) -> Iterator[Step]:
    """Yield the orderings of an elementwise step whose first input has the result's shape.

    The first two inputs may be swapped if the first op is commutative.
    """
    variants = [step]
    if step.param.chain and step.param.chain[0] in COMMUTATIVE:
        variants.append(step._replace(inputs=(step.inputs[1], step.inputs[0], *step.inputs[2:])))
    return (variant for variant in variants if variant.inputs[0].shape == step.output.shape)


class Place(NamedTuple):
    """This locates a tensor as a slice of the last axis of another, such as a concatenation."""

    whole: Tensor
    offset: int  # in elements, along the last axis


@dataclasses.dataclass(frozen=True)
class Program:
    """A program is a list of steps from inputs to outputs.

    Only transpositions, which may also cast, read `inputs` or write `outputs`, and no step reads an
    output. So the steps in between never touch the caller's arrays.
    """

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    steps: tuple[Step, ...]
    places: Mapping[Tensor, Place] = dataclasses.field(default_factory=dict)
    joint: Tensor | None = None  # Another program leaves this in its slot, in place of `inputs`.
    templates: object = None  # This only keeps alive what the program was made from.

    def with_steps(self, steps: list[Step]) -> "Program":
        """Return this program with `steps` as its steps, dropping any that no output needs."""
        return dataclasses.replace(self, steps=tuple(prune(self.outputs.values(), steps)))

    def pixel_stride(self, x: Tensor) -> int | None:
        """Return the distance between the runs of the last axis of `x`, or None if it is dense."""
        place = self.places.get(x)
        return place.whole.shape[-1] if place and place.whole.shape[-1] != x.shape[-1] else None

    def producers(self) -> dict[Tensor, Step]:
        return {tensor: step for step in self.steps for tensor in step.outputs}

    def readers(self) -> dict[Tensor, list[Step]]:
        found = collections.defaultdict(list)
        for step in self.steps:
            for tensor in step.inputs:
                found[tensor].append(step)
        return found

    def uses(self) -> collections.Counter[Tensor]:
        return collections.Counter(tensor for step in self.steps for tensor in step.inputs)


class StepBuilder:
    """This accumulates steps, and infers each step's output shapes from its operator."""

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
        """Return `x` in another shape, without copying. One size may be -1."""
        shape = np.broadcast_to(False, x.shape).reshape(tuple(map(int, shape))).shape
        if shape == x.shape:
            return x
        if x.value is not None:
            return x.constant_like(x.value.reshape(shape))
        self.steps.append(Step(self.layer, None, (x,), (Tensor(shape, x.dtype),)))
        return self.steps[-1].output
