"""This package reads and writes model files.

A reader only builds the graph. Each one is imported when it is first needed.
"""

import io
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from opkernels._core.errors import ModelError
from opkernels._core.garbage import collection_paused
from opkernels._core.integers import whole
from opkernels.net.formats import files
from opkernels.net.formats.files import Buffer, Format, Source
from opkernels.net.graph import Graph, Inputs
from opkernels.net.lowering import support

File = str | os.PathLike[str]
_Bytes = bytes | bytearray | memoryview
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (*files.SUFFIXES, ".safetensors", ".pt", ".pth", ".bin", ".json")


def load(
    model: File | bytes | BinaryIO | Sequence[File | bytes | BinaryIO] | Any,
    weights: File | bytes | BinaryIO | None = None,
    *,
    inputs: Inputs | None = None,
    outputs: str | Sequence[str] | None = None,
    seed: int | None = None,
) -> Graph:
    """Read an ONNX, Caffe, frozen TensorFlow, TFLite or Torch7 model, or a ResNet in safetensors.

    `model` is a path, bytes, a binary file object or an `onnx.ModelProto`. Give such a ResNet as
    its folder, or as its name on Hugging Face. See docs/models.md.

    weights: Caffe's second file. The prototxt and the caffemodel go in either order, or as a pair.
    inputs, outputs: as in `Graph.select`. They can give an input another shape, or cut off layers
        that the library lacks. Any such layers that remain are listed in one ModelError.
    seed: gives random weights to a prototxt that has no caffemodel.

    >>> graph = load("model.onnx")  # doctest: +SKIP
    >>> graph = load("deploy.prototxt", "weights.caffemodel")  # doctest: +SKIP
    >>> graph = load("microsoft/resnet-50")  # doctest: +SKIP
    """
    several = isinstance(model, Sequence) and not isinstance(model, str | _Bytes)
    given: list[Any] = [*model] if several else [model]  # type: ignore[misc]
    given += [] if weights is None else [weights]
    if len(given) not in (1, 2):
        raise TypeError(f"a model is one file, or two for Caffe, not {len(given)}")
    given = list(map(_source, given))

    def select(graph: Graph) -> Graph:
        return graph.select(outputs, inputs)

    graph = _read(given, None if seed is None else whole("seed", seed, 0), select)
    try:
        support.check(graph)
    except ModelError as error:
        raise ModelError(f"cannot run {' with '.join(map(str, given))}: {error}") from None
    return graph


def save(graph: Graph, file: File) -> None:
    """Write an ONNX file of opset 19, with the graph's metadata, preprocessing and labels.

    >>> import tempfile
    >>> from opkernels import net
    >>> folder = tempfile.TemporaryDirectory()
    >>> save(net.zoo.squeezenet_v1_1(), f"{folder.name}/copy.onnx")
    >>> load(f"{folder.name}/copy.onnx").parameters
    1235496
    >>> folder.cleanup()
    """
    from opkernels.net.formats import onnx_writer

    if not isinstance(graph, Graph):
        raise TypeError(
            f"graph must come from net.load, net.zoo or net.Builder, not be {graph!r:.60}"
        )
    onnx_writer.write(graph, _path("file", file))


def formats_of(given: Sequence[File | Buffer]) -> list[Format | None]:
    """Return the format of each file, or None for a safetensors checkpoint or Hugging Face name."""
    found: list[Format | None] = []
    for name in given:
        if isinstance(name, Buffer):
            found.append(files.format_of(name))
            continue
        path = _path("model", name)
        named = len(given) == 1 and isinstance(name, str) and _HUB_NAME.fullmatch(name)
        if not path.exists() and (not named or path.suffix.lower() in _FILE_SUFFIXES):
            raise FileNotFoundError(f"there is no file or folder {name}")
        # Inspect a SavedModel's own file, so that the error can say how to freeze the model.
        path = saved if (saved := path / "saved_model.pb").is_file() else path
        is_file = path.is_file() and path.suffix != ".safetensors"
        found.append(files.format_of(path) if is_file else None)
    return found


def _source(model: Any) -> File | Buffer:
    """Return a path as it is, and any other form of a model as its bytes."""
    if isinstance(model, str | os.PathLike):
        return model
    if isinstance(model, _Bytes):
        return Buffer(bytes(model))
    if hasattr(model, "SerializeToString"):
        with files.reading("the model in memory"):
            return Buffer(model.SerializeToString())
    if not hasattr(model, "read"):
        raise TypeError(
            f"model must be a path, bytes, a file object or an onnx.ModelProto, not {model!r:.60}"
        )
    if not isinstance(model.read(0), bytes):
        raise TypeError("a model's file must be opened in binary mode")
    name = getattr(model, "name", None)
    # A wrapper that unpacks a file has that file's name, but not its format.
    plain = isinstance(model, io.BufferedReader | io.FileIO) and isinstance(name, str)
    return Buffer(model.read(), Path(str(name)) if plain else None)


def _located(model: File | Buffer) -> Source:
    return model if isinstance(model, Buffer) else _path("model", model)


@collection_paused()
def _read(
    given: Sequence[File | Buffer], seed: int | None, select: Callable[[Graph], Graph]
) -> Graph:
    """Read the model with the reader for its format.

    A reader that takes `select` prunes before it translates, so pruned layers need no support.
    """
    kinds, path = formats_of(given), _located(given[0])
    if len(given) == 2 or kinds[0] in (Format.PROTOTXT, Format.CAFFEMODEL):
        from opkernels.net.formats import caffe

        return caffe.read(*_caffe_files(given, kinds, seed), select)
    if kinds[0] == Format.GRAPH_DEF:
        from opkernels.net.formats import tensorflow

        return tensorflow.read(path, select)
    if kinds[0] == Format.TFLITE:
        from opkernels.net.formats import tflite

        return tflite.read(path, select)
    if kinds[0] == Format.TORCH7:
        from opkernels.net.formats import torch7

        return torch7.read(path, select)
    if kinds[0] == Format.ONNX:
        from opkernels.net.formats import onnx_reader

        return onnx_reader.read(path, select)
    from opkernels.net.formats import checkpoint, hub

    if isinstance(path, Path) and path.exists():
        return select(checkpoint.read(path, str(path)))
    return select(checkpoint.read(hub.folder_of(str(given[0])), str(given[0])))


def _caffe_files(
    given: Sequence[File | Buffer], kinds: list[Format | None], seed: int | None
) -> tuple[Source, Source | None, int | None]:
    paths = {kind: _located(name) for kind, name in zip(kinds, given, strict=True)}
    if paths.keys() == {Format.PROTOTXT, Format.CAFFEMODEL}:
        return paths[Format.PROTOTXT], paths[Format.CAFFEMODEL], None
    if len(given) == 2:
        first, second = (kind.value if kind else "a checkpoint" for kind in kinds)
        cause = f"two files must be a prototxt and its caffemodel, not {first} and {second}"
    elif kinds == [Format.CAFFEMODEL]:
        cause = "it is a Caffe weights file; give its prototxt too"
    elif seed is None:
        cause = "it has no weights; give its caffemodel too, or a seed for random ones"
    else:
        return paths[Format.PROTOTXT], None, seed
    raise ModelError(f"cannot read {' with '.join(map(str, given))}: {cause}")


def _path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r:.60}")
    return Path(value).expanduser()
