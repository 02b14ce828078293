"""Build ResNet-50 (He, Zhang, Ren and Sun, 2015) and its pre-activation form (2016)."""

from opkernels.net.builder import Builder, Layer
from opkernels.net.graph import Graph
from opkernels.net.weights import BRANCH_GAIN
from opkernels.net.zoo.common import Source, caffe_input, centre_crop

STAGES = [(64, 3), (128, 4), (256, 6), (512, 3)]  # (bottleneck channels, number of blocks)


def resnet50(weights: Source = None, *, seed: int = 0) -> Graph:
    """Return ResNet-50 as in the authors' Caffe definition: 224×224 input, 1000 classes.

    A block that downsamples has the stride in its first convolution.

    >>> resnet50().parameters
    25610216
    """
    builder = Builder("resnet50", weights=weights, seed=seed)

    def conv(
        x: Layer, name: str, channels: int, size: int = 1, stride: int = 1, gain: float = 1
    ) -> Layer:
        x = x.conv(f"res{name}", channels, size, stride=stride, padding=size // 2, bias=False)
        return x.batch_norm(f"bn{name}", gain=gain)

    x = builder.input("data", (None, 3, 224, 224))
    x = x.conv("conv1", 64, 7, stride=2, padding=3).batch_norm("bn_conv1").relu("conv1_relu")
    x = x.max_pool(3, 2, ceil_mode=True, name="pool1")
    for stage, (width, blocks) in enumerate(STAGES, 2):
        for letter in "abcdef"[:blocks]:
            name, stride = f"{stage}{letter}", 2 if letter == "a" and stage > 2 else 1
            shortcut = conv(x, f"{name}_branch1", 4 * width, 1, stride, 0.7) if letter == "a" else x
            x = conv(x, f"{name}_branch2a", width, 1, stride).relu(f"res{name}_branch2a_relu")
            x = conv(x, f"{name}_branch2b", width, 3).relu(f"res{name}_branch2b_relu")
            x = conv(x, f"{name}_branch2c", 4 * width, gain=BRANCH_GAIN)
            x = x.add(shortcut, f"res{name}").relu(f"res{name}_relu")
    x = x.global_average_pool("pool5").dense("fc1000", 1000)
    return builder.graph(x.softmax("prob"), preprocessing=caffe_input(224))


def resnet_v2_50(weights: Source = None, *, seed: int = 0) -> Graph:
    """Return TF-Slim's pre-activation ResNet-50: NHWC input of 224×224, 1001 classes.

    A stage downsamples in its last block.

    >>> resnet_v2_50().parameters
    25615849
    """
    builder = Builder("resnet_v2_50", weights=weights, seed=seed)
    x = builder.input("input", (None, 224, 224, 3)).transpose((0, 3, 1, 2))
    x = x.conv("conv1", 64, 7, stride=2, padding=3).max_pool(3, 2, padding="same", name="pool1")
    for stage, (width, blocks) in enumerate(STAGES, 1):
        for unit in range(1, blocks + 1):
            name, stride = f"block{stage}/unit_{unit}", 2 if unit == blocks and stage < 4 else 1
            y = x.batch_norm(f"{name}/preact").relu()
            if unit == 1:
                x = y.conv(f"{name}/shortcut", 4 * width)
            elif stride > 1:
                x = x.max_pool(1, stride, name=f"{name}/shortcut")
            y = y.conv(f"{name}/conv1", width, bias=False).batch_norm().relu()
            y = y.conv(f"{name}/conv2", width, 3, stride=stride, padding=1, bias=False)
            x = y.batch_norm(gain=BRANCH_GAIN).relu().conv(f"{name}/conv3", 4 * width).add(x, name)
    x = x.batch_norm("postnorm").relu().global_average_pool("pool5").conv("logits", 1001)
    preprocessing = centre_crop(224, scale=2 / 255, mean=1, layout="NHWC")
    return builder.graph(x.flatten().softmax("prob"), preprocessing=preprocessing)
