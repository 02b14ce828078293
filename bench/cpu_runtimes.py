"""Run one layer in each CPU inference runtime, with its weights packed and its ReLU fused.

`onnx_runtime`, `openvino` and `ncnn` each take NCHW images and a Param, and return a list of
variants: see conv_peers.py.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import opkernels
from opkernels._backends.cpu.target import LANES
from opkernels._runtime import discovery


def onnx_session(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = opkernels.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def openvino_call(model, x, precision="f32"):
    """With no precision, OpenVINO takes bfloat16 where the processor has instructions for it."""
    sys.modules.setdefault("openvino_telemetry", None)  # Otherwise the import sends telemetry.
    import openvino as ov

    core = ov.Core()
    settings = {
        "INFERENCE_NUM_THREADS": opkernels.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # This would pin the calling thread, which opkernels shares.
    } | ({"INFERENCE_PRECISION_HINT": precision} if precision else {})
    network = core.read_model(model)
    network.reshape(x.shape)  # OpenVINO is faster with a static shape.
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    request.set_input_tensor(ov.Tensor(x, shared_memory=True))
    return lambda keep=x: request.infer(share_outputs=True)[0]


def onnx_runtime(images, param):
    quantised = images.dtype == np.uint8
    model = (_quantised_model if quantised else _float_model)(images.shape, param)
    session = onnx_session(model)
    feed = {"x": np.ascontiguousarray(images.transpose(0, 2, 3, 1) if quantised else images)}

    def run():
        return session.run(None, feed)[0]

    return [(run, (lambda: run().transpose(0, 3, 1, 2)) if quantised else run)]


def openvino(images, param):
    """Return two variants: one with NCHW input and output, and one with NHWC."""

    def variant(channels_last):
        x = np.ascontiguousarray(images.transpose(0, 2, 3, 1) if channels_last else images)
        run = openvino_call(_float_model(images.shape, param, channels_last), x)
        return run, (lambda: run().transpose(0, 3, 1, 2)) if channels_last else run

    return [variant(False), variant(True)]


def ncnn(images, param):
    """Run ncnn one image at a time, with the input and the output in its own packed layout."""
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = opkernels.get_num_threads(), False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = False
    # ncnn's threads spin for this many milliseconds, which is less than timing.race's pause.
    net.opt.openmp_blocktime = 5
    (top, bottom), (left, right) = param.padding
    out, _, kh, kw = param.weight.shape
    fields = {
        0: out, 1: kw, 11: kh, 2: param.dilation[1], 12: param.dilation[0],
        3: param.stride[1], 13: param.stride[0], 4: left, 14: top, 15: right, 16: bottom,
        5: 1, 6: param.weight.size, 7: param.groups, 9: int(param.activation == "relu"),
    }  # fmt: skip
    _, channels, height, width = images.shape
    kind = "Convolution" if param.groups == 1 else "ConvolutionDepthWise"
    # The shape hints let ncnn choose its algorithm for this size.
    shape = f"-23330=4,3,{_out_size(images, param, 3)},{_out_size(images, param, 2)},{out}"
    with tempfile.TemporaryDirectory() as folder:
        text, weights = Path(folder, "layer.param"), Path(folder, "layer.bin")
        text.write_text(
            f"7767517\n2 2\nInput in 0 1 x -23330=4,3,{width},{height},{channels}\n"
            f"{kind} conv 1 1 x y {shape} {' '.join(f'{k}={v}' for k, v in fields.items())}\n"
        )
        weights.write_bytes(bytes(4) + param.weight.tobytes() + param.bias.tobytes())
        assert net.load_param(str(text)) == net.load_model(str(weights)) == 0

    def infer(image, unpack):
        extractor = net.create_extractor()
        extractor.input("x", image)
        return extractor.extract("y", 0 if unpack else 1)[1]

    lanes = LANES[discovery.find("cpu").traits.isa]
    pack = next(n for n in (16, 8, 4, 1) if n <= lanes and channels % n == 0)
    planes = list(np.ascontiguousarray(images))
    mats = [ncnn.convert_packing(ncnn.Mat(image).clone(), pack, net.opt) for image in planes]
    return [
        (
            lambda: [infer(mat, False) for mat in mats],
            lambda: np.stack([np.array(infer(mat, True)) for mat in mats]),
        )
    ]


def _out_size(images, param, axis):
    reach = (param.weight.shape[axis] - 1) * param.dilation[axis - 2] + 1
    padded = images.shape[axis] + sum(param.padding[axis - 2])
    return (padded - reach) // param.stride[axis - 2] + 1


def _float_model(shape, param, channels_last=False):
    steps = [("Conv", ["w", "b"], _geometry(param))]
    steps += [("Relu", [], {})] * (param.activation == "relu")
    return _model(shape, np.float32, steps, {"w": param.weight, "b": param.bias}, channels_last)


def _quantised_model(shape, param):
    """Build a QLinearConv model with NHWC input and output, a layout that the runtime then keeps.

    It needs no ReLU node: with an output zero point of 0, saturation has the same effect.
    """
    constants = {}
    for name in ("src", "weight", "dst"):
        scale, zero = getattr(param.quant, name)
        constants |= {"w": param.weight} if name == "weight" else {}
        constants |= {f"{name}_scale": np.float32(scale), f"{name}_zero": np.uint8(zero)}
    constants["b"] = param.bias
    steps = [("QLinearConv", list(constants), _geometry(param))]
    return _model(shape, np.uint8, steps, constants, channels_last=True)


def _geometry(param):
    (top, bottom), (left, right) = param.padding
    pads = (top, left, bottom, right)
    return {
        "strides": param.stride,
        "dilations": param.dilation,
        "pads": pads,
        "group": param.groups,
    }


def _model(shape, dtype, steps, constants, channels_last):
    """Serialise a chain of (operator, constant inputs, attributes) steps as an ONNX model."""
    from onnx import helper, numpy_helper

    if channels_last:
        shape = (shape[0], *shape[2:], shape[1])
        first, last = (("Transpose", [], {"perm": p}) for p in ((0, 3, 1, 2), (0, 2, 3, 1)))
        steps = [first, *steps, last]
    names = ["x", *(f"t{i}" for i in range(len(steps) - 1)), "y"]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        [
            helper.make_node(operator, [names[i], *inputs], [names[i + 1]], **attributes)
            for i, (operator, inputs, attributes) in enumerate(steps)
        ],
        "layer",
        [helper.make_tensor_value_info("x", kind, shape)],
        [helper.make_tensor_value_info("y", kind, None)],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
