"""This pass fuses consecutive elementwise steps, so that a chain makes one pass over memory."""

from collections.abc import Iterator

from opkernels import elementwise
from opkernels._core.chains import ElementwiseOp
from opkernels._kernels.strided.copies import MAX_CHAIN_LENGTH, MAX_SOURCES
from opkernels.net.program import Program, Step, Tensor

COMMUTATIVE = tuple(map(ElementwiseOp, ("add", "multiply", "maximum", "minimum")))


def operand_orders(step: Step) -> Iterator[Step]:
    """Yield the orderings of an elementwise step whose first input has the result's shape.

    The first two inputs may be swapped if the first op is commutative.
    """
    variants = [step]
    if step.param.chain and step.param.chain[0] in COMMUTATIVE:
        variants.append(step._replace(inputs=(step.inputs[1], step.inputs[0], *step.inputs[2:])))
    return (variant for variant in variants if variant.inputs[0].shape == step.output.shape)


def join_chains(program: Program) -> Program:
    uses, steps = program.uses(), []
    fusable: dict[Tensor, Step] = {}  # by output, if that has a single consumer
    for step in program.steps:
        if isinstance(step.param, elementwise.Param):
            for variant in operand_orders(step):
                if first := fusable.get(variant.inputs[0]):
                    chain, inputs = (
                        first.param.chain + variant.param.chain,
                        first.inputs + variant.inputs[1:],
                    )
                    if len(chain) <= MAX_CHAIN_LENGTH and len(inputs) <= MAX_SOURCES:
                        step = Step(
                            first.layer,
                            variant.param._replace(chain=chain),
                            inputs,
                            variant.outputs,
                        )
                        break
            if uses[step.output] == 1:
                fusable[step.output] = step
        steps.append(step)
    return program.with_steps(steps)
