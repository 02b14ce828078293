"""An If node holds two branches, of which lowering takes one for each set of input shapes.

Its inputs are its condition, and then every outer tensor and constant that a branch reads. So
pruning need not look inside it. No name inside a branch is used anywhere else in the graph.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from opkernels.net.graph import Node

BRANCHES = "then_branch", "else_branch"  # These are the attributes of an If.


class Branch(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    def outer_names(self) -> list[str]:
        """Return the tensors that the branch reads and does not make."""
        made = {"", *(name for node in self.nodes for name in node.outputs)}
        read = (*(name for node in self.nodes for name in node.inputs), *self.outputs)
        return [name for name in read if name not in made]

    def renamed(self, names: Mapping[str, str]) -> "Branch":
        nodes = tuple(node.renamed(names) for node in self.nodes)
        return Branch(nodes, tuple(names.get(name, name) for name in self.outputs))


def with_branches(node: Node, branches: Iterable[Branch]) -> Node:
    """Return the If with these branches, and with the inputs that they need."""
    attributes = dict(zip(BRANCHES, branches, strict=True))
    outer = dict.fromkeys(name for branch in attributes.values() for name in branch.outer_names())
    return node._replace(inputs=(node.inputs[0], *outer), attributes=attributes)


def rewritten(node: Node, rewrite: Callable[[Node], Iterable[Node]]) -> Node:
    """Return the If with each node of its branches replaced by what `rewrite` gives."""
    parts = (node.attributes[key] for key in BRANCHES)
    return with_branches(
        node, (Branch(tuple(new for n in b.nodes for new in rewrite(n)), b.outputs) for b in parts)
    )


def taken(node: Node, condition: np.ndarray) -> Branch:
    """Return the branch that an If takes."""
    if condition.size != 1 or condition.dtype != bool:
        raise ValueError(f"its condition must be one bool, not {condition.dtype} {condition.shape}")
    return node.attributes[BRANCHES[not condition.item()]]


def flattened(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield the nodes with both branches of each If in line, to follow what may depend on what.

    The If keeps only its condition. Each of its outputs becomes a Sum of the two branches' results.
    """
    for node in nodes:
        if node.op != "If":
            yield node
            continue
        yield node._replace(inputs=node.inputs[:1], outputs=("",))
        yes, no = (node.attributes[key] for key in BRANCHES)
        yield from flattened((*yes.nodes, *no.nodes))
        for a, b, y in zip(yes.outputs, no.outputs, node.outputs, strict=True):
            yield Node("Sum", node.name, (a, b), (y,), {})
