import os
import struct
import sys

import flatbuffers
import numpy as np
import pytest

from opkernels import ModelError, net
from tests.net.caps import capped, deadline
from tests.net.frameworks import networks
from tests.net.frameworks.test_bad_files import FOREIGN, refused
from tests.net.tflite.test_operators import OPERATORS, QUANTISABLE, SHAPE
from tests.net.tflite.writer import TANH, Lite, classifier, conv, options, schema, window

ALL = bool(os.environ.get("OPKERNELS_TEST_ALL"))
EXTREMES = [0, -1, 1, 2, 3, 7, 9, 127, 1000, 40_000, 2**31 - 1, -(2**31)]


@pytest.mark.parametrize("cause", FOREIGN)
def test_other_kinds_of_file(cause, tmp_path):
    (file := tmp_path / "net.tflite").write_bytes(FOREIGN[cause])
    refused([file], cause)


def test_a_file_under_the_wrong_suffix(tmp_path):
    (lite,), (frozen,) = classifier().save(tmp_path), networks.mobilenet().save(tmp_path)
    lite.write_bytes(frozen.read_bytes())
    refused([lite], "it looks like a frozen TensorFlow graph, not a TFLite file")
    for suffix in ".pb", ".onnx", ".t7":
        (file := lite.with_suffix(suffix)).write_bytes(classifier().content())
        refused([file], "it looks like a TFLite file")


def test_a_file_that_is_cut_short(tmp_path):
    (file,) = classifier().save(tmp_path)
    content = file.read_bytes()
    for size in range(8, len(content) - 8, 199):
        file.write_bytes(content[:size])
        refused([file], "cut short")


def changed(part, **fields):
    vars(part).update(fields)


def with_weights(g, values=None, bias=(), **fields):
    values = np.ones((4, 1, 1, 3), np.int8) if values is None else values
    return g.CONV_2D(g.x, g.constant(values, **fields), *bias, window("Conv2D"))


def blockwise(g):
    with_weights(g, scale=1)
    g.main.tensors[1].quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization


BAD = {
    "version 2, not 3": lambda g: changed(g.model, version=2),
    "no subgraph": lambda g: changed(g.model, subgraphs=[]),
    "computes nothing": lambda g: None,
    "refers to tensor 99": lambda g: g.RELU(np.intp(99)),
    "refers to tensor -2": lambda g: g.RELU(np.intp(-2)),
    "refers to buffer 7": lambda g: g.RELU(g.tensor(buffer=7)),
    "refers to operator code 0": lambda g: (g.RELU(g.x), changed(g.model, operatorCodes=[])),
    "lacks: number 999": lambda g: (g.RELU(g.x), changed(*g.model.operatorCodes, builtinCode=999)),
    "form a cycle": lambda g: g.ADD(g.x, y := g.tensor(), outputs=[y]),
    "nothing makes 't1'": lambda g: g.ADD(g.x, g.tensor([3])),
    "nothing makes its output": lambda g: changed(g.main, outputs=[g.tensor()]),
    "same name": lambda g: g.NEG(g.x, outputs=[g.RELU(g.x)]),
    "also the output": lambda g: g.RELU(g.x, outputs=[g.x]),
    "cannot take 2 inputs": lambda g: g.RELU(g.x, g.x),
    "lacks input 0": lambda g: g.ADD(np.intp(-1), g.x),
    "has 2 outputs, not 1": lambda g: g.RELU(g.x, parts=2),
    "another operator's options": lambda g: g.SOFTMAX(g.x, options("Add")),
    "activation TANH": lambda g: conv(g, g.x, 4, 1, 1, 3, act=TANH),
    "must be positive": lambda g: conv(g, g.x, 4, 1, 1, 3, stride=(0, 1)),
    "SAME or VALID, not number 5": lambda g: conv(g, g.x, 4, 1, 1, 3, padding=5),
    "border is 2,000": lambda g: conv(g, g.x, 4, 1, 1, 3, stride=(2000, 1)),
    "do not fit 3 channels": lambda g: conv(g, g.x, 4, 1, 1, 2),
    "must be a constant": lambda g: g.CONV_2D(g.x, g.x, window("Conv2D")),
    "bytes with a scale, not int8": with_weights,
    "negative or not finite": lambda g: with_weights(g, scale=np.nan),
    "outside the range of int8": lambda g: with_weights(g, scale=1, zero=128),
    "2 scales for axis 0": lambda g: with_weights(g, scale=[1, 1]),
    "scales along axis 3, not 0": lambda g: with_weights(g, scale=[1, 1, 1], axis=3),
    "2 values for 4 channels": lambda g: with_weights(g, bias=[[1.0, 2.0]], scale=1),
    "bias cannot be int32": lambda g: with_weights(g, bias=[[1] * 4], scale=1),
    "blockwise": blockwise,
    "externally stored": lambda g: g.ADD(g.x, g.tensor([3], externalBuffer=1)),
    r"4 bytes for float32 of \(1000000, 1000000\)": lambda g: changed(
        g.main.tensors[g.ADD(g.x, 1.0) - 1], shape=[10**6] * 2
    ),
    "quantised int16 tensor": lambda g: g.QUANTIZE(g.x, dtype="int16", scale=1),
    "scale for each channel": lambda g: g.QUANTIZE(g.x, dtype="int8", scale=[1, 2], shape=[2]),
    "float16 tensor": lambda g: g.CAST(g.x, dtype="float16"),
    "string tensor": lambda g: (g.RELU(g.x), changed(g.main.tensors[0], type=5)),
    "result is float32, and its output t1 is int8": lambda g: g.RELU(g.x, dtype="int8"),
    "must hold integers": lambda g: g.RESHAPE(g.x, [-1.0]),
    "rank of t1 is 9": lambda g: g.RELU(g.x, shape=[1] * 9),
    "values number": lambda g: (g.RELU(g.x), changed(g.main.tensors[0], shape=[2**20] * 2)),
    "side of 1,000,000,000": lambda g: g.RESIZE_BILINEAR(g.x, [10**9, 1]),
    "both align_corners": lambda g: g.RESIZE_BILINEAR(
        g.x, [4, 4], options("ResizeBilinear", alignCorners=True, halfPixelCenters=True)
    ),
    r"needs an input of \[5, 5\]": lambda g: g.TRANSPOSE_CONV(
        [1, 10, 10, 2], g.weights(2, 2, 2, 3), g.x, window("TransposeConv", stride=(2, 2))
    ),
    "shuffled": lambda g: g.FULLY_CONNECTED(
        g.x, g.weights(2, 3), options("FullyConnected", weightsFormat=1)
    ),
    "ends are offsets": lambda g: g.STRIDED_SLICE(
        g.x, [0], [1], [1], options("StridedSlice", offset=True)
    ),
    "batch_dims": lambda g: g.GATHER(g.x, [[0]], options("Gather", axis=1, batchDims=1)),
    "2,000,000,000 parts": lambda g: g.SPLIT(3, g.x, options("Split", numSplits=2 * 10**9)),
    "1,000,000,000 parts": lambda g: g.UNPACK(g.x, options("Unpack", num=10**9)),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_models(cause, tmp_path):
    BAD[cause](g := Lite(1, 8, 8, 3))
    with deadline(5):
        refused(g.save(tmp_path), cause)


def test_tables_that_share_their_parts_cannot_outgrow_the_file():
    builder, g = flatbuffers.Builder(), Lite(1)
    shared = schema.TensorT(name="n" * 100_000).Pack(builder)
    g.main.tensors = [type("Shared", (), {"Pack": lambda *_: shared})()] * 10_000
    builder.Finish(g.model.Pack(builder), b"TFL3")
    with pytest.raises(ModelError, match="far more than the file holds"):
        net.load(bytes(builder.Output()))


def with_other_bytes(g, rng):
    content = bytearray(g.content())
    for _ in range(rng.integers(1, 4)):
        at, number = rng.integers(8, len(content) - 4), rng.choice(EXTREMES)
        if rng.integers(2):
            struct.pack_into("<i", content, at & -4, number)
        else:
            content[at] = rng.choice([number & 255, rng.integers(256)])
    return content


def with_other_fields(g, rng):
    """Changed bytes mostly break the tables, so these changes are made to what the tables say."""
    layers, tensors = g.main.operators, g.main.tensors
    parts = [*layers, *tensors, *(layer.builtinOptions for layer in layers)]
    places = [
        (held, key)
        for fields in map(vars, filter(None, [*parts, *(x.quantization for x in tensors)]))
        for name, value in fields.items()
        for held, keys in [(value, range(len(value))) if type(value) is list else (fields, [name])]
        for key in keys
        if isinstance(held[key], int | float | np.integer)
    ]
    for tensor in tensors:
        if tensor.buffer and tensor.type == schema.TensorType.INT32:
            buffer = g.model.buffers[tensor.buffer]
            buffer.data = buffer.data.copy()
            places += [(buffer.data.view(np.int32), i) for i in range(buffer.data.size // 4)] * 3
    for held, key in (places[i] for i in rng.integers(len(places), size=rng.integers(1, 3))):
        held[key] = int(rng.choice(EXTREMES))
    try:
        return g.content()
    except TypeError:  # The number does not fit its field.
        return b""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mutated", [with_other_bytes, with_other_fields])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_mutations_load_or_raise_a_model_error(mutated, dtype, rng, tmp_path):
    builders, errors = [*(OPERATORS if dtype == "float32" else QUANTISABLE).values()], []
    rounds, file = 5000 if ALL else 100, tmp_path / "net.tflite"
    with capped(1 << 30):
        for i in rng.integers(len(builders), size=rounds):
            builders[i](g := Lite(*SHAPE, dtype=dtype))
            file.write_bytes(mutated(g, rng))
            try:
                with deadline(5):
                    net.load(file)
            except ModelError as error:
                errors.append(str(error))
    assert rounds // 10 < len(errors) < rounds
    assert all(file.name in error for error in errors)
