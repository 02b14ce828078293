"""Build ENet (Paszke, Chaurasia, Kim and Culurciello, 2016), following the authors' Torch code."""

from opkernels.net.builder import Builder, Layer
from opkernels.net.graph import Graph
from opkernels.net.weights import BRANCH_GAIN
from opkernels.net.zoo.common import Source

CLASSES, EPSILON = 20, 1e-3
DILATIONS = (1, 2, None, 4, 1, 8, None, 16)  # None means a 1×5 and then a 5×1 convolution.


def enet(weights: Source = None, *, seed: int = 0) -> Graph:
    """Return ENet for input 512 wide and 256 high. "fullconv" scores 20 classes at each pixel.

    >>> enet().parameters
    372728
    """
    builder = Builder("enet", weights=weights, seed=seed)
    x = builder.input("input", (None, 3, 256, 512))
    x = x.conv("initial/conv", 13, 3, stride=2, padding=1).concat(
        x.max_pool(2), name="initial/concat"
    )
    x = x.batch_norm("initial/bn", epsilon=EPSILON).prelu("initial")

    x = _encode(x, "bottleneck1.0", 64, pooled=(pool1 := x.max_pool(2, name="pool1")))
    for i in range(1, 5):
        x = _encode(x, f"bottleneck1.{i}", 64)
    x = _encode(x, "bottleneck2.0", 128, pooled=(pool2 := x.max_pool(2, name="pool2")))
    for stage in (2, 3):
        for i, dilation in enumerate(DILATIONS, 1):
            x = _encode(x, f"bottleneck{stage}.{i}", 128, dilation)

    x = _decode(x, "bottleneck4.0", 64, pool2)
    x = _decode(_decode(x, "bottleneck4.1", 64), "bottleneck4.2", 64)
    x = _decode(_decode(x, "bottleneck5.0", 16, pool1), "bottleneck5.1", 16)
    x = x.conv_transpose("fullconv", CLASSES, 2, stride=2)
    return builder.graph(x, preprocessing={"size": (256, 512), "antialias": True, "scale": 1 / 255})


def _encode(
    x: Layer, name: str, channels: int, dilation: int | None = 1, pooled: Layer | None = None
) -> Layer:
    inner, step = channels // 4, 2 if pooled else 1
    y = _normalised(x.conv(f"{name}/reduce", inner, step, stride=step, bias=False)).prelu()
    if dilation:
        y = y.conv(f"{name}/conv", inner, 3, padding=dilation, dilation=dilation)
    else:
        y = y.conv(f"{name}/across", inner, (1, 5), padding=(0, 2), bias=False)
        y = y.conv(f"{name}/down", inner, (5, 1), padding=(2, 0))
    y = _normalised(
        _normalised(y).prelu().conv(f"{name}/expand", channels, bias=False), BRANCH_GAIN
    )
    if pooled:
        x = pooled.pad([(0, 0), (0, channels - x.shape[1]), (0, 0), (0, 0)])
    return (y + x).prelu(name)


def _decode(x: Layer, name: str, channels: int, pooled: Layer | None = None) -> Layer:
    inner = channels // 4
    y = _normalised(x.conv(f"{name}/reduce", inner, bias=False)).relu()
    if pooled:
        y = y.conv_transpose(f"{name}/conv", inner, 3, stride=2, padding=1, output_padding=1)
        x = _normalised(x.conv(f"{name}/shortcut", channels, bias=False)).unpool(
            pooled, f"{name}/unpool"
        )
    else:
        y = y.conv(f"{name}/conv", inner, 3, padding=1)
    y = _normalised(_normalised(y).relu().conv(f"{name}/expand", channels, bias=False), BRANCH_GAIN)
    return (y + x).relu(name)


def _normalised(x: Layer, gain: float = 1) -> Layer:
    return x.batch_norm(epsilon=EPSILON, gain=gain)
