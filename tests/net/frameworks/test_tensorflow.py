import numpy as np
import pytest

from opkernels import ModelError, net
from tests.net.frameworks import networks
from tests.net.frameworks.writers import TensorFlow, message, random

X = random(0, 2, 9, 10, 4) * 8
ONE, TWO, WIDTHS = [1, 1, 1, 1], [1, 2, 2, 1], [[0, 0], [1, 2], [2, 1], [0, 0]]


def deconvolution(g, padding, height, width, computed=False):
    sizes = [2, height, width, 3]
    if computed:
        sizes = g.Pack(first_size(g), *sizes[1:], N=4, axis=0, T=np.int32)
    return g.Conv2DBackpropInput(sizes, g.weights(3, 4, 3, 4), g.x, strides=TWO, padding=padding)


def first_size(g):
    shape = g.Shape(g.x, out_type=np.int32)
    return g.StridedSlice(shape, [0], [1], [1], shrink_axis_mask=1, T=np.int32)


def dilated(g):
    x = g.SpaceToBatchND(g.x, [2, 2], [[2, 3], [2, 2]])
    x = g.Conv2D(x, g.weights(3, 3, 4, 5), strides=ONE, padding="VALID")
    return g.BatchToSpaceND(x, [2, 2], [[0, 1], [0, 0]])


def channels_first(g):
    x, layout = g.Transpose(g.x, [0, 3, 1, 2]), {"data_format": "NCHW"}
    x = g.Conv2D(x, g.weights(3, 2, 4, 5), strides=[1, 1, 2, 1], padding="SAME", **layout)
    x = g.BiasAdd(x, g.weights(5), **layout)
    return g.MaxPool(x, ksize=[1, 1, 2, 3], strides=[1, 1, 2, 2], padding="SAME", **layout)


def computed_border(g):
    sizes, whole = g.Shape(g.x, out_type=np.int32), {"T": np.int32}
    sides = g.FloorDiv(sizes, 4, **whole), g.FloorMod(g.Neg(sizes, **whole), 2, **whole)
    return g.Pad(g.x, g.Pack(*sides, N=2, axis=1, **whole))


def parts(g, name, order):
    return g.ConcatV2(*(f"{name}:{i}" for i in order), -1, N=len(order))


OPERATORS = {
    "explicit padding": lambda g: g.Conv2D(
        g.x,
        g.weights(2, 3, 4, 5),
        strides=TWO,
        padding="EXPLICIT",
        explicit_paddings=[0, 0, 1, 0, 2, 1, 0, 0],
    ),
    "dilation": lambda g: g.Conv2D(
        g.x, g.weights(3, 2, 4, 5), strides=ONE, dilations=[1, 2, 3, 1], padding="SAME"
    ),
    "groups": lambda g: g.Conv2D(g.x, g.weights(3, 3, 2, 6), strides=ONE, padding="SAME"),
    "dilation by batches": dilated,
    "NCHW": channels_first,
    "deconvolution": lambda g: deconvolution(g, "SAME", 18, 20),
    "odd deconvolution": lambda g: deconvolution(g, "SAME", 17, 19, computed=True),
    "valid deconvolution": lambda g: deconvolution(g, "VALID", 20, 22),
    "average": lambda g: g.AvgPool(g.x, ksize=[1, 4, 3, 1], strides=TWO, padding="SAME"),
    **{
        op: lambda g, op=op: getattr(g, op)(g.x)
        for op in (
            "Elu",
            "Softplus",
            "Tanh",
            "Sigmoid",
            "Neg",
            "Abs",
            "Exp",
            "Square",
            "LeakyRelu",
            "StopGradient",
        )
    },
    **{
        op: lambda g, op=op: getattr(g, op)(g.Add(g.x, 9.0))
        for op in ("Log", "Sqrt", "Rsqrt", "Reciprocal")
    },
    **{
        op: lambda g, op=op: getattr(g, op)(g.x, g.weights(4, around=1))
        for op in ("Sub", "RealDiv", "Maximum", "Minimum", "SquaredDifference")
    },
    **{
        op: lambda g, op=op: getattr(g, op)(g.x, [-1, 1], keep_dims=False)
        for op in ("Mean", "Max", "Sum")
    },
    "AddN": lambda g: g.AddN(g.x, g.x, g.Relu(g.x), N=3),
    "Pow": lambda g: g.Pow(g.x, 6.0),
    "ClipByValue": lambda g: g.ClipByValue(g.x, -1.0, 0.5),
    "PadV2": lambda g: g.PadV2(g.x, WIDTHS, 3.0),
    "MirrorPad": lambda g: g.MirrorPad(g.x, WIDTHS, mode="REFLECT"),
    "symmetric": lambda g: g.MirrorPad(g.x, np.int32(WIDTHS).clip(0, 1), mode="SYMMETRIC"),
    "DepthToSpace": lambda g: g.DepthToSpace(g.ConcatV2(g.x, g.Relu(g.x), 3, N=2), block_size=2),
    "SpaceToDepth": lambda g: g.SpaceToDepth(
        g.Slice(g.x, [0, 1, 0, 0], [-1, -1, 6, 3]), block_size=2
    ),
    "Split": lambda g: parts(g, g.Split(2, g.x, num_split=5), (4, 0, 1, 3, 2)),
    "SplitV": lambda g: parts(g, g.SplitV(g.x, [1, -1, 1], 3, num_split=3), (2, 1, 0)),
    "Unpack": lambda g: parts(g, g.Unpack(g.x, num=2, axis=0), (1, 0)),
    "GatherV2": lambda g: g.GatherV2(g.x, [3, 0, 3], 2),
    "Tile": lambda g: g.Tile(g.x, [1, 2, 1, 3]),
    "Fill": lambda g: g.Add(g.x, g.Fill([10, 1], 2.0)),
    "IdentityN": lambda g: g.Neg(g.IdentityN(g.Relu(g.x), g.x)),
    "computed border": computed_border,
    "ExpandDims": lambda g: g.ExpandDims(g.x, -2),
    "Keras's flatten": lambda g: g.Reshape(g.x, g.Pack(first_size(g), -1, N=2, T=np.int32)),
    "backwards": lambda g: g.StridedSlice(
        g.x, [0, 7, 1], [0, 0, -1], [1, -2, 3], begin_mask=1, end_mask=3
    ),
    "ellipsis": lambda g: g.StridedSlice(
        g.x,
        [0, 0, 0, -1, 1],
        [0, 0, 0, 0, 3],
        [1] * 5,
        new_axis_mask=5,
        ellipsis_mask=2,
        shrink_axis_mask=8,
    ),
    **{
        f"{op} {flag}": lambda g, op=op, flag=flag: getattr(g, op)(g.x, [17, 27], **{flag: True})
        for op in ("ResizeBilinear", "ResizeNearestNeighbor")
        for flag in ("plain", "align_corners", "half_pixel_centers")
    },
}


@pytest.mark.parametrize("build", OPERATORS.values(), ids=OPERATORS)
def test_operators_agree_with_openvino(build, openvino, agrees, tmp_path):
    build(g := TensorFlow(*X.shape))
    files = g.save(tmp_path)
    agrees(files, X, openvino(files, X))


@pytest.mark.parametrize("make", [networks.inception, networks.resnet_v2, networks.mobilenet])
def test_networks_agree_with_openvino(make, device, openvino, agrees, rng, tmp_path):
    g = make()
    files, x = g.save(tmp_path), rng.standard_normal(g.shape, np.float32)
    agrees(files, x, openvino(files, x), device)


def test_the_old_batch_norm(agrees, tmp_path):
    g = TensorFlow(*X.shape)
    statistics = ([n] * 4 for n in (1.0, 3.0, 5.0, 8.0))
    g.BatchNormWithGlobalNormalization(
        g.x, *statistics, variance_epsilon=1.0, scale_after_normalization=False
    )
    agrees(g.save(tmp_path), X, (X - 1) / 2 + 5)


@pytest.mark.parametrize(
    ("dtype", "field", "listed", "wanted"),
    [
        (1, 5, [1.0, 2.0], [1, 2, 2, 2]),
        (1, 5, [], [0, 0, 0, 0]),
        (19, 13, [0xC000], [-2] * 4),
        (3, 7, [1, -2, 3, 4], [1, -2, 3, 4]),
    ],
)
def test_values_that_are_listed(dtype, field, listed, wanted, agrees, tmp_path):
    g = TensorFlow(*X.shape)
    tensor = message((1, dtype), (2, message((2, message((1, 4))))), (field, listed))
    g.Add(g.x, g.Cast(g.node("Const", value=message((8, tensor))), DstT=np.float32))
    agrees(g.save(tmp_path), X, X + wanted)


def test_nodes_may_come_in_any_order_and_with_control_inputs(agrees, tmp_path):
    g = TensorFlow(*X.shape)
    g.Neg(g.Relu(f"{g.x}:0", f"^{g.NoOp()}"))
    g.Assert(g.Less(g.x, 1e9))
    g.nodes.reverse()
    agrees(g.save(tmp_path), X, -X.clip(0))


@pytest.mark.parametrize("flag", ["fed", "default", True])
def test_only_the_branch_for_inference_is_read(flag, agrees, tmp_path):
    g = TensorFlow(*X.shape)
    training = g.node("Placeholder", dtype=np.bool_) if flag == "fed" else g.constant(flag is True)
    switch = g.Switch(g.x, g.PlaceholderWithDefault(training) if flag == "default" else training)
    taken, other = (f"{switch}:1", switch) if flag is True else (switch, f"{switch}:1")
    g.Identity(g.Switch(training, training))
    g.Sigmoid(g.Switch(g.x, g.PlaceholderWithDefault(True, name="is_training")) + ":1")
    g.Merge(g.Mul(other, g.RandomUniform([4])), g.Relu(taken), N=2)
    agrees(g.save(tmp_path), X, X.clip(0))


def test_the_caller_names_inputs_and_outputs(agrees, tmp_path):
    g = TensorFlow()
    image = g.Cast(g.DecodeJpeg(g.x), DstT=np.float32, name="image")
    y = g.Conv2D(image, np.ones((1, 1, 4, 1), np.float32), strides=ONE, padding="SAME", name="y")
    g.TopKV2(y, 1)
    files, wanted = g.save(tmp_path), X.sum(3, keepdims=True)
    with pytest.raises(ModelError, match=r"net\.pb.*DecodeJpeg \(.*TopKV2 \("):
        net.load(files)
    with pytest.raises(ValueError, match=r"no layer or tensor 'imago'.* image"):
        net.load(files, inputs="imago")
    free = agrees(files, X, wanted, inputs=["image:0"], outputs="y:0")
    assert (free.inputs["image"].shape, free.outputs) == ((None, None, None, 4), ("y:0",))
    assert net.compile(free, "reference")({"image:0": X}).shape == wanted.shape
    fixed = agrees(files, X, wanted, inputs={"image": X.shape}, outputs=["y"])
    assert net.shapes(fixed)["y"] == wanted.shape


def test_convolutions_keep_their_names_and_lose_their_transpositions(tmp_path):
    graph = net.load(networks.resnet_v2().save(tmp_path))
    layers = net.compile(graph, "reference").profile().rows
    assert {node.name[:6] for node in graph.nodes if node.op == "Conv"} == {"Conv2D"}
    assert sum(layer.operator == "transpose" for layer in layers) == 2  # those at the ends


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("shape", [(1, 4), (1, 4, 5), (1, 4, 2, 3, 5)])
def test_a_bias_goes_along_axis_1_at_any_rank(shape, declared, any_device, tmp_path):
    g = TensorFlow(*shape * declared)
    g.BiasAdd(g.x, [1.0, 2.0, 3.0, 4.0], data_format="NCHW")
    (file,) = g.save(tmp_path)
    y = net.compile(net.load(file.read_bytes()), any_device)(np.zeros(shape, np.float32))
    assert y.shape == shape
    assert (np.moveaxis(y, 1, -1) == [1, 2, 3, 4]).all()


def test_int32_is_cast_on_the_way_in(tmp_path):
    g = TensorFlow(2)
    g.Neg(g.Cast(g.node("Placeholder", dtype=np.int32, shape={"shape": [2]}), DstT=np.float32))
    assert net.compile(net.load(g.save(tmp_path)))(np.int32([1, -2])).tolist() == [-1, 2]


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (lambda g: g.ClipByValue(g.x, 2.5, 0.5), [2.5] * 3),
        (lambda g: g.StridedSlice(g.x, [-4], [0], [-1], end_mask=1), []),
        (lambda g: g.StridedSlice(g.x, [-2], [0], [-1], end_mask=1), [2, 1]),
        (
            lambda g: g.StridedSlice(g.x, [0], [1], [1], new_axis_mask=1, shrink_axis_mask=1),
            [[1, 2, 3]],
        ),
        (lambda g: g.Mul(g.x, g.Cast(2049, DstT=np.float16)), [2048, 4096, 6144]),
        (lambda g: g.FloorDiv(g.x, 0.1), [10, 20, 30]),
        (lambda g: g.Mul(g.x, g.FloorDiv(1.0, 0.1)), [10, 20, 30]),
    ],
)
def test_corners_have_the_values_that_tensorflow_gives(build, wanted, tmp_path):
    build(g := TensorFlow(3))
    model = net.compile(net.load(g.save(tmp_path)), "reference")
    assert model(np.float32([1, 2, 3])).tolist() == wanted


def test_another_value_for_a_default_or_a_flag_is_never_ignored(tmp_path):
    g, x = TensorFlow(1), np.float32([3])
    switch = g.Switch(g.x, g.node("Placeholder", name="training", dtype=np.bool_))
    g.Mul(switch, g.PlaceholderWithDefault(0.1, name="w"))
    model = net.compile(net.load(files := g.save(tmp_path)), "reference")
    assert model({"input": x, "w:0": 0.1, "training": False}) == pytest.approx(0.3)
    for name, value in ("w", 5.0), ("training", True):
        with pytest.raises(ValueError, match=f"{name} fixed at"):
            model({"input": x, name: value})
    fed = net.compile(net.load(files, inputs="w"), "reference")
    assert fed({"input": x, "w": np.float32([5])}).tolist() == [15]
