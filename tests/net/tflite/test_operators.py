"""Each operator agrees with LiteRT, on the reference device and in an export."""

import struct

import numpy as np
import pytest

from opkernels import net
from tests.net.tflite.writer import (
    RELU,
    RELU6,
    RELU_N1_TO_1,
    SAME,
    VALID,
    Lite,
    conv,
    dense,
    depthwise,
    litert,
    options,
    window,
)

SHAPE, BORDER = (2, 9, 10, 4), [[0, 0], [1, 2], [2, 1], [0, 0]]
BOOL, INT32 = {"dtype": "bool"}, {"dtype": "int32"}


def deconvolution(g, shape, taps, padding, stride=(2, 2), **settings):
    weights = g.weights(3, *taps, 4, axis=0)
    given = window("TransposeConv", padding, stride, **settings)
    return g.TRANSPOSE_CONV(shape, weights, g.x, g.bias(g.x, weights, 3), given)


def computed_shape(g, *sizes):
    shape = g.SHAPE(g.x, options("Shape", outType=2), **INT32)
    first = g.STRIDED_SLICE(
        shape, [0], [1], [1], options("StridedSlice", shrinkAxisMask=1), **INT32
    )
    count = len(sizes) + 1
    return g.PACK(first, *sizes, options("Pack", valuesCount=count), shape=[count], **INT32)


def pool(op, **settings):
    given = window("Pool2D", filterHeight=4, filterWidth=3, **settings)
    return lambda g: g.operator(op, g.x, given)


def resizes(*sizes):
    def resize(op, size, flag):
        given = options(op.title().replace("_", ""), **dict.fromkeys(flag.split(), True))
        return lambda g: g.operator(op, g.x, size, given)

    return {
        f"{op} to {size} {flag}": resize(op, size, flag)
        for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for size in sizes
        for flag in ("", "alignCorners", "halfPixelCenters")
    }


def strided(begin, end, steps, **masks):
    return lambda g: g.STRIDED_SLICE(g.x, begin, end, steps, options("StridedSlice", **masks))


def dilated(g):
    x = conv(g, g.SPACE_TO_BATCH_ND(g.x, [2, 2], [[2, 3], [2, 2]]), 5, 3, 3, 4, padding=VALID)
    return g.BATCH_TO_SPACE_ND(x, [2, 2], [[0, 1], [0, 0]])


def probabilities(g):
    return {} if g.dtype == "float32" else {"scale": 1 / 256, "zero": -128 * (g.dtype == "int8")}


def whole(g):
    return g.CAST(g.MUL(g.x, 5.0), **INT32)


def positive(g):
    return g.ADD(g.ABS(g.x), 0.5)


def is_less(g):
    return g.LESS(g.x, g.weights(4), **BOOL)


# These also run in int8 and uint8.
QUANTISABLE = {
    "convolution": lambda g: conv(g, g.x, 5, 3, 2, 4, act=RELU),
    "strides": lambda g: conv(g, g.x, 5, 3, 3, 4, stride=(2, 3), act=RELU6),
    "strided 1x1": lambda g: conv(g, g.x, 5, 1, 1, 4, stride=(2, 2), act=RELU_N1_TO_1),
    "valid": lambda g: conv(g, g.x, 5, 2, 3, 4, padding=VALID, stride=(1, 2)),
    "dilation": lambda g: conv(g, g.x, 5, 3, 2, 4, dilationHFactor=2, dilationWFactor=3),
    "groups": lambda g: conv(g, g.x, 6, 3, 3, 2),
    "depthwise": lambda g: depthwise(g, g.x, 3, 5, 4, stride=(2, 1), depthMultiplier=1, act=RELU),
    "multiplier": lambda g: depthwise(g, g.x, 3, 3, 8, depthMultiplier=2, dilationHFactor=2),
    "dilation by batches": dilated,
    "deconvolution": lambda g: deconvolution(g, [2, 18, 20, 3], (3, 4), SAME, act=RELU),
    "odd deconvolution": lambda g: deconvolution(g, [2, 17, 28, 3], (4, 2), SAME, (2, 3)),
    "sparse deconvolution": lambda g: deconvolution(g, [2, 27, 30, 3], (1, 2), SAME, (3, 3)),
    "valid deconvolution": lambda g: deconvolution(g, [2, 20, 22, 3], (3, 4), VALID),
    "computed deconvolution": lambda g: deconvolution(g, computed_shape(g, 17, 20, 3), (4, 5), 0),
    "computed valid one": lambda g: deconvolution(g, computed_shape(g, 20, 22, 3), (3, 4), VALID),
    "dense": lambda g: dense(g, g.x, 7, 40, fusedActivationFunction=RELU),
    "dense on the last axis": lambda g: dense(g, g.x, 7, 4, keepNumDims=True),
    "max pool": pool("MAX_POOL_2D", stride=(2, 3), act=RELU6),
    "average": pool("AVERAGE_POOL_2D", stride=(2, 1)),
    "dense average": pool("AVERAGE_POOL_2D"),
    "valid average": pool("AVERAGE_POOL_2D", padding=VALID, stride=(2, 2)),
    **resizes([18, 20], [5, 1]),  # LiteRT has only ten bits for the ratios of int8.
    **{
        op: lambda g, op=op: g.operator(
            op, g.x, g.weights(10, 1), options(op.title(), fusedActivationFunction=RELU)
        )
        for op in ("ADD", "SUB", "MUL")
    },
    **{
        op: lambda g, op=op: g.operator(op, g.x)
        for op in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH")
    },
    "LOGISTIC": lambda g: g.LOGISTIC(g.x, **probabilities(g)),
    "SOFTMAX": lambda g: g.SOFTMAX(g.x, options("Softmax", beta=0.7), **probabilities(g)),
    "LEAKY_RELU": lambda g: g.LEAKY_RELU(g.x, options("LeakyRelu", alpha=0.3)),
    "PRELU": lambda g: g.PRELU(g.x, g.weights(1, 1, 4)),
    "GELU": lambda g: g.GELU(g.x, options("Gelu")),
    "GELU by tanh": lambda g: g.GELU(g.x, options("Gelu", approximate=True)),
    "MEAN": lambda g: g.MEAN(g.x, [1, 2], options("Reducer")),
    "REDUCE_MAX": lambda g: g.REDUCE_MAX(g.x, -1, options("Reducer", keepDims=True)),
    "REDUCE_MIN": lambda g: g.REDUCE_MIN(g.x, [2, 0, 2], options("Reducer")),
    "ARG_MAX": lambda g: g.ARG_MAX(g.x, 3, options("ArgMax", outputType=4), dtype="int64"),
    "ARG_MIN": lambda g: g.ARG_MIN(g.x, [-2], options("ArgMin", outputType=2), **INT32),
    "TOPK_V2": lambda g: g.TOPK_V2(g.x, 3, outputs=[g.tensor(), g.tensor(**INT32)]),
    "CAST": lambda g: g.CAST(g.x, **INT32),
    "PAD": lambda g: g.PAD(g.x, [[0, 0], [1, 2], [2, 1], [0, 3]]),
    "reflection": lambda g: g.MIRROR_PAD(g.x, BORDER, options("MirrorPad")),
    "symmetry": lambda g: g.MIRROR_PAD(g.x, [[0, 1]] * 4, options("MirrorPad", mode=1)),
    "RESHAPE": lambda g: g.RESHAPE(g.x, [2, -1, 8]),
    "RESHAPE by options": lambda g: g.RESHAPE(g.x, options("Reshape", newShape=[-1, 40])),
    "computed RESHAPE": lambda g: g.RESHAPE(g.x, computed_shape(g, 6, -1)),
    "SQUEEZE": lambda g: g.SQUEEZE(g.RESHAPE(g.x, [1, -1, 1]), options("Squeeze", squeezeDims=[2])),
    "SQUEEZE of all": lambda g: g.SQUEEZE(g.RESHAPE(g.x, [1, -1, 1]), options("Squeeze")),
    "EXPAND_DIMS": lambda g: g.EXPAND_DIMS(g.x, -2),
    "TRANSPOSE": lambda g: g.TRANSPOSE(g.x, [0, -1, 1, 2]),
    "SLICE": lambda g: g.SLICE(g.x, [0, 2, 1, 1], [-1, 3, -1, 2]),
    "STRIDED_SLICE": strided([0, 1, 8], [1, -1, 0], [1, 2, -3], endMask=5),
    "shrinking slice": strided([1, 0, -1], [2, 0, 0], [1, 1, 1], shrinkAxisMask=5, endMask=2),
    "ellipsis": strided([0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsisMask=2, newAxisMask=1),
    "SPLIT": lambda g: g.SPLIT(-2, g.x, options("Split", numSplits=2), parts=2),
    "SPLIT_V": lambda g: g.SPLIT_V(g.x, [2, -1, 3], 1, options("SplitV", numSplits=3), parts=3),
    "PACK": lambda g: g.PACK(g.x, g.RELU(g.x), options("Pack", valuesCount=2, axis=-1)),
    "UNPACK": lambda g: g.UNPACK(g.x, options("Unpack", num=4, axis=3), parts=4),
    "CONCATENATION": lambda g: g.CONCATENATION(g.x, g.RELU(g.x), options("Concatenation", axis=-2)),
    "GATHER": lambda g: g.GATHER(g.x, [[3, 0], [1, 1]], options("Gather", axis=2)),
    "GATHER_ND": lambda g: g.GATHER_ND(g.x, [[1, 3], [0, 8]]),
    "TILE": lambda g: g.TILE(g.x, [1, 2, 1, 3]),
    "REVERSE_V2": lambda g: g.REVERSE_V2(g.x, [3]),
    "BROADCAST_TO": lambda g: g.BROADCAST_TO(g.x, [3, *SHAPE]),
    "DEPTH_TO_SPACE": lambda g: g.DEPTH_TO_SPACE(
        g.RESHAPE(g.x, [2, 9, 5, 8]), options("DepthToSpace", blockSize=2)
    ),
    "SPACE_TO_DEPTH": lambda g: g.SPACE_TO_DEPTH(
        g.RESHAPE(g.x, [2, 6, 15, 4]), options("SpaceToDepth", blockSize=3)
    ),
}
OPERATORS = QUANTISABLE | {
    **resizes([13, 25]),
    **{
        op: lambda g, op=op: g.operator(op, g.x)
        for op in (
            "ABS", "NEG", "SIGN", "EXP", "SIN", "COS", "FLOOR", "CEIL", "ROUND", "TANH", "ELU",
            "SQUARE", "LOG_SOFTMAX",
        )
    },
    **{op: lambda g, op=op: g.operator(op, positive(g)) for op in ("LOG", "SQRT", "RSQRT")},
    **{
        op: lambda g, op=op: g.operator(op, g.x, g.weights(4))
        for op in ("DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD")
    },
    **{
        f"{op} of integers": lambda g, op=op: g.operator(op, whole(g), [3, -4, 7, -1], **INT32)
        for op in ("ADD", "MUL", "DIV", "MAXIMUM", "FLOOR_DIV", "FLOOR_MOD")
    },
    **{
        op: lambda g, op=op: g.operator(op, whole(g), 2, **BOOL)
        for op in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    },
    **{
        op: lambda g, op=op: g.operator(op, is_less(g), np.array([1, 0, 0, 1], bool), **BOOL)
        for op in ("LOGICAL_AND", "LOGICAL_OR")
    },
    "LOGICAL_NOT": lambda g: g.LOGICAL_NOT(is_less(g), **BOOL),
    "SELECT_V2": lambda g: g.SELECT_V2(is_less(g), g.x, 0.5),
    "SELECT": lambda g: g.SELECT(np.array([True, False]), g.x, g.NEG(g.x)),
    "POW": lambda g: g.POW(positive(g), 1.5),
    "ADD_N": lambda g: g.ADD_N(g.x, g.ABS(g.x), g.EXP(g.x)),
    "SUM": lambda g: g.SUM(g.x, [0, 3], options("Reducer")),
    "REDUCE_PROD": lambda g: g.REDUCE_PROD(g.x, [3], options("Reducer")),
    "L2_POOL_2D": pool("L2_POOL_2D", stride=(2, 2)),
    "L2_NORMALIZATION": lambda g: g.L2_NORMALIZATION(g.RELU(g.x), options("L2Norm")),
    "LRN": lambda g: g.LOCAL_RESPONSE_NORMALIZATION(
        g.x, options("LocalResponseNormalization", radius=1, bias=2, alpha=0.3, beta=0.75)
    ),
    "PADV2": lambda g: g.PADV2(g.x, BORDER, -1.5),
    "PAD of integers": lambda g: g.PAD(whole(g), BORDER, **INT32),
    "FILL": lambda g: g.FILL(computed_shape(g, 3), 2.5),
    "RANGE": lambda g: g.GATHER(g.x, g.RANGE(7, 0, -2, **INT32), options("Gather", axis=1)),
    "SHAPE": lambda g: computed_shape(g, 3),
    "RESHAPE to a scalar": lambda g: g.RESHAPE(
        g.SUM(g.x, [0, 1, 2, 3], options("Reducer", keepDims=True)), np.zeros(0, np.int32)
    ),
    "CAST of bytes": lambda g: g.CAST(g.CAST(g.ABS(g.x), dtype="uint8")),
    "computed GATHER": lambda g: g.GATHER(
        g.weights(5, 3), g.CAST(g.ABS(g.x), **INT32), options("Gather")
    ),
    "no bias": lambda g: g.FULLY_CONNECTED(
        g.x, g.weights(3, 360), np.intp(-1), options("FullyConnected")
    ),
    "computed matrix": lambda g: g.FULLY_CONNECTED(
        g.x, g.RESHAPE(g.x, [-1, 40]), options("FullyConnected")
    ),
    "BATCH_MATMUL": lambda g: g.BATCH_MATMUL(g.x, g.weights(9, 4, 3), options("BatchMatMul")),
    "adjoint on the left": lambda g: g.BATCH_MATMUL(g.x, g.x, options("BatchMatMul", adjX=True)),
    "adjoint on the right": lambda g: g.BATCH_MATMUL(g.x, g.x, options("BatchMatMul", adjY=True)),
    "float16 weights": lambda g: conv(
        g, g.x, 5, weights=g.DEQUANTIZE(g.weights(5, 3, 3, 4, dtype="float16"))
    ),
    "int8 weights": lambda g: conv(
        g, g.x, 5, weights=g.DEQUANTIZE(g.weights(5, 3, 3, 4, axis=0, dtype="int8"))
    ),
    "QUANTIZE": lambda g: g.DEQUANTIZE(g.QUANTIZE(g.x, dtype="int8", scale=0.021, zero=9)),
}  # fmt: skip


@pytest.fixture
def results(oracle):
    """Yields each of LiteRT's outputs with ours, and then with that of the export."""

    def run(g, back_end="builtin"):
        content, x = g.content(), g.sample()
        graph, wanted = net.load(content), litert(content, x, back_end=back_end)
        own = net.compile(graph, "reference")(x)
        for found in own if len(wanted) > 1 else {graph.outputs[0]: own}, oracle(graph, x):
            assert list(found) == list(wanted)
            for y, exact in zip(found.values(), wanted.values(), strict=True):
                assert (y.shape, y.dtype) == (exact.shape, exact.dtype)
                yield y, exact

    return run


@pytest.mark.parametrize("name", OPERATORS)
def test_floats(name, results, error):
    OPERATORS[name](g := Lite(*SHAPE))
    for y, exact in results(g):
        assert error(y, exact) < 1e-5 if y.dtype == np.float32 else np.array_equal(y, exact)


@pytest.mark.parametrize("dtype", ["int8", pytest.param("uint8", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", QUANTISABLE)
def test_bytes_are_within_one_level(name, dtype, results):
    QUANTISABLE[name](g := Lite(*SHAPE, dtype=dtype))
    for y, exact in results(g, "reference"):
        assert np.ptp(exact.astype(int)) > 2
        assert abs(y.astype(int) - exact).max() <= (y.dtype == dtype)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_quantised_product(transposed, results):
    g = Lite(*SHAPE, dtype="int8")
    g.BATCH_MATMUL(g.x, g.weights(4, 4), options("BatchMatMul", adjY=transposed))
    assert max(abs(y.astype(int) - exact).max() for y, exact in results(g)) <= 1


@pytest.mark.parametrize("op", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"])
def test_hybrid_layers_compute_in_floats(op, results, error):
    """LiteRT rounds a hybrid layer's input to bytes, and a DEQUANTIZE stops it from doing so."""
    shape, axis, given = {
        "CONV_2D": ((4, 3, 3, 4), 0, window("Conv2D")),
        "DEPTHWISE_CONV_2D": ((1, 3, 3, 4), 3, window("DepthwiseConv2D", depthMultiplier=1)),
        "FULLY_CONNECTED": ((4, 40), 0, options("FullyConnected")),
    }[op]
    hybrid, exact = Lite(*SHAPE), Lite(*SHAPE)
    for g, convert in (hybrid, np.intp), (exact, exact.DEQUANTIZE):
        weights = convert(g.weights(*shape, axis=axis, dtype="int8"))
        g.operator(op, g.x, weights, g.weights(4), given)
    (y, rounded), (_, wanted) = next(results(hybrid)), next(results(exact))
    assert error(y, wanted) < 1e-5
    assert error(y, rounded) < 1e-2


@pytest.mark.parametrize(
    ("padding", "taps", "size"),
    [(1, (2, 2), (18, 20)), (1, (4, 4), (18, 20)), (2, (3, 2), (19, 20))],
)
def test_the_transposed_convolution_of_mediapipe(padding, taps, size, results, error):
    g = Lite(*SHAPE)
    inputs, custom = (g.x, g.weights(3, *taps, 4), g.weights(3)), struct.pack("<3i", padding, 2, 2)
    g.Convolution2DTransposeBias(*inputs, custom=list(custom), shape=(2, *size, 3))
    assert max(error(*pair) for pair in results(g, "xnnpack")) < 1e-5
