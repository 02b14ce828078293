"""This package reads a TFLite file into a graph. A quantised model becomes ONNX's QDQ form.

Operators have no names in the file, so each layer is named after its first output.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

from opkernels._core.errors import ModelError
from opkernels.net.formats import files
from opkernels.net.formats.order import in_order
from opkernels.net.formats.tflite import (
    arithmetic,  # noqa: F401  # The import fills RULES.
    attachments,
    layers,  # noqa: F401  # The import fills RULES.
    schema,
    shapes,  # noqa: F401  # The import fills RULES.
    tensors,
)
from opkernels.net.formats.tflite.operands import RULES
from opkernels.net.formats.tflite.tables import Fields
from opkernels.net.formats.tflite.tensors import Tensor
from opkernels.net.graph import Graph, Input, Node

_OMITTED = -1  # the index of an optional input that is not given


def read(path: files.Source, select: Callable[[Graph], Graph]) -> Graph:
    with files.reading(path):
        content = files.content(path)
        main, buffers = schema.decoded(content, path)
        known = tensors.described(_indices(main), main["tensors"], buffers, content)
        source = dataclasses.replace(_linked(main, known, path.stem), **attachments.read(content))
    source = select(source)
    with files.reading(path):
        by_name = {tensor.name: tensor for tensor in known.values()}
        inputs = {name: _input(by_name[name], given) for name, given in source.inputs.items()}
        return RULES.translated(dataclasses.replace(source, inputs=inputs))


def _indices(main: Fields) -> Iterator[int]:
    """Yield the tensors in use, starting with those whose names matter most."""
    yield from (*main["inputs"], *main["outputs"])
    for operator in main["operators"]:
        yield from (i for i in operator["inputs"] if i != _OMITTED)
        yield from operator["outputs"]


def _linked(main: Fields, known: Mapping[int, Tensor], name: str) -> Graph:
    inputs = {known[i].name: known[i].as_input() for i in main["inputs"]}
    # An operator without outputs only changes variables, and whatever reads those is refused.
    nodes = [_node(operator, known) for operator in main["operators"] if operator["outputs"]]
    made = {output for node in nodes for output in node.outputs}
    if both := sorted(made.intersection(inputs)):
        raise ModelError(f"its input {both[0]} is also the output of a layer")
    stored = [*_stored(x for x in known.values() if x.name not in made and x.name not in inputs)]
    if not (outputs := tuple(known[i].name for i in main["outputs"])):
        raise ModelError("it computes nothing")
    if absent := sorted(set(outputs).difference(made, inputs, (node.name for node in stored))):
        raise ModelError(f"nothing makes its output {absent[0]!r}")
    return Graph(name, inputs, outputs, tuple(in_order(stored + nodes, inputs)), {})


def _node(operator: Fields, known: Mapping[int, Tensor]) -> Node:
    """Convert an operator. In those that we read, only the last inputs are optional."""
    op, indices = operator["op"], list(operator["inputs"])
    while indices[-1:] == [_OMITTED]:
        indices.pop()
    outputs = [known[i] for i in operator["outputs"]]
    if _OMITTED in indices and op in RULES:
        raise ModelError(f"{op} layer {outputs[0].name} lacks input {indices.index(_OMITTED)}")
    inputs = [known[i] for i in indices if i != _OMITTED]
    reads, writes = (tuple(tensor.name for tensor in side) for side in (inputs, outputs))
    attributes = operator["options"] | {"inputs": inputs, "outputs": outputs}
    return Node(op, writes[0], reads, writes, attributes)


def _stored(candidates: Iterable[Tensor]) -> Iterator[Node]:
    """Yield a layer for each constant. One that we cannot read is refused unless it is pruned."""
    for tensor in candidates:
        if tensor.lacking or tensor.data or 0 in tensor.shape:
            op = tensor.lacking or "constant"
            yield Node(op, tensor.name, (), (tensor.name,), {"tensor": tensor})


def _input(tensor: Tensor, given: Input) -> Input:
    """Describe an input. If the graph was cut there, only the file knows its type and shape."""
    tensor.check_activation()
    return tensor.as_input() if given.shape is None else Input(given.shape, tensor.dtype)
