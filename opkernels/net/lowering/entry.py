"""This module finds the integer inputs that are cast as they enter a model.

Devices compute only on floats. So such an input may be rearranged, but nothing else, before its
Cast.
"""

from collections.abc import Iterator

from opkernels._core.dtypes import FLOAT32, INT64, DType
from opkernels.net.graph import Graph, Node
from opkernels.net.lowering.arithmetic import ONNX_FLOAT_TYPES, ONNX_INT64
from opkernels.net.lowering.constants import SHAPE_OPS

_DATA_MOVEMENT_OPS = (
    "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Slice", "Gather",
    "Split",
)  # fmt: skip


def entry_dtypes(graph: Graph) -> dict[str, DType]:
    """Return the dtype that each such input takes on entry. A uint8 is converted by the device."""
    found = {}
    for name, node in _readers(graph):
        if graph.inputs[name].dtype != "uint8" and (dtype := _target(node)):
            found[name] = dtype
    return found


def misuses(graph: Graph, data: set[str]) -> Iterator[tuple[str, Node]]:
    """Yield each node that needs the integers of such an input among `data`, with their dtype."""
    entering, outputs = entry_dtypes(graph), set(graph.outputs)
    for name, node in _readers(graph):
        dtype = graph.inputs[name].dtype
        if name not in data or not (wanted := FLOAT32 if dtype == "uint8" else entering.get(name)):
            continue
        moves = node.op in _DATA_MOVEMENT_OPS and outputs.isdisjoint(node.outputs)
        if not moves and _target(node) != wanted != dtype:
            yield dtype, node


def _target(node: Node) -> DType | None:
    to = node.attributes.get("to") if node.op == "Cast" else None
    return FLOAT32 if to in ONNX_FLOAT_TYPES else INT64 if to == ONNX_INT64 else None


def _readers(graph: Graph) -> Iterator[tuple[str, Node]]:
    """Yield each node that reads an integer input's values, with the input's name."""
    origins = {
        name: name
        for name, given in graph.inputs.items()
        if given.dtype.startswith(("int", "uint", "bool"))
    }
    for node in graph.nodes if origins else ():
        if node.op not in SHAPE_OPS:
            yield from ((origins[x], node) for x in node.inputs if x in origins)
        if node.op in _DATA_MOVEMENT_OPS and node.inputs[0] in origins:
            origins.update(dict.fromkeys(filter(None, node.outputs), origins[node.inputs[0]]))
