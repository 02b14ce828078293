"""This pass keeps float32 inside the formulas of a float16 or bfloat16 network.

A formula is a connected run of elementwise steps, sums and norms, such as a normalisation that an
exporter wrote out in basic operators. Its intermediate values, such as squares, often do not fit 16
bits. So only its result is rounded, where a layer of another kind reads it. Its constants are
float32 too. A matrix product may begin a formula and a softmax may end one, since attention's
scores overflow in the same way.
"""

import dataclasses
from collections.abc import Callable

from opkernels import (
    cumsum,
    elementwise,
    group_norm,
    layer_norm,
    matmul,
    pad,
    pool,
    reduce,
    softmax,
    tile,
    transpose,
    ufunc,
)
from opkernels import slice as slicing
from opkernels._core.dtypes import FLOAT32
from opkernels._kernels.indexing import compact, gather, nms, top_k
from opkernels.net.program import Program, Step, Tensor

_ARITHMETIC = tuple(m.Param for m in (elementwise, ufunc, reduce, cumsum, layer_norm, group_norm))


def formula_inputs(program: Program) -> set[Tensor]:
    """Return the tensors that a formula reads and nothing else needs in 16 bits."""
    return _read_by(program, _computes) - _read_by(program, _needs_model_dtype)


def keep_float32(program: Program) -> Program:
    outputs, rounded = set(program.outputs.values()), _read_by(program, _needs_model_dtype)
    widened: dict[Tensor, Tensor] = {}
    steps = []
    for step in program.steps:
        if not any(map(_is_narrow, (*step.inputs, *step.outputs))):
            steps.append(step)
            continue
        looks_up = isinstance(step.param, gather.Param) and step.output not in rounded
        inputs = tuple(
            dataclasses.replace(x, dtype=FLOAT32)
            if x.value is not None and x.dtype.is_float and (_computes(step) or looks_up)
            else widened.get(x, x)
            for x in step.inputs
        )
        y, param = step.outputs[0], step.param
        casts = _computes(step) or isinstance(param, matmul.Param | softmax.Param)
        can_widen = casts or (_rearranges(step) and inputs[0].dtype == FLOAT32)
        if can_widen and y.dtype.is_float and y not in rounded and y not in outputs:
            y = widened.setdefault(y, Tensor(y.shape, FLOAT32))
        if y.dtype.is_float and (casts or isinstance(param, transpose.Param)):
            param = param._replace(dtype=None if y.dtype == inputs[0].dtype else y.dtype)
        steps.append(Step(step.layer, param, inputs, (y, *step.outputs[1:])))
    return dataclasses.replace(program, steps=tuple(steps))


def _read_by(program: Program, is_reader: Callable[[Step], bool]) -> set[Tensor]:
    """Return the tensors that some such step reads, directly or after they are rearranged."""
    found = set[Tensor]()
    for step in reversed(program.steps):
        if is_reader(step) or (_rearranges(step) and step.output in found):
            found.update(step.inputs)
    return found


def _needs_model_dtype(step: Step) -> bool:
    takes_any = isinstance(step.param, softmax.Param | top_k.Param | compact.Param | nms.Param)
    return not (_computes(step) or _rearranges(step) or takes_any)


def _is_narrow(x: Tensor) -> bool:
    return x.dtype.is_float and x.dtype.itemsize == 2


def _computes(step: Step) -> bool:
    is_average = isinstance(step.param, pool.Param) and step.param.kind == "average"
    return is_average or isinstance(step.param, _ARITHMETIC)


def _rearranges(step: Step) -> bool:
    """Return whether the step only selects and moves the values of one tensor."""
    if isinstance(step.param, pool.Param):
        return step.param.kind == "max"
    return step.param is None or isinstance(
        step.param, transpose.Param | slicing.Param | pad.Param | tile.Param | gather.Param
    )
