"""Folds into each NHWC convolution what stands round it, as far as its operator `fuses` that.

Before: a border of zeros. After, in this order: scales and shifts for each channel, as batch norm
leaves them; a residual; an activation.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np

from opkernels import elementwise, pad
from opkernels._core.chains import ElementwiseOp
from opkernels._core.dtypes import DType
from opkernels._core.functions import FUNCTIONS
from opkernels._runtime.operator import Fusion
from opkernels.net.passes.chains import leading_with
from opkernels.net.passes.spellings import SPELLINGS
from opkernels.net.program import Draft, Program, Step, Tensor

_KEEP_MAGNITUDE = ("relu", "relu6", *SPELLINGS)


class Layers:
    """The Params with weights that a model has met. A new shape finds them here, already packed."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[np.ndarray, Any]] = {}

    def fetch(self, param: Any, dtype: DType, gain: np.ndarray | None = None) -> Any:
        """One like `param`, with each filter multiplied by its `gain`, for a source of `dtype`."""
        weight, small = param.weight, (param.bias, getattr(param, "slope", None), gain)
        place = weight.ctypes.data, weight.strides  # which is kept, so that no other can take it
        key = place, repr(param), *(None if array is None else array.tobytes() for array in small)
        if key not in self._kept:
            if gain is not None:
                factors = gain.astype(np.promote_types(dtype, np.float32))
                param = param._replace(weight=weight * factors[:, None, None, None])
            self._kept[key] = weight, param
        return self._kept[key][1]


@dataclasses.dataclass(eq=False)
class _Fused:
    """`output` may have another shape than the convolution's own, but has its channels last."""

    step: Step
    output: Tensor
    gain: np.ndarray | None = None
    residual: Tensor | None = None

    def absorb(self, op: ElementwiseOp, other: Tensor | None, is_stored: bool) -> bool:
        """Take in an op if that can be done. `is_stored` says that its result is, in any case."""
        param, fuses = self.step.param, self.step.operator.fuses
        values = self._per_channel(op, other)
        if param.activation:
            capped = op == ("minimum", 6) and param.activation == "relu"
            return capped and self._set(activation="relu6")
        if Fusion.ACTIVATION in fuses:
            if op == ("maximum", 0):
                return self._set(activation="relu")
            if op.function == "prelu" and values is not None:
                return self._set(activation="leaky_relu", slope=values)
            if FUNCTIONS[op.function].arity == 1:
                # Within a chain its result would stay float32, and 16 bits might not hold that.
                safe = is_stored or op.function in _KEEP_MAGNITUDE or self.output.dtype.itemsize > 2
                return safe and self._set(activation=op.function)
        if values is None:
            fits = op.function == "add" and other is not None and other.shape == self.output.shape
            if fits and Fusion.RESIDUAL in fuses and not self.residual:
                self.residual = other
                return True
        elif Fusion.AFFINE in fuses:
            bias = np.zeros(self.output.shape[-1]) if param.bias is None else param.bias
            if op.function in ("add", "subtract"):
                return self._set(bias=bias + values if op.function == "add" else bias - values)
            if op.function in ("multiply", "divide") and not self.residual and values.all():
                factors = values if op.function == "multiply" else 1 / values
                self.gain = factors if self.gain is None else self.gain * factors
                return self._set(bias=bias * factors)
        return False

    def steps(self, layers: Layers) -> list[Step]:
        draft, (layer, param, (src,), (own,)) = Draft(), self.step
        draft.layer = layer
        inputs = (src, draft.reshape(self.residual, own.shape)) if self.residual else (src,)
        result = self.output if self.output.shape == own.shape else Tensor(own.shape, own.dtype)
        steps = [
            *draft.steps,
            Step(layer, layers.fetch(param, own.dtype, self.gain), inputs, (result,)),
        ]
        return steps + [Step(layer, None, (result,), (self.output,))] * (result is not self.output)

    def _set(self, **fields: Any) -> bool:
        self.step = self.step._replace(param=self.step.param._replace(**fields))
        return True

    def _per_channel(self, op: ElementwiseOp, other: Tensor | None) -> np.ndarray | None:
        values = other.value if other else op.value
        if values is None or any(size != 1 for size in np.shape(values)[:-1]):
            return None
        spread = np.broadcast_to(np.ravel(values), self.output.shape[-1]).astype(float)
        return spread if np.isfinite(spread).all() else None


def fuse_convolutions(program: Program, layers: Layers) -> Program:
    uses, made = program.uses(), program.producers()
    chained = {
        x for step in program.steps if _is_elementwise(step) for x in step.inputs if uses[x] == 1
    }
    items: list[Step | _Fused] = []
    ending: dict[Tensor, _Fused] = {}  # in a tensor that only one step reads

    def extend(fused: _Fused, output: Tensor) -> None:
        fused.output = output
        if uses[output] == 1:
            ending[output] = fused

    for step in program.steps:
        x, rest = step.inputs[0], list[Step | _Fused]([step])
        if step.param and step.operator.fuses and step.param.layout == "NHWC":
            rest = [fused := _Fused(_with_border(step, made.get(x)), step.output)]
            extend(fused, step.output)
        elif step.param is None and x in ending and x.shape[-1:] == step.output.shape[-1:]:
            extend(ending[x], step.output)
            rest = []
        elif _is_elementwise(step):
            for way in (way for way in leading_with(step) if way.inputs[0] in ending):
                fused = ending[way.inputs[0]]
                if (left := _absorb(fused, way, step.output not in chained)) is not way:
                    items.remove(fused)  # it must now follow its residual
                    rest = [fused, left] if left else [fused]
                    extend(fused, left.inputs[0] if left else step.output)
                    break
        items += rest
    each = (item.steps(layers) if isinstance(item, _Fused) else [item] for item in items)
    return program.with_steps([step for steps in each for step in steps])


def _is_elementwise(step: Step) -> bool:
    return isinstance(step.param, elementwise.Param)


def _absorb(fused: _Fused, step: Step, is_stored: bool) -> Step | None:
    """Fuse as much of an elementwise step as can be, and return what is left."""
    chain, others = list(step.param.chain), list(step.inputs[1:])
    while chain and fused.absorb(
        chain[0], others[0] if chain[0].takes_source else None, is_stored and len(chain) == 1
    ):
        del others[: chain.pop(0).takes_source]
    if len(chain) == len(step.param.chain):
        return step
    if not chain:
        return None
    inputs = (Tensor(step.output.shape, step.output.dtype), *others)
    return step._replace(param=step.param._replace(chain=tuple(chain)), inputs=inputs)


def _with_border(step: Step, before: Step | None) -> Step:
    if not (
        before and isinstance(before.param, pad.Param) and Fusion.PADDING in step.operator.fuses
    ):
        return step
    if step.param.padding == "same":
        return step
    border, widths = before.param, np.array(before.param.widths)
    if (border.mode, border.value) != ("constant", 0) or widths[[0, 3]].any() or widths.min() < 0:
        return step
    padding = tuple(map(tuple, (widths[1:3] + step.param.padding).tolist()))
    return step._replace(param=step.param._replace(padding=padding), inputs=before.inputs)
