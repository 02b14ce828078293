"""`conv2d` and `conv_transpose2d` beside PyTorch's, and weights that change."""

import functools

import numpy as np
import pytest

import opkernels
from opkernels import conv2d, functional
from opkernels._core.tensor import TensorSpec
from opkernels._runtime import discovery
from opkernels._runtime.plan import Plan
from opkernels.functional import _layers, _live

torch = pytest.importorskip("torch")
CALLS = [
    ("conv2d", (2, 6, 9, 11), (8, 6, 3, 3), (2, 1)),
    ("conv2d", (6, 9, 11), (8, 3, 2, 4), (1, "same", (2, 1), 2)),
    ("conv2d", (0, 6, 9, 11), (8, 6, 1, 1), ([2], "valid")),
    ("conv_transpose2d", (2, 6, 5, 4), (6, 4, 3, 2), ((2, 3), (1, 0), (1, 2), 2, (1, 2))),
    ("conv_transpose2d", (6, 5, 4), (6, 8, 2, 2), (2,)),
]


def close(result, wanted, bound=1e-5):
    result = opkernels.to_host(result)
    assert result.shape == wanted.shape
    return np.linalg.norm(result - np.asarray(wanted)) <= bound * np.linalg.norm(wanted)


def theirs(name, *arrays_and_settings):
    given = (torch.tensor(a, dtype=float) if hasattr(a, "ndim") else a for a in arrays_and_settings)
    return getattr(torch.nn.functional, name)(*given).numpy()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "shape", "filters", "settings"), CALLS)
def test_the_arguments_are_pytorchs(device, rng, name, shape, filters, settings):
    x, weight, bias = (rng.standard_normal(s, np.float32) for s in (shape, filters, 8))
    wanted = theirs(name, x, weight, bias, *settings)
    there = opkernels.to_device((x, weight, bias), device)
    for arrays in (x, weight, bias), there, (there[0], weight, bias), (*there[:2], bias):
        y = getattr(functional, name)(*arrays, *settings, device=device)
        assert type(y) is type(arrays[0])
        assert close(y, wanted)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_tensors_keep_their_memory_format(device, rng, name):
    x, weight, bias = (rng.standard_normal(s, np.float32) for s in ((2, 8, 7, 9), (8, 8, 3, 3), 8))
    place = "cuda" if device == "cuda" else "cpu"
    for memory in torch.contiguous_format, torch.channels_last:
        tensors = (
            torch.tensor(a, device=place).contiguous(memory_format=memory) for a in (x, weight)
        )
        y = getattr(functional, name)(*tensors, torch.tensor(bias, device=place), device=device)
        assert y.device.type == place
        assert y.is_contiguous(memory_format=memory)
        assert close(y, theirs(name, x, weight, bias))


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_weights_that_change_in_place_are_honoured(device, rng, name):
    x, weight, bias = (rng.standard_normal(s, np.float32) for s in ((1, 8, 7, 9), (8, 8, 3, 3), 8))
    there, results = opkernels.to_device((x, weight.copy(), bias.copy()), device), []
    for changed, place in [(1, (0, 0, 0, 0)), (1, (5, 2, 1, 2)), (1, (7, 7, 2, 2)), (2, 3)]:
        (x, weight, bias)[changed][place] = there[changed][place] = np.float32(len(results) + 50)
        results.append((getattr(functional, name)(*there), theirs(name, x, weight, bias)))
    assert all(close(*pair) for pair in results)


def test_weights_that_stay_the_same_are_packed_once(rng, monkeypatch):
    x, weight = rng.standard_normal((1, 8, 7, 9), np.float32), rng.standard_normal((8, 8, 3, 3))
    first = functional.conv2d(x, weight)
    monkeypatch.setattr(conv2d, "Param", None)
    assert np.array_equal(functional.conv2d(x, weight.copy()), first)


def test_the_layers_that_are_kept_are_bounded(rng, monkeypatch):
    monkeypatch.setattr(_layers, "BYTES_KEPT", 10_000)
    for _ in range(9):
        functional.conv2d(np.ones((8, 3, 3)), rng.random((8, 8, 3, 3)), device="reference")
    assert len(_layers._kept) == 2


@pytest.mark.parametrize("device", ["opencl", "cuda"], indirect=True)
def test_a_devices_weights_never_reach_the_host(device, rng, monkeypatch):
    x, weight, bias = (rng.standard_normal(s) for s in ((1, 8, 7, 9), (8, 8, 3, 6), 8))
    there = opkernels.to_device((x.astype("float32"), weight, bias.astype("float16")), device)
    with monkeypatch.context() as patch:
        patch.setattr(type(discovery.find(device)), "download", None)
        y = functional.conv2d(there[0], there[1][:, :, :, ::2], there[2])
    assert close(y, theirs("conv2d", x, weight[..., ::2], bias.astype("float16")))


@pytest.mark.sample(opencl={"dtype": ["float32"], "layer": ["dense", "row"]})
@pytest.mark.parametrize("layer", ["dense", "first", "depthwise", "row", "deep"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_each_kernel_gets_the_bits_that_the_host_would_pack(device, plans, rng, dtype, layer):
    shape, filters = {
        "dense": ((2, 9, 10, 24), (40, 12, 3, 3)),
        "first": ((1, 12, 12, 3), (16, 3, 3, 3)),
        "depthwise": ((1, 9, 10, 16), (16, 1, 3, 3)),
        "row": ((1, 1, 1, 70), (50, 70, 1, 1)),
        "deep": ((1, 3, 3, 512), (256, 512, 3, 3)),  # The host packs it in several pieces.
    }[layer]
    x, weight, bias = (rng.standard_normal(s, np.float32) for s in (shape, filters, filters[0]))
    weight[1, 0, 0, 0], weight[2, 0, 0, 0] = np.inf, np.nan
    x, settings = x.astype(dtype), {"groups": shape[3] // filters[1], "layout": "NHWC"}
    found, there = discovery.find(device), opkernels.to_device((x, weight, bias), device)
    make, param = (
        functools.partial(conv2d.Param, **settings),
        conv2d.Param(weight, bias, **settings),
    )
    with found.selected():
        live = _live.Layer(make, list(map(TensorSpec.of, (weight, bias))), False, found, there[0])
    for plan in plans(x, param, device, ("gemm", "direct"), heavy=True):
        if plan.kernel != "gemm_amx":
            y = live.plan(TensorSpec.of(x), None, True, plan.kernel)(there)
            assert np.array_equal(opkernels.to_host(y), plan(x), equal_nan=True), plan.kernel


@pytest.mark.parametrize("taps", [(3, 3), (1, 7), (3, 3, 3)])
def test_the_cpu_transforms_live_weights(rng, taps):
    x, weight = (
        rng.standard_normal((n, 20, *s), np.float32) for n, s in [(2, [9] * len(taps)), (40, taps)]
    )
    given = torch.tensor(x), torch.tensor(weight, requires_grad=True)
    y = getattr(functional, f"conv{len(taps)}d")(*given, method="winograd").detach()
    assert close(y, theirs(f"conv{len(taps)}d", x, weight))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"input": np.ones((1, 2, 5, 5), int)},
            TypeError,
            "input must have dtype float32 or float16",
        ),
        ({"input": np.ones((5, 5), "f")}, ValueError, r"input must be \(N, C, H, W\)"),
        ({"input": [[[1.0]]]}, TypeError, "input must be a NumPy"),
        ({"weight": np.ones((3, 3))}, ValueError, "weight must have shape"),
        ({"weight": "abc"}, TypeError, "weight must be an array"),
        (
            {"weight": torch.ones(4, 2, 3, 3, requires_grad=True)},
            ValueError,
            "weight requires grad",
        ),
        ({"bias": np.ones(5)}, ValueError, r"bias must have shape \(4,\)"),
        ({"stride": 1.0}, TypeError, "stride must be an integer"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"input": np.ones((1, 2, 5, 5), "f"), "weight": np.ones((4, 2, 3, 3))}
    assert functional.conv2d(**good, device="reference").shape == (1, 4, 3, 3)
    with pytest.raises(error, match=message):
        functional.conv2d(**good | change)


@pytest.mark.parametrize("limit", ["BYTES_KEPT", "PACKED_BYTES_KEPT"])
def test_a_layer_beyond_the_caches_limits_is_planned_once(monkeypatch, rng, limit):
    monkeypatch.setattr(_layers, limit, 1 << 10)
    x, weight = (rng.random(shape, np.float32) for shape in [(1, 64, 13, 13), (64, 64, 3, 3)])
    first = functional.conv2d(x, weight, method="winograd")
    monkeypatch.setattr(Plan, "__init__", lambda *_: pytest.fail("it was planned again"))
    assert np.array_equal(functional.conv2d(x, weight, method="winograd"), first)
