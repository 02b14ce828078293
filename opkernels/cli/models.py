"""What the commands that run a network share."""

import argparse
import os
from typing import Any

from opkernels import net
from opkernels.cli import raw
from opkernels.net.kernels import METHODS

MODEL_HELP = (
    f"an ONNX file, a ResNet's folder or Hugging Face name, or {', '.join(net.zoo.__all__)}"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", metavar="FOLDER", help="of .npy files, for a network of the zoo")
    add("--size", metavar="N|WIDTHxHEIGHT", help="of the network's input (default: the model's)")
    add("--output", metavar="LAYER", help="run up to this layer")
    add("--device", default="cpu", help="cpu, opencl or cuda (default: cpu)")
    add("--dtype", choices=("float32", "float16"), default="float32", help="(default: float32)")
    add("--method", choices=METHODS, help="of convolution, where it applies")


def is_from_zoo(model: str) -> bool:
    """A folder of that name is more likely to hold its weights than a checkpoint."""
    return model in net.zoo.__all__ and not os.path.isfile(model)


def graph_of(options: argparse.Namespace) -> net.Graph:
    if is_from_zoo(options.model):
        return getattr(net.zoo, options.model)(options.weights).select(options.output)
    if options.weights:
        raise ValueError(
            f"--weights is for the zoo's networks, and {options.model} is none of them"
        )
    return net.load(options.model, outputs=options.output)


def compiled(graph: net.Graph, options: argparse.Namespace) -> net.Model:
    return net.compile(graph, options.device, dtype=options.dtype, method=options.method)


def image_input(graph: net.Graph, size: str | None) -> tuple[str, str, dict[str, Any]]:
    """The name of its one input, its layout, and its sizes by their letters. None is a free one."""
    shapes = {
        name: given.shape or (None,) * 4 * (given.shape is None)
        for name, given in graph.inputs.items()
    }
    if [len(shape) for shape in shapes.values()] != [4]:
        given = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"{graph.name} must take one batch of images, not {given}")
    ((name, shape),) = shapes.items()
    guess = "NHWC" if shape[3] in (1, 3, 4) and shape[1] not in (1, 3, 4) else "NCHW"
    layout = graph.preprocessing.get("layout", guess)
    sizes = dict(zip(layout, shape, strict=True))
    if size:
        sizes["H"], sizes["W"] = raw.size_in(f"{size}x{size}" if size.isdecimal() else size)
    return name, layout, sizes
