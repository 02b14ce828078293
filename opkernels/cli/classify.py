"""Print the five likeliest classes of each picture.

  opkernels classify cat.jpg cup.png photos/
  opkernels classify cat.jpg --model model.onnx --labels classes.txt --order BGR --mean 104,117,123
  opkernels classify cat.jpg --model deploy.prototxt --weights googlenet.caffemodel
  opkernels classify clip.yuv --format nv12 --frame-size 1920x1080 --json

The input is (pixel * scale - mean) / std. The defaults are the model's own, if it states them. If
not, Caffe models get BGR minus 104,117,123, TensorFlow models get RGB from -1 to 1, and the others
get ImageNet's mean and std, with a note that says so. If you give any of --scale, --mean and --std,
the ones that you leave out default to 1, 0 and 1 respectively.
"""

import argparse
import dataclasses
import math
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from opkernels import net, preprocess, to_device, to_host
from opkernels._core.integers import whole
from opkernels._kernels.pixels.conversion import RANGES, STANDARDS
from opkernels._runtime import discovery
from opkernels.cli import files, labels, messages, models, raw
from opkernels.net.graph import Node

DEFAULT_MODEL = "microsoft/resnet-50"
_RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout", "Cast")
_ROUNDINGS = "QuantizeLinear", "DequantizeLinear"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", type=Path, metavar="IMAGE", help="a picture, or a folder of them")
    add("--model", default=DEFAULT_MODEL, help=f"{models.MODEL_HELP} (default: %(default)s)")
    add("--labels", type=Path, metavar="FILE", help="class names: .json, .csv, or one per line")
    add("--top", type=int, default=5, metavar="N", help="classes to print (default: 5)")
    add("--json", action="store_true", help="print a list, with an object for each picture")
    models.add_arguments(parser)
    models.add_level_arguments(parser)
    add = parser.add_argument_group(
        "raw YUV files, of which every frame is classified"
    ).add_argument
    add("-f", "--format", help=raw.FORMAT_HELP)
    add("--frame-size", metavar="WIDTHxHEIGHT")
    add("--frame", type=int, metavar="N", help="classify only this frame, counted from 0")
    add("--matrix", type=str.lower, choices=STANDARDS, help="(default: bt601)")
    add("--range", type=str.lower, choices=RANGES, help="(default: limited)")


def run(options: argparse.Namespace) -> int:
    """Classify the pictures. An unreadable one is reported, and does not stop the others."""
    _check(options)
    wanted = raw.has_raw_name if options.format else lambda p: files.kind_of(p) == files.PICTURE
    kinds = "raw files" if options.format else "pictures"
    paths = [path for given in options.images for path in files.listed(given, wanted, kinds)]
    names = labels.read(options.labels) if options.labels else None
    graph, param, guesses = _prepared(models.graph_of(options), options)
    graph, classes = _ending_in_probabilities(graph)
    per_class = labels.per_class(
        names or graph.labels or labels.of_model(options.model), classes, options.labels
    )
    for guess in guesses:
        messages.note(guess)
    model = models.compiled(graph, options)

    def classified(path: Path) -> Generator[dict[str, Any], None, None]:
        for found, frame in _frames(path, options):
            x = preprocess.op(to_device(frame, model.device), param, model.device)
            top = _best(to_host(model(x)).ravel(), per_class, options.top)
            yield {"image": str(path), **found, "top": top}

    return messages.report(map(classified, paths), _show, options.json)


def _check(options: argparse.Namespace) -> None:
    """Check the options that do not depend on the model, before any download starts."""
    discovery.find(options.device)
    whole("--top", options.top, 1)
    models.check_trained(options)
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


def _prepared(
    graph: net.Graph, options: argparse.Namespace
) -> tuple[net.Graph, preprocess.Param, list[str]]:
    """Return the graph sized for one picture, its preprocessing, and what had to be guessed."""
    settings, guesses = models.picture_settings(graph, options)
    graph = graph.with_floats()
    name, layout, _ = models.image_input(graph, options.size)
    if options.format:
        fmt = raw.format_named(options.format)
        settings |= {"source": fmt.name, "matrix": options.matrix, "range": options.range}
        if fmt.dtypes[0].itemsize > 1:  # These formats decode to 0–65535, not 0–255.
            settings["scale"] = np.divide(settings.get("scale", 1), 257)
            settings["fill"] = np.multiply(settings.get("fill", 0), 257)
    param = preprocess.Param(**settings)
    sizes = dict(
        zip("NCHW", (1, 1 if param.order == "GRAY" else len(param.order), *param.size), strict=True)
    )
    return graph.select(inputs={name: [sizes[axis] for axis in layout]}), param, guesses


def _ending_in_probabilities(graph: net.Graph) -> tuple[net.Graph, int]:
    """Return the classifier with a softmax added if it needs one, and its number of classes."""
    if len(graph.outputs) > 1:
        raise ValueError(
            f"{graph.name} has the outputs {', '.join(graph.outputs)}, as a detector might."
            " If one of them is a score for each class, choose with --output"
        )
    producers, (output,) = {node.outputs[0]: node for node in graph.nodes}, graph.outputs
    node = producers.get(output)
    while node and node.op in (*_RESHAPES, *_ROUNDINGS):
        node = producers.get(node.inputs[0])
    last, shape = node and node.op, net.shapes(graph).get(output, (None,))
    if None in shape:
        raise ValueError(
            f"{graph.name} is not a classifier: the size of its output {output} depends on the"
            " data, as a detector's does"
        )
    classes = math.prod(shape)
    if classes != max(shape, default=1) or (classes < 2 and last != "Sigmoid"):
        raise ValueError(
            f"{graph.name} is not a classifier: its output {output} has shape {shape}, not one"
            " score for each class. A detector or a segmenter cannot classify. If it is a"
            " classifier, give the --size that it was trained at, or the --output of its scores"
        )
    if last in ("Softmax", "Sigmoid"):
        return graph, classes
    row, result = f"{output}/row", f"{output}/probabilities"
    added = (
        Node("Flatten", row, (output,), (row,), {"axis": 0}),
        Node("Softmax", result, (row,), (result,), {}),
    )
    return dataclasses.replace(graph, nodes=graph.nodes + added, outputs=(result,)), classes


def _frames(path: Path, options: argparse.Namespace) -> Iterator[tuple[dict[str, int], Any]]:
    if not options.format:
        yield {}, files.read_picture(path)
        return
    size = raw.parse_size(options.frame_size, "--frame-size")
    clip = raw.Clip(path, raw.format_named(options.format), size, "--frame-size")
    numbers = clip.numbers(options.frame)
    yield from zip(({"frame": number} for number in numbers), clip.frames(numbers), strict=True)


def _best(scores: np.ndarray, names: list[str | None], count: int) -> list[dict[str, Any]]:
    if not np.isfinite(scores).all():
        raise ValueError(
            "the model's scores are not finite: check --scale, --mean, --std and --dtype"
        )
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    return [{"index": i, "label": names[i], "probability": float(str(scores[i]))} for i in best]


def _show(result: dict[str, Any]) -> None:
    print(result["image"] + (f", frame {result['frame']}" if "frame" in result else ""))
    for entry in result["top"]:
        print(f"  {entry['index']:5}  {entry['probability']:.4f}  {entry['label'] or ''}".rstrip())
