"""Print the five likeliest classes of each picture.

  opkernels classify cat.jpg cup.png
  opkernels classify cat.jpg --model model.onnx --labels classes.txt --order BGR --mean 104,117,123
  opkernels classify cat.jpg --model deploy.prototxt --weights googlenet.caffemodel
  opkernels classify clip.yuv --format nv12 --frame-size 1920x1080 --json

The input is (pixel * scale - mean) / std. The defaults are the model's own, if it states them. If
not, Caffe models get BGR minus 104,117,123, TensorFlow models get RGB from -1 to 1, and the others
get ImageNet's mean and std. If you give any of --scale, --mean and --std, the ones that you leave
out default to 1, 0 and 1 respectively.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from opkernels import net, preprocess, to_device, to_host
from opkernels._core.integers import whole
from opkernels._kernels.pixels.matrix import RANGES, STANDARDS
from opkernels._runtime import discovery
from opkernels.cli import files, models, raw
from opkernels.net.graph import Node

DEFAULT_MODEL = "microsoft/resnet-50"
IMAGENET = {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout", "Cast")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", type=Path, metavar="IMAGE")
    add("--model", default=DEFAULT_MODEL, help=f"{models.MODEL_HELP} (default: %(default)s)")
    add("--labels", type=Path, metavar="FILE", help="class names, one per line, in UTF-8")
    add("--top", type=int, default=5, metavar="N", help="classes to print (default: 5)")
    add("--json", action="store_true", help="print a list, with an object for each picture")
    models.add_arguments(parser)
    add("--order", type=str.upper, choices=("RGB", "BGR", "GRAY"), help="the input's channel order")
    for name in IMAGENET:
        add(f"--{name}", type=_numbers, metavar="X[,Y,Z]", help="accepts fractions such as 1/255")
    add = parser.add_argument_group(
        "raw YUV files, of which every frame is classified"
    ).add_argument
    add("-f", "--format", help=", ".join(raw.FORMATS))
    add("--frame-size", metavar="WIDTHxHEIGHT")
    add("--frame", type=int, metavar="N", help="classify only this frame, counted from 0")
    add("--matrix", type=str.lower, choices=STANDARDS, help="(default: bt601)")
    add("--range", type=str.lower, choices=RANGES, help="(default: limited)")


def run(options: argparse.Namespace) -> int:
    """Classify the pictures. An unreadable one is reported, and does not stop the others."""
    _check(options)
    labels = options.labels and _read_labels(options.labels)
    graph, param = _prepared(models.graph_of(options), options)
    model = models.compiled(_ending_in_softmax(graph), options)
    (shape,) = (net.shapes(model.graph)[name] for name in model.graph.outputs)
    labels = _labels_per_class(
        labels or graph.labels or _default_labels(options.model),
        int(np.prod(shape)),
        options.labels,
    )
    results, failed = [], False
    for path in options.images:
        try:
            for found, frame in _frames(path, options):
                scores = to_host(
                    model(preprocess.op(to_device(frame, model.device), param, model.device))
                ).ravel()
                results.append(
                    {"image": str(path), **found, "top": _best(scores, labels, options.top)}
                )
                if not options.json:
                    _show(results[-1])
        except (OSError, ValueError) as error:
            print(f"opkernels: error: {error}", file=sys.stderr)
            failed = True
    if options.json:
        print(json.dumps(results, indent=2))
    return int(failed)


def _check(options: argparse.Namespace) -> None:
    """Check the options that do not depend on the model, before any download starts."""
    discovery.find(options.device)
    whole("--top", options.top, 1)
    if models.is_from_zoo(options.model) and not options.weights:
        raise ValueError(f"the zoo's {options.model} has no trained weights: give --weights FOLDER")
    if options.format:
        raw.format_named(options.format)
        if not options.frame_size:
            raise ValueError(
                "a raw file does not store its size: give it, as in --frame-size 1920x1080"
            )
        raw.parse_size(options.frame_size, "--frame-size")
    elif options.frame_size or options.matrix or options.range or options.frame is not None:
        raise ValueError(
            "--frame-size, --frame, --matrix and --range are for raw files: give --format"
        )
    if not any(path.exists() for path in options.images):
        raise FileNotFoundError(f"there is no file {options.images[0]}")


def _prepared(graph: net.Graph, options: argparse.Namespace) -> tuple[net.Graph, preprocess.Param]:
    """Return the graph with its input sized for one picture, and the matching preprocessing."""
    name, layout, sizes = models.image_input(graph, options.size)
    gray, of_bytes = sizes["C"] == 1, graph.inputs[name].dtype == "uint8"
    levels = {} if of_bytes else {"scale": 1 / 255} if gray else IMAGENET
    settings = dict(graph.preprocessing) or {
        **models.CROP,
        **levels,
        "order": "GRAY" if gray else "RGB",
    }
    if given := {key: getattr(options, key) for key in IMAGENET if getattr(options, key)}:
        settings |= {"scale": 1, "mean": 0, "std": 1} | given
    elif options.order and {options.order, settings.get("order", "RGB")} == {"RGB", "BGR"}:
        settings |= {key: np.flip(settings[key]) for key in IMAGENET if key in settings}
    height, width = settings.get("size", (224, 224))
    settings |= {"size": (sizes["H"] or height, sizes["W"] or width), "layout": layout}
    settings |= {"order": options.order} if options.order else {}
    settings["dtype"] = "uint8" if of_bytes else "float32"
    if options.format:
        fmt = raw.format_named(options.format)
        settings |= {"source": fmt.name, "matrix": options.matrix, "range": options.range}
        if fmt.bits > 8:  # These formats decode to 0–65535, not 0–255.
            settings["scale"] = np.divide(settings.get("scale", 1), 257)
    param = preprocess.Param(**settings)
    sizes = dict(
        zip("NCHW", (1, 1 if param.order == "GRAY" else len(param.order), *param.size), strict=True)
    )
    return graph.select(inputs={name: [sizes[axis] for axis in layout]}), param


def _ending_in_softmax(graph: net.Graph) -> net.Graph:
    if len(graph.outputs) > 1:
        raise ValueError(
            f"{graph.name} has the outputs {', '.join(graph.outputs)}: choose with --output"
        )
    producers, (output,) = {node.outputs[0]: node for node in graph.nodes}, graph.outputs
    node = producers.get(output)
    while node and node.op in _RESHAPES:
        node = producers.get(node.inputs[0])
    if node and node.op == "Softmax":
        return graph
    row, result = f"{output}/row", f"{output}/probabilities"
    added = (
        Node("Flatten", row, (output,), (row,), {"axis": 0}),
        Node("Softmax", result, (row,), (result,), {}),
    )
    return dataclasses.replace(graph, nodes=graph.nodes + added, outputs=(result,))


def _read_labels(path: Path) -> list[str]:
    try:
        text = path.read_text("utf-8-sig").rstrip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not in UTF-8; convert it to UTF-8") from error
    if not text:
        raise ValueError(f"{path} has no labels")
    return [line.strip() for line in text.split("\n")]


def _default_labels(model: str) -> tuple[str, ...]:
    """Return ImageNet's class names for timm's ImageNet checkpoints, which leave them out."""
    if not (model.startswith("timm/") and model.endswith("in1k")):
        return ()
    from opkernels.net.formats import hub

    return hub.imagenet_labels()


def _labels_per_class(labels: Any, classes: int, file: Path | None) -> list[str | None]:
    """Return one label, or None, for each class.

    TensorFlow's networks put a background class before ImageNet's 1000.
    """
    if (len(labels), classes) == (1000, 1001):
        return ["background", *labels]
    if (len(labels), classes) == (1001, 1008):  # inception5h ends with 7 unused classes.
        return [*labels, *[None] * 7]
    if file and len(labels) != classes:
        raise ValueError(f"{file} has {len(labels)} labels, and the model has {classes} classes")
    return list(labels) if len(labels) == classes else [None] * classes


def _frames(path: Path, options: argparse.Namespace) -> Iterator[tuple[dict[str, int], Any]]:
    if not options.format:
        yield {}, files.read_picture(path)
        return
    size = raw.parse_size(options.frame_size, "--frame-size")
    clip = raw.Clip(path, raw.format_named(options.format), size, "--frame-size")
    numbers = clip.numbers(options.frame)
    yield from zip(({"frame": number} for number in numbers), clip.frames(numbers), strict=True)


def _best(scores: np.ndarray, labels: list[str | None], count: int) -> list[dict[str, Any]]:
    if not np.isfinite(scores).all():
        raise ValueError(
            "the model's scores are not finite: check --scale, --mean, --std and --dtype"
        )
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    return [{"index": i, "label": labels[i], "probability": float(str(scores[i]))} for i in best]


def _show(result: dict[str, Any]) -> None:
    print(result["image"] + (f", frame {result['frame']}" if "frame" in result else ""))
    for entry in result["top"]:
        print(f"  {entry['index']:5}  {entry['probability']:.4f}  {entry['label'] or ''}".rstrip())


def _numbers(text: str) -> tuple[float, ...]:
    import fractions

    try:
        return tuple(
            float(fractions.Fraction(part)) for part in text.replace(",", " ").split() or [""]
        )
    except (ValueError, ZeroDivisionError, OverflowError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not one number or three, joined by commas"
        ) from None
