"""This package offers single-call functions with the signatures of other libraries.

>>> import numpy as np
>>> conv2d(np.ones((1, 3, 8, 8), np.float32), np.ones((4, 3, 3, 3)), padding=1).shape
(1, 4, 8, 8)
"""

from opkernels.functional._like_opencv import cvt_color, remap, warp_affine, warp_perspective
from opkernels.functional._like_pytorch import conv2d, conv_transpose2d
from opkernels.functional._like_scipy import convolve2d, correlate2d
from opkernels.functional._like_torchvision import nms

__all__ = [
    "conv2d", "conv_transpose2d", "convolve2d", "correlate2d", "cvt_color", "nms", "remap",
    "warp_affine", "warp_perspective",
]  # fmt: skip
