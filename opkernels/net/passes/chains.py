"""This pass fuses consecutive elementwise steps, so that a chain makes one pass over memory."""

from opkernels import elementwise
from opkernels._kernels.strided.copies import MAX_CHAIN_LENGTH, MAX_SOURCES
from opkernels.net.program import Program, Step, Tensor, operand_orders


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
