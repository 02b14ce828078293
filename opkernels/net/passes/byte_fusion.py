"""This pass joins a quantised network's steps. Every byte of every result stays the same.

A convolution takes on a padding before it, and a table and a residual after it. Other steps take on
a clamp. A byte op of one tensor takes on a transposition beside it.
"""

from typing import Any

import numpy as np

from opkernels import conv2d, transpose
from opkernels._core import quantised
from opkernels._core.dtypes import UINT8
from opkernels._core.quantised import Arithmetic
from opkernels._kernels.strided import bytewise
from opkernels._kernels.strided.bytewise import function_of
from opkernels.net.lowering import integer_weights
from opkernels.net.passes.fusion import with_fused_padding
from opkernels.net.passes.param_cache import ParamCache
from opkernels.net.program import Program, Step, Tensor


def fuse_bytes(program: Program, layers: ParamCache) -> Program:
    """Also give float weights to the layers that have found no integer kernel."""
    if any(function_of(step.param) for step in program.steps):
        program = _joined(_with_chained_tables(program))

    def settled(step: Step) -> Step:
        if isinstance(step.param, integer_weights.Param):
            return step._replace(param=layers.converted(step.param, step.param._with_floats))
        return step._replace(param=layers.fetch(step.param, UINT8)) if _is_layer(step) else step

    return program.with_steps(list(map(settled, program.steps)))


def _with_chained_tables(program: Program) -> Program:
    """Let later tables of a tensor read the first one's result, so that it has one reader."""
    firsts: dict[Tensor, Step] = {}
    steps = []
    for step in program.steps:
        if function_of(step.param) == "lookup" and step.output not in program.outputs.values():
            first = firsts.setdefault(step.inputs[0], step)
            given, wanted = (np.frombuffer(s.param.op.table, np.uint8) for s in (first, step))
            table = np.zeros(256, np.uint8)
            table[given] = wanted
            if first is not step and np.array_equal(table[given], wanted):
                param = bytewise.lookup(table.tobytes(), step.output.dtype)
                step = Step(step.layer, param, first.outputs, step.outputs)
        steps.append(step)
    return program.with_steps(steps)


def _joined(program: Program) -> Program:
    uses, steps = program.uses(), dict[Tensor, Step]()  # by first output, in order
    for step in program.steps:
        if _is_layer(step):
            step = with_fused_padding(step, steps.get(step.inputs[0]))
        for x in reversed(step.inputs):
            if uses[x] == 1 and x in steps and (both := _join(steps[x], step)):
                step = both
                break
        steps[step.outputs[0]] = step
    return program.with_steps(list(steps.values()))


def _join(first: Step, second: Step) -> Step | None:
    inputs, function = first.inputs, function_of(second.param)
    if function == "add" and _is_layer(first) and len(inputs) == 1:
        (residual,) = (x for x in second.inputs if x is not first.output)
        if residual.spec != first.output.spec or first.param.quant.residual:
            return None
        param, inputs = _with_residual(first.param, second, residual), (*inputs, residual)
    elif function == "lookup" and second.output.dtype == UINT8 and _has_epilogue(first):
        param = None if second.param.axes else _with_table(first, second.param.op.table)
    else:
        param = _with_axes(first, second)
    return param and Step(first.layer, param, inputs, second.outputs)


def _with_residual(param: Any, addition: Step, residual: Tensor) -> Any:
    constants = addition.param.op.arithmetic
    if residual is addition.inputs[0]:
        x_zero, x_factor, y_zero, y_factor, rounding = constants
        constants = Arithmetic(y_zero, y_factor, x_zero, x_factor, rounding)
    epilogue = param._epilogue(UINT8)._replace(residual=constants)
    return param._replace(requantisation=epilogue, residual_last=True)


def _with_table(step: Step, table: bytes) -> Any:
    param, ends = step.param, quantised.as_clamp(table)
    if _is_layer(step):
        epilogue = param._epilogue(UINT8).then(table, param.residual_last)
        return epilogue and param._replace(requantisation=epilogue)
    if ends:
        constants = param.op.arithmetic
        constants = constants._replace(rounding=constants.rounding.clamped(*ends))
        return param._replace(op=param.op._replace(arithmetic=constants))
    return None


def _with_axes(first: Step, second: Step) -> Any:
    """Return the byte op of one tensor that also does the other step's transposition."""
    other = second if _transposes(first) else first if _transposes(second) else None
    if not other or function_of(other.param) not in ("lookup", "quantise", "dequantise"):
        return None
    before, after = (s.param.axes or range(s.output.rank) for s in (first, second))
    return other.param._replace(axes=tuple(before[axis] for axis in after))


def _has_epilogue(step: Step) -> bool:
    return _is_layer(step) or function_of(step.param) in ("add", "multiply")


def _transposes(step: Step) -> bool:
    is_bytes = step.inputs[0].dtype.itemsize == step.outputs[0].dtype.itemsize == 1
    return is_bytes and isinstance(step.param, transpose.Param)


def _is_layer(step: Step) -> bool:
    return isinstance(step.param, conv2d.Param) and step.param.quant is not None
