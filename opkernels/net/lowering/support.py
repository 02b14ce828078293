"""Check whether a graph can run, and find which of its inputs are settings rather than data."""

import collections
import math
from collections.abc import Iterable

from opkernels._core.errors import ModelError
from opkernels.net import branches
from opkernels.net.graph import Graph, Input, Node, Segment
from opkernels.net.limits import MAX_AXES, Budget
from opkernels.net.lowering import constants, default_inputs, lowered, segments
from opkernels.net.lowering.context import RULES, ShapeError


def settings_of(graph: Graph) -> set[str]:
    """Return the graph's settings: the inputs whose values lowering needs on the host.

    These serve as a layer's weights or determine a shape. A float input counts only if no node also
    reads it as data, so that data is never computed on the host. The exceptions are an input with a
    default, and a few numbers that only go into settings, such as scales. A matrix or a map of
    integers that a node also reads as data is data too.
    """
    if isinstance(graph, Segment):
        return set(graph.settings)
    needed, data = set[str](), set(graph.outputs)
    direct, live = set[str](), set(graph.outputs)
    for node in reversed(list(branches.flattened(graph.nodes))):
        if node.op in constants.SHAPE_OPS:
            continue
        sizes = segments.SIZE_INPUTS.get(node.op, (0 if node.op == "If" else None,))
        count = RULES[node.op].data if node.op in RULES else sizes[0]
        operands = node.inputs[:3:2] if node.op == "ConvInteger" else node.inputs[:count]
        direct.update(
            set(node.inputs).difference(operands), node.inputs[len(node.inputs[:count]) :]
        )
        data.update(operands)
        if any(name in needed or name in direct for name in node.outputs if name):
            needed.update(node.inputs)
        if not live.isdisjoint(filter(None, node.outputs)):
            live.update(operands)
    needed |= direct
    return {
        name
        for name, given in graph.inputs.items()
        if (name in direct and name not in data)
        or (name in needed and name in graph.defaults)
        or (
            name in needed
            and given.dtype.startswith(("int", "uint8"))
            and (name not in live or len(given.shape or ()) < 2)
        )
        or (name in needed and name not in live and _is_short_vector(given))
    }


def _is_short_vector(given: Input) -> bool:
    shape = given.shape
    return shape is not None and len(shape) < 2 and math.prod(n or 1 for n in shape) <= MAX_AXES


def check(graph: Graph) -> None:
    """Raise a ModelError if the graph cannot run. One error lists every missing operator."""
    settings = settings_of(graph)
    cut = segments.cut(graph, settings)
    data, missing = {*graph.inputs, *(cut.items if cut else ())} - settings, []
    read = {*graph.outputs, *(name for node in graph.nodes for name in node.inputs if name)}
    for name, given in graph.inputs.items():
        if given.dtype == "object":
            raise ModelError(f"its input {name} is not a tensor of numbers")
    for node in cut.nodes if cut else graph.nodes:
        if feature := _missing_feature(node, data, read):  # A branch is checked if it is taken.
            missing.append((feature, node.name))
        for part in branches.flattened([node]):
            if part.op not in constants.SHAPE_OPS and data.intersection(part.inputs):
                data.update(filter(None, part.outputs))
    refuse(missing)
    if settings or (inputs := default_inputs(graph)) is None:
        constants.folded(graph)  # Whatever does not depend on a shape is checked now.
        return
    first = cut.segments[0] if cut else graph
    try:
        budget = Budget(graph.constants.values(), declared=True)
        lowered(first, inputs, budget=budget).program(first.outputs)
    except ShapeError:
        if not any(None in (given.shape or ()) for given in graph.inputs.values()):
            raise  # Otherwise another batch size may still work.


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
    if node.op == "If":
        return "If with a condition that depends on the data" if node.inputs[0] in data else None
    if data.isdisjoint(node.inputs) and not constants.can_evaluate(node.op):
        return f"{node.op} of constants" if node.op in RULES else node.op
    if node.op not in RULES:
        return None if data.isdisjoint(node.inputs) else node.op
    if data.intersection(node.inputs[len(node.inputs[: RULES[node.op].data]) :]):
        return f"{node.op} with weights or settings that depend on the data"
    if (axes := len(node.attributes.get("kernel_shape", (0, 0)))) not in (1, 2, 3):
        return f"{axes}-D {node.op}"
    if node.op in ("Dropout", "BatchNormalization") and read.intersection(node.outputs[1:]):
        return f"{node.op} for training"
    return None
