"""This module reads what Ultralytics' exporters say of a model, as Python literals in metadata."""

import ast
from typing import Any

from opkernels._core.errors import ModelError
from opkernels.net.graph import Graph


def _literal(graph: Graph, key: str) -> Any:
    """Return the value of a key, or None if it is absent or is no literal."""
    try:
        return ast.literal_eval(graph.metadata.get(key, "None").strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def class_names(graph: Graph, required: bool) -> tuple[str, ...]:
    """Return the names that the graph states. Damaged ones are an error if they are `required`."""
    if graph.labels or "names" not in graph.metadata:
        return graph.labels
    names = _literal(graph, "names")
    if isinstance(names, dict):
        by_index = {str(index): name for index, name in names.items()}
        names = [by_index.get(str(index)) for index in range(len(names))]
    if isinstance(names, list | tuple) and all(isinstance(name, str | int) for name in names):
        return tuple(map(str, names))
    if required:
        raise ModelError(
            f'the metadata "names" of {graph.name} is neither a list of names nor a dict of them'
            f" by index from 0: {graph.metadata['names']!r:.60}. Give --labels (labels= in Python)"
        )
    return ()


def size(graph: Graph) -> tuple[int, int] | None:
    """Return the height and the width that the model was exported at."""
    match _literal(graph, "imgsz"):
        case [int(height), int(width)] if min(height, width) > 0:
            return height, width
    return None


def stride(graph: Graph) -> int | None:
    """Return the largest stride, of which a free size must be a multiple."""
    found = _literal(graph, "stride")
    return found if isinstance(found, int) and found > 0 else None


def is_end_to_end(graph: Graph) -> bool:
    """Return whether the model is said to choose its own detections."""
    arguments = _literal(graph, "args")
    with_nms = isinstance(arguments, dict) and arguments.get("nms") is True
    return with_nms or _literal(graph, "end2end") is True
