"""This module stores what ONNX cannot express of a graph, as JSON under one metadata key."""

import dataclasses
import json
from typing import Any

import numpy as np

from opkernels._core.errors import ModelError
from opkernels.net.graph import Graph

KEY, VERSION = "opkernels", 1
# Release 0.1.0 refuses newer fits and settings in "preprocessing", but it ignores other fields. So
# "preprocessing" holds the nearest fit that it knows, and the field "fit" overrides that.
_NEWER_SETTINGS: tuple[str, ...] = (
    "crop_rounding",
    "align",
    "chroma",
    "siting",
    "rotate",
    "mirror",
    "quant",
)
_NEAREST_FITS = {"resize_crop": "crop", "stretch_crop": "stretch", "letterbox_crop": "letterbox"}


def to_json(graph: Graph) -> str:
    fields = {
        "version": VERSION,
        "flexible": [name for name, given in graph.inputs.items() if given.flexible],
        **_preprocessing_fields(dict(graph.preprocessing)),
        "labels": graph.labels,
    }
    if set(graph.signature) - set(graph.inputs):  # Earlier releases ignore this field.
        fields["signature"] = graph.signature
    return json.dumps(fields, default=lambda value: np.asarray(value).tolist())


def _preprocessing_fields(settings: dict[str, Any]) -> dict[str, Any]:
    newer = {name: settings.pop(name) for name in _NEWER_SETTINGS if name in settings}
    if nearest := _NEAREST_FITS.get(settings.get("fit", "")):
        newer["fit"], settings["fit"] = settings["fit"], nearest
        if nearest != "crop" and "crop_fraction" in settings:
            newer["crop_fraction"] = settings.pop("crop_fraction")
    return {"preprocessing": settings} | ({"fit": newer} if newer else {})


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
            for name, value in (fields["preprocessing"] | fields.get("fit", {})).items()
        }
        if settings:
            from opkernels import preprocess  # It is slow to import, and few files need it.

            preprocess.Param(**{"size": (1, 1), **settings})
        inputs = {
            n: given._replace(flexible=n in fields["flexible"]) for n, given in graph.inputs.items()
        }
        labels = tuple(map(str, fields["labels"]))
        signature = tuple(map(str, fields.get("signature", ())))
    except ModelError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f'its metadata "{KEY}" is damaged: {error!r}') from error
    return dataclasses.replace(
        graph, inputs=inputs, preprocessing=settings, labels=labels, signature=signature
    )
