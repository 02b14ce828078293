"""Whether a graph can run, and which of its inputs are settings and not data."""

import collections
from collections.abc import Iterable

from opkernels._core.errors import ModelError
from opkernels.net.graph import Graph, Node
from opkernels.net.lowering import constants, lowered, usual_inputs
from opkernels.net.lowering.context import RULES

# Bytes become floats on the way in, so only these may come before their Cast.
_MOVE_BYTES = (
    "Transpose",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Identity",
    "Slice",
    "Gather",
)


def settings_of(graph: Graph) -> set[str]:
    """The inputs that a layer needs on the host: as its weights, or on the way to a shape.

    Floats count only where nothing else reads them, so no data is ever computed on the host.
    """
    needed, data = set[str](), set(graph.outputs)
    direct = set[str]()
    for node in reversed(graph.nodes):
        if node.op in constants.OF_SHAPES:
            continue
        count = RULES[node.op].data if node.op in RULES else None
        direct.update(node.inputs[len(node.inputs[:count]) :])
        data.update(node.inputs[:count])
        if (needed | direct).intersection(filter(None, node.outputs)):
            needed.update(node.inputs)
    return {
        name
        for name, given in graph.inputs.items()
        if (name in direct and name not in data)
        or (name in needed | direct and given.dtype.startswith("int"))
    }


def check(graph: Graph) -> None:
    """Raise one ModelError that lists every operator that is missing."""
    settings = settings_of(graph)
    data, missing = set(graph.inputs) - settings, []
    read = {*graph.outputs, *(name for node in graph.nodes for name in node.inputs if name)}
    raw = {name for name, given in graph.inputs.items() if given.dtype == "uint8"}
    for node in graph.nodes:
        if lack := _lack(node, data, read):
            missing.append((lack, node.name))
        elif raw.intersection(node.inputs) and node.op not in ("Cast", *constants.OF_SHAPES):
            raw.update(node.outputs)
            if node.op not in _MOVE_BYTES or set(node.outputs) & set(graph.outputs):
                missing.append((f"{node.op} of uint8", node.name))
        if node.op not in constants.OF_SHAPES and data.intersection(node.inputs):
            data.update(filter(None, node.outputs))
    refuse(missing)
    if not settings and (inputs := usual_inputs(graph)) is not None:
        try:
            lowered(graph, inputs).program(graph.outputs)
        except ValueError as error:
            free = any(None in (given.shape or ()) for given in graph.inputs.values())
            if isinstance(error, ModelError) or not free:  # another batch may yet do
                raise ModelError(str(error)) from error


def refuse(lacking: Iterable[tuple[str, str]]) -> None:
    """Of each layer that cannot run, what it needs and its name."""
    missing = collections.defaultdict(list)
    for lack, name in lacking:
        missing[lack].append(name)
    if missing:
        listed = (
            f"{lack} ({names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)})"
            for lack, names in sorted(missing.items())
        )
        raise ModelError(f"it needs operators that opkernels lacks: {'; '.join(listed)}")


def _lack(node: Node, data: set[str], read: set[str]) -> str | None:
    if node.op in constants.OF_SHAPES:
        return None
    if node.op not in RULES:
        return None if data.isdisjoint(node.inputs) and constants.can_evaluate(node.op) else node.op
    if data.intersection(node.inputs[len(node.inputs[: RULES[node.op].data]) :]):
        return f"{node.op} with weights or settings that depend on the data"
    if (axes := len(node.attributes.get("kernel_shape", (0, 0)))) != 2:
        return f"{axes}-D {node.op}"
    if node.op in ("Dropout", "BatchNormalization") and read.intersection(node.outputs[1:]):
        return f"{node.op} for training"
    return None
