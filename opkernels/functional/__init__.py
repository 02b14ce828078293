"""This package offers single-call functions with the signatures of other libraries.

>>> import numpy as np
>>> conv2d(np.ones((1, 3, 8, 8), np.float32), np.ones((4, 3, 3, 3)), padding=1).shape
(1, 4, 8, 8)
"""

from opkernels.functional._like_opencv import cvt_color, remap, warp_affine, warp_perspective
from opkernels.functional._like_opencv_filters import blur, filter2d, gaussian_blur, sep_filter2d
from opkernels.functional._like_pytorch import (
    conv1d,
    conv1d_input,
    conv1d_weight,
    conv2d,
    conv2d_input,
    conv2d_weight,
    conv3d,
    conv3d_input,
    conv3d_weight,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from opkernels.functional._like_scipy import convolve2d, correlate2d
from opkernels.functional._like_torchvision import nms

__all__ = [
    "blur", "conv1d", "conv1d_input", "conv1d_weight", "conv2d", "conv2d_input", "conv2d_weight",
    "conv3d", "conv3d_input", "conv3d_weight", "conv_transpose1d", "conv_transpose2d",
    "conv_transpose3d", "convolve2d", "correlate2d", "cvt_color", "filter2d", "gaussian_blur",
    "nms", "remap", "sep_filter2d", "warp_affine", "warp_perspective",
]  # fmt: skip
