"""Run other libraries' convolutions at their best, with weights packed and bias and ReLU fused.

A peer is a list of variants, of which the fastest counts. A variant is a pair of functions: the
call to time, and one that returns that call's result for checking, as an NCHW tensor or array with
the bias and the activation applied.
"""

import importlib.util

import numpy as np
import torch
from torch.nn import functional

import opkernels
from bench import cpu_runtimes


def exact(images, param):
    """Compute the expected result with PyTorch in float64, on the device of the NCHW `images`."""
    if param.quant:
        (src_scale, src_zero), (scale, zero), (dst_scale, dst_zero) = _scales(param.quant)
        x, weight, bias, settings = _operands(images.double() - src_zero, param)
        acc = functional.conv2d(x, weight.double() - zero, bias.double(), *settings).float()
        return ((acc * (src_scale * scale / dst_scale)).round() + dst_zero).clamp(0, 255).double()
    x, weight, bias, settings = _operands(images, param)
    return _activate(
        functional.conv2d(x.double(), weight.double(), bias.double(), *settings), param
    )


def tensor(array, device):
    """Return a NumPy or CuPy array as a tensor. PyTorch does not know NumPy's bfloat16."""
    if str(array.dtype) == "bfloat16":
        return tensor(array.view(np.int16), device).view(torch.bfloat16)
    return torch.as_tensor(array.copy() if isinstance(array, np.ndarray) else array, device=device)


def on_cpu(images, param):
    """Return the installed CPU peers that take the dtype."""
    torch.set_num_threads(opkernels.get_num_threads())
    if param.quant:
        return {
            "PyTorch": _pytorch_quantised(images, param),
            "ONNX Runtime": cpu_runtimes.onnx_runtime(images.numpy(), param),
        }
    if images.dtype == torch.bfloat16:
        return {"PyTorch": _pytorch(images, param)}
    runtimes = {"ONNX Runtime": "onnx_runtime", "OpenVINO": "openvino", "ncnn": "ncnn"}
    return {"PyTorch": _pytorch(images, param)} | {
        name: getattr(cpu_runtimes, function)(images.numpy(), param)
        for name, function in runtimes.items()
        if importlib.util.find_spec(function.replace("_", ""))
    }


def _pytorch(images, param):
    x, weight, bias, (stride, padding, dilation, groups) = _operands(images, param)
    packed = torch.ops.mkldnn._reorder_convolution_weight(
        weight, padding, stride, dilation, groups, x.shape
    )

    def fused():
        return torch.ops.mkldnn._convolution_pointwise(
            x, packed, bias, padding, stride, dilation, groups, param.activation or "none", [], ""
        )

    def plain():  # PyTorch sends small and 1×1 layers to a GEMM instead of oneDNN.
        return _activate(
            functional.conv2d(x, weight, bias, stride, padding, dilation, groups), param
        )

    return [(fused, fused), (plain, plain)]


def _pytorch_quantised(images, param):
    """Call oneDNN as torch.compile does. It takes int8 weights, and the bias in real units."""
    (src_scale, src_zero), (scale, zero), dst = _scales(param.quant)
    x, weight, bias, settings = _operands(images, param, src_zero)
    weight, scales = (weight.int() - zero).to(torch.int8), torch.full(bias.shape, scale)
    packed = torch.ops.onednn.qconv_prepack(weight, scales, src_scale, src_zero, *settings, x.shape)
    operands = (
        x,
        src_scale,
        src_zero,
        packed,
        scales,
        torch.zeros_like(bias),
        bias * src_scale * scale,
    )

    def run():
        epilogue = *dst, None, param.activation or "none", [], ""
        return torch.ops.onednn.qconv2d_pointwise(*operands, *settings, *epilogue)

    return [(run, run)]


def on_cuda(images, param):
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = (
        True,
        param.precision == "fast",
    )
    x, weight, bias, settings = _operands(images, param)

    def bare():  # This variant's time excludes the bias and the ReLU.
        return functional.conv2d(x, weight, None, *settings)

    def fused():
        return torch.cudnn_convolution_relu(x, weight, bias, *settings)

    variants = [(bare, lambda: _activate(bare().double() + bias[:, None, None], param))]
    return {"cuDNN": variants + [(fused, fused)] * bool(param.activation)}


def _scales(quant):
    return quant.src, quant.weight, quant.dst


def _activate(y, param):
    return y.relu_() if param.activation else y


def _operands(images, param, zero=0):
    """Return channels-last operands. Asymmetric padding is applied here, so it is not timed."""
    (top, bottom), (left, right) = param.padding
    x = functional.pad(images, (0, right - left, 0, bottom - top), value=zero)
    weight, bias = (tensor(a, x.device) for a in (param.weight, param.bias))
    x, weight = (t.contiguous(memory_format=torch.channels_last) for t in (x, weight))
    return x, weight, bias, (param.stride, (top, left), param.dilation, param.groups)
