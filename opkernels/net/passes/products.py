"""These passes rewrite the matrix products of a program."""

import collections
from collections.abc import Mapping

from opkernels import conv2d, elementwise, matmul, softmax, transpose, ufunc
from opkernels.net.program import Program, Step, Tensor

# A scale is applied after the sum. One beyond this range may be what keeps the sum within float32.
MAX_SCALE = 2.0**16


def scores_as_products(program: Program) -> Program:
    """Move attention to constant keys from a dense layer to `matmul`, in a 16-bit network.

    A dense layer would round the scores on their way to the softmax. One that is followed by a bias
    is a classifier, and keeps its packed weights. This pass precedes the layout pass, when only a
    dense layer is an NHWC convolution.
    """
    scores, steps = set[Tensor](), list(program.steps)
    for i, step in reversed(list(enumerate(steps))):
        param, x = step.param, step.inputs[0]
        if isinstance(param, softmax.Param) and x.dtype.itemsize == 2:
            scores.add(x)
        elif step.outputs[0] not in scores or _adds_bias(step):
            continue
        elif param is None or isinstance(param, elementwise.Param | ufunc.Param | transpose.Param):
            scores.update(step.inputs)
        elif isinstance(param, conv2d.Param) and param.layout == "NHWC" and param.bias is None:
            keys = x.constant_like(param.weight[..., 0, 0])
            steps[i] = step._replace(param=matmul.Param(transpose_b=True), inputs=(x, keys))
    return program.with_steps(steps) if scores else program


def _adds_bias(step: Step) -> bool:
    if len(step.outputs[0].shape) != 2:
        return False
    adds = isinstance(step.param, elementwise.Param) and step.param.chain == (("add", None),)
    row = step.outputs[0].shape[1:]
    return adds and any(x.value is not None and x.shape in (row, (1, *row)) for x in step.inputs)


def fold_into_products(program: Program) -> Program:
    """Fold transpositions and constant scales into the products beside them."""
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
