"""Time a layer against a plainer variant: SiLU against ReLU, and bfloat16 against float16."""

import functools

import pytest

import opkernels
from bench import layers, timing
from bench.report import Row
from opkernels import conv2d
from opkernels._kernels.conv.accuracy import assert_samples_close

# These are YOLOv8n's distinct layers at 640×640. For each side of the input, they give the input
# channels, the output channels, the kernel's size and the stride.
YOLOV8N = {
    640: [(3, 16, 3, 2)],
    320: [(16, 32, 3, 2)],
    160: [(32, 32, 1, 1), (16, 16, 3, 1), (48, 32, 1, 1), (32, 64, 3, 2)],
    80: [
        (64, 64, 1, 1), (32, 32, 3, 1), (128, 64, 1, 1), (64, 128, 3, 2), (192, 64, 1, 1),
        (96, 64, 1, 1), (64, 64, 3, 2), (64, 64, 3, 1), (64, 80, 3, 1), (80, 80, 3, 1),
    ],
    40: [
        (128, 128, 1, 1), (64, 64, 3, 1), (256, 128, 1, 1), (128, 256, 3, 2), (384, 128, 1, 1),
        (192, 128, 1, 1), (128, 128, 3, 2), (128, 64, 3, 1), (128, 80, 3, 1), (80, 80, 3, 1),
    ],
    20: [
        (256, 256, 1, 1), (128, 128, 3, 1), (384, 256, 1, 1), (256, 128, 1, 1), (512, 256, 1, 1),
        (256, 64, 3, 1), (64, 64, 3, 1), (256, 80, 3, 1), (80, 80, 3, 1),
    ],
}  # fmt: skip


def yolo_layer(side, c_in, c_out, size, stride):
    pads = dict.fromkeys(("pad_top", "pad_bottom", "pad_left", "pad_right"), size // 2)
    return layers.Layer(
        net="yolov8n", layer=f"{side}_{c_in}_to_{c_out}_{size}s{stride}", c_in=c_in, c_out=c_out,
        h=side, w=side, kh=size, kw=size, stride_h=stride, stride_w=stride, dilation=1, groups=1,
        out_h=side // stride, out_w=side // stride, **pads,
    )  # fmt: skip


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    if metafunc.function is test_silu:
        rows = [yolo_layer(side, *row) for side, rows in YOLOV8N.items() for row in rows]
        metafunc.parametrize("dtype", option("dtype") or ["float32"])
    else:
        rows = [layer for layer in layers.load() if layer.net in (option("net") or [layer.net])]
    metafunc.parametrize("device", timing.devices(metafunc.config))
    metafunc.parametrize("batch", list(map(int, option("batch") or [1])))
    metafunc.parametrize("layer", [pytest.param(layer, id=layer.name) for layer in rows])


def test_silu(record, device, dtype, batch, layer):
    variants = {"ours": (dtype, "silu"), "our ReLU": (dtype, "relu")}
    record(*compared(variants, f"{dtype}, batch {batch}", device, batch, layer))


def test_bfloat16(record, device, batch, layer):
    variants = {"ours": ("bfloat16", "relu"), "our float16": ("float16", "relu")}
    record(*compared(variants, f"bfloat16, batch {batch}", device, batch, layer))


def compared(variants, group, device, batch, layer):
    calls = {}
    for name, (dtype, activation) in variants.items():
        x, param = layer.make(batch, dtype, "NHWC", activation)
        plan, src = conv2d.plan(x.shape, dtype, param, device), opkernels.to_device(x, device)
        calls[name] = functools.partial(plan, src, out=plan(src))
        assert_samples_close(opkernels.to_host(calls[name]()), x, param, plan.kernel)
    if timing.is_gpu(device):
        times = timing.queued(calls, device)
    else:
        times = timing.race({name: timing.finished(call, device) for name, call in calls.items()})
    seconds, kernel = times.pop("ours"), calls["ours"].func.kernel
    row = Row(
        device, group, layer.name, kernel, layer.flops(batch) / 1e9, "GFLOP/s", seconds, times
    )
    return row, timing.finished(calls["ours"], device)
