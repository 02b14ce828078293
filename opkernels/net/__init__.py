"""Run whole networks on the library's own kernels. See docs/networks.md.

>>> import numpy as np
>>> model = compile(zoo.squeezenet_v1_1(), "reference", outputs="pool1")
>>> model(np.zeros((1, 3, 31, 31), np.float32)).shape
(1, 64, 7, 7)
"""

import importlib
from typing import TYPE_CHECKING, Any

from opkernels.net import zoo
from opkernels.net.builder import Builder, Layer
from opkernels.net.execution.profile import Memory, Profile
from opkernels.net.formats import load, save
from opkernels.net.graph import Graph
from opkernels.net.model import Model, compile, shapes
from opkernels.net.quantizer import QuantizationReport, quantize

if TYPE_CHECKING:
    from opkernels.net.detection.detections import Detections
    from opkernels.net.detection.detector import Detector

__all__ = [
    "Builder",
    "Detections",
    "Detector",
    "Graph",
    "Layer",
    "Memory",
    "Model",
    "Profile",
    "QuantizationReport",
    "compile",
    "load",
    "quantize",
    "save",
    "shapes",
    "zoo",
]


def __getattr__(name: str) -> Any:
    """Import detection when it is asked for, since it brings in all the image operators."""
    if name not in ("Detections", "Detector"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.detection.{name.lower()}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
