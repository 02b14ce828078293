"""This module cuts a graph into segments, wherever the host must see a value of the data.

That is so where a size depends on the data: the number of NonZero's results, or a setting such as a
Slice's end. Within a segment, every shape follows from the inputs' shapes and settings. Each node
runs in the earliest segment that it can, so the first holds all of a detector but its last layers.
Nodes that depend only on constants and shapes are repeated in each segment that needs them.

A segment that follows run-time indices also gets an output that shows whether they were in range.
An If whose branches need any of this stands between segments, and its branch runs as a graph.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from opkernels.net import branches
from opkernels.net.graph import Graph, Input, Node, Segment
from opkernels.net.limits import check_limit
from opkernels.net.lowering.constants import SHAPE_OPS
from opkernels.net.lowering.context import blamed
from opkernels.net.lowering.indexing import FORMS

MAX_SEGMENTS = 128
# These inputs are a few numbers that the host needs. Unlike weights, they may come from the data.
SIZE_INPUTS: Mapping[str, tuple[int, ...]] = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Split", "Pad"), (1,)),
    "Slice": (1, 2, 3, 4),
    "Resize": (2, 3),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "NonMaxSuppression": (2, 3, 4),
}
COUNTING_OPS = ("NonZero", "NonMaxSuppression", "Compress")
_OWN = "opkernels."


class Cut(NamedTuple):
    nodes: tuple[Node, ...]  # those of all the segments
    segments: tuple[Segment, ...]  # An input that an earlier segment makes has no declared dtype.
    # These inputs are made by the host from the tensors that they map to.
    values: Mapping[str, str]  # a copy on the host
    items: Mapping[str, str]  # the items of a counted list
    choices: Mapping[str, Node]  # a result of an If
    # This maps the output of each opkernels.Bounds to the nodes whose indices it covers.
    bounds: Mapping[str, tuple[Node, ...]]


def cut(graph: Graph, settings: Collection[str]) -> Cut | None:
    """Return the graph's segments, or None if it can run as it is."""
    if isinstance(graph, Segment):
        return None
    cutter = _Cutter(graph, settings)
    for node in graph.nodes:
        cutter.add(node)
    return cutter.finish() if cutter.is_changed or cutter.checked else None


class _Cutter:
    def __init__(self, graph: Graph, settings: Collection[str]) -> None:
        self._graph, self._settings = graph, settings
        self._constants = dict(graph.constants)
        self._taken = {
            *graph.inputs,
            *graph.constants,
            *(y for n in graph.nodes for y in n.outputs),
        }
        self._data = {name for name in graph.inputs if name not in settings}
        self._levels: dict[str, int] = {}  # the first segment that can have each tensor
        self._nodes: list[Node] = []
        self._values: dict[str, str] = {}
        self._items: dict[str, str] = {}
        self._choices: dict[str, Node] = {}
        # Exporters repeat a mask's NonZero and its Transpose for each tensor that the mask selects.
        self._firsts: dict[Any, str] = {}
        self._same: dict[str, str] = {}
        self.checked: dict[int, list[Node]] = {}
        self.is_changed = False

    def add(self, node: Node) -> None:
        if node.op == "If":
            return self._add_if(node)
        inputs = [self._same.get(x, x) for x in node.inputs]
        for i in SIZE_INPUTS.get(node.op, ()):
            if i < len(inputs) and inputs[i] in self._data:
                inputs[i] = self._handed_over(inputs[i], "value", self._values)
        node = node._replace(inputs=tuple(inputs))
        if self._data.isdisjoint(inputs):
            self._append(node)
        elif node.op in ("NonZero", "Transpose") and self._repeats(node):
            self._append(
                Node("Identity", node.name, (self._same[node.outputs[0]],), node.outputs, {})
            )
        elif node.op == "Compress":
            self._add_compress(node)
        elif node.op in COUNTING_OPS:
            self._add_counting(node)
        else:
            self._append(node)
            if _follows_indices(node, self._data):
                self.checked.setdefault(self._level(node), []).append(node)

    def _add_if(self, node: Node) -> None:
        is_plain, data = node.inputs[0] not in self._data, self._data.intersection(node.inputs)
        for part in branches.flattened([node]):
            if part.op not in SHAPE_OPS and not data.isdisjoint(part.inputs):
                sizes = (x for i, x in enumerate(part.inputs) if i in SIZE_INPUTS.get(part.op, ()))
                counts = part.op in COUNTING_OPS or not data.isdisjoint(sizes)
                is_plain &= not (counts or _follows_indices(part, data))
                data.update(filter(None, part.outputs))
        self._nodes.append(node)
        results = list(filter(None, node.outputs))
        self._data.update(data.intersection(results) if is_plain else results)
        level = self._level(node) if is_plain else self._after(self._level(node))
        self._levels.update(dict.fromkeys(results, level))
        self._choices.update({} if is_plain else dict.fromkeys(results, node))

    def _repeats(self, node: Node) -> bool:
        key, result = (node.op, node.inputs, repr(node.attributes)), node.outputs[0]
        if (first := self._firsts.setdefault(key, result)) != result:
            self._same[result] = first
        return first != result

    def _add_counting(self, node: Node) -> None:
        """The node lists flat positions, which the next segment turns into coordinates."""
        counted, shape = (self._new(node.outputs[0], what) for what in ("list", "shape"))
        self._append(node._replace(op=_OWN + node.op, outputs=(counted,)))
        self._data.add(items := self._handed_over(counted, "items", self._items))
        axis = int(node.op == "NonMaxSuppression")
        self._append(Node("Shape", node.name, node.inputs[axis : axis + 1], (shape,), {}))
        self._append(
            Node(_OWN + "Unravel", node.name, (items, shape), node.outputs, {"axis": axis})
        )

    def _add_compress(self, node: Node) -> None:
        flat, found, indices, whole = (
            self._new(node.outputs[0], what) for what in ("flat", "found", "indices", "source")
        )
        self._constants[flat], self.is_changed = np.array([-1], np.int64), True
        source = node.inputs[:1] if "axis" in node.attributes else (whole,)
        self.add(Node("NonZero", node.name, node.inputs[1:], (found,), {}))
        self.add(Node("Reshape", node.name, (found, flat), (indices,), {}))
        self.add(Node("Reshape", node.name, (*node.inputs[:1], flat), (whole,), {}))
        self.add(node._replace(op="Gather", inputs=(*source, indices)))

    def _handed_over(self, source: str, what: str, table: dict[str, str]) -> str:
        name = self._new(source, what)
        table[name], self._levels[name] = source, self._after(self._levels.get(source, 0))
        return name

    def _after(self, level: int) -> int:
        self.is_changed = True
        what = "the sizes that it takes from the data in turn number"
        return check_limit(what, level + 1, MAX_SEGMENTS)

    def _new(self, stem: str, what: str) -> str:
        name, attempt = f"{stem}/{what}", len(self._taken)
        while name in self._taken:
            name, attempt = f"{stem}/{what}{attempt}", attempt + 1
        self._taken.add(name)
        return name

    def _level(self, node: Node) -> int:
        return max((self._levels.get(x, 0) for x in node.inputs), default=0)

    def _append(self, node: Node) -> None:
        self._nodes.append(node)
        self._levels.update(dict.fromkeys(filter(None, node.outputs), self._level(node)))
        if node.op not in SHAPE_OPS and not self._data.isdisjoint(node.inputs):
            self._data.update(filter(None, node.outputs))

    def finish(self) -> Cut:
        bounds = {}
        for nodes in self.checked.values():
            name, inputs = self._new("indices", "bounds"), (x for n in nodes for x in n.inputs[:2])
            bounds[name] = tuple(nodes)
            self._append(Node(_OWN + "Bounds", name, tuple(inputs), (name,), {"nodes": nodes}))
        segments = tuple(self._segments((*self._graph.outputs, *bounds)))[::-1]
        return Cut(tuple(self._nodes), segments, self._values, self._items, self._choices, bounds)

    def _segments(self, outputs: tuple[str, ...]) -> Iterator[Segment]:
        """Yield the segments from the last to the first, each with what the later ones need."""
        graph, sources = self._graph, {y: node.inputs for y, node in self._choices.items()}
        sources |= {y: (x,) for y, x in (self._values | self._items).items()}
        makers = {y: i for i, node in enumerate(self._nodes) for y in node.outputs if y}
        count = 1 + max(self._levels.get(y, 0) for y in outputs)
        wanted = [
            dict.fromkeys(y for y in outputs if self._levels.get(y, 0) == i) for i in range(count)
        ]

        @functools.cache
        def want(name: str) -> None:
            for source in sources.get(name, ()):
                want(source)
            if name in makers and name not in sources:
                wanted[self._levels[name]][name] = None

        for level in reversed(range(count)):
            numbers, seen, inputs = set[int](), {""}, dict[str, Input]()
            pending = list(wanted[level])
            while pending:
                if (name := pending.pop()) in seen:
                    continue
                seen.add(name)
                is_earlier = name in self._data and self._levels.get(name, 0) < level
                if name in sources or (name in makers and is_earlier):
                    inputs[name] = Input(None, "")
                    want(name)
                elif name in makers:
                    numbers.add(makers[name])
                    pending += self._nodes[makers[name]].inputs
            yield Segment(
                graph.name,
                {name: given for name, given in graph.inputs.items() if name in seen} | inputs,
                tuple(wanted[level]),
                tuple(self._nodes[i] for i in sorted(numbers)),
                {name: self._constants[name] for name in seen & self._constants.keys()},
                settings=frozenset(n for n in seen if n in self._settings or n in self._values),
                hands_over=count > 1,
            )


def _follows_indices(node: Node, data: set[str]) -> bool:
    return node.op in FORMS and not data.isdisjoint(node.inputs[1:2])


def branch(graph: Graph, node: Node, condition: np.ndarray) -> Graph:
    """Return the branch that an If of `graph` takes, as a graph with undeclared inputs."""
    with blamed(node, ()):
        nodes, results = branches.taken(node, condition)
    pairs = zip(results, node.outputs, strict=True)
    nodes += tuple(Node("Identity", node.name, (x,), (y,), {}) for x, y in pairs if y)
    constants = {name: graph.constants[name] for name in node.inputs if name in graph.constants}
    inputs = {name: Input(None, "") for name in node.inputs if name not in constants}
    return Graph(graph.name, inputs, tuple(filter(None, node.outputs)), nodes, constants).select()


def with_dtypes(segment: Graph, arrays: Mapping[str, Any]) -> Graph:
    """Return the segment with each undeclared input given the dtype of its array."""
    inputs = {
        name: given if given.dtype else Input(None, str(arrays[name].dtype))
        for name, given in segment.inputs.items()
    }
    return dataclasses.replace(segment, inputs=inputs)
