"""`functional`'s convolutions are differentiable, and PyTorch's transforms follow them."""

import functools
import os
from unittest import mock

import hypothesis
import pytest
import torch
from torch.nn import functional as theirs

from opkernels import functional
from opkernels.functional import _autograd

NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
BOUNDS = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 6e-3}
ALL = bool(os.environ.get("OPKERNELS_TEST_ALL"))
pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Using padding='same'"),
    pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True),
]


@functools.cache
def op_info(name):
    """Importing PyTorch's test suite would freeze its flags, and change Hypothesis's settings."""
    if not os.environ.get("CI"):
        pytest.importorskip("expecttest", reason="PyTorch's test suite needs it")
    with mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db
    hypothesis.settings.load_profile("seeded")
    return next(each for each in op_db if each.name == f"nn.functional.{name}")


def samples(name, device, dtype):
    for sample in op_info(name).sample_inputs(device, dtype, requires_grad=True):
        yield [sample.input, *sample.args], sample.kwargs


def is_usual(name, dtype):
    """Each dtype needs builds of its own, so in the narrower ones 2-D stands for the others."""
    if dtype == torch.float32:
        return "2d" in name
    return dtype.itemsize > 2 or (name, dtype) == ("conv2d", torch.bfloat16)


def leaves(device, *shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator).to(device, dtype).requires_grad_() for s in shapes]


def assert_close(result, exact, bound=None):
    assert result.shape == exact.shape
    difference = result.double().cpu() - exact.cpu()
    assert difference.norm() <= (bound or BOUNDS[result.dtype]) * exact.double().cpu().norm()


@pytest.mark.long
@pytest.mark.xdist_group("PyTorch's samples")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[pytest.mark.exhaustive] * (not is_usual(name, dtype)))
        for name in NAMES
        for dtype in BOUNDS
    ],
    ids=str,
)
def test_pytorchs_own_samples(device, name, dtype):
    for args, settings in samples(name, device, dtype):
        wide = [
            a.detach().cpu().double().requires_grad_() if torch.is_tensor(a) else a for a in args
        ]
        y, exact = (
            getattr(functional, name)(*args, **settings),
            getattr(theirs, name)(*wide, **settings),
        )
        assert y.dtype == dtype
        assert_close(y, exact)
        y.backward(gradient := torch.rand_like(y))
        exact.backward(gradient.cpu().double())
        for ours, other in zip(args, wide, strict=True):
            if torch.is_tensor(ours):
                assert_close(ours.grad, other.grad)


@pytest.mark.xdist_group("PyTorch's samples")
@pytest.mark.parametrize("name", NAMES)
def test_derivatives_match_finite_differences(device, name):
    for args, settings in list(samples(name, device, torch.float64))[:: 1 if ALL else 5]:
        call, checks = functools.partial(getattr(functional, name), **settings), {"fast_mode": True}
        torch.autograd.gradcheck(call, args, check_forward_ad=True, **checks)
        torch.autograd.gradgradcheck(call, args, check_fwd_over_rev=True, **checks)


def test_derivatives_of_borders_and_of_a_long_output_padding(device):
    args = leaves(device, (2, 2, 5, 4), (2, 2, 3, 2), 2)
    for call in (
        functools.partial(functional.conv2d, stride=2, padding="same", padding_mode="symmetric"),
        functools.partial(
            functional.conv_transpose2d, stride=(1, 2), padding=1, output_padding=(2, 3)
        ),
    ):
        assert torch.equal(call(*args).detach(), call(*(a.detach() for a in args)))
        torch.autograd.gradcheck(call, args)
        torch.autograd.gradgradcheck(call, args, fast_mode=True)


def test_a_strided_gradient(device):
    x = torch.ones(1, 1, 2, device=device, requires_grad=True)
    y = functional.conv_transpose1d(x, torch.full((1, 1, 1), 2.0, device=device), stride=2)
    y.backward(torch.tensor([[[1.0, 10, 100]]], device=device))
    assert x.grad.tolist() == [[[2, 200]]]


@pytest.mark.parametrize("channels_last", [False, True])
def test_opcheck(device, channels_last):
    x, weight, bias, dy = leaves(
        device, (2, 4, 7, 6), (6, 2, 3, 3), 6, (2, 6, 4, 3), dtype=torch.float32
    )
    s = _autograd.Settings(
        [2, 2], [1, 1, 1, 1], [1, 1], 2, "zeros", channels_last, False, None, None
    )
    calls = {
        "convolution": (x, weight, bias, *s),
        "input_gradient": (dy, weight, None, [7, 6], *s),
        "weight_gradient": (x, dy, [3, 3], torch.float32, channels_last, *s),
        "bias_gradient": (dy, torch.float32, None),
    }
    for name, args in calls.items():
        assert set(torch.library.opcheck(getattr(torch.ops.opkernels, name), args).values()) == {
            "SUCCESS"
        }


def network(library, x, weight, bias):
    y = library.conv2d(x, weight, bias, 2, 1).tanh()
    return library.conv_transpose2d(y, weight, None, 2, 1, 1).square().sum()


SHAPES = (3, 2, 6, 6), (4, 2, 3, 3), 4


@pytest.mark.parametrize("dims", [(0, None, None), (None, 0, None), (1, 0, 0), (None, None, 0)])
def test_gradients_for_each_sample(device, dims):
    args = [
        a if dim is None else torch.stack([a, 2 * a, -a], dim)
        for a, dim in zip(leaves(device, *SHAPES), dims, strict=True)
    ]
    ours, exact = (
        torch.vmap(torch.func.grad(functools.partial(network, library), (0, 1, 2)), dims)(*args)
        for library in (functional, theirs)
    )
    for pair in zip(ours, exact, strict=True):
        assert_close(*pair)


def test_a_hessian(device):
    x, weight, bias = leaves(device, *SHAPES)
    ours, exact = (
        torch.func.hessian(functools.partial(network, each, x, weight))(bias)
        for each in (functional, theirs)
    )
    assert_close(ours, exact)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_graph_compiles(device, dynamic):
    call = torch.compile(
        lambda *args: network(functional, *args),
        fullgraph=True,
        dynamic=dynamic,
        backend="aot_eager",
    )
    for batch in 3, 5:
        args = leaves(device, (batch, 2, 2 * batch, 6), *SHAPES[1:])
        ours, exact = (torch.autograd.grad(y, args) for y in (call(*args), network(theirs, *args)))
        for pair in zip(ours, exact, strict=True):
            assert_close(*pair)


def test_autocast_keeps_float32_parameters(device):
    args = leaves(device, *SHAPES, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        y = functional.conv2d(*args)
    assert y.dtype == torch.bfloat16
    exact = theirs.conv2d(*(a.double() for a in args))
    for ours, other in zip(
        *(torch.autograd.grad(z.square().sum(), args) for z in (y, exact)), strict=True
    ):
        assert ours.dtype == torch.float32
        assert_close(ours, other, 1e-2)
