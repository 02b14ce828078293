"""Make an 8-bit ONNX file of a float model, calibrated on your pictures.

  opkernels quantize microsoft/resnet-50 photos/ -o resnet50.int8.onnx
  opkernels quantize yolo11n.onnx street/*.jpg -o yolo11n.int8.onnx
  opkernels quantize model.onnx photos/ -o small.onnx --scale 1/255 --size 512 --keep head.conv

Give some dozens of pictures like those that the model will see. They are prepared as `detect` would
for a YOLO model, and as `classify` would for any other. The table shows each layer's error: see
docs/quantisation.md.
"""

import argparse
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from opkernels import net, preprocess
from opkernels._core.errors import ModelError
from opkernels._kernels.resample.view import FITS
from opkernels._runtime import discovery
from opkernels.cli import files, messages, models
from opkernels.net.quantizer import MAX_ERROR

FEW_PICTURES = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=models.MODEL_HELP)
    add("pictures", nargs="+", type=Path, metavar="PICTURE", help="a picture, or a folder of them")
    add("-o", "--out", required=True, type=Path, metavar="FILE.onnx", help="the file to write")
    add(
        "--max-error", type=float, metavar="X", default=MAX_ERROR,
        help="keep a layer in float if it alone causes more error (default: %(default)s)",
    )  # fmt: skip
    add("--keep", action="append", default=[], metavar="LAYER", help="keep this layer in float")
    add("--byte-inputs", action="store_true", help="let the file take uint8 in place of float32")
    add("--size", metavar="N|WIDTHxHEIGHT", help="the input's size (default: the model's)")
    add("--fit", choices=FITS, help="how a picture is fitted to that size (default: the model's)")
    add("--device", default="cpu", help="cpu, opencl or cuda (default: cpu)")
    models.add_graph_arguments(parser)
    models.add_level_arguments(parser)


def run(options: argparse.Namespace) -> int:
    discovery.find(options.device)
    if options.out.suffix.lower() != ".onnx":
        raise ValueError(f"-o names the file to write, FILE.onnx, not {options.out}")
    if not options.out.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {options.out.parent}")
    models.check_trained(options)
    paths = [
        path
        for given in options.pictures
        for path in files.listed(given, lambda p: files.kind_of(p) == files.PICTURE, "pictures")
    ]
    if absent := [path for path in paths if not path.exists()]:
        raise FileNotFoundError(f"there is no file {absent[0]}")
    files.check_distinct([options.out], [Path(options.model), *paths])
    graph = models.graph_of(options)
    if graph.is_quantised:
        raise ValueError(f"{options.model} is already quantised")
    settings, notes = _preprocessing(graph, options)
    if len(paths) < FEW_PICTURES:
        notes.append(f"{len(paths)} pictures may not show the tensors' whole ranges; give dozens")
    name, _, sizes = models.image_input(graph, options.size)
    if options.size:
        graph = graph.select(inputs={name: (None,) * 4})
    small = net.quantize(
        dataclasses.replace(graph, preprocessing=settings),
        _Pictures(paths, preprocess.Param(**settings), sizes["N"] or 1), options.device,
        max_error=options.max_error, keep=options.keep, byte_inputs=options.byte_inputs,
        report=print,
    )  # fmt: skip
    net.save(small, options.out)
    print(f"{options.out}: {options.out.stat().st_size / 1e6:.3g} MB", flush=True)
    for note in notes:  # Above the table, they would scroll out of sight.
        messages.note(note)
    return 0


def _preprocessing(
    graph: net.Graph, options: argparse.Namespace
) -> tuple[dict[str, Any], list[str]]:
    """Return the settings that `detect` would use, or else `classify`, and what was guessed."""
    given = models.given_levels(options) | ({"order": options.order} if options.order else {})
    fit = {"fit": options.fit, "crop_fraction": 1} if options.fit else {}
    try:
        size = models.size_of(options.size)
        detector = net.Detector(graph, options.device, size=size, preprocessing=given)
    except ModelError:
        settings, notes = models.picture_settings(graph, options)
        if not (fit or graph.preprocessing):
            notes.append("assuming --fit crop, as for a classifier; others may need --fit stretch")
        return settings | fit, notes
    return detector.preprocessing | fit, list(detector.notes)


@dataclasses.dataclass
class _Pictures:
    """This reads each picture only when it is needed. A fixed batch is filled with copies."""

    paths: list[Path]
    param: preprocess.Param
    batch: int

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[np.ndarray]:
        for path in self.paths:
            yield preprocess.op(files.read_picture(path), self.param).repeat(self.batch, 0)
