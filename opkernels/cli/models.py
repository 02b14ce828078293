"""This module holds the options and the model loading that the network commands share."""

import argparse
import os
from typing import Any

import numpy as np

from opkernels import net
from opkernels._core.dtypes import FLOATS
from opkernels._core.integers import whole
from opkernels.cli import raw
from opkernels.conv2d.choice import METHODS
from opkernels.net.formats import formats_of
from opkernels.net.formats.files import Format
from opkernels.net.inputs import image_input as declared_image

MODEL_HELP = (
    "an ONNX, TFLite, Caffe, TensorFlow or Torch7 file, a ResNet's folder or Hugging Face name, or"
    f" {', '.join(net.zoo.__all__)}"
)
CROP = {"fit": "crop", "crop_fraction": 0.875, "antialias": True}
IMAGENET = {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_NEUTRAL: dict[str, Any] = {"scale": 1, "mean": 0, "std": 1}
# Most classifiers of these frameworks were trained with this preprocessing, which their files omit.
_CUSTOMS: dict[Format | None, dict[str, Any]] = {
    Format.PROTOTXT: {"order": "BGR", "mean": (104, 117, 123)},
    Format.GRAPH_DEF: {"order": "RGB", "scale": 2 / 255, "mean": 1},
    Format.TFLITE: {"order": "RGB", "scale": 2 / 255, "mean": 1},
}


def add_graph_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", help="a prototxt's caffemodel, or for the zoo a folder of .npy files")
    add(
        "--input", action="append", type=_input, metavar="NAME[=SHAPE]",
        help="start at this tensor, or give it a shape, as in data=?,3,224,224; ? is a free size",
    )  # fmt: skip
    add("--output", action="append", metavar="LAYER", help="run up to this layer")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_graph_arguments(parser)
    add = parser.add_argument
    add("--size", metavar="N|WIDTHxHEIGHT", help="the input's size (default: the model's)")
    add("--device", default="cpu", help="cpu, opencl or cuda (default: cpu)")
    add("--dtype", choices=FLOATS, default="float32", help="(default: float32)")
    add("--method", choices=METHODS, help="the convolution algorithm, where it applies")


def add_level_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--order", type=str.upper, choices=("RGB", "BGR", "GRAY"), help="the input's channel order")
    for name in _NEUTRAL:
        add(f"--{name}", type=_numbers, metavar="X[,Y,Z]", help="accepts fractions such as 1/255")


def given_levels(options: argparse.Namespace) -> dict[str, Any]:
    """Return the scale, the mean and the std if any of them is given, and otherwise {}."""
    given = {key: getattr(options, key) for key in _NEUTRAL if getattr(options, key)}
    return given and _NEUTRAL | given


def check_trained(options: argparse.Namespace) -> None:
    if is_from_zoo(options.model) and not options.weights:
        raise ValueError(f"the zoo's {options.model} has no trained weights: give --weights FOLDER")


def is_from_zoo(model: str) -> bool:
    """Return whether `model` names a network of the zoo.

    A file of that name takes precedence. A folder does not, since it is more likely to hold the zoo
    network's weights than a checkpoint.
    """
    return model in net.zoo.__all__ and not os.path.isfile(model)


def graph_of(options: argparse.Namespace, seed: int | None = None) -> net.Graph:
    """Load the graph that the options name. `seed` gives random weights to a model without any."""
    part = {"outputs": options.output, "inputs": dict(options.input or ())}
    if is_from_zoo(options.model):
        return getattr(net.zoo, options.model)(options.weights, seed=seed or 0).select(**part)
    given = [options.model, *filter(None, [options.weights])]
    if options.weights and os.path.isdir(options.weights):
        raise ValueError(f"a folder of --weights is for the zoo, and {options.model} is not in it")
    return net.load(given, seed=seed, **part)


def usual_preprocessing(graph: net.Graph, options: argparse.Namespace) -> dict[str, Any]:
    """Return the custom of the framework that the model is from, or {} if it has none."""
    if graph.preprocessing or not _takes_colours(graph) or is_from_zoo(options.model):
        return {}
    kinds = formats_of([options.model, *filter(None, [options.weights])])
    return next(({**CROP, **_CUSTOMS[kind]} for kind in kinds if kind in _CUSTOMS), {})


def picture_settings(
    graph: net.Graph, options: argparse.Namespace
) -> tuple[dict[str, Any], list[str]]:
    """Return how to prepare a picture for `graph.with_floats()`, and what had to be guessed."""
    name, layout, sizes = image_input(graph, options.size)
    gray, of_bytes = sizes["C"] == 1, graph.inputs[name].dtype == "uint8"
    levels: dict[str, Any] = {} if of_bytes else {"scale": 1 / 255} if gray else IMAGENET
    if quantised := graph.quantisation.get(name):  # By custom, its bytes are the picture's.
        scale, zero = quantised
        levels, of_bytes = {"scale": scale, "mean": scale * (zero + 128 * (not of_bytes))}, False
        graph = graph.with_floats()
    usual: dict[str, Any] = {**CROP, **levels, "order": "GRAY" if gray else "RGB"}
    settings = (
        dict(graph.preprocessing)
        or (usual if quantised else usual_preprocessing(graph, options))
        or usual
    )
    if options.order and {options.order, settings.get("order", "RGB")} == {"RGB", "BGR"}:
        settings |= {key: np.flip(settings[key]) for key in (*IMAGENET, "fill") if key in settings}
    settings |= (given := given_levels(options))
    guesses = []
    size_is_known = "size" in settings or (sizes["H"] and sizes["W"])
    height, width = settings.get("size", (224, 224))
    settings |= {"size": (sizes["H"] or height, sizes["W"] or width), "layout": layout}
    settings |= {"order": options.order} if options.order else {}
    if not size_is_known:
        guesses.append(
            f"{graph.name} takes pictures of any size;"
            f" assuming --size {settings['size'][1]}x{settings['size'][0]}"
        )
    if not (graph.preprocessing or given or of_bytes or quantised):
        guesses.append(guess_of_levels(graph, settings))
    settings["dtype"] = "uint8" if of_bytes else "float32"
    return settings, guesses


def guess_of_levels(graph: net.Graph, settings: dict[str, Any]) -> str:
    """Say which normalisation was assumed, in the options that would ask for it."""
    levels = (
        f"--{key} {','.join(f'{value:g}' for value in np.ravel(settings.get(key, default)))}"
        for key, default in _NEUTRAL.items()
    )
    return (
        f"{graph.name} does not state its normalisation;"
        f" assuming --order {settings['order']} {' '.join(levels)}"
    )


def _takes_colours(graph: net.Graph) -> bool:
    """Return whether the only input is a 3-channel float image. Byte inputs are not normalised."""
    first, *others = (*graph.inputs.values(),) or (None,)
    if others or not first or len(shape := first.shape or ()) != 4:
        return False
    return "float" in first.dtype and 3 in (shape[1], shape[3])


def _input(text: str) -> tuple[str, tuple[int | None, ...] | None]:
    name, given, shape = text.partition("=")
    sizes = shape.replace("x", ",").split(",")
    if given and not all(size.strip().isdecimal() or size.strip() in ("?", "-1") for size in sizes):
        raise argparse.ArgumentTypeError(f"{shape!r} is not a shape such as ?,3,224,224")
    free = (None if size.strip() in ("?", "-1") else int(size) for size in sizes)
    return name, tuple(free) if given else None


def compiled(graph: net.Graph, options: argparse.Namespace) -> net.Model:
    return net.compile(graph, options.device, dtype=options.dtype, method=options.method)


def size_of(text: str | None) -> tuple[int, int] | None:
    """Return the height and the width that --size gives, or None without it."""
    return raw.parse_size(f"{text}x{text}" if text.isdecimal() else text) if text else None


def image_input(graph: net.Graph, size: str | None) -> tuple[str, str, dict[str, Any]]:
    """Return the graph's image input as `declared_image` does, but at --size."""
    name, layout, sizes = declared_image(graph)
    return name, layout, sizes | dict(zip("HW", size_of(size) or (), strict=False))


def shapes(graph: net.Graph, size: str | None, batch: int | None) -> dict[str, tuple[int, ...]]:
    inputs = dict(graph.inputs)
    if size:
        name, layout, sizes = image_input(graph, size)
        inputs[name] = inputs[name]._replace(
            shape=tuple((sizes | {"C": sizes["C"] or 3})[axis] for axis in layout)
        )
    found = {}
    for name, given in inputs.items():
        if (shape := given.usual()) is None:
            option = "--size" if len(given.shape or ()) == 4 else f"--input {name}=SHAPE"
            raise ValueError(f"{name} has the free sizes of {given.shape}: give {option}")
        found[name] = shape if batch is None else (whole("--batch", batch, 1), *shape[1:])
    return found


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
