"""This module decodes an ONNX file, reads its external data, and inlines its functions."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from onnx import external_data_helper

from opkernels._core.errors import ModelError
from opkernels.net import limits
from opkernels.net.formats import files, schema
from opkernels.net.limits import MAX_COMPUTED_BYTES, MAX_NESTING, check_limit


def decoded(source: files.Source) -> onnx.ModelProto:
    """Return the model, with all its weights in place and with no calls of local functions."""
    model = schema.decoded(onnx.ModelProto, source, files.Format.ONNX)
    if not (model.graph.output and model.opset_import):
        raise files.format_error(source, files.Format.ONNX, "it has no outputs or no opset")
    limits.check_layer_count(sum(1 for _ in _with_subgraphs(model.graph.node)))
    if model.functions:
        model = _inlined(model)
    tensors = list(model.graph.initializer)
    for attribute in (a for node in _with_subgraphs(model.graph.node) for a in node.attribute):
        tensors += [*attribute.g.initializer, *[attribute.t] * attribute.HasField("t")]
    if external := list(filter(external_data_helper.uses_external_data, tensors)):
        try:
            _load_external_data(external, source if isinstance(source, Path) else source.path)
        except (OSError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
            raise ModelError(f"its external data is missing or damaged: {error}") from error
    return model


def _load_external_data(tensors: list[onnx.TensorProto], path: Path | None) -> None:
    """Read the tensors' files, which must be in the model's folder once links are followed.

    In Hugging Face's cache, the model and its data are both links into another folder.
    """
    if path is None:
        raise ValueError("a model in memory has no folder to look in, so give its path")
    folders, wanted = (path.parent.resolve(), path.resolve().parent), 0
    places: list[Path] = []
    sizes: dict[Path, int] = {}
    for tensor in tensors:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        place = (path.parent / location).resolve()
        if os.path.isabs(location) or not any(map(place.is_relative_to, folders)):
            raise ValueError(f"{location} is outside the model's folder")
        sizes[place] = place.stat().st_size
        wanted += max(int(entries.get("length", 0)), 0) or sizes[place]
        places.append(place)
    check_limit("its bytes number", wanted, sum(sizes.values()) + MAX_COMPUTED_BYTES)
    for tensor, place in zip(tensors, places, strict=True):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = place.name
        external_data_helper.load_external_data_for_tensor(tensor, str(place.parent))
        tensor.data_location = onnx.TensorProto.DEFAULT


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inline the functions, once it is known that the result is within the limits."""
    from onnx import inliner

    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    if len(functions) < len(model.functions):
        raise ModelError("two of its functions have the same name")
    known: dict[tuple[str, str, str], tuple[int, int, int]] = {}
    what, most = "its inlined functions' bytes number", MAX_COMPUTED_BYTES + model.ByteSize()
    passed = 0  # the bytes of the largest call, whose attributes and names a function may copy

    def measure(nodes: Iterable[onnx.NodeProto], depth: int) -> tuple[int, int, int]:
        """Return the number of nodes, their bytes and their depth of calls, once inlined."""
        nonlocal passed
        check_limit("its functions call each other to a depth of", depth, MAX_NESTING)
        count = size = height = 0
        for node in _with_subgraphs(nodes):
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in known:
                    known[key] = measure(functions[key].node, depth + 1)
                calls, copied, below = known[key]
                count, size, height = count + max(calls, 1), size + copied, max(height, below + 1)
                given = {a.name for a in node.attribute}  # ONNX's inliner ignores the defaults.
                defaults = functions[key].attribute_proto
                passed = max(passed, node.ByteSize(), *(a.ByteSize() for a in defaults))
                limits.check_layer_count(count)
                check_limit(what, passed * count, most)
                node.attribute.extend(a for a in defaults if a.name not in given)
                if any(a.HasField("g") or a.graphs for a in node.attribute):
                    raise ModelError(f"its function {node.op_type} is given a subgraph")
            else:
                count, size = count + 1, size + (node.ByteSize() if depth else 0)
        check_limit("its functions call each other to a depth of", depth + height, MAX_NESTING)
        return count, size, height

    count, size, _ = measure(model.graph.node, 0)
    limits.check_layer_count(count)
    check_limit(what, size + count * passed, most)
    try:
        return inliner.inline_local_functions(model)
    except RuntimeError as error:
        raise ModelError(f"its functions are damaged: {error}") from error


def _with_subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _with_subgraphs(graph.node)
