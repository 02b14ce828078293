"""This pass folds transpositions and constant scales into the matrix products beside them."""

import collections
from collections.abc import Mapping

from opkernels import elementwise, matmul, transpose
from opkernels.net.program import Program, Step, Tensor

# A scale is applied after the sum. One beyond this range may be what keeps the sum within float32.
MAX_SCALE = 2.0**16


def fold_into_products(program: Program) -> Program:
    if not any(isinstance(step.param, matmul.Param) for step in program.steps):
        return program
    inputs, uses = set(program.inputs.values()), program.uses()
    producers, steps = dict[Tensor, Step](), list[Step]()
    for step in program.steps:
        if isinstance(step.param, matmul.Param):
            step = _with_operands_folded(step, producers)
        else:
            step = _with_scale_folded(step, producers, uses)
        if step.inputs[0] not in inputs:  # The caller's arrays are read only by their copies.
            producers.update(dict.fromkeys(step.outputs, step))
        steps.append(step)
    return program.with_steps(steps)


def _with_operands_folded(step: Step, producers: Mapping[Tensor, Step]) -> Step:
    problem, scale = step.problem(), step.param.scale
    operands, orders = list(step.inputs), [problem.a_axes, problem.b_axes]
    for i in range(2):
        while maker := producers.get(operands[i]):
            if isinstance(maker.param, transpose.Param) and not maker.param.dtype:
                order = tuple(maker.param.axes[axis] for axis in orders[i])
                if len(order) - 1 not in order[-2:]:
                    break  # The matrices' elements would all be apart, so a copy is faster.
                source, orders[i] = maker.inputs[0], order
            elif scaling := _scaling(maker, scale):
                source, scale = scaling
            else:
                break
            operands[i] = source
    param = step.param._replace(transpose_a=orders[0], transpose_b=orders[1], scale=scale)
    return step._replace(param=param, inputs=tuple(operands))


def _with_scale_folded(
    step: Step, producers: Mapping[Tensor, Step], uses: collections.Counter[Tensor]
) -> Step:
    """If the step only scales a product, return the scaled product in its place."""
    for x in step.inputs:
        maker = producers.get(x)
        is_product = maker is not None and isinstance(maker.param, matmul.Param) and uses[x] == 1
        if maker and is_product and (scaling := _scaling(step, maker.param.scale)):
            return maker._replace(
                param=maker.param._replace(scale=scaling[1]), outputs=step.outputs
            )
    return step


def _scaling(step: Step, scale: float) -> tuple[Tensor, float] | None:
    """If the step multiplies a tensor by a number, return the tensor and `scale` times that."""
    if not isinstance(step.param, elementwise.Param) or len(step.param.chain) != 1:
        return None
    ((function, number),), (x, *others) = step.param.chain, step.inputs
    if others:
        (other,) = others
        if function == "multiply" and other.value is None:
            x, other = other, x
        number = (
            float(other.value.item()) if other.value is not None and other.value.size == 1 else 0
        )
    if function not in ("multiply", "divide") or not number or x.spec != step.output.spec:
        return None
    scale = scale * number if function == "multiply" else scale / number
    return (x, scale) if 1 / MAX_SCALE <= abs(scale) <= MAX_SCALE else None
