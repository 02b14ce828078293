"""Convert a node to ONNX's protobuf form, for ONNX's evaluator and for saving files."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opkernels.net.branches import Branch
from opkernels.net.graph import Node


def node_proto(node: Node) -> onnx.NodeProto:
    inputs = node.inputs[:1] if node.op == "If" else node.inputs
    proto = helper.make_node(node.op, inputs, node.outputs, node.name)
    for name, value in node.attributes.items():
        if isinstance(value, Branch):
            outputs = list(map(helper.make_empty_tensor_value_info, value.outputs))
            value = helper.make_graph(list(map(node_proto, value.nodes)), name, [], outputs)
        plain = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        kind = onnx.AttributeProto.INTS if isinstance(value, tuple) and not value else None
        proto.attribute.append(helper.make_attribute(name, plain, attr_type=kind))
    return proto
