"""This module finds which of a graph's nodes can work on bytes, and which tensors they round."""

import collections
import enum
from collections.abc import Collection

import numpy as np

from opkernels._core.functions import FUNCTIONS
from opkernels.net.graph import Graph, Node

_ELEMENTWISE = {op for function in FUNCTIONS.values() for op in function.onnx} | {
    "Clip", "LeakyRelu", "HardSigmoid", "Elu", "Selu", "Celu", "Neg", "Pow", "CastLike",
}  # fmt: skip
_MOVES = (
    "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Tile",
    "DepthToSpace", "SpaceToDepth", "MaxPool", "GlobalMaxPool", "Dropout",
)  # fmt: skip
_AVERAGES = "AveragePool", "GlobalAveragePool"


class Kind(enum.Enum):
    FLOAT = "It has no integer kernel."
    LAYER = "It has weights."
    FUNCTION = "It is a function of one tensor's values, so a table can serve."
    MOVE = "Its results are among its inputs, so they share a quantisation."
    MIX = "It combines values, so its result has a quantisation of its own."


class Structure:
    """A node is known by the name of its first result.

    results: for each node that makes new bytes, the tensor at which it rounds them. That is after
        any bias, transposition and clamp that only follow it.
    roots: for the result of each FUNCTION, the tensor that it is a function of.
    ends: the results of the layers that no other layer follows. These are never rounded.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.roots, self.kinds = graph, dict[str, str](), dict[str, Kind]()
        self.producers = {y: node for node in graph.nodes for y in node.outputs if y}
        self.readers: dict[str, list[Node]] = collections.defaultdict(list)
        for node in graph.nodes:
            self.kinds[node.outputs[0]] = self._kind(node)
            for x in dict.fromkeys(node.inputs):
                self.readers[x].append(node)
        self.layers = {y: self.producers[y] for y, kind in self.kinds.items() if kind is Kind.LAYER}
        if not self.layers:
            raise ValueError(
                f"{graph.name} has no convolution or dense layer to quantise;"
                " transposed ones stay in float"
            )
        self._before_layers = self._feeding_layers()
        self.tails: set[str] = set()  # the nodes between one that makes bytes and its `results`
        makers = (y for y, kind in self.kinds.items() if kind in (Kind.LAYER, Kind.MIX))
        self.results = {y: self._after_tail(y) for y in makers if y not in self.tails}
        self.ends = [self.results[y] for y in self.layers if y not in self._before_layers]

    def data(self, node: Node) -> list[str]:
        """Return the inputs that a node with an integer kernel takes as bytes."""
        many = node.op == "Concat" or node.op in _ELEMENTWISE
        return [
            x for x in node.inputs[: None if many else 1] if x and x not in self.graph.constants
        ]

    def rounding(self, layers: Collection[str]) -> tuple[set[str], set[str]]:
        """Return the nodes that read bytes if these layers do, and the tensors that are rounded."""
        nodes, rounded = set(layers), {self.layers[y].inputs[0] for y in layers}
        for node in self.graph.nodes:
            y, data = node.outputs[0], self.data(node)
            is_inner = y in self._before_layers and y not in self.tails
            has_bytes = data and all(self.roots.get(x, x) in rounded or x in rounded for x in data)
            if self.kinds[y] in (Kind.MOVE, Kind.MIX) and is_inner and has_bytes:
                nodes.add(y)
                rounded.update(data)
            if y in nodes and is_inner:
                made = [self.results[y]] if y in self.results else filter(None, node.outputs)
                rounded.update(made)
        return nodes, rounded

    def _kind(self, node: Node) -> Kind:
        known, op = self.graph.constants, node.op
        if op in ("Conv", "Gemm", "MatMul"):
            if node.inputs[0] in known or any(x not in known for x in node.inputs[1:] if x):
                return Kind.FLOAT
            weight = known[node.inputs[1]]
            is_layer = (
                weight.size and weight.dtype.kind == "f" and (op == "Conv" or weight.ndim == 2)
            )
            return Kind.LAYER if is_layer else Kind.FLOAT
        if op in _ELEMENTWISE:
            roots = {self.roots.get(x, x) for x in self.data(node)}
            if len(roots) == 1 and all(known[x].size == 1 for x in node.inputs if x in known):
                self.roots[node.outputs[0]] = roots.pop()
                return Kind.FUNCTION
            is_binary = op in ("Add", "Sum", "Sub", "Mul") and len(node.inputs) == 2
            return Kind.MIX if is_binary else Kind.FLOAT
        if op == "Resize":
            mode = node.attributes.get("mode", "nearest")
            return Kind.FLOAT if mode == "cubic" or node.attributes.get("antialias") else Kind.MOVE
        if op == "Pad":
            fill = node.inputs[2:3]
            is_zero = not any(fill) or (fill[0] in known and not np.any(known[fill[0]]))
            return Kind.MOVE if is_zero else Kind.FLOAT
        if op == "ReduceMean" and any(node.inputs[1:]) and node.inputs[1] in known:
            axes = sorted(axis % 4 for axis in known[node.inputs[1]].ravel())
            return Kind.MIX if axes in ([2, 3], [1, 2]) else Kind.FLOAT
        if op == "Concat" or (op in _MOVES and (op == "Split" or not any(node.outputs[1:]))):
            return (
                Kind.FLOAT if op == "Concat" and self.data(node) != list(node.inputs) else Kind.MOVE
            )
        return Kind.MIX if op in _AVERAGES else Kind.FLOAT

    def _feeding_layers(self) -> set[str]:
        """Return the nodes whose values reach a layer."""
        tensors, nodes = {node.inputs[0] for node in self.layers.values()}, set[str]()
        for node in reversed(self.graph.nodes):
            if node.op not in ("Shape", "Size") and tensors.intersection(
                filter(None, node.outputs)
            ):
                nodes.add(node.outputs[0])
                tensors.update(node.inputs)
        return nodes

    def _after_tail(self, y: str) -> str:
        is_dense = self.producers[y].op == "MatMul"
        while len(self.readers[y]) == 1 and y not in self.graph.outputs:
            node = self.readers[y][0]
            is_bias = is_dense and node.op == "Add" and len(self.data(node)) == 1
            is_clamp = node.op in ("Relu", "Clip") and self.kinds[node.outputs[0]] is Kind.FUNCTION
            if not (is_bias or is_clamp or node.op == "Transpose"):
                break
            self.tails.add(y := node.outputs[0])
            self._rebase(y)
            is_dense = False
        return y

    def _rebase(self, y: str) -> None:
        """Make `y` the root of what is a function of it."""
        self.roots.pop(y, None)
        pending = [y]
        while pending:
            for made in (node.outputs[0] for node in self.readers[pending.pop()]):
                if self.roots.get(made, y) != y:
                    self.roots[made] = y
                    pending.append(made)
