"""PyTorch's tracers and transforms get the right value or a refusal."""

import numpy as np
import pytest

from opkernels import conv2d, functional, net, pool

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SHAPE = 1, 1, 2, 2


def calls(device):
    param, ones = conv2d.Param(np.ones(SHAPE)), np.ones(SHAPE, "f")
    builder = net.Builder("pooling")
    return [
        lambda v: conv2d.op(v, param),
        lambda v: functional.conv2d(ones, v),
        lambda v: functional.convolve2d(v[0, 0], [[1]]),
        lambda v: conv2d.op(ones, conv2d.Param(v)),
        lambda v: conv2d.op(ones, conv2d.Param(ones[..., :1, :1]), residual=v),
        lambda v: pool.op(v, pool.Param("max")),
        conv2d.plan(SHAPE, "float32", param, device),
        net.compile(builder.graph(builder.input("x", SHAPE).max_pool(2, 2)), device),
    ]


class Module(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, v):
        return self.call(v)


def make_fx(**settings):
    from torch.fx.experimental.proxy_tensor import make_fx

    return lambda call, x: make_fx(lambda v: call(v), **settings)(x)


def dual(call, x):
    with torch.autograd.forward_ad.dual_level():
        call(torch.autograd.forward_ad.make_dual(x, x))


TRACERS = {
    "make_fx": (make_fx(), "cannot record"),
    "pre-dispatch": (make_fx(pre_dispatch=True), "cannot record"),
    "symbolic": (make_fx(tracing_mode="symbolic"), "cannot record"),
    "dual": (dual, "tangent"),
    "fake": (lambda f, x: f(torch._subclasses.FakeTensorMode().from_tensor(x)), "FakeTensor"),
    "export": (lambda f, x: torch.export.export(Module(f), (x,)), "cannot record"),
    "jit": (lambda f, x: torch.jit.trace(Module(f), x), "cannot record"),
    "fx": (lambda f, x: torch.fx.symbolic_trace(Module(f)), "Proxy|symbolically traced"),
    "jvp": (lambda f, x: torch.func.jvp(f, (x,), (x,)), "torch.func"),
    "grad": (lambda f, x: torch.func.grad(Module(f))(x), "torch.func"),
    "functionalize": (lambda f, x: torch.func.functionalize(Module(f))(x), "torch.func"),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("name", TRACERS)
def test_a_tracer_is_refused(device, name):
    (trace, cause), x = TRACERS[name], torch.ones(SHAPE, device=device)
    for call in calls(device):
        call(x)  # A cached plan must not get past the check.
        with pytest.raises((TypeError, ValueError), match=cause):
            trace(call, x)


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("name", ["make_fx", "pre-dispatch", "symbolic", "export", "jit"])
def test_a_trace_of_a_convolution_replays(device, name):
    def call(v):
        return functional.conv2d(v, v)

    call(x := torch.ones(SHAPE, device=device))
    traced = TRACERS[name][0](call, x)
    assert (traced.module() if name == "export" else traced)(3 * x).item() == 36


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_a_compiled_function_calls_us_between_its_graphs(device):
    for call, expected in zip(calls(device), [24, 24, 24, 24, 28, 6, 24, 6], strict=True):
        torch.compiler.reset()
        compiled = torch.compile(lambda v, call=call: call(v * 2).sum(), backend="aot_eager")
        compiled(torch.ones(SHAPE, device=device))
        assert float(compiled(torch.full(SHAPE, 3.0, device=device))) == expected


def test_pytorch_may_be_imported_after_the_first_call(python):
    program = """
import numpy as np
from opkernels import functional as F
w = np.ones((1, 1, 2, 2), "f")
F.conv2d(w, w)
import torch
compiled = torch.compile(lambda v: F.conv2d(v + 1, w) * 2, backend="eager")
print([compiled(torch.full(w.shape, n)).item() for n in (1.0, 2.0)])
"""
    assert python(program) == "[16.0, 24.0]"


def test_a_custom_operator_can_be_traced():
    param = conv2d.Param([[[[2]]]])

    @torch.library.custom_op("opkernels_tests::twice", mutates_args=())
    def twice(v: torch.Tensor) -> torch.Tensor:
        return conv2d.op(v, param)

    twice.register_fake(torch.empty_like)
    assert make_fx()(twice, torch.ones(SHAPE))(torch.full(SHAPE, 3.0)).sum() == 24
