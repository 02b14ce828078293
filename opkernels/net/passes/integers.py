"""This pass keeps integers exact after they are cast to floats in a 16-bit network.

A detector joins class ids and indices to its boxes, and bfloat16 counts only to 256. So whatever is
made from such a cast is float32, until a layer with weights reads it. So is whatever a grid of
sampling coordinates is made from, back to the last such layer.
"""

import dataclasses

from opkernels import elementwise, transpose, ufunc
from opkernels._core.dtypes import FLOAT32, DType
from opkernels._kernels.indexing import sample
from opkernels.net.program import Program, Step, StepBuilder, Tensor


def keep_integers_exact(program: Program) -> Program:
    narrow = (y.dtype.is_float and y.dtype.itemsize == 2 for s in program.steps for y in s.outputs)
    coordinates = _coordinates(program)
    if not ((coordinates or any(map(_casts_integers, program.steps))) and any(narrow)):
        return program
    builder, results = StepBuilder(), set(program.outputs.values())
    wanted = {x for step in program.steps if not _has_weights(step) for x in step.inputs}
    wanted |= coordinates
    exact: dict[Tensor, Tensor] = {}
    copies: dict[tuple[Tensor, DType], Tensor] = {}

    def converted(x: Tensor, dtype: DType) -> Tensor:
        x = exact.get(x, x)
        if not x.dtype.is_float or x.dtype == dtype:
            return x
        if x.value is not None:
            return dataclasses.replace(x, dtype=dtype)
        if (x, dtype) not in copies:
            param = transpose.Param(list(range(len(x.shape))), dtype=dtype)
            copies[x, dtype] = builder.apply(param, x)
        return copies[x, dtype]

    for step in program.steps:
        builder.layer, param, outputs = step.layer, step.param, step.outputs
        if isinstance(param, sample.Param):
            maps, grid = step.inputs
            given = converted(maps, maps.dtype), converted(grid, FLOAT32)
            builder.steps.append(step._replace(inputs=given))
            continue
        starts = _casts_integers(step) or not coordinates.isdisjoint(outputs)
        if exact.keys().isdisjoint(step.inputs) and not starts:
            builder.steps.append(step)
            continue
        if _has_weights(step):
            inputs = tuple(converted(x, x.dtype) for x in step.inputs)
            builder.steps.append(step._replace(inputs=inputs))
            continue
        mixes = isinstance(param, elementwise.Param | ufunc.Param)
        inputs = tuple(exact.get(x, x) if mixes else converted(x, FLOAT32) for x in step.inputs)
        rounds = hasattr(param, "dtype") and outputs[0].dtype.is_float
        if not (rounds and (outputs[0] in results or wanted.isdisjoint(outputs))):
            exact.update((y, Tensor(y.shape, FLOAT32)) for y in outputs if y.dtype.is_float)
            outputs = tuple(exact.get(y, y) for y in outputs)
        param = param._replace(dtype=outputs[0].dtype) if rounds else param
        builder.steps.append(Step(step.layer, param, inputs, outputs))
    return program.with_steps(builder.steps)


def _coordinates(program: Program) -> set[Tensor]:
    """Return the grids that are sampled at, and the floats that they are made from."""
    found = set[Tensor]()
    for step in reversed(program.steps):
        if isinstance(step.param, sample.Param):
            found.add(step.inputs[1])
        elif not (_has_weights(step) or found.isdisjoint(step.outputs)):
            found.update(x for x in step.inputs if x.dtype.is_float)
    return found


def _casts_integers(step: Step) -> bool:
    """Return whether the step makes floats of integers that 16-bit floats may not hold."""
    x, y = step.inputs[-1].dtype, step.outputs[0].dtype
    return isinstance(step.param, ufunc.Param) and x.kind in "iu" and x.itemsize > 1 and y.is_float


def _has_weights(step: Step) -> bool:
    return bool(step.param and (step.operator.fuses or hasattr(step.param, "weight")))
