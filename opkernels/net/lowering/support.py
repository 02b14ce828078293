"""Check whether a graph can run, and find which of its inputs are settings rather than data."""

import collections
from collections.abc import Iterable

from opkernels._core.errors import ModelError
from opkernels.net.graph import Graph, Node
from opkernels.net.lowering import constants, default_inputs, lowered
from opkernels.net.lowering.context import RULES

# A uint8 input is converted to float on entry, so only data movement may precede its Cast.
_DATA_MOVEMENT_OPS = (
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
    """Return the graph's settings: the inputs whose values lowering needs on the host.

    These serve as a layer's weights or determine a shape. A float input counts only if no node also
    reads it as data, so that data is never computed on the host.
    """
    needed, data = set[str](), set(graph.outputs)
    direct = set[str]()
    for node in reversed(graph.nodes):
        if node.op in constants.SHAPE_OPS:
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
    """Raise a ModelError if the graph cannot run. One error lists every missing operator."""
    settings = settings_of(graph)
    data, missing = set(graph.inputs) - settings, []
    read = {*graph.outputs, *(name for node in graph.nodes for name in node.inputs if name)}
    uint8_tensors = {name for name, given in graph.inputs.items() if given.dtype == "uint8"}
    for node in graph.nodes:
        if feature := _missing_feature(node, data, read):
            missing.append((feature, node.name))
        elif uint8_tensors.intersection(node.inputs) and node.op not in (
            "Cast",
            *constants.SHAPE_OPS,
        ):
            uint8_tensors.update(node.outputs)
            if node.op not in _DATA_MOVEMENT_OPS or set(node.outputs) & set(graph.outputs):
                missing.append((f"{node.op} of uint8", node.name))
        if node.op not in constants.SHAPE_OPS and data.intersection(node.inputs):
            data.update(filter(None, node.outputs))
    refuse(missing)
    if not settings and (inputs := default_inputs(graph)) is not None:
        try:
            lowered(graph, inputs).program(graph.outputs)
        except ValueError as error:
            free = any(None in (given.shape or ()) for given in graph.inputs.values())
            if isinstance(error, ModelError) or not free:  # Another batch size may still work.
                raise ModelError(str(error)) from error


def refuse(lacking: Iterable[tuple[str, str]]) -> None:
    """Raise a ModelError if `lacking` has any (missing feature, layer name) pairs."""
    missing = collections.defaultdict(list)
    for feature, name in lacking:
        missing[feature].append(name)
    if missing:
        listed = (
            f"{feature} ({names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)})"
            for feature, names in sorted(missing.items())
        )
        raise ModelError(f"it needs operators that opkernels lacks: {'; '.join(listed)}")


def _missing_feature(node: Node, data: set[str], read: set[str]) -> str | None:
    if node.op in constants.SHAPE_OPS:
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
