"""This package reads a frozen TensorFlow GraphDef into a graph.

A node's first output has the node's name, and its other outputs are named NAME:n.
"""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

from opkernels._core.errors import ModelError
from opkernels._core.maps import TO_NCHW
from opkernels.net.formats import files, schema
from opkernels.net.formats.order import in_order
from opkernels.net.formats.tensorflow import shapes  # noqa: F401  # The import fills RULES.
from opkernels.net.formats.tensorflow.layers import PASS_THROUGH, RULES
from opkernels.net.formats.tensorflow.messages import DTYPES, Attributes, GraphDef, text
from opkernels.net.graph import Graph, Input, Node
from opkernels.net.limits import MAX_LAYERS, check_layer_count, check_limit

_FEEDS = ("Placeholder", "IteratorGetNext", "QueueDequeueV2", "QueueDequeueManyV2")
_NEVER_OUTPUTS = (
    "NoOp",
    "Assert",
    "Const",
    "Switch",
    "IteratorV2",
    "OneShotIterator",
    "FIFOQueueV2",
)


def read(path: files.Source, select: Callable[[Graph], Graph]) -> Graph:
    with files.reading(path):
        protos = schema.decoded(GraphDef, path, files.Format.GRAPH_DEF).node
        if not (protos and all(proto.name and proto.op for proto in protos)):
            raise files.format_error(path, files.Format.GRAPH_DEF, "it lacks nodes, or their names")
        source = _linked(protos, path.stem)
    optional = {node.name for node in source.nodes if node.op == "PlaceholderWithDefault"}
    source = select(source)
    pruned = optional.difference(source.inputs, (node.name for node in source.nodes))
    source = dataclasses.replace(source, defaults=dict.fromkeys(sorted(pruned), Input(None)))
    with files.reading(path):
        if variable := next(
            (n for n in source.nodes if n.op.startswith(("Variable", "VarHandle"))), None
        ):
            raise ModelError(f"it is not frozen: {variable.name} is a variable, with no value")
        return _with_ranks(RULES.translated(source))


def _linked(protos: Any, name: str) -> Graph:
    check_layer_count(len(protos))
    nodes = _with_outputs(list(map(_node, protos)))
    read = {tensor for node in nodes for tensor in node.inputs}
    read |= {text(name[1:]) for proto in protos for name in proto.input if name[:1] == b"^"}
    ends = {
        node.name
        for node in nodes
        if node.op not in _NEVER_OUTPUTS and read.isdisjoint(node.outputs)
    }
    flags: dict[str, bool] = {}
    nodes = list(_at_inference(in_order(nodes, ()), flags))
    fed = (node.name for node in nodes if node.op.startswith("Placeholder"))
    assumed = {name: flags[name] for name in fed if name in flags}
    inputs = dict(pair for node in nodes if node.op in _FEEDS for pair in _feed_inputs(node))
    nodes = [node for node in nodes if node.op not in _FEEDS]
    varying = {name for name, given in inputs.items() if given.dtype != "bool"}
    for node in nodes:
        if varying.intersection(node.inputs) or node.op not in RULES:
            varying.update(node.outputs)
    if not (
        outputs := tuple(x for n in nodes if n.name in ends for x in n.outputs if x in varying)
    ):
        outputs = tuple(node.name for node in nodes[-1:])
    if not outputs:
        raise ModelError("it computes nothing")
    return Graph(name, inputs, outputs, tuple(nodes), {}, assumed=assumed)


def _node(proto: Any) -> Node:
    """Convert a NodeDef, dropping its control inputs, which only order execution.

    A loop's back edge is cut so that the nodes can be sorted. The loop is refused later.
    """
    name, op = text(proto.name), text(proto.op)
    given = () if op == "NextIteration" else map(text, proto.input)
    inputs = tuple(x.removesuffix(":0") for x in given if not x.startswith("^"))
    if "" in inputs:
        raise ModelError(f"its node {name} has an input with no name")
    return Node(op, name, inputs, (name,), Attributes(proto))


def _with_outputs(nodes: list[Node]) -> list[Node]:
    """Give each node as many outputs as it declares or as other nodes read, whichever is more."""
    counts = collections.Counter[str]()
    for node in nodes:
        declared = node.attributes.get("num" if node.op == "Unpack" else "num_split", 1)
        counts[node.name] = max(counts[node.name], declared, 1 + (node.op == "Switch"))
        for producer, _, index in (x.rpartition(":") for x in node.inputs):
            if producer and index.isdecimal():
                counts[producer] = max(counts[producer], int(index) + 1)
    check_limit("its nodes' outputs number", counts.total(), 2 * MAX_LAYERS)
    return [
        node._replace(
            outputs=(node.name, *(f"{node.name}:{i}" for i in range(1, counts[node.name])))
        )
        for node in nodes
    ]


def _at_inference(nodes: list[Node], flags: dict[str, bool]) -> Iterator[Node]:
    """Yield the nodes, without the branches of tf.cond that inference does not take.

    A boolean placeholder counts as false. So does a placeholder with a default, if its name
    suggests a training flag. `flags` receives the value of each such boolean.
    """
    dead = set[str]()
    for node in nodes:
        live = tuple(x for x in node.inputs if x not in dead)
        if node.op == "Merge" and len(live) == 1:
            node = node._replace(op="Identity", inputs=live)
        elif live != node.inputs:
            dead.update(node.outputs)
            continue
        elif node.op == "Switch" and node.inputs[1] in flags:
            taken = node.outputs[flags[node.inputs[1]]]
            dead.update({*node.outputs} - {taken})
            node = Node("Identity", node.name, node.inputs[:1], (taken,), {})
        if DTYPES.get(node.attributes.get("dtype", 0)) == "bool" and not node.inputs:
            value = node.attributes.get("value")
            flags[node.name] = value is not None and any((*value.bool, *value.content))
        elif node.op in (*PASS_THROUGH, "Squeeze") and node.inputs[0] in flags:
            training = node.op == "PlaceholderWithDefault" and re.search(
                "(?i)train|phase", node.name
            )
            flags[node.outputs[0]] = flags[node.inputs[0]] and not training
        yield node


def _feed_inputs(node: Node) -> Iterator[tuple[str, Input]]:
    given = node.attributes
    listed = given.get("output_shapes") or given.get("_output_shapes") or ()
    types = given.get("output_types") or given.get("component_types") or [given.get("dtype", 1)]
    for i, name in enumerate(node.outputs):
        declared = (given.get("shape"), *listed[i : i + 1])
        # Old files write an unknown shape as a scalar's shape.
        dims = next((shape.dim for shape in declared if shape is not None and shape.dim), ())
        sizes = tuple(d.size if d.size > 0 else None for d in dims)
        dtype = DTYPES.get(types[min(i, len(types) - 1)], "object")
        yield name, Input(sizes or None, dtype.replace("float64", "float32"))


def _with_ranks(graph: Graph) -> Graph:
    """Infer the rank and the channels of a shapeless input from a convolution that reads it."""
    inputs = dict(graph.inputs)
    transposed = {
        n.outputs[0]: n.inputs[0] for n in graph.nodes if n.attributes.get("perm") == TO_NCHW
    }
    for node in graph.nodes:
        name = transposed.get(node.inputs[0], node.inputs[0])
        if node.op == "Conv" and name in inputs and inputs[name].shape is None:
            channels = graph.constants[node.inputs[1]].shape[1] * node.attributes["group"]
            channels_last = node.inputs[0] in transposed
            shape = (None, None, None, channels) if channels_last else (None, channels, None, None)
            inputs[name] = inputs[name]._replace(shape=shape)
    return dataclasses.replace(graph, inputs=inputs)
