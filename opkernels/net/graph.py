"""A graph is a network as its file or builder describes it, before its shapes are fixed.

Its nodes are ONNX operators at a single opset, into which every file reader translates.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from opkernels._core import dtypes
from opkernels._core.integers import is_sequence, whole
from opkernels._core.tensor import Shape

OPSET = 19
EXACT_DTYPES = {  # These are ONNX's codes for integers and booleans.
    2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 12: "uint32",
    13: "uint64",
}  # fmt: skip
_GIVE_BOOL = "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"
_GIVE_INT64 = "Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression"
_KEEP_DTYPE = (
    "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Slice",
    "Split", "Expand", "Tile", "Pad", "Range", "Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min",
    "Max", "Neg", "Abs", "Sign", "Clip", "And", "Or", "Xor", "Not", "Compress",
)  # fmt: skip
Inputs = str | Sequence[str] | Mapping[str, Sequence[int | None] | None]


class Node(NamedTuple):
    """A node is one ONNX operator. An omitted input or output has an empty name."""

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    def renamed(self, names: Mapping[str, str]) -> "Node":
        """Return the node with these tensors' names replaced, also inside an If's branches."""
        inputs, outputs = (tuple(names.get(x, x) for x in xs) for xs in (self.inputs, self.outputs))
        attributes = self.attributes
        if self.op == "If":
            attributes = {key: branch.renamed(names) for key, branch in attributes.items()}
        return self._replace(inputs=inputs, outputs=outputs, attributes=attributes)


class Input(NamedTuple):
    """This declares a graph input. A size of None is free, and a shape of None has a free rank."""

    shape: tuple[int | None, ...] | None
    dtype: str = "float32"
    flexible: bool = False  # whether any other sizes that the layers can take are accepted too

    def usual(self, batch: int = 1, size: int | None = None) -> Shape | None:
        """Return the shape with its free sizes filled in, or None if any remains unknown.

        A free first axis becomes `batch`, and the other free axes become `size`.
        """
        sizes = [(size if i else batch) if n is None else n for i, n in enumerate(self.shape or ())]
        return None if self.shape is None or None in sizes else tuple(n or 0 for n in sizes)

    def admits(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        fits = (self.flexible or a in (None, b) for a, b in zip(self.shape, shape, strict=False))
        return len(shape) == len(self.shape) and all(fits)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A graph is an immutable network. Get one from `load`, the `zoo` or a `Builder`.

    inputs: each input's `shape` and `dtype`, by name.
    outputs: the names of the outputs.
    nodes: the nodes in topological order, each with its ONNX `op`, `name`, `inputs` and `outputs`.
    constants: the weights, by name.
    preprocessing: the arguments of the `preprocess.Param` that produces the input, if known.
    labels: the names of the classes, if known.
    metadata: the file's own metadata, as a dict of strings.
    defaults: like `inputs`, for the constants that a call may replace by name.
    signature: the names of all the inputs in order, with those that are unread or were pruned.
    assumed: the values of the file's inputs that were built into the nodes, and so cannot change.

    >>> from opkernels import net
    >>> net.zoo.squeezenet_v1_1().select("pool1")
    <Graph squeezenet_v1_1: data (None, 3, 227, 227) -> pool1; 3 nodes, 1,792 parameters>
    """

    name: str
    inputs: Mapping[str, Input]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    constants: Mapping[str, np.ndarray]
    preprocessing: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    labels: tuple[str, ...] = ()
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    defaults: Mapping[str, Input] = dataclasses.field(default_factory=dict)
    signature: tuple[str, ...] = ()
    assumed: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for array in self.constants.values():
            array.flags.writeable = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name} {given.shape}" for name, given in self.inputs.items())
        counts = f"{len(self.nodes)} nodes, {self.parameters:,} parameters"
        return f"<Graph {self.name}: {inputs} -> {', '.join(self.outputs)}; {counts}>"

    @property
    def parameters(self) -> int:
        """Return the number of weights, including batch norm's statistics."""
        rounding = [node for node in self.nodes if node.op.endswith("uantizeLinear")]
        levels = {node.inputs[0] for node in rounding}
        scales = {name for node in rounding for name in node.inputs[1:]}
        return sum(
            array.size
            for name, array in self.constants.items()
            if name in levels or (dtypes.of(array.dtype).is_float and name not in scales)
        )

    @property
    def is_quantised(self) -> bool:
        return any(node.op.endswith("uantizeLinear") for node in self.nodes)

    @property
    def quantisation(self) -> dict[str, tuple[float, int]]:
        """Return the scale and the zero point of each quantised input and output, by name.

        A value `q` stands for `scale * (q - zero_point)`.
        """
        found = {}
        for name, node in self._quantised_ends().items():
            scale, *zero = (self.constants[x].item() for x in node.inputs[1:] if x)
            found[name] = scale, int(*zero)
        return found

    def with_floats(self) -> "Graph":
        """Return the graph with float32 in place of its quantised inputs and outputs."""
        ends, first, last, inputs = self._quantised_ends(), [], [], dict(self.inputs)
        inner = {name: f"{name}/as bytes" for name in ends}
        for name, node in ends.items():
            if name in inputs:
                code = {dtype: code for code, dtype in EXACT_DTYPES.items()}[inputs[name].dtype]
                stated = {} if any(node.inputs[2:]) else {"output_dtype": code}
                given, inputs[name] = (
                    (name, *node.inputs[1:]),
                    inputs[name]._replace(dtype="float32"),
                )
                first.append(Node("QuantizeLinear", inner[name], given, (inner[name],), stated))
            else:
                given = inner[name], *node.inputs[1:]
                last.append(Node("DequantizeLinear", f"{name}/as floats", given, (name,), {}))
        renamed = (node.renamed(inner) for node in self.nodes)
        settings = {
            k: v for k, v in self.preprocessing.items() if not first or k not in ("quant", "dtype")
        }
        return dataclasses.replace(
            self, inputs=inputs, nodes=(*first, *renamed, *last), preprocessing=settings
        )

    def _quantised_ends(self) -> dict[str, Node]:
        """Return the node that gives each quantised input or output its one scale."""
        found: dict[str, Node] = {}
        for node in self.nodes:
            is_input = node.op == "DequantizeLinear" and node.inputs[0] in self.inputs
            is_end = is_input or (node.op == "QuantizeLinear" and node.outputs[0] in self.outputs)
            if is_end and all(
                np.size(self.constants.get(x, ())) == 1 for x in node.inputs[1:] if x
            ):
                found.setdefault(node.inputs[0] if is_input else node.outputs[0], node)
        return found

    def select(
        self,
        outputs: str | Sequence[str] | None = None,
        inputs: Inputs | None = None,
    ) -> "Graph":
        """Return the subgraph from `inputs` to `outputs`, which may name any tensors or layers.

        `inputs` is one or more names, or a dict from names to shapes, in which None is a free size.
        Inputs that are not named stay as they are.
        """
        names = self.outputs if outputs is None else _names("outputs", outputs)
        if not isinstance(inputs, Mapping):
            inputs = dict.fromkeys(() if inputs is None else _names("inputs", inputs))
        cuts = {self._tensor(name): shape for name, shape in inputs.items()}
        given = {**self.inputs, **{name: self._input(name, shape) for name, shape in cuts.items()}}
        nodes = [
            node._replace(outputs=tuple("" if name in cuts else name for name in node.outputs))
            for node in self.nodes
        ]
        nodes += [
            Node("Identity", f"{n}/output", (t,), (n,), {})
            for n in names
            if (t := self._tensor(n)) != n
        ]
        nodes = prune(names, nodes)
        used = {*names, *(name for node in nodes for name in node.inputs)}
        return dataclasses.replace(
            self,
            inputs={name: value for name, value in given.items() if name in used},
            outputs=names,
            signature=tuple(dict.fromkeys((*self.signature, *self.inputs))),
            nodes=tuple(nodes),
            constants={n: a for n, a in self.constants.items() if n in used and n not in cuts},
        )

    def _tensor(self, name: str) -> str:
        """Return the tensor that a name refers to. TensorFlow's NAME:0 means NAME."""
        known = self._tensors
        if not (found := known.get(name) or known.get(str(name).removesuffix(":0"))):
            ends = f"it leads from {', '.join(self.inputs):.99} to {', '.join(self.outputs):.99}"
            hint = nearest(name, known)
            raise ValueError(f"{self.name} has no layer or tensor {name!r}{hint}; {ends}")
        return found

    @functools.cached_property
    def _tensors(self) -> dict[str, str]:
        """Map names to tensors. A layer's name means its first output, unless a tensor has it."""
        layers = {node.name: node.outputs[0] for node in self.nodes if node.name}
        made = (output for node in self.nodes for output in node.outputs)
        return layers | {tensor: tensor for tensor in (*self.inputs, *self.constants, *made)}

    @functools.cached_property
    def _dtypes(self) -> dict[str, str]:
        """Return the dtypes of the tensors that are known to hold integers or booleans."""
        given: dict[str, Any] = {**self.constants, **self.inputs}
        known = {name: str(x.dtype) for name, x in given.items() if "float" not in str(x.dtype)}
        for node in self.nodes:
            if node.op in ("MaxPool", "TopK"):
                known.update(dict.fromkeys(node.outputs[1:], "int64"))
            elif dtype := _result_dtype(node, known):
                known.update(dict.fromkeys(node.outputs, dtype))
        return known

    def _input(self, tensor: str, shape: Sequence[int | None] | None) -> Input:
        before = self.inputs.get(tensor) or self.defaults.get(tensor)
        before = before or Input(None, self._dtypes.get(tensor, "float32"))
        return before if shape is None else Input(checked_shape(shape), before.dtype)


def _result_dtype(node: Node, known: Mapping[str, str]) -> str | None:
    if node.op == "Cast":
        return EXACT_DTYPES.get(node.attributes.get("to", 0))  # TensorFlow's Cast has no "to".
    if node.op in _GIVE_BOOL or node.op in _GIVE_INT64:
        return "bool" if node.op in _GIVE_BOOL else "int64"
    if node.op == "QuantizeLinear":
        stated = EXACT_DTYPES.get(node.attributes.get("output_dtype") or 2)
        return known.get(node.inputs[2]) if any(node.inputs[2:]) else stated
    if node.op in ("ConvInteger", "MatMulInteger"):
        return "int32"
    if node.op in ("Where", "CastLike"):
        return known.get(node.inputs[1])
    keeps = node.op in _KEEP_DTYPE or node.op.startswith(("Reduce", "Gather", "Scatter", "Bitwise"))
    return known.get(node.inputs[0]) if keeps and node.inputs else None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Segment(Graph):
    """A segment is a part of a graph in which no size depends on the data."""

    settings: frozenset[str] = frozenset()  # the inputs whose values lowering needs
    hands_over: bool = False  # If so, its float results are not rounded to its input's dtype.


class NodeLike(Protocol):
    @property
    def inputs(self) -> Sequence[Any]: ...
    @property
    def outputs(self) -> Sequence[Any]: ...


AnyNode = TypeVar("AnyNode", bound=NodeLike)


def prune(outputs: Iterable[Any], nodes: Sequence[AnyNode]) -> list[AnyNode]:
    """Return the nodes that `outputs` depend on, in order (dead code elimination)."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(filter(None, node.outputs)):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def nearest(name: object, known: Iterable[str]) -> str:
    """Return a suffix for an error message that suggests the known names closest to `name`."""
    import difflib

    close = difflib.get_close_matches(str(name), list(filter(None, known)), 3, 0.4)
    return f"; the nearest are {', '.join(close)}" if close else ""


def _names(what: str, given: Any) -> tuple[str, ...]:
    names = tuple(given) if is_sequence(given) else (given,)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a name or a list of names, not {given!r:.60}")
    return tuple(dict.fromkeys(names))


def checked_shape(shape: Any) -> tuple[int | None, ...]:
    if not is_sequence(shape):
        raise TypeError(f"an input's shape must be a tuple of sizes, not {shape!r:.60}")
    return tuple(None if size is None else whole("each size in a shape", size, 0) for size in shape)
