"""Time 1-D, 3-D and large depthwise layers, in GFLOP/s, against PyTorch in its faster layout."""

import functools
from typing import NamedTuple

import torch

import opkernels
from bench import images, timing
from bench.report import Row
from opkernels import conv1d, conv2d, conv3d
from opkernels.conv2d import choice


class Layer(NamedTuple):
    batch: int
    ins: int
    outs: int
    sizes: tuple
    taps: int
    stride: int = 1
    groups: int = 1


ON_CPU = {
    "3-D, 1 → 32 channels, 64³": Layer(1, 1, 32, (64, 64, 64), 3),
    "3-D, 32 channels, 48³": Layer(1, 32, 32, (48, 48, 48), 3),
    "3-D, 64 → 128 channels, 32³, stride 2": Layer(1, 64, 128, (32, 32, 32), 3, 2),
    "3-D, 128 channels, 8×28×28": Layer(1, 128, 128, (8, 28, 28), 3),
    "3-D, 256 channels, 8³": Layer(1, 256, 256, (8, 8, 8), 3),
    "depthwise 3×3×3, 64 channels, 16×56×56": Layer(1, 64, 64, (16, 56, 56), 3, groups=64),
    "depthwise 5×5×5, 32 channels, 48³": Layer(1, 32, 32, (48, 48, 48), 5, groups=32),
    "1-D, 10 taps, 1 → 512 channels, stride 5": Layer(1, 1, 512, (16000,), 10, 5),
    "1-D, 3 taps, 80 → 384 channels": Layer(1, 80, 384, (3000,), 3),
    "1-D, 3 taps, 512 channels, stride 2": Layer(1, 512, 512, (1600,), 3, 2),
    "1-D, 7 taps, 128 channels": Layer(1, 128, 128, (8000,), 7),
    "depthwise 1-D, 31 taps, 512 channels": Layer(4, 512, 512, (1000,), 31, groups=512),
}
ON_GPU = {
    "3-D, 1 → 32 channels, 128³": Layer(2, 1, 32, (128, 128, 128), 3),
    "3-D, 32 channels, 128³": Layer(2, 32, 32, (128, 128, 128), 3),
    "3-D, 64 → 128 channels, 64³, stride 2": Layer(2, 64, 128, (64, 64, 64), 3, 2),
    "3-D, 128 channels, 32³": Layer(2, 128, 128, (32, 32, 32), 3),
    "1-D, 3 taps, 512 channels": Layer(16, 512, 512, (3000,), 3),
    "1-D, 7 taps, 128 channels": Layer(16, 128, 128, (8000,), 7),
    "depthwise 7×7, 96 channels, 56²": Layer(32, 96, 96, (56, 56), 7, groups=96),
    "depthwise 31×31, 128 channels, 56²": Layer(32, 128, 128, (56, 56), 31, groups=128),
    "depthwise 3×3×3, 64 channels, 16×56×56": Layer(8, 64, 64, (16, 56, 56), 3, groups=64),
    "depthwise 5×5×5, 32 channels, 64³": Layer(2, 32, 32, (64, 64, 64), 5, groups=32),
    "depthwise 1-D, 31 taps, 512 channels": Layer(16, 512, 512, (1000,), 31, groups=512),
    "groups of 8, 256 channels, 28²": Layer(32, 256, 256, (28, 28), 3, groups=32),
}
CASES = {
    f"{name}, batch {layer.batch}, {dtype}, channels {end}": (layer, on_gpu, end == "last", dtype)
    for on_gpu, layers in ((False, ON_CPU), (True, ON_GPU))
    for name, layer in layers.items()
    for dtype in ("float32", "bfloat16")[: 1 + on_gpu]
    for end in ("first", "last")
}


def pytest_generate_tests(metafunc):
    images.parametrize(metafunc, CASES, batches=[1])


def test_layer(record, device, batch, name, case):
    layer, on_gpu, channels_last, dtype = case
    if on_gpu != device.startswith("cuda"):
        return
    rank, where = len(layer.sizes), "cuda" if on_gpu else "cpu"
    torch.set_num_threads(opkernels.get_num_threads())
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    like = {"dtype": getattr(torch, dtype), "device": where}
    x = torch.randn(layer.batch, layer.ins, *layer.sizes, **like)
    weight = torch.randn(layer.outs, layer.ins // layer.groups, *[layer.taps] * rank, **like)
    settings = {"stride": layer.stride, "padding": layer.taps // 2, "groups": layer.groups}
    theirs, ours = getattr(torch.nn.functional, f"conv{rank}d"), (conv1d, conv2d, conv3d)[rank - 1]
    pairs = [(x, weight), [t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, weight)]]
    param, src = ours.Param(weight.float().cpu().numpy(), **settings), pairs[channels_last][0]
    result, expected = ours.op(src, param), theirs(x, weight, **settings).float()
    assert (result - expected).norm() < (1e-5 if dtype == "float32" else 8e-3) * expected.norm()

    calls = {i: functools.partial(theirs, *pair, **settings) for i, pair in enumerate(pairs)}
    calls["ours"] = functools.partial(ours.op, src, param, out=result if on_gpu else None)
    times = timing.replay(calls, 2) if on_gpu else timing.race(calls)
    seconds, work = times.pop("ours"), 2 * result.numel() * weight[0].numel() / 1e9
    peers = {"cuDNN" if on_gpu else "PyTorch": min(times.values())}
    label, *group = name.rsplit(", ", 2)
    group = ", ".join(["depthwise" if layer.groups == layer.ins > 1 else "dense", *group])
    kernel = choice.OPERATOR.plan_for(src, param, None).kernel
    record(Row(device, group, label, kernel, work, "GFLOP/s", seconds, peers), calls["ours"])
