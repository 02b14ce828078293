"""From another framework's layers to the graph's own nodes.

A reader links its layers into a Graph, so that `select` can prune them, and has a rule for each
kind. The rules write into a Sketch, which names things, follows the shapes and keeps the limits.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opkernels._core.errors import ModelError
from opkernels._core.tensor import Shape
from opkernels.net.formats import limits
from opkernels.net.formats.limits import MOST_AXES, MOST_SIDE, MOST_WEIGHTS, limited, window
from opkernels.net.graph import Graph, Node
from opkernels.net.lowering import Lowering, constants, support, usual_inputs
from opkernels.net.lowering.layers import undoing

END = np.iinfo(np.int64).max  # of a slice

_WINDOW = ("kernel_shape", "strides", "dilations", "pads", "blocksize", "size")
_BROADCASTING = ("Add", "Sum", "Sub", "Mul", "Div", "Max", "Min", "Pow", "Mod", "PRelu")
# On constants these would be long work for the host, or could make a great deal out of a little.
_FOR_DATA = ("Conv", "ConvTranspose", "Gemm", "MaxPool", "AveragePool", "LRN", "Pad", "Resize")
_PRELUDES = ("Transpose", "Flatten", "Reshape", "Shape", "Pad", "Concat")

Rule = Callable[["Sketch", Any], str | Sequence[str]]  # it gets the layer's attributes


class Rules(dict[str, Rule]):
    def __init__(self) -> None:
        super().__init__(Identity=lambda sketch, _: sketch.x)

    def of(self, *kinds: str) -> Callable[[Rule], Rule]:
        def enter(rule: Rule) -> Rule:
            self.update(dict.fromkeys(kinds, rule))
            return rule

        return enter

    def plain(self, **ops: str) -> None:
        """Layers that are one node, with the same inputs and no settings."""
        self.update(dict.fromkeys(ops, lambda s, _: s.add(ops[s.layer.op], *s.inputs)))

    @np.errstate(all="ignore")
    def translated(self, source: Graph) -> Graph:
        support.refuse((layer.op, layer.name) for layer in source.nodes if layer.op not in self)
        sketch = Sketch(source)
        for layer in source.nodes:
            try:
                sketch.translate(layer, self[layer.op])
            except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
                cause = error if isinstance(error, ValueError) else f"it is malformed ({error})"
                raise ModelError(f"{layer.op} layer {layer.name}: {cause}") from error
        return sketch.graph()


class Sketch:
    """Tensors are names. An operand that is no name becomes a constant, of float32 or int64."""

    layer: Node

    def __init__(self, source: Graph) -> None:
        self._source, self._lowering, self._weights = source, Lowering(), 0
        self._nodes: list[Node] = []
        self._constants: dict[str, np.ndarray] = {}
        self._ranks = {
            name: None if given.shape is None else len(given.shape)
            for name, given in source.inputs.items()
        }
        self._taken = {
            *source.inputs,
            *(n for node in source.nodes for n in (node.name, *node.outputs)),
        }
        self._repeats = collections.Counter[str]()
        self._poolings: dict[str, int] = {}  # the place of each MaxPool, by its outputs
        for name, operand in (usual_inputs(source) or {}).items():
            limits.check_tensor(name, operand.shape)
            self._lowering.add_input(name, operand)

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.layer.inputs

    @property
    def x(self) -> str:
        if not self.inputs:
            raise ModelError("it has no input")
        return self.inputs[0]

    def shape(self, x: str) -> Shape | None:
        """At a free batch of 1. None if it depends on other free sizes."""
        return tensor.shape if (tensor := self._lowering.tensors.get(x)) else None

    def rank(self, x: str) -> int:
        if (rank := self._ranks[x]) is None:
            raise ModelError("it needs the shape of the model's input: give that in `inputs`")
        return rank

    def is_constant(self, x: str) -> bool:
        return x in self._constants

    def value(self, x: str) -> np.ndarray:
        if x not in self._constants:
            raise ModelError(f"its input {x} must be a constant")
        return self._constants[x]

    def reserve(self, shape: Sequence[int]) -> Shape:
        """Ask before making a constant of a size that the file only declares."""
        if min(shape, default=0) < 0:
            raise ModelError(f"it has weights of shape {tuple(shape)}")
        limited("the axes of its weights number", len(shape), MOST_AXES)
        limited("it brings the weights to", self._weights + math.prod(shape), MOST_WEIGHTS)
        return tuple(shape)

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        self._weights += math.prod(self.reserve(array.shape))
        array = np.require(array, np.float32 if array.dtype.kind == "f" else np.int64, ["C", "A"])
        name = self._unused("constant")
        self._constants[name], self._ranks[name] = array, array.ndim
        self._lowering.add_constant(name, array)
        return name

    def add(self, op: str, *operands: Any, **attributes: Any) -> str:
        """One node. If it needs no data, it is worked out now."""
        name = self._unused(op.lower())
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        node = Node(op, name, tuple(inputs), (name,), attributes)
        window(size for key in _WINDOW for size in np.ravel(attributes.get(key, ())))
        if all(x in self._constants for x in inputs if x):
            return self._folded(node)
        self._nodes.append(node)
        self._follow(node)
        if op == "MaxPool":
            self._poolings[name] = len(self._nodes) - 1
        return name

    def slice(self, x: str, axis: int, start: int, end: int) -> str:
        return self.add("Slice", x, [start], [end], [axis])

    def tile(self, x: str, axis: int, copies: int) -> str:
        if window([copies]) < (1,):
            raise ModelError(f"it cannot make {copies} copies")
        return self.add("Concat", *[x] * copies, axis=axis) if copies > 1 else x

    def split(self, x: str, axis: int, parts: int) -> list[str]:
        """Equal ones."""
        if (shape := self.shape(x)) and shape[axis] % parts:
            raise ModelError(f"its {parts} parts do not divide {shape[axis]}")
        size = self.add("Div", self.add("Gather", self.add("Shape", x), [axis]), parts)
        cuts = [self.add("Mul", size, i) for i in range(parts + 1)]
        return [self.add("Slice", x, *bounds, [axis]) for bounds in itertools.pairwise(cuts)]

    def pad(self, x: str, widths: Any, mode: str = "constant", value: Any = 0.0) -> str:
        """`widths` has (before, after) for each axis, or is a tensor of all befores and then all
        afters. Negative ones cut."""
        if not isinstance(widths, str):
            sides, shape = np.reshape(widths, (-1, 2)).astype(np.int64), self.shape(x)
            mirrored = sides.max(1) * (mode == "reflect")
            if shape and (len(sides) != len(shape) or (mirrored >= np.maximum(shape, 1)).any()):
                raise ModelError(f"its borders {sides.tolist()} do not fit its input, {shape}")
            widths = self.constant(sides.T.ravel())
        self._check_sides(widths)
        return self.add("Pad", x, widths, *[value] * (mode == "constant"), mode=mode)

    def per_channel(self, values: np.ndarray, x: str, axis: int = 1) -> np.ndarray:
        """So that they broadcast along `x` from `axis` on."""
        shape = self.shape(x)
        if shape and values.size > 1 and shape[axis : axis + values.ndim] != values.shape:
            raise ModelError(f"its weights of shape {values.shape} do not fit its input, {shape}")
        return values.reshape(*values.shape, *[1] * (self.rank(x) - axis - values.ndim))

    def standardised(self, x: str, axes: list[int], epsilon: float) -> str:
        """By its own mean and variance."""
        y = self.add("Sub", x, self.add("ReduceMean", x, axes))
        variance = self.add("Add", self.add("ReduceMean", self.add("Mul", y, y), axes), epsilon)
        return self.add("Div", y, self.add("Sqrt", variance))

    def resize(
        self, x: str, size: Any, method: str, coordinates: str, rounding: str = "floor"
    ) -> str:
        """Of NCHW. `size` is two factors, or a tensor with the height and the width."""
        settings = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        if not isinstance(size, str):
            window(size)
            return self.add("Resize", x, "", [1.0, 1.0, *size], mode=method, **settings)
        self._check_sides(size)
        sizes = self.add("Concat", self.add("Shape", x, end=2), size, axis=0)
        return self.add("Resize", x, "", "", sizes, mode=method, **settings)

    def indices(self, pooled: str) -> str:
        """Of the maxima that a MaxPool found."""
        at, node = self._pooling(pooled)
        if len(node.outputs) == 1:
            node = self._nodes[at] = node._replace(outputs=(*node.outputs, self._unused("indices")))
            self._poolings[node.outputs[1]] = at
            self._follow(node)
        return node.outputs[1]

    def unpool(self, x: str, pooled: str) -> str:
        """`pooled` is either output of a MaxPool."""
        indices, (_, node) = self.indices(pooled), self._pooling(pooled)
        shape = self.add("Shape", node.inputs[0])
        return self.add("MaxUnpool", x, indices, shape, **undoing(node.attributes))

    def translate(self, layer: Node, rule: Rule) -> None:
        if absent := [name for name in layer.inputs if name not in self._ranks]:
            raise ModelError(f"it reads {absent[0]}, which is not made at inference")
        self.layer, first = layer, len(self._nodes)
        limited("its outputs number", len(layer.outputs), limits.MOST_OUTPUTS)
        made = rule(self, layer.attributes)
        self._name([made] if isinstance(made, str) else made, first)
        if own := range(first, len(self._nodes)):
            # The layer's name should find its result, and else the node that does its work.
            if layer.name in layer.outputs:
                at = next((i for i in own if self._nodes[i].op not in _PRELUDES), own[-1])
            else:
                at = next((i for i in own if layer.outputs[0] in self._nodes[i].outputs), own[-1])
            self._nodes[at] = self._nodes[at]._replace(name=layer.name)

    def graph(self) -> Graph:
        if absent := [name for name in self._source.outputs if name not in self._ranks]:
            raise ModelError(f"its output {absent[0]} is not made at inference")
        parts: Mapping[str, Any] = {"nodes": tuple(self._nodes), "constants": self._constants}
        return dataclasses.replace(self._source, **parts).select()

    def _name(self, results: Sequence[str], first: int) -> None:
        """As the layer does. Only what its own nodes, from `first` on, made can change its name."""
        own, names = {x for node in self._nodes[first:] for x in node.outputs}, dict[str, str]()
        tables: Any = self._constants, self._ranks, self._poolings, self._lowering.tensors
        for tensor, name in zip(results, self.layer.outputs, strict=False):
            if not name:
                continue
            if tensor in own and tensor not in names:
                names[tensor] = name
            elif tensor not in self._constants:
                alias = Node("Identity", self._unused("identity"), (tensor,), (name,), {})
                self._nodes.append(alias)
            for table in tables:
                if tensor in table:
                    table[name] = table[tensor]
        self._nodes[first:] = [_renamed(node, names) for node in self._nodes[first:]]

    def _follow(self, node: Node) -> None:
        limits.counted(len(self._nodes) // 8)  # a layer may be several nodes
        known = self._lowering.tensors
        if all(x in known for x in node.inputs if x):
            if all(known[x].value is not None for x in node.inputs if x):
                self._check_foldable(node)
            limits.check_input(node.op, known[node.inputs[0]].shape)
            try:
                self._lowering.add_node(node)
            except ValueError as error:
                raise ModelError(str(error).replace(f" {node.name} ", " ", 1)) from error
            limits.check_tensor("its result", known[node.outputs[0]].shape)
            rank: int | None = len(known[node.outputs[0]].shape)
        elif node.op == "Reshape":
            rank = sizes[0] if (sizes := self.shape(node.inputs[1])) else None
        elif node.op in ("Flatten", "Shape"):
            rank = 2 if node.op == "Flatten" else 1
        elif node.op in ("Squeeze", "Unsqueeze", "Gather") or node.attributes.get("keepdims") == 0:
            rank = None
        else:
            rank = self._ranks[next(x for x in node.inputs if x not in self._constants)]
        self._ranks.update(dict.fromkeys(node.outputs, rank))

    def _folded(self, node: Node) -> str:
        self._check_foldable(node)
        return self.constant(
            constants.evaluate(node, list(map(self._constants.get, node.inputs)))[0]
        )

    def _check_foldable(self, node: Node) -> None:
        if node.op in _FOR_DATA:
            raise ModelError("its input must depend on the data")
        shapes = [self._lowering.tensors[x].shape for x in node.inputs if x]
        whole = (sum(map(math.prod, shapes)),)
        if node.op == "Gather":
            whole = (
                math.prod(map(math.prod, shapes)) // shapes[0][node.attributes.get("axis", 0)],
            )
        self.reserve(np.broadcast_shapes(*shapes) if node.op in _BROADCASTING else whole)

    def _check_sides(self, sides: str) -> None:
        if (known := self._lowering.tensors.get(sides)) and known.value is not None:
            limited("it asks for a side of", max(map(abs, known.value.ravel().tolist())), MOST_SIDE)

    def _pooling(self, tensor: str) -> tuple[int, Node]:
        if tensor not in self._poolings:
            raise ModelError(f"{tensor} must come from a max pooling")
        return self._poolings[tensor], self._nodes[self._poolings[tensor]]

    def _unused(self, part: str) -> str:
        name = stem = f"{self.layer.name}/{part}"
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}{self._repeats[stem] + 1}"
        self._taken.add(name)
        return name


def _renamed(node: Node, names: Mapping[str, str]) -> Node:
    inputs, outputs = (tuple(names.get(x, x) for x in xs) for xs in (node.inputs, node.outputs))
    return node._replace(inputs=inputs, outputs=outputs)
