"""Time each layer of a network, and show its throughput and its kernel.

  opkernels profile resnet50 --device cuda --dtype float16 --batch 8
  opkernels profile model.onnx --size 640x480

The data is random, and so are the weights of a prototxt or a zoo network that is given none.
"""

import argparse

from opkernels._runtime import discovery
from opkernels.cli import models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=models.MODEL_HELP)
    models.add_arguments(parser)
    parser.add_argument("--batch", type=int, help="(default: the model's, or 1)")
    parser.add_argument(
        "--tune", action="store_true", help="first tune its convolutions, and save the winners"
    )


def run(options: argparse.Namespace) -> int:
    device, graph = discovery.find(options.device), models.graph_of(options, seed=0)
    shapes = models.shapes(graph, options.size, options.batch)
    model = models.compiled(graph.select(inputs=shapes), options)
    if options.tune:
        model.tune()
    profile = model.profile()
    print(f"{graph.name} on {model.device} ({device.description}), {model.dtype}", end=": ")
    print(", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in shapes.items()))
    print(profile)
    return 0
