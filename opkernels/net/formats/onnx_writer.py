"""This module writes a graph as an ONNX file."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import opkernels
from opkernels._core.files import replacing
from opkernels.net import branches
from opkernels.net.formats import metadata
from opkernels.net.graph import OPSET, Graph, Node
from opkernels.net.lowering import default_inputs, lowered
from opkernels.net.node_proto import node_proto

IR_VERSION = 9
MAX_INLINE = (2 << 30) - (16 << 20)  # bytes of weights; protobuf stops at 2 GiB
MIN_EXTERNAL = 1024  # bytes; smaller constants may be shapes, which readers want inline


def write(graph: Graph, path: Path) -> None:
    """Write `graph` to `path`. Weights too large for one file go beside it, in NAME.data."""
    optional = {name: given for name, given in graph.defaults.items() if name in graph.constants}
    inputs = [_value(name, x.dtype, x.shape) for name, x in {**graph.inputs, **optional}.items()]
    nodes = [node_proto(part) for node in graph.nodes for part in _portable(node)]
    body = helper.make_graph(nodes, graph.name, inputs, _outputs(graph))
    model = helper.make_model(
        body, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="opkernels", producer_version=opkernels.__version__,
    )  # fmt: skip
    helper.set_model_props(model, {**graph.metadata, metadata.KEY: metadata.to_json(graph)})
    data_path = path.with_name(f"{path.name}.data")
    external = sum(array.nbytes for array in graph.constants.values()) > MAX_INLINE
    with (
        replacing(path) as file,
        replacing(data_path) if external else contextlib.nullcontext() as data,
    ):
        for name, array in graph.constants.items():
            tensor = numpy_helper.from_array(array, name)
            if data and array.nbytes >= MIN_EXTERNAL:
                onnx.external_data_helper.set_external_data(
                    tensor, data_path.name, data.tell(), array.nbytes
                )
                data.write(tensor.raw_data)
                tensor.ClearField("raw_data")
            model.graph.initializer.append(tensor)
        if not all(value.type.tensor_type.HasField("shape") for value in model.graph.output):
            model = onnx.shape_inference.infer_shapes(model)  # ONNX requires the outputs' ranks.
        for output in (value.type.tensor_type for value in model.graph.output):
            output.elem_type = output.elem_type or onnx.TensorProto.FLOAT
        file.write(model.SerializeToString())


def _portable(node: Node) -> list[Node]:
    """Return nodes that compute the same, and that other runtimes read as we do."""
    if node.op == "If":
        return [branches.rewritten(node, _portable)]
    if node.op == "GroupNormalization":
        return _as_instance_norm(node)
    return _without_ceil_mode(node)


def _as_instance_norm(node: Node) -> list[Node]:
    """Spell out a group norm, since this opset has no form with a scale for each channel."""
    (x, scale, bias), groups, nodes = node.inputs, node.attributes["num_groups"], list[Node]()

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{node.outputs[0]}/part{len(nodes)}"
        nodes.append(Node(op, name, inputs, (name,), attributes))
        return name

    def constant(*values: int) -> str:
        return add("Constant", value=np.array(values, np.int64))

    ones, zeros = (add("CastLike", constant(*[value] * groups), scale) for value in (1, 0))
    epsilon = node.attributes.get("epsilon", 1e-5)
    grouped = add("Reshape", x, constant(0, groups, -1))
    normal = add("InstanceNormalization", grouped, ones, zeros, epsilon=epsilon)
    by_scale = add("Concat", constant(0), add("Shape", scale), constant(-1), axis=0)
    rows = add("Reshape", normal, by_scale)
    scale, bias = (add("Unsqueeze", values, constant(1)) for values in (scale, bias))
    inputs = add("Add", add("Mul", rows, scale), bias), add("Shape", x)
    return [*nodes, Node("Reshape", node.name, inputs, node.outputs, {})]


def _without_ceil_mode(node: Node) -> list[Node]:
    """Replace a pooling's `ceil_mode` with extra padding where ONNX could infer the wrong shape.

    With `ceil_mode`, a last window that starts in the padding is dropped, but at this opset ONNX's
    shape inference counts that window.
    """
    given = dict(node.attributes)
    if not given.pop("ceil_mode", 0) or given.get("auto_pad", "NOTSET") != "NOTSET":
        return [node]
    rank = len(given["kernel_shape"])
    before, after = np.reshape(given.get("pads", (0, 0) * rank), (2, rank))
    most = np.subtract(given["kernel_shape"], 1) * given.get("dilations", 1)
    rounded = after + given.get("strides", 1) - 1
    if (rounded <= most).all():
        return [node]
    pads = np.concatenate([before, np.minimum(rounded, most)])
    if not given.pop("count_include_pad", 0):
        return [node._replace(attributes=given | {"pads": tuple(pads.tolist())})]
    # The average counts the original padding but not the extra, so a Pad node adds the original.
    zeros, (widths, padded) = (
        np.minimum(pads, [*before, *after]),
        (f"{node.outputs[0]}/{part}" for part in ("widths", "padded")),
    )
    return [
        Node("Constant", widths, (), (widths,), {"value": np.insert(zeros, [0, 0, rank, rank], 0)}),
        Node("Pad", padded, (*node.inputs, widths), (padded,), {}),
        node._replace(
            inputs=(padded,), attributes=given | {"pads": tuple((pads - zeros).tolist())}
        ),
    ]


def _outputs(graph: Graph) -> list[onnx.ValueInfoProto]:
    """Describe the outputs. A size is fixed if changing the inputs' free sizes leaves it alone."""
    floats = next(
        (given.dtype for given in graph.inputs.values() if "float" in given.dtype), "float32"
    )
    probes = []
    for batch, size in (1, 224), (2, 448):
        with contextlib.suppress(ValueError):
            if (inputs := default_inputs(graph, batch, size)) is not None:
                probes.append(lowered(graph, inputs).tensors)
    values, varying = [], {n for n in graph.defaults if "float" not in graph.defaults[n].dtype}
    for node in graph.nodes:  # Another branch or integer default may change any size.
        if node.op == "If" or not varying.isdisjoint(node.inputs):
            varying.update(filter(None, node.outputs))
    for name in graph.outputs:
        if not (found := [tensors[name] for tensors in probes]):  # ONNX's inference fills it in.
            values.append(helper.make_empty_tensor_value_info(name))
            continue
        dtype = floats if found[0].dtype.is_float else found[0].dtype.name
        sizes = zip(*(tensor.shape for tensor in found), strict=False)
        has_rank = len({len(tensor.shape) for tensor in found}) == 1
        shape = [n[0] if n == (n[0], n[0]) else None for n in sizes] if has_rank else None
        if shape and name in varying:
            shape = [None] * len(shape)
        values.append(_value(name, dtype, shape))
    return values


def _value(name: str, dtype: str, shape: Any) -> onnx.ValueInfoProto:
    sizes = shape and [
        f"{name}_{axis}" if size is None else size for axis, size in enumerate(shape)
    ]
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sizes
    )
