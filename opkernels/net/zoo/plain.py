"""Build AlexNet, VGG16 and SqueezeNet, with the layer names of their Caffe definitions."""

from opkernels.net.builder import Builder, Layer
from opkernels.net.graph import Graph
from opkernels.net.zoo.common import Source, caffe_input


def alexnet(weights: Source = None, *, seed: int = 0) -> Graph:
    """Return BVLC's AlexNet (Krizhevsky, Sutskever and Hinton, 2012): 227×227, 1000 classes.

    >>> alexnet().parameters
    60965224
    """
    builder = Builder("alexnet", weights=weights, seed=seed)
    x = builder.input("data", (None, 3, 227, 227))
    x = x.conv("conv1", 96, 11, stride=4).relu("relu1").lrn(name="norm1")
    x = x.max_pool(3, 2, ceil_mode=True, name="pool1")
    x = x.conv("conv2", 256, 5, padding=2, groups=2).relu("relu2").lrn(name="norm2")
    x = x.max_pool(3, 2, ceil_mode=True, name="pool2")
    x = x.conv("conv3", 384, 3, padding=1).relu("relu3")
    x = x.conv("conv4", 384, 3, padding=1, groups=2).relu("relu4")
    x = x.conv("conv5", 256, 3, padding=1, groups=2).relu("relu5")
    x = x.max_pool(3, 2, ceil_mode=True, name="pool5")
    return builder.graph(_classifier(x), preprocessing=caffe_input(227))


def vgg16(weights: Source = None, *, seed: int = 0) -> Graph:
    """Return VGG16 (Simonyan and Zisserman, 2014, configuration D): 224×224, 1000 classes.

    The files are conv1_1_w.npy, conv1_1_b.npy, … fc8_b.npy, in Caffe's shapes. Such weights expect
    BGR input with the mean subtracted, which the graph's `preprocessing` provides.

    >>> vgg16().parameters
    138357544
    """
    builder = Builder("vgg16", weights=weights, seed=seed)
    x = builder.input("data", (None, 3, 224, 224))
    for stage, (channels, layers) in enumerate(
        [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1
    ):
        for i in range(1, layers + 1):
            x = x.conv(f"conv{stage}_{i}", channels, 3, padding=1).relu(f"relu{stage}_{i}")
        x = x.max_pool(2, ceil_mode=True, name=f"pool{stage}")
    return builder.graph(_classifier(x), preprocessing=caffe_input(224, (103.939, 116.779, 123.68)))


def _classifier(x: Layer) -> Layer:
    x = x.dense("fc6", 4096).relu("relu6").dense("fc7", 4096).relu("relu7")
    return x.dense("fc8", 1000).softmax("prob")


def squeezenet_v1_1(weights: Source = None, *, seed: int = 0) -> Graph:
    """Return SqueezeNet 1.1 (Iandola and others, 2016): 227×227 input, 1000 classes.

    >>> squeezenet_v1_1().parameters
    1235496
    """
    builder = Builder("squeezenet_v1_1", weights=weights, seed=seed)
    x = builder.input("data", (None, 3, 227, 227)).conv("conv1", 64, 3, stride=2).relu("relu_conv1")
    for i, squeezed in enumerate([16, 16, 32, 32, 48, 48, 64, 64], 2):
        if i in (2, 4, 6):
            x = x.max_pool(3, 2, ceil_mode=True, name=f"pool{i - 1}")
        x = _fire(x, f"fire{i}", squeezed)
    x = x.conv("conv10", 1000).relu("relu_conv10").global_average_pool("pool10")
    return builder.graph(x.flatten().softmax("prob"), preprocessing=caffe_input(227))


def _fire(x: Layer, name: str, squeezed: int) -> Layer:
    x = x.conv(f"{name}/squeeze1x1", squeezed).relu(f"{name}/relu_squeeze1x1")
    narrow = x.conv(f"{name}/expand1x1", 4 * squeezed).relu(f"{name}/relu_expand1x1")
    wide = x.conv(f"{name}/expand3x3", 4 * squeezed, 3, padding=1).relu(f"{name}/relu_expand3x3")
    return narrow.concat(wide, name=f"{name}/concat")
