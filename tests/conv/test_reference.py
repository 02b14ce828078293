"""The reference against outside oracles."""

import cv2
import hypothesis
import numpy as np
import onnxruntime
import scipy.signal
from onnx import TensorProto, helper, numpy_helper

from opkernels import conv2d, conv_gemm, testing
from opkernels._core import activations

(REFERENCE,) = testing.kernels("reference", "conv")


def test_against_scipy(rng):
    x, w = rng.standard_normal((3, 11, 14)), rng.standard_normal((2, 3, 4, 5))
    expected = [scipy.signal.correlate(x, filters, "valid", "direct")[0] for filters in w]
    np.testing.assert_allclose(
        conv2d.op(x[None], conv2d.Param(w), "reference")[0], expected, atol=1e-13
    )


def test_against_opencv(rng):
    x, w = rng.standard_normal((11, 14)), rng.standard_normal((5, 3))
    y = conv2d.op(x[None, None], conv2d.Param(w[None, None], padding="same"), "reference")
    np.testing.assert_allclose(
        y[0, 0], cv2.filter2D(x, -1, w, borderType=cv2.BORDER_CONSTANT), atol=1e-13
    )


def onnx_runtime(x, param, residual, **padding):
    constants = {"w": param.weight, "low": 0, "high": 6, "r": residual, "b": param.bias}
    constants["slope"] = (
        None if param.slope is None else param.slope[:, *[None] * len(param.stride)]
    )
    constants = {name: np.asarray(v, np.float32) for name, v in constants.items() if v is not None}
    last = {
        None: ["Identity"],
        "relu": ["Relu"],
        "relu6": ["Clip", "low", "high"],
        "leaky_relu": ["PRelu", "slope"],
    }
    activation, *more = last[param.activation]
    ending = [
        helper.make_node("Add", ["sums", "r"], ["total"]),
        helper.make_node(activation, ["total", *more], ["y"]),
    ]
    if param.residual_last:
        ending = [
            helper.make_node(activation, ["sums", *more], ["active"]),
            helper.make_node("Add", ["active", "r"], ["y"]),
        ]
    nodes = [
        helper.make_node(
            "Conv", ["x", "w"] + ["b"] * ("b" in constants), ["sums"], strides=param.stride,
            dilations=param.dilation, group=param.groups, **padding,
        ),
        *ending,
    ]  # fmt: skip
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"]
    graph = helper.make_graph(
        nodes, "conv", *ends, [numpy_helper.from_array(v, n) for n, v in constants.items()]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return session.run(None, {"x": np.ascontiguousarray(x)})[0]


def is_one_float_layer(case):
    p = case.param
    fused = p.prologue or p.expansion or p.means or p.planar_source
    return not (fused or p.quant) and p.activation in activations.BASIC


@hypothesis.settings(max_examples=150)
@hypothesis.given(testing.cases(REFERENCE, "reference").filter(is_one_float_layer))
def test_every_setting_against_onnx_runtime(case):
    rng, param = np.random.default_rng(case.seed), case.param
    x, residual = (
        rng.standard_normal(shape, np.float32) for shape in (case.shape, case.problem.dst.shape)
    )
    x_first, added = (np.moveaxis(a, param.layout.index("C"), 1) for a in (x, residual))
    padding = np.array(param.padding)
    if param.padding_mode != "zeros":
        mode = {"replicate": "edge", "circular": "wrap"}.get(param.padding_mode, param.padding_mode)
        x_first, padding = np.pad(x_first, [(0, 0), (0, 0), *padding], mode), 0 * padding
    expected = onnx_runtime(x_first, param, added, pads=padding.T.ravel().tolist())
    y = conv_gemm.op(x, param, "reference", residual=residual)
    np.testing.assert_allclose(np.moveaxis(y, param.layout.index("C"), 1), expected, atol=1e-4)


def test_same_padding_against_onnx_runtime(rng):
    for size, taps, stride in [(8, 3, 2), (9, 4, 1), (10, 2, 3), (7, 5, 4), (3, 6, 1)]:
        x = rng.standard_normal((1, 2, size, size + 1), np.float32)
        param = conv2d.Param(rng.standard_normal((3, 2, taps, taps)), padding="same", stride=stride)
        expected = onnx_runtime(x, param, 0, auto_pad="SAME_UPPER")
        np.testing.assert_allclose(conv2d.op(x, param, "reference"), expected, atol=1e-5)
