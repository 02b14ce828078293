"""Small ONNX models, written in ONNX's text syntax."""

import numpy as np
import onnx.parser


def parsed(opset, signature, body, functions="", **constants):
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }} {functions}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items()
    )
    return model


def function(name, body, attributes=""):
    header = '<domain: "local", opset_import: ["" : 19, "local" : 1]>'
    return f"{header} {name} {attributes} (a) => (b) {{ {body} }} "
