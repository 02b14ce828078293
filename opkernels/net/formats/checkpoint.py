"""This module reads ResNets in safetensors, as timm and Transformers save them.

The tensors' shapes give the architecture, and the configuration gives the preprocessing. Layers get
timm's names, whichever library saved them.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from opkernels import preprocess
from opkernels._core.errors import ModelError
from opkernels.net.builder import Builder, Layer
from opkernels.net.formats import preprocessing
from opkernels.net.graph import Graph

CONFIG, PREPROCESSOR, TENSORS = "config.json", "preprocessor_config.json", "model.safetensors"
_PLAIN_TIMM = re.compile(r"(tv_|wide_)?resnet\d+(_2)?|(tv_)?resnext\d+_\d+x\d+d")
_NORM_PARTS = {
    "weight": "scale",
    "bias": "shift",
    "running_mean": "mean",
    "running_var": "variance",
}


def read(path: Path, name: str) -> Graph:
    """Read the checkpoint at `path`, which is its folder or the safetensors file in that folder."""
    folder, file = (path, path / TENSORS) if path.is_dir() else (path.parent, path)
    try:
        config = _json(folder / CONFIG)
        if is_from_transformers(folder / CONFIG):
            settings = preprocessing.of_transformers(_json(folder / PREPROCESSOR))
        else:
            settings = preprocessing.of_timm(config.get("pretrained_cfg", config))
        preprocess.Param(**settings)
        weights = _weights(file)
        if weights["conv1_w"].shape[1] == 1 and np.size(settings.get("mean", 0)) == 1:
            settings["order"] = "GRAY"
        graph = _resnet(name, weights, config, settings)
        with safetensors.safe_open(file, "numpy") as opened:
            metadata = opened.metadata() or {}
        return dataclasses.replace(graph, labels=labels_in(folder / CONFIG), metadata=metadata)
    except ModelError as error:
        raise ModelError(f"cannot read {name}: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ModelError(f"cannot read {name} as a ResNet: {cause}") from error


def is_from_transformers(path: Path) -> bool:
    """Return True for a Transformers configuration and False for a timm one.

    Raise ModelError if the model is not a plain ResNet or ResNeXt.
    """
    config = _json(path)
    if timm := config.get("architecture"):
        if not _PLAIN_TIMM.fullmatch(str(timm)) or set(config.get("model_args", ())) - {
            "num_classes"
        }:
            raise ModelError(f"it is a {timm}, and only plain ResNets and ResNeXts can be read")
    elif (kind := config.get("model_type")) != "resnet" or config.get(
        "hidden_act", "relu"
    ) != "relu":
        raise ModelError(f"it is a {kind}, and only ResNets with ReLU can be read")
    return not timm


def labels_in(path: Path) -> tuple[str, ...]:
    config = _json(path)
    labels = config.get("label_names") or config.get("id2label") or ()
    if isinstance(labels, dict):
        labels = [labels.get(str(i), i) for i in range(len(labels))]
    return tuple(map(str, labels))


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise ModelError(f"it has no {path.name}") from None
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path.name} is damaged: {error}") from None


def _weights(file: Path) -> dict[str, np.ndarray]:
    """Load the tensors, under the names that a `Builder` asks for."""
    try:
        tensors = safetensors.numpy.load_file(file)
    except FileNotFoundError:
        raise ModelError(f"it has no {file.name}") from None
    except (safetensors.SafetensorError, TypeError) as error:
        raise ModelError(
            f"{file.name} is damaged, or its tensors are not float32, float16 or bfloat16: {error}"
        ) from None
    weights = {}
    for key, array in tensors.items():
        layer, _, part = _timm_name(key).rpartition(".")
        if part != "num_batches_tracked":
            is_norm = re.search(r"(bn\d|downsample\.1)$", layer)
            weights[f"{layer}_{_NORM_PARTS.get(part, part) if is_norm else part[:1]}"] = array
    return weights


def _timm_name(key: str) -> str:
    key = key.replace("resnet.embedder.embedder", "layer.0").replace("classifier.1", "fc")
    key = re.sub(r"resnet\.encoder\.stages\.(\d+)\.layers", lambda m: f"layer{int(m[1]) + 1}", key)
    key = re.sub(r"layer\.(\d)\.convolution", lambda m: f"conv{int(m[1]) + 1}", key)
    key = re.sub(r"layer\.(\d)\.normalization", lambda m: f"bn{int(m[1]) + 1}", key)
    return key.replace("shortcut.convolution", "downsample.0").replace(
        "shortcut.normalization", "downsample.1"
    )


def _resnet(
    name: str, weights: dict[str, np.ndarray], config: Mapping[str, Any], settings: dict[str, Any]
) -> Graph:
    builder = Builder(name, weights=weights)

    def conv(x: Layer, layer: str, norm: str, stride: int = 1) -> Layer:
        channels, group_in, size, _ = weights[f"{layer}_w"].shape
        groups = x.shape[1] // group_in
        return x.conv(
            layer, channels, size, stride=stride, padding=size // 2, groups=groups, bias=False
        ).batch_norm(norm)

    def block(x: Layer, name: str, stride: int) -> Layer:
        y, count = x, 3 if f"{name}.conv3_w" in weights else 2
        strided = 2 if count == 3 and not config.get("downsample_in_bottleneck") else 1
        if f"{name}.downsample.0_w" in weights:
            x = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        for i in range(1, count + 1):
            y = conv(
                y.relu() if i > 1 else y,
                f"{name}.conv{i}",
                f"{name}.bn{i}",
                stride if i == strided else 1,
            )
        return (y + x).relu(name)

    x = builder.input("pixels", (None, weights["conv1_w"].shape[1], *settings["size"]))
    x = conv(x, "conv1", "bn1", 2).relu().max_pool(3, 2, padding=1, name="maxpool")
    blocks = (re.fullmatch(r"layer(\d+)\.(\d+)\.conv1_w", key) for key in weights)
    for stage, i in sorted((int(match[1]), int(match[2])) for match in blocks if match):
        halves = i == 0 and (stage > 1 or config.get("downsample_in_first_stage"))
        x = block(x, f"layer{stage}.{i}", 2 if halves else 1)
    x = x.global_average_pool("global_pool").dense("fc", len(weights["fc_w"]))
    graph = builder.graph(x, preprocessing=settings)
    if unused := sorted(set(weights) - set(graph.constants)):
        raise ModelError(
            f"it has layers that a plain ResNet lacks, such as {unused[0].rpartition('_')[0]}"
        )
    return graph
