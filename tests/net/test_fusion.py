"""Today's building blocks take few launches, and give the reference's results."""

import numpy as np
import pytest

from opkernels import net
from opkernels._core import dtypes

SHAPE = (3, 16, 6, 12)


def cross_stage(x):
    """YOLO's C2f block splits its channels, and concatenates the halves with each branch."""
    both = x.conv("cv1", 32).silu()
    parts = [both.slice(0, 16), both.slice(16, 32)]
    for i in range(2):
        parts.append(parts[-1] + parts[-1].conv(f"m{i}", 16, 3, padding=1).silu())
    return parts[0].concat(*parts[1:]).conv("cv2", 16)


def dense_block(x):
    features = [x.conv("first", 16)]
    for i in range(3):
        y = features[0].concat(*features[1:]).batch_norm().relu().conv(f"narrow{i}", 24)
        features.append(y.relu().conv(f"grow{i}", 8, 3, padding=1))
    return features[0].concat(*features[1:]).batch_norm().relu().conv("last", 16, stride=2)


def excitation(gate):
    def block(x):
        y = x.conv("first", 24, 3, padding=1).relu()
        scale = gate(y.global_average_pool().conv("reduce", 8).relu().conv("expand", 24))
        return (scale * y).conv("project", 16) + x

    return block


def inverted_residual(x):
    y = x.conv("widen", 40).silu().conv("depthwise", 40, 3, padding=1, groups=40).silu()
    scale = y.global_average_pool().conv("reduce", 8).silu().conv("expand", 40).sigmoid()
    return (y * scale).conv("project", 16) + x


def pyramid(x):
    """Pools read and write one concatenation, and so does an upsampling."""
    maps = [x.conv("first", 8)]
    for _ in range(2):
        maps.append(maps[-1].max_pool(5, 1, padding=2))
    joined = maps[0].concat(*maps[1:], x.conv("coarse", 8, 3, stride=2, padding=1).resize(2))
    return joined.conv("last", 16)


def heads(x):
    """A detector joins its maps as planes, so each transposition writes into the concatenation."""
    maps = [x.conv(f"head{size}", 8, size).flatten() for size in (1, 3)]
    joined = maps[0].concat(maps[1])
    return joined.tanh().concat(joined.sigmoid(), axis=0)


def sigmoid_block(x):
    return excitation(net.Layer.sigmoid)(x)


def hard_sigmoid_block(x):
    return excitation(lambda y: (y * (1 / 6) + 0.5).clip(0, 1))(x)


BLOCKS = {
    cross_stage: ["conv2d"] * 4,
    dense_block: ["conv2d"] * 8,
    sigmoid_block: ["conv2d", "pool", "conv2d", "conv2d", "conv2d"],
    hard_sigmoid_block: ["conv2d", "pool", "conv2d", "conv2d", "conv2d"],
    heads: ["conv2d", "transpose"] * 2 + ["elementwise"] * 2,
    pyramid: ["conv2d", "pool", "pool", "conv2d", "interpolate", "conv2d"],
}


def graph_of(block):
    builder = net.Builder()
    return builder.graph(block(builder.input("x", SHAPE)))


def assert_fused(device, block, dtype, operators=None):
    """Check a block's result and its operators, and return its tasks."""
    graph, x = graph_of(block), np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    model, wanted = net.compile(graph, device, dtype=dtype), net.compile(graph, "reference")(x)
    bound = 30 if dtype == "float32" else 3
    error = np.linalg.norm(model(x) - wanted) / np.linalg.norm(wanted)
    assert error < bound * dtypes.of(dtype).limits.eps
    body = model._schedule({"x": x}).body
    assert [task.step.operator.name for task in body] == (operators or BLOCKS[block])
    return body


@pytest.mark.sample(opencl={"dtype": ["float32"]})
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.__name__)
def test_a_block_needs_no_copies(device, block, dtype):
    assert_fused(device, block, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_first_layer_reads_the_planes_of_its_picture(device, rng, dtype):
    builder = net.Builder()
    graph = builder.graph(builder.input("x", (2, 3, 19, 21)).conv("stem", 16, 3, stride=2).relu())
    model, x = net.compile(graph, device, dtype=dtype), rng.random((2, 3, 19, 21)).astype(dtype)
    wanted = net.compile(graph, "reference")(x)
    np.testing.assert_allclose(model(x), wanted, atol=30 * np.finfo(dtype).eps)
    assert len(model._schedule({"x": x}).tasks) == 2 + device.startswith("opencl")


def test_a_first_layer_on_the_cpu_rounds_its_picture(rng):
    builder = net.Builder()
    graph = builder.graph(builder.input("x", (2, 3, 19, 37)).conv("stem", 16, 3, stride=2).relu())
    model, x = net.compile(graph, dtype="bfloat16"), rng.random((2, 3, 19, 37), np.float32)
    np.testing.assert_array_equal(model(x), model(x.astype(dtypes.BFLOAT16.numpy)))
    assert [task.step.operator.name for task in model._schedule({"x": x}).entries] == ["conv2d"]


def transition(x):
    """DenseNet halves its maps between two blocks, straight into the next concatenation."""
    y = x.conv("first", 24).relu().batch_norm().relu().conv("narrow", 16).average_pool((2, 3))
    return y.concat(y.conv("grow", 8, 3, padding=1)).conv("last", 8)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_cpu_pools_before_a_linear_layer_multiplies(dtype):
    assert_fused("cpu", transition, dtype, ["conv2d"] * 4)


@pytest.mark.parametrize(
    "rest",
    [
        lambda y: y.relu().average_pool(2),
        lambda y: y.max_pool(2),
        lambda y: y.average_pool(4),
        lambda y: y.average_pool(2, 1),
        lambda y: y.average_pool(2, padding=1),
    ],
    ids=["activated", "maximum", "ragged", "overlapping", "padded"],
)
def test_other_pools_stay_apart(rest):
    def block(x):
        return rest(x.conv("first", 24).relu().batch_norm().relu().conv("narrow", 16))

    assert_fused("cpu", block, "float32", ["conv2d", "conv2d", "pool"])


def test_a_method_hint_keeps_its_layer_apart(rng):
    model = net.compile(graph_of(sigmoid_block), method={"project": "direct"})
    *_, gate, project, _ = model.profile().rows
    assert (gate.operator, project.kernel[:6]) == ("elementwise", "direct")
