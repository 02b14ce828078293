"""2-D convolution, by whichever kernel is expected to be fastest.

>>> import numpy as np
>>> param = Param(np.ones((8, 3, 3, 3)), padding="same", activation="relu")
>>> op(np.ones((1, 3, 32, 32), np.float32), param).shape
(1, 8, 32, 32)
"""

from opkernels import conv_direct, conv_fft, conv_gemm, conv_winograd
from opkernels.conv import reference
from opkernels.conv.operator import entry_points
from opkernels.conv.param import Param
from opkernels.conv.quant import Quant

__all__ = ["Param", "Quant", "op", "plan"]

_KERNELS = (*conv_gemm._KERNELS, *conv_winograd._KERNELS, *conv_fft._KERNELS, *conv_direct._KERNELS)
op, plan = entry_points(__name__, (*_KERNELS, *reference.KERNELS))
