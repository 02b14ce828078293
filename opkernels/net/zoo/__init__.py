"""This package defines well-known networks with the `Builder`.

Each function takes `weights`, a folder of .npy files, or else makes random weights from `seed`. The
classifiers end in a softmax named "prob".

>>> squeezenet_v1_1()
<Graph squeezenet_v1_1: data (None, 3, 227, 227) -> prob; 66 nodes, 1,235,496 parameters>
"""

from opkernels.net.zoo.inception import googlenet, inception5h
from opkernels.net.zoo.plain import alexnet, squeezenet_v1_1, vgg16
from opkernels.net.zoo.residual import resnet50, resnet_v2_50
from opkernels.net.zoo.segmentation import enet

__all__ = [
    "alexnet",
    "enet",
    "googlenet",
    "inception5h",
    "resnet50",
    "resnet_v2_50",
    "squeezenet_v1_1",
    "vgg16",
]
