import numpy as np
import pytest

from opkernels import ModelError, net
from tests.net.frameworks import networks
from tests.net.frameworks.writers import Caffe, message, random

X = random(0, 2, 4, 9, 10) * 8
LAYERS = {
    "two-sided window": (
        "Convolution",
        "convolution_param { num_output: 3 kernel_h: 1 kernel_w: 3 stride_h: 2 stride_w: 1"
        " pad_h: 0 pad_w: 2 }",
        (3, 4, 1, 3),
        (3,),
    ),
    "listed window": (
        "Convolution",
        "convolution_param { num_output: 3 kernel_size: [3, 2] stride: [1, 2] }",
        (3, 4, 3, 2),
        (3,),
    ),
    "padded deconvolution": (
        "Deconvolution",
        "convolution_param { num_output: 3 kernel_size: 3 stride: 2 pad: 1 }",
        (4, 3, 3, 3),
        (3,),
    ),
    "rounded up": ("Pooling", "pooling_param { kernel_size: 2 stride: 2 }"),
    "not into the padding": ("Pooling", "pooling_param { kernel_size: 2 stride: 2 pad: 1 }"),
    "rounded down": ("Pooling", "pooling_param { kernel_size: 2 stride: 2 ceil_mode: false }"),
    "divisor": ("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
    "global": ("Pooling", "pooling_param { pool: AVE global_pooling: true }"),
    "LRN within": ("LRN", "lrn_param { norm_region: WITHIN_CHANNEL local_size: 3 alpha: 0.5 }"),
    "dense rows": ("InnerProduct", "inner_product_param { num_output: 3 axis: 2 }", (3, 90), (3,)),
    "scale of rows": ("Scale", "scale_param { axis: 1 num_axes: 2 }", (4, 9)),
    "leaky": ("ReLU", "relu_param { negative_slope: 0.1 }"),
    "shared slope": ("PReLU", "prelu_param { channel_shared: true }", (1,)),
    "ReLU6": ("ReLU6",),
    "ELU": ("ELU",),
    "TanH": ("TanH",),
    "Sigmoid": ("Sigmoid",),
    "AbsVal": ("AbsVal",),
    "BNLL": ("BNLL",),
    "Swish": ("Swish",),
    "Exp": ("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }"),
    "fractional power": ("Power", "power_param { power: -0.75 shift: 9 }"),
    "odd power": ("Power", "power_param { power: 5 }"),
    "MVN": ("MVN", "mvn_param { across_channels: true }"),
    "Normalize": ("Normalize", "norm_param { across_spatial: false channel_shared: false }", (4,)),
    "Softmax": ("Softmax", "softmax_param { axis: 2 }"),
    "Flatten": ("Flatten", "flatten_param { axis: 1 end_axis: 2 }"),
    "Reshape": ("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 5 } }"),
    "part of a shape": ("Reshape", "reshape_param { axis: 1 num_axes: 1 shape { dim: 2 dim: 2 } }"),
    "Permute": ("Permute", "permute_param { order: 0 order: 2 order: 3 order: 1 }"),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_layers_agree_with_opencv(layer, opencv4, agrees, tmp_path):
    files = Caffe(*X.shape).layer(*layer).save(tmp_path)
    agrees(files, X, opencv4(files, X))


def shuffled(x):
    return x.reshape(2, 2, 2, 9, 10).swapaxes(1, 2).reshape(x.shape)


def standardised(x):
    return (x - x.mean((0, 2, 3), keepdims=True)) / np.sqrt(x.var((0, 2, 3), keepdims=True) + 1e-5)


GAINS = np.float32([1, 2, 3, 4])
FORMULAS = {
    "Log": (("Log", "log_param { base: 10 scale: 2 shift: 20 }"), lambda x: np.log10(2 * x + 20)),
    "Clip": (("Clip", "clip_param { min: -1 max: 0.5 }"), lambda x: x.clip(-1, 0.5)),
    "Bias": (("Bias", "", GAINS), lambda x: x + GAINS[:, None, None]),
    "BN": (
        ("BN", "bn_param { bn_mode: INFERENCE }", GAINS.reshape(1, 4, 1, 1), -GAINS),
        lambda x: (x - 1) * GAINS[:, None, None],
    ),
    "own statistics": (
        ("BatchNorm", "batch_norm_param { use_global_stats: false }", GAINS, GAINS, [1]),
        standardised,
    ),
    "no statistics yet": (
        ("BatchNorm", "batch_norm_param { eps: 4 }", GAINS, GAINS, [0]),
        lambda x: x / 2,
    ),
    "transposed": (
        (
            "InnerProduct",
            "inner_product_param { num_output: 3 axis: -1 transpose: true bias_term: false }",
            np.eye(10, 3),
        ),
        lambda x: x[..., :3],
    ),
    "Reduction": (
        ("Reduction", "reduction_param { operation: SUMSQ axis: 2 coeff: 3 }"),
        lambda x: 3 * (x * x).sum((2, 3)),
    ),
    "Tile": (("Tile", "tile_param { axis: 2 tiles: 3 }"), lambda x: np.tile(x, (3, 1))),
    "ShuffleChannel": (("ShuffleChannel", "shuffle_channel_param { group: 2 }"), shuffled),
    "Upsample": (
        ("Upsample", "upsample_param { scale: 2 }"),
        lambda x: x.repeat(2, 2).repeat(2, 3),
    ),
    "Upsample to a size": (
        ("Upsample", "upsample_param { upsample_h: 27 upsample_w: 10 }"),
        lambda x: x.repeat(3, 2),
    ),
    "Normalize with no scale": (
        ("Normalize",),
        lambda x: x / np.sqrt((x * x).sum((1, 2, 3), keepdims=True)),
    ),
    "Interp": (("Interp", "interp_param { height: 5 width: 4 }"), lambda x: x[..., ::2, ::3]),
    "old dropout": (
        ("Dropout", "dropout_param { dropout_ratio: 0.25 scale_train: false }"),
        lambda x: 0.75 * x,
    ),
    "ENet's dropout": (
        (
            "Python",
            "python_param { layer: 'SpatialDropoutLayer'"
            " param_str: \"{'phase': 'TEST', 'p': '0.2'}\" }",
        ),
        lambda x: x / 0.8,
    ),
}


@pytest.mark.parametrize(("layer", "formula"), FORMULAS.values(), ids=FORMULAS)
def test_layers_that_opencv_lacks(layer, formula, agrees, tmp_path):
    agrees(Caffe(*X.shape).layer(*layer).save(tmp_path), X, formula(X))


@pytest.mark.parametrize(
    ("kind", "settings", "bottom", "formula"),
    [
        ("Eltwise", "eltwise_param { operation: PROD }", "a b a", lambda a, b, _: a * b * a),
        ("Eltwise", "eltwise_param { operation: MAX }", "a b", lambda a, b, _: np.maximum(a, b)),
        ("Scale", "scale_param { axis: 0 }", "a row", lambda a, _, mean: a * mean),
        ("Axpy", "", "mean a b", lambda a, b, mean: mean * a + b),
    ],
)
def test_several_bottoms(kind, settings, bottom, formula, agrees, tmp_path):
    n = Caffe(*X.shape).layer("Slice", top="a b")
    n.layer("Pooling", "pooling_param { pool: AVE global_pooling: true }", bottom="b", name="mean")
    n.layer("Flatten", name="row").layer(kind, settings, bottom=bottom, name="y")
    wanted = formula(X[:, :2], X[:, 2:], X[:, 2:].mean((2, 3), keepdims=True))
    agrees(n.save(tmp_path), X, wanted, outputs="y")


@pytest.mark.parametrize("make", ["new", "old", "upscaler"])
def test_networks_agree_with_opencv(make, device, opencv4, agrees, rng, tmp_path):
    n = (
        networks.caffe_upscaler()
        if make == "upscaler"
        else networks.caffe_classifier(make == "old")
    )
    files, x = n.save(tmp_path), rng.standard_normal(n.shape, np.float32)
    agrees(files, x, opencv4(files, x), device)


def test_the_third_blob_of_batch_norm_divides(any_device, tmp_path):
    files = Caffe(1, 1, 1, 1).layer("BatchNorm", "", [2], [8], [2]).save(tmp_path)
    result = net.compile(net.load(*files), any_device)(np.full((1, 1, 1, 1), 3, np.float32))
    assert abs(result.item() - 1) < 1e-5


def test_unpooling_by_a_mask(agrees, tmp_path):
    n = Caffe(1, 1, 3, 3).layer(
        "Pooling", "pooling_param { kernel_size: 2 stride: 2 }", top="y mask"
    )
    n.layer("Upsample", "upsample_param { upsample_h: 3 upsample_w: 3 }", bottom="y mask")
    x = np.float32([[[[1, 5, 2], [3, 4, 6], [8, 7, 9]]]])
    agrees(n.save(tmp_path), x, [[[[0, 5, 0], [0, 0, 6], [8, 0, 9]]]])


def test_a_bilinear_filler_needs_no_stored_weights(agrees, tmp_path):
    settings = "num_output: 1 kernel_size: 4 stride: 2 pad: 1 weight_filler { type: 'bilinear' }"
    n = Caffe(1, 1, 1, 1).layer("Deconvolution", f"convolution_param {{ {settings} }}")
    agrees(n.save(tmp_path), np.full((1, 1, 1, 1), 16, np.float32), np.full((1, 1, 2, 2), 9))


def test_files_go_in_any_order_and_under_any_name(tmp_path):
    text, weights = networks.caffe_classifier().save(tmp_path)
    wanted = net.load(text, weights)
    renamed = weights.rename(tmp_path / "weights.bin"), text.rename(tmp_path / "net.txt")
    for graph in net.load(*renamed), net.load(list(map(str, renamed))):
        assert graph.nodes == wanted.nodes
        assert all((graph.constants[k] == v).all() for k, v in wanted.constants.items())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_text_may_have_a_bom_any_line_ends_and_comments(encoding, end, tmp_path):
    text, weights = networks.caffe_upscaler().save(tmp_path)
    wanted = net.load(text, weights).nodes
    lines = [f"{line} # it's {{ \"déjà vu" for line in ["", *text.read_text().splitlines()]]
    text.write_bytes(end.join(lines).encode(encoding))
    assert net.load(text, weights).nodes == wanted


def test_a_blob_has_its_last_value_and_a_layer_its_own(oracle, rng, tmp_path):
    n = Caffe(1, 2, 3, 3).layer("Power", "power_param { scale: 2 }", top="data", name="double")
    n.layer("Power", "power_param { shift: 1 }", top="y", name="plus").layer("ReLU", top="y")
    graph, x = net.load(n.save(tmp_path)), rng.standard_normal(n.shape, np.float32)
    results = net.compile(graph, "reference", outputs=["double", "plus", "y"])(x)
    assert (list(graph.inputs), graph.outputs) == (["data"], ("y",))
    np.testing.assert_allclose(oracle(graph.select("plus"), x)["plus"], results["plus"], 1e-6)
    np.testing.assert_allclose(
        list(results.values()), [2 * x, 2 * x + 1, (2 * x + 1).clip(0)], 1e-6
    )


def test_a_training_definition_runs_as_its_test_phase(tmp_path):
    (file := tmp_path / "train_val.prototxt").write_text("""
        layer { name: "d" type: "Data" top: "data" top: "label" include { phase: TRAIN } }
        layer { name: "d" type: "Data" top: "data" top: "label" include { phase: TEST }
                transform_param { crop_size: 8 mirror: false } data_param { backend: LMDB } }
        layer { name: "noise" type: "Unheard" bottom: "data" top: "data" exclude { phase: TEST } }
        layer { name: "side" type: "Unheard" bottom: "data" top: "side" include { stage: "x" } }
        layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc" param { lr_mult: 1 }
                inner_product_param { num_output: 5 weight_filler { type: "gaussian" std: 1 } } }
        layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
        layer { name: "top1" type: "Accuracy" bottom: "fc" bottom: "label" top: "top1" }
    """)
    graph = net.load(file, seed=1)
    assert {name: given.shape for name, given in graph.inputs.items()} == {"data": (None, 3, 8, 8)}
    assert (graph.outputs, graph.parameters) == (("fc",), 5 * 192 + 5)
    assert net.load(file, seed=1, inputs={"data": (1, 1, 2, 2)}).parameters == 5 * 4 + 5


def test_random_weights_come_only_when_asked_for(tmp_path):
    text, _ = networks.caffe_upscaler().save(tmp_path)
    with pytest.raises(ModelError, match=r"net\.prototxt.* caffemodel too, or a seed"):
        net.load(text)
    x = np.ones((1, 3, 12, 10), np.float32)
    first, again, other = (net.compile(net.load(text, seed=n), "reference")(x) for n in (0, 0, 1))
    assert (first == again).all()
    assert (first != other).all()


def test_doubles_and_the_oldest_weights_are_read(agrees, tmp_path):
    files = Caffe(1, 2, 1, 1).layer("Scale", name="s").save(tmp_path)
    blob = message((1, 1), (2, 1), (3, 1), (4, 2), (8, np.float64([2, 3]).tobytes()))
    files[1].write_bytes(message((2, message((1, message((1, "s"), (50, blob)))))))
    agrees(files, np.ones((1, 2, 1, 1), np.float32), [[[[2]], [[3]]]])


def test_unknown_layers_are_listed_and_can_be_cut_off(tmp_path):
    n = Caffe(*X.shape).layer("Warp", "warp_param { a: [1, 2] b { c: D } }", name="warp")
    n.layer("PReLU", "", GAINS, name="y").layer("ReLU", "relu_param { cap: 1 }").layer(
        "PriorBox"
    ).layer("DetectionOutput")
    files = n.save(tmp_path)
    with pytest.raises(ModelError, match=r"DetectionOutput \(.*PriorBox \(.*Warp \(warp\)"):
        net.load(files)
    graph = net.load(files, inputs={"warp": (None, 4, None, None)}, outputs="y")
    assert net.compile(graph, "reference")(-np.ones((1, 4, 1, 1), np.float32)).sum() == -10
