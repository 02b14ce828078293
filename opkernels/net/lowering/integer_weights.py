"""This module keeps quantised weights as integers, where folding would make floats of them.

A layer whose weights come from a DequantizeLinear becomes a node of our own. Its inputs are the
layer's source, the integers, the bias, and their scale and zero point.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from opkernels import conv2d
from opkernels._core.integers import axis_of
from opkernels._core.tensor import Shape
from opkernels.net.graph import Graph, Node
from opkernels.net.lowering.context import RULES, LoweringContext, rule
from opkernels.net.program import Tensor

PREFIX, LAYERS = "opkernels.", ("Conv", "Gemm", "MatMul")


class Param(conv2d.Param):
    """This layer takes floats, and its weights are bytes with these scales and zero points.

    No kernel runs it: passes/quantised.py gives it either bytes or float weights.
    """

    scales: np.ndarray  # This and the next have a value for each output channel.
    zero_points: np.ndarray

    def __init__(self, scales: Any, zero_points: Any, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        scales, zeros = (np.broadcast_to(a, len(self.weight)) for a in (scales, zero_points))
        self._freeze(scales=scales.astype(float), zero_points=zeros.astype(np.int16))

    def _plain(self, **changes: Any) -> conv2d.Param:
        fields, other = self.__getstate__() | changes, object.__new__(conv2d.Param)
        del fields["scales"], fields["zero_points"]
        other._freeze(**fields)
        return other

    def _with_floats(self) -> conv2d.Param:
        shape = (-1, *[1] * (self.weight.ndim - 1))
        centred = self.weight - self.zero_points.reshape(shape)
        return self._plain(weight=centred * self.scales.astype(np.float32).reshape(shape))


def kept(graph: Graph, known: Collection[str] = ()) -> Graph:
    """Return the graph with those nodes. `known` names the inputs that will be constants."""
    if all(node.op != "DequantizeLinear" for node in graph.nodes):
        return graph
    data, producers, nodes = set(graph.inputs).difference(known), dict[str, Node](), []
    for node in graph.nodes:
        if node.op in LAYERS and data.intersection(node.inputs) == set(node.inputs[:1]):
            node = _with_integers(node, producers) or node
        if node.op not in ("Shape", "Size") and data.intersection(node.inputs):
            data.update(filter(None, node.outputs))
        producers[node.outputs[0]] = node
        nodes.append(node)
    return dataclasses.replace(graph, nodes=tuple(nodes)).select()


def _with_integers(node: Node, producers: Mapping[str, Node]) -> Node | None:
    source, is_transposed = producers.get(node.inputs[1]), False
    if source and source.op == "Transpose" and tuple(source.attributes.get("perm", ())) == (1, 0):
        source, is_transposed = producers.get(source.inputs[0]), True
    if not source or source.op != "DequantizeLinear" or node.inputs[0] in node.inputs[1:]:
        return None
    inputs = node.inputs[0], source.inputs[0], (*node.inputs, "")[2], *source.inputs[1:]
    own = {"dequantise": source.attributes, "is_transposed": is_transposed}
    return node._replace(op=PREFIX + node.op, inputs=inputs, attributes={**node.attributes, **own})


def spread(values: np.ndarray, shape: Shape, attributes: Mapping[str, Any]) -> np.ndarray:
    """Return a node's scales or zero points as an array that broadcasts to `shape`."""
    if values.size == 1:
        return values.reshape(())
    axis, block = axis_of(attributes.get("axis", 1), len(shape)), attributes.get("block_size", 0)
    if block < 1 and values.shape == (shape[axis],):
        return values.reshape(-1, *[1] * (len(shape) - 1 - axis))
    if block < 1 or values.shape != (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :]):
        raise ValueError(f"its scales or zero points of shape {values.shape} do not fit {shape}")
    return values.take(np.arange(shape[axis]) // block, axis)


def dequantised(x: Any, scale: Any, zero: Any, attributes: Mapping[str, Any]) -> np.ndarray:
    centred = x.astype(np.float32)
    if zero is not None:
        centred = centred - spread(zero, x.shape, attributes).astype(np.float32)
    return np.asarray(centred * spread(scale, x.shape, attributes).astype(np.float32))


@rule(*(PREFIX + op for op in LAYERS))
def _layer(context: LoweringContext) -> Any:
    node, levels, scale, zero = context.node, *map(context.value, (1, 3, 4))
    op, attributes = node.op.removeprefix(PREFIX), node.attributes["dequantise"]
    order = slice(None, None, -1 if node.attributes["is_transposed"] else 1)
    inner = context.for_node(node._replace(op=op, inputs=node.inputs[:3]), [])
    # These have the axes of the weights, with the output channels first.
    outputs_first = op == "Conv" or bool(node.attributes.get("transB"))
    each = [
        spread(a, levels.shape, attributes)
        for a in (scale, np.asarray(0 if zero is None else zero))
    ]
    each = [np.array(a, ndmin=levels.ndim).transpose(range(levels.ndim)[order]) for a in each]
    each = [a if outputs_first else a.T for a in each]
    is_layer = levels.size and context.x.rank and (op == "Conv" or levels.ndim == 2)
    if is_layer and levels.dtype in (np.uint8, np.int8) and all(len(a) == a.size for a in each):
        inner.layer, weight = functools.partial(Param, *(a.ravel() for a in each)), levels
    else:
        context.budget.spend_bytes(4 * levels.size)
        weight = dequantised(levels, scale, zero, attributes)
    weight = weight.transpose(range(weight.ndim)[order])
    inputs = [context.x, Tensor(weight.shape, context.dtype, weight), context.input(2)]
    return RULES[op].lower(inner.for_node(inner.node, inputs))
