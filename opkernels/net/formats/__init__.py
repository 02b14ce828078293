"""Readers and writers. A reader only builds the graph, and is imported when first needed."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from opkernels.net import support
from opkernels.net.graph import Graph
from opkernels.runtime.errors import ModelError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".onnx", ".safetensors", ".pb", ".pt", ".pth", ".bin", ".json")


def load(
    model: str | os.PathLike[str],
    *,
    inputs: Mapping[str, Sequence[int | None]] | None = None,
    outputs: str | Sequence[str] | None = None,
) -> Graph:
    """Read an ONNX file, or a ResNet in safetensors: its folder, or its name on Hugging Face.

    `inputs` and `outputs` are as in `Graph.select`. They can give an input another shape, or cut
    off layers that the library lacks. Otherwise those raise one ModelError that lists them all.
    """
    graph = _read(model).select(outputs, inputs)
    try:
        support.check(graph)
    except ModelError as error:
        raise ModelError(f"cannot run {model}: {error}") from None
    return graph


def save(graph: Graph, file: str | os.PathLike[str]) -> None:
    """Write an ONNX file of opset 19, with the graph's preprocessing and labels in its metadata."""
    from opkernels.net.formats import onnx_writer

    if not isinstance(graph, Graph):
        raise TypeError(
            f"graph must come from net.load, net.zoo or net.Builder, not be {graph!r:.60}"
        )
    onnx_writer.write(graph, _path("file", file))


def _read(model: str | os.PathLike[str]) -> Graph:
    path = _path("model", model)
    if not path.exists():
        named = isinstance(model, str) and _HUB_NAME.fullmatch(model)
        if not named or path.suffix.lower() in _FILE_SUFFIXES:
            raise FileNotFoundError(f"there is no file or folder {model}")
        from opkernels.net.formats import checkpoint, hub

        return checkpoint.read(hub.folder_of(str(model)), str(model))
    if path.is_dir() or path.suffix == ".safetensors":
        from opkernels.net.formats import checkpoint

        return checkpoint.read(path, str(path))
    from opkernels.net.formats import onnx_reader

    return onnx_reader.read(path)


def _path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r:.60}")
    return Path(value).expanduser()
