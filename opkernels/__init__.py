"""opkernels has hand-written convolution and colour-conversion kernels for CPUs, OpenCL and CUDA.

Each operator is a module that exports `Param`, `op` and `plan`: see `opkernels.conv2d`,
`opkernels.cvt_color` and `opkernels.preprocess`. This module exports what all operators share.

>>> import numpy as np
>>> to_host(to_device(np.ones(2), devices()[0]))
array([1., 1.])
"""

from opkernels._backends.cpu.threads import get_num_threads, set_num_threads
from opkernels._core.errors import DeviceError, ModelError, UnsupportedError
from opkernels._runtime.arrays import to_device, to_host
from opkernels._runtime.discovery import devices, synchronize

__version__ = "0.2.0"
__all__ = [
    "DeviceError",
    "ModelError",
    "UnsupportedError",
    "devices",
    "get_num_threads",
    "set_num_threads",
    "synchronize",
    "to_device",
    "to_host",
]
