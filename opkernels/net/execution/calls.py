"""This module gives each step its problem, and merges the steps that one kernel of a device runs.

The passes fuse what every device can run at every size. What is fused here depends on both, so the
steps stay apart unless a kernel accepts their joint problem.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opkernels import conv2d, elementwise
from opkernels._core import activations
from opkernels._core.chains import ElementwiseOp
from opkernels._core.device import Device
from opkernels._core.dtypes import FLOAT32
from opkernels._core.kernel import candidates
from opkernels._kernels.conv import prologue
from opkernels._runtime.operator import Operator
from opkernels.net.program import Program, Step, Tensor, operand_orders

MIN_PROLOGUE_OUTPUTS = 8  # With fewer output channels, a GEMM's tile would be mostly empty.
_MULTIPLY, _ADD = ElementwiseOp("multiply"), ElementwiseOp("add")
_RECTIFY = ElementwiseOp("maximum", 0)
_PROLOGUE_ACTIVATIONS = {activations.chain_of(name): name for name in prologue.ACTIVATIONS} | {
    (_RECTIFY,): "relu",
    (_RECTIFY, ElementwiseOp("minimum", 6)): "relu6",
}


class Call(NamedTuple):
    """The step's inputs are the problem's sources, and then its keyword inputs."""

    step: Step
    problem: Any  # None if there is nothing to launch, as for a reshape


def calls_of(
    program: Program, steps: Sequence[Step], device: Device, methods: Mapping[str, str]
) -> list[Call]:
    """Return the calls that run `steps`, in their order."""
    uses, shared = program.uses(), {*program.places, *(p.whole for p in program.places.values())}
    calls: dict[Tensor, Call] = {}  # by first output, in order
    for step in steps:
        call, x = Call(step, _problem(program, step)), step.inputs[0]
        is_private = x in calls and uses[x] == 1 and x not in shared
        if call.problem and is_private and methods.get(step.layer) in (None, "gemm"):
            fused = _with_prologue(program, calls[x], call)
            if fused and _is_supported(step.operator, fused.problem, device.kind, device.traits):
                del calls[x]
                call = fused
        calls[step.outputs[0]] = call
    return list(calls.values())


def _problem(program: Program, step: Step) -> Any:
    if not (step.param and any(tensor.spec.nbytes for tensor in step.outputs)):
        return None
    problem = step.problem()
    if not program.places:
        return problem
    problem = problem.with_pixel_stride(program.pixel_stride(step.outputs[0]))
    return problem.with_source_strides(tuple(map(program.pixel_stride, step.sources)))


def _with_prologue(program: Program, before: Call, call: Call) -> Call | None:
    """Fuse a scale for each channel, and any shift and activation, into a convolution's loads."""
    step, p = call
    if not (
        isinstance(step.param, conv2d.Param) and isinstance(before.step.param, elementwise.Param)
    ):
        return None
    if p.is_gemv or p.group_out < MIN_PROLOGUE_OUTPUTS or not p.takes_source_stride(0):
        return None
    for variant in operand_orders(before.step):
        (x, *operands), chain = variant.inputs, variant.param.chain
        affine = (_MULTIPLY, _ADD)[: len(operands)]
        rest = chain[len(affine) :]
        if not operands or chain[: len(affine)] != affine or rest not in _PROLOGUE_ACTIVATIONS:
            continue
        scale, shifted = operands[0], len(operands) > 1
        found = prologue.Prologue(
            scale.dtype, scale.shape[:1] != (1,), shifted, _PROLOGUE_ACTIVATIONS[rest]
        )
        fused = dataclasses.replace(p, prologue=found, source_strides=(program.pixel_stride(x),))
        is_dense = not any(map(program.pixel_stride, operands))
        is_wide_enough = scale.dtype in (FLOAT32, x.dtype)
        if is_dense and is_wide_enough and fused.sources == tuple(t.spec for t in variant.inputs):
            return Call(step._replace(inputs=(*variant.inputs, *step.extras)), fused)
    return None


@functools.lru_cache(4096)
def _is_supported(operator: Operator, problem: Any, kind: str, traits: Any) -> bool:
    kernels = candidates(operator.kernels(), kind, traits)
    return any(kernel.why_unsupported(problem, traits) is None for kernel in kernels)
