"""An ONNX file as a graph."""

import graphlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from opkernels.net.formats import notes
from opkernels.net.formats.onnx_upgrade import Upgrade
from opkernels.net.graph import Graph, Input, Node
from opkernels.runtime.errors import ModelError

OLDEST = 7
_LFS = b"version https://git-lfs"


def read(path: Path) -> Graph:
    try:
        return _graph(_model(path), path)
    except ModelError as error:
        raise ModelError(f"cannot read {path}: {error}") from error.__cause__
    except (ValueError, TypeError, LookupError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot read {path}: it is damaged: {error}") from error


def _model(path: Path) -> onnx.ModelProto:
    content = path.read_bytes()
    if content.startswith(_LFS):
        raise ModelError("it is a Git LFS pointer; fetch the model with git lfs pull")
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError as error:
        raise ModelError("it is no ONNX file, or is cut short") from error
    if not (model.graph.output and model.opset_import):
        raise ModelError("it is no ONNX file, or is cut short: it has no outputs or no opset")
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"its external data is missing or damaged: {error}") from error
    if model.functions:
        import onnx.inliner as inliner

        model = inliner.inline_local_functions(model)
    return model


def _graph(model: onnx.ModelProto, path: Path) -> Graph:
    opsets = {entry.domain or "ai.onnx": entry.version for entry in model.opset_import}
    if (opset := opsets.get("ai.onnx", OLDEST)) < OLDEST:
        raise ModelError(f"it has opset {opset}, and the oldest that can be read is {OLDEST}")
    body = model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in body.initializer}
    inputs = {value.name: _input(value) for value in body.input if value.name not in constants}
    nodes = _in_order(list(map(_node, body.node)), {*constants, *inputs})
    upgrade = Upgrade(
        opset, constants, {*inputs, *(name for node in nodes for name in node.outputs)}
    )
    nodes = [new for node in nodes for new in upgrade(node)]
    outputs = tuple(value.name for value in body.output)
    known = {*constants, *inputs, *(name for node in nodes for name in node.outputs if name)}
    if absent := [name for name in outputs if name not in known]:
        raise ModelError(f"nothing makes its output {absent[0]!r}")
    graph = Graph(path.stem, inputs, outputs, tuple(nodes), constants)
    text = next((entry.value for entry in model.metadata_props if entry.key == notes.KEY), None)
    return graph if text is None else notes.applied(text, graph)


def _input(value: onnx.ValueInfoProto) -> Input:
    kind = value.type.tensor_type
    if not kind.elem_type:
        raise ModelError(f"its input {value.name} is no tensor")
    sizes = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None
        for d in kind.shape.dim
    )
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type).name
    return Input(sizes if kind.HasField("shape") else None, dtype)


def _node(proto: onnx.NodeProto) -> Node:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
    attributes = {a.name: plain(helper.get_attribute_value(a)) for a in proto.attribute}
    return Node(
        op, proto.name or proto.output[0], tuple(proto.input), tuple(proto.output), attributes
    )


def _in_order(nodes: list[Node], given: Collection[str]) -> list[Node]:
    """The file's own order, if every node follows its inputs there."""
    makers = {name: i for i, node in enumerate(nodes) for name in node.outputs if name}
    if len(makers) < sum(map(bool, (name for node in nodes for name in node.outputs))):
        raise ModelError("two of its nodes have an output of the same name")
    needs = {}
    for i, node in enumerate(nodes):
        if absent := [
            name for name in node.inputs if name and name not in makers and name not in given
        ]:
            raise ModelError(f"nothing makes {absent[0]!r}, which {node.op} {node.name} reads")
        needs[i] = {makers[name] for name in node.inputs if name in makers}
    if all(earlier < i for i in needs for earlier in needs[i]):
        return nodes
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise ModelError(
            f"its nodes form a cycle, through {nodes[error.args[1][0]].name}"
        ) from None
