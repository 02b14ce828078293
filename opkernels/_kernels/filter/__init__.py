"""This kernel family runs the filters of SciPy and OpenCV, on arrays of any rank and real dtype."""

from opkernels._kernels.filter import cpu, gpu, reference
from opkernels._kernels.filter.param import Param
from opkernels._kernels.filter.problem import DTYPES, Pass, Settings
from opkernels._runtime.operator import Input, Operator
from opkernels._runtime.registry import register

__all__ = ["DTYPES", "OPERATOR", "Param", "Pass", "Settings"]

_KERNELS = (*cpu.KERNELS, *gpu.KERNELS, *reference.KERNELS)
OPERATOR = register(Operator(__name__, Param, _KERNELS, inputs=[Input(dtypes=DTYPES)]))
