"""This module sorts nodes topologically."""

import graphlib
from collections.abc import Collection

from opkernels._core.errors import ModelError
from opkernels.net.graph import Node


def in_order(nodes: list[Node], given: Collection[str]) -> list[Node]:
    """Sort the nodes topologically, keeping the file's order if that is already valid.

    `given` names the tensors that no node produces: the inputs and the constants.
    """
    producers = {name: i for i, node in enumerate(nodes) for name in node.outputs if name}
    if len(producers) < sum(map(bool, (name for node in nodes for name in node.outputs))):
        raise ModelError("two of its nodes have an output of the same name")
    needs = {}
    for i, node in enumerate(nodes):
        if absent := [
            name for name in node.inputs if name and name not in producers and name not in given
        ]:
            raise ModelError(f"nothing makes {absent[0]!r}, which {node.op} {node.name} reads")
        needs[i] = {producers[name] for name in node.inputs if name in producers}
    if all(earlier < i for i in needs for earlier in needs[i]):
        return nodes
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise ModelError(
            f"its nodes form a cycle, through {nodes[error.args[1][0]].name}"
        ) from None
