"""Run a whole network in each of the other runtimes, with that runtime's fastest settings.

Each function returns a call that computes the result.
"""

import opkernels
from bench import cpu_runtimes


def onnx_runtime(graph, path, x):
    session, feed = cpu_runtimes.onnx_session(path), dict.fromkeys(graph.inputs, x)
    return lambda: session.run(None, feed)[0]


def openvino(graph, path, x):
    return cpu_runtimes.openvino_call(path, x)


def opencv(graph, path, x):
    import cv2

    cv2.setNumThreads(opkernels.get_num_threads())
    network = cv2.dnn.readNetFromONNX(str(path))

    def run():
        network.setInput(x)
        return network.forward()

    return run


def torch_compile(module, x):
    """Compile a module for the tensor `x`, with frozen weights and in channels-last.

    The caller captures the CUDA graph.
    """
    import torch

    torch._dynamo.reset()
    torch._inductor.config.freezing = torch.backends.cudnn.benchmark = True
    module = module.to(x.device, x.dtype, memory_format=torch.channels_last).eval()
    compiled, source = (
        torch.compile(module, dynamic=False),
        x.contiguous(memory_format=torch.channels_last),
    )
    (call := torch.no_grad()(lambda: compiled(source)))()
    return call


def as_module(graph):
    """Convert a graph to a PyTorch module.

    Only the operators of ResNet-50, VGG16, SqueezeNet, MobileNetV2 and the U-Net are supported.
    """
    import torch
    from torch.nn import functional

    def window(a):
        return {"stride": a["strides"], "padding": a["pads"][:2]}

    formulas = {
        "Conv": lambda a, *x: functional.conv2d(*x, groups=a["group"], **window(a)),
        "ConvTranspose": lambda a, *x: functional.conv_transpose2d(*x, **window(a)),
        "BatchNormalization": lambda a, x, scale, shift, mean, variance: functional.batch_norm(
            x, mean, variance, scale, shift, eps=a["epsilon"]
        ),
        "MaxPool": lambda a, x: functional.max_pool2d(
            x, a["kernel_shape"], ceil_mode=bool(a["ceil_mode"]), **window(a)
        ),
        "GlobalAveragePool": lambda a, x: functional.adaptive_avg_pool2d(x, 1),
        "Gemm": lambda a, *x: functional.linear(*x),
        "Relu": lambda a, x: x.relu(),
        "Clip": lambda a, x, low, high: x.clamp(low, high),
        "Add": lambda a, x, y: x + y,
        "Concat": lambda a, *x: torch.cat(x, a["axis"]),
        "Flatten": lambda a, x: x.flatten(1),
        "Softmax": lambda a, x: x.softmax(a["axis"]),
    }
    module, code = torch.nn.Module(), torch.fx.Graph()
    values = {name: code.placeholder("x") for name in graph.inputs}
    for i, (name, array) in enumerate(graph.constants.items()):
        module.register_parameter(f"w{i}", torch.nn.Parameter(torch.tensor(array), False))
        values[name] = code.get_attr(f"w{i}")
    tracer = torch.fx.proxy.GraphAppendingTracer(code)
    values = {name: torch.fx.Proxy(node, tracer) for name, node in values.items()}
    values |= {name: float(array) for name, array in graph.constants.items() if not array.ndim}
    for node in graph.nodes:
        values[node.outputs[0]] = formulas[node.op](node.attributes, *map(values.get, node.inputs))
    code.output(values[graph.outputs[0]].node)
    return torch.fx.GraphModule(module, code)
