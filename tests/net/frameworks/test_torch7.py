import functools
import struct

import numpy as np
import pytest

from opkernels import ModelError, net
from tests.net.frameworks import networks
from tests.net.frameworks.networks import conv, window
from tests.net.frameworks.writers import Module, Raw, Storage, random, torch7

X = random(0, 2, 4, 6, 8) * 6
GAINS = np.float32([1, 2, 3, 4])
COLUMN, SAME, RELU = GAINS[:, None, None], Module("Identity"), Module("ReLU")
BORDER, WIDTHS = {"pad_l": 1, "pad_r": 2, "pad_t": 3, "pad_b": 0}, ((0, 0), (0, 0), (3, 0), (1, 2))


def test_enet_agrees_with_opencv(device, opencv4, agrees, rng, tmp_path):
    files = networks.enet().save(tmp_path)
    x = np.float32(rng.permutation(3 * 16 * 24).reshape(1, 3, 16, 24) / 500 - 1)  # with no ties
    graph = agrees(files, x, opencv4(files, x), device)
    assert graph.inputs["input"].shape == (None, 3, None, None)


def test_a_classifier_agrees_with_opencv(device, opencv4, agrees, rng, tmp_path):
    files = networks.torch_classifier().save(tmp_path)
    x = rng.standard_normal((2, 3, 24, 32), np.float32)
    agrees(files, x, opencv4(files, x), device)


KNOWN_TO_OPENCV = {
    "groups": conv(4, 6, (3, 2), (2, 1), (1, 0), groups=2),
    "DepthConcat": Module("DepthConcat", conv(4, 2, 4), conv(4, 3), dimension=2),
    "InstanceNormalization": Module(
        "InstanceNormalization", eps=1e-5, nOutput=4, weight=GAINS, bias=-GAINS
    ),
    "SpatialLPPooling": Module(
        "SpatialLPPooling",
        Module("Square"),
        Module("SpatialAveragePooling", ceil_mode=False, **window(2, 2)),
        Module("MulConstant", constant_scalar=4),
        Module("Sqrt"),
    ),
    "Reshape": Module("Reshape", size=Storage([8, 24]), batchMode=True),
    "ShaveImage": Module("ShaveImage", size=2),
    "MulConstant": Module("MulConstant", constant_scalar=3),
    "SpatialUpSamplingNearest": Module("SpatialUpSamplingNearest", scale_factor=3),
    "Tanh": Module("Tanh"),
    "Sigmoid": Module("Sigmoid"),
    "SoftMax": Module("SoftMax"),
}


@pytest.mark.parametrize("module", KNOWN_TO_OPENCV.values(), ids=KNOWN_TO_OPENCV)
def test_modules_agree_with_opencv(module, opencv4, agrees, tmp_path):
    files = Module("Sequential", module).save(tmp_path)
    agrees(files, X[:1], opencv4(files, X[:1]))


def pair(*modules):
    return Module("Sequential", Module("ConcatTable", SAME, RELU), *modules)


FORMULAS = {
    "old batch norm": (
        Module(
            "SpatialBatchNormalization", eps=1e-5, running_mean=GAINS, running_std=np.float64(GAINS)
        ),
        (X - COLUMN) * COLUMN,
    ),
    "old dropout": (Module("Dropout", p=0.25), 0.75 * X),
    "old ReLU": (Module("Threshold", threshold=0, val=1e-6), X.clip(0)),
    "LeakyReLU": (Module("LeakyReLU", negval=0.1), np.maximum(X, X / 10)),
    "ELU": (Module("ELU", alpha=2), np.where(X > 0, X, 2 * np.expm1(X))),
    "HardTanh": (Module("HardTanh", min_val=-1, max_val=0.5), X.clip(-1, 0.5)),
    "Power": (Module("Power", pow=3), X**3),
    "CMul": (Module("CMul", weight=COLUMN), X * COLUMN),
    "CAdd": (Module("CAdd", bias=COLUMN[None]), X + COLUMN),
    "Normalize": (
        Module("Normalize", p=2, eps=1e-10),
        X / np.linalg.norm(X, axis=-1, keepdims=True),
    ),
    "whole softmax": (
        Module("cudnn.SoftMax", mode="CUDNN_SOFTMAX_MODE_INSTANCE"),
        np.exp(X) / np.exp(X).sum((1, 2, 3), keepdims=True),
    ),
    "sum": (
        Module("SpatialAveragePooling", divide=False, **window((6, 8))),
        X.sum((2, 3), keepdims=True),
    ),
    "View": (Module("View", size=Storage([-1]), numInputDims=3), X.reshape(2, -1)),
    "View of one": (Module("View", size=Storage([1, 192])), X.reshape(2, -1)),
    "inn rounds up": (
        Module("inn.SpatialMaxPooling", **window(5, 4)),
        np.array(
            [[X[..., y : y + 5, x : x + 5].max((2, 3)) for x in (0, 4)] for y in (0, 4)]
        ).transpose(2, 3, 0, 1),
    ),
    "Concat at the root": (Module("Concat", RELU, SAME, dimension=2), np.hstack([X.clip(0), X])),
    "deep": (functools.reduce(lambda m, _: Module("Sequential", m), range(70), RELU), X.clip(0)),
    "View of all": (Module("View", size=Storage([-1, 48])), X.reshape(-1, 48)),
    "Transpose": (Module("Transpose", permutations=[[2, 3], [3, 4]]), X.transpose(0, 2, 3, 1)),
    "Narrow": (Module("Narrow", dimension=4, index=2, length=-2), X[..., 1:-1]),
    "Padding before": (
        Module("Padding", dim=3, pad=-2, value=5, index=2),
        np.insert(X, [1, 1], 5, 2),
    ),
    "Padding after": (
        Module("Padding", dim=1, pad=1, nInputDim=3, value=0, index=2),
        np.insert(X, 3, 0, 1),
    ),
    "reflection": (Module("SpatialReflectionPadding", **BORDER), np.pad(X, WIDTHS, "reflect")),
    "zeros": (Module("SpatialZeroPadding", **BORDER), np.pad(X, WIDTHS)),
    "PixelShuffle": (
        Module("PixelShuffle", upscaleFactor=2),
        X.reshape(2, 2, 2, 6, 8).transpose(0, 3, 1, 4, 2).reshape(2, 1, 12, 16),
    ),
    "bilinear": (Module("SpatialUpSamplingBilinear", oheight=2, owidth=2), X[..., ::5, ::7]),
    "SelectTable": (pair(Module("SelectTable", index=-1)), X.clip(0)),
    "ParallelTable": (
        pair(Module("ParallelTable", Module("Abs"), SAME), Module("CSubTable")),
        abs(X) - X.clip(0),
    ),
    "FlattenTable": (
        pair(
            Module("ConcatTable", SAME, SAME),
            Module("FlattenTable"),
            Module("JoinTable", dimension=1, nInputDims=3),
        ),
        np.hstack([X, X.clip(0)] * 2),
    ),
    "DataParallelTable": (
        Module("DataParallelTable", RELU, Module("Tanh"), dimension=1),
        X.clip(0),
    ),
}


@pytest.mark.parametrize(("module", "wanted"), FORMULAS.values(), ids=FORMULAS)
def test_modules_follow_their_formulas(module, wanted, agrees, tmp_path):
    agrees(module.save(tmp_path), X, wanted)


def test_tensors_may_be_strided_views_of_cuda_storage(agrees, tmp_path):
    def start(index, kind):
        return struct.pack(f"<iii{len(kind)}s", 4, index, len(kind), kind)  # with no version

    storage = start(901, b"torch.CudaStorage") + struct.pack("<q9f", 9, *range(9))
    tensor = start(900, b"torch.CudaTensor") + struct.pack("<i5q", 2, 2, 3, 1, 2, 4) + storage
    files = Module("Linear", weight=Raw(tensor)).save(tmp_path)
    agrees(files, np.eye(3, dtype=np.float32), [[3, 4], [5, 6], [7, 8]])


def test_functions_are_passed_over(agrees, tmp_path):
    code = f"io.open('{tmp_path}/ran', 'w')".encode()
    closure = Raw(struct.pack("<iii", 8, 900, len(code)) + code + torch7(None))
    checkpoint = {
        "epoch": 3,
        "criterion": Module("MSECriterion"),
        "model": Module("ReLU", hook=closure),
    }
    (file := tmp_path / "checkpoint.net").write_bytes(torch7(checkpoint))
    agrees(file, X, X.clip(0))
    assert not (tmp_path / "ran").exists()


def test_modules_are_named_by_their_paths(tmp_path):
    inner = Module("Sequential", Module("Abs"), Module("Square"))
    files = Module("Sequential", Module("Tanh"), inner, Module("LSTM"), Module("x.Y")).save(
        tmp_path
    )
    with pytest.raises(ModelError, match=r"net\.t7.*LSTM \(3\); x\.Y \(4\)"):
        net.load(files)
    results = net.compile(net.load(files, outputs=["2.1", "2"]), "reference")(X)
    np.testing.assert_allclose(list(results.values()), [abs(np.tanh(X)), np.tanh(X) ** 2], 1e-6)
