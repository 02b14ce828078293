"""Convert a model to ONNX.

opkernels export deploy.prototxt model.onnx --weights model.caffemodel
opkernels export frozen.pb model.onnx --input input=?,224,224,3 --output logits
opkernels export model.t7 model.onnx
"""

import argparse
import dataclasses
from pathlib import Path

from opkernels import net
from opkernels.cli import messages, models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=models.MODEL_HELP)
    parser.add_argument("second", nargs="?", metavar="WEIGHTS", help="the same as --weights")
    parser.add_argument("out", type=Path, metavar="OUT.onnx")
    models.add_graph_arguments(parser)
    parser.add_argument("--seed", type=int, help="seed random weights, if the model has none")


def run(options: argparse.Namespace) -> int:
    # If the output's name was forgotten, the last argument is the weights, which must not be lost.
    if options.out.suffix.lower() != ".onnx":
        raise ValueError(f"the last argument is the file to write, OUT.onnx, not {options.out}")
    if options.second and options.weights:
        raise ValueError(f"the weights are given twice: {options.second} and {options.weights}")
    options.weights = options.weights or options.second
    if models.is_from_zoo(options.model) and not options.weights and options.seed is None:
        raise ValueError(f"the zoo's {options.model} has no weights: give --weights or --seed")
    graph = models.graph_of(options, options.seed)
    # The name comes from the file's, which need not be the valid UTF-8 that ONNX requires.
    graph = dataclasses.replace(graph, name=graph.name.encode(errors="backslashreplace").decode())
    if usual := models.usual_preprocessing(graph, options):
        graph = dataclasses.replace(graph, preprocessing=usual)
    net.save(graph, options.out)
    if usual:
        messages.note(f"{models.guess_of_levels(graph, usual)}, and saving that in {options.out}")
    print(f"{options.out}: {str(graph).partition(': ')[2].removesuffix('>')}")
    return 0
