"""Build today's networks with timm and Ultralytics, and export them to ONNX as their users do.

The weights are random, since the time does not depend on them.
"""

import os
import warnings

NAMES = (
    "resnet50", "efficientnet_b0", "mobilenetv3_large_100", "convnext_tiny", "densenet121",
    "yolov8n", "yolo11n", "yolo11s-seg",
)  # fmt: skip


def module(name, device="cpu"):
    """Return the PyTorch module in evaluation mode, and the side of its input."""
    import torch

    torch.manual_seed(0)
    network, side = _detector(name) if name.startswith("yolo") else _classifier(name)
    network.to(device).eval().requires_grad_(False)
    # A trained network has live residual branches, and batch norms that match their inputs.
    for key, parameter in network.named_parameters():
        if key.endswith("gamma") or (key.endswith("weight") and not parameter.any()):
            parameter.fill_(0.3)
    for norm in (m for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        norm.train().momentum = 1.0
    network(torch.rand(4, 3, side, side, device=device))
    network.eval()
    if name.startswith("yolo"):
        head = network.fuse(verbose=False).model[-1]
        head.export, head.format = True, "onnx"
    return network, side


def export(network, x, path):
    import torch

    network(x)  # A YOLO head makes its anchors on the first call.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (x,), path, dynamo=False, opset_version=17, input_names=["x"])


def _classifier(name):
    import timm

    network = timm.create_model(name, exportable=True)
    return network, network.default_cfg["input_size"][-1]


def _detector(name):
    os.environ["YOLO_OFFLINE"] = "1"  # This also turns off its telemetry.
    from ultralytics import YOLO

    return YOLO(f"{name}.yaml").model, 640
