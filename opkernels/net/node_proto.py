"""Convert a node to ONNX's protobuf form, for ONNX's evaluator and for saving files."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opkernels.net.graph import Node


def node_proto(node: Node) -> onnx.NodeProto:
    proto = helper.make_node(node.op, node.inputs, node.outputs, node.name)
    for name, value in node.attributes.items():
        plain = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        kind = onnx.AttributeProto.INTS if isinstance(value, tuple) and not value else None
        proto.attribute.append(helper.make_attribute(name, plain, attr_type=kind))
    return proto
