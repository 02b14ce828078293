"""The gradient operators, and `functional`'s, beside PyTorch's."""

import numpy as np
import pytest
import torch

import opkernels
from opkernels import (
    conv_grad_bias,
    conv_grad_input,
    conv_grad_weight,
    conv_transpose,
    functional,
    testing,
)
from opkernels._kernels.conv.accuracy import BOUNDS
from opkernels._runtime import discovery
from opkernels._runtime.plan import Plan
from opkernels.conv_grad_weight import tensor_cores

SIZES = {1: (37,), 2: (9, 12), 3: (6, 7, 9)}


def error(result, exact):
    result = opkernels.to_host(result).astype(float)
    assert result.shape == exact.shape
    return np.linalg.norm(result - np.asarray(exact)) / np.linalg.norm(exact)


@pytest.mark.sample(opencl={"rank": [2], "mode": ["reflect"]})
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("rank", SIZES)
def test_against_autograd(any_device, rng, rank, mode):
    settings = {
        "stride": (1, 2, 3)[-rank:],
        "padding": 2,
        "dilation": (2, 1, 2)[-rank:],
        "groups": 2,
    }
    kind = getattr(torch.nn, f"Conv{rank}d")
    layer = kind(4, 6, (2, 3, 3)[-rank:], **settings, padding_mode=mode, dtype=torch.float64)
    x = torch.tensor(rng.standard_normal((3, 4, *SIZES[rank])), requires_grad=True)
    (y := layer(x)).backward(dy := torch.tensor(rng.standard_normal(y.shape)))
    settings["padding_mode"], weight = mode, layer.weight.detach().numpy()
    seen, dy, kernels = opkernels.to_device((x.detach().numpy(), dy.numpy(), weight), any_device)

    results = [
        (
            conv_grad_input.op(
                dy, conv_grad_input.Param(weight, SIZES[rank], **settings), any_device
            ),
            x,
        ),
        (
            conv_grad_weight.op(
                (seen, dy), conv_grad_weight.Param(weight.shape[2:], **settings), any_device
            ),
            layer.weight,
        ),
        (conv_grad_bias.op(dy, conv_grad_bias.Param(), any_device), layer.bias),
        (getattr(functional, f"conv{rank}d_input")(x.shape, kernels, dy, **settings), x),
        (
            getattr(functional, f"conv{rank}d_weight")(seen, weight.shape, dy, **settings),
            layer.weight,
        ),
    ]
    for result, leaf in results:
        assert type(result) is type(dy)
        assert error(result, leaf.grad) < 1e-14


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("groups", [1, 16])
def test_a_long_sum_keeps_its_bound(device, rng, groups, layout):
    """Half a million positive products would stall a bfloat16 sum, and spoil one running sum."""
    x, dy = rng.random((2, 8, 16, 256, 256), np.float32)
    x, dy = (a if layout == "NCHW" else np.moveaxis(a, 1, 3).copy() for a in (x, dy))
    param = conv_grad_weight.Param(1, groups=groups, layout=layout)
    exact = conv_grad_weight.op((x, dy), param, "reference")
    assert error(conv_grad_weight.op((x, dy), param, device), exact) < BOUNDS["float32"][0]
    ones = np.ones(x.shape, "bfloat16")
    sums = conv_grad_bias.op(ones, conv_grad_bias.Param(layout=layout, dtype="float32"), device)
    assert sums.tolist() == [8 * 256 * 256] * 16


def test_the_threads_do_not_change_a_bit(rng, threads):
    x, dy, results = *rng.standard_normal((2, 16, 24, 30, 30), np.float32), set()
    for count in 1, 2, 5:
        threads(count)
        results.add(conv_grad_weight.op((x, dy), conv_grad_weight.Param(3, padding=1)).tobytes())
    assert len(results) == 1


def check_channels_first_in_slabs(device, monkeypatch):
    monkeypatch.setattr(tensor_cores, "MAX_WORKSPACE", 1 << 15)
    case = testing.Case(
        conv_grad_weight.Param(3, padding=1), ((5, 9, 9, 11), (5, 20, 9, 11)), "float16"
    )
    for kernel in testing.kernels(device, "conv_grad_weight"):
        if kernel.name.endswith("64x64"):
            testing.Checker().check(kernel, device, case)


def test_channels_first_in_slabs(cuda, monkeypatch):
    check_channels_first_in_slabs(cuda, monkeypatch)


def on_hopper(family, case):
    traits = discovery.find("cuda").traits
    kernels = [k for k in testing.kernels("cuda", family) if "hopper" in k.name]
    if not kernels:
        pytest.skip("needs Hopper")
    able = [k for k in kernels if not k.why_unsupported(case.problem, traits)]
    assert able
    return able, traits


@pytest.mark.parametrize(("taps", "ins", "outs"), [(1, 200, 40), (3, 24, 136)])
def test_every_schedule_of_hoppers_weight_gradient(pretend, rng, taps, ins, outs):
    """Splits are many steps long, and some of a cluster's blocks have no rows to write."""
    pretend(processors=36)
    param = conv_grad_weight.Param(taps, padding="same", layout="NHWC", dtype="float32")
    param, shapes = param._replace(inputs_last=True), ((5, 19, 24, ins), (5, 19, 24, outs))
    maps = tuple(rng.integers(-8, 9, shape).astype(np.float16) for shape in shapes)
    case, src = testing.Case(param, shapes, "float16"), opkernels.to_device(maps, "cuda")
    exact = conv_grad_weight.op(maps, param, "reference")
    kernels, traits = on_hopper("conv_grad_weight", case)
    for way in (way for kernel in kernels for way in kernel.variants(case.problem, traits)):
        out = opkernels.to_device(np.full_like(exact, np.nan), "cuda")
        Plan(case.problem, way, param, discovery.find("cuda"))(src, out=out)
        assert np.array_equal(opkernels.to_host(out), exact), vars(way)


@pytest.mark.parametrize(
    ("taps", "padding"), [((3, 3), 1), ((1, 1), 0), ((1, 1), 1), ((2, 3, 2), 0)]
)
def test_a_block_takes_many_phases(pretend, rng, taps, padding):
    pretend(processors=4)
    layout, shape = ("NHWC", (3, 17, 19, 80)) if len(taps) == 2 else ("NDHWC", (2, 5, 7, 9, 80))
    weight, bias = rng.standard_normal((80, 72, *taps)), rng.standard_normal(72)
    param = conv_transpose.Param(
        weight, bias, stride=2, padding=padding, output_padding=1, layout=layout
    )
    case = testing.Case(param, shape, "float16")
    for kernel in on_hopper("conv_transpose", case)[0]:
        testing.Checker().check(kernel, "cuda", case)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (
            lambda x: conv_grad_input.op(x, conv_grad_input.Param(np.ones((4, 2, 3, 3)), 9)),
            ValueError,
            r"src must have shape \(1, 4, 7, 7\)",
        ),
        (
            lambda x: conv_grad_weight.op((x, x), conv_grad_weight.Param(3)),
            ValueError,
            r"gradient must have shape \(1, 4, 3, 3\)",
        ),
        (
            lambda x: conv_grad_weight.op((x, x.astype(float)), conv_grad_weight.Param(1)),
            TypeError,
            "one dtype",
        ),
        (
            lambda x: conv_grad_weight.op(x, conv_grad_weight.Param(1)),
            ValueError,
            "src must be x and gradient",
        ),
        (
            lambda x: conv_grad_weight.op((x, x), conv_grad_weight.Param(1, groups=3)),
            ValueError,
            "groups must divide",
        ),
        (
            lambda x: conv_grad_bias.op(x[0, 0], conv_grad_bias.Param()),
            ValueError,
            "three, four or five axes",
        ),
        (lambda x: conv_grad_bias.Param(dtype="int32"), TypeError, "dtype must be None or"),
        (
            lambda x: functional.conv2d_weight(x, (4, 3, 1, 1), x),
            ValueError,
            r"weight_size must be \(4, 4, 1, 1\)",
        ),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message):
        call(np.ones((1, 4, 5, 5), np.float32))


def test_a_size_must_be_a_whole_shape():
    x, weight, dy = (np.ones(shape, "f") for shape in [(1, 2, 5, 5), (4, 2, 3, 3), (1, 4, 3, 3)])
    with pytest.raises(
        ValueError, match=r"input_size must .* not an array of shape \(1, 2, 5, 5\)"
    ):
        functional.conv2d_input(x, weight, dy)
    with pytest.raises(ValueError, match=r"weight_size must be the whole shape.* not \(3, 3\)"):
        functional.conv2d_weight(x, (3, 3), dy)
