"""Other libraries' convolutions, each at its best: weights packed, bias and ReLU fused.

A peer is a list of ways to run, of which the fastest counts. A way is a call, and a function that
gives what the call would as an NCHW tensor or array, with the bias and the activation applied.
"""

import importlib.util

import torch
from torch.nn import functional

import opkernels
from bench import cpu_runtimes


def exact(images, param):
    """The oracle: PyTorch in float64, on the device of `images`, an NCHW tensor."""
    if param.quant:
        (src_scale, src_zero), (scale, zero), (dst_scale, dst_zero) = vars(param.quant).values()
        x, weight, bias, settings = _operands(images.double() - src_zero, param)
        sums = functional.conv2d(x, weight.double() - zero, bias.double(), *settings).float()
        return ((sums * (src_scale * scale / dst_scale)).round() + dst_zero).clamp(0, 255).double()
    x, weight, bias, settings = _operands(images, param)
    return _activate(
        functional.conv2d(x.double(), weight.double(), bias.double(), *settings), param
    )


def on_cpu(images, param):
    """Those of the runtimes that are installed. For uint8, ONNX Runtime's QLinearConv."""
    if param.quant:
        return {"ONNX Runtime": cpu_runtimes.onnx_runtime(images.numpy(), param)}
    runtimes = {"ONNX Runtime": "onnx_runtime", "OpenVINO": "openvino", "ncnn": "ncnn"}
    return {"PyTorch": _pytorch(images, param)} | {
        name: getattr(cpu_runtimes, function)(images.numpy(), param)
        for name, function in runtimes.items()
        if importlib.util.find_spec(function.replace("_", ""))
    }


def _pytorch(images, param):
    torch.set_num_threads(opkernels.get_num_threads())
    x, weight, bias, (stride, padding, dilation, groups) = _operands(images, param)
    packed = torch.ops.mkldnn._reorder_convolution_weight(
        weight, padding, stride, dilation, groups, x.shape
    )

    def fused():
        return torch.ops.mkldnn._convolution_pointwise(
            x, packed, bias, padding, stride, dilation, groups, param.activation or "none", [], ""
        )

    def plain():  # not always oneDNN: small and 1×1 layers go to a GEMM
        return _activate(
            functional.conv2d(x, weight, bias, stride, padding, dilation, groups), param
        )

    return [(fused, fused), (plain, plain)]


def on_cuda(images, param):
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = (
        True,
        param.precision == "fast",
    )
    x, weight, bias, settings = _operands(images, param)

    def bare():  # spared the bias and the ReLU
        return functional.conv2d(x, weight, None, *settings)

    def fused():
        return torch.cudnn_convolution_relu(x, weight, bias, *settings)

    ways = [(bare, lambda: _activate(bare().double() + bias[:, None, None], param))]
    return {"cuDNN": ways + [(fused, fused)] * bool(param.activation)}


def _activate(y, param):
    return y.relu_() if param.activation else y


def _operands(images, param):
    """Channels last. Uneven padding is added beforehand, outside the time."""
    (top, bottom), (left, right) = param.padding
    x = functional.pad(images, (0, right - left, 0, bottom - top))
    weight, bias = (torch.tensor(a, device=x.device) for a in (param.weight, param.bias))
    x, weight = (t.contiguous(memory_format=torch.channels_last) for t in (x, weight))
    return x, weight, bias, (param.stride, (top, left), param.dilation, param.groups)
