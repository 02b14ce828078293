"""Networks that are built on norms agree with ONNX Runtime, from both of PyTorch's exporters."""

import functools
import os

import pytest

from opkernels import group_norm, layer_norm, net, pool, reduce
from opkernels._core.tensor import TensorSpec
from opkernels.net import passes
from opkernels.net.lowering import lowered

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class UNet(nn.Module):
    shape, norms = (1, 3, 24, 32), 6

    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = self.block(3, 8), self.block(8, 16), self.block(16, 8)
        self.grow, self.head = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(8, 2, 1)

    @staticmethod
    def block(ins, outs):
        return nn.Sequential(
            nn.Conv2d(ins, outs, 3, padding=1), nn.InstanceNorm2d(outs, affine=True),
            nn.LeakyReLU(), nn.Conv2d(outs, outs, 3, padding=1), nn.InstanceNorm2d(outs), nn.ReLU(),
        )  # fmt: skip

    def forward(self, x):
        skip = self.down(x)
        low = self.middle(F.max_pool2d(skip, 2))
        return self.head(self.up(torch.cat([skip, self.grow(low)], 1)))


class UNet3d(nn.Module):
    shape, norms = (1, 1, 8, 12, 10), 1

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.InstanceNorm3d(8), nn.ReLU())
        self.middle = nn.Sequential(nn.Conv3d(8, 16, 3, padding=1), nn.BatchNorm3d(16), nn.ReLU())
        self.grow, self.head = nn.ConvTranspose3d(16, 8, 2, 2), nn.Conv3d(24, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        smooth = F.interpolate(F.avg_pool3d(skip, 2), scale_factor=2, mode="trilinear")
        return self.head(
            torch.cat([skip, smooth, self.grow(self.middle(F.max_pool3d(skip, 2)))], 1)
        )


class VaeDecoder(nn.Module):
    shape, norms = (1, 4, 6, 5), 4

    def __init__(self):
        super().__init__()
        self.stem, self.residual = nn.Conv2d(4, 32, 3, padding=1), self.layer(32)
        self.norm, self.qkv, self.out = nn.GroupNorm(8, 32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), self.layer(32), self.layer(3))

    @staticmethod
    def layer(outs):
        return nn.Sequential(
            nn.GroupNorm(8, 32, 1e-6), nn.SiLU(), nn.Conv2d(32, outs, 3, padding=1)
        )

    def forward(self, x):
        x = self.stem(x)
        x = x + self.residual(x)
        tokens = self.norm(x.flatten(2)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(*self.qkv(tokens)[:, None].chunk(3, -1))[:, 0]
        return self.up(x + self.out(mixed).transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads.unbind()).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ViT(nn.Module):
    shape, norms = (2, 3, 16, 16), 6

    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 32, 4, 4), nn.Linear(32, 10)
        self.token, self.places = (nn.Parameter(torch.randn(1, n, 32)) for n in (1, 17))
        self.blocks = nn.Sequential(Block(), Block(), nn.LayerNorm(32))

    def forward(self, x):
        patches = self.patches(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(x.shape[0], -1, -1), patches], 1) + self.places
        return F.normalize(self.head(self.blocks(tokens)[:, 0]))


# Before opset 17, a layer norm is written in basic operators.
EXPORTERS = {"legacy": {"dynamo": False, "opset_version": 14}, "dynamo": {"dynamo": True}}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(kind, exporter):
        if exporter == "dynamo":
            pytest.importorskip("onnxscript")
        torch.manual_seed(0)
        module, x = kind().eval().requires_grad_(False), torch.randn(kind.shape)
        for parameter in module.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter) * (parameter.ndim == 1))
        path = tmp_path_factory.mktemp("exported") / "model.onnx"
        torch.onnx.export(module, (x,), path, **EXPORTERS[exporter])
        return path, x.numpy()

    return export


pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.xdist_group("normalised networks"),
    pytest.mark.parametrize("exporter", EXPORTERS),
    pytest.mark.parametrize("kind", [UNet, UNet3d, VaeDecoder, ViT]),
]


@pytest.mark.sample(opencl={"kind": [ViT], "exporter": ["dynamo"]})
def test_against_onnx_runtime(device, exported, oracle, error, kind, exporter):
    path, x = exported(kind, exporter)
    (wanted,), graph = oracle(path, x).values(), net.load(path)
    assert error(net.compile(graph, device)(x), wanted) < 1e-5
    if exporter == "legacy" and (kind is ViT or os.environ.get("OPKERNELS_TEST_ALL")):
        assert error(net.compile(graph, device, dtype="float16")(x), wanted) < 5e-3


def test_each_norm_is_one_step(exported, kind, exporter):
    path, x = exported(kind, exporter)
    graph = net.load(path)
    program = lowered(graph, dict.fromkeys(graph.inputs, TensorSpec.of(x))).program(graph.outputs)
    params = [
        step.param
        for step in passes.rewritten(passes.fuse_norms(program), passes.ParamCache()).steps
    ]
    norms = [p for p in params if isinstance(p, layer_norm.Param | group_norm.Param)]
    assert len(norms) == kind.norms
    assert (
        sum(bool(getattr(p, "activation", None)) for p in norms)
        == {UNet: 6, UNet3d: 1, VaeDecoder: 3, ViT: 0}[kind]
    )
    assert not any(
        isinstance(p, reduce.Param) or (isinstance(p, pool.Param) and not p.size) for p in params
    )
