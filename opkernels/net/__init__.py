"""Run whole networks on the library's own kernels. See docs/networks.md.

>>> import numpy as np
>>> model = compile(zoo.squeezenet_v1_1(), "reference", outputs="pool1")
>>> model(np.zeros((1, 3, 31, 31), np.float32)).shape
(1, 64, 7, 7)
"""

from opkernels.net import zoo
from opkernels.net.builder import Builder, Layer
from opkernels.net.detection.detections import Detections
from opkernels.net.detection.detector import Detector
from opkernels.net.execution.profile import Memory, Profile
from opkernels.net.formats import load, save
from opkernels.net.graph import Graph
from opkernels.net.model import Model, compile, shapes
from opkernels.net.quantizer import QuantizationReport, quantize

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
