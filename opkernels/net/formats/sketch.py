"""This module translates another framework's layers into the graph's own ONNX nodes.

A reader first links its untranslated layers into a Graph, so that `select` can prune them. It has a
rule for each kind of layer. The rules add nodes to a Sketch, which names the tensors, infers their
shapes, folds constants and enforces the limits.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opkernels._core.dtypes import FLOAT32, DType
from opkernels._core.errors import ModelError
from opkernels._core.tensor import Shape
from opkernels.net import limits
from opkernels.net.graph import Graph, Node
from opkernels.net.limits import (
    MAX_AXES,
    MAX_SIDE,
    MAX_WEIGHTS,
    check_limit,
    checked_window,
)
from opkernels.net.lowering import Lowering, constants, default_inputs, support
from opkernels.net.lowering.layers import unpool_attributes

END = np.iinfo(np.int64).max  # a slice bound that means "to the end"

_BROADCASTING = ("Add", "Sum", "Sub", "Mul", "Div", "Max", "Min", "Pow", "Mod", "PRelu")
# Constant folding refuses these operators, which could be slow or make a huge result from little.
_NEVER_FOLDED = ("Conv", "ConvTranspose", "Gemm", "MaxPool", "AveragePool", "LRN", "Pad", "Resize")
# These operators only prepare an input, so they are the last choice to carry a layer's name.
_PREPARATORY = (
    "Transpose", "Flatten", "Reshape", "Shape", "Pad", "Concat", "Cast", "DequantizeLinear",
)  # fmt: skip

Rule = Callable[["Sketch", Any], str | Sequence[str]]  # Any is the layer's attributes.


class Rules(dict[str, Rule]):
    """This table maps each kind of layer to the rule that translates it."""

    def __init__(self) -> None:
        super().__init__(Identity=lambda sketch, _: sketch.x)

    def of(self, *kinds: str) -> Callable[[Rule], Rule]:
        """Return a decorator that registers a rule for these kinds of layer."""

        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(kinds, rule))
            return rule

        return register

    def plain(self, **ops: str) -> None:
        """Register layers that become one node with the same inputs and no attributes."""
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
    """A sketch is a graph under construction, to which the rules add nodes one layer at a time.

    A tensor is passed as its name. Any other operand becomes a float32 or int64 constant. `layer`
    is the layer being translated, and `x` is its first input.
    """

    layer: Node

    def __init__(self, source: Graph) -> None:
        self._source, self._weights = source, 0
        self._lowering = Lowering(budget=limits.Budget(declared=True))
        self.assumed = dict(source.assumed)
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
        self._poolings: dict[str, int] = {}  # each MaxPool's index in _nodes, by output name
        cast = {name for layer in source.nodes if layer.op == "Cast" for name in layer.inputs}
        for name, spec in (default_inputs(source) or {}).items():
            self._lowering.add_input(name, spec._replace(dtype=FLOAT32) if name in cast else spec)

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.layer.inputs

    @property
    def x(self) -> str:
        if not self.inputs:
            raise ModelError("it has no input")
        return self.inputs[0]

    def shape(self, x: str) -> Shape | None:
        """Return the shape of `x` with a free batch as 1, or None if other free sizes affect it."""
        return tensor.shape if (tensor := self._lowering.tensors.get(x)) else None

    def dtype(self, x: str) -> DType | None:
        """Return the dtype of `x`, or None whenever its shape is unknown."""
        return tensor.dtype if (tensor := self._lowering.tensors.get(x)) else None

    def rank(self, x: str) -> int:
        if (rank := self._ranks[x]) is None:
            raise ModelError("it needs the shape of the model's input: give that in `inputs`")
        return rank

    def has_rank(self, x: str) -> bool:
        return self._ranks[x] is not None

    def is_constant(self, x: str) -> bool:
        return x in self._constants

    def value(self, x: str) -> np.ndarray:
        if x not in self._constants:
            raise ModelError(f"its input {x} must be a constant")
        return self._constants[x]

    def reserve(self, shape: Sequence[int]) -> Shape:
        """Check that a constant of this shape is within the limits, and return the shape.

        Call this before allocating a constant whose size the file only declares.
        """
        if min(shape, default=0) < 0:
            raise ModelError(f"it has weights of shape {tuple(shape)}")
        check_limit("the rank of its weights is", len(shape), MAX_AXES)
        check_limit("it brings the weights to", self._weights + math.prod(shape), MAX_WEIGHTS)
        return tuple(shape)

    def constant(self, value: Any, exact: bool = False) -> str:
        """Add a constant of float32 or int64. With `exact`, an integer keeps its own dtype."""
        array = np.asarray(value)
        self._weights += math.prod(self.reserve(array.shape))
        whole = array.dtype if exact else np.int64
        array = np.require(array, np.float32 if array.dtype.kind == "f" else whole, ["C", "A"])
        name = self._unique_name("constant")
        self._lowering.budget.add_weights(array)
        self._constants[name], self._ranks[name] = array, array.ndim
        self._lowering.add_constant(name, array)
        return name

    def add(self, op: str, *operands: Any, **attributes: Any) -> str:
        """Add one node and return its output. A node whose inputs are all constant is folded."""
        name = self._unique_name(op.lower())
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        node = Node(op, name, tuple(inputs), (name,), attributes)
        limits.check_windows(attributes)
        if all(x in self._constants for x in inputs if x):
            return self._folded(node)
        self._nodes.append(node)
        self._infer_shape(node)
        if op == "MaxPool":
            self._poolings[name] = len(self._nodes) - 1
        return name

    def add_unfolded(
        self, op: str, inputs: Sequence[str], attributes: Mapping[str, Any], outputs: int = 1
    ) -> tuple[str, ...]:
        """Add a node that stays in the graph even if it reads constants, and return its outputs."""
        names = tuple(self._unique_name(op.lower()) for _ in range(outputs))
        self._nodes.append(Node(op, names[0], tuple(inputs), names, attributes))
        self._infer_shape(self._nodes[-1])
        return names

    def slice(self, x: str, axis: int, start: int, end: int) -> str:
        return self.add("Slice", x, [start], [end], [axis])

    def tile(self, x: str, axis: int, copies: int) -> str:
        if checked_window([copies]) < (1,):
            raise ModelError(f"it cannot make {copies} copies")
        return self.add("Concat", *[x] * copies, axis=axis) if copies > 1 else x

    def split(self, x: str, axis: int, parts: int) -> list[str]:
        """Split `x` into equal parts along `axis`."""
        if (shape := self.shape(x)) and shape[axis] % parts:
            raise ModelError(f"its {parts} parts do not divide {shape[axis]}")
        size = self.add("Div", self.add("Gather", self.add("Shape", x), [axis]), parts)
        cuts = [self.add("Mul", size, i) for i in range(parts + 1)]
        return [self.add("Slice", x, *bounds, [axis]) for bounds in itertools.pairwise(cuts)]

    def pad(self, x: str, widths: Any, mode: str = "constant", value: Any = 0.0) -> str:
        """Pad `x`, or crop it where a width is negative.

        `widths` has (before, after) for each axis, or names a tensor in ONNX's order: all the
        widths before, and then all the widths after.
        """
        if not isinstance(widths, str):
            sides, shape = np.reshape(widths, (-1, 2)).astype(np.int64), self.shape(x)
            mirrored = sides.max(1) * (mode == "reflect")
            if shape and (len(sides) != len(shape) or (mirrored >= np.maximum(shape, 1)).any()):
                raise ModelError(f"its borders {sides.tolist()} do not fit its input, {shape}")
            widths = self.constant(sides.T.ravel())
        self._check_sides(widths)
        return self.add("Pad", x, widths, *[value] * (mode == "constant"), mode=mode)

    def per_channel(self, values: np.ndarray, x: str, axis: int = 1) -> np.ndarray:
        """Reshape `values` so that they broadcast against `x`, aligned with its axis `axis`."""
        shape = self.shape(x)
        if shape and values.size > 1 and shape[axis : axis + values.ndim] != values.shape:
            raise ModelError(f"its weights of shape {values.shape} do not fit its input, {shape}")
        return values.reshape(*values.shape, *[1] * (self.rank(x) - axis - values.ndim))

    def standardised(self, x: str, axes: list[int], epsilon: float) -> str:
        """Normalise `x` by its own mean and variance over `axes`."""
        y = self.add("Sub", x, self.add("ReduceMean", x, axes))
        variance = self.add("Add", self.add("ReduceMean", self.add("Mul", y, y), axes), epsilon)
        return self.add("Div", y, self.add("Sqrt", variance))

    def resize(
        self, x: str, size: Any, method: str, coordinates: str, rounding: str = "floor"
    ) -> str:
        """Resize an NCHW tensor. `size` is two scale factors, or a (height, width) tensor."""
        settings = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        if not isinstance(size, str):
            checked_window(size)
            return self.add("Resize", x, "", [1.0, 1.0, *size], mode=method, **settings)
        self._check_sides(size)
        sizes = self.add("Concat", self.add("Shape", x, end=2), size, axis=0)
        return self.add("Resize", x, "", "", sizes, mode=method, **settings)

    def indices(self, pooled: str) -> str:
        """Return the argmax indices of the MaxPool that made `pooled`, adding them if need be."""
        at, node = self._pooling(pooled)
        if len(node.outputs) == 1:
            node = self._nodes[at] = node._replace(
                outputs=(*node.outputs, self._unique_name("indices"))
            )
            self._poolings[node.outputs[1]] = at
            self._infer_shape(node)
        return node.outputs[1]

    def unpool(self, x: str, pooled: str) -> str:
        """Unpool `x` with the indices of a MaxPool. `pooled` is either output of that MaxPool."""
        indices, (_, node) = self.indices(pooled), self._pooling(pooled)
        shape = self.add("Shape", node.inputs[0])
        return self.add("MaxUnpool", x, indices, shape, **unpool_attributes(node.attributes))

    def translate(self, layer: Node, rule: Rule) -> None:
        if absent := [name for name in layer.inputs if name not in self._ranks]:
            raise ModelError(f"it reads {absent[0]}, which is not made at inference")
        self.layer, first = layer, len(self._nodes)
        check_limit("its outputs number", len(layer.outputs), limits.MAX_OUTPUTS)
        made = rule(self, layer.attributes)
        self._name_outputs([made] if isinstance(made, str) else made, first)
        if own := range(first, len(self._nodes)):
            # Selecting the layer's name must give its result. If a tensor already has that name,
            # the name is free to label the node that does the layer's main work.
            if layer.name in layer.outputs:
                at = next((i for i in own if self._nodes[i].op not in _PREPARATORY), own[-1])
            else:
                at = next((i for i in own if layer.outputs[0] in self._nodes[i].outputs), own[-1])
            self._nodes[at] = self._nodes[at]._replace(name=layer.name)

    def graph(self) -> Graph:
        if absent := [name for name in self._source.outputs if name not in self._ranks]:
            raise ModelError(f"its output {absent[0]} is not made at inference")
        parts: Mapping[str, Any] = {"nodes": tuple(self._nodes), "constants": self._constants}
        return dataclasses.replace(self._source, assumed=self.assumed, **parts).select()

    def _name_outputs(self, results: Sequence[str], first: int) -> None:
        """Give the results the names of the layer's outputs.

        Only a tensor made by the layer's own nodes, from index `first` on, can be renamed. Any
        other tensor gets an alias.
        """
        own, names = {x for node in self._nodes[first:] for x in node.outputs}, dict[str, str]()
        tables: Any = self._constants, self._ranks, self._poolings, self._lowering.tensors
        for tensor, name in zip(results, self.layer.outputs, strict=False):
            if not name:
                continue
            if tensor in own and tensor not in names:
                names[tensor] = name
            elif tensor not in self._constants:
                alias = Node("Identity", self._unique_name("identity"), (tensor,), (name,), {})
                self._nodes.append(alias)
            for table in tables:
                if tensor in table:
                    table[name] = table[tensor]
        self._nodes[first:] = [node.renamed(names) for node in self._nodes[first:]]

    def _infer_shape(self, node: Node) -> None:
        """Infer the shape of a node's result, or just its rank if an input's shape is unknown."""
        limits.check_layer_count(len(self._nodes) // 8)  # One layer may become several nodes.
        known = self._lowering.tensors
        if all(x in known for x in node.inputs if x):
            if all(known[x].value is not None for x in node.inputs if x):
                self._check_foldable(node)
            try:
                self._lowering.add_node(node)
            except ValueError as error:
                raise ModelError(str(error).replace(f" {node.name} ", " ", 1)) from error
            rank: int | None = len(known[node.outputs[0]].shape)
        elif node.op == "Reshape":
            rank = sizes[0] if (sizes := self.shape(node.inputs[1])) else None
        elif node.op in ("Flatten", "Shape"):
            rank = 2 if node.op == "Flatten" else 1
        elif node.op in ("Squeeze", "Unsqueeze", "Gather") or node.attributes.get("keepdims") == 0:
            rank = None
        elif node.op in _BROADCASTING:
            ranks = [self._ranks[x] for x in node.inputs]
            rank = None if None in ranks else max(n or 0 for n in ranks)
        else:
            rank = self._ranks[next(x for x in node.inputs if x not in self._constants)]
        self._ranks.update(dict.fromkeys(node.outputs, rank))

    def _folded(self, node: Node) -> str:
        self._check_foldable(node)
        values = list(map(self._constants.get, node.inputs))
        (result, *_) = constants.evaluate(node, values, self._lowering.budget)
        return self.constant(result, exact=result.dtype == bool)

    def _check_foldable(self, node: Node) -> None:
        if node.op in _NEVER_FOLDED:
            raise ModelError("its input must depend on the model's input, not be a constant")
        shapes = [self._lowering.tensors[x].shape for x in node.inputs if x]
        whole = (sum(map(math.prod, shapes)),)
        if node.op == "Gather":
            whole = (
                math.prod(map(math.prod, shapes)) // shapes[0][node.attributes.get("axis", 0)],
            )
        self.reserve(np.broadcast_shapes(*shapes) if node.op in _BROADCASTING else whole)

    def _check_sides(self, sides: str) -> None:
        if (known := self._lowering.tensors.get(sides)) and known.value is not None:
            check_limit(
                "it asks for a side of", max(map(abs, known.value.ravel().tolist())), MAX_SIDE
            )

    def _pooling(self, tensor: str) -> tuple[int, Node]:
        if tensor not in self._poolings:
            raise ModelError(f"{tensor} must come from a max pooling")
        return self._poolings[tensor], self._nodes[self._poolings[tensor]]

    def _unique_name(self, part: str) -> str:
        name = stem = f"{self.layer.name}/{part}"
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}{self._repeats[stem] + 1}"
        self._taken.add(name)
        return name
