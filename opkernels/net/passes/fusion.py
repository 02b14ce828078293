"""This pass fuses neighbouring ops into each NHWC convolution, as its operator's `fuses` allows.

A preceding zero pad becomes the convolution's padding. The ops that follow are fused in this order:
per-channel scales and shifts (such as a lowered batch norm), then an activation, with a residual
added before or after it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from opkernels import elementwise, pad
from opkernels._core import functions
from opkernels._core.chains import ElementwiseOp
from opkernels._core.dtypes import FLOAT16
from opkernels._core.maps import is_channels_last
from opkernels._runtime.operator import Fusion
from opkernels.net.lowering import integer_weights
from opkernels.net.passes.param_cache import ParamCache
from opkernels.net.passes.precision import formula_inputs
from opkernels.net.passes.spellings import SPELLINGS
from opkernels.net.program import Program, Step, StepBuilder, Tensor, operand_orders

_NON_GROWING_ACTIVATIONS = ("relu", "relu6", *SPELLINGS)


@dataclasses.dataclass(eq=False)
class _Fused:
    """This is a convolution and the ops fused into it so far.

    `output` may be a reshape of the convolution's own output, but its last axis is the channels.
    """

    step: Step
    output: Tensor
    gain: np.ndarray | None = None
    residual: Tensor | None = None

    def absorb(self, op: ElementwiseOp, other: Tensor | None, is_stored: bool) -> bool:
        """Fuse one op if possible, and return whether it was fused.

        `is_stored` says that the op's result is rounded to the model's dtype even without fusion.
        """
        param, fuses = self.step.param, self.step.operator.fuses
        values = self._per_channel(op, other)
        if param.activation:
            if self._takes_residual(op, other) and values is None:
                self.residual = other
                return self._set(residual_last=True)
            is_relu = param.activation == "relu" and not getattr(param, "residual_last", False)
            if not (is_relu and op.function == "minimum" and op.value and 0 < op.value < np.inf):
                return False
            return self._set(activation="relu6" if op.value == 6 else ("clip", 0.0, op.value))
        if Fusion.ACTIVATION in fuses:
            if op == ("maximum", 0):
                return self._set(activation="relu")
            if op.function == "prelu" and values is not None:
                return self._set(activation="leaky_relu", slope=values)
            if op.function in functions.names(1):
                # Inside a formula the result stays float32, but a 16-bit output might overflow.
                safe = (
                    is_stored
                    or op.function in _NON_GROWING_ACTIVATIONS
                    or self.output.dtype.itemsize > 2
                )
                return safe and self._set(activation=op.function)
        if values is None:
            if self._takes_residual(op, other):
                self.residual = other
                return True
        elif Fusion.AFFINE in fuses:
            bias = np.zeros(self.output.shape[-1]) if param.bias is None else param.bias
            if op.function in ("add", "subtract"):
                return self._set(bias=bias + values if op.function == "add" else bias - values)
            if op.function in ("multiply", "divide") and not self.residual and values.all():
                factors = values if op.function == "multiply" else 1 / values
                if isinstance(param, integer_weights.Param):
                    return self._set(bias=bias * factors, scales=param.scales * factors)
                gain = factors if self.gain is None else self.gain * factors
                if self.output.dtype != FLOAT16 or _fits_float16(param.weight, gain):
                    self.gain = gain
                    return self._set(bias=bias * factors)
        return False

    def steps(self, layers: ParamCache) -> list[Step]:
        builder, (layer, param, (src,), (own,)) = StepBuilder(), self.step
        builder.layer = layer
        inputs = (src, builder.reshape(self.residual, own.shape)) if self.residual else (src,)
        result = self.output if self.output.shape == own.shape else Tensor(own.shape, own.dtype)
        steps = [
            *builder.steps,
            Step(layer, layers.fetch(param, own.dtype, self.gain), inputs, (result,)),
        ]
        return steps + [Step(layer, None, (result,), (self.output,))] * (result is not self.output)

    def _takes_residual(self, op: ElementwiseOp, other: Tensor | None) -> bool:
        if op.function != "add" or other is None or other.shape != self.output.shape:
            return False
        # A residual has the model's dtype, and a constant must keep float32.
        rounds = other.value is not None and other.dtype.itemsize == 2
        return Fusion.RESIDUAL in self.step.operator.fuses and not (rounds or self.residual)

    def _set(self, **fields: Any) -> bool:
        self.step = self.step._replace(param=self.step.param._replace(**fields))
        return True

    def _per_channel(self, op: ElementwiseOp, other: Tensor | None) -> np.ndarray | None:
        values = other.value if other else op.value
        if values is None or any(size != 1 for size in np.shape(values)[:-1]):
            return None
        per_channel = np.broadcast_to(np.ravel(values), self.output.shape[-1]).astype(float)
        return per_channel if np.isfinite(per_channel).all() else None


def fuse_convolutions(program: Program, layers: ParamCache) -> Program:
    uses, producers = program.uses(), program.producers()
    in_formulas, readers = formula_inputs(program), program.readers()
    items: dict[int, Step | _Fused] = {}  # This is an ordered set, by identity.
    fusable: dict[Tensor, _Fused] = {}  # by output, if that has a single consumer

    def extend(fused: _Fused, output: Tensor) -> None:
        fused.output = output
        if uses[output] == 1:
            fusable[output] = fused

    for step in program.steps:
        x, rest = step.inputs[0], list[Step | _Fused]([step])
        if step.param and step.operator.fuses and is_channels_last(step.param.layout):
            rest = [fused := _Fused(with_fused_padding(step, producers.get(x)), step.output)]
            extend(fused, step.output)
        elif step.param is None and x in fusable and x.shape[-1:] == step.output.shape[-1:]:
            extend(fusable[x], step.output)
            rest = []
        elif _is_elementwise(step):
            for variant in (
                variant for variant in operand_orders(step) if variant.inputs[0] in fusable
            ):
                fused = fusable[variant.inputs[0]]
                is_stored = step.output not in in_formulas or _is_gate(step, readers)
                remainder = _absorb(fused, variant, is_stored)
                if remainder is not variant:
                    del items[id(fused)]  # It moves here, to run after its residual's producer.
                    rest = [fused, remainder] if remainder else [fused]
                    extend(fused, remainder.inputs[0] if remainder else step.output)
                    break
        items.update((id(item), item) for item in rest)
    each = (item.steps(layers) if isinstance(item, _Fused) else [item] for item in items.values())
    return program.with_steps([step for steps in each for step in steps])


def _fits_float16(weight: np.ndarray, gain: np.ndarray) -> bool:
    """Return whether float16 can hold the filters after each is multiplied by its gain.

    Trained layers have nearly dead filters, so only the median one must stay clear of underflow.
    """
    taps = tuple(range(1, weight.ndim))
    sizes = np.maximum(weight.max(taps), -weight.min(taps)).astype(float)
    scaled, limits, median = np.sort(sizes * np.abs(gain)), FLOAT16.limits, (len(sizes) - 1) // 2
    lowest = min(4 * float(limits.smallest_normal), np.sort(sizes)[median])
    return bool(scaled[-1] <= float(limits.max) and scaled[median] >= lowest)


def _is_gate(step: Step, readers: Mapping[Tensor, list[Step]]) -> bool:
    """Return whether a sigmoid only scales larger tensors, as in squeeze-and-excitation."""
    return step.param.chain[-1:] == (ElementwiseOp("sigmoid"),) and all(
        _is_elementwise(reader)
        and reader.param.chain == (ElementwiseOp("multiply"),)
        and reader.output.shape != step.output.shape
        for reader in readers[step.output]
    )


def _is_elementwise(step: Step) -> bool:
    return isinstance(step.param, elementwise.Param)


def _absorb(fused: _Fused, step: Step, is_stored: bool) -> Step | None:
    """Fuse as many ops of an elementwise step as possible, and return the rest, or None."""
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


def with_fused_padding(step: Step, before: Step | None) -> Step:
    if not (
        before and isinstance(before.param, pad.Param) and Fusion.PADDING in step.operator.fuses
    ):
        return step
    if step.param.padding == "same":
        return step
    border, widths = before.param, np.array(before.param.widths)
    zero = scales.src[1] if (scales := getattr(step.param, "quant", None)) else 0
    if (
        (border.mode, border.value) != ("constant", zero)
        or widths[[0, -1]].any()
        or widths.min() < 0
    ):
        return step
    padding = tuple(map(tuple, (widths[1:-1] + step.param.padding).tolist()))
    inputs = *before.inputs, *step.inputs[1:]
    return step._replace(param=step.param._replace(padding=padding), inputs=inputs)
