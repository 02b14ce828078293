"""This package reads a Torch7 network into a graph.

A module is named by its path through the containers, such as "2.1.3", counted from 1.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opkernels._core.errors import ModelError
from opkernels.net.formats import files
from opkernels.net.formats.torch7 import shapes  # noqa: F401  # The import fills RULES.
from opkernels.net.formats.torch7.layers import CONVOLUTIONS, RULES
from opkernels.net.formats.torch7.objects import OBJECT, TABLE, Reader, Table
from opkernels.net.graph import Graph, Input, Node
from opkernels.net.limits import MAX_LAYERS, MAX_NESTING, check_layer_count, check_limit

_Flow = str | tuple[Any, ...]  # what modules pass on: a tensor's name, or a table of flows
_PACKAGES = ("nn", "cudnn", "inn")
_WRAPPERS = ("DataParallelTable", "DataParallel", "Inception", "Decorator", "DontCast")
_PASS_THROUGH = ("Identity", "Copy", "Contiguous", "TotalVariation")


def read(path: files.Source, select: Callable[[Graph], Graph]) -> Graph:
    with files.reading(path):
        content = files.content(path, sys.maxsize)
        if int.from_bytes(content[:4], "little") not in (TABLE, OBJECT):
            raise files.format_error(path, files.Format.TORCH7)
        source = _Flattener().graph(path.stem, _network(Reader(content).value()))
    source = select(source)
    with files.reading(path):
        return RULES.translated(source)


def _network(saved: Any) -> Table:
    """Find the network, which a checkpoint keeps in a table beside its options and criterion."""
    if isinstance(saved, Table) and not saved.kind:
        modules = {k: v for k, v in saved.fields.items() if isinstance(v, Table) and v.kind}
        found = [modules[key] for key in ("model", "net") if key in modules]
        found = found or [module for module in modules.values() if "modules" in module.fields]
        saved = found[0] if len(found) == 1 else saved
    if not (isinstance(saved, Table) and saved.kind):
        held = "a table with no single network" if isinstance(saved, Table) else "only a tensor"
        raise ModelError(f"it holds {held}")
    return saved


class _Flattener:
    """A flattener turns nested modules into a list of nodes.

    Most containers only route tensors, so they survive only in the paths that name the nodes.
    """

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._ancestors: list[Table] = []
        self._visited = 0
        self._poolings: dict[int, str] = {}  # node names, by the id of a module or of its indices

    def graph(self, name: str, network: Table) -> Graph:
        ends = _tensors(self._apply(network, "", "input"))
        names = ["output"] if len(ends) == 1 else [f"output{i + 1}" for i in range(len(ends))]
        aliases = (
            Node("Identity", n, (end,), (n,), {}) for n, end in zip(names, ends, strict=True)
        )
        if not names:
            raise ModelError("its network has no output")
        return Graph(name, {"input": self._input()}, tuple(names), (*self._nodes, *aliases), {})

    def _input(self) -> Input:
        """Guess the input's shape, which the file does not store.

        The input is a batch of images, unless a Linear or a 1-D BatchNormalization reads it.
        """
        shape: tuple[int | None, ...] = (None,) * 4
        for node in (node for node in self._nodes if node.inputs == ("input",)):
            if node.op == "Linear" or node.op == "BatchNormalization":
                weight = node.attributes.get("weight")
                shape = (None, weight.shape[-1] if isinstance(weight, np.ndarray) else None)
            elif node.op in CONVOLUTIONS and isinstance(
                n := node.attributes.get("nInputPlane"), int
            ):
                shape = (None, n, None, None)
        return Input(shape)

    def _apply(self, module: Any, path: str, flow: _Flow) -> _Flow:
        if not (isinstance(module, Table) and module.kind):
            raise ModelError(f"its entry {path} is not a module")
        if module in self._ancestors:
            raise ModelError(f"its modules form a cycle: {module.kind} {path} contains itself")
        self._visited += 1
        check_layer_count(self._visited)
        self._ancestors.append(module)
        check_limit("its nesting reaches a depth of", len(self._ancestors), MAX_NESTING)
        package, _, kind = module.kind.partition(".")
        result = self._route(kind if package in _PACKAGES else module.kind, module, path, flow)
        self._ancestors.pop()
        return result

    def _route(self, kind: str, module: Table, path: str, flow: _Flow) -> _Flow:
        fields, name = module.fields, path or "network"
        inner = fields["modules"].items() if isinstance(fields.get("modules"), Table) else []
        parts = [(part, f"{path}.{i + 1}".lstrip(".")) for i, part in enumerate(inner)]
        if kind in _WRAPPERS:
            return self._apply(inner[0] if inner else fields.get("module"), path, flow)
        if kind in ("Sequential", "SpatialLPPooling"):
            for part in parts:
                flow = self._apply(*part, flow)
            return self._add("Identity", name, flow, {}) if path and isinstance(flow, str) else flow
        if kind in ("ConcatTable", "Concat", "DepthConcat"):
            table = tuple(self._apply(*part, flow) for part in parts)
            return table if kind == "ConcatTable" else self._add(kind, name, table, fields)
        if kind in ("ParallelTable", "SelectTable", "FlattenTable") and isinstance(flow, str):
            raise ModelError(f"its {kind} {path} gets a tensor, and needs a table")
        if kind == "ParallelTable":
            return tuple(self._apply(*part, x) for part, x in zip(parts, flow, strict=True))
        if kind == "SelectTable":
            return flow[fields["index"] - (fields["index"] > 0)]
        if kind == "FlattenTable":
            return _tensors(flow)
        if kind in _PASS_THROUGH:
            return self._add("Identity", name, flow, {}) if isinstance(flow, str) else flow
        if kind == "SpatialMaxPooling":
            self._poolings |= {id(key): name for key in (module, fields.get("indices", module))}
        elif kind == "SpatialMaxUnpooling":
            keys = (id(fields[key]) for key in ("pooling", "indices") if key in fields)
            if not (pooled := next(filter(None, map(self._poolings.get, keys)), None)):
                raise ModelError(f"its {kind} {path} has no SpatialMaxPooling before it")
            flow = (flow, pooled)
        return self._add(kind, name, flow, {**fields, "class": module.kind})

    def _add(self, kind: str, name: str, flow: _Flow, fields: dict[Any, Any]) -> str:
        self._visited += len(inputs := _tensors(flow)) // 8
        self._nodes.append(Node(kind, name, inputs, (name,), fields))
        return name


def _tensors(flow: _Flow) -> tuple[str, ...]:
    def walk(flow: _Flow) -> Iterator[_Flow]:
        yield flow
        for item in () if isinstance(flow, str) else flow:
            yield from walk(item)

    met = list(itertools.islice(walk(flow), MAX_LAYERS + 1))
    check_limit("the number of items in one of its tables reaches", len(met), MAX_LAYERS)
    return tuple(item for item in met if isinstance(item, str))
