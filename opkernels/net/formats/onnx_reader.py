"""This module reads an ONNX file into a graph."""

from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from opkernels._core.errors import ModelError
from opkernels.net.formats import files, metadata, schema
from opkernels.net.formats.onnx_upgrade import Upgrade
from opkernels.net.formats.order import in_order
from opkernels.net.graph import Graph, Input, Node

OLDEST_OPSET = 7


def read(path: Path) -> Graph:
    with files.reading(path):
        try:
            return _graph(_model(path), path)
        except onnx.checker.ValidationError as error:
            raise ModelError(f"it is damaged: {error}") from error


def _model(path: Path) -> onnx.ModelProto:
    model = schema.decoded(onnx.ModelProto, path, files.Format.ONNX)
    if not (model.graph.output and model.opset_import):
        raise files.format_error(path, files.Format.ONNX, "it has no outputs or no opset")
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
    if (opset := opsets.get("ai.onnx", OLDEST_OPSET)) < OLDEST_OPSET:
        raise ModelError(f"it has opset {opset}, and the oldest that can be read is {OLDEST_OPSET}")
    body = model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in body.initializer}
    inputs = {value.name: _input(value) for value in body.input if value.name not in constants}
    nodes = in_order(list(map(_node, body.node)), {*constants, *inputs})
    upgrade = Upgrade(
        opset, constants, {*inputs, *(name for node in nodes for name in node.outputs)}
    )
    nodes = [new for node in nodes for new in upgrade(node)]
    outputs = tuple(value.name for value in body.output)
    known = {*constants, *inputs, *(name for node in nodes for name in node.outputs if name)}
    if absent := [name for name in outputs if name not in known]:
        raise ModelError(f"nothing makes its output {absent[0]!r}")
    graph = Graph(path.stem, inputs, outputs, tuple(nodes), constants)
    text = next((entry.value for entry in model.metadata_props if entry.key == metadata.KEY), None)
    return graph if text is None else metadata.apply_json(text, graph)


def _input(value: onnx.ValueInfoProto) -> Input:
    kind = value.type.tensor_type
    if not kind.elem_type:
        raise ModelError(f"its input {value.name} is not a tensor")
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
