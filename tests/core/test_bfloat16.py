"""bfloat16 goes wherever float16 does."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import opkernels
from opkernels import conv2d, elementwise, functional, net, pool, preprocess, softmax, testing

EVERY_VALUE = np.arange(1 << 16).astype(np.uint16).view(bfloat16)


def assert_same(result, wanted):
    assert result.dtype == wanted.dtype
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(result.astype("f"), wanted.astype("f"))


def test_every_value_widens_exactly(any_device):
    result = elementwise.op(EVERY_VALUE, elementwise.Param(dtype="float32"), any_device)
    assert_same(result, (EVERY_VALUE.view("u2").astype("u4") << 16).view("f"))


def test_rounding_goes_to_even_and_keeps_subnormals_and_nans(device):
    low_bits = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = ((np.arange(1 << 16, dtype=np.uint32) << 16)[:, None] + low_bits).view("f")
    with np.errstate(all="ignore"):
        wanted = x.astype(bfloat16)
    assert_same(elementwise.op(x, elementwise.Param(dtype=bfloat16), device), wanted)


def test_sums_do_not_stall(any_device):
    ones = np.ones((1, 512, 1, 1), bfloat16)
    assert conv2d.op(ones, conv2d.Param(ones), any_device).item() == 512
    assert (softmax.op(ones, softmax.Param(1), any_device) == 1 / 512).all()
    assert pool.op(ones.reshape(1, 1, 16, 32), pool.Param("average"), any_device).item() == 1


def test_it_has_the_range_of_float32(any_device):
    x = np.full((1, 4, 4, 16), 2.0**100, bfloat16)
    param = conv2d.Param(np.full((16, 16, 1, 1), 2.0**20), layout="NHWC")
    assert (conv2d.op(x, param, any_device) == 2.0**124).all()


def test_device_arrays_and_strided_ones(device, rng):
    x = rng.standard_normal((2, 6, 9, 9)).astype(bfloat16)
    param = conv2d.Param(rng.standard_normal((5, 3, 3, 3)).astype(bfloat16))
    there = opkernels.to_device(x, device)
    assert_same(opkernels.to_host(there), x)
    testing.assert_conv_close(conv2d.op(there[:, ::2], param), x[:, ::2], param)
    out = np.zeros((2, 5, 7, 14), bfloat16)[..., ::2]
    testing.assert_conv_close(conv2d.op(x[:, ::2], param, device, out=out), x[:, ::2], param)


@pytest.mark.parametrize("channels_last", [False, True])
def test_pytorch(device, channels_last):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    where = "cuda" if device == "cuda" else "cpu"
    x, weight, bias = (
        torch.randn(shape).to(where, torch.bfloat16)
        for shape in ((2, 40, 9, 9), (40, 40, 3, 3), 40)
    )
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    for name in "conv2d", "conv_transpose2d":
        result = getattr(functional, name)(x, weight, bias, device=device)
        wanted = getattr(torch.nn.functional, name)(x.double(), weight.double(), bias.double())
        assert result.dtype == torch.bfloat16
        assert result.is_contiguous(memory_format=torch.channels_last) == channels_last
        assert (result - wanted).norm() < 4e-3 * wanted.norm()
    param = conv2d.Param(weight, bias)
    assert conv2d.plan(x.shape, torch.bfloat16, param, device).out_shape == (2, 40, 7, 7)
    testing.assert_conv_close(conv2d.op(x, param, device), x, param)


def test_weights_on_a_device(device, rng):
    """There are more of them than two digits of bfloat16 can count."""
    x = rng.standard_normal((1, 96, 5, 5)).astype(bfloat16)
    weight, bias = (
        rng.standard_normal((96, 96, 3, 3), "f"),
        rng.standard_normal(96).astype(bfloat16),
    )
    result = functional.conv2d(*opkernels.to_device((x, weight, bias), device))
    testing.assert_conv_close(result, x, conv2d.Param(weight, bias), kernel="gemm")


def test_jax(rng):
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.asarray(rng.standard_normal((3, 8)), jnp.bfloat16)
    result = elementwise.op(x, elementwise.Param("relu"))
    assert (type(result), result.dtype) == (type(x), x.dtype)
    assert (result == jnp.maximum(x, 0)).all()


def test_preprocess(any_device):
    param = preprocess.Param((2, 2), scale=1 / 255, dtype=bfloat16)
    result = preprocess.op(np.full((8, 8, 3), 200, np.uint8), param, any_device)
    assert_same(result, np.full((1, 3, 2, 2), 0.78515625, bfloat16))


def small_network():
    builder = net.Builder()
    x = builder.input("x", (None, 3, 24, 24)).conv("a", 16, 3, stride=2).batch_norm().silu()
    y = x.conv("b", 16, 3, padding=1, groups=16).hard_swish().conv("c", 16).gelu() + x
    y = y.concat(x.max_pool(3, 1, padding=1)).conv_transpose("d", 8, 2, stride=2).mish()
    return builder.graph(y.resize(0.5).lrn().global_average_pool().dense("e", 10))


@pytest.mark.sample(opencl={"any_device": []})
def test_a_network(any_device, rng):
    graph, x = small_network(), rng.standard_normal((2, 3, 24, 24), np.float32)
    wanted = net.compile(graph, "reference")(x)
    model = net.compile(graph, any_device, dtype="bfloat16")
    assert model.dtype == "bfloat16"
    assert model.memory().tensors < 0.7 * net.compile(graph, "reference").memory().tensors
    for given in x, x.astype(bfloat16):
        result = model(given)
        assert result.dtype == given.dtype
        assert 0 < np.linalg.norm(result - wanted) < 2e-2 * np.linalg.norm(wanted)


def test_a_file_of_bfloat16(any_device, tmp_path):
    import onnx
    from onnx import helper, numpy_helper

    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.BFLOAT16, (1, 1, 1, 2)) for n in "xy")
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"]),
        helper.make_node("Mul", ["c", "w"], ["y"]),
    ]
    weight = numpy_helper.from_array(np.full((1, 1, 1, 1), 1.5, bfloat16), "w")
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "g", [x], [y], [weight])), tmp_path / "m.onnx"
    )
    graph = net.load(tmp_path / "m.onnx")
    assert graph.parameters == 1
    result = net.compile(graph, any_device, dtype=bfloat16)(np.array([[[[2, 4]]]], bfloat16))
    assert_same(result.ravel(), np.array([4.5, 9], bfloat16))
