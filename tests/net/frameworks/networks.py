"""Small networks in the shapes of well-known ones."""

import itertools

import numpy as np

from tests.net.frameworks.writers import Caffe, Module, Storage, TensorFlow, random

_SEEDS = itertools.count()


def caffe_classifier(old=False):
    """In-place layers, groups, LRN, pooling that rounds up, and layers for training."""

    def kind(new, capitals):
        return capitals if old else new

    n = Caffe(2, 4, 23, 22, old=old)
    n.layer(
        kind("Convolution", "CONVOLUTION"),
        "convolution_param { num_output: 8 kernel_size: 3 group: 2 pad: 1 }",
        (8, 2, 3, 3),
        (8,),
        name="conv",
    )
    n.layer(kind("ReLU", "RELU"), top="conv", name="relu")
    n.layer("LRN", "lrn_param { local_size: 3 alpha: 0.5 beta: 0.75 }")
    n.layer(kind("Pooling", "POOLING"), "pooling_param { kernel_size: 3 stride: 2 }", name="pool")
    n.layer(
        kind("Pooling", "POOLING"), "pooling_param { pool: AVE kernel_size: 3 stride: 3 pad: 1 }"
    )
    n.layer(
        kind("InnerProduct", "INNER_PRODUCT"),
        "inner_product_param { num_output: 7 }",
        (7, 8 * 16),
        (7,),
        name="fc",
    )
    n.layer(kind("Dropout", "DROPOUT"), "dropout_param { dropout_ratio: 0.4 }", top="fc")
    return n.layer(kind("Softmax", "SOFTMAX"), name="prob")


def caffe_upscaler():
    """A residual block with batch norm, and a deconvolution that is cropped."""
    n = Caffe(1, 3, 12, 10)
    n.layer(
        "Convolution",
        "convolution_param { num_output: 6 kernel_size: 3 pad: 2 dilation: 2 bias_term: false }",
        (6, 3, 3, 3),
        name="a",
    )
    n.layer("BatchNorm", "", (6,), random(1, 6, around=3), [3], top="a")
    n.layer("Scale", "scale_param { bias_term: true }", random(2, 6, around=1), (6,), top="a")
    n.layer("PReLU", "", (6,), top="a")
    n.layer("Slice", "slice_param { slice_point: 3 }", top="left right")
    n.layer("Eltwise", "eltwise_param { coeff: 2 coeff: -0.5 }", bottom="left data", name="sum")
    n.layer("Concat", bottom="sum right")
    n.layer(
        "Deconvolution",
        "convolution_param { num_output: 4 kernel_size: 4 stride: 2 group: 2 }",
        (6, 2, 4, 4),
        (4,),
        name="up",
    )
    n.layer("Crop", "crop_param { offset: 3 offset: 5 }", bottom="up data")
    return n.layer("Power", "power_param { power: 2 scale: 0.5 shift: 1 }")


def _conv(g, x, inputs, outputs, size, stride=1, padding="SAME", op="Conv2D"):
    filters = g.weights(size, size, inputs, outputs)
    return getattr(g, op)(x, filters, strides=[1, stride, stride, 1], padding=padding)


def _pool(op, x, size, stride, padding="SAME"):
    return op(x, ksize=[1, size, size, 1], strides=[1, stride, stride, 1], padding=padding)


def _batch_norm(g, x, channels, op="FusedBatchNorm"):
    parts = (g.weights(channels, around=mean) for mean in (1, 0, 0, 1))
    return getattr(g, op)(x, *parts, epsilon=1e-3, is_training=False)


def inception():
    g = TensorFlow(2, 38, 36, 3)

    def layer(x, inputs, outputs, size, stride=1):
        return g.Relu(g.BiasAdd(_conv(g, x, inputs, outputs, size, stride), g.weights(outputs)))

    x = _pool(g.MaxPool, layer(g.x, 3, 8, 7, 2), 3, 2)
    x = g.LRN(x, depth_radius=2, alpha=0.1, beta=0.5, bias=2.0)
    towers = (
        layer(x, 8, 4, 1),
        layer(layer(x, 8, 4, 1), 4, 6, 3),
        layer(layer(x, 8, 2, 1), 2, 3, 5),
        layer(_pool(g.AvgPool, x, 3, 1), 8, 3, 1),
    )
    x = g.Reshape(_pool(g.AvgPool, g.Concat(3, *towers, N=4), 5, 4, "VALID"), [-1, 64])
    g.Softmax(g.BiasAdd(g.MatMul(x, g.weights(64, 10)), g.weights(10), name="logits"), name="prob")
    return g


def resnet_v2():
    g = TensorFlow(1, 33, 32, 3)
    x = _conv(g, g.Pad(g.x, [[0, 0], [3, 3], [3, 3], [0, 0]]), 3, 16, 7, 2, "VALID")
    for stride in 1, 2:
        y = g.Relu(_batch_norm(g, x, 16))
        y = g.Relu(_batch_norm(g, _conv(g, y, 16, 4, 1), 4, "FusedBatchNormV3"))
        y = g.Relu(_batch_norm(g, _conv(g, y, 4, 4, 3, stride), 4))
        x = g.Add(_pool(g.MaxPool, x, 1, stride), _conv(g, y, 4, 16, 1))
    x = g.Mean(g.Relu(_batch_norm(g, x, 16)), [1, 2], keep_dims=True)
    x = g.Squeeze(g.BiasAdd(_conv(g, x, 16, 11, 1), g.weights(11)), squeeze_dims=[1, 2])
    g.Reshape(g.Softmax(g.Reshape(x, [-1, 11])), g.Shape(x, out_type=np.int32))
    return g


def mobilenet():
    """With batch norm spelt out, as old versions wrote it."""
    g = TensorFlow(1, 32, 30, 3)

    def normalised(x, channels):
        gain = g.Mul(
            g.Rsqrt(g.Add(g.weights(channels, around=1), 1e-3)), g.weights(channels, around=3)
        )
        shift = g.Sub(g.weights(channels), g.Mul(g.weights(channels), gain))
        return g.Relu6(g.AddV2(g.Mul(x, gain), shift))

    x = normalised(_conv(g, g.x, 3, 8, 3, 2), 8)
    for multiplier, stride in (1, 1), (2, 2):
        x = _conv(g, x, 8, multiplier, 3, stride, op="DepthwiseConv2dNative")
        x = normalised(_conv(g, normalised(x, 8 * multiplier), 8 * multiplier, 8, 1), 8)
    g.MatMul(g.Mean(x, [1, 2], keep_dims=False), g.weights(5, 8), transpose_b=True)
    return g


def _restart_seeds():
    """So that a network's weights do not depend on which tests ran before."""
    global _SEEDS
    _SEEDS = itertools.count()


def window(size, stride=1, pad=0):
    sides = {"k": size, "d": stride, "pad": pad}
    pairs = {
        key: value if isinstance(value, tuple) else (value, value) for key, value in sides.items()
    }
    return {key + axis: n for key in pairs for axis, n in zip("HW", pairs[key], strict=True)}


def conv(inputs, outputs, size=1, stride=1, pad=0, kind="cudnn.SpatialConvolution", **fields):
    sides = window(size, stride, pad)
    planes = (inputs, outputs) if "Full" in kind else (outputs, inputs // fields.get("groups", 1))
    weight, bias = random(next(_SEEDS), *planes, sides["kH"], sides["kW"]), random(1, outputs)
    weight = weight.reshape(outputs, -1) if kind.endswith("MM") else weight
    weights = {"weight": weight, "bias": bias, "gradWeight": weight * 0}
    return Module(kind, nInputPlane=inputs, nOutputPlane=outputs, **sides, **weights | fields)


def batch_norm(channels):
    means = {"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}
    parts = {key: random(next(_SEEDS), channels, around=mean) for key, mean in means.items()}
    return Module("SpatialBatchNormalization", eps=1e-3, affine=True, train=False, **parts)


def max_pooling(size=2, stride=2, ceil_mode=False):
    indices = np.zeros(1, np.int64)
    return Module("SpatialMaxPooling", ceil_mode=ceil_mode, indices=indices, **window(size, stride))


def enet():
    """Its one unpooling undoes a pooling of the input, so a test can keep that free of ties."""
    _restart_seeds()

    def prelu(channels):
        return Module(
            "PReLU", nOutputPlane=channels, weight=random(next(_SEEDS), channels, around=0.3)
        )

    def bottleneck(inputs, outputs, first, middle, skip):
        dropout = Module("SpatialDropout", p=0.1, train=False)
        main = (
            first,
            batch_norm(4),
            prelu(4),
            *middle,
            batch_norm(4),
            prelu(4),
            conv(4, outputs),
            batch_norm(outputs),
            dropout,
        )
        both = Module(
            "ConcatTable",
            Module("Sequential", *main),
            Module("Sequential", Module("Identity"), *skip),
        )
        return Module("Sequential", both, Module("CAddTable"), prelu(outputs))

    full = {"kind": "SpatialFullConvolution"}
    pooling = max_pooling()
    unpooling = Module("SpatialMaxUnpooling", pooling=pooling, indices=pooling.fields["indices"])
    padding = Module("Padding", dim=1, pad=13, nInputDim=3, value=0, index=1)
    dilated = conv(4, 4, 3, 1, 2, "SpatialDilatedConvolution", dilationH=2, dilationW=2)
    initial = Module("ConcatTable", conv(3, 5, 3, 2, 1), max_pooling())
    return Module(
        "Sequential",
        bottleneck(3, 16, conv(3, 4, 2, 2), [conv(4, 4, 3, 1, 1)], [pooling, padding]),
        bottleneck(16, 16, conv(16, 4), [dilated], []),
        bottleneck(
            16, 16, conv(16, 4), [conv(4, 4, (1, 5), 1, (0, 2)), conv(4, 4, (5, 1), 1, (2, 0))], []
        ),
        bottleneck(
            16,
            3,
            conv(16, 4),
            [conv(4, 4, 3, 2, 1, adjH=1, adjW=1, **full)],
            [conv(16, 3), batch_norm(3), unpooling],
        ),
        initial,
        Module("JoinTable", dimension=2),
        batch_norm(8),
        Module("cudnn.ReLU"),
        conv(8, 5, 2, 2, adjH=0, adjW=0, **full),
    )


def torch_classifier():
    _restart_seeds()
    towers = conv(8, 4), Module("Sequential", conv(8, 2), Module("ReLU"), conv(2, 4, 3, 1, 1))
    return Module(
        "Sequential",
        conv(3, 8, 5, 2, 2, "SpatialConvolutionMM"),
        Module("ReLU"),
        max_pooling(3, 2, True),
        Module("SpatialCrossMapLRN", size=5, alpha=0.5, beta=0.75, k=2),
        Module("Concat", *towers, dimension=2),
        Module(
            "SpatialAveragePooling",
            ceil_mode=False,
            count_include_pad=True,
            divide=True,
            **window(3, 2, 1),
        ),
        Module("View", size=Storage([8 * 3 * 4]), numElements=96, numInputDims=3),
        Module("Dropout", p=0.5, v2=True),
        Module("Linear", weight=random(1, 10, 96), bias=random(2, 10)),
        Module("LogSoftMax"),
    )
