"""This module prepares a float graph, and folds per-channel scales and shifts into convolutions."""

import collections
import dataclasses

import numpy as np

from opkernels.net.graph import Graph, Node
from opkernels.net.lowering import constants


def prepared(graph: Graph) -> Graph:
    if graph.is_quantised:
        raise ValueError(f"{graph.name} is already quantised")
    if narrow := [name for name, given in graph.inputs.items() if "float16" in given.dtype]:
        raise ValueError(
            f"{narrow[0]} is {graph.inputs[narrow[0]].dtype}; quantise the float32 model"
        )
    graph = constants.folded(dataclasses.replace(graph, defaults={}))
    known, nodes = dict(graph.constants), dict[str, Node]()
    uses = collections.Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])
    # This maps a convolution's result, perhaps transposed, to that layer and its channel axis.
    open_ends: dict[str, tuple[str, int]] = {}
    for node in graph.nodes:
        y, sources = node.outputs[0], [x for x in node.inputs if x in open_ends and uses[x] == 1]
        if node.op == "Conv" and all(x in known for x in node.inputs[1:] if x):
            open_ends[y] = y, 1
        elif sources:
            layer, axis = open_ends[x := sources[0]]
            if node.op == "Transpose" and "perm" in node.attributes:
                open_ends[y] = layer, list(node.attributes["perm"]).index(axis)
            elif affine := _affine(node, x, known, known[nodes[layer].inputs[1]].shape, axis):
                nodes[layer] = _folded(nodes[layer], y, *affine, known)
                node, open_ends[y] = Node("Identity", node.name, (x,), (y,), {}), (layer, axis)
            elif node.op == "Identity":
                open_ends[y] = layer, axis
        nodes[y or str(node.outputs)] = node
    return dataclasses.replace(
        graph, nodes=_without_identities(nodes, graph), constants=known
    ).select()


def _affine(
    node: Node, x: str, known: dict[str, np.ndarray], filters: tuple[int, ...], axis: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the gain and the offset of each channel, if that is all that a node applies to `x`."""
    others, channels, rank = [name for name in node.inputs if name != x], filters[0], len(filters)
    if not others or any(name not in known for name in others):
        return None
    values = [known[name].astype(float) for name in others]
    if node.op == "BatchNormalization" and axis == 1 and values[0].shape == (channels,):
        scale, shift, mean, variance = values
        gain = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
        return gain, shift - mean * gain
    if node.op not in ("Add", "Mul") and (node.op not in ("Sub", "Div") or node.inputs[0] != x):
        return None
    value = np.array(values[0], ndmin=rank)
    if value.ndim > rank or value.size not in (1, channels) or value.shape[axis] != value.size:
        return None
    with np.errstate(all="ignore"):
        each, ones = np.broadcast_to(value.ravel(), channels), np.ones(channels)
        gain = {"Mul": each, "Div": 1 / each}.get(node.op, ones)
        offset = {"Add": each, "Sub": -each}.get(node.op, 0 * ones)
    return (gain, offset) if np.isfinite(gain + offset).all() else None


def _folded(
    layer: Node, stem: str, gain: np.ndarray, offset: np.ndarray, known: dict[str, np.ndarray]
) -> Node:
    x, weight, bias = (*layer.inputs, "")[:3]
    names = f"{stem}/folded weight", f"{stem}/folded bias"
    factors = gain.astype(np.float32).reshape(-1, *[1] * (known[weight].ndim - 1))
    known[names[0]] = known[weight] * factors
    known[names[1]] = (known.get(bias, 0) * gain + offset).astype(np.float32)
    return layer._replace(inputs=(x, *names))


def _without_identities(nodes: dict[str, Node], graph: Graph) -> tuple[Node, ...]:
    """Give each Identity's name to the result that it copies, where nothing else reads that."""
    uses = collections.Counter([*graph.outputs, *(x for n in nodes.values() for x in n.inputs)])
    kept: dict[str, Node] = {}
    for key, node in nodes.items():
        x = node.inputs[0] if node.op == "Identity" else ""
        if x in kept and uses[x] == len(kept[x].outputs) == 1:
            node = kept.pop(x)._replace(outputs=node.outputs)
        kept[key] = node
    return tuple(kept.values())
