"""Other libraries' convolutions, each at its best: weights packed, bias and ReLU fused.

A peer is a list of ways to run, of which the fastest counts. A way is a call, and a function that
gives what the call would as a float64 NCHW tensor with the bias and ReLU applied.
"""

import numpy as np
import torch
from torch.nn import functional

import opkernels


def exact(images, param):
    """The oracle: PyTorch in float64, on the device of `images`, an NCHW tensor."""
    x, weight, bias, settings = _operands(images, param)
    return functional.conv2d(x.double(), weight.double(), bias.double(), *settings).relu()


def on_cpu(images, param):
    torch.set_num_threads(opkernels.get_num_threads())
    x, weight, bias, (stride, padding, dilation, groups) = _operands(images, param)
    packed = torch.ops.mkldnn._reorder_convolution_weight(
        weight, padding, stride, dilation, groups, x.shape
    )

    def fused():
        return torch.ops.mkldnn._convolution_pointwise(
            x, packed, bias, padding, stride, dilation, groups, "relu", [], ""
        )

    def plain():  # not always oneDNN: small and 1×1 layers go to a GEMM
        return functional.conv2d(x, weight, bias, stride, padding, dilation, groups).relu_()

    return {
        "PyTorch": [(fused, fused), (plain, plain)],
        "ONNX Runtime": [_onnx_runtime(images, param)],
    }


def on_cuda(images, param):
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    x, weight, bias, settings = _operands(images, param)

    def bare():  # spared the bias and the ReLU
        return functional.conv2d(x, weight, None, *settings)

    def fused():
        return torch.cudnn_convolution_relu(x, weight, bias, *settings)

    return {
        "cuDNN": [(bare, lambda: (bare().double() + bias[:, None, None]).relu()), (fused, fused)]
    }


def _operands(images, param):
    """Channels last. Uneven padding is added beforehand, outside the time."""
    (top, bottom), (left, right) = param.padding
    x = functional.pad(images, (0, right - left, 0, bottom - top))
    weight, bias = (torch.tensor(a, device=x.device) for a in (param.weight, param.bias))
    x, weight = (t.contiguous(memory_format=torch.channels_last) for t in (x, weight))
    return x, weight, bias, (param.stride, (top, left), param.dilation, param.groups)


def _onnx_runtime(images, param):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    (top, bottom), (left, right) = param.padding
    conv = helper.make_node(
        "Conv", ["x", "w", "b"], ["sums"], strides=param.stride, dilations=param.dilation,
        pads=(top, left, bottom, right), group=param.groups,
    )  # fmt: skip
    graph = helper.make_graph(
        [conv, helper.make_node("Relu", ["sums"], ["y"])],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, tuple(images.shape))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(param.weight, "w"), numpy_helper.from_array(param.bias, "b")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = opkernels.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    feed = {"x": np.ascontiguousarray(images.numpy())}

    def run():
        return session.run(None, feed)[0]

    return run, lambda: torch.from_numpy(run())
