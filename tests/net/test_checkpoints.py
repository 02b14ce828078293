"""Trained ResNets from Hugging Face, and from folders."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
import skimage.data

import opkernels
from opkernels import net, preprocess
from opkernels.net.formats import hub

ESPRESSO, CATS = 967, range(281, 286)
SMALL = "timm/resnet18.a1_in1k"


def folder_of(name):
    try:
        return hub.folder_of(name)
    except OSError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs {name}")


@pytest.mark.sample(opencl={"name": ["microsoft/resnet-50"]})
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "timm/resnet50.a1_in1k", SMALL])
def test_coffee_is_espresso_and_chelsea_a_cat(name, device):
    folder_of(name)
    graph = net.load(name)
    param = preprocess.Param(**graph.preprocessing)
    for dtype in ["float32"] + ["float16"] * (device == "cuda" or (device, name) == ("cpu", SMALL)):
        model = net.compile(graph, device, dtype=dtype)
        coffee, chelsea = (
            opkernels.to_host(
                model(preprocess.op(opkernels.to_device(photo, device), param))
            ).argmax()
            for photo in (skimage.data.coffee(), skimage.data.chelsea())
        )
        assert coffee == ESPRESSO
        assert chelsea in CATS


@pytest.mark.parametrize(("name", "fraction"), [("microsoft/resnet-50", 0.875), (SMALL, 0.95)])
def test_the_preprocessing_is_the_configurations(name, fraction):
    graph = net.load(folder_of(name))
    assert graph.preprocessing == {
        "size": (224, 224), "fit": "crop", "crop_fraction": fraction, "method": "cubic",
        "antialias": True, "scale": 1 / 255,
        "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225),
    }  # fmt: skip
    assert graph.labels[ESPRESSO:][:1] == (() if name == SMALL else ("espresso",))


def test_resnet50_is_what_pytorch_makes_of_its_tensors(rng, error):
    torch = pytest.importorskip("torch")
    functional, folder = torch.nn.functional, folder_of("timm/resnet50.a1_in1k")
    t = {
        k: torch.tensor(v)
        for k, v in safetensors.numpy.load_file(folder / "model.safetensors").items()
    }

    def conv(x, layer, norm, stride=1):
        x = functional.conv2d(x, weight := t[f"{layer}.weight"], None, stride, weight.shape[2] // 2)
        return functional.batch_norm(
            x, *(t[f"{norm}.{p}"] for p in ("running_mean", "running_var", "weight", "bias"))
        )

    x = torch.tensor(rng.standard_normal((1, 3, 96, 64), np.float32))
    y = functional.max_pool2d(conv(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, blocks in enumerate([3, 4, 6, 3], 1):
        for i in range(blocks):
            at, stride = f"layer{stage}.{i}", 2 if stage > 1 and i == 0 else 1
            z = conv(conv(y, f"{at}.conv1", f"{at}.bn1").relu(), f"{at}.conv2", f"{at}.bn2", stride)
            y = y if i else conv(y, f"{at}.downsample.0", f"{at}.downsample.1", stride)
            y = (conv(z.relu(), f"{at}.conv3", f"{at}.bn3") + y).relu()
    wanted = functional.linear(y.mean((2, 3)), t["fc.weight"], t["fc.bias"])
    assert error(net.compile(net.load(folder))(x), wanted) < 1e-4


def change_config(**changes):
    def spoil(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return spoil


def change_tensors(change):
    def spoil(folder):
        change(tensors := safetensors.numpy.load_file(folder / "model.safetensors"))
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "it has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "it has no model.safetensors"),
        (lambda folder: os.truncate(folder / "model.safetensors", 99999), "safetensors is damaged"),
        (change_config(architecture="resnet18d"), "it is a resnet18d"),
        (change_config(architecture=None, model_type="vit"), "it is a vit"),
        (change_config(pretrained_cfg={}), "lacks 'input_size'"),
        (change_tensors(lambda t: t.pop("layer2.0.bn1.running_var")), "lack layer2.0.bn1_variance"),
        (
            change_tensors(lambda t: t.update({"layer1.0.se.weight": t["fc.bias"]})),
            "such as layer1.0.se",
        ),
    ],
)
def test_a_bad_folder_is_refused(tmp_path, spoil, message):
    for file in "config.json", "model.safetensors":
        shutil.copyfile(folder_of(SMALL) / file, tmp_path / file)
    spoil(tmp_path)
    with pytest.raises(opkernels.ModelError, match=message):
        net.load(tmp_path)
    shutil.rmtree(tmp_path)
