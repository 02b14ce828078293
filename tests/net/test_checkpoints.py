"""Trained ResNets from Hugging Face, and from folders."""

import json
import os
import shutil

import numpy as np
import onnx
import pytest
import safetensors.numpy
import skimage.data

import opkernels
from opkernels import net, preprocess
from opkernels.net.formats import hub, preprocessing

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
        "size": (224, 224), "fit": "resize_crop", "crop_fraction": fraction, "method": "cubic",
        **({} if name == SMALL else {"crop_rounding": "floor"}),
        "antialias": True, "scale": 1 / 255,
        "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225),
    }  # fmt: skip
    assert graph.labels[ESPRESSO:][:1] == (() if name == SMALL else ("espresso",))


TIMM = {"input_size": [3, 224, 224]}


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (TIMM, {"method": "cubic", "fit": "resize_crop", "mean": (0.485, 0.456, 0.406)}),
        (TIMM | {"crop_pct": None, "interpolation": None}, {"crop_fraction": 0.875}),
        (TIMM | {"crop_mode": "squash"}, {"fit": "stretch_crop", "crop_fraction": 0.875}),
        (TIMM | {"crop_mode": "border"}, {"fit": "letterbox_crop", "fill": (124, 116, 104)}),
        ({}, {"size": (384, 384), "fit": "stretch", "method": "cubic", "std": (0.5,) * 3}),
        ({"size": {"shortest_edge": 99}, "crop_pct": None}, {"crop_fraction": 0.875}),
        ({"do_normalize": None, "do_rescale": False}, {"mean": (0,) * 3, "scale": (1,) * 3}),
        ({"size": 99, "do_center_crop": True, "crop_size": 99}, {"size": (99, 99)}),
    ],
)
def test_each_librarys_defaults_and_modes(given, wanted):
    translate = preprocessing.of_timm if "input_size" in given else preprocessing.of_transformers
    param = preprocess.Param(**translate(given))
    assert {name: getattr(param, name) for name in wanted} == wanted


@pytest.mark.parametrize(
    ("given", "key", "value"),
    [
        *((given, "crop_pct", v) for given in (TIMM, {"size": 224}) for v in ("0.9", 0, 1.15)),
        (TIMM, "crop_mode", "rrc"),
        (TIMM, "interpolation", "lanczos"),
        (TIMM, "crop_border_pixels", 4),
        (TIMM, "input_size", 224),
        (TIMM, "mean", ["0.5"]),
        ({}, "size", {"height": 224, "width": 224}),
        ({}, "resample", 1),
        ({}, "do_resize", False),
        ({}, "do_normalize", "false"),
        ({}, "image_processor_type", "ViTImageProcessor"),
        ({"do_center_crop": True}, "crop_size", 200),
        ({"do_pad": True}, "pad_size", {"height": 400, "width": 400}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_its_key(given, key, value):
    translate = preprocessing.of_timm if "input_size" in given else preprocessing.of_transformers
    with pytest.raises(opkernels.ModelError, match=f'its "{key}" must be'):
        translate(given | {key: value})


@pytest.mark.parametrize(
    ("settings", "for_first_release"),
    [
        (
            {"fit": "resize_crop", "crop_fraction": 0.9, "crop_rounding": "floor"},
            {"fit": "crop", "crop_fraction": 0.9},
        ),
        ({"fit": "stretch_crop", "crop_fraction": 0.9}, {"fit": "stretch"}),
        ({"fit": "letterbox_crop", "crop_fraction": 0.9}, {"fit": "letterbox"}),
        ({"fit": "letterbox", "align": "top_left"}, {"fit": "letterbox"}),
        ({"fit": "crop", "crop_fraction": 0.9}, {"fit": "crop", "crop_fraction": 0.9}),
    ],
)
def test_every_fit_is_saved_so_that_every_release_reads_it(tmp_path, settings, for_first_release):
    builder = net.Builder()
    graph = builder.graph(builder.input("x", (1, 3, 8, 8)).relu(), preprocessing=settings)
    net.save(graph, path := tmp_path / "m.onnx")
    assert net.load(path).preprocessing == settings
    (text,) = (entry.value for entry in onnx.load(path).metadata_props if entry.key == "opkernels")
    fields = json.loads(text)
    assert (fields["version"], fields["preprocessing"]) == (1, for_first_release)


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


def test_the_tensors_metadata_is_kept(tmp_path):
    shutil.copy(folder_of(SMALL) / "config.json", tmp_path)
    tensors = safetensors.numpy.load_file(folder_of(SMALL) / "model.safetensors")
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors", {"epoch": "90"})
    assert net.load(tmp_path).metadata == {"epoch": "90"}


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
        (change_config(pretrained_cfg=TIMM | {"crop_pct": "0.9"}), 'its "crop_pct" must be'),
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
