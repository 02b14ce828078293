"""This pass rewrites a concatenation as one of matrices along their last axis.

The views pass can then place inputs that were reshaped, or are joined along an outer axis, such as
a detector's transposed heads. Only a strided copy can write its result in the shape of a matrix.
"""

import math

from opkernels import concat
from opkernels._kernels import strided
from opkernels.net.program import Program, Step, StepBuilder, Tensor

_ALONG_ROWS = concat.Param(1)


def flatten_concats(program: Program) -> Program:
    """Return the program in which some strided steps write a matrix, not their operator's shape."""
    concats = [s for s in program.steps if _is_concat(s) and s.output.spec.nbytes]
    if not concats:
        return program
    uses, producers = program.uses(), program.producers()
    replaced: dict[Tensor, list[Step]] = {}  # by the first output of the step that they replace

    def writer(x: Tensor, row: int) -> Step | None:
        """Return the strided step that writes `x` for this use alone, if it needs new rows."""
        while uses[x] == 1 and (step := producers.get(x)) and x not in replaced:
            if step.param is not None:
                rows_fit = row in {math.prod(x.shape[i:]) for i in range(len(x.shape))} - {
                    *x.shape[-1:]
                }
                is_strided = isinstance(step.problem(), strided.Problem) and len(step.outputs) == 1
                return step if rows_fit and is_strided and not _is_concat(step) else None
            x = step.inputs[0]
        return None

    for step in concats:
        y, axis, builder = step.output, step.param.axis, StepBuilder()
        rows = math.prod(y.shape[: axis % len(y.shape)])
        shapes = [(rows, math.prod(x.shape) // rows) for x in step.inputs]
        writers = [writer(x, shape[1]) for x, shape in zip(step.inputs, shapes, strict=True)]
        if not any(writers):
            continue
        builder.layer, parts = step.layer, []
        for x, shape, first in zip(step.inputs, shapes, writers, strict=True):
            parts.append(Tensor(shape, x.dtype) if first else builder.reshape(x, shape))
            if first:
                replaced[first.output] = [first._replace(outputs=(parts[-1],))]
        joined = builder.apply(_ALONG_ROWS, *parts)
        replaced[y] = [*builder.steps, Step(step.layer, None, (joined,), (y,))]
    steps = [new for step in program.steps for new in replaced.get(step.outputs[0], [step])]
    return program.with_steps(steps)


def _is_concat(step: Step) -> bool:
    return isinstance(step.param, concat.Param)
