"""The zoo against its published definitions and against other runtimes."""

import collections
import re
import sys

import numpy as np
import pytest

import opkernels
from opkernels import net, preprocess

# Convolutions and dense layers, poolings, parameters with the statistics of batch norm, the result
PUBLISHED = {
    "alexnet": (8, 3, 60_965_224, (1, 1000)),
    "googlenet": (58, 14, 6_998_552, (1, 1000)),
    "inception5h": (58, 14, 7_066_380, (1, 1008)),
    "resnet50": (54, 2, 25_610_216, (1, 1000)),
    "resnet_v2_50": (54, 5, 25_615_849, (1, 1001)),
    "squeezenet_v1_1": (26, 4, 1_235_496, (1, 1000)),
    "vgg16": (16, 5, 138_357_544, (1, 1000)),
    "enet": (89, 3, 372_728, (1, 20, 256, 512)),
}
BOUNDS = {"float32": 1e-4, "float16": 1e-2}
INDICES = ["pool1/indices", "pool2/indices"]


def marks(name):
    return [pytest.mark.xdist_group(name), *[pytest.mark.exhaustive] * (name == "vgg16")]


@pytest.fixture(scope="module", params=[pytest.param(n, marks=marks(n)) for n in PUBLISHED])
def network(request, oracle):
    """A graph, an input, and ONNX Runtime's results up to the softmax."""
    graph = getattr(net.zoo, request.param)()
    (given,) = graph.inputs.values()
    x = np.random.default_rng(1).standard_normal(given.usual(), np.float32)
    names = (
        ["fullconv", "bottleneck3.8", *INDICES] if graph.name == "enet" else graph.nodes[-1].inputs
    )
    return graph, x, oracle(graph.select(names), x)


def test_the_published_counts(network):
    graph = network[0]
    ops = collections.Counter(node.op for node in graph.nodes)
    weighted, pooling = (
        ops["Conv"] + ops["Gemm"] + ops["ConvTranspose"],
        ops["MaxPool"] + ops["GlobalAveragePool"],
    )
    assert (weighted, pooling, graph.parameters, net.shapes(graph)[graph.outputs[0]]) == PUBLISHED[
        graph.name
    ]
    assert (
        preprocess.plan(
            (300, 400, 3), "uint8", preprocess.Param(**graph.preprocessing), "reference"
        ).out_shape
        == network[1].shape
    )


@pytest.mark.sample(opencl={"network": []})
def test_agrees_with_onnx_runtime(network, device, error):
    assert_agrees(network, device, "float32", error)


@pytest.mark.sample(cpu={"network": ["enet"]}, opencl={"network": []})
def test_agrees_in_float16(network, device, error):
    assert_agrees(network, device, "float16", error)


def assert_agrees(network, device, dtype, error):
    graph, x, wanted = network
    name, inputs = next(iter(wanted)), [x]
    assert 0.3 < wanted[name].std() < 30
    if graph.name == "enet":  # rounding can flip an index
        encoder = net.compile(graph, device, dtype=dtype, outputs=list(wanted)[1:])(x)
        assert error(encoder["bottleneck3.8"], wanted["bottleneck3.8"]) < BOUNDS[dtype]
        assert all(np.mean(encoder[i] == wanted[i]) > 0.99 for i in INDICES)
        graph = graph.select(inputs={i: wanted[i].shape for i in INDICES})
        inputs += [wanted[i] for i in INDICES]
    model = net.compile(graph, device, dtype=dtype, outputs=name)
    assert error(model(*inputs), wanted[name]) < BOUNDS[dtype]
    memory = model.memory()
    assert memory.live <= memory.tensors <= 1.25 * memory.live


@pytest.mark.parametrize("dtype", BOUNDS)
def test_ultraface_agrees_with_onnx_runtime(device, dtype, models, photo, oracle, error):
    path = models / "ultraface/slim-320.onnx"
    graph, x = net.load(path), preprocess.op(photo, preprocess.Param((240, 320), mean=127, std=128))
    (logits,) = {node.inputs[0] for node in graph.nodes if node.op == "Flatten"}
    wanted = oracle(path, x) | oracle(graph.select(logits), x)
    results = net.compile(graph, device, dtype=dtype, outputs=list(wanted))(x)
    assert wanted["scores"][..., 1].max() > 0.9  # the astronaut's face
    assert max(error(results[name], wanted[name]) for name in wanted) < BOUNDS[dtype]


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("alexnet", "caffe/alexnet.prototxt"),
        ("googlenet", "caffe/googlenet.prototxt"),
        ("resnet50", "resnet50/resnet50.prototxt"),
        ("squeezenet_v1_1", "squeezenet/squeezenet_v1_1.prototxt"),
    ],
)
def test_layers_are_those_of_the_caffe_definition(name, file, models):
    def field(text, key, default):
        return int(found[1]) if (found := re.search(rf"\b{key}: *(\d+)", text)) else default

    wanted = {
        re.search(r'name: *"(.+?)"', text)[1]: (
            field(text, "num_output", 0),
            field(text, "kernel_size", 1),
            field(text, "stride", 1),
            field(text, "pad", 0),
            field(text, "group", 1),
        )
        for text in re.split(r"\blayer *{", (models / file).read_text())
        if re.search(r'type: *"(Convolution|InnerProduct)"', text)
    }
    graph = getattr(net.zoo, name)()
    found = {
        node.name: (
            len(graph.constants[node.inputs[1]]),
            *(
                node.attributes.get(key, [default])[0]
                for key, default in [("kernel_shape", 1), ("strides", 1), ("pads", 0)]
            ),
            node.attributes.get("group", 1),
        )
        for node in graph.nodes
        if node.op in ("Conv", "Gemm")
    }
    assert found == wanted


def test_random_weights_follow_the_seed_and_the_result_follows_the_input(rng, error):
    first, again, other = (net.zoo.squeezenet_v1_1(seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(first.constants["conv10_w"], again.constants["conv10_w"])
    assert not np.array_equal(first.constants["conv10_w"], other.constants["conv10_w"])
    a, b = net.compile(first, outputs="pool10")(rng.standard_normal((2, 3, 99, 99), np.float32))
    assert error(a, b) > 0.01


@pytest.mark.exhaustive
def test_vgg16_from_a_folder_agrees_with_pytorch(tmp_path, photo, error):
    """The oracle is written from the paper, and reads the files for itself."""
    torch = pytest.importorskip("torch")
    functional, rng = torch.nn.functional, np.random.default_rng(0)

    def weights(name, *shape):
        for part, size in ("w", shape), ("b", shape[:1]):
            values = rng.random(size, np.float32)
            values -= 0.5
            values *= (24 / np.prod(shape[1:])) ** 0.5
            np.save(tmp_path / f"{name}_{part}.npy", values)
            yield torch.from_numpy(values)

    picture = photo[:224, :224]
    y = torch.tensor(picture[..., ::-1] - np.float32([103.939, 116.779, 123.68])).permute(2, 0, 1)[
        None
    ]
    for stage, widths in enumerate([[64] * 2, [128] * 2, [256] * 3, [512] * 3, [512] * 3], 1):
        for i, width in enumerate(widths, 1):
            y = functional.conv2d(
                y, *weights(f"conv{stage}_{i}", width, y.shape[1], 3, 3), padding=1
            ).relu()
        y = functional.max_pool2d(y, 2)
    for name, width in ("fc6", 4096), ("fc7", 4096), ("fc8", 1000):
        y = functional.linear(y.flatten(1).relu(), *weights(name, width, y.numel()))

    graph = net.zoo.vgg16(tmp_path)
    x = preprocess.op(picture, preprocess.Param(**graph.preprocessing | {"crop_fraction": 1}))
    assert error(net.compile(graph, outputs="fc8")(x), y) < 1e-4
    for path in tmp_path.iterdir():
        path.unlink()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "lack conv10_b.npy"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "conv10_b.npy is no sound"),
        (lambda path: path.write_bytes(b""), "conv10_b.npy is no sound"),
        (lambda path: np.save(path, np.array([{}])), "conv10_b.npy is no sound"),
        (lambda path: np.save(path, np.zeros(999)), r"shape \(1000,\), not float64 of \(999,\)"),
    ],
)
def test_a_bad_file_of_weights_is_named(tmp_path, spoil, message):
    for name, array in net.zoo.squeezenet_v1_1().constants.items():
        np.save(tmp_path / name.replace("/", "_"), array)
    assert net.zoo.squeezenet_v1_1(tmp_path).parameters == 1_235_496
    spoil(tmp_path / "conv10_b.npy")
    with pytest.raises(opkernels.ModelError, match=message):
        net.zoo.squeezenet_v1_1(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_vgg16_at_batch_8_stays_under_2_gb(python):
    program = """
import re, numpy as np
from opkernels import net
assert net.compile(net.zoo.vgg16())(np.ones((8, 3, 224, 224), np.float32)).shape == (8, 1000)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    assert int(python(program)) * 1024 < 2e9
