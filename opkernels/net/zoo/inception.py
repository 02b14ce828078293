"""Build the first Inception network (Szegedy and others, 2014), in Caffe and TensorFlow forms."""

from opkernels.net.builder import Builder, Layer
from opkernels.net.graph import Graph
from opkernels.net.zoo.common import Source, caffe_input, centre_crop

# Each entry gives the channels of: 1×1, 3×3 reduce, 3×3, 5×5 reduce, 5×5, and pool projection.
MODULES = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}
MODULES_5H = MODULES | {"4a": (192, 96, 204, 16, 48, 64), "5a": (256, 160, 320, 48, 128, 128)}


def googlenet(weights: Source = None, *, seed: int = 0) -> Graph:
    """Return BVLC's GoogLeNet without its auxiliary classifiers: 227×227 input, 1000 classes.

    >>> googlenet().parameters
    6998552
    """
    builder = Builder("googlenet", weights=weights, seed=seed)
    x = builder.input("data", (None, 3, 227, 227))
    x = x.conv("conv1/7x7_s2", 64, 7, stride=2, padding=3).relu()
    x = x.max_pool(3, 2, ceil_mode=True, name="pool1/3x3_s2").lrn(name="pool1/norm1")
    x = x.conv("conv2/3x3_reduce", 64).relu().conv("conv2/3x3", 192, 3, padding=1).relu()
    x = x.lrn(name="conv2/norm2")
    parts = ("1x1", "3x3_reduce", "3x3", "5x5_reduce", "5x5", "pool_proj", "pool", "output")
    for module, channels in MODULES.items():
        if module.endswith("a"):
            x = x.max_pool(3, 2, ceil_mode=True, name=f"pool{int(module[0]) - 1}/3x3_s2")
        x = _module(x, [f"inception_{module}/{part}" for part in parts], channels)
    x = x.global_average_pool("pool5/7x7_s1").dense("loss3/classifier", 1000)
    return builder.graph(x.softmax("prob"), preprocessing=caffe_input(227))


def inception5h(weights: Source = None, *, seed: int = 0) -> Graph:
    """Return TensorFlow's inception5h up to its last classifier: 224×224 input, 1008 classes.

    >>> inception5h().parameters
    7066380
    """
    builder = Builder("inception5h", weights=weights, seed=seed)

    def normalised(x: Layer, name: str) -> Layer:
        return x.lrn(11, alpha=11e-4, beta=0.5, bias=2, name=name)

    x = builder.input("input", (None, 3, 224, 224))
    x = x.conv("conv2d0", 64, 7, stride=2, padding="same").relu()
    x = normalised(x.max_pool(3, 2, padding="same", name="maxpool0"), "localresponsenorm0")
    x = x.conv("conv2d1", 64).relu().conv("conv2d2", 192, 3, padding=1).relu()
    x = normalised(x, "localresponsenorm1")
    parts = (
        "_1x1",
        "_3x3_bottleneck",
        "_3x3",
        "_5x5_bottleneck",
        "_5x5",
        "_pool_reduce",
        "_pool",
        "",
    )
    pools = {"3a": "maxpool1", "4a": "maxpool4", "5a": "maxpool10"}
    for module, channels in MODULES_5H.items():
        if module in pools:
            x = x.max_pool(3, 2, padding="same", name=pools[module])
        x = _module(x, [f"mixed{module}{part}" for part in parts], channels)
    x = x.global_average_pool("avgpool0").dense("softmax2", 1008)
    return builder.graph(x.softmax("prob"), preprocessing=centre_crop(224, mean=117))


def _module(x: Layer, names: list[str], channels: tuple[int, ...]) -> Layer:
    """Add an Inception module. `names` names the six convolutions, the pooling and the result."""

    def conv(x: Layer, i: int, size: int = 1) -> Layer:
        return x.conv(names[i], channels[i], size, padding=size // 2).relu()

    branches = conv(x, 0), conv(conv(x, 1), 2, 3), conv(conv(x, 3), 4, 5)
    pooled = conv(x.max_pool(3, 1, padding=1, name=names[6]), 5)
    return Layer.concat(*branches, pooled, name=names[7])
