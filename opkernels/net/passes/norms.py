"""This pass makes one step of each normalisation, with the scale, bias and activation after it.

It starts from a norm's step, or from its spelling in basic operators, and grows the norm over each
step that alone reads its result. PyTorch's group norm, which is an instance norm between two
reshapes, is found in that way. A match depends on sizes, so the pass runs for each new shape.
"""

import numpy as np

from opkernels import elementwise, group_norm, layer_norm, reduce, transpose
from opkernels._core import functions
from opkernels.net.lowering.norms import with_axes_last
from opkernels.net.passes.norm_spellings import Matcher, Norm, Op, along_axes, with_affine
from opkernels.net.passes.spellings import recognise_activations
from opkernels.net.program import Program, Step, StepBuilder, Tensor


def fuse_norms(program: Program) -> Program:
    if not any(map(_may_be_in_a_norm, program.steps)):
        return program
    program = recognise_activations(program)
    uses, matcher = program.uses(), Matcher()
    inputs, outputs = set(program.inputs.values()), set(program.outputs.values())
    norms: dict[Tensor, Norm] = {}
    steps: list[Step] = []
    for step in program.steps:
        ops, y = matcher.add(step), step.outputs[0]
        if isinstance(step.param, layer_norm.Param | group_norm.Param):
            rank = len(y.shape)
            first = getattr(step.param, "axis", -1) % rank
            norms[y] = Norm(step.inputs[0], tuple(range(first, rank)), step.param)
            steps.append(step)
            continue
        norm = matcher.norm(y) if ops else None
        x = next((x for x in step.inputs if x in norms and uses[x] == 1), None)
        if x and not norm and y not in outputs:
            before = matcher.producers.get(norms[x].x)
            before = None if before and before.inputs[0] in inputs else before
            norm = _with_ops(norms[x], x, ops) if ops else _between(before, norms[x], step)
        if norm:
            norms[y], builder = norm, StepBuilder()
            builder.layer = step.layer
            with_axes_last(builder.apply, norm.param, norm.x, norm.axes)
            steps += [*builder.steps[:-1], builder.steps[-1]._replace(outputs=(y,))]
        else:
            steps.append(step)
    return program.with_steps(steps)


def _may_be_in_a_norm(step: Step) -> bool:
    if isinstance(step.param, elementwise.Param):
        return any(op.function == "sqrt" for op in step.param.chain)
    return isinstance(step.param, layer_norm.Param | group_norm.Param | reduce.Param)


def _with_ops(norm: Norm, x: Tensor, ops: list[Op]) -> Norm | None:
    """Return the norm with all the ops of a step that reads its result `x`, if they fit in it."""
    if ops[0].first is not x:
        return None
    grown: Norm | None = norm
    for op in ops:
        grown = grown and _with_op(grown, op)
    return grown


def _with_op(norm: Norm, op: Op) -> Norm | None:
    p, values = norm.param, along_axes(norm, op.second)
    if isinstance(p, group_norm.Param):
        if p.activation:
            return None
        if op.function in functions.names(1):
            return norm._replace(param=p._replace(activation=op.function))
        if values is not None and op.function == "prelu":
            return norm._replace(param=p._replace(activation="leaky_relu", slope=values))
        if values is not None and op.function == "maximum" and not values.any():
            return norm._replace(param=p._replace(activation="relu"))
    return with_affine(norm, op.function, op.second)


def _between(before: Step | None, norm: Norm, after: Step) -> Norm | None:
    """Return the norm that takes in a rearrangement `before` it, and the inverse one `after` it."""
    if not before or before.inputs[0].spec != after.outputs[0].spec:
        return None
    x, p = before.inputs[0], norm.param
    if isinstance(before.param, transpose.Param) and isinstance(after.param, transpose.Param):
        order = before.param.axes
        if np.argsort(order).tolist() != list(after.param.axes) or x.dtype != norm.x.dtype:
            return None
        if isinstance(p, group_norm.Param) and order[0]:  # It needs its batch first.
            return None
        return Norm(x, tuple(order[axis] for axis in norm.axes), p)
    if before.param or after.param or not isinstance(p, group_norm.Param) or norm.axes != (1,):
        return None
    batch, channels = norm.x.shape[:2]
    if len(x.shape) < 2 or not all(x.shape) or x.shape[0] != batch or x.shape[1] % channels:
        return None
    vectors = {
        name: np.broadcast_to(getattr(p, name), channels).repeat(x.shape[1] // channels)
        for name in ("scale", "bias", "slope")
    }
    return Norm(x, (1,), p._replace(**vectors))
