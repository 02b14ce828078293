"""This module stores what ONNX cannot express of a graph, as JSON under one metadata key."""

import dataclasses
import json
from typing import Any

import numpy as np

from opkernels import preprocess
from opkernels._core.errors import ModelError
from opkernels.net.graph import Graph

KEY, VERSION = "opkernels", 1


def to_json(graph: Graph) -> str:
    fields = {
        "version": VERSION,
        "flexible": [name for name, given in graph.inputs.items() if given.flexible],
        "preprocessing": dict(graph.preprocessing),
        "labels": graph.labels,
    }
    return json.dumps(fields, default=lambda value: np.asarray(value).tolist())


def apply_json(text: str, graph: Graph) -> Graph:
    """Return `graph` with the flexible inputs, preprocessing and labels that `text` stores."""
    try:
        fields = json.loads(text)
        if fields["version"] > VERSION:
            raise ModelError(
                f"it has format version {fields['version']}; upgrade opkernels to read it"
            )
        settings: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in fields["preprocessing"].items()
        }
        if settings:
            preprocess.Param(**{"size": (1, 1), **settings})
        inputs = {
            n: given._replace(flexible=n in fields["flexible"]) for n, given in graph.inputs.items()
        }
        labels = tuple(map(str, fields["labels"]))
    except ModelError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f'its metadata "{KEY}" is damaged: {error!r}') from error
    return dataclasses.replace(graph, inputs=inputs, preprocessing=settings, labels=labels)
