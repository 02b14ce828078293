"""Convolution and its transpose in one, two and three dimensions, with every border."""

import numpy as np
import pytest
import torch
from torch.nn import functional as theirs

from opkernels import conv1d, conv2d, conv3d, conv_transpose, functional, testing
from opkernels._backends.cuda.traits import Traits
from opkernels._core.kernel import choose
from opkernels._core.tensor import TensorSpec
from opkernels._runtime import discovery
from opkernels.conv2d import choice, tuning_file
from opkernels.conv_gemm.cuda import hopper, mma, patch
from opkernels.conv_transpose import phases
from tests.conv.even_lines import check_channels_first_with_even_lines
from tests.conv.slabs import check_repacking_in_slabs

SIZES = {1: (37,), 2: (9, 11), 3: (6, 7, 9)}
TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.bfloat16: 6e-3}


def assert_close(result, exact):
    assert result.shape == exact.shape
    assert (result - exact).norm() <= TOLERANCES[result.dtype] * exact.norm()


def tensors(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


@pytest.mark.sample(opencl={"dtype": [torch.float64], "channels_last": [False]})
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("rank", [1, 3])
def test_against_pytorch(any_device, rank, dtype, channels_last):
    x, weight, bias = tensors(dtype, (2, 6, *SIZES[rank]), (6, 3, *(2, 3, 3)[-rank:]), 6)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    settings = {
        "stride": (2, 1, 3)[-rank:],
        "padding": 1,
        "dilation": (1, 2, 2)[-rank:],
        "groups": 2,
    }
    for name in f"conv{rank}d", f"conv_transpose{rank}d":
        result = getattr(functional, name)(x, weight, bias, **settings, device=any_device)
        assert result.dtype == dtype
        assert result.movedim(1, -1).is_contiguous() == channels_last
        assert_close(
            result, getattr(theirs, name)(x.double(), weight.double(), bias.double(), **settings)
        )


@pytest.mark.sample(opencl={"rank": [3]})
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("rank", SIZES)
def test_padding_modes_against_pytorch(any_device, rank, mode):
    x, weight = tensors(torch.float32, (2, 3, *SIZES[rank]), (4, 3, *[5] * rank))
    result = getattr(functional, f"conv{rank}d")(
        x, weight, padding=2, padding_mode=mode, device=any_device
    )
    padded = theirs.pad(x.double(), [2] * 2 * rank, mode)
    assert_close(result, getattr(theirs, f"conv{rank}d")(padded, weight.double()))


@pytest.mark.parametrize(
    ("mode", "padded"),
    [
        ("zeros", [0, 0, 0, 0, 1, 2, 3, 0]), ("reflect", [1, 2, 3, 2, 1, 2, 3, 2]),
        ("symmetric", [3, 3, 2, 1, 1, 2, 3, 3]), ("replicate", [1, 1, 1, 1, 1, 2, 3, 3]),
        ("circular", [3, 1, 2, 3, 1, 2, 3, 1]),
    ],
)  # fmt: skip
def test_padding_may_be_longer_than_the_source(any_device, mode, padded):
    param = conv1d.Param(np.ones((1, 1, 1)), padding=(4, 1), padding_mode=mode)
    assert conv1d.op(np.float64([[[1, 2, 3]]]), param, any_device).ravel().tolist() == padded


def test_depthwise_1d_keeps_its_channels_apart(any_device):
    x = np.float32([[1, 2, 3], [4, 5, 6]])
    y = functional.conv1d(x, np.ones((2, 1, 3)), padding=1, groups=2, device=any_device)
    assert y.tolist() == [[3, 6, 5], [9, 15, 11]]


@pytest.mark.sample(opencl={"activation": ["gelu"]})
@pytest.mark.parametrize("activation", ["gelu", "silu", "mish", "erf", "tanh", "softplus"])
def test_activations_keep_all_of_float64(device, rng, activation):
    x, param = (
        rng.standard_normal((1, 2, 50)),
        conv1d.Param(rng.standard_normal((3, 2, 3)), activation=activation),
    )
    plain = theirs.conv1d(torch.tensor(x), torch.tensor(param.weight))
    exact = getattr(theirs, activation, None) or getattr(torch, activation)
    assert_close(torch.tensor(conv1d.op(x, param, device)), exact(plain))


def test_each_module_takes_its_own_rank():
    param = conv3d.Param(np.ones((1, 1, 2, 2, 2)))
    with pytest.raises(ValueError, match=r"conv2d takes weights with 4 axes.*for conv3d"):
        conv2d.op(np.ones((1, 1, 2, 2, 2), "f"), param)
    with pytest.raises(ValueError, match=r"src must have five axes \(NCDHW\)"):
        conv3d.op(np.ones((1, 1, 2, 2), "f"), param)
    with pytest.raises(ValueError, match="for 3-D weights, layout must be one of 'NCDHW', 'NDHWC'"):
        conv3d.Param(param.weight, layout="NHWC")
    with pytest.raises(ValueError, match="stride must be an integer or 3 of them"):
        conv3d.Param(param.weight, stride=(1, 2))


def test_a_transposed_layer_has_the_same_limit_on_sizes(device):
    param = conv_transpose.Param(np.ones((1, 1, 1)), dilation=2**31)
    with pytest.raises(ValueError, match="must be at most 2147483647, not 2147483648"):
        conv_transpose.op(np.ones((1, 1, 4), np.float32), param, device)


def test_the_tuner_tells_ranks_and_borders_apart(rng):
    device, keys = discovery.find("cpu"), set()
    for shape, mode in [
        ((3, 3), "zeros"),
        ((3, 3), "reflect"),
        ((1, 3, 3), "zeros"),
        ((3,), "zeros"),
    ]:
        param = conv2d.Param(np.ones((1, 1, *shape)), padding=1, padding_mode=mode)
        keys.add(
            tuning_file.key(param._problem(TensorSpec.of(np.ones(param.weight.shape, "f"))), device)
        )
    assert len(keys) == 4


@pytest.mark.sample(opencl={"layout": ["NCDHW"]})
@pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])
def test_a_transposed_volume_in_slabs(device, rng, monkeypatch, layout):
    monkeypatch.setattr(phases, "SLAB_BYTES", 2000)
    weight, settings = (
        rng.standard_normal((4, 3, 4, 2, 1)),
        {"stride": (2, 2, 3), "padding": (1, 0, 0)},
    )
    param = conv_transpose.Param(weight, np.ones(3), activation="relu", layout=layout, **settings)
    (kernel,) = (
        k for k in testing.kernels(device, "conv_transpose") if isinstance(k, phases.Phases)
    )
    case = testing.Case(param, (2, 4, 9, 4, 4) if layout == "NCDHW" else (2, 9, 4, 4, 4), "float32")
    assert len(list(phases._slabs(case.problem, phases._classes(case.problem.axes)))) > 4
    testing.Checker().check(kernel, device, case)


@pytest.mark.parametrize("kernel", [*hopper.KERNELS, *mma.KERNELS, *patch.KERNELS], ids=str)
def test_channels_first_with_even_lines(cuda, kernel):
    if kernel not in testing.kernels(cuda):
        pytest.skip("it is for another card")
    check_channels_first_with_even_lines(cuda, kernel)


def test_a_channels_first_volume_is_repacked_in_slabs(cuda, monkeypatch):
    check_repacking_in_slabs(cuda, monkeypatch)


@pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])
@pytest.mark.parametrize("side", [64, 512])
def test_a_volume_needs_a_bounded_workspace(device, layout, side):
    shape = (1, 16, side, side, side) if layout == "NCDHW" else (1, side, side, side, 16)
    for param in (
        conv3d.Param(np.ones((16, 16, 3, 3, 3)), padding=1, layout=layout),
        conv_transpose.Param(np.ones((16, 16, 2, 2, 2)), stride=2, layout=layout),
    )[: 1 + (device == "cpu" and side == 64)]:
        operator = conv3d if isinstance(param, conv3d.Param) else conv_transpose
        assert operator.plan(shape, "float32", param, device).workspace <= 256 << 20


def test_a_card_takes_a_volume_on_its_tensor_cores():
    param = conv3d.Param(np.ones((32, 32, 3, 3, 3)), padding=1)
    problem = param._problem(TensorSpec.of(np.broadcast_to(np.float16(0), (2, 32, 256, 256, 256))))
    for traits, name in (
        (Traits(90, 132, 227 << 10), "gemm_hopper"),
        (Traits(80, 108, 163 << 10), "gemm_"),
    ):
        kernel = choose(choice.kernels(), problem, "cuda", traits)
        assert kernel.name.startswith(name)
        assert "general" not in kernel.name
