"""Time a layer's forward pass and both gradients, and whole training steps, against PyTorch."""

import copy
import functools

import pytest
import torch
from torch import nn

import opkernels
from bench import layers, test_ranks, timing
from bench.report import Row
from opkernels.torch import convert


def from_the_table(layer):
    padding = layer.pad_top, layer.pad_left
    settings = (layer.kh, layer.kw), (layer.stride_h, layer.stride_w), padding, layer.dilation
    return (layer.c_in, layer.c_out, *settings, layer.groups), (32, layer.c_in, layer.h, layer.w)


def from_the_ranks(layer):
    settings = layer.taps, layer.stride, layer.taps // 2, 1, layer.groups
    return (layer.ins, layer.outs, *settings), (layer.batch, layer.ins, *layer.sizes)


RESNET = {
    f"ResNet-50's layers/{x.layer}": from_the_table(x) for x in layers.load() if x.net == "resnet50"
}
SAMPLE = [x for x in layers.load() if x.net != "resnet50"][::5]
OTHERS = {f"every fifth other layer of the table/{x.name}": from_the_table(x) for x in SAMPLE} | {
    f"{'depthwise' if x.groups == x.ins > 1 else 'other dense'} layers/{name}": from_the_ranks(x)
    for name, x in test_ranks.ON_GPU.items()
}


def pytest_generate_tests(metafunc):
    option, cases = metafunc.config.getoption, []
    for device in timing.devices(metafunc.config):
        dtypes = {"cpu": ["float32"], "cuda": ["bfloat16", "float32"]}.get(device, [])
        names = (
            MODELS
            if "step" in metafunc.function.__name__
            else RESNET | OTHERS
            if device == "cuda"
            else RESNET
        )
        dtypes = dtypes[:1] if names is MODELS else dtypes
        cases += [(device, d, name) for d in option("dtype") or dtypes for name in names]
    metafunc.parametrize(("device", "dtype", "name"), cases)


@pytest.fixture(autouse=True)
def peers_at_their_best():
    torch.set_num_threads(opkernels.get_num_threads())
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x


def in_channels_last(model):
    for parameter in (model := copy.deepcopy(model)).parameters():
        parameter.data = channels_last(parameter.data)
    return model


def test_layer(record, device, dtype, name):
    (arguments, shape), like = (
        (RESNET | OTHERS)[name],
        {"dtype": getattr(torch, dtype), "device": device},
    )
    layer = getattr(nn, f"Conv{len(shape) - 2}d")(*arguments, bias=False, **like)
    x, last = torch.randn(shape, **like), in_channels_last(layer)
    dy = torch.randn_like(layer(x))

    def passes(model, x, dy):
        y = model(x := x.detach().requires_grad_())
        return y, *torch.autograd.grad(y, (x, model.weight), dy)

    maps = channels_last(x), channels_last(dy)
    calls = {
        "first": (layer, x, dy),
        "last": (last, *maps),
        "ours": (convert(copy.deepcopy(last)), *maps),
    }
    calls = {key: functools.partial(passes, *given) for key, given in calls.items()}
    # In narrower dtypes, some of cuDNN's algorithms are too inaccurate to check ours against.
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        expected = passes(copy.deepcopy(layer).double(), x.double(), dy.double())
    for result, exact in zip(calls["ours"](), expected, strict=True):
        assert (result - exact).float().norm() < (
            1e-4 if dtype == "float32" else 1e-2
        ) * exact.float().norm()
    times = timing.replay(calls, 2) if device == "cuda" else timing.race(calls, 3)
    group, name = name.split("/", 1)
    work, seconds = 6e-9 * dy.numel() * layer.weight[0].numel(), times.pop("ours")
    peers = {"cuDNN" if device == "cuda" else "PyTorch": min(times.values())}
    record(
        Row(device, f"{group}, {dtype}", name, "", work, "GFLOP/s", seconds, peers), calls["ours"]
    )


class Residual(nn.Sequential):
    def forward(self, x):
        return self[0](x) + self[1](x)


def resnet50():
    def unit(ins, outs, taps, stride=1):
        return nn.Conv2d(ins, outs, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(outs)

    stack, ins = [*unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for i in range(blocks):
            stride = 2 if i == 0 and width > 64 else 1
            branch = (
                *unit(ins, width, 1),
                nn.ReLU(),
                *unit(width, width, 3, stride),
                nn.ReLU(),
                *unit(width, 4 * width, 1),
            )
            shortcut = nn.Identity() if i else nn.Sequential(*unit(ins, 4 * width, 1, stride))
            stack, ins = [*stack, Residual(nn.Sequential(*branch), shortcut), nn.ReLU()], 4 * width
    return nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(ins, 1000))


class OnPixels(nn.Sequential):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def convnext_tiny():
    stack = [nn.Conv2d(3, 96, 4, 4), OnPixels(nn.LayerNorm(96))]
    for width, blocks in (96, 3), (192, 3), (384, 9), (768, 3):
        if width > 96:
            stack += OnPixels(nn.LayerNorm(width // 2)), nn.Conv2d(width // 2, width, 2, 2)
        for _ in range(blocks):
            mixer = (
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.GELU(),
                nn.Linear(4 * width, width),
            )
            depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
            stack.append(Residual(nn.Sequential(depthwise, OnPixels(*mixer)), nn.Identity()))
    return nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(768, 1000))


class Level(nn.Module):
    def __init__(self, ins, width, below):
        super().__init__()
        self.down, self.below = self.block(ins, width), None
        if below:
            inner, grow = (
                Level(width, 2 * width, below - 1),
                nn.ConvTranspose3d(2 * width, width, 2, 2),
            )
            self.below, self.up = (
                nn.Sequential(nn.MaxPool3d(2), inner, grow),
                self.block(2 * width, width),
            )

    @staticmethod
    def block(ins, outs):
        units = (
            (nn.Conv3d(n, outs, 3, padding=1, bias=False), nn.BatchNorm3d(outs), nn.ReLU())
            for n in (ins, outs)
        )
        return nn.Sequential(*sum(units, ()))

    def forward(self, x):
        x = self.down(x)
        return self.up(torch.cat([x, self.below(x)], 1)) if self.below else x


MODELS = {
    "ResNet-50": (resnet50, (64, 3, 224, 224)),
    "ConvNeXt-T": (convnext_tiny, (64, 3, 224, 224)),
    "3-D U-Net": (lambda: nn.Sequential(Level(1, 32, 3), nn.Conv3d(32, 2, 1)), (2, 1, 96, 96, 96)),
}


def test_step(record, device, dtype, name):
    if device != "cuda":
        pytest.skip("it is for CUDA")
    make, shape = MODELS[name]
    model = (
        make()
        .cuda()
        .to(memory_format=torch.channels_last if len(shape) == 4 else torch.channels_last_3d)
    )
    x = channels_last(torch.randn(shape, device="cuda"))

    def step(model, optimiser):
        optimiser.zero_grad()
        with torch.autocast("cuda", getattr(torch, dtype), cache_enabled=False):
            loss = model(x).float().square().mean()
        loss.backward()
        optimiser.step()

    calls = {
        key: functools.partial(step, each, torch.optim.SGD(each.parameters(), 1e-3, fused=True))
        for key, each in {"ours": convert(copy.deepcopy(model)), "PyTorch": model}.items()
    }
    bursts = {key: timing.finished(call, device, 5) for key, call in calls.items()}
    for mode, times in {
        "eager": {key: seconds / 5 for key, seconds in timing.race(bursts, 3, 0.2).items()},
        "in a CUDA graph": timing.replay(calls, 1),
    }.items():
        row = Row(
            device,
            f"training steps, {mode}",
            name,
            "",
            shape[0],
            "images/s",
            times.pop("ours"),
            times,
        )
        record(row, calls["ours"])
