"""Normalisations and norms agree with PyTorch, as it exports them."""

import io

import numpy as np
import pytest

from opkernels import net

torch = pytest.importorskip("torch")
LAYERS = {
    "layer, over channels": lambda: ChannelsLast(torch.nn.LayerNorm(6)),
    "layer, over images": lambda: torch.nn.LayerNorm((6, 5, 7), eps=100.0, bias=False),
    "instance": lambda: torch.nn.InstanceNorm2d(6, affine=True),
    "group": lambda: torch.nn.GroupNorm(2, 6),
    "global response": lambda: ChannelsLast(GlobalResponse()),
}


class ChannelsLast(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class GlobalResponse(torch.nn.Module):
    def forward(self, x):
        norms = x.norm(p=2, dim=(1, 2), keepdim=True)
        return x / x.norm(p=1, dim=-1, keepdim=True) * (norms / norms.amin(-1, keepdim=True))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LAYERS)
def test_after_a_convolution(device, name):
    """The values' squares do not fit float16."""
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 6, 1), LAYERS[name](), torch.nn.Conv2d(6, 4, 1))
    for parameter in module.eval().requires_grad_(False).parameters():
        parameter.normal_()
    x, file = 1000 * torch.randn(2, 3, 5, 7), io.BytesIO()
    torch.onnx.export(module, (x,), file, dynamo=False, opset_version=17)
    graph, wanted = net.load(file.getvalue()), module.double()(x.double()).numpy()
    for dtype, bound in ("float32", 3e-6), ("float16", 3e-3):
        result = net.compile(graph, device, dtype=dtype)(x.numpy())
        assert np.linalg.norm(result - wanted) < bound * np.linalg.norm(wanted), dtype
