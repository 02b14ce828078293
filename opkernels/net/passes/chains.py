"""Joins elementwise steps, so that a chain of them is one pass over memory."""

from collections.abc import Iterator

from opkernels import elementwise
from opkernels._core.chains import ElementwiseOp
from opkernels._kernels.strided.copies import MAX_CHAIN_LENGTH, MAX_SOURCES
from opkernels.net.program import Program, Step, Tensor

COMMUTATIVE = tuple(map(ElementwiseOp, ("add", "multiply", "maximum", "minimum")))


def leading_with(step: Step) -> Iterator[Step]:
    """The ways to write an elementwise step with an input of the result's shape first."""
    ways = [step]
    if step.param.chain and step.param.chain[0] in COMMUTATIVE:
        ways.append(step._replace(inputs=(step.inputs[1], step.inputs[0], *step.inputs[2:])))
    return (way for way in ways if way.inputs[0].shape == step.output.shape)


def join_chains(program: Program) -> Program:
    uses, steps = program.uses(), []
    ending: dict[Tensor, Step] = {}  # in a tensor that only one step reads
    for step in program.steps:
        if isinstance(step.param, elementwise.Param):
            for way in leading_with(step):
                if first := ending.get(way.inputs[0]):
                    chain, inputs = (
                        first.param.chain + way.param.chain,
                        first.inputs + way.inputs[1:],
                    )
                    if len(chain) <= MAX_CHAIN_LENGTH and len(inputs) <= MAX_SOURCES:
                        step = Step(
                            first.layer, way.param._replace(chain=chain), inputs, way.outputs
                        )
                        break
            if uses[step.output] == 1:
                ending[step.output] = step
        steps.append(step)
    return program.with_steps(steps)
