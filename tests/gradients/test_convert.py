"""`opkernels.torch.convert` changes what computes a model's convolutions, and nothing else."""

import copy
import io
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import opkernels
from opkernels.torch import convert

on_both = pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)


def model_on(device):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1, padding_mode="reflect"), nn.BatchNorm2d(16), nn.ReLU(),
        nn.Conv2d(16, 16, 7, padding="same", groups=16), nn.Conv2d(16, 32, 1), nn.Tanh(),
        nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.ConvTranspose2d(32, 3, 4, 2, 1),
    ).to(device)  # fmt: skip


def picture(device):
    return torch.randn(4, 3, 16, 20, generator=torch.Generator().manual_seed(0)).to(device)


def trained(model, x, steps=3):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimiser.zero_grad()
        (model(x) - x).square().mean().backward()
        optimiser.step()
    return torch.cat([each.detach().flatten() for each in model.parameters()])


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@on_both
@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])
def test_training_follows_pytorchs_and_repeats(device, memory):
    x, models = picture(device), [model_on(device).to(memory_format=memory) for _ in range(3)]
    first, second = (trained(convert(each), x) for each in models[:2])
    assert torch.equal(first, second)
    torch.testing.assert_close(first, trained(models[2], x), rtol=0, atol=1e-5)
    assert models[0](x).is_contiguous(memory_format=memory)


@on_both
@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])
def test_a_result_may_be_changed_in_place(device, memory):
    layers = nn.Conv2d(3, 6, 3), nn.ReLU(inplace=True), nn.Conv2d(6, 3, 3, padding=2)
    model, x = nn.Sequential(*layers).to(device, memory_format=memory), picture(device)
    ours = trained(convert(copy.deepcopy(model)), x)
    torch.testing.assert_close(ours, trained(model, x), rtol=0, atol=1e-5)


def test_tensors_stay_resizable():
    """FSDP frees its parameters by resizing them."""
    layer, x = convert(nn.Conv2d(3, 4, 3)), picture("cpu")
    (y := layer(x)).sum().backward()
    assert all(t.untyped_storage().resizable() for t in (x, y, layer.weight, layer.weight.grad))
    view = opkernels.to_host(x)
    assert view.ctypes.data == x.data_ptr()
    assert not x.untyped_storage().resizable()


def test_fx_and_the_flop_counter_see_the_layers():
    plain, x = model_on("cpu").eval(), picture("cpu").requires_grad_()
    model = convert(copy.deepcopy(plain))
    assert "opkernels.ConvTranspose2d(32, 3" in repr(model)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))
    counts = []
    for each in plain, model:
        del each[3]  # PyTorch counts a depthwise layer's gradient as a dense one's.
        each[0].padding_mode = "zeros"
        with FlopCounterMode(display=False) as counter:
            each(x).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("x", [None, picture("cpu").numpy()])
def test_an_input_must_be_a_tensor(x):
    with pytest.raises(TypeError, match="input must be a tensor"):
        convert(nn.Conv2d(3, 4, 3))(x)


def test_nothing_reaches_pytorchs_convolution():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(str(function))
            return function(*args, **kwargs or {})

    called, model = set(), convert(model_on("cpu"))
    with Recorder():
        trained(model, picture("cpu"), 1)
    assert {name for name in called if "conv" in name} == {"opkernels.convolution.default"}
    assert "opkernels.weight_gradient.default" in called


def test_parameters_hooks_and_checkpoints_stay():
    model, seen, file = model_on("cpu").eval(), [], io.BytesIO()
    nn.utils.parametrizations.weight_norm(model[4])
    plain, parameters = copy.deepcopy(model), list(model.parameters())
    model[0].register_forward_hook(lambda *_: seen.append(1))
    assert convert(convert(model)) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert [type(m[4]).__bases__[0].__module__ for m in (model, plain)] == [
        "opkernels.torch",
        "torch.nn.modules.conv",
    ]
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(picture("cpu")), plain(picture("cpu")))
    assert seen == [1]
    torch.save(model[-1], file)
    layer, x = torch.load(io.BytesIO(file.getvalue()), weights_only=False), torch.ones(1, 32, 3, 3)
    torch.testing.assert_close(layer(x, output_size=(7, 6)), plain[-1](x, output_size=(7, 6)))


def test_a_subclass_is_left_with_a_warning():
    with pytest.warns(UserWarning, match="stay on PyTorch's convolution.*: Own"):
        assert type(convert(type("Own", (nn.Conv2d,), {})(1, 1, 1))).__name__ == "Own"


@on_both
def test_export(device):
    model, x = convert(model_on(device)).eval(), picture(device)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert "opkernels.convolution" in str(program.graph)
    assert torch.equal(program.module()(x[:3]), model(x[:3]))


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.exhaustive), "cuda"], indirect=True
)
@pytest.mark.filterwarnings("ignore")
def test_inductor(device):
    x, models = (
        picture(device),
        [model_on(device).to(memory_format=torch.channels_last) for _ in range(2)],
    )
    ours = trained(torch.compile(convert(models[0]), fullgraph=True), x)
    torch.testing.assert_close(ours, trained(models[1], x), rtol=0, atol=1e-5)


def test_the_tf32_setting_is_honoured(cuda, monkeypatch):
    layer, x = convert(nn.Conv2d(64, 64, 3).cuda()), torch.randn(8, 64, 32, 32, device=cuda)
    exact, errors = nn.functional.conv2d(x.double(), layer.weight.double(), layer.bias.double()), []
    for allowed in False, True:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        errors.append((layer(x) - exact).norm() / exact.norm())
    assert errors[0] < 3e-6 < 3e-5 < errors[1] < 1e-3


def test_a_step_in_a_cuda_graph(cuda):
    x, models = picture(cuda), [convert(model_on(cuda)) for _ in range(2)]
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        trained(models[0], x, 1)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        result = trained(models[0], x, 1)
    for _ in range(3):
        graph.replay()
    assert torch.equal(result, trained(models[1], x, 4))


def test_the_example_reaches_the_same_loss(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--steps", "3", "-o", str(tmp_path / "plot.png")])
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples/train_with_pytorch.py"), run_name="__main__"
    )
    first, second = map(float, re.findall(r"loss of ([\d.]+)", capsys.readouterr().out))
    assert first == pytest.approx(second, abs=2e-4)
    assert (tmp_path / "plot.png").stat().st_size
